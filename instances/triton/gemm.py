"""out[b] = x[b] @ w[b].T. The grid is (tiles, splits, batch)."""

import triton
import triton.language as tl

from .tiles import await_inputs, multiply, outer, scale_addresses, weight_rows

# Tiles go down this many rows before they move across, so that neighbours share operands in L2.
GROUP = tl.constexpr(8)


@triton.jit
def gemm(
    x,
    w,
    x_scale,
    w_scale,
    bias,
    row_counts,
    out,
    M,
    N: tl.constexpr,
    K: tl.constexpr,
    SPLIT: tl.constexpr,
    BIAS: tl.constexpr,
    GROUPED: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    SCALE: tl.constexpr,
    SHUFFLED: tl.constexpr,
    CHAINED: tl.constexpr,
):
    FLIP: tl.constexpr = BLOCK_M < 64 and BLOCK_N >= 64
    PER_GROUP: tl.constexpr = GROUP * ((N + BLOCK_N - 1) // BLOCK_N)
    STEPS: tl.constexpr = (K + BLOCK_K - 1) // BLOCK_K
    tile, batch = tl.program_id(0), tl.program_id(2).to(tl.int64)
    split = tl.program_id(1) if SPLIT else 0
    group_start = tile // PER_GROUP * GROUP
    group_rows = tl.minimum(tl.cdiv(M, BLOCK_M) - group_start, GROUP)
    m = (group_start + tile % PER_GROUP % group_rows) * BLOCK_M
    n = tile % PER_GROUP // group_rows * BLOCK_N
    down, across = tl.arange(0, BLOCK_M), tl.arange(0, BLOCK_N)
    # Columns past the edge read the last one again, which saves a mask in the loop.
    readable = across if N % BLOCK_N == 0 else tl.minimum(across, N - 1 - n)

    await_inputs(CHAINED, SPLIT)
    height = M
    if GROUPED:
        height = tl.minimum(tl.load(row_counts + batch), M)
        if m >= height:
            return
    row_exists = m + down < height
    first_row = batch * M + m
    x_scales, w_scales = scale_addresses(
        x_scale, w_scale, first_row + down, n + readable, batch, N, K, SCALE
    )
    # One build serves every count of splits.
    first = split * STEPS // tl.num_programs(1) if SPLIT else 0
    last = (split + 1) * STEPS // tl.num_programs(1) if SPLIT else STEPS
    x_rows = x + first_row * K + down * K
    w_rows = weight_rows(w + (batch * N + n) * K, readable, K, SHUFFLED)
    total = multiply(
        x_rows,
        w_rows,
        row_exists,
        x_scales,
        w_scales,
        first,
        last,
        K,
        BLOCK_K,
        SCALE,
        SHUFFLED,
        FLIP,
    )

    if BIAS:
        added = tl.load(bias + batch * N + n + readable).to(tl.float32)
        total += outer(down, tl.where(split == 0, added, 0.0), FLIP)[1]
    rows, columns = outer(down, across, FLIP)
    corner = out + (split * tl.num_programs(2) * M + first_row) * N + n
    inside = (m + rows < height) & (n + columns < N)
    tl.store(corner + (rows * N + columns), total.to(out.dtype.element_ty), mask=inside)
