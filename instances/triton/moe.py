"""The kernels of a fused MoE layer.

A pair is one token with one of its `TOPK` experts. `tuner.ops.moe_workload.Sorted` describes how
the pairs are sorted.
"""

import triton
import triton.language as tl

from .tiles import (
    PER_BLOCK,
    PER_TILE,
    SCALE_BLOCK,
    await_inputs,
    multiply,
    scale_addresses,
    weight_rows,
)

SLOT_SHIFT = tl.constexpr(24)
TOKEN_MASK = tl.constexpr((1 << 24) - 1)
# Hopper's own sum of fp8 products drops low bits. With a longer K, the error is too large.
MAX_FAST_SUM = tl.constexpr(1024)


@triton.jit
def local_experts(topk_ids, expert_map, pairs, count, EXPERTS: tl.constexpr, LOCAL: tl.constexpr):
    """Returns each pair's expert on this GPU, or -1 if the pair has none or is past the end."""
    ids = tl.load(topk_ids + pairs, mask=pairs < count, other=-1)
    ids = tl.where(ids < EXPERTS, ids, -1)
    if LOCAL < EXPERTS:
        ids = tl.load(expert_map + ids, mask=ids >= 0, other=-1)
    return tl.where(ids < LOCAL, ids, -1)


@triton.jit
def histogram(ids, BINS: tl.constexpr):
    return tl.histogram(tl.maximum(ids, 0), BINS, mask=ids >= 0)


@triton.jit
def count(
    topk_ids,
    expert_map,
    counts,
    tokens,
    chunk_pairs,
    EXPERTS: tl.constexpr,
    LOCAL: tl.constexpr,
    BINS: tl.constexpr,
    TOPK: tl.constexpr,
    LANES: tl.constexpr,
    CHAINED: tl.constexpr,
):
    """Writes `counts[chunk, expert]` for `sort`. Each program counts one chunk of the pairs."""
    first = tl.program_id(0) * chunk_pairs
    last = tl.minimum(first + chunk_pairs, tokens * TOPK)
    loads = tl.zeros((BINS,), tl.int32)
    await_inputs(CHAINED, True)
    for start in range(first, last, LANES):
        pairs = start + tl.arange(0, LANES)
        loads += histogram(local_experts(topk_ids, expert_map, pairs, last, EXPERTS, LOCAL), BINS)
    tl.store(counts + tl.program_id(0) * BINS + tl.arange(0, BINS), loads)


@triton.jit
def add_counts(counts, chunk, chunks, BINS: tl.constexpr):
    """Returns each expert's number of pairs in all chunks, and in the chunks before `chunk`."""
    ROWS: tl.constexpr = 8192 // BINS  # a layer has at most 8192 experts
    loads, earlier = tl.zeros((BINS,), tl.int32), tl.zeros((BINS,), tl.int32)
    for start in range(0, chunks, ROWS):
        rows = start + tl.arange(0, ROWS)[:, None]
        found = tl.load(counts + rows * BINS + tl.arange(0, BINS), mask=rows < chunks, other=0)
        loads += tl.sum(found, 0)
        earlier += tl.sum(tl.where(rows < chunk, found, 0), 0)
    return loads, earlier


@triton.jit
def sort(
    topk_ids,
    topk_weights,
    expert_map,
    counts,
    sorted_ids,
    sorted_weights,
    sorted_experts,
    sorted_count,
    is_routed,
    tokens,
    chunk_pairs,
    EXPERTS: tl.constexpr,
    LOCAL: tl.constexpr,
    BINS: tl.constexpr,
    TOPK: tl.constexpr,
    LANES: tl.constexpr,
    BLOCK_M: tl.constexpr,
    CHAINED: tl.constexpr,
):
    """Sorts the pairs by expert. Each program places one chunk, and writes some of the padding.

    If all pairs fit in `LANES`, it counts them itself, which saves the launch of `count`.
    """
    chunk, lanes = tl.program_id(0), tl.arange(0, LANES)
    first = chunk * chunk_pairs
    last = tl.minimum(first + chunk_pairs, tokens * TOPK)
    await_inputs(CHAINED, True)
    if tokens * TOPK <= LANES:
        all_ids = local_experts(topk_ids, expert_map, lanes, tokens * TOPK, EXPERTS, LOCAL)
        loads, earlier = histogram(all_ids, BINS), tl.zeros((BINS,), tl.int32)
    else:
        loads, earlier = add_counts(counts, chunk, tl.cdiv(tokens * TOPK, chunk_pairs), BINS)
    padded = tl.cdiv(loads, BLOCK_M) * BLOCK_M
    starts = tl.cumsum(padded, 0) - padded
    next_rows = starts + earlier
    for start in range(first, last, LANES):
        ids = local_experts(topk_ids, expert_map, start + lanes, last, EXPERTS, LOCAL)
        tl.store(is_routed + start + lanes, (ids >= 0).to(tl.int32), mask=start + lanes < last)
        # Once these pairs are in order, an expert's pairs lie in a run of lanes.
        keys = tl.sort(tl.where(ids >= 0, ids, BINS) * LANES + lanes)
        experts, pairs = keys // LANES, start + keys % LANES
        exists = experts < BINS
        run_lengths = histogram(ids, BINS)
        next_rows += run_lengths
        rows = lanes + tl.gather(next_rows - tl.cumsum(run_lengths, 0), experts % BINS, 0)
        tl.store(sorted_ids + rows, (pairs % TOPK) << SLOT_SHIFT | pairs // TOPK, mask=exists)
        tl.store(sorted_weights + rows, tl.load(topk_weights + pairs, mask=exists), mask=exists)
        tl.store(sorted_experts + rows // BLOCK_M, experts, mask=exists & (rows % BLOCK_M == 0))
    padding_id = TOPK * (TOKEN_MASK + 1) + tokens
    for slot in range(chunk, BLOCK_M, tl.num_programs(0)):
        tl.store(sorted_ids + starts + loads + slot, padding_id, mask=loads + slot < padded)
    if chunk == tl.num_programs(0) - 1:
        tl.store(sorted_count, tl.sum(padded))
        tl.store(sorted_count + 1, tokens)


@triton.jit
def quantise(
    values,
    quantised,
    scales,
    groups,
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
    GROUPS: tl.constexpr,
    LARGEST: tl.constexpr,
    CHAINED: tl.constexpr,
):
    """Quantises the values, with one scale for each group of `WIDTH`."""
    group = tl.program_id(0).to(tl.int64) * GROUPS + tl.arange(0, GROUPS)
    places = group[:, None] * WIDTH + tl.arange(0, PADDED)[None, :]
    inside = (group < groups)[:, None] & (tl.arange(0, PADDED) < WIDTH)[None, :]
    await_inputs(CHAINED, True)
    found = tl.load(values + places, mask=inside, other=0.0).to(tl.float32)
    scale = tl.maximum(tl.max(tl.abs(found), 1), 1e-20) / LARGEST
    scaled = tl.clamp(found / scale[:, None], -LARGEST, LARGEST)
    tl.store(quantised + places, scaled.to(quantised.dtype.element_ty), mask=inside)
    tl.store(scales + group, scale, mask=group < groups)


@triton.jit
def gated(gate, up, GELU: tl.constexpr):
    """Returns gelu(gate) * up, or silu(gate) * up."""
    share = 0.5 + 0.5 * tl.erf(gate * 0.7071067811865476) if GELU else tl.sigmoid(gate)
    return gate * share * up


@triton.jit
def project(
    a,
    a_scale,
    w,
    w_scale,
    sorted_ids,
    sorted_weights,
    sorted_experts,
    sorted_count,
    out,
    tokens,
    STAGE: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    TOPK: tl.constexpr,
    GELU: tl.constexpr,
    GROUP: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    SCALE: tl.constexpr,
    SHUFFLED: tl.constexpr,
    CHAINED: tl.constexpr,
):
    """Writes one row for each pair: activation(gate) * up, or the weighted down projection.

    `GROUP` blocks of rows go through the weights together, so that they share them in the cache.
    """
    FLIP: tl.constexpr = BLOCK_M < 64 and BLOCK_N >= 64
    TILES: tl.constexpr = (N + BLOCK_N - 1) // BLOCK_N
    block, tile = tl.program_id(0) // TILES, tl.program_id(0) % TILES
    if GROUP > 1:
        block, tile = tl.swizzle2d(block, tile, tl.num_programs(0) // TILES, TILES, GROUP)
    columns = tile * BLOCK_N + tl.arange(0, BLOCK_N)
    if N % BLOCK_N != 0:
        columns = tl.minimum(columns, N - 1)
    if STAGE == 1:  # gate and up alternate, so that one product holds both
        columns = columns % 2 * (N // 2) + columns // 2
    await_inputs(CHAINED, True)
    # These loads come before the test, so that their latencies overlap.
    rows = block * BLOCK_M + tl.arange(0, BLOCK_M)
    ids, expert = tl.load(sorted_ids + rows), tl.load(sorted_experts + block).to(tl.int64)
    if block * BLOCK_M >= tl.load(sorted_count):
        return
    token = (ids & TOKEN_MASK).to(tl.int64)
    pair, row_exists = token * TOPK + (ids >> SLOT_SHIFT), token < tokens
    source = token if STAGE == 1 else pair
    WIDTH: tl.constexpr = N // 2 if STAGE == 1 else N
    TILE_WIDTH: tl.constexpr = BLOCK_N // 2 if STAGE == 1 else BLOCK_N
    IN_ONE_BLOCK: tl.constexpr = SCALE == PER_BLOCK and TILE_WIDTH <= SCALE_BLOCK
    if IN_ONE_BLOCK:
        left = tile * TILE_WIDTH
        a_scales, even = scale_addresses(a_scale, w_scale, source, left, expert, N, K, SCALE)
        w_scales = even, even + (N - WIDTH) // SCALE_BLOCK * (K // SCALE_BLOCK)
    else:
        a_scales, w_scales = scale_addresses(a_scale, w_scale, source, columns, expert, N, K, SCALE)
    w_rows = weight_rows(w + expert * N * K, columns, K, SHUFFLED)
    STEPS: tl.constexpr = (K + BLOCK_K - 1) // BLOCK_K
    total = multiply(
        a + source * K,
        w_rows,
        row_exists,
        a_scales,
        w_scales,
        0,
        STEPS,
        K,
        BLOCK_K,
        PER_TILE if IN_ONE_BLOCK else SCALE,
        SHUFFLED,
        FLIP,
        FAST_SUM=K <= MAX_FAST_SUM,
    )
    if FLIP:
        total = total.T

    if STAGE == 1:
        gate, up = total.reshape(BLOCK_M, TILE_WIDTH, 2).split()
        result = gated(gate, up, GELU)
    else:
        result = total * tl.load(sorted_weights + rows)[:, None]
    across = tile * TILE_WIDTH + tl.arange(0, TILE_WIDTH)
    inside = row_exists[:, None] & (across < WIDTH)[None, :]
    places = pair[:, None] * WIDTH + across[None, :]
    tl.store(out + places, result.to(out.dtype.element_ty), mask=inside)


@triton.jit
def combine(
    rows,
    is_routed,
    out,
    N: tl.constexpr,
    TOPK: tl.constexpr,
    BLOCK: tl.constexpr,
    CHAINED: tl.constexpr,
):
    """Adds each token's rows in a fixed order."""
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    await_inputs(CHAINED)
    total = tl.zeros((BLOCK,), tl.float32)
    for slot in tl.static_range(TOPK):
        pair = token * TOPK + slot
        inside = (columns < N) & (tl.load(is_routed + pair) != 0)
        total += tl.load(rows + pair * N + columns, mask=inside, other=0.0).to(tl.float32)
    tl.store(out + token * N + columns, total.to(out.dtype.element_ty), mask=columns < N)


@triton.jit
def number_pairs(
    sorted_ids,
    sorted_weights,
    sorted_experts,
    sorted_count,
    pair_ids,
    pair_weights,
    pair_experts,
    pair_count,
    tokens,
    TOPK: tl.constexpr,
    BLOCK_M: tl.constexpr,
    CHAINED: tl.constexpr,
):
    """Turns our sort into that of vLLM and SGLang, who number a pair `token * TOPK + slot`.

    `pair_experts` and `pair_count` are for vLLM's smallest batches, which give each pair a block.
    """
    block = tl.program_id(0)
    await_inputs(CHAINED)
    if block == 0:
        tl.store(pair_count, tokens * TOPK * BLOCK_M)
    if block * BLOCK_M >= tl.load(sorted_count):
        return
    rows = block * BLOCK_M + tl.arange(0, BLOCK_M)
    ids = tl.load(sorted_ids + rows)
    token = ids & TOKEN_MASK
    pair, exists = token * TOPK + (ids >> SLOT_SHIFT), token < tokens
    tl.store(pair_ids + rows, pair)
    tl.store(pair_weights + pair, tl.load(sorted_weights + rows, mask=exists), mask=exists)
    tl.store(pair_experts + pair, tl.load(sorted_experts + block), mask=exists)


@triton.jit
def activate(
    projected,
    out,
    pairs,
    WIDTH: tl.constexpr,
    GELU: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    CHAINED: tl.constexpr,
):
    """Applies the activation after a server's first GEMM, whose rows hold the gate and then up."""
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    inside = (rows < pairs) & (columns < WIDTH)
    gates = projected + rows * 2 * WIDTH + columns
    await_inputs(CHAINED)
    gate, up = tl.load(gates, mask=inside), tl.load(gates + WIDTH, mask=inside)
    result = gated(gate.to(tl.float32), up.to(tl.float32), GELU)
    tl.store(out + rows * WIDTH + columns, result.to(out.dtype.element_ty), mask=inside)
