"""Provides the cost model and the launch that the attention families of all backends share."""

from collections.abc import Callable
from typing import Any

import numpy as np

from tuner import dtypes
from tuner.devices import Device
from tuner.kernels import cost
from tuner.kernels.family import Launch
from tuner.kernels.grid import ceil_div
from tuner.ops.attention import Attention

# The cost model charges for the softmax by adding this number to `head_dim`. It charges for
# rescaling the accumulators by adding the same number to the keys of each iteration.
SOFTMAX_COST = 32


def tiling(
    p: Attention,
    *,
    block_m: Any,
    block_n: Any,
    packed_heads: int,
    **resources: Any,
) -> cost.Tiling:
    """Describes the work of an attention kernel's blocks for the cost model.

    In the forward pass, a block holds `block_m` queries from `packed_heads` heads, and loops over
    the keys, `block_n` at a time. In the backward pass, it holds the keys and loops over the
    queries. `resources` gives the remaining fields of `Tiling`.
    """
    rows, keys = p.seq * packed_heads, p.keys
    if p.backward:
        held_length, held_tile = keys, block_n
        looped_length, looped_tile = rows, block_m
        products, loaded_tensors, stored_tensors = 5, 4, 2
    else:
        held_length, held_tile = rows, block_m
        looped_length, looped_tile = keys, block_n
        products, loaded_tensors, stored_tensors = 2, 2, 1
    visible_share = p.pairs / (p.batch * p.seq * p.keys)
    visited = visible_share * looped_length
    if p.causal:
        # A causal block also computes the masked half of its tiles on the diagonal.
        visited = visited + held_tile / packed_heads / 2
    iterations = np.minimum(visited, looped_length) / looped_tile
    product_flops = 2 * held_tile * (looped_tile + SOFTMAX_COST) * (p.head_dim + SOFTMAX_COST)
    vector_bytes = p.head_dim * dtypes.BYTES[p.dtype]
    return cost.Tiling(
        dtype=p.dtype,
        blocks=p.batch * p.heads // packed_heads * ceil_div(held_length, held_tile),
        loops=np.ceil(iterations),
        loop_flops=products * product_flops,
        loop_bytes=loaded_tensors * looped_tile * vector_bytes,
        store_bytes=stored_tensors * held_tile * vector_bytes,
        memory_bytes=p.traffic_bytes,
        **resources,
    )


def forward_launcher(problem: Attention, device: Device, call: Callable[..., None]) -> Launch:
    """Returns a launch that allocates the results and runs `call`.

    `call` takes q, k, v, q_starts, kv_starts, kv_pages, out and lse, with None for those not used.
    """
    dtype, fp32 = (dtypes.to_torch(name, device.gfx) for name in (problem.dtype, "fp32"))
    lse_shape = (problem.batch, problem.heads, problem.seq) if problem.lse else None

    def launch(empty: Any, q: Any, k: Any, v: Any, *paging: Any) -> Any:
        out = empty(q.shape, dtype=dtype)
        lse = empty(lse_shape, dtype=fp32) if lse_shape else None
        call(q, k, v, *(paging or (None, None, None)), out, lse)
        return out if lse is None else (out, lse)

    return launch
