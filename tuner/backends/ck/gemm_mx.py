"""Describes `DeviceGemmMX_Xdl_CShuffleV3`, gfx950's GEMM for preshuffled MXFP4 weights.

`block_k` counts bytes, and a byte holds two fp4 elements. There is no split-K: the kernel would use
one split's K as the weights' row length, and so read the wrong rows.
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

# This many instructions along each of M, N and K share one word of scales.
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
    feature = "mx"
    max_shuffled = 16
    sum_bytes = 2

    def takes_layout(self, problem: Gemm) -> bool:
        return problem.out_dtype != "fp32" and not problem.batched

    def names(self, problem: Gemm) -> NameFormat:
        return _NAMES

    def stored(self, problem: Gemm) -> tuple[str, int]:
        return "int8", problem.K // 2

    def pipeline_rules(self, k: Grid, problem: Gemm, device: Device) -> Rules:
        yield from super().pipeline_rules(k, problem, device)
        yield "no such pipeline", k.pipeline == 3
        yield "loads straight to LDS take 16 bytes", k.a_k1 == 16
        in_packs = (k.m_shuffle % PACK == 0) & (k.n_shuffle % PACK == 0)
        yield "the tile cuts across words of scales", in_packs & (k.block_k % PACK_BYTES == 0)

        a_loads, b_loads = self.loads(k)
        early_loads = b_loads + (k.m_repeat + k.n_repeat) // PACK * (k.block_k // PACK_BYTES)
        yield "too many loads are pending", at_most("their count", early_loads, MAX_PENDING_LOADS)
        # If `m_repeat` is over 2, CK interleaves the loads with each repeat's matrix instructions.
        # A repeat then needs at least one load, and no more loads than instructions.
        stages, instructions = np.maximum(k.m_repeat - 2, 1), k.n_repeat * k.block_k // 64
        fewest = np.minimum(early_loads // stages, a_loads // 2)
        most = np.maximum(ceil_div(early_loads, stages), a_loads // 2)
        yield (
            "the loads cannot be scheduled",
            (k.m_repeat == 2) | ((fewest >= 1) & (most <= instructions)),
        )

    def shape_rules(self, k: Grid, problem: Gemm, device: Device) -> Rules:
        yield (
            "N is not a multiple of 32 for each wave along it",
            multiple_of("N", problem.N, "32 x the waves along N", PACK * XDL * xdl.waves(k)[1]),
        )
        yield from super().shape_rules(k, problem, device)

    def minimum_occupancy(self, k: Any) -> Any:
        return np.where(k.block_m * k.block_n * k.block_k <= 128**3, 2, 1)

    def tiling(self, k: Grid, problem: Gemm, device: Device) -> cost.Tiling:
        tiling = super().tiling(k, problem, device)
        return replace(tiling, dtype=problem.dtype, loop_flops=2 * tiling.loop_flops)

    def roundings(self, problem: Gemm, candidate: Candidate) -> int:
        return 1 + problem.bias

    def suits_aiter(self, k: Any, problem: Gemm) -> Any:
        return self.has_full_vectors(k, problem) & (not problem.bias)

    def load(
        self, problem: Gemm, gpu: "Gpu", candidate: Candidate, builds: Sequence[Build]
    ) -> Launch:
        product = super().load(problem, gpu, candidate, builds)

        def with_bias(
            empty: Any, x: Any, w: Any, x_scale: Any, w_scale: Any, bias: Any, _: Any
        ) -> Any:
            # This kernel's epilogue takes no operands, so torch adds the bias afterwards.
            return product(empty, x, w, x_scale, w_scale, None, None).add_(bias.view(-1))

        return with_bias if problem.bias else product


FAMILIES = [MxGemm()]
