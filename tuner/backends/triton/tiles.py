"""Provides the base class, rules and cost that our Triton GEMM, MoE and attention kernels share.

A block of `warps` warps computes a tile of `block_m` x `block_n`, in steps of `block_k` along K,
with a software pipeline of `stages` stages. On AMD, a kernel also has compiler options such as
`waves_per_eu`, which the module `amd` handles. `k` holds all of these parameters, for one kernel or
as numpy columns for many.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from tuner import dtypes
from tuner.backends.triton import amd
from tuner.backends.triton.recipe import NeedsTriton
from tuner.devices import Device
from tuner.kernels import cost
from tuner.kernels.candidate import Candidate
from tuner.kernels.family import P, Ranked, Ranking
from tuner.kernels.generated import GeneratedFamily
from tuner.kernels.grid import Grid, Rules, ceil_div, is_power_of_two
from tuner.kernels.space import Axes, Space
from tuner.ops.scaling import BLOCK

# The part of a kernel's name that spells its parameters, as in `64x128x64_w4_s2`.
FIELDS = "{block_m}x{block_n}x{block_k}_w{warps}_s{stages}"
# The value of the kernels' constant `SCALE` for each kind of scaling.
SCALES = {"none": 0, "rowwise": 1, "tensor": 2, "block": 3}
# Hopper's fast matrix instruction needs 64 rows of one operand. The other operand can be narrow.
WIDE_ROWS = 64


class MatrixFamily(NeedsTriton, GeneratedFamily[P]):
    """A family whose kernels use the matrix instructions, and so have AMD's compiler options."""

    backend = "triton"

    def generate(self, axes: Axes, problem: P, device: Device) -> Grid:
        """Returns every combination of the axes' values. On NVIDIA, AMD's options stay unset."""
        return amd.generate(axes, device)

    def estimate_us(self, k: Grid, problem: P, device: Device) -> Any:
        """Returns the cost model's time. On AMD, unusual options add a small penalty."""
        return super().estimate_us(k, problem, device) * amd.handicap(k, device)

    def rank(self, problem: P, device: Device, space: Space, limit: int | None) -> Ranking:
        """Returns the `limit` most promising candidates, without AMD's options on NVIDIA."""
        ranking = super().rank(problem, device, space, limit)
        return replace(ranking, entries=self._without_unused_options(ranking.entries, device))

    def describe(self, problem: P, device: Device, candidates: Sequence[Candidate]) -> list[Ranked]:
        """Returns the entries that `rank` would give for these candidates."""
        return self._without_unused_options(super().describe(problem, device, candidates), device)

    def _without_unused_options(self, entries: list[Ranked], device: Device) -> list[Ranked]:
        """On NVIDIA, removes AMD's options from each entry's `details`.

        `details` has a kernel's parameters other than its tile, and the search judges two kernels
        as similar if their `details` agree. On NVIDIA, all kernels have the same values for AMD's
        options, which would make any two kernels look similar.
        """
        if device.is_amd:
            return entries
        # AMD's options come last in a kernel's name, and so in its `details`.
        option_count = len(amd.UNSET.keys() & self.default_axes.keys())
        return [entry._replace(details=entry.details[:-option_count]) for entry in entries]


def constants(k: Any, scale: str, preshuffled: bool) -> dict[str, Any]:
    """Returns one kernel's compile options and `constexpr` values, for `TritonRecipe.of`."""
    return {
        "warps": k.warps,
        "stages": k.stages,
        "amd_options": amd.options(k),
        "BLOCK_M": k.block_m,
        "BLOCK_N": k.block_n,
        "BLOCK_K": k.block_k,
        "SCALE": SCALES[scale],
        "SHUFFLED": preshuffled,
    }


def lds_bytes(k: Any, dtype: str, device: Device) -> Any:
    """Returns a lower bound on the kernel's LDS, which holds for every release of Triton.

    Each stage has a buffer for both inputs' tiles. On AMD, one stage stays in registers instead.
    """
    buffers = np.maximum(k.stages - 1, 1) if device.is_amd else k.stages
    return buffers * (k.block_m + k.block_n) * k.block_k * dtypes.BYTES[dtype]


def registers(k: Any, dtype: str, device: Device) -> Any:
    """Estimates a thread's registers: its accumulators, and 40 for everything else."""
    return 40 + sums_per_thread(k, dtype, device)


def sums_per_thread(k: Any, dtype: str, device: Device) -> Any:
    """Returns how many accumulators one thread holds."""
    # With fp8, each K step has accumulators of its own, which are then added to the total.
    copies = 2 if dtype == "fp8" else 1
    return copies * k.block_m * k.block_n / (k.warps * device.architecture.wave_size)


def rules(k: Grid, dtype: str, scale: str, device: Device) -> Rules:
    """Yields the rules for a tile that Triton can compile and that fits the device.

    A rule is a pair: the reason for rejection, and a mask of the kernels that pass.
    """
    for size in (k.block_m, k.block_n, k.block_k):
        is_valid_size = is_power_of_two(size) & (size >= 16)
        yield "a block size is not a power of two of 16 or more", is_valid_size
    yield "warps is not 1, 2, 4 or 8", np.isin(k.warps, (1, 2, 4, 8))
    yield "stages is not from 1 to 8", (k.stages >= 1) & (k.stages <= 8)
    yield "block_k is under 64 bytes", k.block_k * dtypes.BYTES[dtype] >= 64
    if scale == "block":
        yield "block_k is not the scale block", k.block_k == BLOCK
    fits = lds_bytes(k, dtype, device) <= device.architecture.lds_bytes
    yield "LDS is over the device's limit", fits
    max_sums = 4 * device.architecture.wave_size + 64  # 192 on NVIDIA, and 320 on AMD
    yield "registers are far over the limit", sums_per_thread(k, dtype, device) <= max_sums
    threads = k.warps * device.architecture.wave_size
    yield "the tile is too small for its warps", k.block_m * k.block_n >= 4 * threads
    yield from amd.kernel_rules(k, device)


def worth_trying(k: Grid, dtype: str, device: Device, largest_bytes: Any) -> Rules:
    """Yields the rules that drop valid but unpromising kernels, such as those that would spill.

    `largest_bytes` is the size of the largest tensor, since buffer loads reach only 2 GiB.
    """
    return amd.worth_trying(
        k,
        device,
        largest_bytes=largest_bytes,
        step_bytes=(k.block_m + k.block_n) * k.block_k * dtypes.BYTES[dtype],
        registers=registers(k, dtype, device),
    )


def layout_rules(preshuffled: bool, dtype: str, N: int, K: int) -> Rules:
    """Yields the rule that preshuffled weights must be whole pieces of 16 rows by 32 bytes."""
    can_shuffle = N % 16 == 0 and K * dtypes.BYTES[dtype] % 32 == 0
    cause = "preshuffling needs N in multiples of 16 and K of 32 bytes"
    yield cause, can_shuffle or not preshuffled


def tiling(
    k: Grid,
    dtype: str,
    device: Device,
    *,
    tiles: Any,
    rows: Any,
    K: int,
    memory_bytes: float,
) -> cost.Tiling:
    """Describes the kernels' work to the cost model.

    Args:
        tiles: The number of tiles in the result.
        rows: How many of a tile's `block_m` rows hold data, and are not padding.
        memory_bytes: The bytes that the whole call reads from and writes to memory.
    """
    block_k_bytes = k.block_k * dtypes.BYTES[dtype]
    is_nvidia = not device.is_amd
    # Hopper's fast matrix instruction needs four warps, and `WIDE_ROWS` along M or else along N.
    # A kernel that cannot use that instruction is modelled with twice the flops.
    wide_side = np.where(k.block_m < WIDE_ROWS, k.block_n, k.block_m)
    slow_matrix = is_nvidia & ((wide_side < WIDE_ROWS) | (k.warps < 4))
    out_element_bytes = np.where(k.split_k > 1, 4, 2)  # a split writes its partial result in fp32
    return cost.Tiling(
        dtype=dtype,
        blocks=tiles * k.split_k,
        loops=ceil_div(K, k.block_k * k.split_k),
        loop_flops=2 * k.block_m * k.block_n * k.block_k * np.where(slow_matrix, 2, 1),
        loop_bytes=(rows + k.block_n) * block_k_bytes,
        loads_in_flight=np.maximum(k.stages - 1, 0.5),
        wave_reuse=k.block_m * k.block_n / (k.block_m + k.block_n),
        store_bytes=out_element_bytes * rows * k.block_n,
        threads=k.warps * device.architecture.wave_size,
        lds_bytes=lds_bytes(k, dtype, device),
        registers=amd.padded_registers(k, registers(k, dtype, device)),
        memory_bytes=memory_bytes,
        split_k=k.split_k,
        # `tune fit` learns a correction to the estimated time from these features. For example,
        # `narrow_loads` is 0 if a K step covers 256 bytes or more, 1 for 128, and 2 for 64.
        features={
            "narrow_loads": np.maximum(0, np.log2(256 / block_k_bytes)),
            "slow_matrix": slow_matrix,
            "warps": np.log2(k.warps / 4),
            "idle_warps": is_nvidia & (k.warps == 8) & (wide_side < 2 * WIDE_ROWS),
            "stages": k.stages - 4,
            "shallow": k.stages <= 2,
            "padding": np.log2(k.block_m / rows),
        },
    )
