"""Defines the kernel families for CK's block-scale GEMMs, with plain and preshuffled weights.

One scale covers 1 x 128 activations or 128 x 128 weights.

`k` holds the kernels' tuning parameters as numpy columns. A block of `threads` threads computes a
`block_m` x `block_n` tile in K steps of `block_k`, and `pipeline` is the version of CK's main loop.
Each wave repeats an `xdl` x `xdl` matrix instruction `m_repeat` x `n_repeat` times. The `*_rules`
functions yield pairs: the reason for rejection, and a mask of the kernels that pass.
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

# The accumulators (sums) are scaled by vector instructions, which cannot reach the accumulation
# registers (AGPRs). The sums therefore share the 256 VGPRs with the operands.
MAX_SUMS_PER_THREAD = 128
PREFETCH_STAGES = 2
DATA_RACE = "this CK's pipeline v3 has a race between waves, which can give wrong results"

_FIELDS = (xdl.TILE, xdl.VECTORS, xdl.XDL_AND_REPEATS, xdl.CLUSTERS, "{c_vector}", xdl.SCHEDULE)
_NAMES = xdl.name_format("a8w8_blockscale_1x128x128", *_FIELDS)
_PRESHUFFLED_NAMES = PreshuffledNames("a8w8_blockscale_bpreshuffle_1x128x128", "{c_vector}")


def _scale_rules(k: Grid) -> Rules:
    """Yields the rules that block scales impose on the kernels of both families."""
    yield "no such pipeline", one_of("the pipeline's version", k.pipeline, (1, 3))
    is_aligned_along_n = divides(k.block_n, BLOCK) | divides(BLOCK, k.block_n)
    yield (
        "the tile cuts across scale blocks",
        requires(
            divides(BLOCK, k.block_k) & is_aligned_along_n,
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


def _can_have_data_race(k: Any) -> Any:
    """Returns which preshuffled kernels have a data race in older releases of CK.

    In those releases, pipeline v3 has its barrier too early, so a wave can overwrite LDS that
    another wave has yet to read. A block of one wave is safe. `releases.BLOCK_PRESHUFFLE_BARRIER`
    stands for the fix.
    """
    return np.logical_and(k.pipeline == 3, k.threads > xdl.WAVE)


class BlockGemm(XdlGemm):
    """The kernels of `DeviceGemmMultiD_ABScale_Xdl_CShuffle_V3`, for plain weights.

    Only newer releases of CK split K. Older releases accept a split count and ignore it.
    """

    title = "CK block-scale GEMM"
    space_file = "ck/gemm_block.json"
    template = "gemm_block.hip.j2"
    aiter_module = like_aiter.BLOCK  # our builds copy this module's compiler flags
    examples = tuple(example(dtype, scale="block") for dtype in ("fp8", "int8"))
    flaws = (releases.ONE_SCALE_PER_TILE,)  # a CK with this change is not used for the family
    schemes = BLOCK_SCALED
    feature = "block"  # this family's name in the cost model
    takes_row_pad = True  # the weights' rows may be more than K apart

    def takes_layout(self, problem: Gemm) -> bool:
        return not (problem.preshuffle or problem.batched)

    def names(self, problem: Gemm) -> NameFormat:
        return _NAMES

    def generate(self, axes: Axes, problem: Gemm, device: Device) -> Grid:
        """Returns a kernel for each useful combination of the parameter values in `axes`."""
        tiles = xdl.output_tiles(axes)
        return xdl.generate_one_byte(
            tiles, axes
        )  # adds each K step, way to load a tile, and pipeline

    def pipeline_rules(self, k: Grid, problem: Gemm, device: Device) -> Rules:
        """Yields the rules that CK's main loop sets for a kernel, at any M, N and K."""
        yield from xdl.one_byte_rules(k)
        yield from _scale_rules(k)
        yield "not every thread copies", xdl.require_all_threads_copy(k)

    def shape_rules(self, k: Grid, problem: Gemm, device: Device) -> Rules:
        """Yields the rules that a kernel must pass to run the problem's sizes."""
        yield from super().shape_rules(k, problem, device)
        has_whole_blocks = multiple_of("K", problem.K, f"{BLOCK} x splitK", BLOCK * k.split_k)
        yield "a split cuts across scale blocks", has_whole_blocks

    def worth_trying(self, k: Grid, problem: Gemm, device: Device) -> Rules:
        """Yields a rule that prunes only the default search. A table's kernel may break it."""
        # Skip blocks of one wave with KPerBlock >= 512. Even the smallest such tile spilled 302
        # registers in a real build.
        yield "registers would spill", (k.threads > xdl.WAVE) | (k.block_k < 4 * BLOCK)

    def needs(self, k: Any, problem: Gemm) -> Iterator[tuple[releases.CkChange, Any]]:
        """Yields the change that only a newer CK has, with a mask of the kernels that need it."""
        yield releases.BLOCK_SPLIT_K, k.split_k > 1

    def usage(self, k: Any, problem: Gemm, device: Device) -> xdl.Usage:
        """Estimates each kernel's LDS and registers, and how many K steps ahead it loads."""
        tile_bytes = xdl.tile_bytes(k, problem.dtype)
        result_bytes = xdl.shuffle_bytes(k)  # after the main loop, the result reuses the tiles' LDS
        sums_per_thread = k.block_m * k.block_n // k.threads
        return xdl.Usage(
            lds_bytes=np.maximum(tile_bytes, result_bytes),
            registers=xdl.registers(k, problem.dtype) + _scale_registers(k),
            loads_in_flight=1.5,  # v1 and v3 both prefetch as the rowwise GEMM's pipeline v3 does
            minimum_occupancy=np.where(sums_per_thread > 64, 1, 2),  # CK's launch bound
        )

    def prefetch_stages(self, k: Any, problem: Gemm) -> Any:
        """Returns how many K steps a kernel loads before its main loop."""
        return PREFETCH_STAGES

    def variant_loops(self, k: Any, problem: Gemm, loops: int) -> int:
        """Returns the fewest K steps for which CK compiles the same code as for `loops` steps.

        The main loop runs one step at a time, so all shapes with 3 or more steps can share a build.
        """
        return xdl.fewest_loops(loops, PREFETCH_STAGES, period=1)

    def tiling(self, k: Grid, problem: Gemm, device: Device) -> cost.Tiling:
        """Describes each kernel's work on the problem, for the cost model."""
        tiling = super().tiling(k, problem, device)
        if problem.dtype == "int8":
            # CK keeps the scales in the sums' type, which must be a float. So the template
            # multiplies int8 values as fp16, which holds them exactly.
            return replace(tiling, dtype="fp16")
        return tiling

    def suits_aiter(self, k: Any, problem: Gemm) -> Any:
        """Returns which kernels AITER can run: fp8 without a bias, with a power-of-two split."""
        is_aiter_problem = problem.dtype == "fp8" and not problem.bias
        return self.has_full_vectors(k, problem) & is_power_of_two(k.split_k) & is_aiter_problem


class PreshuffledBlockGemm(PreshuffledGemm):
    """The kernels of `DeviceGemmMultiD_BlockScale_Xdl_CShuffle_V3_BPreshuffle`.

    They never split K, because every release of CK ignores their split count.
    """

    title = "CK preshuffled block-scale GEMM"
    space_file = "ck/gemm_block_preshuffle.json"
    template = "gemm_block_preshuffle.hip.j2"
    aiter_module = like_aiter.PRESHUFFLED_BLOCK
    examples = (example("fp8", scale="block", preshuffle=True),)
    schemes = (FP8_BLOCK,)
    feature = "block_preshuffle"
    two_buffer_pipelines = (3,)  # pipeline v3 uses two LDS buffers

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
        a_loads, b_loads = self.loads(k)  # a thread's loads in one K step
        m_waves, _ = xdl.waves(k)  # each wave along M loads the weights for itself
        yield (
            "pipeline v3 has too few loads to schedule",
            (k.pipeline != 3) | (a_loads + b_loads * m_waves >= k.m_repeat - 1),
        )

    def shape_rules(self, k: Grid, problem: Gemm, device: Device) -> Rules:
        # Dispatch applies the shape rules too, so this rule refuses a kernel with the data race
        # even from a table. That kernel may have passed its check in tuning by luck.
        users_ck_has_fix = releases.BLOCK_PRESHUFFLE_BARRIER in toolchain.own_changes()
        yield DATA_RACE, users_ck_has_fix | ~_can_have_data_race(k)
        yield from super().shape_rules(k, problem, device)

    def needs(self, k: Any, problem: Gemm) -> Iterator[tuple[releases.CkChange, Any]]:
        yield releases.BLOCK_PRESHUFFLE_BARRIER, _can_have_data_race(k)

    def suits_aiter(self, k: Any, problem: Gemm) -> Any:
        """Returns which kernels AITER can run without a data race, given AITER's copy of CK."""
        aiters_ck_has_fix = False
        if aiter_root := like_aiter.installed():
            include = aiter_sources(aiter_root) / "3rdparty/composable_kernel/include"
            aiters_ck_has_fix = releases.BLOCK_PRESHUFFLE_BARRIER in releases.changes_in(include)
        return super().suits_aiter(k, problem) & (aiters_ck_has_fix | ~_can_have_data_race(k))

    def usage(self, k: Any, problem: Gemm, device: Device) -> xdl.Usage:
        """Adds the scales' registers to the base class's estimate of a kernel's resources."""
        used = super().usage(k, problem, device)
        return used._replace(registers=used.registers + _scale_registers(k))


FAMILIES = [BlockGemm(), PreshuffledBlockGemm()]
