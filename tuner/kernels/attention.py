"""Provides the cost model and the launch that the attention kernels of all backends share.

`tiling` describes a flash-attention kernel as a tiled loop, in the terms that `cost.py` uses for a
GEMM. `block_m`, `block_n` and the resources are numbers, or numpy arrays with one value per kernel.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from tuner import dtypes
from tuner.devices import Device
from tuner.kernels import cost
from tuner.kernels.family import Launch
from tuner.kernels.grid import ceil_div
from tuner.ops.attention import Attention

# The softmax costs as much as if `head_dim` were this much larger. Rescaling the accumulators costs
# as much as if each iteration had this many more keys.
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

    In the forward pass, a block keeps a fixed tile of `block_m` queries from `packed_heads` heads,
    and loops over the keys, `block_n` at a time. In the backward pass, the block keeps a fixed tile
    of keys and loops over the queries. `resources` gives the remaining fields of `Tiling`.
    """
    # The forward pass has two matmuls, Q K^T and P V. It loads tiles of K and V, and stores the
    # output. The backward pass recomputes Q K^T, adds four matmuls for gradients, and stores the
    # gradients of K and V.
    rows, keys = p.seq * packed_heads, p.keys
    if p.backward:
        fixed_length, fixed_tile = keys, block_n
        looped_length, looped_tile = rows, block_m
        matmuls, loaded_tensors, stored_tensors = 5, 4, 2
    else:
        fixed_length, fixed_tile = rows, block_m
        looped_length, looped_tile = keys, block_n
        matmuls, loaded_tensors, stored_tensors = 2, 2, 1
    # `p.pairs` counts the (query, key) pairs that the mask leaves visible.
    visible_share = p.pairs / (p.batch * p.seq * p.keys)
    # `visited` is how many keys (backward: queries) an average block loops over.
    visited = visible_share * looped_length
    if p.causal:
        # A causal block also computes the masked half of its tiles on the diagonal.
        visited = visited + fixed_tile / packed_heads / 2
    iterations = np.minimum(visited, looped_length) / looped_tile
    matmul_flops = 2 * fixed_tile * (looped_tile + SOFTMAX_COST) * (p.head_dim + SOFTMAX_COST)
    vector_bytes = p.head_dim * dtypes.BYTES[p.dtype]
    return cost.Tiling(
        dtype=p.dtype,
        blocks=p.batch * p.heads // packed_heads * ceil_div(fixed_length, fixed_tile),
        loops=np.ceil(iterations),
        loop_flops=matmuls * matmul_flops,
        loop_bytes=loaded_tensors * looped_tile * vector_bytes,
        store_bytes=stored_tensors * fixed_tile * vector_bytes,
        memory_bytes=p.traffic_bytes,
        **resources,
    )


def forward_launcher(problem: Attention, device: Device, call: Callable[..., None]) -> Launch:
    """Returns a launch that allocates the results and runs `call`.

    `call` takes q, k, v, q_starts, kv_starts, kv_pages, out and lse, with None for unused tensors.
    `lse` receives the log-sum-exp of each query's scores.
    """
    dtype = dtypes.to_torch(problem.dtype, device.gfx)
    fp32 = dtypes.to_torch("fp32", device.gfx)
    lse_shape = (problem.batch, problem.heads, problem.seq) if problem.lse else None

    def launch(empty: Any, q: Any, k: Any, v: Any, *paging: Any) -> Any:
        out = empty(q.shape, dtype=dtype)
        lse = empty(lse_shape, dtype=fp32) if lse_shape else None
        q_starts, kv_starts, kv_pages = paging or (None, None, None)
        call(q, k, v, q_starts, kv_starts, kv_pages, out, lse)
        return out if lse is None else (out, lse)

    return launch
