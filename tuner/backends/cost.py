"""The analytic time of a tiled kernel: CU fill, waves, bytes, occupancy and the cost of split-K."""

import json
import math
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from tuner.backends.grid import Rules, ceil_div
from tuner.devices import Device
from tuner.errors import TuneError
from tuner.files import read_text
from tuner.paths import INSTANCES

# 256 blocks on 304 CUs, or 128 on 132, is as full as a power of two gets.
FULL_ENOUGH = 0.8
MAX_THREADS_PER_CU = 2048
SHORTEST_TILE = 16


@dataclass(frozen=True, kw_only=True)
class Tiling:
    """Each field is a number, or an array with one for each kernel."""

    dtype: str
    blocks: Any
    """In the whole grid, splits included."""
    loops: Any
    """Turns of a block's main loop."""
    loop_flops: Any
    loop_bytes: Any
    """What a block loads in one turn."""
    loads_in_flight: Any
    """Turns that a block loads ahead."""
    wave_reuse: Any
    """Multiply-adds that a wave does for each element that it reads from LDS."""
    store_bytes: Any
    """What a block writes."""
    threads: Any
    lds_bytes: Any
    registers: Any
    """Of one thread."""
    memory_bytes: Any
    """What must cross the memory bus."""
    split_k: Any = 1
    traits: Mapping[str, Any] = field(default_factory=dict)
    """Features that the model has no term for; each has a coefficient in the log of the time."""


@dataclass(frozen=True)
class Coefficients:
    launch_us: float
    wave_us: float
    """Filling and draining the pipeline, for each round of blocks."""
    loop_us: float
    latency_us: float
    """From a load's issue to its data."""
    memory_share: float
    """Of the datasheet bandwidth."""
    compute_share: float
    half_speed_reuse: float
    """The `wave_reuse` at which LDS reads halve the matrix rate."""
    load_bytes_per_clock: float
    store_bytes_per_clock: float
    split_us: float
    """The kernel that zeroes or reduces."""
    split_bytes_per_clock: float
    overlap: float
    """Bounds combine by this norm: 1 adds them up, infinity takes the largest."""
    rounding: float
    """How much of a partly filled last round is paid for in full."""
    traits: Mapping[str, float]
    """Each adds its value times a feature, or a product such as `a*b`, to the log of the time."""


def coefficients(model_file: Path) -> Coefficients:
    """The user's own fit in TUNE_MODEL, else the family's, else its backend's."""
    own = [Path(os.environ["TUNE_MODEL"], model_file)] if os.environ.get("TUNE_MODEL") else []
    shipped = INSTANCES / model_file
    path = next(p for p in (*own, shipped, shipped.with_name("model.json")) if p.exists())
    try:
        return Coefficients(**json.loads(read_text(path)))
    except (ValueError, TypeError) as error:
        raise TuneError(f"{path} is not a cost model ({error}); make it with `tune fit`") from None


def features(t: Tiling, device: Device) -> dict[str, Any]:
    """The family's traits, and what every tiling has. Clipping keeps a fit from extrapolating."""
    fill = np.log2(t.blocks / device.cu_num)
    resident = resident_blocks(device, t.threads, t.lds_bytes, t.registers)
    flops_us = t.blocks * t.loops * t.loop_flops / device.flops_per_us(t.dtype)
    return {
        "empty_cus": np.clip(-fill, 0, 3),
        "crowded": np.clip(fill, 0, 3),
        "second_round": np.clip(np.log2(t.blocks / device.cu_num / resident), 0, 1),
        "resident": np.clip(np.log2(resident), 0, 3) - 1,
        "loops": np.clip(np.log2(t.loops), 0, 7) / 2 - 2,
        "splits": np.log2(t.split_k),
        "is_split": t.split_k > 1,
        "reuse": np.log2(t.wave_reuse) - 4,
        "in_flight": np.clip(np.log2(t.loop_bytes * t.loads_in_flight / 2**16), -3, 2),
        "compute_bound": np.clip(np.log2(flops_us * device.bytes_per_us / t.memory_bytes), -3, 3)
        / 2,
        **t.traits,
    }


def estimate_us(t: Tiling, device: Device, c: Coefficients) -> Any:
    found = features(t, device)
    correction = sum(
        math.prod((found.get(factor, 0) for factor in term.split("*")), start=weight)
        for term, weight in c.traits.items()
    )
    return analytic_us(t, device, c) * np.exp(correction)


def resident_blocks(device: Device, threads: Any, lds_bytes: Any, registers: Any) -> Any:
    """Blocks that one CU holds at a time."""
    architecture = device.architecture
    by_lds = architecture.lds_bytes // np.maximum(lds_bytes, 1)
    by_registers = architecture.registers_per_cu // np.maximum(registers * threads, 1)
    return np.maximum(
        1, np.minimum(np.minimum(by_lds, by_registers), MAX_THREADS_PER_CU // threads)
    )


def sensible(k: Any, t: Tiling, rows: int, device: Device) -> Rules:
    """Leaves out what cannot win, which keeps an exhaustive search affordable."""
    yield "over half of the tile is padding", k.block_m <= max(2 * rows, SHORTEST_TILE)
    yield "the device is full without split-K", (t.split_k == 1) | (t.blocks <= 4 * device.cu_num)


def analytic_us(t: Tiling, device: Device, c: Coefficients) -> Any:
    mean_per_cu = np.maximum(t.blocks / device.cu_num, 1)
    per_cu = mean_per_cu + min(c.rounding, 1) * (np.ceil(mean_per_cu) - mean_per_cu)
    resident = np.minimum(resident_blocks(device, t.threads, t.lds_bytes, t.registers), per_cu)
    rounds = per_cu / resident
    turns = per_cu * t.loops

    busy_simds = np.minimum(1, resident * ceil_div(t.threads, device.architecture.wave_size) / 4)
    cu_flops_per_us = device.flops_per_us(t.dtype) / device.cu_num * c.compute_share * busy_simds
    bounds = (
        turns * t.loop_flops * (1 + c.half_speed_reuse / t.wave_reuse) / cu_flops_per_us,
        turns * t.loop_bytes / (c.load_bytes_per_clock * device.clock_mhz),
        rounds * t.loops * (c.loop_us + c.latency_us / t.loads_in_flight),
        t.memory_bytes / (c.memory_share * device.bytes_per_us),
    )
    main_loop = sum(bound**c.overlap for bound in bounds) ** (1 / c.overlap)
    stored = t.store_bytes / device.clock_mhz
    edges = c.launch_us + rounds * c.wave_us + per_cu * stored / c.store_bytes_per_clock
    split = (t.split_k > 1) * (
        c.split_us + t.blocks / device.cu_num * stored / c.split_bytes_per_clock
    )
    return main_loop + edges + split
