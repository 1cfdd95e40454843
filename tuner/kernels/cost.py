"""Estimates a tiled kernel's time as an analytic model multiplied by a fitted correction.

1. A kernel family describes its kernels' work as a `Tiling`.
2. `parts` turns the tiling into times for matrix math, loads, memory traffic and so on.
3. `analyse` combines those times, and derives features such as how full the GPU is.
4. `estimate` feeds the features to a small network, which gives the correction.

`tune fit` fits the `Coefficients` of both the analytic model and the network to measured times.
Times and features are numpy arrays with one element for each kernel.
"""

import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tuner.devices import Device
from tuner.errors import TuneError
from tuner.files import read_text
from tuner.kernels.grid import Rules, ceil_div
from tuner.paths import INSTANCES

MAX_THREADS_PER_CU = 2048
SHORTEST_TILE = 16
"""The smallest `block_m`, which is allowed even if M is far smaller."""
# Maps the keys of older model files to the fields of `Coefficients`.
_OLDER_KEYS = {"traits": "weights", "units": "hidden_weights", "unit_weights": "output_weights"}


@dataclass(frozen=True, kw_only=True)
class Tiling:
    """Describes the work that kernels do on one shape.

    Each field is a number, or an array with one value for each kernel.
    """

    dtype: str
    blocks: Any
    """The count of blocks in the whole grid, over all splits of K."""
    loops: Any
    """The count of iterations of a block's main loop."""
    loop_flops: Any
    """The flops that a block does in one iteration."""
    loop_bytes: Any
    """The bytes that a block loads in one iteration."""
    loads_in_flight: Any
    """How many iterations ahead a block loads."""
    wave_reuse: Any
    """The multiply-adds that a wave does for each element that it reads from LDS."""
    store_bytes: Any
    """The bytes that a block writes."""
    threads: Any
    """The threads of one block."""
    lds_bytes: Any
    registers: Any
    """The registers of one thread."""
    memory_bytes: Any
    """The bytes that must cross the memory bus."""
    split_k: Any = 1
    features: Mapping[str, Any] = field(default_factory=dict)
    """The family's own inputs to the correction, for effects that the analytic model omits."""


@dataclass(frozen=True)
class Coefficients:
    """Holds a cost model as its JSON file does: the analytic constants, then the correction."""

    launch_us: float
    wave_us: float
    """The time to fill and drain the pipeline, which is paid once for each round. A round is the
    blocks that run on a CU together: a CU that gets 6 blocks and can hold 2 runs 3 rounds."""
    loop_us: float
    """The fixed cost of one iteration of the main loop."""
    latency_us: float
    """The time from the issue of a load to the arrival of its data."""
    memory_share: float
    """The share of the datasheet's bandwidth that a kernel reaches."""
    compute_share: float
    """The share of the datasheet's matrix rate that a kernel reaches."""
    half_speed_reuse: float
    """The `wave_reuse` at which LDS reads halve the matrix rate."""
    load_bytes_per_clock: float
    """The rate at which one CU loads. The other rates per clock are also for one CU."""
    store_bytes_per_clock: float
    split_us: float
    """The fixed time of split-K's extra kernel, which zeroes the result or adds up the splits."""
    split_bytes_per_clock: float
    overlap: float
    """How well matrix math, loads, latency and memory traffic overlap. Their times combine as a
    p-norm with this p, so 1 adds them up, and infinity takes only the longest."""
    rounding: float
    """How far the mean count of blocks per CU is rounded up. A mean of 2.2 counts as 2.2 if this is
    0, as 2.6 if it is 0.5, and as 3 if it is 1."""
    weights: Mapping[str, float]
    """With features x, the log of the correction is a network with one hidden layer:
    `weights @ x + output_weights @ tanh(hidden_weights @ x)`."""
    hidden_weights: Mapping[str, Sequence[float]] = field(default_factory=dict)
    output_weights: Sequence[float] = ()
    proven: Sequence[str] = ()
    """The kernels that won a shape in the tables that this model was fitted to."""

    def __post_init__(self) -> None:
        if any(len(row) != len(self.output_weights) for row in self.hidden_weights.values()):
            raise ValueError("hidden_weights and output_weights differ in length")
        if isinstance(self.proven, str) or not all(isinstance(name, str) for name in self.proven):
            raise ValueError("proven is not a list of kernel names")

    @property
    def knows_splits(self) -> bool:
        """Whether the model was fitted to measurements that compare different split counts."""
        return "is_split" in self.weights


class Parts(NamedTuple):
    """Holds the terms of the analytic estimate, in microseconds."""

    matrix: Any
    loads: Any
    """The time that one CU needs to load its blocks' tiles."""
    latency: Any
    """The main loop's fixed cost and its waits for loads."""
    memory: Any
    """The time that the call's traffic needs on the memory bus, which all CUs share."""
    launch: Any
    rounds: Any
    """The time to fill and drain the pipeline in all rounds."""
    stores: Any
    split: Any
    """The time of split-K's extra kernel, or 0 without a split."""

    def total_us(self, overlap: float) -> Any:
        """Returns the p-norm of the four terms that overlap in time, plus the other four terms."""
        overlapping = (self.matrix, self.loads, self.latency, self.memory)
        serial_us = self.launch + self.rounds + self.stores + self.split
        return sum(term**overlap for term in overlapping) ** (1 / overlap) + serial_us


def coefficients(model_file: Path) -> Coefficients:
    """Returns the family's cost model in `model_file`, or else the general `model.json` beside it.

    Each file is looked for in the folder `TUNE_MODEL` first, and then in the built-in `instances/`.
    """
    folders = [INSTANCES]
    user_folder = os.environ.get("TUNE_MODEL")
    if user_folder:
        folders.insert(0, Path(user_folder))
    if not folders[0].is_dir():
        raise TuneError(
            f"TUNE_MODEL is {user_folder}, which is not a folder; make it with `tune fit`"
        )
    files = (model_file, model_file.with_name("model.json"))
    paths: list[Path] = []
    for file in files:
        paths += [folder / file for folder in folders]
    return read_coefficients(next(path for path in paths if path.exists()))


def read_coefficients(path: Path) -> Coefficients:
    try:
        stored = json.loads(read_text(path))
        return Coefficients(**{_OLDER_KEYS.get(key, key): value for key, value in stored.items()})
    except (ValueError, TypeError, AttributeError) as error:
        raise TuneError(f"{path} is not a cost model ({error}); make it with `tune fit`") from None


def estimate(t: Tiling, device: Device, c: Coefficients) -> tuple[Any, Any]:
    """Returns the analytic time in microseconds, and the factor that corrects it."""
    analytic_us, features = analyse(t, device, c)
    names = [name for name in features if name in c.weights or name in c.hidden_weights]
    # `inputs` has a row for each feature that the model knows, with a value for each kernel.
    inputs = np.empty((len(names), *np.shape(analytic_us)), np.float32)
    for row, name in enumerate(names):
        inputs[row] = features[name]
    # `weights` has a row for each feature: its linear weight, then its weight in each hidden unit.
    hidden_units = len(c.output_weights)
    zeros = [0.0] * hidden_units
    rows = [[c.weights.get(name, 0), *c.hidden_weights.get(name, zeros)] for name in names]
    weights = np.array(rows, np.float32).reshape(len(names), 1 + hidden_units)
    # The two `einsum` calls are `weights.T @ inputs` and `output_weights @ hidden`. Unlike a BLAS
    # product, `einsum` starts no threads, and gives equal kernels exactly equal estimates.
    layer = np.einsum("fu,f...->u...", weights, inputs)
    linear, hidden = layer[0], np.tanh(layer[1:])
    log_correction = linear + np.einsum("u,u...->...", np.array(c.output_weights), hidden)
    return analytic_us, np.exp(log_correction)


def analyse(t: Tiling, device: Device, c: Coefficients) -> tuple[Any, dict[str, Any]]:
    """Returns the analytic time, and the correction's features, each scaled to lie near zero."""
    times = parts(t, device, c)
    total_us = times.total_us(c.overlap)
    # Each term's share of the time is a feature, scaled so that a share of a third gives 0.
    # The tables that the network is fitted to mostly hold unsplit GEMMs, so the shares leave out
    # split-K's extra kernel. A split GEMM then looks like an unsplit one with more blocks and a
    # shorter K.
    unsplit_us = total_us - times.split
    share_features = {
        f"{name}_part": 3 * part_us / unsplit_us - 1
        for name, part_us in times._asdict().items()
        if name != "split"
    }
    return total_us, {
        **share_features,
        **_device_features(t, device),
        **_block_features(t),
        **t.features,
    }


def _device_features(t: Tiling, device: Device) -> dict[str, Any]:
    """Returns features of how the blocks fill the GPU, clipped to limit extrapolation."""
    blocks_per_cu = t.blocks / device.cu_num
    fill = np.log2(blocks_per_cu)  # 0 for one block on each CU, and negative if some CUs have none
    resident = resident_blocks(device, t.threads, t.lds_bytes, t.registers)
    flops_us = t.blocks * t.loops * t.loop_flops / device.flops_per_us(t.dtype)
    # The log of the peak math time over the peak memory time. It is positive if math takes longer.
    intensity = np.log2(flops_us * device.bytes_per_us / t.memory_bytes)
    return {
        "one": 1,  # the network's bias
        device.gfx: 1,
        "few_cus": np.clip(np.log2(256 / device.cu_num) / 2, 0, 1),
        "empty_cus": np.clip(-fill, 0, 3),
        "crowded": np.clip(fill, 0, 3),
        "very_crowded": np.clip(fill - 3, 0, 4) / 2,
        "shared_cus": blocks_per_cu > 1,
        "second_round": np.clip(np.log2(blocks_per_cu / resident), 0, 1),
        "uneven_cus": _unevenness(blocks_per_cu),
        "uneven_rounds": _unevenness(blocks_per_cu / resident),
        "resident": np.clip(np.log2(resident), 0, 3) - 1,
        "alone": (resident == 1) | (blocks_per_cu <= 1),
        "compute_bound": np.clip(intensity, -3, 3) / 2,
    }


def _block_features(t: Tiling) -> dict[str, Any]:
    """Returns features of one block's loop and resources, each centred on a typical value."""
    return {
        "loops": np.clip(np.log2(t.loops), 0, 7) / 2 - 2,
        "one_loop": t.loops == 1,
        "few_loops": t.loops <= 2,
        "splits": np.log2(t.split_k),
        "is_split": t.split_k > 1,
        "reuse": np.log2(t.wave_reuse) - 4,
        "in_flight": np.clip(np.log2(t.loop_bytes * t.loads_in_flight / 2**16), -3, 2),
        "depth": np.log2(t.loads_in_flight) - 1,
        "few_threads": np.log2(256 / t.threads),
        "registers": np.minimum(t.registers / 256, 2.5) - 1,
        "lds": np.log2(np.maximum(t.lds_bytes, 2**11) / 2**15),
    }


def _unevenness(count: Any) -> Any:
    """Scores the waste when a mean `count` is rounded up: 0 if it is whole, nearly 2 for 1.01."""
    return 2 * np.log2(np.ceil(count) / np.maximum(count, 1))


def resident_blocks(device: Device, threads: Any, lds_bytes: Any, registers: Any) -> Any:
    """Returns how many blocks can run on one CU at a time."""
    architecture = device.architecture
    by_lds = architecture.lds_bytes // np.maximum(lds_bytes, 1)
    by_registers = architecture.registers_per_cu // np.maximum(registers * threads, 1)
    by_threads = MAX_THREADS_PER_CU // threads
    fewest = np.minimum(np.minimum(by_lds, by_registers), by_threads)
    return np.maximum(1, fewest)


def pruning_rules(k: Any, t: Tiling, rows: int, device: Device) -> Rules:
    """Yields pruning rules against kernels that cannot win, to keep an exhaustive search short.

    A rule is a pair: the reason for rejection, and a mask of the kernels that pass. `k` holds the
    kernels' parameters as numpy columns, and `rows` is the problem's M.
    """
    yield "over half of the tile is padding", k.block_m <= max(2 * rows, SHORTEST_TILE)
    yield "the device is full without split-K", (t.split_k == 1) | (t.blocks <= 4 * device.cu_num)


def parts(t: Tiling, device: Device, c: Coefficients) -> Parts:
    """Returns the terms of the analytic estimate for each kernel."""
    mean_blocks = np.maximum(t.blocks / device.cu_num, 1)
    # The busiest CU gets more blocks than the mean, so the mean is rounded part of the way up.
    blocks_per_cu = mean_blocks + min(c.rounding, 1) * (np.ceil(mean_blocks) - mean_blocks)
    max_resident = resident_blocks(device, t.threads, t.lds_bytes, t.registers)
    resident = np.minimum(max_resident, blocks_per_cu)
    rounds = blocks_per_cu / resident
    loops_per_cu = blocks_per_cu * t.loops

    # A CU has four SIMDs, so it needs four waves to reach its full matrix rate.
    waves_per_block = ceil_div(t.threads, device.architecture.wave_size)
    busy_simd_share = np.minimum(1, resident * waves_per_block / 4)
    cu_flops_per_us = (
        device.flops_per_us(t.dtype) / device.cu_num * c.compute_share * busy_simd_share
    )
    # Bytes / MHz / (bytes per clock) gives microseconds, since a MHz is one clock per microsecond.
    store_bytes_per_mhz = t.store_bytes / device.clock_mhz
    add_splits_us = t.blocks / device.cu_num * store_bytes_per_mhz / c.split_bytes_per_clock
    lds_slowdown = 1 + c.half_speed_reuse / t.wave_reuse
    return Parts(
        matrix=loops_per_cu * t.loop_flops * lds_slowdown / cu_flops_per_us,
        loads=loops_per_cu * t.loop_bytes / (c.load_bytes_per_clock * device.clock_mhz),
        latency=rounds * t.loops * (c.loop_us + c.latency_us / t.loads_in_flight),
        memory=t.memory_bytes / (c.memory_share * device.bytes_per_us),
        launch=c.launch_us,
        rounds=rounds * c.wave_us,
        stores=blocks_per_cu * store_bytes_per_mhz / c.store_bytes_per_clock,
        split=np.where(t.split_k > 1, c.split_us + add_splits_us, 0),
    )
