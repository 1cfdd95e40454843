"""RMSNorm and LayerNorm. A block keeps its rows in registers, so memory is crossed once."""

import triton
import triton.language as tl

from .tiles import await_inputs


@triton.jit
def norm(
    x,
    weight,
    bias,
    residual,
    out,
    total,
    M,
    eps_bits,
    N: tl.constexpr,
    CENTRED: tl.constexpr,
    BIAS: tl.constexpr,
    RESIDUAL: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    EVICTION: tl.constexpr,
    CHAINED: tl.constexpr,
):
    first = tl.program_id(0) * ROWS
    rows, columns = tl.arange(0, ROWS)[:, None], tl.arange(0, COLUMNS)[None, :]
    in_row = columns < N
    inside = in_row if ROWS == 1 else in_row & (rows < M - first)
    corner, places = first.to(tl.int64) * N, rows * N + columns

    await_inputs(CHAINED)
    # Every load is issued before the first sum, so that their latencies overlap.
    values = tl.load(x + corner + places, inside, 0.0, eviction_policy=EVICTION)
    if RESIDUAL:
        skipped = tl.load(residual + corner + places, inside, 0.0, eviction_policy=EVICTION)
    factors = tl.load(weight + columns, in_row)
    if BIAS:
        added = tl.load(bias + columns, in_row)
    if RESIDUAL:
        values = (values.to(tl.float32) + skipped.to(tl.float32)).to(total.dtype.element_ty)
        tl.store(total + corner + places, values, inside)

    values = values.to(tl.float32)
    if CENTRED:
        values = tl.where(in_row, values - tl.sum(values, 1, keep_dims=True) * (1 / N), 0.0)
    variance = tl.sum(values * values, 1, keep_dims=True) * (1 / N)
    values *= tl.rsqrt(variance + tl.cast(eps_bits, tl.float32, bitcast=True))
    values *= factors.to(tl.float32)
    if BIAS:
        values += added.to(tl.float32)
    tl.store(out + corner + places, values.to(out.dtype.element_ty), inside)
