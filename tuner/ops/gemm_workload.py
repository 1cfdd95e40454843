"""GEMM's inputs, in the order x, w, x_scale, w_scale, bias, row_counts, and its reference."""

from typing import Any

import torch

from tuner import dtypes
from tuner.ops.gemm import Gemm
from tuner.ops.layouts import shuffle_weight, unshuffle_weight
from tuner.ops.scaling import BLOCK
from tuner.ops.workload import Inputs, Random, Workload, unit

# The reference holds this many weights in double precision at a time.
REFERENCE_ELEMENTS = 2**26


class GemmWorkload(Workload):
    streamed = (1,)

    def __init__(self, problem: Gemm) -> None:
        self.problem = problem

    def inputs(self, random: Random) -> Inputs:
        p = self.problem
        batch = p.out_shape[:-2]
        scaled = p.scale != "none"
        # Results are of the order of 1, well inside fp16's range.
        x = random.operand((*batch, p.M, p.K), p.dtype)
        w = random.operand((*batch, p.N, p.K), p.dtype, spread=1 if scaled else p.K**-0.5)
        x_scale = w_scale = bias = row_counts = None
        if scaled:
            x_shape, w_shape = p.scale_shapes
            x_scale = random.scales(x_shape, 1 / unit(p.dtype))
            w_scale = random.scales(w_shape, p.K**-0.5 / unit(p.dtype))
        if p.bias:
            bias = random.operand((*batch, p.N), p.out_dtype)
        if p.grouped:
            # From a full group down to an empty one.
            row_counts = torch.linspace(p.M, 0, p.B, device=random.where).round().int()
        return x, shuffle_weight(w) if p.preshuffle else w, x_scale, w_scale, bias, row_counts

    def reference(self, *inputs: Any) -> tuple[torch.Tensor, ...]:
        p = self.problem
        x, w, x_scale, w_scale, bias, _ = inputs
        if p.preshuffle:
            w = unshuffle_weight(w)
            if p.scale == "block":  # stored with M innermost
                x_scale = x_scale.reshape(-1, p.M).T
        if p.scale == "block":
            w_scale = w_scale.repeat_interleave(BLOCK, -2)[..., : p.N, :]
        elif p.scale == "tensor":
            w_scale = w_scale.expand(*w.shape[:-1], 1)
        x = dequantise(x, x_scale)
        out = torch.empty(p.out_shape, device=x.device)
        step = max(1, REFERENCE_ELEMENTS // (p.B * max(p.K, p.M)))
        for start in range(0, p.N, step):
            rows = (..., slice(start, start + step), slice(None))
            part = dequantise(w[rows], None if w_scale is None else w_scale[rows])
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


def dequantise(
    values: torch.Tensor, scales: torch.Tensor | None, dtype: torch.dtype = torch.float64
) -> torch.Tensor:
    """The last dimension of `scales` cuts each row of `values` into equal blocks."""
    values = values.to(dtype)
    if scales is None:
        return values
    blocks = values.reshape(*values.shape[:-1], scales.shape[-1], -1)
    return (blocks * scales.to(dtype).unsqueeze(-1)).flatten(-2)
