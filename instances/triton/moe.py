"""The kernels of a fused MoE layer. Pairs are sorted as `tuner.ops.moe_workload.Sorted` says."""

import triton
import triton.language as tl

from .tiles import await_inputs, multiply, scale_addresses, weight_rows

SLOT_SHIFT = tl.constexpr(24)
TOKEN_MASK = tl.constexpr((1 << 24) - 1)


@triton.jit
def local_experts(topk_ids, expert_map, pairs, count, EXPERTS: tl.constexpr, LOCAL: tl.constexpr):
    """Negative for a pair that is past the end, has no valid expert, or goes to another GPU."""
    ids = tl.load(topk_ids + pairs, mask=pairs < count, other=-1)
    ids = tl.where(ids < EXPERTS, ids, -1)
    if LOCAL < EXPERTS:
        ids = tl.load(expert_map + ids, mask=ids >= 0, other=-1)
    return tl.where(ids < LOCAL, ids, -1)


@triton.jit
def sort(
    topk_ids,
    topk_weights,
    expert_map,
    sorted_ids,
    sorted_weights,
    sorted_experts,
    sorted_count,
    is_routed,
    tokens,
    EXPERTS: tl.constexpr,
    LOCAL: tl.constexpr,
    BINS: tl.constexpr,
    TOPK: tl.constexpr,
    BLOCK_M: tl.constexpr,
    CHUNK: tl.constexpr,
    CHAINED: tl.constexpr,
):
    """One program for each expert. Each counts all pairs itself, so none waits for another."""
    expert, lanes, bins = tl.program_id(0), tl.arange(0, CHUNK), tl.arange(0, BINS)
    count = tokens * TOPK
    await_inputs(CHAINED, True)
    loads = tl.zeros((BINS,), tl.int32)
    for start in range(0, count, CHUNK):
        ids = local_experts(topk_ids, expert_map, start + lanes, count, EXPERTS, LOCAL)
        loads += tl.histogram(tl.maximum(ids, 0), BINS, mask=ids >= 0)
        if expert == 0:
            tl.store(is_routed + start + lanes, (ids >= 0).to(tl.int32), mask=start + lanes < count)
    blocks = tl.cdiv(loads, BLOCK_M)
    if expert == 0:
        tl.store(sorted_count, tl.sum(blocks) * BLOCK_M)
        tl.store(sorted_count + 1, tokens)
    own_blocks = tl.sum(tl.where(bins == expert, blocks, 0))
    if own_blocks == 0:
        return
    first_block = tl.sum(tl.where(bins < expert, blocks, 0))
    row = first_block * BLOCK_M
    for start in range(0, count, CHUNK):
        pairs = start + lanes
        is_own = local_experts(topk_ids, expert_map, pairs, count, EXPERTS, LOCAL) == expert
        rows = row + tl.cumsum(is_own.to(tl.int32), 0) - 1
        tl.store(sorted_ids + rows, (pairs % TOPK) << SLOT_SHIFT | pairs // TOPK, mask=is_own)
        tl.store(sorted_weights + rows, tl.load(topk_weights + pairs, mask=is_own), mask=is_own)
        row += tl.sum(is_own.to(tl.int32))
    padding = row + tl.arange(0, BLOCK_M)
    is_padding = padding < (first_block + own_blocks) * BLOCK_M
    tl.store(sorted_ids + padding, TOPK * (TOKEN_MASK + 1) + tokens, mask=is_padding)
    for start in range(0, own_blocks, CHUNK):
        tl.store(
            sorted_experts + first_block + start + lanes, expert, mask=start + lanes < own_blocks
        )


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
    """Each group of WIDTH values gets one scale."""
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
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    SCALE: tl.constexpr,
    SHUFFLED: tl.constexpr,
    CHAINED: tl.constexpr,
):
    """Writes one row for each pair: activation(gate) * up, or the weighted down projection."""
    FLIP: tl.constexpr = BLOCK_M < 64 and BLOCK_N >= 64
    TILES: tl.constexpr = (N + BLOCK_N - 1) // BLOCK_N
    block, tile = tl.program_id(0) // TILES, tl.program_id(0) % TILES
    columns = tile * BLOCK_N + tl.arange(0, BLOCK_N)
    if N % BLOCK_N != 0:
        columns = tl.minimum(columns, N - 1)
    if STAGE == 1:  # gate and up alternate, so that one product holds both
        columns = columns % 2 * (N // 2) + columns // 2
    await_inputs(CHAINED, True)
    if block * BLOCK_M >= tl.load(sorted_count):
        return
    rows = block * BLOCK_M + tl.arange(0, BLOCK_M)
    ids, expert = tl.load(sorted_ids + rows), tl.load(sorted_experts + block).to(tl.int64)
    token = (ids & TOKEN_MASK).to(tl.int64)
    pair, row_exists = token * TOPK + (ids >> SLOT_SHIFT), token < tokens
    source = token if STAGE == 1 else pair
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
        SCALE,
        SHUFFLED,
        FLIP,
    )
    if FLIP:
        total = total.T

    WIDTH: tl.constexpr = N // 2 if STAGE == 1 else N
    if STAGE == 1:
        gate, up = total.reshape(BLOCK_M, BLOCK_N // 2, 2).split()
        share = 0.5 + 0.5 * tl.erf(gate * 0.7071067811865476) if GELU else tl.sigmoid(gate)
        result = gate * share * up
    else:
        result = total * tl.load(sorted_weights + rows, mask=row_exists, other=0.0)[:, None]
    across = tile * result.shape[1] + tl.arange(0, result.shape[1])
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
