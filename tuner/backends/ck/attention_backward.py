"""Describes CK Tile's FMHA backward pass.

A block of four waves keeps `block_n` keys in registers and loops over the queries, `block_m` at a
time. It computes its part of q's gradient in steps of `dq_step` keys. If `sums` is `atomic`, all
blocks add their parts to one fp32 tensor. If it is `ordered`, each block of keys writes its own
fp32 *slice* of q's size, and the slices are then added in a fixed order.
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
SLICES_MEMORY_SHARE = 1 / 8


class TileAttentionBackward(fmha.FmhaFamily):
    """Generates, ranks and launches the kernels of the backward pass."""

    title = "CK Tile attention backward"
    space_file = "ck/attention_backward.json"
    template = "attention_backward.hip.j2"
    examples = (fmha.example(backward=True),)
    flaws = (releases.BACKWARD_WORKSPACE,)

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
        yield "a thread cannot transpose so many keys", k.block_n * p.head_dim <= 64 * THREADS
        sums_fit = fmha.fits_buffer(p.seq + k.block_m, p.heads, p, element_bytes=4)
        shares_fit = fmha.fits_buffer(p.keys + k.block_n, p.heads, p)
        yield "a sequence's gradients are 2 GiB or more", sums_fit & shares_fit
        row = p.batch * p.heads * p.head_dim
        yield "a gradient has over 2**30 values", row * max(p.seq, p.keys) <= MAX_VALUES
        fits = _slices(k, p) * (4.0 * row * p.seq) <= SLICES_MEMORY_SHARE * device.memory_bytes
        yield "the slices take over an eighth of the memory", fits

    def lds_bytes(self, k: Any, problem: Attention) -> Any:
        """Returns the larger of the two uses of LDS, which follow each other.

        LDS first holds the keys and their transpose. In the loop it holds the scores, the queries,
        the output's gradient, and the transposes of the last two.
        """
        turn = k.block_m * (4 * problem.head_dim + k.block_n + 4)
        return np.maximum(2 * k.block_n * problem.head_dim, turn) * fmha.ELEMENT_BYTES

    def registers(self, k: Any, problem: Attention) -> Any:
        """Estimates the registers of a thread.

        They hold two accumulators, the keys and their transpose, the values, and one iteration's
        queries and scores.
        """
        turn = k.block_m * (5 * problem.head_dim + 3 * k.block_n)
        return 60 + (4 * k.block_n * problem.head_dim + turn) / THREADS

    def tiling(self, k: Grid, problem: Attention, device: Device) -> cost.Tiling:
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
        """Adds the time to zero, write and read each slice of q's gradient."""
        p = problem
        slices_bytes = _slices(k, p) * (4.0 * p.batch * p.seq * p.heads * p.head_dim)
        return super().estimate_us(k, p, device) + 3 * slices_bytes / device.bytes_per_us

    def deterministic(self, k: Any, problem: Attention) -> Any:
        return k.sums == "ordered"

    def load(
        self, problem: Attention, gpu: "Gpu", candidate: Candidate, builds: Sequence[Build]
    ) -> Launch:
        p, fp32 = problem, dtypes.to_torch("fp32", gpu.device.gfx)
        call = entry_point(builds[0], gpu.stream, *fmha.sizes(p))
        slices = int(_slices(self.parameters(p, candidate), p))
        shares_shape = (p.batch, p.keys, p.heads, p.head_dim)

        def launch(empty: Any, q: Any, k: Any, v: Any, out: Any, lse: Any, out_grad: Any) -> Any:
            gradients = tuple(empty(tensor.shape, dtype=q.dtype) for tensor in (q, k, v))
            dots, q_sums = empty(lse.shape, dtype=fp32), empty((slices, *q.shape), dtype=fp32)
            # With grouped queries, each query head writes its own share of k's and v's gradients.
            shares = [
                empty(shares_shape, dtype=q.dtype) if p.group > 1 else gradient
                for gradient in gradients[1:]
            ]
            call(q, k, v, out, lse, out_grad, *gradients, dots, q_sums, *shares)
            return gradients

        return launch


def _slices(k: Any, problem: Attention) -> Any:
    """Returns how many fp32 copies of q's gradient the kernel writes."""
    return np.where(k.sums == "ordered", ceil_div(problem.keys, k.block_n), 1)


FAMILIES = [TileAttentionBackward()]
