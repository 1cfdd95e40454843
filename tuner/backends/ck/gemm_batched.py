"""Defines the kernel family for CK's batched GEMM, `DeviceBatchedGemmMultiD_Xdl_CShuffle_V3`.

The kernels are those of the plain GEMM, `RowwiseGemm`, run on `B` pairs of matrices in one launch.
This file gives them their own template and names, and its own choice of kernels and rules. In each
method, `k` is not the dimension K: it holds many kernels, with a numpy column for each parameter.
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
    """CK's GEMM for a batch of equal-sized products, with weights that are not preshuffled."""

    title = "CK batched GEMM"
    template = "gemm_batched.hip.j2"
    aiter_module = like_aiter.BATCHED  # our builds copy this AITER module's flags and padding
    # These small problems test that the template works with a release of CK.
    examples = tuple(example(dtype, B=2) for dtype in ("int8", "fp8", "bf16"))
    feature = "batched"  # the family's name among the inputs of the cost model

    def takes_layout(self, problem: Gemm) -> bool:
        """Returns whether the problem's kind of batch and layout of weights suit this family."""
        return problem.B > 1 and not (problem.preshuffle or problem.grouped)

    def names(self, problem: Gemm) -> NameFormat:
        """Returns the format in which a kernel's name spells out its parameters."""
        return _16_BIT_NAMES.get(problem.dtype, _8_BIT_NAMES)

    def generate(self, axes: Axes, problem: Gemm, device: Device) -> Grid:
        """Returns the kernels to consider, given the values to try for each parameter (`axes`).

        For 8-bit types, these are the plain GEMM's kernels. For 16-bit types, some kernels with the
        shortest K step, 64 bytes, also get loads under 16 bytes, because AITER's list has them.
        """
        if problem.scheme.is_scaled:  # the 8-bit types
            return super().generate(axes, problem, device)
        k = xdl.generate(axes, problem.dtype, narrow_step_bytes=64)  # adds the narrow loads
        has_longer_step = k.block_k > 32  # 32 elements are 64 bytes
        # `a_k0` loads cover one K step of a row of A, and `b_k0` loads one of B.
        has_equal_loads = k.a_k0 == k.b_k0
        has_16_byte_loads = k.a_k0 == 4
        # AITER's list has narrow loads only with four waves, and with CK's pipeline v2 or v3.
        may_be_narrow = (k.threads == 256) & np.isin(k.pipeline, (2, 3))
        is_kept_at_shortest_step = has_equal_loads & (has_16_byte_loads | may_be_narrow)
        return k[has_longer_step | is_kept_at_shortest_step]

    def shape_rules(self, k: Grid, problem: Gemm, device: Device) -> Rules:
        """Yields the rules for running this shape, each as a reason and the kernels that pass."""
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
        is_unsplit = k.split_k == 1
        if problem.dtype == "bf16" and problem.out_dtype == "bf16":
            # AITER, unlike our own launch, cannot narrow its loads and stores to fit N and K.
            return self.has_full_vectors(k, problem) & is_unsplit
        # AITER's other batched GEMM is for int8, and has the limits of its plain GEMM.
        return (problem.dtype == "int8") & super().suits_aiter(k, problem) & is_unsplit


FAMILIES = [BatchedGemm()]
