"""Implements `tuner.gemm`, which runs the GEMM kernel that the tuning tables name for the shapes.

`gemm` calls `_gemm`, either directly or through a registered torch op, which is slower but which
`torch.compile` and the profiler need. `_gemm` reshapes the inputs and hands them to `plans.run`,
which caches a launch for each combination of shapes. Only the first call of each combination runs
`_describe`, which checks the tensors and makes the `Gemm` that is looked up in the tables.
"""

import os
from typing import Any

import torch
from torch import Tensor

from tuner import dtypes
from tuner.errors import TuneError
from tuner.ops import scaling, schemes
from tuner.ops.gemm import Gemm, padded_mx_scales
from tuner.ops.layouts import SCALE_BYTES, is_shuffled
from tuner.ops.schemes import Scaling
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
    """Computes `x @ w.T` with scales and bias, by the kernel that the tables name.

    It can be compiled and captured in a graph, and has no gradient. See docs/reference/ops.md.

    Args:
        x: Activations, [..., K], or [B, M, K] for a batch: int8, fp8, fp4, bf16 or fp16.
        w: Weights of the same type, [N, K] or [B, N, K].
        x_scale: fp32 scales of 8-bit activations: one for each row, one for each 128 values of a
            row, or one for the whole tensor. For fp4, pass the result of `tuner.shuffle_scales`.
        w_scale: The weights' scales, of the same kind. A block of weights is 128 x 128.
        bias: [N] or [B, N], of the result's type.
        row_counts: int32 [B], the rows that each product of the batch has. The result's other rows
            are undefined.
        out_dtype: The result's type. Default: fp16 for fp16 inputs, else bf16.
        preshuffled: Whether `w` came from `tuner.shuffle_weight`.
        deterministic: Use only kernels whose result is the same bit for bit on every call.
        results: The tables' folder, instead of the folder given to `tuner.configure`.

    Returns:
        A new tensor, [..., N].

    Raises:
        TuneError: If the arguments do not fit each other or the GPU.
        NoKernelError: If no kernel can run the shape.
    """
    folder = None if results is None else str(results)
    try:
        call = _gemm_op if plans.needs_op(x, w, x_scale, w_scale, bias) else _gemm
        return call(
            x, w, x_scale, w_scale, bias, row_counts, out_dtype, preshuffled, deterministic, folder
        )
    except plans.ARGUMENT_ERRORS:
        # If an argument has the wrong type, this raises a clearer error that names the argument.
        plans.require_argument_types(gemm, locals())
        raise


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
    if not preshuffled and is_shuffled(w):
        plans.refuse_shuffled("w")
    x_rank, w_rank = x.ndim, w.ndim
    if not x.numel():
        _require_operands(x, w, row_counts)
        return _empty_result(x, w, out_dtype)
    # An x of the shape [..., K] is flattened to [M, K], along with its scales.
    if x_rank not in (0, 2) and w_rank == 2 and row_counts is None:
        leading_shape = x.shape[:-1]
        rows = x.flatten(0, -2) if x_rank > 1 else x[None]
        # fp4's one-byte scales are not reshaped, since they are already in the kernel's layout.
        if x_scale is not None and x_scale.dtype not in SCALE_BYTES:
            has_leading_shape = x_scale.shape[: x_rank - 1] == leading_shape
            if has_leading_shape:
                x_scale = x_scale.reshape(len(rows), -1)
        flat = _gemm(
            rows, w, x_scale, w_scale, bias, None, out_dtype, preshuffled, deterministic, results
        )
        # Detach the view, because autograd forbids in-place changes to a view that an op returns.
        return flat.view(*leading_shape, -1).detach()
    # A batch of one runs as a plain GEMM.
    if w_rank == 3 and x_rank > 0 and len(w) == len(x) == 1 and row_counts is None:
        return _gemm(
            x, w[0], x_scale, w_scale, bias, None, out_dtype, preshuffled, deterministic, results
        )
    if preshuffled and x_scale is not None and x_scale.dim() == w_rank == 2:
        x_scale = _transposed_block_scales(x_scale)
    tensors = (x, w, x_scale, w_scale, bias, row_counts)
    out: Tensor = plans.run(_describe, tensors, (out_dtype, preshuffled), deterministic, results)
    return out


def _transposed_block_scales(x_scale: Tensor) -> Tensor:
    """Transposes fp32 block scales, which kernels for preshuffled weights read by columns."""
    rows, columns = x_scale.shape
    if rows == 1 or columns == 1 or x_scale.dtype != torch.float32:
        return x_scale
    # AITER's quantiser can return data that is already transposed, in a tensor that still has
    # row-major strides. A contiguous tensor is therefore ambiguous.
    if x_scale.is_contiguous():
        raise TuneError(
            "preshuffled weights need a column-major x_scale, but it is a contiguous "
            f"[{rows}, {columns}]; pass x_scale.T.contiguous().T, or x_scale.view({columns}, "
            f"{rows}).T if its data is already transposed"
        )
    return x_scale.T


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
    """Checks the call's tensors against each other, and returns its problem."""
    _require_operands(x, w, row_counts)
    *batch, M, columns = x.shape
    N = w.shape[-2]
    dtype = plans.dtype_name(x.dtype, gfx, "x")
    is_mxfp4 = dtype == schemes.MXFP4.dtype
    if is_mxfp4 and not preshuffled:
        raise TuneError(
            "fp4 kernels read shuffled weights and scales; apply tuner.shuffle_weight to w and "
            "tuner.shuffle_scales to both scales, and pass preshuffled=True"
        )
    K = columns * dtypes.values_per_element(dtype)  # fp4 packs two values in an element
    # The `Gemm` is parsed as if from a line of a table. An empty cell takes its default.
    cells = {
        "M": M,
        "N": N,
        "K": K,
        "B": batch[0] if batch else 1,
        "dtype": dtype,
        "out_dtype": out_dtype or "",
        "preshuffle": preshuffled,
        "bias": bias is not None,
        "grouped": row_counts is not None,
        "scale": "" if is_mxfp4 else _scale_kind(x, w, x_scale, w_scale),
    }
    problem = Gemm.from_cells({name: str(value) for name, value in cells.items()}, "tuner.gemm")
    plans.require(
        {"w": w, "bias": bias, "row_counts": row_counts},
        gfx,
        w=((*batch, N, columns), dtype),
        bias=((*batch, N), problem.out_dtype) if problem.bias else None,
        row_counts=(batch, "int32") if problem.grouped else None,
    )
    _require_scales(problem, gfx, {"x_scale": x_scale, "w_scale": w_scale})
    return problem


def _require_operands(x: Tensor, w: Tensor, row_counts: Tensor | None) -> None:
    is_plain = w.dim() == 2 and x.dim() > 0 and row_counts is None
    is_batch = w.dim() == x.dim() == 3 and len(w) == len(x)
    shapes_agree = (is_plain or is_batch) and x.shape[-1] == w.shape[-1]
    has_empty_weights = 0 in w.shape[-2:]
    if not shapes_agree or has_empty_weights:
        raise TuneError(
            f"x is {list(x.shape)} and w is {list(w.shape)}; "
            "give [..., K] and [N, K], or for a batch or groups [B, M, K] and [B, N, K]"
        )


def _scale_kind(x: Tensor, w: Tensor, x_scale: Tensor | None, w_scale: Tensor | None) -> str:
    """Infers the table's `scale` column (`tensor`, `rowwise` or `block`) from the scales' sizes.

    If the sizes suit two kinds of scale, both kinds give the same result.
    """
    if x_scale is None or w_scale is None:
        return ""
    if x_scale.numel() == w_scale.numel() == 1:
        return "tensor"
    K = x.shape[-1]
    x_rows, w_rows = x.numel() // K, w.numel() // K
    if x_scale.numel() > x_rows:
        return "block"
    # If K is a single block, `x` has one scale for each row either way, so the weights decide.
    if K == scaling.BLOCK and w_scale.numel() < w_rows:
        return "block"
    return "rowwise"


def _require_scales(problem: Gemm, gfx: str, scales: dict[str, Any]) -> None:
    """Raises `TuneError` unless both scales have the shape and type that `problem` needs."""
    shapes = dict(zip(scales, problem.scale_shapes, strict=True))
    if problem.scheme.scaling is Scaling.MICRO:  # MXFP4
        for name, tensor in scales.items():
            padded = padded_mx_scales(*shapes[name][-2:])
            if tensor is None or tensor.dtype not in SCALE_BYTES or tensor.shape != padded:
                actual = "missing" if tensor is None else f"{list(tensor.shape)} of {tensor.dtype}"
                raise TuneError(
                    f"{name} is {actual}; it must be {list(padded)} of e8m0, "
                    f"which tuner.shuffle_scales makes of {list(shapes[name])}"
                )
        return
    if problem.preshuffle and problem.scheme.scaling is Scaling.BLOCK and not problem.batched:
        x_scale = scales["x_scale"]
        # Undo `_transposed_block_scales`, so that an error shows the shape that the caller passed.
        # Only a matrix was transposed.
        scales["x_scale"] = x_scale.T if x_scale.dim() == 2 else x_scale.flatten()
    is_scaled = problem.scheme.is_scaled
    wanted = {name: (shape, "fp32") if is_scaled else None for name, shape in shapes.items()}
    plans.require(scales, gfx, **wanted)


def _empty_result(x: Tensor, w: Tensor, out_dtype: torch.dtype | None) -> Tensor:
    default_dtype = torch.float16 if x.dtype == torch.float16 else torch.bfloat16
    return x.new_empty((*x.shape[:-1], w.shape[-2]), dtype=out_dtype or default_dtype)


_gemm_op = torch.library.custom_op("tuner::gemm", _gemm, mutates_args=())


@_gemm_op.register_fake
def _fake_gemm(
    x: Tensor,
    w: Tensor,
    x_scale: Tensor | None,
    w_scale: Tensor | None,
    bias: Tensor | None,
    row_counts: Tensor | None,
    out_dtype: torch.dtype | None,
    *options: Any,
) -> Tensor:
    return _empty_result(x, w, out_dtype)
