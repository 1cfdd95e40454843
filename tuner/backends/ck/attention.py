"""Defines the kernel families for CK Tile's attention (FMHA): forward, and paged batch prefill.

A block of `waves` waves keeps `block_m` queries in registers and loops over the keys, `block_n` at
a time, with matrix instructions of `xdl` x `xdl`. The product q @ k.T goes along the head in steps
of `qk_step`, and the product with v goes along the keys in steps of `pv_step`. The `qr` pipeline
loads keys through registers, and the `async` pipeline loads keys straight into three LDS buffers.
No kernel splits the keys between blocks, so a few queries over a long context leave most CUs idle.

Outside a launch, `k` is not the keys but these parameters, for one kernel or as numpy columns for
many. A rule is a pair: the reason for rejection, and a mask of the kernels that pass.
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
# Each pair is the number of steps in q @ k.T and in the product with v. With these pairs, `async`
# never refills an LDS buffer that is being read. That it also waits long enough for its loads is
# unverified until it has run on a GPU, because loads take no time in the tests' CPU emulation.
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
        yield "the matrix instruction is not 16 x 16 or 32 x 32", np.isin(k.xdl, (16, 32))
        yield "the waves do not cover the tile", divides(k.waves * k.xdl, k.block_m)
        # `occupancy` is the waves on each of a CU's four SIMDs, and one block must fit in a CU.
        yield "the occupancy is too low for one block's waves", 4 * k.occupancy >= k.waves
        yield "a step is not 32 or 64", np.isin(k.qk_step, (32, 64)) & np.isin(k.pv_step, (32, 64))
        yield "pv_step does not divide block_n", divides(k.pv_step, k.block_n)
        yield "async needs equal steps", (k.pipeline == "qr") | (k.qk_step == k.pv_step)
        # Each thread copies an equal share of a step's keys, from 4 to 64 elements. On gfx950,
        # `async` loads 16 bytes at a time, which raises the minimum to 8. There is a maximum
        # because a wave can wait for no more than 63 loads.
        has_wide_loads = (k.pipeline == "async") & device.architecture.has_wide_lds_loads
        min_per_thread = np.where(has_wide_loads, 8, 4)
        key_elements_per_thread = k.block_n * k.qk_step // _threads(k)
        yield (
            "the threads cannot share the copy of the keys",
            (key_elements_per_thread >= min_per_thread) & (key_elements_per_thread <= 64),
        )

    def shape_rules(self, k: Grid, problem: Attention, device: Device) -> Rules:
        yield from super().shape_rules(k, problem, device)
        p, is_qr = problem, k.pipeline == "qr"
        values_per_thread = p.head_dim * k.pv_step // _threads(k)
        yield (
            "the threads cannot share the copy of the values",
            (values_per_thread >= 8) & (values_per_thread <= 64),
        )
        qk_steps, pv_steps = p.head_dim // k.qk_step, k.block_n // k.pv_step
        is_safe_for_async = False
        for safe_qk_steps, safe_pv_steps in SAFE_STEPS:
            matches = (qk_steps == safe_qk_steps) & (pv_steps == safe_pv_steps)
            is_safe_for_async = is_safe_for_async | matches
        takes_steps = np.where(is_qr, qk_steps >= 2, is_safe_for_async)
        yield "the pipeline cannot take these steps", takes_steps
        # At a `head_dim` of 256, `qr` schedules a wave's matrix instructions in groups of eight.
        products_per_instruction = k.xdl * 256  # which is 32 x 32 x 8, or 16 x 16 x 16
        instructions = k.block_m * k.block_n * k.qk_step // (k.waves * products_per_instruction)
        needs_eights = is_qr & (p.head_dim >= 256)
        yield (
            "qr needs a multiple of 8 matrix instructions in a step",
            ~needs_eights | (instructions % 8 == 0),
        )
        yield "the grid is too tall", ceil_div(p.seq, k.block_m) <= MAX_GRID_HEIGHT
        yield (
            "a sequence's queries are 2 GiB or more",
            fmha.fits_buffer(p.seq + k.block_m, p.heads, p),
        )
        keys = p.keys
        if p.is_paged:  # offsets then span the whole cache, and not only one sequence
            keys = p.pages or p.batch * p.keys
        yield "the keys are 2 GiB or more", fmha.fits_buffer(keys + k.block_n, p.kv_heads, p)

    def worth_trying(self, k: Grid, problem: Attention, device: Device) -> Rules:
        yield "over half of the tile is padding", k.block_m <= max(2 * problem.seq, 64)

    def lds_bytes(self, k: Any, problem: Attention) -> Any:
        # A buffer holds one step of keys or of values, and an eighth more for padding.
        buffer_elements = np.maximum(k.block_n * k.qk_step, problem.head_dim * k.pv_step) * 9 // 8
        buffers = np.where(k.pipeline == "async", 3, 1)
        return buffers * buffer_elements * fmha.ELEMENT_BYTES

    def registers(self, k: Any, problem: Attention) -> Any:
        """Estimates a thread's registers: 40, plus its share of the block's tiles."""
        # An fp32 element takes one register, and a 16-bit element takes half of one.
        output, scores = k.block_m * problem.head_dim, k.block_m * k.block_n
        queries, probabilities = output / 2, scores / 2
        resident = output + scores + queries + probabilities
        # A step of values is in registers on its way to LDS, and with `qr` so is a step of keys.
        # The estimate allows a whole register for each of those elements.
        loading_keys = np.where(k.pipeline == "qr", k.block_n * k.qk_step, 0)
        loading = problem.head_dim * k.pv_step + loading_keys
        return 40 + (resident + loading) / _threads(k)

    def tiling(self, k: Grid, problem: Attention, device: Device) -> cost.Tiling:
        """Describes each kernel's work to the cost model."""
        return attention.tiling(
            problem,
            block_m=k.block_m,
            block_n=k.block_n,
            packed_heads=1,  # a block works on one head
            wave_reuse=k.block_m / k.waves,  # a wave uses each key for this many queries
            loads_in_flight=np.where(k.pipeline == "async", 1, 0.5),  # in steps ahead
            threads=_threads(k),
            **self.resources(k, problem),
        )

    def estimate_us(self, k: Grid, problem: Attention, device: Device) -> Any:
        """Returns the estimate, with penalties so that the tiles which CK itself ships rank first.

        The penalties are chosen by reasoning, and were not measured.
        """
        tiling = self.tiling(k, problem, device)
        blocks_per_cu = cost.resident_blocks(
            device, tiling.threads, tiling.lds_bytes, tiling.registers
        )
        waves_per_cu = k.waves * blocks_per_cu
        # A wave that is alone on its SIMD leaves the matrix unit idle during its softmax.
        lone_wave = np.where(waves_per_cu <= 4, 0.4, 0)  # a CU has four SIMDs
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

        def launch(
            empty: Any, q: Any, k: Any, v: Any, q_starts: Any, kv_starts: Any, kv_pages: Any
        ) -> Any:
            padded_pages = empty((len(kv_pages) + padding,), dtype=kv_pages.dtype)
            out = empty(q.shape, dtype=q.dtype)
            call = call_for_pages(len(k))  # the cache's page count is known only at the launch
            call(q, k, v, q_starts, kv_starts, kv_pages, out, padded_pages)
            return out

        return launch


def _threads(k: Any) -> Any:
    return k.waves * xdl.WAVE


def _page_padding(k: Any) -> int:
    """Returns how many page numbers the kernel may read past a sequence: a tile and one step."""
    return int(k.block_n + k.pv_step)


FAMILIES = [TileAttention(), TileBatchPrefill()]
