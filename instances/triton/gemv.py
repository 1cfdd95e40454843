"""out = w @ x for one row x. Each block takes a few whole rows of w, so nothing needs a split."""

import triton
import triton.language as tl

from .tiles import NO_SCALE, await_inputs, scale_addresses


@triton.jit
def gemv(
    x,
    w,
    x_scale,
    w_scale,
    bias,
    out,
    N: tl.constexpr,
    K: tl.constexpr,
    BIAS: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    SCALE: tl.constexpr,
    CHAINED: tl.constexpr,
):
    SUM: tl.constexpr = tl.int32 if w.dtype.element_ty == tl.int8 else tl.float32
    n = tl.program_id(0) * BLOCK_N
    across, along = tl.arange(0, BLOCK_N), tl.arange(0, BLOCK_K)[None, :]
    # Rows past the edge read the last one again, which saves a mask in the loop.
    readable = across if N % BLOCK_N == 0 else tl.minimum(across, N - 1 - n)
    ws = w + n.to(tl.int64) * K + (readable[:, None] * K + along)

    await_inputs(CHAINED)
    if SCALE != NO_SCALE:
        x_scales, w_scales = scale_addresses(
            x_scale, w_scale, across * 0, n + readable, 0, N, K, SCALE
        )
        scale = tl.load(x_scales) * tl.load(w_scales)
    if BIAS:
        added = tl.load(bias + n + readable)
    sums = tl.zeros((BLOCK_N, BLOCK_K), SUM)
    # The loop is unrolled, so that later loads are under way while earlier ones are summed.
    for start in tl.static_range(0, K, BLOCK_K):
        if start + BLOCK_K <= K:
            weights = tl.load(ws + start, eviction_policy="evict_first")
            values = tl.load(x + start + along)
        else:
            weights = tl.load(ws + start, along < K - start, 0.0, eviction_policy="evict_first")
            values = tl.load(x + start + along, along < K - start, 0.0)
        sums += weights.to(SUM) * values.to(SUM)
    total = tl.sum(sums, 1).to(tl.float32)
    if SCALE != NO_SCALE:
        total *= scale
    if BIAS:
        total += added.to(tl.float32)
    tl.store(out + n + across, total.to(out.dtype.element_ty), mask=n + across < N)
