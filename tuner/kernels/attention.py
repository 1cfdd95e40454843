"""What generated attention families share, whatever their backend: the cost and the launch."""

from collections.abc import Callable
from typing import Any

import numpy as np

from tuner import dtypes
from tuner.devices import Device
from tuner.kernels import cost
from tuner.kernels.family import Launch
from tuner.kernels.grid import ceil_div
from tuner.ops.attention import Attention

# The softmax costs about as much as this many more values in a head, and so does rescaling the
# sums as this many more keys in a turn.
SOFTMAX_COST = 32


def tiling(
    p: Attention,
    *,
    block_m: Any,
    block_n: Any,
    packed_heads: int,
    **resources: Any,
) -> cost.Tiling:
    """A block owns `block_m` queries of `packed_heads` heads, and takes `block_n` keys a turn.

    Going backward it owns the keys instead. `resources` are the remaining fields of `Tiling`.
    """
    rows, keys = p.seq * packed_heads, p.keys
    owned, taken = (keys, rows) if p.backward else (rows, keys)
    own, take = (block_n, block_m) if p.backward else (block_m, block_n)
    seen = p.pairs / (p.batch * p.seq * p.keys)
    # A causal block also pays for the hidden half of its part of the diagonal.
    turns = np.minimum((seen * taken + p.causal * own / packed_heads / 2) / take, taken / take)
    vector_bytes = p.head_dim * dtypes.BYTES[p.dtype]
    return cost.Tiling(
        dtype=p.dtype,
        blocks=p.batch * p.heads // packed_heads * ceil_div(owned, own),
        loops=np.ceil(turns),
        loop_flops=(10 if p.backward else 4)
        * own
        * (take + SOFTMAX_COST)
        * (p.head_dim + SOFTMAX_COST),
        loop_bytes=(4 if p.backward else 2) * take * vector_bytes,
        store_bytes=(2 if p.backward else 1) * own * vector_bytes,
        memory_bytes=p.traffic_bytes,
        **resources,
    )


def forward_launcher(problem: Attention, device: Device, call: Callable[..., None]) -> Launch:
    """`call` takes q, k, v, q_starts, kv_starts, kv_pages, out, lse."""
    dtype, fp32 = (dtypes.to_torch(name, device.gfx) for name in (problem.dtype, "fp32"))
    lse_shape = (problem.batch, problem.heads, problem.seq) if problem.lse else None

    def launch(empty: Any, q: Any, k: Any, v: Any, *paging: Any) -> Any:
        out = empty(q.shape, dtype=dtype)
        lse = empty(lse_shape, dtype=fp32) if lse_shape else None
        call(q, k, v, *(paging or (None, None, None)), out, lse)
        return out if lse is None else (out, lse)

    return launch
