"""Defines the kernel family for `DeviceGemmMultiD_Xdl_CShuffle_V3`, CK's GEMM for plain weights.

The kernels take bf16, fp16, and 8-bit types with rowwise or per-tensor scales.

The methods' argument `k` is a table of kernels, with a numpy column for each tuning parameter. For
example, `k.block_m` has each kernel's MPerBlock. A method that returns `Rules` yields pairs of a
reason for rejection and a mask of the kernels that pass.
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

# This limits a thread's estimated registers apart from its accumulators. It lies between two real
# builds of large tiles: a kernel estimated at 216 did not spill, and one estimated at 248 spilled
# 268 registers. The hardware's limit is 256, which includes the registers for addresses.
MAX_OPERAND_REGISTERS = 240

FIELDS = (xdl.TILE, xdl.XDL_AND_REPEATS, xdl.CLUSTERS, "{c_vector}x{c_vector}x1", xdl.SCHEDULE)
_NAMES_BY_ELEMENT_BYTES = {
    1: xdl.name_format("a8w8_rowwise", *FIELDS),
    2: xdl.name_format("a16w16", *FIELDS),
}
_UNPREFIXED = xdl.name_format(*FIELDS)
# Matches a name's prefix, such as `a8w8_rowwise_` in `a8w8_rowwise_256x128x128x128_...`.
_PREFIX = re.compile(r"^.*?_(?=\d+x)")


class RowwiseGemm(XdlGemm):
    title = "CK GEMM"
    space_file = "ck/gemm.json"
    template = "gemm_rowwise.hip.j2"
    aiter_module = like_aiter.ROWWISE
    examples = tuple(map(example, ("int8", "fp8", "bf16")))
    schemes = (*UNSCALED, *ROWWISE, *PER_TENSOR)
    feature = "rowwise"  # the cost model's input that marks this family
    two_buffer_pipelines = (4,)  # pipeline v4 has a second LDS buffer

    def takes_layout(self, problem: Gemm) -> bool:
        return not (problem.preshuffle or problem.batched)

    def names(self, problem: Gemm) -> NameFormat:
        return _NAMES_BY_ELEMENT_BYTES[int(dtypes.BYTES[problem.dtype])]

    def proven_kernels(self, problem: Gemm) -> Iterator[dict[str, int | str]]:
        """Yields the kernels that were fastest on some measured shape, with any input type.

        Each is converted to this problem's type so that its K step keeps the same number of bytes.
        For example, an fp8 kernel with `block_k` = 128 becomes a bf16 kernel with `block_k` = 64.
        """
        element_bytes = int(dtypes.BYTES[problem.dtype])
        for name in self.coefficients.proven:
            kernel = _UNPREFIXED.parse(_PREFIX.sub("", name))
            if kernel:
                measured_element_bytes = 1 if name.startswith("a8w8") else 2
                step_bytes = int(kernel["block_k"]) * measured_element_bytes
                yield kernel | {"block_k": step_bytes // element_bytes}

    def generate(self, axes: Axes, problem: Gemm, device: Device) -> Grid:
        return xdl.generate(axes, problem.dtype)

    def pipeline_rules(self, k: Grid, problem: Gemm, device: Device) -> Rules:
        return xdl.pipeline_rules(k)

    def worth_trying(self, k: Grid, problem: Gemm, device: Device) -> Rules:
        accumulators = k.block_m * k.block_n / k.threads
        operand_registers = xdl.registers(k, problem.dtype) - accumulators
        yield "registers would spill", operand_registers <= MAX_OPERAND_REGISTERS
        if problem.dtype == "fp8" and device.gfx == "gfx942":
            # One kernel that passes the rule above, and wins on gfx950, spills 151 registers on
            # gfx942 and reloads them in each K step.
            is_256x256x128 = (k.block_m == 256) & (k.block_n == 256) & (k.block_k == 128)
            has_4x4_repeats_of_32 = (k.xdl == 32) & (k.m_repeat == 4) & (k.n_repeat == 4)
            yield "registers would spill", ~(is_256x256x128 & has_4x4_repeats_of_32)

    def usage(self, k: Any, problem: Gemm, device: Device) -> xdl.Usage:
        """Estimates the LDS and the registers that each kernel takes."""
        return xdl.usage(k, problem.dtype, device)

    def prefetch_stages(self, k: Any, problem: Gemm) -> Any:
        return xdl.prefetch_stages(k, problem.dtype)

    def variant_loops(self, k: Any, problem: Gemm, loops: int) -> int:
        """Returns the fewest K steps for which CK compiles the same code as for `loops` steps."""
        return xdl.variant_loops(k, problem.dtype, loops)

    def suits_aiter(self, k: Any, problem: Gemm) -> Any:
        """Returns which kernels AITER can run.

        AITER's vector widths are fixed. Split-K is refused because AITER would add a bias once for
        each split, and a row of AITER's table applies to calls both with and without a bias.
        """
        if problem.scheme not in ROWWISE:
            return False
        b_load_bytes = k.block_k // k.b_k0  # this is CK's BK1, and an element is one byte
        return (b_load_bytes == 16) & self.has_full_vectors(k, problem) & (k.split_k == 1)


FAMILIES = [RowwiseGemm()]
