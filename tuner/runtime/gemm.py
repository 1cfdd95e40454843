"""`tuner.gemm`."""

import os

import torch
from torch import Tensor

from tuner.errors import TuneError
from tuner.ops import scaling
from tuner.ops.gemm import Gemm
from tuner.runtime import plans


def gemm(
    x: Tensor,
    w: Tensor,
    x_scale: Tensor | None = None,
    w_scale: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    row_counts: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    preshuffled: bool = False,
    deterministic: bool = False,
    results: str | os.PathLike[str] | None = None,
) -> Tensor:
    """`x @ w.T` with scales and bias, by the kernel that the tables name. See docs/dispatch.md."""
    results = None if results is None else str(results)
    call = _traced if torch.compiler.is_compiling() else _gemm
    return call(
        x, w, x_scale, w_scale, bias, row_counts, out_dtype, preshuffled, deterministic, results
    )


def _gemm(
    x: Tensor,
    w: Tensor,
    x_scale: Tensor | None,
    w_scale: Tensor | None,
    bias: Tensor | None,
    row_counts: Tensor | None,
    out_dtype: torch.dtype | None,
    preshuffled: bool,
    deterministic: bool,
    results: str | None,
) -> Tensor:
    if not x.numel():
        return _result_like(x, w, out_dtype).zero_() + (0 if bias is None else bias.unsqueeze(-2))
    if x.dim() != 2 and w.dim() == 2:
        rest = (bias, row_counts, out_dtype, preshuffled, deterministic, results)
        is_per_row = x_scale is not None and x_scale.numel() > 1
        rows = x.reshape(-1, x.shape[-1])
        x_scale = x_scale.reshape(len(rows), -1) if x_scale is not None and is_per_row else x_scale
        return _gemm(rows, w, x_scale, w_scale, *rest).view(*x.shape[:-1], -1)
    if w.dim() == 3 and len(w) == len(x) == 1 and row_counts is None:
        return _gemm(
            x, w[0], x_scale, w_scale, bias, None, out_dtype, preshuffled, deterministic, results
        )
    tensors = (x, w, x_scale, w_scale, bias, row_counts)
    out: Tensor = plans.run(_describe, tensors, (out_dtype, preshuffled), deterministic, results)
    return out


def _describe(
    gfx: str,
    x: Tensor,
    w: Tensor,
    x_scale: Tensor | None,
    w_scale: Tensor | None,
    bias: Tensor | None,
    row_counts: Tensor | None,
    out_dtype: torch.dtype | None,
    preshuffled: bool,
) -> Gemm:
    if w.dim() not in (2, 3) or x.dim() != w.dim() or not w.numel():
        raise TuneError(
            f"x is {list(x.shape)} and w is {list(w.shape)}; "
            "give [..., K] and [N, K], or [B, M, K] and [B, N, K]"
        )
    *batch, M, K = x.shape
    N, dtype = w.shape[-2], plans.dtype_name(x.dtype, gfx, "x")
    cells = {"M": M, "N": N, "K": K, "B": batch[0] if batch else 1, "dtype": dtype}
    cells |= {"out_dtype": out_dtype or "", "preshuffle": preshuffled, "bias": bias is not None}
    cells |= {"grouped": row_counts is not None, "scale": _scale(x_scale, w_scale, w)}
    problem = Gemm.from_cells({name: str(value) for name, value in cells.items()}, "tuner.gemm")
    x_scales, w_scales = ((shape, "fp32") for shape in problem.scale_shapes)
    is_scaled = problem.scale != "none"
    plans.require(
        {"w": w, "x_scale": x_scale, "w_scale": w_scale, "bias": bias, "row_counts": row_counts},
        gfx,
        w=((*batch, N, K), dtype),
        x_scale=x_scales if is_scaled else None,
        w_scale=w_scales if is_scaled else None,
        bias=((*batch, N), problem.out_dtype) if problem.bias else None,
        row_counts=(batch, "int32") if problem.grouped else None,
    )
    return problem


def _scale(x_scale: Tensor | None, w_scale: Tensor | None, w: Tensor) -> str:
    """The scales' sizes say how they apply."""
    if x_scale is None or w_scale is None:
        return ""
    if x_scale.numel() == w_scale.numel() == 1:
        return "tensor"
    rows, columns = w.shape[-2:]
    blocks = (-(-rows // scaling.BLOCK), columns // scaling.BLOCK)
    if w_scale.shape[-2:] != blocks or (blocks == (1, rows) and x_scale.shape[-1] == 1):
        return "rowwise"
    return "block"


def _result_like(x: Tensor, w: Tensor, out_dtype: torch.dtype | None) -> Tensor:
    usual = torch.float16 if x.dtype == torch.float16 else torch.bfloat16
    return x.new_empty((*x.shape[:-1], w.shape[-2]), dtype=out_dtype or usual)


_traced = torch.library.custom_op("tuner::gemm", _gemm, mutates_args=())
_traced.register_fake(lambda x, w, *rest: _result_like(x, w, rest[4]))
