"""Describes `DeviceGemmMultiD_Xdl_CShuffle_V3`, CK's GEMM for plain weights.

It takes bf16, fp16, and 8-bit types with rowwise or per-tensor scales.
"""

import re
from collections.abc import Iterator
from typing import Any

from tuner import dtypes
from tuner.backends.ck import like_aiter, xdl
from tuner.backends.ck.xdl_gemm import XdlGemm, example
from tuner.devices import Device
from tuner.kernels.grid import Grid, Rules
from tuner.kernels.naming import NameFormat
from tuner.kernels.space import Axes
from tuner.ops.gemm import Gemm
from tuner.ops.schemes import PER_TENSOR, ROWWISE, UNSCALED

# Loads and operands share 256 registers with the addresses. In real builds of large tiles, a kernel
# estimated at 216 registers did not spill, and a kernel estimated at 248 spilled 268 registers.
MAX_OPERAND_REGISTERS = 240

FIELDS = (xdl.TILE, xdl.WAVES, xdl.CLUSTERS, "{c_vector}x{c_vector}x1", xdl.SCHEDULE)
_NAMES = {1: xdl.name_format("a8w8_rowwise", *FIELDS), 2: xdl.name_format("a16w16", *FIELDS)}
_UNPREFIXED = xdl.name_format(*FIELDS)


class RowwiseGemm(XdlGemm):
    title = "CK GEMM"
    space_file = "ck/gemm.json"
    template = "gemm_rowwise.hip.j2"
    aiter_module = like_aiter.ROWWISE
    examples = tuple(map(example, ("int8", "fp8", "bf16")))
    schemes = (*UNSCALED, *ROWWISE, *PER_TENSOR)
    feature = "rowwise"
    two_buffer_pipelines = (4,)

    def takes_layout(self, problem: Gemm) -> bool:
        return not (problem.preshuffle or problem.batched)

    def names(self, problem: Gemm) -> NameFormat:
        return _NAMES[int(dtypes.BYTES[problem.dtype])]

    def proven_kernels(self, problem: Gemm) -> Iterator[dict[str, int | str]]:
        """Yields the kernels that won with any input type, converted to this problem's type.

        `block_k` is rescaled so that a K step keeps the same number of bytes.
        """
        for name in self.coefficients.proven:
            if kernel := _UNPREFIXED.parse(re.sub(r"^.*?_(?=\d+x)", "", name)):
                step_bytes = int(kernel["block_k"]) * (1 if name.startswith("a8w8") else 2)
                yield kernel | {"block_k": step_bytes // int(dtypes.BYTES[problem.dtype])}

    def generate(self, axes: Axes, problem: Gemm, device: Device) -> Grid:
        return xdl.generate(axes, problem.dtype)

    def pipeline_rules(self, k: Grid, problem: Gemm, device: Device) -> Rules:
        return xdl.pipeline_rules(k)

    def worth_trying(self, k: Grid, problem: Gemm, device: Device) -> Rules:
        sums = k.block_m * k.block_n / k.threads
        yield "it would spill", xdl.registers(k, problem.dtype) - sums <= MAX_OPERAND_REGISTERS
        if problem.dtype == "fp8" and device.gfx == "gfx942":
            # This tile wins on gfx950. On gfx942 it spills 151 registers, and reloads them in each
            # K step.
            tile = (k.block_m == 256) & (k.block_n == 256) & (k.block_k == 128)
            yield "it would spill", ~(tile & (k.xdl == 32) & (k.m_repeat == 4) & (k.n_repeat == 4))

    def usage(self, k: Any, problem: Gemm, device: Device) -> xdl.Usage:
        return xdl.usage(k, problem.dtype, device)

    def prefetch_stages(self, k: Any, problem: Gemm) -> Any:
        return xdl.prefetch_stages(k, problem.dtype)

    def variant_loops(self, k: Any, problem: Gemm, loops: int) -> int:
        return xdl.variant_loops(k, problem.dtype, loops)

    def suits_aiter(self, k: Any, problem: Gemm) -> Any:
        """Returns which kernels AITER can run.

        AITER's vector widths are fixed. Splits are refused because its table's key does not say
        whether a call has a bias, and it would add a bias once for each split.
        """
        if problem.scheme not in ROWWISE:
            return False
        vectors = (k.block_k // k.b_k0 == 16) & self.has_full_vectors(k, problem)
        return vectors & (k.split_k == 1)


FAMILIES = [RowwiseGemm()]
