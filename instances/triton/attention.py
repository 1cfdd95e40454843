"""Attention forward with a running softmax, over dense or paged keys.

A block's rows are the query heads of one key head, position by position, so that a group shares
each load of the keys even when there is a single query.
"""

import triton
import triton.language as tl

from .tiles import await_inputs

LOG2_E = tl.constexpr(1.4426950408889634)
# This is finite so that a row with no key so far does not subtract infinity from itself.
LOWEST = tl.constexpr(-1e30)


@triton.jit
def take_keys(
    state,
    queries,
    source,
    first,
    last,
    last_seen,
    scale,
    STRIDE: tl.constexpr,
    BLOCK_N: tl.constexpr,
    MASKED: tl.constexpr,
    PAGED: tl.constexpr,
):
    """Adds the keys from `first` to `last`. Unless MASKED, every row sees them all."""
    total, weight, peak = state
    k, v, pages = source
    across, dims = tl.arange(0, BLOCK_N), tl.arange(0, queries.shape[1])[None, :]
    for start in tl.range(first, last, BLOCK_N):
        # Past the end the last key is read again, which is safe and needs no mask.
        near = tl.minimum(across, last - 1 - start) if MASKED else across
        if PAGED:
            corner = 0
            places = tl.load(pages + start + near).to(tl.int64)[:, None] * STRIDE + dims
        else:
            corner = tl.cast(start, tl.int64) * STRIDE
            places = near[:, None] * STRIDE + dims
        scores = tl.dot(queries, tl.load(k + corner + places).T)
        if MASKED:
            scores = tl.where(across[None, :] <= last_seen[:, None] - start, scores, -float("inf"))
        higher = tl.maximum(peak, tl.max(scores, 1) * scale)
        weights = tl.exp2(scores * scale - higher[:, None])
        decay = tl.exp2(peak - higher)
        weight = weight * decay + tl.sum(weights, 1)
        total *= decay[:, None]
        total = tl.dot(weights.to(queries.dtype), tl.load(v + corner + places), total)
        peak = higher
    return total, weight, peak


@triton.jit
def place_block(blocks, band):
    """Returns this program's key head, counted over all sequences, and its block of queries.

    Blocks with the most keys start first, within bands of key heads that fit the cache.
    """
    block, owners = tl.program_id(0), tl.num_programs(0) // blocks
    first = block // (band * blocks) * band
    width = tl.minimum(band, owners - first)
    within = block - first * blocks
    return first + within % width, blocks - 1 - within // width


@triton.jit
def attention(
    q,
    k,
    v,
    q_starts,
    kv_starts,
    pages,
    out,
    lse,
    seq,
    keys,
    band,
    scale_bits,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    CAUSAL: tl.constexpr,
    LSE: tl.constexpr,
    PAGED: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    CHAINED: tl.constexpr,
):
    STRIDE: tl.constexpr = KV_HEADS * DIM
    owner, block = place_block(tl.cdiv(seq * GROUP, BLOCK_M), band)
    sequence, kv_head = owner // KV_HEADS, owner % KV_HEADS
    await_inputs(CHAINED)
    if PAGED:
        first_query, first_key = tl.load(q_starts + sequence), tl.load(kv_starts + sequence)
        seq = tl.load(q_starts + sequence + 1) - first_query
        keys = tl.load(kv_starts + sequence + 1) - first_key
        if block * BLOCK_M >= seq * GROUP:
            return
        source = (k + kv_head * DIM, v + kv_head * DIM, pages + first_key)
    else:
        first_query = sequence.to(tl.int64) * seq
        corner = sequence.to(tl.int64) * keys * STRIDE + kv_head * DIM
        source = (k + corner, v + corner, pages)

    rows = block * BLOCK_M + tl.arange(0, BLOCK_M)
    positions, heads = rows // GROUP, kv_head * GROUP + rows % GROUP
    exists = positions < seq
    vectors = (first_query + positions).to(tl.int64) * (KV_HEADS * GROUP) + heads
    places = vectors[:, None] * DIM + tl.arange(0, DIM)[None, :]
    queries = tl.load(q + places, exists[:, None], 0.0)
    scale = tl.cast(scale_bits, tl.float32, bitcast=True) * LOG2_E

    last_seen = tl.full([BLOCK_M], -1, tl.int32) + keys
    shared, end = keys, keys
    if CAUSAL:
        last_seen = tl.minimum(last_seen, positions + (keys - seq))
        shared = tl.maximum(block * BLOCK_M // GROUP + keys - seq + 1, 0)
        end = tl.minimum(keys, (block * BLOCK_M + BLOCK_M - 1) // GROUP + keys - seq + 1)
    shared = shared // BLOCK_N * BLOCK_N
    state = (
        tl.zeros([BLOCK_M, DIM], tl.float32),
        tl.zeros([BLOCK_M], tl.float32),
        tl.full([BLOCK_M], LOWEST, tl.float32),
    )
    state = take_keys(
        state, queries, source, 0, shared, last_seen, scale, STRIDE, BLOCK_N, False, PAGED
    )
    total, weight, peak = take_keys(
        state, queries, source, shared, end, last_seen, scale, STRIDE, BLOCK_N, True, PAGED
    )

    total *= tl.where(weight > 0, 1 / weight, 0.0)[:, None]
    tl.store(out + places, total.to(out.dtype.element_ty), exists[:, None])
    if LSE:
        row = (sequence.to(tl.int64) * (KV_HEADS * GROUP) + heads) * seq + positions
        tl.store(lse + row, (peak + tl.log2(weight)) / LOG2_E, exists)
