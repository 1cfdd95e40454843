"""Defines the kernel family for our Triton attention, which has only a forward pass.

A block of `warps` warps holds `block_m` queries, and loops over the keys in steps of `block_n` with
a pipeline of `stages` stages. The `group` query heads that share a KV head are packed into the same
blocks. On AMD, a kernel also has compiler options such as `waves_per_eu`, whose rules are in `amd`.

The argument `k` does not mean the keys. It holds the tuning parameters above, for one kernel or as
numpy columns for many. A rule is a pair: the reason for rejection, and a mask of passing kernels.
"""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from tuner import dtypes
from tuner.backends.triton import amd
from tuner.backends.triton.recipe import TritonRecipe, is_supported
from tuner.backends.triton.tiles import WIDE_ROWS, MatrixFamily
from tuner.build.recipe import Build
from tuner.devices import Device
from tuner.kernels import attention, cost
from tuner.kernels.candidate import Candidate
from tuner.kernels.family import Launch
from tuner.kernels.grid import Grid, Rules, ceil_div, is_power_of_two
from tuner.kernels.naming import NameFormat
from tuner.ops.attention import Attention

if TYPE_CHECKING:
    from tuner.gpu.device import Gpu

_NAMES = amd.NamesWithOptions("triton_attention_{block_m}x{block_n}_w{warps}_s{stages}")
HEAD_DIMS = (16, 32, 64, 128, 256)
MAX_INDEX = 2**31


class TritonAttention(MatrixFamily[Attention]):
    """Gives the rules, the cost, the recipe and the launch of the attention kernel."""

    title = "Triton attention"
    problem_type = Attention
    space_file = "triton/attention.json"
    tile_fields = ("block_m", "block_n")

    def serves(self, problem: Attention, device: Device) -> bool:
        return not problem.backward and is_supported(device)

    def names(self, problem: Attention) -> NameFormat:
        return _NAMES

    def kernel_rules(self, k: Grid, problem: Attention, device: Device) -> Rules:
        """Yields the rules that a kernel must pass whatever the problem's sizes are."""
        for name, size in (("block_m", k.block_m), ("block_n", k.block_n)):
            is_usual = is_power_of_two(size) & (size >= 16) & (size <= 256)
            yield f"{name} is not a power of two from 16 to 256", is_usual
        yield "warps is not 1, 2, 4 or 8", np.isin(k.warps, (1, 2, 4, 8))
        yield "stages is not from 1 to 8", (k.stages >= 1) & (k.stages <= 8)
        yield "a warp has under 16 rows", (k.block_m >= 16 * k.warps) | (k.warps <= 4)
        yield from amd.kernel_rules(k, device)

    def shape_rules(self, k: Grid, problem: Attention, device: Device) -> Rules:
        """Yields the rules that a kernel must pass to run this problem's sizes."""
        p, architecture = problem, device.architecture
        yield "head_dim is not a power of two from 16 to 256", p.head_dim in HEAD_DIMS
        yield "LDS is over the device's limit", _lds_bytes(k, p, device) <= architecture.lds_bytes
        yield (
            "registers are far over the limit",
            _registers(k, p, device) <= 1.25 * _max_registers(k, device),
        )
        padded_query_rows = p.batch * p.heads * (p.seq + k.block_m)
        yield "there are 2**31 query rows or more", padded_query_rows < MAX_INDEX
        yield from amd.shape_rules(k, _largest_bytes(p))

    def worth_trying(self, k: Grid, problem: Attention, device: Device) -> Rules:
        """Yields the rules that drop valid but unpromising kernels from the default search."""
        query_rows = problem.seq * problem.group
        # A tile of up to `WIDE_ROWS` rows is always tried, as Hopper's fast instruction needs 64.
        yield "over half of the tile is padding", k.block_m <= max(2 * query_rows, WIDE_ROWS)
        yield "loads are not overlapped", (k.stages > 1) | device.is_amd
        yield from amd.worth_trying(
            k,
            device,
            largest_bytes=_largest_bytes(problem),
            step_bytes=2 * k.block_n * problem.head_dim * dtypes.BYTES[problem.dtype],
            # The factor allows for the queries, which on AMD stay in registers too.
            registers=1.4 * _registers(k, problem, device),
        )

    def tiling(self, k: Grid, problem: Attention, device: Device) -> cost.Tiling:
        """Returns each kernel's work and resources, from which the cost model estimates a time."""
        registers = _registers(k, problem, device)
        is_nvidia = not device.is_amd
        uses_warp_groups = is_nvidia & (k.block_m >= WIDE_ROWS)
        return attention.tiling(
            problem,
            block_m=k.block_m,
            block_n=k.block_n,
            packed_heads=problem.group,
            # `wave_reuse` is how many queries use each key that is read from LDS. With Hopper's
            # wide matrix instruction, a group of four warps shares each read.
            wave_reuse=np.maximum(k.block_m / k.warps, 16) * np.where(uses_warp_groups, 4, 1),
            loads_in_flight=np.clip(k.stages - 1, 0.5, 2),
            threads=k.warps * device.architecture.wave_size,
            lds_bytes=_lds_bytes(k, problem, device),
            registers=amd.padded_registers(k, registers),
            features={"over_registers": np.maximum(0, registers / _max_registers(k, device) - 1)},
        )

    def recipes(
        self, problem: Attention, device: Device, candidate: Candidate
    ) -> list[TritonRecipe]:
        p, k = problem, self.parameters(problem, candidate)
        recipe = TritonRecipe.of(
            device.gfx,
            "attention.attention",
            # The types of q, k, v, q_starts, kv_starts, kv_pages, out and lse.
            (p.dtype, p.dtype, p.dtype, "int32", "int32", "int32", p.dtype, "fp32"),
            warps=k.warps,
            stages=k.stages,
            amd_options=amd.options(k),
            KV_HEADS=p.kv_heads,
            GROUP=p.group,
            DIM=p.head_dim,
            CAUSAL=p.causal,
            LSE=p.lse,
            PAGED=p.is_paged,
            BLOCK_M=k.block_m,
            BLOCK_N=k.block_n,
        )
        return [recipe]

    def load(
        self, problem: Attention, gpu: "Gpu", candidate: Candidate, builds: Sequence[Build]
    ) -> Launch:
        """Returns a function that allocates the results and launches the compiled kernel."""
        p, k = problem, self.parameters(problem, candidate)
        (recipe,) = self.recipes(p, gpu.device, candidate)
        # Each KV head of each sequence has its own blocks of queries.
        total_kv_heads = p.batch * p.kv_heads
        grid = (total_kv_heads * ceil_div(p.seq * p.group, k.block_m), 1, 1)
        # The kernel works through the KV heads `band` at a time, so that the keys and values in use
        # fit in a third of the last-level cache.
        kv_head_bytes = 2 * p.keys * p.head_dim * dtypes.BYTES[p.dtype]
        kv_heads_in_cache = gpu.device.last_cache_bytes / 3 // kv_head_bytes
        band = int(np.clip(kv_heads_in_cache, 1, total_kv_heads))
        # Scalar arguments are 32-bit integers, so the softmax scale is passed as its bits.
        scalars = (p.seq, p.keys, band, dtypes.float_bits(p.scale))
        call = recipe.bind(builds[0], gpu, grid, *scalars)
        return attention.forward_launcher(p, gpu.device, call)


def _largest_bytes(p: Attention) -> float:
    """Returns the largest tensor's size, or infinity for a paged cache, which may be any size."""
    if p.is_paged:
        return math.inf
    rows_per_sequence = max(p.seq * p.heads, p.keys * p.kv_heads)
    return p.batch * rows_per_sequence * p.head_dim * dtypes.BYTES[p.dtype]


def _lds_bytes(k: Any, problem: Attention, device: Device) -> Any:
    """Estimates a block's LDS, which holds rows of queries, keys and values."""
    # A buffered stage has two tiles: the keys and the values. Without pipelining there is one tile.
    if device.is_amd:
        # One stage stays in registers, and the tiles reuse the LDS that the queries passed through.
        kv_tiles = np.maximum(2 * (k.stages - 1), 1)
        rows = np.maximum(k.block_m, kv_tiles * k.block_n)
    else:
        kv_tiles = np.where(k.stages > 1, 2 * k.stages, 1)
        rows = k.block_m + kv_tiles * k.block_n
    return rows * problem.head_dim * dtypes.BYTES[problem.dtype]


def _registers(k: Any, problem: Attention, device: Device) -> Any:
    """Estimates a thread's registers: a fixed 48, plus its share of the output and the scores."""
    threads = k.warps * device.architecture.wave_size
    # An output value takes one register. A score takes 1.5, as it is held in fp32 and in 16 bits.
    registers_per_query = problem.head_dim + 1.5 * k.block_n
    return 48 + k.block_m * registers_per_query / threads


def _max_registers(k: Any, device: Device) -> Any:
    """Returns the most registers that a thread can have. On AMD, that is 512 up to four warps."""
    return np.where(device.is_amd & (k.warps <= 4), 512, 256)


FAMILIES = [TritonAttention()]
