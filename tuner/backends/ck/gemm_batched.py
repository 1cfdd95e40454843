"""Defines the kernel family for CK's batched GEMM, `DeviceBatchedGemmMultiD_Xdl_CShuffle_V3`.

The kernels are those of `gemm_rowwise.py`, run on `B` pairs of matrices in one launch. `k` holds
their tuning parameters as numpy columns, which `xdl.py` explains. A rule is a pair: the reason for
rejection, and a mask of the kernels that pass.
"""

from typing import Any

import numpy as np

from tuner.backends.ck import like_aiter, xdl
from tuner.backends.ck.gemm_rowwise import FIELDS, RowwiseGemm
from tuner.backends.ck.xdl_gemm import example
from tuner.devices import Device
from tuner.kernels.grid import Grid, Rules
from tuner.kernels.naming import NameFormat
from tuner.kernels.requirements import at_most
from tuner.kernels.space import Axes
from tuner.ops.gemm import Gemm

MAX_GRID_DEPTH = 65535  # the limit of a launch grid's third dimension
_16_BIT_NAMES = {dtype: xdl.name_format(f"{dtype}_batched", *FIELDS) for dtype in ("bf16", "fp16")}
_8_BIT_NAMES = xdl.name_format("a8w8_batched_rowwise", *FIELDS)


class BatchedGemm(RowwiseGemm):
    title = "CK batched GEMM"
    template = "gemm_batched.hip.j2"
    aiter_module = like_aiter.BATCHED
    examples = tuple(example(dtype, B=2) for dtype in ("int8", "fp8", "bf16"))
    feature = "batched"

    def takes_layout(self, problem: Gemm) -> bool:
        return problem.B > 1 and not (problem.preshuffle or problem.grouped)

    def names(self, problem: Gemm) -> NameFormat:
        return _16_BIT_NAMES.get(problem.dtype, _8_BIT_NAMES)

    def generate(self, axes: Axes, problem: Gemm, device: Device) -> Grid:
        if problem.scheme.is_scaled:
            return super().generate(axes, problem, device)
        # For 16-bit types, the shortest K step is 32 elements (64 bytes). All kernels with a longer
        # step are kept. At the shortest step, A and B must have loads of the same width. Narrow
        # loads, under 16 bytes, are kept only where AITER's list has them: with four waves and
        # pipeline v2 or v3. `a_k0` and `b_k0` count the loads in one step of a row of A and of B.
        k = xdl.generate(axes, problem.dtype, narrow_step_bytes=64)
        has_longer_step = k.block_k > 32
        has_equal_loads = k.a_k0 == k.b_k0
        has_16_byte_loads = k.a_k0 == 4  # four loads cover the 64 bytes
        may_be_narrow = (k.threads == 256) & np.isin(k.pipeline, (2, 3))
        return k[has_longer_step | (has_equal_loads & (has_16_byte_loads | may_be_narrow))]

    def shape_rules(self, k: Grid, problem: Gemm, device: Device) -> Rules:
        yield from super().shape_rules(k, problem, device)
        depth = problem.B * k.split_k
        yield (
            f"the batch times split_k is over {MAX_GRID_DEPTH}",
            at_most("B x split_k", depth, MAX_GRID_DEPTH),
        )

    def suits_aiter(self, k: Any, problem: Gemm) -> Any:
        """Returns which kernels AITER can run. AITER's batched GEMM has no split-K and no bias."""
        if problem.bias:
            return False
        if problem.dtype == "bf16" and problem.out_dtype == "bf16":
            return self.has_full_vectors(k, problem) & (k.split_k == 1)
        return (problem.dtype == "int8") & super().suits_aiter(k, problem) & (k.split_k == 1)


FAMILIES = [BatchedGemm()]
