"""Implements `tuner.rms_norm` and `tuner.layer_norm`, which run the tuned tables' kernels.

Both end in `plans.run`, which caches a launch for each combination of shapes. Only the first call
of each combination runs `_describe`, which checks the tensors and makes the table's key. Under
autograd, `torch.compile` or the profiler, a call goes through the torch op `tuner::norm`.
"""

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
        results: The tables' folder, instead of the folder given to `tuner.configure`.

    Returns:
        The normalised tensor. With a residual, a pair of that and `x + residual`.

    Raises:
        TuneError: If the arguments do not fit each other or the GPU.
        NoKernelError: If no kernel can run the shape.
    """
    try:
        return _norm(x, weight, None, residual, "rms", eps, results)
    except plans.ARGUMENT_ERRORS:
        # Types are checked only after a failure, so that a successful call does not pay for it.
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
        results: The tables' folder, instead of the folder given to `tuner.configure`.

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
        outputs = _norm_op(x, weight, bias, residual, norm, eps, folder)
        return outputs[0] if residual is None else tuple(outputs)
    tensors = (x, weight, bias, residual)
    return plans.run(_describe, tensors, (norm, eps), deterministic=False, results=folder)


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
    problem = Norm.from_cells(
        {name: str(value) for name, value in cells.items()}, f"tuner.{norm}_norm"
    )
    plans.require(
        {"weight": weight, "bias": bias, "residual": residual},
        gfx,
        weight=((N,), problem.dtype),
        bias=((N,), problem.dtype) if problem.bias else None,
        residual=(x.shape, problem.dtype) if problem.residual else None,
    )
    return problem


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
def _norm_op(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    residual: Tensor | None,
    norm: str,
    eps: float,
    results: str | None,
) -> list[Tensor]:
    """Returns `[out]`, or `[out, x + residual]`: a torch op must always return the same type."""
    tensors = (x, weight, bias, residual)
    outputs = plans.run(_describe, tensors, (norm, eps), deterministic=False, results=results)
    return [outputs] if residual is None else list(outputs)


@_norm_op.register_fake
def _fake_norm(x: Tensor, weight: Tensor, bias: Any, residual: Any, *rest: Any) -> list[Tensor]:
    return [x.new_empty(x.shape) for _ in range(1 if residual is None else 2)]


def _save_for_backward(ctx: Any, inputs: Any, output: list[Tensor]) -> None:
    x, weight, bias, residual, norm, eps, _ = inputs
    ctx.norm, ctx.eps, ctx.has_bias = norm, eps, bias is not None
    norm_input = x if residual is None else output[1]  # `x + residual`
    ctx.save_for_backward(norm_input, weight)


def _gradients(ctx: Any, output_grads: list[Tensor]) -> tuple[Tensor | None, ...]:
    """Computes the gradients in plain torch, because only the forward pass is tuned."""
    norm_input, weight = ctx.saved_tensors

    def centred(rows: Tensor) -> Tensor:
        """Subtracts each row's mean for LayerNorm. RMSNorm does not centre."""
        return rows - rows.mean(-1, keepdim=True) if ctx.norm == "layer" else rows

    def column_sums(rows: Tensor) -> Tensor:
        return rows.reshape(-1, len(weight)).sum(0).to(weight.dtype)

    # Repeat the forward pass, up to the multiplication by `weight`.
    normalised = centred(norm_input.float())
    inverse_rms = (normalised.square().mean(-1, keepdim=True) + ctx.eps).rsqrt()
    normalised = normalised * inverse_rms

    # With y = `normalised` and g = the gradient of y, the gradient of the input is
    # inverse_rms * (centred(g) - y * mean(g * y)).
    out_grad = output_grads[0].float()
    normalised_grad = out_grad * weight
    projection = (normalised_grad * normalised).mean(-1, keepdim=True)
    x_grad = inverse_rms * (centred(normalised_grad) - normalised * projection)
    has_residual = len(output_grads) == 2
    if has_residual:
        x_grad = x_grad + output_grads[1]  # the gradient of the second result, `x + residual`
    x_grad = x_grad.to(norm_input.dtype)

    weight_grad = column_sums(out_grad * normalised)
    bias_grad = column_sums(out_grad) if ctx.has_bias else None
    residual_grad = x_grad if has_residual else None
    # The last three inputs, `norm`, `eps` and `results`, have no gradient.
    return x_grad, weight_grad, bias_grad, residual_grad, None, None, None


_norm_op.register_autograd(_gradients, setup_context=_save_for_backward)
