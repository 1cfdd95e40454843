"""`DeviceGemmMultiD_Xdl_CShuffle_V3_BPreshuffle`: 8 bits with rowwise or per-tensor scales."""

from typing import Any

import numpy as np

from tuner.backends.ck import like_aiter, xdl
from tuner.backends.ck.xdl_gemm import example
from tuner.backends.ck.xdl_preshuffled import Names, PreshuffledGemm
from tuner.devices import Device
from tuner.kernels.grid import Grid, Rules, is_power_of_two
from tuner.kernels.naming import NameFormat
from tuner.ops.gemm import Gemm

_NAMES = Names("a8w8_bpreshuffle", "{c_vector}x{c_vector}x1")


class PreshuffledRowwiseGemm(PreshuffledGemm):
    title = "CK preshuffled GEMM"
    space_file = "ck/gemm_preshuffle.json"
    template = "gemm_preshuffle.hip.j2"
    aiter_module = like_aiter.PRESHUFFLED
    examples = tuple(example(dtype, preshuffle=True) for dtype in ("int8", "fp8"))
    feature = "preshuffle"
    two_buffer_pipelines = (2, 3)
    short_pipelines = ()

    def takes(self, problem: Gemm) -> bool:
        return problem.preshuffle and problem.scale in ("rowwise", "tensor") and not problem.batched

    def names(self, problem: Gemm) -> NameFormat:
        return _NAMES

    def pipeline_rules(self, k: Grid, problem: Gemm, device: Device) -> Rules:
        yield from super().pipeline_rules(k, problem, device)
        yield "no such pipeline", np.isin(k.pipeline, (1, 2, 3))
        yield "pipeline v3 needs 4 repeats along M", (k.pipeline != 3) | (k.m_repeat >= 4)
        if (device.gfx, problem.dtype) == ("gfx950", "fp8"):
            # The pipelines take A's vector for the half of an operand, which is 16 bytes there.
            yield "fp8 on gfx950 needs 16-byte vectors of A", k.a_k1 == 16

    def minimum_occupancy(self, k: Any) -> Any:
        a = k.block_m * k.block_k // k.threads // 4 * (1 + xdl.waves(k)[1])
        b = k.block_n * k.block_k // k.threads // 4 * 2
        return np.where(a + b + k.block_m * k.block_n // k.threads >= 256, 1, 2)

    def exportable(self, k: Any, problem: Gemm) -> Any:
        if (problem.dtype, problem.scale) != ("fp8", "rowwise"):
            return False
        return super().exportable(k, problem) & is_power_of_two(k.split_k)


FAMILIES = [PreshuffledRowwiseGemm()]
