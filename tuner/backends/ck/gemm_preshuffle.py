"""Defines the base of CK's GEMM families for preshuffled weights, and the one for rowwise scales.

Preshuffled weights (B) are stored in the order in which the matrix instructions read them. Each
wave loads its own weights straight into registers, so only the activations (A) pass through LDS.

`k` holds the kernels' tuning parameters as numpy columns. A block of `threads` threads computes a
`block_m` x `block_n` tile in K steps of `block_k`, and `pipeline` is the version of CK's main loop.
Each wave repeats a 16 x 16 matrix instruction `m_repeat` x `n_repeat` times. The `*_rules` methods
yield pairs: the reason for rejection, and a mask of the kernels that pass.
"""

from dataclasses import replace
from typing import Any

import numpy as np

from tuner.backends.ck import like_aiter, xdl
from tuner.backends.ck.xdl_gemm import XdlGemm, example
from tuner.devices import Device
from tuner.kernels import cost
from tuner.kernels.grid import Grid, Rules, divides, is_power_of_two
from tuner.kernels.naming import NameFormat
from tuner.kernels.requirements import at_least, multiple_of, one_of
from tuner.kernels.space import Axes
from tuner.ops.gemm import Gemm
from tuner.ops.schemes import FP8_ROWWISE, PER_TENSOR, ROWWISE

XDL = 16  # the side of the matrix instruction, as preshuffling stores 16 rows of weights together


class PreshuffledNames(NameFormat):
    """AITER's format for these kernels' names. It lacks the repeats, so `parse` derives them.

    `store_field` is the pattern for the width of the result's stores, which each family spells
    differently.
    """

    def __init__(self, prefix: str, store_field: str) -> None:
        parts = (prefix, xdl.TILE, xdl.VECTORS, xdl.XDL, xdl.CLUSTERS, store_field, xdl.SCHEDULE)
        super().__init__("_".join(parts), scheduler=xdl.SCHEDULERS)
        self.fields += ["m_repeat", "n_repeat"]

    def parse(self, name: str) -> dict[str, int | str] | None:
        parameters = super().parse(name)
        if parameters is None:
            return None
        (kernel,) = with_implied_repeats(Grid.of([parameters])).records()
        return kernel


def with_implied_repeats(k: Grid) -> Grid:
    """Adds `m_repeat` and `n_repeat`, chosen so that as many waves as possible lie along N.

    For example, four waves on a 64 x 128 tile all lie along N. Each wave then computes 64 x 32,
    which is 4 x 2 repeats. Waves along M are avoided, because each would load the same weights
    again. The repeats are 0 if no layout of the waves suits both the tile and the output's stores.
    """
    k = k.assign(m_repeat=0, n_repeat=0)
    with np.errstate(divide="ignore"):
        for n_waves in (1, 2, 4):  # a later layout that fits replaces an earlier one
            m_waves = k.threads // xdl.WAVE // n_waves
            # One repeat of all the waves together covers `m_step` x `n_step` of the tile.
            m_step, n_step = m_waves * k.xdl, n_waves * k.xdl
            tried = k.assign(m_repeat=k.block_m // m_step, n_repeat=k.block_n // n_step)
            fits = divides(m_step, k.block_m) & divides(n_step, k.block_n)
            fits &= xdl.covers_shuffle(tried)  # the threads can store this layout's result
            k = k.assign(
                m_repeat=np.where(fits, tried.m_repeat, k.m_repeat),
                n_repeat=np.where(fits, tried.n_repeat, k.n_repeat),
            )
    return k


class PreshuffledGemm(XdlGemm):
    """The base of the families for preshuffled weights: rowwise, block-scale and MXFP4."""

    max_shuffled_repeats = 2
    """The most repeats of the result that pass through LDS at a time on their way to memory."""
    shuffled_element_bytes = 4
    """The size of one accumulator while the result passes through LDS."""

    def generate(self, axes: Axes, problem: Gemm, device: Device) -> Grid:
        """Returns a kernel for each useful combination of the parameter values in `axes`."""
        k = xdl.output_tiles({**axes, "xdl": (XDL,)}, self.max_shuffled_repeats)
        # A name does not state the repeats, so only the layout that the name implies can be used.
        k = k[with_implied_repeats(k).n_repeat == k.n_repeat]
        return xdl.generate_one_byte(
            k, axes
        )  # adds each K step, way to load the tiles, and pipeline

    def pipeline_rules(self, k: Grid, problem: Gemm, device: Device) -> Rules:
        """Yields the rules that CK's main loop sets for a kernel, at any M, N and K."""
        yield from xdl.one_byte_rules(k)
        b_vector_bytes = k.b_k1
        suits_weights = (k.xdl == XDL) & (b_vector_bytes == 16)
        yield "the weights are stored for 16x16 instructions", suits_weights
        threads_copying_a = k.a_k0 * k.a_rows
        yield "not every thread copies A", (k.pipeline <= 2) | (threads_copying_a == k.threads)

    def shape_rules(self, k: Grid, problem: Gemm, device: Device) -> Rules:
        """Yields the rules that a kernel must pass to run the problem's sizes."""
        _, n_waves = xdl.waves(k)
        _, stored_k = self.stored(problem)  # K in bytes, which is K / 2 for fp4
        yield (
            "N is not a multiple of 16 for each wave along it",
            multiple_of("N", problem.N, "16 x the waves along N", XDL * n_waves),
        )
        yield (
            "K is not a multiple of the kernel's K step times split_k",
            multiple_of("K", stored_k, "KPerBlock x splitK", k.block_k * k.split_k),
        )
        yield from super().shape_rules(k, problem, device)

    @staticmethod
    def loads(k: Any) -> tuple[Any, Any]:
        """Returns a thread's loads of A and of B in one K step, as CK's schedulers count them."""
        # A thread copies its share of a tile in vectors of `a_k1` or `b_k1` elements.
        share_of_row = k.block_k / k.threads  # the elements that a thread copies for each tile row
        return k.block_m * share_of_row // k.a_k1, k.block_n * share_of_row // k.b_k1

    def minimum_occupancy(self, k: Any) -> Any:
        """Returns the launch bound: how many waves the compiler must fit on each SIMD."""
        return 2

    def usage(self, k: Any, problem: Gemm, device: Device) -> xdl.Usage:
        """Estimates each kernel's LDS and registers, and how many K steps ahead it loads."""
        # The same LDS holds A's tile during the main loop, and then each piece of the result.
        a_bytes = k.block_m * k.block_k
        result_bytes = (
            xdl.shuffle_bytes(k) * self.shuffled_element_bytes // 4
        )  # `shuffle_bytes` assumes fp32
        lds_buffers = np.where(k.pipeline == 1, 1, 2)
        # A wave holds each of its `n_repeat` operands of B twice. It holds its `m_repeat` operands
        # of A once in pipeline v1 and twice in v2, while v3 holds only two of them at a time.
        a_operands = np.where(k.pipeline == 3, 2, k.pipeline * k.m_repeat)
        b_operands = 2 * k.n_repeat
        # An operand has `XDL` x `block_k` bytes, spread over the wave's registers of 4 bytes each.
        operand_registers = (b_operands + a_operands) * XDL * k.block_k / xdl.WAVE / 4
        # The block's threads share the accumulators, and the tiles of A on their way to LDS.
        accumulators = k.block_m * k.block_n
        staging_registers = np.where(k.pipeline == 2, 2, 1) * a_bytes / 4
        other_registers = 24  # an allowance for addresses, counters and the like
        registers = (
            other_registers + operand_registers + (accumulators + staging_registers) / k.threads
        )
        return xdl.Usage(
            lds_bytes=np.maximum(a_bytes, result_bytes) * lds_buffers,
            registers=registers,
            loads_in_flight=np.where(k.pipeline == 2, 2, 1.5),
            minimum_occupancy=self.minimum_occupancy(k),
        )

    def prefetch_stages(self, k: Any, problem: Gemm) -> Any:
        """Returns how many K steps each kernel loads before its main loop."""
        return np.where(k.pipeline == 2, 3, 2)

    def variant_loops(self, k: Any, problem: Gemm, loops: int) -> int:
        """Returns the fewest K steps for which CK compiles the same code as for `loops` steps.

        The main loop runs two steps at a time, so shapes with 5, 7 or 9 steps can share a build.
        """
        return xdl.fewest_loops(loops, int(self.prefetch_stages(k, problem)), period=2)

    def tiling(self, k: Grid, problem: Gemm, device: Device) -> cost.Tiling:
        """Describes each kernel's work on the problem, for the cost model."""
        tiling = super().tiling(k, problem, device)
        # Each further wave along M loads the block's weights again.
        m_waves, _ = xdl.waves(k)
        extra_b_bytes = (m_waves - 1) * k.block_n * k.block_k
        # Only A is read from LDS, and a wave multiplies each element by all of its columns of B.
        uses_per_lds_read = k.n_repeat * XDL
        return replace(
            tiling, loop_bytes=tiling.loop_bytes + extra_b_bytes, wave_reuse=uses_per_lds_read
        )

    def suits_aiter(self, k: Any, problem: Gemm) -> Any:
        """Returns which kernels AITER can run. AITER needs whole tiles along N, and no bias."""
        whole_tiles = (problem.N % k.block_n == 0) & self.has_full_vectors(k, problem)
        return whole_tiles & (not problem.bias)


_NAMES = PreshuffledNames("a8w8_bpreshuffle", "{c_vector}x{c_vector}x1")


class PreshuffledRowwiseGemm(PreshuffledGemm):
    """`DeviceGemmMultiD_Xdl_CShuffle_V3_BPreshuffle`: 8 bits with rowwise or per-tensor scales."""

    title = "CK preshuffled GEMM"
    space_file = "ck/gemm_preshuffle.json"
    template = "gemm_preshuffle.hip.j2"
    aiter_module = like_aiter.PRESHUFFLED  # our builds copy this module's compiler flags
    examples = tuple(example(dtype, preshuffle=True) for dtype in ("int8", "fp8"))
    schemes = (*ROWWISE, *PER_TENSOR)
    feature = "preshuffle"  # this family's name in the cost model
    two_buffer_pipelines = (2, 3)  # pipelines v2 and v3 use two LDS buffers
    short_pipelines = ()  # no pipeline can run a K that is too short for its main loop

    def takes_layout(self, problem: Gemm) -> bool:
        return problem.preshuffle and not problem.batched

    def names(self, problem: Gemm) -> NameFormat:
        return _NAMES

    def pipeline_rules(self, k: Grid, problem: Gemm, device: Device) -> Rules:
        yield from super().pipeline_rules(k, problem, device)
        yield "no such pipeline", one_of("the pipeline's version", k.pipeline, (1, 2, 3))
        min_m_repeat = np.where(k.pipeline == 3, 4, 0)
        yield (
            "pipeline v3 needs 4 repeats along M",
            at_least("MXdlPerWave", k.m_repeat, min_m_repeat),
        )
        if device.architecture.has_double_k_mfma and problem.dtype == "fp8":
            # On gfx950, a thread's operand of one fp8 matrix instruction has 32 bytes. The
            # pipelines fill it from exactly two vectors of A, so a vector (`a_k1`) must have 16.
            yield "fp8 on gfx950 needs 16-byte vectors of A", k.a_k1 == 16

    def minimum_occupancy(self, k: Any) -> Any:
        """Returns CK's launch bound, which follows from CK's own estimate of a thread's registers.

        The bound is 1 wave on each SIMD for 256 registers or more, and otherwise 2 waves.
        """
        _, n_waves = xdl.waves(k)
        a_registers = k.block_m * k.block_k // k.threads // 4 * (1 + n_waves)
        b_registers = k.block_n * k.block_k // k.threads // 4 * 2
        accumulators = k.block_m * k.block_n // k.threads
        return np.where(a_registers + b_registers + accumulators >= 256, 1, 2)

    def suits_aiter(self, k: Any, problem: Gemm) -> Any:
        """Narrows the base class's choice to fp8 with rowwise scales, and a power-of-two split."""
        if problem.scheme != FP8_ROWWISE:
            return False
        return super().suits_aiter(k, problem) & is_power_of_two(k.split_k)


FAMILIES = [PreshuffledRowwiseGemm()]
