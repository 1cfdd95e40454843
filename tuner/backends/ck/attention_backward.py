"""Defines the kernel family for the backward pass of CK Tile's attention (FMHA).

A block of four waves keeps `block_n` keys in registers and loops over the queries, `block_m` at a
time. The block computes its part of q's gradient in steps of `dq_step` keys. If `sums` is `atomic`,
all blocks add their parts to one fp32 tensor. If `sums` is `ordered`, each block of keys writes its
own fp32 *slice* of q's size, and the slices are then added in a fixed order.

The argument `k` holds these parameters, for one kernel or as numpy columns for many. The `_rules`
methods yield each reason to reject a kernel, with a mask of the kernels that pass.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from tuner import dtypes
from tuner.backends.ck import fmha, releases, xdl
from tuner.backends.ck.library import entry_point
from tuner.build.recipe import Build
from tuner.devices import Device
from tuner.kernels import attention, cost
from tuner.kernels.candidate import Candidate
from tuner.kernels.family import Launch
from tuner.kernels.grid import Grid, Rules, ceil_div, divides
from tuner.kernels.naming import NameFormat
from tuner.ops.attention import Attention

if TYPE_CHECKING:
    from tuner.gpu.device import Gpu

_NAMES = NameFormat(
    "fmha_bwd_{block_m}x{block_n}x{dq_step}_o{occupancy}_{sums}", sums=("atomic", "ordered")
)
WAVES = 4
THREADS = WAVES * xdl.WAVE
# The most values in one tensor, because the kernels that add the slices count in 32 bits.
MAX_VALUES = 2**30
# The slices may take at most this share of the GPU's memory.
SLICES_MEMORY_SHARE = 1 / 8


class TileAttentionBackward(fmha.FmhaFamily):
    """Generates, ranks and launches the kernels of the backward pass."""

    title = "CK Tile attention backward"
    space_file = "ck/attention_backward.json"
    template = "attention_backward.hip.j2"
    examples = (fmha.example(backward=True),)
    flaws = (releases.BACKWARD_WORKSPACE,)  # a CK release with this change gives wrong results

    def serves(self, problem: Attention, device: Device) -> bool:
        return device.architecture.has_xdl and problem.backward

    def names(self, problem: Attention) -> NameFormat:
        return _NAMES

    def kernel_rules(self, k: Grid, problem: Attention, device: Device) -> Rules:
        yield from super().kernel_rules(k, problem, device)
        yield "block_m is not 16 or 32", np.isin(k.block_m, (16, 32))
        yield "the waves do not cover the tile", divides(16 * WAVES, k.block_n)
        yield "dq_step is not 32 or 64", np.isin(k.dq_step, (32, 64))

    def shape_rules(self, k: Grid, problem: Attention, device: Device) -> Rules:
        yield from super().shape_rules(k, problem, device)
        p = problem
        key_tile_size = k.block_n * p.head_dim
        yield "a thread cannot transpose so many keys", key_tile_size <= 64 * THREADS
        # The gradient of the queries is summed in fp32. The gradients of the keys and the values
        # are written once for each query head, so they too are sized with `p.heads`.
        q_grad_fits = fmha.fits_buffer(p.seq + k.block_m, p.heads, p, element_bytes=4)
        kv_grad_fits = fmha.fits_buffer(p.keys + k.block_n, p.heads, p)
        yield "a sequence's gradients are 2 GiB or more", q_grad_fits & kv_grad_fits
        values_per_position = p.batch * p.heads * p.head_dim
        largest_gradient = values_per_position * max(p.seq, p.keys)
        yield "a gradient has over 2**30 values", largest_gradient <= MAX_VALUES
        slices_fit = _slices_bytes(k, p) <= SLICES_MEMORY_SHARE * device.memory_bytes
        yield "the slices take over an eighth of the memory", slices_fit

    def lds_bytes(self, k: Any, problem: Attention) -> Any:
        """Returns the LDS of one block, which is used once before the loop and again inside it.

        Before the loop, LDS holds the keys and their transpose. Inside the loop, LDS holds the
        scores, the queries and their transpose, and the output's gradient and its transpose.
        """
        before_loop = 2 * k.block_n * problem.head_dim
        inside_loop = k.block_m * (4 * problem.head_dim + k.block_n + 4)
        return np.maximum(before_loop, inside_loop) * fmha.ELEMENT_BYTES

    def registers(self, k: Any, problem: Attention) -> Any:
        """Estimates a thread's registers: 60, plus its share of the block's tiles."""
        # The keys and their transpose, the values, and the accumulators of both their gradients.
        for_whole_loop = 4 * k.block_n * problem.head_dim
        # One iteration's queries and scores.
        for_one_iteration = k.block_m * (5 * problem.head_dim + 3 * k.block_n)
        return 60 + (for_whole_loop + for_one_iteration) / THREADS

    def tiling(self, k: Grid, problem: Attention, device: Device) -> cost.Tiling:
        """Returns each kernel's work and resources, from which the cost model estimates a time."""
        return attention.tiling(
            problem,
            block_m=k.block_m,
            block_n=k.block_n,
            packed_heads=1,
            wave_reuse=k.block_n / WAVES,
            loads_in_flight=1,
            threads=THREADS,
            **self.resources(k, problem),
        )

    def estimate_us(self, k: Grid, problem: Attention, device: Device) -> Any:
        """Adds the time of three passes over the fp32 slices: zeroing, writing and reading."""
        slices_us = 3 * _slices_bytes(k, problem) / device.bytes_per_us
        return super().estimate_us(k, problem, device) + slices_us

    def deterministic(self, k: Any, problem: Attention) -> Any:
        return k.sums == "ordered"

    def load(
        self, problem: Attention, gpu: "Gpu", candidate: Candidate, builds: Sequence[Build]
    ) -> Launch:
        """Returns a function that runs the kernel and returns the gradients of q, k and v.

        That function allocates with `empty`, which works like `torch.empty`. Its `k` is the keys.
        """
        p, fp32 = problem, dtypes.to_torch("fp32", gpu.device.gfx)
        call = entry_point(builds[0], gpu.stream, *fmha.sizes(p))
        slices = int(_slice_count(self.parameters(p, candidate), p))
        per_head_shape = (p.batch, p.keys, p.heads, p.head_dim)

        def launch(empty: Any, q: Any, k: Any, v: Any, out: Any, lse: Any, out_grad: Any) -> Any:
            q_grad, k_grad, v_grad = (empty(tensor.shape, dtype=q.dtype) for tensor in (q, k, v))
            row_dots = empty(lse.shape, dtype=fp32)  # each row's dot product of out and out_grad
            q_grad_slices = empty((slices, *q.shape), dtype=fp32)
            # CK writes k's and v's gradients once for each query head. If several query heads share
            # a KV head, their gradients go to workspaces, and a last kernel adds them up.
            k_grad_per_head, v_grad_per_head = k_grad, v_grad
            if p.group > 1:  # the query heads for each KV head
                k_grad_per_head = empty(per_head_shape, dtype=q.dtype)
                v_grad_per_head = empty(per_head_shape, dtype=q.dtype)
            workspaces = (row_dots, q_grad_slices, k_grad_per_head, v_grad_per_head)
            call(q, k, v, out, lse, out_grad, q_grad, k_grad, v_grad, *workspaces)
            return q_grad, k_grad, v_grad

        return launch


def _slice_count(k: Any, problem: Attention) -> Any:
    """Returns how many fp32 copies of q's gradient the kernel writes."""
    return np.where(k.sums == "ordered", ceil_div(problem.keys, k.block_n), 1)


def _slices_bytes(k: Any, p: Attention) -> Any:
    fp32_q_bytes = 4.0 * p.batch * p.seq * p.heads * p.head_dim
    return _slice_count(k, p) * fp32_q_bytes


FAMILIES = [TileAttentionBackward()]
