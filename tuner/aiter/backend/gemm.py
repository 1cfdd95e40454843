"""The GEMMs whose tables can hold a CK kernel."""

from typing import Any

from tuner import dtypes
from tuner.aiter import formats
from tuner.aiter.backend.base import AiterFamily
from tuner.aiter.install import installed
from tuner.kernels.family import Launch
from tuner.ops.gemm import Gemm

FP4_ROW_PADDING = 32  # of the result that an old AITER is handed


class AiterGemm(AiterFamily[Gemm]):
    title = "AITER GEMM"
    problem_type = Gemm

    def takes(self, problem: Gemm) -> bool:
        format = formats.format_of(problem)
        takes_bias = format is formats.ROWWISE or not problem.bias
        return bool(format and format.ck_prefix) and takes_bias and problem.out_dtype != "fp32"

    def call(self, aiter: Any, problem: Gemm, gfx: str) -> Launch:
        format, dtype = formats.format_of(problem), dtypes.to_torch(problem.out_dtype, gfx)
        # Telling the version reads every shipped table, and only this family's op differs by it.
        install = installed() if format is formats.A4W4 else None
        is_current = not install or install.is_current

        def launch(
            empty: Any, x: Any, w: Any, x_scale: Any, w_scale: Any, bias: Any, _: Any
        ) -> Any:
            scaled = x, w, x_scale, w_scale
            match format:
                case formats.ROWWISE:
                    return aiter.gemm_a8w8(*scaled, bias=bias, dtype=dtype)
                case formats.PRESHUFFLE:
                    return aiter.gemm_a8w8_bpreshuffle(*scaled, dtype=dtype)
                case formats.BLOCKSCALE:
                    return aiter.gemm_a8w8_blockscale(*scaled, dtype=dtype)
                case formats.BLOCKSCALE_PRESHUFFLE:
                    return aiter.gemm_a8w8_blockscale_bpreshuffle(*scaled, dtype=dtype)
                case formats.BATCHED:
                    return aiter.batched_gemm_a8w8_CK(x, w, x_scale, w_scale.mT, dtype=dtype)
                case formats.BF16_BATCHED:
                    return aiter.batched_gemm_bf16_CK(x, w, dtype=dtype)
                case _ if is_current:
                    return aiter.gemm_a4w4(*scaled, dtype=dtype)
            out = empty((problem.M + -problem.M % FP4_ROW_PADDING, problem.N), dtype=dtype)
            aiter.gemm_a4w4(*scaled, out)
            return out[: problem.M]

        return launch


FAMILIES = [AiterGemm()]
