"""Makes the random inputs and the expected result with which GEMM kernels are checked and timed.

A "spread" is a standard deviation. MXFP4 packs two fp4 values in a byte, and has one e8m0 scale,
which is a bare power-of-two exponent, for each 32 values along K.
"""

from typing import Any

import torch

from tuner import dtypes
from tuner.ops import schemes
from tuner.ops.gemm import Gemm
from tuner.ops.layouts import (
    shuffle_scales,
    shuffle_weight,
    unpack_fp4,
    unshuffle_scales,
    unshuffle_weight,
)
from tuner.ops.scaling import BLOCK, MX_BLOCK
from tuner.ops.schemes import Scaling
from tuner.ops.workload import Inputs, Random, Workload, full_range_spread

# To limit its memory, the reference works on about this many float64 weights or results at a time.
REFERENCE_ELEMENTS = 2**26
E8M0_ONE = 127  # the e8m0 code of the scale 1.0
FP4_SPREAD = 3  # about the standard deviation of uniformly drawn fp4 codes


class GemmWorkload(Workload):
    """A GEMM takes x, w, x_scale, w_scale, bias and row_counts, and returns one tensor."""

    cold_inputs = (1,)  # input 1, `w`, is timed with a cold cache

    def __init__(self, problem: Gemm) -> None:
        self.problem = problem

    def inputs(self, random: Random) -> Inputs:
        p = self.problem
        if p.scheme == schemes.MXFP4:
            x, x_scale, w, w_scale = self._mx_operands(random)
        else:
            x, x_scale, w, w_scale = self._operands(random)
        bias = row_counts = None
        if p.bias:
            bias = random.operand((*p.out_shape[:-2], p.N), p.out_dtype)
        if p.grouped:
            # The row counts run from a full group down to an empty one.
            row_counts = (
                torch.linspace(p.M, 0, p.B, dtype=torch.float32).round().int().to(random.where)
            )
        if p.preshuffle:
            w = shuffle_weight(w)
        if p.row_pad:
            padded_rows = w.new_empty((p.N, p.w_stride))
            w = padded_rows[:, : p.K].copy_(w)
        return x, w, x_scale, w_scale, bias, row_counts

    def _operands(self, random: Random) -> Inputs:
        """Returns x, x_scale, w and w_scale.

        After scaling, x has a spread of about 1 and w of about 1 / sqrt(K). A sum of K products is
        then near 1, so an fp16 result does not overflow.
        """
        p = self.problem
        batch = p.out_shape[:-2]
        x = random.operand((*batch, p.M, p.K), p.dtype)
        if not p.scheme.is_scaled:
            return x, None, random.operand((*batch, p.N, p.K), p.dtype, spread=p.K**-0.5), None
        w = random.operand((*batch, p.N, p.K), p.dtype)
        x_shape, w_shape = p.scale_shapes
        # Quantised values fill their type's range, so the scales divide that spread out again.
        x_scale = random.scales(x_shape, 1 / full_range_spread(p.dtype))
        if p.preshuffle and p.scheme.scaling is Scaling.BLOCK:
            x_scale = x_scale.mT.contiguous()  # the preshuffled kernels take `x_scale` transposed
        return x, x_scale, w, random.scales(w_shape, p.K**-0.5 / full_range_spread(p.dtype))

    def _mx_operands(self, random: Random) -> Inputs:
        p = self.problem
        x_shape, w_shape = p.scale_shapes
        x, x_scale = random_mxfp4(random, x_shape, spread=1)
        w, w_scale = random_mxfp4(random, w_shape, spread=p.K**-0.5)
        return x, shuffle_scales(x_scale), w, shuffle_scales(w_scale)

    def reference(self, *inputs: Any) -> tuple[torch.Tensor, ...]:
        p = self.problem
        x, w, x_scale, w_scale, bias, _row_counts = inputs
        if p.preshuffle:
            w = unshuffle_weight(w)
        # Undo the scales' layouts, so that `w_scale` has a row for each row of `w`.
        is_mxfp4 = p.scheme == schemes.MXFP4
        if is_mxfp4:
            x_scale = unshuffle_scales(x_scale)[: p.M, : p.K // MX_BLOCK]
            w_scale = unshuffle_scales(w_scale)[: p.N, : p.K // MX_BLOCK]
        elif p.scheme.scaling is Scaling.BLOCK:
            x_scale = x_scale.mT if p.preshuffle else x_scale
            w_scale = w_scale.repeat_interleave(BLOCK, -2)[..., : p.N, :]
        elif p.scheme.scaling is Scaling.TENSOR:
            w_scale = w_scale.expand(*w.shape[:-1], 1)
        x = dequantise(unpack_fp4(x) if is_mxfp4 else x, x_scale)
        out = x.new_empty(p.out_shape, dtype=torch.float32)
        # A step takes some rows of `w`. Each adds B x K weights and B x M results in float64.
        rows_per_step = max(1, REFERENCE_ELEMENTS // (p.B * max(p.K, p.M)))
        for start in range(0, p.N, rows_per_step):
            rows = slice(start, start + rows_per_step)
            w_rows = unpack_fp4(w[..., rows, :]) if is_mxfp4 else w[..., rows, :]
            scale_rows = None if w_scale is None else w_scale[..., rows, :]
            out[..., rows] = x @ dequantise(w_rows, scale_rows).mT
        if bias is not None:
            out = out + bias.unsqueeze(-2)
        return (self.mask_undefined(out, inputs),)

    def result_dtypes(self) -> tuple[str, ...]:
        return (self.problem.out_dtype,)

    def inner_error(self) -> float:
        """Returns the relative error that a correct kernel may have before it rounds its result."""
        # Quantised types get a wider tolerance, as Hopper sums fp8 products with about 14 bits.
        return 1e-3 if dtypes.is_quantised(self.problem.dtype) else super().inner_error()

    def mask_undefined(self, result: torch.Tensor, inputs: Inputs) -> torch.Tensor:
        """Zeroes the rows past each group's row count, which a kernel need not write."""
        if not self.problem.grouped:
            return result
        *_, row_counts = inputs
        rows = torch.arange(self.problem.M, device=result.device)
        is_written = rows < row_counts[:, None]
        return result.where(is_written.unsqueeze(-1), 0)


def random_mxfp4(random: Random, scale_shape: tuple[int, ...], spread: float) -> Inputs:
    """Returns packed fp4 values and random e8m0 scales. The scaled values have about `spread`."""
    shape = (*scale_shape[:-1], scale_shape[-1] * MX_BLOCK // 2)
    pairs = torch.empty(shape, dtype=torch.uint8, device=random.where)
    pairs.random_(generator=random.generator)
    exponents = random.scales(scale_shape, spread / FP4_SPREAD).log2().round() + E8M0_ONE
    return pairs.view(torch.float4_e2m1fn_x2), exponents.byte().view(torch.float8_e8m0fnu)


def dequantise(
    values: torch.Tensor, scales: torch.Tensor | None, dtype: torch.dtype = torch.float64
) -> torch.Tensor:
    """Multiplies `values` by `scales`. With 4 scales in a row, each covers a quarter of the row."""
    values = values.to(dtype)
    if scales is None:
        return values
    blocks = values.reshape(*values.shape[:-1], scales.shape[-1], -1)
    return (blocks * scales.to(dtype).unsqueeze(-1)).flatten(-2)
