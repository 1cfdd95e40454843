"""Implements `tuner.rms_norm` and `tuner.layer_norm`, and registers them as one torch op."""

import os
from typing import Any

import torch
from torch import Tensor

from tuner.errors import TuneError
from tuner.ops.norm import Norm
from tuner.runtime import plans


def rms_norm(
    x: Tensor,
    weight: Tensor,
    eps: float = 1e-6,
    *,
    residual: Tensor | None = None,
    results: str | os.PathLike[str] | None = None,
) -> Any:
    """Computes RMSNorm over the last dimension, by the kernel that the tables name.

    It can be compiled and captured in a graph, and has gradients. See docs/reference/ops.md.

    Args:
        x: [..., N], in bf16 or fp16.
        weight: [N], of the same type.
        eps: Added to the mean square before its root is taken.
        residual: Added to `x` first. It has the same shape and type.
        results: The tables' folder, in place of the one from `tuner.configure`.

    Returns:
        The normalised tensor. With a residual, a pair of that and `x + residual`.

    Raises:
        TuneError: If the arguments do not fit each other or the GPU.
        NoKernelError: If no kernel can run the shape.
    """
    try:
        return _norm(x, weight, None, residual, "rms", eps, results)
    except plans.ARGUMENT_ERRORS:
        plans.require_argument_types(rms_norm, locals())
        raise


def layer_norm(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    residual: Tensor | None = None,
    results: str | os.PathLike[str] | None = None,
) -> Any:
    """Computes LayerNorm over the last dimension, by the kernel that the tables name.

    It can be compiled and captured in a graph, and has gradients. See docs/reference/ops.md.

    Args:
        x: [..., N], in bf16 or fp16.
        weight: [N], of the same type.
        bias: [N], of the same type.
        eps: Added to the variance before its root is taken.
        residual: Added to `x` first. It has the same shape and type.
        results: The tables' folder, in place of the one from `tuner.configure`.

    Returns:
        The normalised tensor. With a residual, a pair of that and `x + residual`.

    Raises:
        TuneError: If the arguments do not fit each other or the GPU.
        NoKernelError: If no kernel can run the shape.
    """
    try:
        return _norm(x, weight, bias, residual, "layer", eps, results)
    except plans.ARGUMENT_ERRORS:
        plans.require_argument_types(layer_norm, locals())
        raise


def _norm(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    residual: Tensor | None,
    norm: str,
    eps: float,
    results: object,
) -> Any:
    if not x.numel():
        _require_operands(x, weight, bias, residual)
        return x.clone() if residual is None else (x.clone(), x + residual)
    folder = None if results is None else str(results)
    if plans.needs_op(x, weight, bias, residual):
        out, *total = _traced(x, weight, bias, residual, norm, eps, folder)
        return (out, *total) if total else out
    return plans.run(_describe, (x, weight, bias, residual), (norm, eps), False, folder)


def _describe(
    gfx: str,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    residual: Tensor | None,
    norm: str,
    eps: float,
) -> Norm:
    """Checks the call's tensors against each other, and returns its problem."""
    _require_operands(x, weight, bias, residual)
    N = x.shape[-1]
    cells = {"M": x.numel() // N, "N": N, "dtype": x.dtype, "norm": norm, "eps": eps}
    cells |= {"residual": residual is not None, "bias": bias is not None}
    p = Norm.from_cells({name: str(value) for name, value in cells.items()}, f"tuner.{norm}_norm")
    plans.require(
        {"weight": weight, "bias": bias, "residual": residual},
        gfx,
        weight=((N,), p.dtype),
        bias=((N,), p.dtype) if p.bias else None,
        residual=(x.shape, p.dtype) if p.residual else None,
    )
    return p


def _require_operands(
    x: Tensor, weight: Tensor, bias: Tensor | None, residual: Tensor | None
) -> None:
    if not x.dim():
        raise TuneError("x has no dimension; give [..., N]")
    for name, tensor in (("weight", weight), ("bias", bias)):
        if tensor is not None and tensor.shape != x.shape[-1:]:
            raise TuneError(f"{name} is {list(tensor.shape)} here; it must be [{x.shape[-1]}]")
    if residual is not None and residual.shape != x.shape:
        raise TuneError(f"residual is {list(residual.shape)}; it must be {list(x.shape)}, as x is")


@torch.library.custom_op("tuner::norm", mutates_args=())
def _traced(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    residual: Tensor | None,
    norm: str,
    eps: float,
    results: str | None,
) -> list[Tensor]:
    found = plans.run(_describe, (x, weight, bias, residual), (norm, eps), False, results)
    return [found] if residual is None else list(found)


@_traced.register_fake
def _(x: Tensor, weight: Tensor, bias: Any, residual: Any, *rest: Any) -> list[Tensor]:
    return [x.new_empty(x.shape) for _ in range(1 if residual is None else 2)]


def _save(ctx: Any, inputs: Any, output: list[Tensor]) -> None:
    x, weight, bias, residual, ctx.norm, ctx.eps, _ = inputs
    ctx.has_bias = bias is not None
    ctx.save_for_backward(x if residual is None else output[1], weight)


def _gradients(ctx: Any, given: list[Tensor]) -> tuple[Tensor | None, ...]:
    """Computes the gradients in plain torch, because only the forward pass is tuned."""
    total, weight = ctx.saved_tensors

    def centred(rows: Tensor) -> Tensor:
        return rows - rows.mean(-1, keepdim=True) if ctx.norm == "layer" else rows

    def column_sums(rows: Tensor) -> Tensor:
        return rows.reshape(-1, len(weight)).sum(0).to(weight.dtype)

    rows, out_grad = centred(total.float()), given[0].float()
    factor = (rows.square().mean(-1, keepdim=True) + ctx.eps).rsqrt()
    # From here, `rows` holds the normalised values. `slopes` starts as the gradient with respect to
    # them, and the next line carries it back through the normalisation.
    rows, slopes = rows * factor, out_grad * weight
    slopes = factor * (centred(slopes) - rows * (slopes * rows).mean(-1, keepdim=True))
    # With a residual, `given[1]` is the gradient of the second result, `x + residual`.
    x_grad = sum(given[1:], slopes).to(total.dtype)
    bias_grad = column_sums(out_grad) if ctx.has_bias else None
    residual_grad = x_grad if given[1:] else None
    return x_grad, column_sums(out_grad * rows), bias_grad, residual_grad, None, None, None


_traced.register_autograd(_gradients, setup_context=_save)
