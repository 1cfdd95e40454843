"""Describes CK's block-scale GEMMs, for plain and for preshuffled weights.

One scale covers 1 x 128 activations or 128 x 128 weights.

`DeviceGemmMultiD_ABScale_Xdl_CShuffle_V3` splits K in newer releases of CK. Older releases accept a
split count and ignore it. `DeviceGemmMultiD_BlockScale_Xdl_CShuffle_V3_BPreshuffle` ignores it in
every release.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from tuner.backends.ck import like_aiter, releases, toolchain, xdl
from tuner.backends.ck.gemm_preshuffle import PreshuffledGemm, PreshuffledNames
from tuner.backends.ck.xdl_gemm import XdlGemm, example
from tuner.devices import Device
from tuner.kernels import cost
from tuner.kernels.grid import Grid, Rules, divides, is_power_of_two
from tuner.kernels.naming import NameFormat
from tuner.kernels.requirements import at_most, multiple_of, one_of, requires
from tuner.kernels.space import Axes
from tuner.ops.gemm import Gemm
from tuner.ops.scaling import BLOCK
from tuner.ops.schemes import BLOCK_SCALED, FP8_BLOCK
from tuner.paths import aiter_sources

# Scaling uses vector instructions, which cannot reach the accumulation registers. The sums
# therefore share 256 registers with the operands.
MAX_SUMS_PER_THREAD = 128
PREFETCH_STAGES = 2
RACE = "this CK's pipeline v3 has a race between waves, which can give wrong results"

_FIELDS = (xdl.TILE, xdl.VECTORS, xdl.WAVES, xdl.CLUSTERS, "{c_vector}", xdl.SCHEDULE)
_NAMES = xdl.name_format("a8w8_blockscale_1x128x128", *_FIELDS)
_PRESHUFFLED_NAMES = PreshuffledNames("a8w8_blockscale_bpreshuffle_1x128x128", "{c_vector}")


def _scale_rules(k: Grid) -> Rules:
    yield "no such pipeline", one_of("the pipeline's version", k.pipeline, (1, 3))
    yield (
        "the tile cuts across scale blocks",
        requires(
            divides(BLOCK, k.block_k) & (divides(k.block_n, BLOCK) | divides(BLOCK, k.block_n)),
            "NPerBlock is {} and KPerBlock is {}, and a block of scales is 128 x 128",
            k.block_n,
            k.block_k,
        ),
    )
    yield (
        "pipeline v3 takes one block of weights at a time",
        (k.pipeline != 3) | ((k.block_k == BLOCK) & (k.block_n <= BLOCK)),
    )
    yield (
        "the sums do not fit the vector registers",
        at_most("MPerBlock x NPerBlock", k.block_m * k.block_n, MAX_SUMS_PER_THREAD * k.threads),
    )


def _scale_registers(k: Any) -> Any:
    """Estimates the registers for two K steps' scales and one instruction's unscaled sums."""
    return 2 * k.m_repeat * k.block_k / BLOCK + k.xdl**2 / xdl.WAVE


def _can_race(k: Any) -> Any:
    """Returns which preshuffled kernels need `releases.BLOCK_PRESHUFFLE_BARRIER`.

    The race is between waves in pipeline v3, so a block of one wave is safe.
    """
    return np.logical_and(k.pipeline == 3, k.threads > xdl.WAVE)


class BlockGemm(XdlGemm):
    title = "CK block-scale GEMM"
    space_file = "ck/gemm_block.json"
    template = "gemm_block.hip.j2"
    aiter_module = like_aiter.BLOCK
    examples = tuple(example(dtype, scale="block") for dtype in ("fp8", "int8"))
    flaws = (releases.ONE_SCALE_A_TILE,)
    schemes = BLOCK_SCALED
    feature = "block"
    takes_row_pad = True

    def takes_layout(self, problem: Gemm) -> bool:
        return not (problem.preshuffle or problem.batched)

    def names(self, problem: Gemm) -> NameFormat:
        return _NAMES

    def generate(self, axes: Axes, problem: Gemm, device: Device) -> Grid:
        return xdl.byte_copies(xdl.output_tiles(axes), axes)

    def pipeline_rules(self, k: Grid, problem: Gemm, device: Device) -> Rules:
        yield from xdl.byte_copy_rules(k)
        yield from _scale_rules(k)
        yield "not every thread copies", xdl.every_thread_copies(k)

    def shape_rules(self, k: Grid, problem: Gemm, device: Device) -> Rules:
        yield from super().shape_rules(k, problem, device)
        is_whole = multiple_of("K", problem.K, f"{BLOCK} x splitK", BLOCK * k.split_k)
        yield "a split cuts across scale blocks", is_whole

    def worth_trying(self, k: Grid, problem: Gemm, device: Device) -> Rules:
        # The smallest one-wave tile with KPerBlock >= 512 spilled 302 registers in a real build.
        yield "it would spill", (k.threads > xdl.WAVE) | (k.block_k < 4 * BLOCK)

    def needs(self, k: Any, problem: Gemm) -> Iterator[tuple[releases.CkChange, Any]]:
        yield releases.BLOCK_SPLIT_K, k.split_k > 1

    def usage(self, k: Any, problem: Gemm, device: Device) -> xdl.Usage:
        tile_bytes = xdl.tile_bytes(k, problem.dtype)
        return xdl.Usage(
            lds_bytes=np.maximum(tile_bytes, xdl.shuffle_bytes(k)),
            registers=xdl.registers(k, problem.dtype) + _scale_registers(k),
            loads_in_flight=1.5,  # both pipelines prefetch as the rowwise v3 does
            minimum_occupancy=np.where(k.block_m * k.block_n // k.threads > 64, 1, 2),
        )

    def prefetch_stages(self, k: Any, problem: Gemm) -> Any:
        return PREFETCH_STAGES

    def variant_loops(self, k: Any, problem: Gemm, loops: int) -> int:
        return xdl.fewest_loops(loops, PREFETCH_STAGES, period=1)

    def tiling(self, k: Grid, problem: Gemm, device: Device) -> cost.Tiling:
        tiling = super().tiling(k, problem, device)
        return replace(tiling, dtype="fp16") if problem.dtype == "int8" else tiling

    def suits_aiter(self, k: Any, problem: Gemm) -> Any:
        fits = self.has_full_vectors(k, problem) & is_power_of_two(k.split_k)
        return fits & (problem.dtype == "fp8" and not problem.bias)


class PreshuffledBlockGemm(PreshuffledGemm):
    title = "CK preshuffled block-scale GEMM"
    space_file = "ck/gemm_block_preshuffle.json"
    template = "gemm_block_preshuffle.hip.j2"
    aiter_module = like_aiter.PRESHUFFLED_BLOCK
    examples = (example("fp8", scale="block", preshuffle=True),)
    schemes = (FP8_BLOCK,)
    feature = "block_preshuffle"
    two_buffer_pipelines = (3,)

    def takes_layout(self, problem: Gemm) -> bool:
        return problem.preshuffle and not problem.batched

    def names(self, problem: Gemm) -> NameFormat:
        return _PRESHUFFLED_NAMES

    def pipeline_rules(self, k: Grid, problem: Gemm, device: Device) -> Rules:
        yield from super().pipeline_rules(k, problem, device)
        yield from _scale_rules(k)
        yield (
            "pipeline v3 needs an even count of 4 or more repeats along M",
            (k.pipeline != 3) | ((k.m_repeat >= 4) & (k.m_repeat % 2 == 0)),
        )
        a_loads, b_loads = self.loads(k)
        yield (
            "pipeline v3 has too few loads to schedule",
            (k.pipeline != 3) | (a_loads + b_loads * xdl.waves(k)[0] >= k.m_repeat - 1),
        )

    def shape_rules(self, k: Grid, problem: Gemm, device: Device) -> Rules:
        # No check can be trusted to catch a race, so even a row that passed one must not run.
        is_mended = releases.BLOCK_PRESHUFFLE_BARRIER in toolchain.own_changes()
        yield RACE, is_mended | ~_can_race(k)
        yield from super().shape_rules(k, problem, device)

    def needs(self, k: Any, problem: Gemm) -> Iterator[tuple[releases.CkChange, Any]]:
        yield releases.BLOCK_PRESHUFFLE_BARRIER, _can_race(k)

    def suits_aiter(self, k: Any, problem: Gemm) -> Any:
        """Returns which kernels AITER can run. Its own copy of CK must be free of the race."""
        aiter = like_aiter.installed()
        include = aiter and aiter_sources(aiter) / "3rdparty/composable_kernel/include"
        changes = releases.changes_in(include) if include else ()
        is_mended = releases.BLOCK_PRESHUFFLE_BARRIER in changes
        return super().suits_aiter(k, problem) & (is_mended | ~_can_race(k))

    def usage(self, k: Any, problem: Gemm, device: Device) -> xdl.Usage:
        used = super().usage(k, problem, device)
        return used._replace(registers=used.registers + _scale_registers(k))


FAMILIES = [BlockGemm(), PreshuffledBlockGemm()]
