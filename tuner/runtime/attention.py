"""Implements `tuner.attention` and `tuner.paged_attention`, with the kernels that the tables name.

Every call ends in `plans.run`, which caches a launch (a *plan*) for each combination of shapes and
options. To make a plan, `plans.run` calls `_describe` or `_describe_paged` with the GPU's
architecture, the tensors and the options. These check the tensors and return the shape to look up.

Each pass is also registered as a torch op, for `torch.compile` and autograd. In training, the
forward pass also returns the log-sum-exp (lse) of the scores, which the backward pass needs.
"""

import os
from typing import Any

import torch
from torch import Tensor

from tuner.errors import TuneError
from tuner.ops.attention import Attention
from tuner.runtime import plans
from tuner.values import next_power_of_two


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    causal: bool = False,
    scale: float | None = None,
    deterministic: bool = False,
    results: str | os.PathLike[str] | None = None,
) -> Tensor:
    """Computes attention, by the kernel that the tables name.

    It can be compiled and captured in a graph, and has gradients. See docs/reference/ops.md.

    Args:
        q: Queries, [batch, seq, heads, head_dim], in bf16 or fp16.
        k: Keys, [batch, kv_seq, kv_heads, head_dim]. `kv_heads` divides `heads`.
        v: Values, with the shape of the keys.
        causal: Whether to apply a causal mask, aligned so that the last query sees every key.
        scale: What the scores are multiplied by. Default: `head_dim ** -0.5`.
        deterministic: Use only kernels whose result is the same bit for bit on every call.
        results: The tables' folder, instead of the folder given to `tuner.configure`.

    Returns:
        A new tensor with the shape and type of `q`.

    Raises:
        TuneError: If the arguments do not fit each other or the GPU.
        NoKernelError: If no kernel can run the shape.
    """
    options = (causal, scale, deterministic, None if results is None else str(results))
    out: Tensor
    try:
        if not q.numel():
            _require_operands(q, k, v)
            out = q.clone()
        elif torch.is_grad_enabled() and (q.requires_grad or k.requires_grad or v.requires_grad):
            out, _ = _forward_with_lse_op(q, k, v, *options)
        elif torch.compiler.is_compiling():
            out = _forward_op(q, k, v, *options)
        else:
            out = _forward(q, k, v, *options)
    except plans.ARGUMENT_ERRORS:
        # If an argument of the wrong type caused the error, this raises a clearer one.
        plans.require_argument_types(attention, locals())
        raise
    return out


def paged_attention(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    q_starts: Tensor,
    kv_starts: Tensor,
    kv_pages: Tensor,
    max_seq: int,
    max_kv_seq: int,
    *,
    causal: bool = True,
    scale: float | None = None,
    results: str | os.PathLike[str] | None = None,
) -> Tensor:
    """Computes attention for packed sequences whose keys and values lie in a paged cache.

    It can be compiled and captured in a graph, and has no gradient. See docs/reference/ops.md.

    Args:
        q: The queries of all sequences, [tokens, heads, head_dim], in bf16 or fp16.
        k_cache: Keys, [pages, kv_heads, head_dim], with one token on each page.
        v_cache: Values, with the shape of the keys.
        q_starts: int32 [batch + 1]: where each sequence starts in `q`, then where the last ends.
        kv_starts: int32 [batch + 1]: the same offsets into `kv_pages`.
        kv_pages: int32: the page of each key.
        max_seq: An upper bound on the queries in a sequence. If it is too small for a shape
            that has run before, an assertion fails on the GPU.
        max_kv_seq: An upper bound on the keys in a sequence.
        causal: Whether to apply a causal mask, in which a sequence's last query sees every key.
        scale: What the scores are multiplied by. Default: `head_dim ** -0.5`.
        results: The tables' folder, instead of the folder given to `tuner.configure`.

    Returns:
        A new tensor with the shape and type of `q`. Rows past the last sequence are undefined.

    Raises:
        TuneError: If the arguments do not fit each other or the GPU.
        NoKernelError: If no kernel can run the shape.
    """
    tensors = (q, k_cache, v_cache, q_starts, kv_starts, kv_pages)
    folder = None if results is None else str(results)
    try:
        if not q.numel():
            return torch.empty_like(q)
        call = _paged_op if plans.needs_op(q, k_cache, v_cache) else _paged
        out: Tensor = call(*tensors, max_seq, max_kv_seq, causal, scale, folder)
    except plans.ARGUMENT_ERRORS:
        plans.require_argument_types(paged_attention, locals())
        raise
    return out


def _forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    causal: bool,
    scale: float | None,
    deterministic: bool,
    results: str | None,
) -> Tensor:
    """Runs the forward pass without the log-sum-exp, for inference."""
    out: Tensor = plans.run(_describe, (q, k, v), (causal, scale, ""), deterministic, results)
    return out


@torch.library.custom_op("tuner::attention_with_lse", mutates_args=())
def _forward_with_lse_op(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    causal: bool,
    scale: float | None,
    deterministic: bool,
    results: str | None,
) -> tuple[Tensor, Tensor]:
    out, lse = plans.run(_describe, (q, k, v), (causal, scale, "lse"), deterministic, results)
    return out, lse


@torch.library.custom_op("tuner::attention_backward", mutates_args=())
def _backward_op(
    tensors: list[Tensor],
    causal: bool,
    scale: float | None,
    deterministic: bool,
    results: str | None,
) -> list[Tensor]:
    """Takes `[q, k, v, out, lse, out_grad]`, and returns the gradients of `q`, `k` and `v`."""
    return list(plans.run(_describe, tensors, (causal, scale, "backward"), deterministic, results))


def _paged(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    q_starts: Tensor,
    kv_starts: Tensor,
    kv_pages: Tensor,
    max_seq: int,
    max_kv_seq: int,
    causal: bool,
    scale: float | None,
    results: str | None,
) -> Tensor:
    """Runs `paged_attention`, with a plan that serves many different lengths of sequence."""
    if max_seq < 1 or max_kv_seq < 1:
        raise TuneError(f"max_seq is {max_seq} and max_kv_seq is {max_kv_seq}; give 1 or more")
    # Both lengths are only upper bounds, and a server changes them at every step. Rounding them up
    # lets many steps share one cached plan.
    seq, keys = next_power_of_two(int(max_seq)), next_power_of_two(int(max_kv_seq))
    if causal:
        keys = max(seq, keys)  # a causal problem has at least as many keys as queries
    # The lengths of `q` and `kv_pages` change at every step too. So `is_ragged=True` below leaves
    # each tensor's first dimension out of the key under which the plan is cached. The other
    # tensors must keep their whole shapes, which therefore enter the key as an option.
    fixed_shapes = (k_cache.shape, v_cache.shape, q_starts.shape, kv_starts.shape)
    # If `q` has more rows than `batch * seq`, either the extra rows are padding or `max_seq` is too
    # small. Such a call gets a separate plan, whose first call checks the real lengths.
    batch = q_starts.numel() - 1
    has_extra_rows = q.ndim > 0 and q.shape[0] > batch * seq
    extra_key = (fixed_shapes, has_extra_rows)
    options = (seq, keys, causal, scale, extra_key)
    tensors = (q, k_cache, v_cache, q_starts, kv_starts, kv_pages)
    out: Tensor = plans.run(
        _describe_paged, tensors, options, deterministic=False, results=results, is_ragged=True
    )
    # If `max_seq` is too small, the kernels silently skip the queries past `seq`. Only a plan's
    # first call checks for that on the host, so assert it on the device too, which needs no
    # synchronisation.
    torch._assert_async(q_starts.diff().max() <= seq, "a sequence is longer than max_seq")
    return out


def _describe(gfx: str, q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> Attention:
    """Checks q, k and v, and returns the call's problem.

    `rest` is `(causal, scale, pass_column)`. `pass_column` is the table's column that marks the
    pass: `lse`, `backward`, or empty for a plain forward pass. In a backward pass, `out`, `lse` and
    `out_grad` come before these three. They are not checked, since they do not come from the user.
    """
    *_, causal, scale, pass_column = rest
    _require_operands(q, k, v)
    cells = {"batch": len(q), "seq": q.shape[1], "kv_seq": k.shape[1]}
    if pass_column:
        cells[pass_column] = True
    problem = _problem("tuner.attention", q, k, causal, scale, cells)
    kv_shape = (problem.batch, problem.keys, problem.kv_heads, problem.head_dim)
    if k.shape != kv_shape:
        raise TuneError(f"k is {list(k.shape)}; for this q it must be {list(kv_shape)}")
    shape_and_type = (kv_shape, problem.dtype)
    plans.require({"k": k, "v": v}, gfx, k=shape_and_type, v=shape_and_type)
    return problem


def _require_operands(q: Tensor, k: Tensor, v: Tensor) -> None:
    if q.dim() != 4 or k.dim() != 4 or k.shape != v.shape or q.shape[-1] != k.shape[-1]:
        raise TuneError(
            f"q is {list(q.shape)}, k {list(k.shape)} and v {list(v.shape)}; "
            "give [batch, seq, heads, head_dim], with k and v alike"
        )


def _describe_paged(gfx: str, q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> Attention:
    """Checks the arguments of a paged call, and returns its problem."""
    q_starts, kv_starts, kv_pages, seq, keys, causal, scale, _extra_key = rest
    is_flat = q_starts.dim() == kv_starts.dim() == kv_pages.dim() == 1
    if q.dim() != 3 or k.dim() not in (3, 4) or k.shape != v.shape or not is_flat:
        raise TuneError(
            f"q is {list(q.shape)}, k_cache {list(k.shape)} and v_cache {list(v.shape)}; give "
            "[tokens, heads, head_dim], two of [pages, kv_heads, head_dim], and flat indices"
        )
    cells = {"batch": len(q_starts) - 1, "seq": seq, "kv_seq": keys, "pages": len(k)}
    cells["page_size"] = k.shape[1] if k.dim() == 4 else 1
    problem = _problem("tuner.paged_attention", q, k, causal, scale, cells)
    cache_shape = (len(k), problem.kv_heads, problem.head_dim)
    starts_shape = (problem.batch + 1,)
    plans.require(
        {
            "k_cache": k,
            "v_cache": v,
            "q_starts": q_starts,
            "kv_starts": kv_starts,
            "kv_pages": kv_pages,
        },
        gfx,
        k_cache=(cache_shape, problem.dtype),
        v_cache=(cache_shape, problem.dtype),
        q_starts=(starts_shape, "int32"),
        kv_starts=(starts_shape, "int32"),
        kv_pages=(kv_pages.shape, "int32"),
    )
    # Reading the lengths waits for the GPU, but only a plan's first call gets here.
    if plans.can_read(q_starts):  # false while a graph is being captured
        for name, bound, starts in (("max_seq", seq, q_starts), ("max_kv_seq", keys, kv_starts)):
            longest = int(starts.diff().max())
            if longest > bound:
                raise TuneError(f"a sequence has a length of {longest}; {name} must be no less")
    return problem


def _problem(
    caller: str, q: Tensor, k: Tensor, causal: bool, scale: float | None, cells: dict[str, Any]
) -> Attention:
    """Returns the problem, given the values of some of its table's columns in `cells`.

    The other columns are read from the arguments. An error starts with the name in `caller`.
    """
    cells |= {"heads": q.shape[-2], "kv_heads": k.shape[-2], "head_dim": q.shape[-1]}
    cells |= {"dtype": q.dtype, "causal": causal, "softmax_scale": "" if scale is None else scale}
    return Attention.from_cells({name: str(value) for name, value in cells.items()}, caller)


def _fake_result(tensor: Tensor, *_: Any) -> Tensor:
    """Returns an empty result like `tensor`, from which `torch.compile` learns shape and type."""
    return tensor.new_empty(tensor.shape)


def _fake_result_with_lse(q: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    batch, seq, heads = q.shape[:3]
    return _fake_result(q), q.new_empty((batch, heads, seq), dtype=torch.float32)


def _fake_gradients(tensors: list[Tensor], *_: Any) -> list[Tensor]:
    q, k, v = tensors[:3]
    return [_fake_result(q), _fake_result(k), _fake_result(v)]


def _save_for_backward(ctx: Any, inputs: Any, output: tuple[Tensor, Tensor]) -> None:
    q, k, v, *options = inputs
    out, lse = output
    ctx.options = options
    ctx.save_for_backward(q, k, v, out, lse)


def _gradients(ctx: Any, out_grad: Tensor, _lse_grad: Any) -> tuple[Tensor | None, ...]:
    q_grad, k_grad, v_grad = _backward_op([*ctx.saved_tensors, out_grad], *ctx.options)
    option_grads = [None] * len(ctx.options)
    return q_grad, k_grad, v_grad, *option_grads


_forward_op = torch.library.custom_op("tuner::attention", _forward, mutates_args=())
_forward_op.register_fake(_fake_result)
_paged_op = torch.library.custom_op("tuner::paged_attention", _paged, mutates_args=())
_paged_op.register_fake(_fake_result)
_forward_with_lse_op.register_fake(_fake_result_with_lse)
_forward_with_lse_op.register_autograd(_gradients, setup_context=_save_for_backward)
_backward_op.register_fake(_fake_gradients)
