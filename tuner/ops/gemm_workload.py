"""Makes a GEMM's inputs (x, w, x_scale, w_scale, bias, row_counts) and its reference result."""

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
from tuner.ops.workload import Inputs, Random, Workload, unit

# The reference holds this many weights in double precision at a time.
REFERENCE_ELEMENTS = 2**26
E8M0_ONE = 127
FP4_SPREAD = 3  # about the standard deviation of uniformly drawn fp4 codes


class GemmWorkload(Workload):
    """A GEMM takes x, w, x_scale, w_scale, bias and row_counts, and returns one tensor."""

    streamed = (1,)

    def __init__(self, problem: Gemm) -> None:
        self.problem = problem

    def inputs(self, random: Random) -> Inputs:
        p = self.problem
        x, x_scale, w, w_scale = (
            self._mx_operands(random) if p.scheme == schemes.MXFP4 else self._operands(random)
        )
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
            w = w.new_empty((p.N, p.w_stride))[:, : p.K].copy_(w)
        return x, w, x_scale, w_scale, bias, row_counts

    def _operands(self, random: Random) -> Inputs:
        """Returns x, x_scale, w and w_scale, whose product is near 1 and so fits fp16."""
        p = self.problem
        batch = p.out_shape[:-2]
        x = random.operand((*batch, p.M, p.K), p.dtype)
        if not p.scheme.is_scaled:
            return x, None, random.operand((*batch, p.N, p.K), p.dtype, spread=p.K**-0.5), None
        w = random.operand((*batch, p.N, p.K), p.dtype)
        x_shape, w_shape = p.scale_shapes
        x_scale = random.scales(x_shape, 1 / unit(p.dtype))
        if p.preshuffle and p.scheme.scaling is Scaling.BLOCK:
            x_scale = x_scale.mT.contiguous()
        return x, x_scale, w, random.scales(w_shape, p.K**-0.5 / unit(p.dtype))

    def _mx_operands(self, random: Random) -> Inputs:
        p = self.problem
        x_shape, w_shape = p.scale_shapes
        x, x_scale = random_mxfp4(random, x_shape, 1)
        w, w_scale = random_mxfp4(random, w_shape, p.K**-0.5)
        return x, shuffle_scales(x_scale), w, shuffle_scales(w_scale)

    def reference(self, *inputs: Any) -> tuple[torch.Tensor, ...]:
        p = self.problem
        x, w, x_scale, w_scale, bias, _ = inputs
        if p.preshuffle:
            w = unshuffle_weight(w)
        unpack = unpack_fp4 if p.scheme == schemes.MXFP4 else torch.as_tensor
        if p.scheme == schemes.MXFP4:
            x_scale = unshuffle_scales(x_scale)[: p.M, : p.K // MX_BLOCK]
            w_scale = unshuffle_scales(w_scale)[: p.N, : p.K // MX_BLOCK]
        elif p.scheme.scaling is Scaling.BLOCK:
            x_scale = x_scale.mT if p.preshuffle else x_scale
            w_scale = w_scale.repeat_interleave(BLOCK, -2)[..., : p.N, :]
        elif p.scheme.scaling is Scaling.TENSOR:
            w_scale = w_scale.expand(*w.shape[:-1], 1)
        x = dequantise(unpack(x), x_scale)
        out = x.new_empty(p.out_shape, dtype=torch.float32)
        step = max(1, REFERENCE_ELEMENTS // (p.B * max(p.K, p.M)))
        for start in range(0, p.N, step):
            rows = (..., slice(start, start + step), slice(None))
            part = dequantise(unpack(w[rows]), None if w_scale is None else w_scale[rows])
            out[..., start : start + step] = x @ part.mT
        return (self.defined(out if bias is None else out + bias.unsqueeze(-2), inputs),)

    def result_dtypes(self) -> tuple[str, ...]:
        return (self.problem.out_dtype,)

    def inner_error(self) -> float:
        # Hopper sums fp8 products with about 14 bits.
        return 1e-3 if dtypes.is_quantised(self.problem.dtype) else super().inner_error()

    def defined(self, result: torch.Tensor, inputs: Inputs) -> torch.Tensor:
        if not self.problem.grouped:
            return result
        rows = torch.arange(self.problem.M, device=result.device)
        return result.where((rows < inputs[-1][:, None]).unsqueeze(-1), 0)


def random_mxfp4(random: Random, scale_shape: tuple[int, ...], spread: float) -> Inputs:
    """Returns packed values and their uneven e8m0 scales, which together have about this spread."""
    shape = (*scale_shape[:-1], scale_shape[-1] * MX_BLOCK // 2)
    pairs = torch.empty(shape, dtype=torch.uint8, device=random.where)
    pairs.random_(generator=random.generator)
    exponents = random.scales(scale_shape, spread / FP4_SPREAD).log2().round() + E8M0_ONE
    return pairs.view(torch.float4_e2m1fn_x2), exponents.byte().view(torch.float8_e8m0fnu)


def dequantise(
    values: torch.Tensor, scales: torch.Tensor | None, dtype: torch.dtype = torch.float64
) -> torch.Tensor:
    """Applies the scales. Their last dimension cuts each row of `values` into equal blocks."""
    values = values.to(dtype)
    if scales is None:
        return values
    blocks = values.reshape(*values.shape[:-1], scales.shape[-1], -1)
    return (blocks * scales.to(dtype).unsqueeze(-1)).flatten(-2)
