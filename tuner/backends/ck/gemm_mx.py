"""Defines the kernel family for `DeviceGemmMX_Xdl_CShuffleV3`, gfx950's GEMM for MXFP4.

The base class, `PreshuffledGemm`, generates, ranks and launches the kernels. This file adds the
rules that come from fp4 values and their scales. There is no split-K: CK would take one split's K
as the row length of the preshuffled weights, and read wrong rows.

`k` holds the kernels' tuning parameters as numpy columns. A block computes a `block_m` x `block_n`
tile in steps of `block_k` bytes along K, and each byte holds two fp4 values. A wave computes
`m_repeat` x `n_repeat` pieces of 16 x 16, its "repeats". A rule is a pair: the reason for
rejection, and a mask of the kernels that pass.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from tuner.backends.ck import like_aiter, xdl
from tuner.backends.ck.gemm_preshuffle import XDL, PreshuffledGemm, PreshuffledNames
from tuner.backends.ck.xdl_gemm import example
from tuner.build.recipe import Build
from tuner.devices import Device
from tuner.kernels import cost
from tuner.kernels.candidate import Candidate
from tuner.kernels.family import Launch
from tuner.kernels.grid import Grid, Rules, ceil_div
from tuner.kernels.naming import NameFormat
from tuner.kernels.requirements import at_most, multiple_of
from tuner.ops.gemm import Gemm
from tuner.ops.schemes import MXFP4

if TYPE_CHECKING:
    from tuner.gpu.device import Gpu

# CK packs 2 x 2 one-byte scales into a 32-bit word. So a word serves two repeats along M or N, and
# two consecutive matrix instructions along K.
PACK = 2
PACK_BYTES = 128  # the bytes along K that one word of scales covers
MAX_PENDING_LOADS = 63  # the largest `vmcnt` that `s_waitcnt` can encode

_NAMES = PreshuffledNames("a4w4_blockscale", "{c_vector}")


class MxGemm(PreshuffledGemm):
    """The family of CK's MXFP4 GEMM kernels."""

    title = "CK MXFP4 GEMM"
    space_file = "ck/gemm_mx.json"
    template = "gemm_mx.hip.j2"
    aiter_module = like_aiter.MX
    examples = (example(MXFP4.dtype),)
    schemes = (MXFP4,)
    feature = "mx"  # the family's name among the cost model's inputs
    # The result passes through LDS on its way to memory, which CK calls the shuffle. Up to 16
    # repeats pass at a time, as 2-byte values.
    max_shuffled_repeats = 16
    shuffled_element_bytes = 2

    def takes_layout(self, problem: Gemm) -> bool:
        """Returns whether the problem is a single GEMM with a 16-bit result."""
        return problem.out_dtype != "fp32" and not problem.batched

    def names(self, problem: Gemm) -> NameFormat:
        """Returns the format of the kernels' names, which is AITER's."""
        return _NAMES

    def stored(self, problem: Gemm) -> tuple[str, int]:
        """Returns the element type as CK sees it, a byte of two fp4 values, and K in bytes."""
        return "int8", problem.K // 2

    def pipeline_rules(self, k: Grid, problem: Gemm, device: Device) -> Rules:
        """Yields the rules that a kernel must pass for CK's main loop to compile, at any shape."""
        yield from super().pipeline_rules(k, problem, device)
        yield "no such pipeline", k.pipeline == 3  # we use only CK's pipeline v3
        yield "a direct load into LDS is not 16 bytes", k.a_k1 == 16  # the bytes in a load of A
        # `m_shuffle` x `n_shuffle` repeats of the result pass through LDS at a time.
        shuffles_whole_words = (k.m_shuffle % PACK == 0) & (k.n_shuffle % PACK == 0)
        steps_whole_words = k.block_k % PACK_BYTES == 0
        yield (
            "the tile does not cover whole words of packed scales",
            shuffles_whole_words & steps_whole_words,
        )

        # In each K step, a thread first loads the weights (B) and the scales, which are the early
        # loads, and then the activations (A).
        a_loads, b_loads = self.loads(k)
        scale_loads = (k.m_repeat + k.n_repeat) // PACK * (k.block_k // PACK_BYTES)
        early_loads = b_loads + scale_loads
        yield (
            "too many loads are pending",
            at_most("the count of pending loads", early_loads, MAX_PENDING_LOADS),
        )
        # If `m_repeat` is over 2, CK splits a K step into one slot for each repeat along M, and
        # spreads the loads over the slots. The last two slots share the loads of A, and the others
        # the early loads. A slot needs at least one load, and at most one for each instruction.
        early_slots = np.maximum(k.m_repeat - 2, 1)  # the 1 only avoids a division by zero
        loads_per_late_slot = a_loads // 2
        instructions_per_slot = k.n_repeat * k.block_k // 64  # an instruction takes 64 bytes of K
        fewest_loads = np.minimum(early_loads // early_slots, loads_per_late_slot)
        most_loads = np.maximum(ceil_div(early_loads, early_slots), loads_per_late_slot)
        can_interleave = (fewest_loads >= 1) & (most_loads <= instructions_per_slot)
        yield "the loads cannot be scheduled", (k.m_repeat == 2) | can_interleave

    def shape_rules(self, k: Grid, problem: Gemm, device: Device) -> Rules:
        """Yields the rules that relate a kernel to the problem's sizes."""
        _, n_waves = xdl.waves(k)
        # Each wave needs whole words of scales along N, and a word covers 2 repeats of 16 columns.
        yield (
            "N is not a multiple of 32 x the waves along N",
            multiple_of("N", problem.N, "32 x the waves along N", PACK * XDL * n_waves),
        )
        yield from super().shape_rules(k, problem, device)

    def minimum_occupancy(self, k: Any) -> Any:
        """Returns the launch bound: 2 waves on each SIMD for a small tile, and otherwise 1."""
        return np.where(k.block_m * k.block_n * k.block_k <= 128**3, 2, 1)

    def tiling(self, k: Grid, problem: Gemm, device: Device) -> cost.Tiling:
        """Returns each kernel's work and resources, which are the cost model's input."""
        tiling = super().tiling(k, problem, device)
        # The base class counted one multiply-add for each byte along K, and a byte has two values.
        return replace(tiling, dtype=problem.dtype, loop_flops=2 * tiling.loop_flops)

    def roundings(self, problem: Gemm, candidate: Candidate) -> int:
        """Returns how often the result is rounded. Adding the bias afterwards rounds it again."""
        return 2 if problem.bias else 1

    def suits_aiter(self, k: Any, problem: Gemm) -> Any:
        """Returns a mask of the kernels that AITER can run for this shape.

        AITER adds no bias after these kernels. Unlike our launch, it also cannot narrow a kernel's
        loads and stores to suit N and K, or cut a matrix of 2 GiB into several launches.
        `has_full_vectors` is true for the kernels that need neither.
        """
        return self.has_full_vectors(k, problem) & (not problem.bias)

    def load(
        self, problem: Gemm, gpu: "Gpu", candidate: Candidate, builds: Sequence[Build]
    ) -> Launch:
        """Returns the function that launches the candidate, and adds the bias if there is one."""
        launch_gemm = super().load(problem, gpu, candidate, builds)

        def with_bias(
            empty: Any, x: Any, w: Any, x_scale: Any, w_scale: Any, bias: Any, _row_counts: Any
        ) -> Any:
            # This kernel's epilogue takes no operands, so torch adds the bias afterwards.
            return launch_gemm(empty, x, w, x_scale, w_scale, None, None).add_(bias.view(-1))

        return with_bias if problem.bias else launch_gemm


FAMILIES = [MxGemm()]
