"""Describes CK Tile's FMHA forward pass, and its batch prefill over a paged cache.

A block of `waves` waves keeps `block_m` queries in registers and loops over the keys, `block_n` at
a time, with matrix instructions of `xdl` x `xdl`. The product q @ k.T goes along the head in steps
of `qk_step`, and the product with v goes along the keys in steps of `pv_step`. The `qr` pipeline
loads keys through registers, and `async` loads them straight into three buffers in LDS.

No kernel splits the keys between blocks, so a few queries over a long context leave most of the GPU
idle. The CPU runtime cannot show whether `async` waits long enough for its loads.
"""

import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from tuner.backends.ck import fmha, xdl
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

_FIELDS = "{pipeline}_{block_m}x{block_n}x{qk_step}x{pv_step}_w{waves}_{xdl}x{xdl}_o{occupancy}"
_NAMES = NameFormat(f"fmha_fwd_{_FIELDS}", pipeline=("async", "qr"))
_PAGED_NAMES = NameFormat(f"fmha_batch_prefill_{_FIELDS}", pipeline=("async", "qr"))
# With these step counts of the two products, `async` never refills a buffer that is being read.
SAFE_STEPS = ((2, 2), (2, 4), (4, 2), (4, 4), (8, 4))
MAX_GRID_HEIGHT = 65535


class TileAttention(fmha.FmhaFamily):
    """Generates, ranks and launches the kernels of the dense forward pass."""

    title = "CK Tile attention"
    space_file = "ck/attention.json"
    template = "attention.hip.j2"
    examples = (fmha.example(),)

    def serves(self, problem: Attention, device: Device) -> bool:
        return device.architecture.has_xdl and not (problem.backward or problem.is_paged)

    def names(self, problem: Attention) -> NameFormat:
        return _NAMES

    def kernel_rules(self, k: Grid, problem: Attention, device: Device) -> Rules:
        yield from super().kernel_rules(k, problem, device)
        yield "the block is not 2, 4 or 8 waves", np.isin(k.waves, (2, 4, 8))
        yield "no such warp product", np.isin(k.xdl, (16, 32))
        yield "the waves do not cover the tile", divides(k.waves * k.xdl, k.block_m)
        yield "the occupancy is under the block's own", 4 * k.occupancy >= k.waves
        yield "a step is not 32 or 64", np.isin(k.qk_step, (32, 64)) & np.isin(k.pv_step, (32, 64))
        yield "pv_step does not divide block_n", divides(k.pv_step, k.block_n)
        yield "async needs equal steps", (k.pipeline == "qr") | (k.qk_step == k.pv_step)
        # gfx950 loads 16 bytes at a time into LDS, and a wave can wait for no more than 63 loads.
        fewest = np.where((k.pipeline == "async") & device.architecture.has_wide_lds_loads, 8, 4)
        copied = k.block_n * k.qk_step // _threads(k)
        yield "the threads cannot share the copy of the keys", (copied >= fewest) & (copied <= 64)

    def shape_rules(self, k: Grid, problem: Attention, device: Device) -> Rules:
        yield from super().shape_rules(k, problem, device)
        p, is_qr = problem, k.pipeline == "qr"
        copied = p.head_dim * k.pv_step // _threads(k)
        yield "the threads cannot share the copy of the values", (copied >= 8) & (copied <= 64)
        qk_steps, pv_steps = p.head_dim // k.qk_step, k.block_n // k.pv_step
        is_safe = sum((qk_steps == qk) & (pv_steps == pv) for qk, pv in SAFE_STEPS) > 0
        yield "the pipeline cannot take these steps", np.where(is_qr, qk_steps >= 2, is_safe)
        products = k.block_m * k.block_n * k.qk_step // (k.waves * k.xdl * 256)
        yield "qr schedules products in eights", ~is_qr | (p.head_dim < 256) | (products % 8 == 0)
        yield "the grid is too tall", ceil_div(p.seq, k.block_m) <= MAX_GRID_HEIGHT
        yield (
            "a sequence's queries are 2 GiB or more",
            fmha.fits_buffer(p.seq + k.block_m, p.heads, p),
        )
        keys = (p.pages or p.batch * p.keys) if p.is_paged else p.keys
        yield "the keys are 2 GiB or more", fmha.fits_buffer(keys + k.block_n, p.kv_heads, p)

    def worth_trying(self, k: Grid, problem: Attention, device: Device) -> Rules:
        yield "over half of the tile is padding", k.block_m <= max(2 * problem.seq, 64)

    def lds_bytes(self, k: Any, problem: Attention) -> Any:
        buffer = np.maximum(k.block_n * k.qk_step, problem.head_dim * k.pv_step) * 9 // 8
        return np.where(k.pipeline == "async", 3, 1) * buffer * fmha.ELEMENT_BYTES

    def registers(self, k: Any, problem: Attention) -> Any:
        """Counts the accumulators, queries, scores in two precisions, and tiles being loaded."""
        held = 1.5 * k.block_m * (problem.head_dim + k.block_n)
        loading_keys = np.where(k.pipeline == "qr", k.block_n * k.qk_step, 0)
        loading = problem.head_dim * k.pv_step + loading_keys
        return 40 + (held + loading) / _threads(k)

    def tiling(self, k: Grid, problem: Attention, device: Device) -> cost.Tiling:
        return attention.tiling(
            problem,
            block_m=k.block_m,
            block_n=k.block_n,
            packed_heads=1,
            wave_reuse=k.block_m / k.waves,
            loads_in_flight=np.where(k.pipeline == "async", 1, 0.5),
            threads=_threads(k),
            **self.resources(k, problem),
        )

    def estimate_us(self, k: Grid, problem: Attention, device: Device) -> Any:
        """Returns the estimate, with penalties that rank CK's own tiles first.

        The penalties are chosen by reasoning, and were not measured.
        """
        t = self.tiling(k, problem, device)
        waves = k.waves * cost.resident_blocks(device, t.threads, t.lds_bytes, t.registers)
        # A wave that is alone on its SIMD leaves the matrix unit idle during its softmax.
        lone_wave = np.where(waves <= 4, 0.4, 0)
        small_instruction = np.where(k.xdl == 16, 0.15, 0)
        loads_through_registers = np.where(k.pipeline == "qr", 0.1, 0)
        penalties = lone_wave + small_instruction + loads_through_registers
        return super().estimate_us(k, problem, device) * (1 + penalties)

    def template_arguments(self, k: Any, problem: Attention) -> dict[str, Any]:
        return super().template_arguments(k, problem) | {"lse": problem.lse, "page_padding": 0}

    def load(
        self, problem: Attention, gpu: "Gpu", candidate: Candidate, builds: Sequence[Build]
    ) -> Launch:
        call = entry_point(builds[0], gpu.stream, *fmha.sizes(problem))
        return attention.forward_launcher(problem, gpu.device, call)


class TileBatchPrefill(TileAttention):
    """Generates, ranks and launches the kernels of prefill over a paged cache.

    CK's kernel reads page numbers past a sequence's end, so each launch first makes a padded copy
    of the page lists. That copy is part of the measured time.
    """

    title = "CK Tile batch prefill"
    examples = (fmha.example(page_size=1),)

    def serves(self, problem: Attention, device: Device) -> bool:
        return device.architecture.has_xdl and problem.is_paged

    def names(self, problem: Attention) -> NameFormat:
        return _PAGED_NAMES

    def kernel_rules(self, k: Grid, problem: Attention, device: Device) -> Rules:
        yield "batch prefill has only the async pipeline", k.pipeline == "async"
        yield from super().kernel_rules(k, problem, device)

    def template_arguments(self, k: Any, problem: Attention) -> dict[str, Any]:
        return super().template_arguments(k, problem) | {"page_padding": _page_padding(k)}

    def load(
        self, problem: Attention, gpu: "Gpu", candidate: Candidate, builds: Sequence[Build]
    ) -> Launch:
        padding = problem.batch * _page_padding(self.parameters(problem, candidate))

        @functools.cache
        def call_for_pages(pages: int) -> Callable[..., None]:
            return entry_point(builds[0], gpu.stream, *fmha.sizes(problem), pages)

        def launch(empty: Any, q: Any, k: Any, *others: Any) -> Any:
            kv_pages = others[-1]
            padded = empty((len(kv_pages) + padding,), dtype=kv_pages.dtype)
            out = empty(q.shape, dtype=q.dtype)
            call_for_pages(len(k))(q, k, *others, out, padded)
            return out

        return launch


def _threads(k: Any) -> Any:
    return k.waves * xdl.WAVE


def _page_padding(k: Any) -> int:
    """Returns how far past a sequence the pipeline reads: to the tile's end, and one step more."""
    return int(k.block_n + k.pv_step)


FAMILIES = [TileAttention(), TileBatchPrefill()]
