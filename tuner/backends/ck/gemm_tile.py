"""Defines the kernel families for CK Tile's flatmm, a GEMM for preshuffled weights.

The activations `x` pass through LDS, and the weights go straight to registers. `FlatGemm` prunes,
ranks, compiles and launches the kernels, and `GroupedGemm` adapts it to grouped GEMMs.

`k` holds the parameters in a kernel's name, and `split_k`, for one kernel or as numpy columns for
many. The methods convert `k` to a `Tile`, called `t`, which explains each parameter. A rule is a
pair: the reason for rejection, and a mask of the kernels that pass.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from tuner import dtypes
from tuner.backends.ck import xdl
from tuner.backends.ck.family import CkFamily
from tuner.backends.ck.library import gemm_launcher
from tuner.backends.ck.xdl_gemm import example
from tuner.build.recipe import Build, Recipe
from tuner.devices import Device
from tuner.kernels import cost
from tuner.kernels.candidate import Candidate
from tuner.kernels.family import Launch
from tuner.kernels.grid import Grid, Rules, ceil_div, is_power_of_two
from tuner.kernels.naming import NameFormat
from tuner.kernels.requirements import at_most, multiple_of, one_of
from tuner.kernels.space import Axes
from tuner.ops.gemm import Gemm
from tuner.ops.schemes import PER_TENSOR, ROWWISE, UNSCALED

if TYPE_CHECKING:
    from tuner.gpu.device import Gpu

# AITER's format for these kernels' names. The literal numbers are the same in all of its kernels.
_FIELDS = (
    "0x0x{dies}x{band}x1x0x0x0x0x{occupancy}_{block_m}x{block_n}x{block_k}"
    "_1x{waves}x1_16x16x{warp_k}_default"
)
_NAMES_BY_ELEMENT_BYTES = {
    1: NameFormat(f"a8w8_bpreshuffle_cktile_{_FIELDS}"),
    2: NameFormat(f"a16w16_bpreshuffle_cktile_{_FIELDS}"),
}
USUAL_BAND = 4  # see `Tile.band`
# A "warp product" is CK Tile's unit of work for one wave, of 16 x 16 x `warp_k`. A wave may unroll
# this many of them in one K step, which is as many as AITER's largest kernel has.
MAX_WARP_PRODUCTS = 128
MAX_GROUPS = 65535  # each GEMM of a batch takes a row of the launch grid, whose height is limited


@dataclass(frozen=True)
class Tile:
    """Holds a flatmm kernel's parameters, as numbers or as arrays with a value for each kernel.

    A block has `waves` waves, side by side along N, and computes a `block_m` x `block_n` tile in
    steps of `block_k` along K.
    """

    element_bytes: int
    block_m: Any
    block_n: Any
    block_k: Any
    waves: Any
    warp_k: Any
    """The elements along K in one warp product."""
    occupancy: Any = 1
    """The compiler is asked to leave registers for this many waves on a SIMD."""
    dies: Any = 8
    """The number of dies that the tiles are spread over (CK's `GroupNum`)."""
    band: Any = USUAL_BAND
    """How many tiles along M run before the next column of tiles starts (CK's `M01`)."""

    @property
    def threads(self) -> Any:
        return self.waves * xdl.WAVE

    @property
    def k_bytes(self) -> Any:
        """Returns `block_k` in bytes."""
        return self.block_k * self.element_bytes

    @property
    def repeats(self) -> tuple[Any, Any]:
        """Returns how many warp products cover a wave's part of the tile, along M and along N."""
        return self.block_m // 16, self.block_n // (16 * self.waves)

    @property
    def lds_bytes(self) -> Any:
        """Returns the size of the two LDS buffers, each of which holds a tile of x.

        The epilogue reuses one buffer for the result, so that buffer may have to be larger.
        """
        x_bytes = self.block_m * self.k_bytes
        epilogue_bytes = 1024 * self.waves
        return x_bytes + np.maximum(x_bytes, epilogue_bytes)

    @property
    def registers(self) -> Any:
        """Estimates a thread's registers: accumulators, two steps of weights, and one of x."""
        accumulators = self.block_m * self.block_n
        load_registers = (2 * self.block_n + self.block_m) * self.k_bytes / 4  # 4 bytes each
        return 40 + (accumulators + load_registers) / self.threads  # 40 are for everything else

    @property
    def simd_registers(self) -> Any:
        """Returns the registers of the block's waves on one of a CU's four SIMDs."""
        return self.registers * ceil_div(self.waves, 4)

    @property
    def possible_occupancy(self) -> Any:
        """Returns the most waves whose registers fit on a SIMD. More waves would cause spills."""
        return np.maximum(1, xdl.MAX_REGISTERS // self.registers)


@dataclass(frozen=True)
class FlatVariant:
    """The template arguments that follow from the shape, and not from the kernel's name."""

    pad_n: bool
    pad_k: bool
    odd_loops: bool
    """Whether each split runs an odd number of K steps."""
    atomic: bool
    """Whether K is split, so that the blocks add to the result atomically."""
    out_vector: int
    """How many elements of the result one store writes."""
    minimum_occupancy: int
    """The kernel's `occupancy`, lowered to what its registers allow."""


class FlatGemm(CkFamily[Gemm]):
    """The family of CK Tile's flatmm kernels, for GEMMs with preshuffled weights."""

    title = "CK Tile preshuffled GEMM"
    problem_type = Gemm
    space_file = "ck/gemm_tile_flat.json"
    template = "gemm_tile_flat.hip.j2"
    schemes = (*UNSCALED, *ROWWISE, *PER_TENSOR)
    examples = tuple(example(dtype, preshuffle=True) for dtype in ("int8", "fp8", "bf16"))

    def flags(self, device: Device) -> tuple[str, ...]:
        """On gfx950, makes CK use the compiler's built-in bf16 type, which its atomic add needs.

        CK uses that type by default only from HIP 6.5 on.
        """
        return ("-DCK_TILE_USE_LLVM_BUILTIN_BF16=1",) if device.gfx == "gfx950" else ()

    def serves(self, problem: Gemm, device: Device) -> bool:
        """Returns whether the family handles the problem's types and layout, at any sizes."""
        is_supported = problem.scheme in self.schemes and self.takes_layout(problem)
        return is_supported and device.architecture.has_xdl

    def takes_layout(self, problem: Gemm) -> bool:
        return problem.preshuffle and not problem.grouped

    def names(self, problem: Gemm) -> NameFormat:
        return _NAMES_BY_ELEMENT_BYTES[element_bytes(problem)]

    def tile(self, k: Any, problem: Gemm) -> Tile:
        """Returns the kernel or kernels in `k` as a `Tile`."""
        fields = {name: getattr(k, name) for name in self.names(problem).fields}
        return Tile(element_bytes(problem), **fields)

    def tile_sizes(self, k: Grid, problem: Gemm) -> tuple[Any, ...]:
        """Returns the five sizes by which `--space` and the tables describe any CK tile."""
        t = self.tile(k, problem)
        m_repeat, n_repeat = t.repeats
        return t.block_m, t.block_n, t.block_k, m_repeat, n_repeat

    def named_parameters(self, problem: Gemm, candidate: Candidate) -> dict[str, Any]:
        """Returns one kernel's parameters under CK Tile's own names, for people to read."""
        t = self.tile(self.parameters(problem, candidate), problem)
        return {
            "BlockTile": f"sequence<{t.block_m}, {t.block_n}, {t.block_k}>",
            "BlockWarps": f"sequence<1, {t.waves}, 1>",
            "WarpTile": f"sequence<16, 16, {t.warp_k}>",
            "GroupNum": t.dies,
            "M01": t.band,
            "kBlockPerCu": t.occupancy,
        }

    def kernel_rules(self, k: Grid, problem: Gemm, device: Device) -> Rules:
        """Yields the rules that a kernel must pass to compile and fit the GPU, at any shape."""
        t = self.tile(k, problem)
        yield "the block is not 1, 2, 4 or 8 waves", one_of("waves", t.waves, (1, 2, 4, 8))
        # A warp product takes 64 bytes along K. For fp8, gfx950 also has a product of 128 bytes.
        # That product needs a block of several waves: with one wave, CK's instruction scheduler
        # overruns one of its tables.
        has_128_product = problem.dtype == "fp8" and device.architecture.has_double_k_mfma
        is_valid_128 = has_128_product & (t.waves > 1) & (t.warp_k == 128)
        yield (
            "warp_k is not 64 bytes, or 128 for fp8 on gfx950 with several waves",
            (t.warp_k * t.element_bytes == 64) | is_valid_128,
        )
        yield (
            "block_k is not a power of two from warp_k to 1024 bytes",
            is_power_of_two(t.block_k) & (t.block_k >= t.warp_k) & (t.k_bytes <= 1024),
        )
        cause = "the waves do not cover the tile"
        yield cause, multiple_of("MPerBlock", t.block_m, "the warp tile's height", 16)
        yield cause, multiple_of("NPerBlock", t.block_n, "16 x the waves", 16 * t.waves)
        yield (
            "the threads cannot share the copy of x evenly",
            multiple_of("x's tile in bytes", t.block_m * t.k_bytes, "16 x threads", 16 * t.threads),
        )
        yield "the occupancy is not 1 to 8", (t.occupancy >= 1) & (t.occupancy <= 8)
        yield "GroupNum and M01 must be at least 1", (t.dies >= 1) & (t.band >= 1)
        yield from xdl.resource_rules(t.lds_bytes, t.simd_registers, device)
        m_repeat, n_repeat = t.repeats
        products = m_repeat * n_repeat * (t.block_k // t.warp_k)
        yield (
            "a step unrolls too far",
            at_most("the count of a wave's products in a step", products, MAX_WARP_PRODUCTS),
        )

    def shape_rules(self, k: Grid, problem: Gemm, device: Device) -> Rules:
        """Yields the rules that relate a kernel and its `split_k` to the problem's sizes."""
        t = self.tile(k, problem)
        M, N, K = problem.M, problem.N, problem.K
        yield "K is not a multiple of 16 bytes", K * t.element_bytes % xdl.MAX_VECTOR_BYTES == 0
        yield "N is not a multiple of 4", N % 4 == 0
        yield f"the batch is over {MAX_GROUPS}", problem.B <= MAX_GROUPS
        # The last tile also addresses rows past the matrix's edge, and no 32-bit offset may wrap.
        input_rows = np.maximum(M + t.block_m, N + t.block_n) + 16
        input_bytes = input_rows * float(K * t.element_bytes)
        output_bytes = (M + t.block_m + 1) * float(N * dtypes.BYTES[problem.out_dtype])
        yield xdl.buffer_rule(np.maximum(input_bytes, output_bytes))
        # Each split is rounded up to whole K steps, which can leave nothing for the last split.
        loops = ceil_div(K, t.block_k * k.split_k)
        last_split_start = loops * t.block_k * (k.split_k - 1)
        yield "the last split is empty", at_most("its first column", last_split_start, K - 1)

    def worth_trying(self, k: Grid, problem: Gemm, device: Device) -> Rules:
        """Yields the rules that drop valid but unpromising kernels from the default search."""
        t = self.tile(k, problem)
        yield from cost.pruning_rules(k, self.tiling(k, problem, device), problem.M, device)
        yield "the registers rule out this occupancy", t.occupancy <= t.possible_occupancy
        # A band is clipped to the count of tiles along M. With 3 tiles, bands of 4 and 8 act alike.
        m_tiles = ceil_div(problem.M, t.block_m)
        differs_from_usual = np.minimum(t.band, m_tiles) != np.minimum(USUAL_BAND, m_tiles)
        yield "the band changes nothing", (t.band == USUAL_BAND) | differs_from_usual

    def tiling(self, k: Grid, problem: Gemm, device: Device) -> cost.Tiling:
        """Returns each kernel's work and resources, which are the cost model's input."""
        t = self.tile(k, problem)
        m_tiles = self.mean_m_tiles(problem, t.block_m)
        rows = problem.mean_rows / m_tiles  # the rows of a tile that are not padding
        # Stores are half as wide with two waves as with four, and a quarter as wide with one. They
        # are halved again if `block_m` is not a multiple of 32 (see `recipes`). `narrow_stores`
        # counts the halvings, for the fitted part of the cost model.
        narrow_stores = np.log2(4 / np.minimum(t.waves, 4)) + np.where(t.block_m % 32 != 0, 1, 0)
        return cost.Tiling(
            dtype=problem.dtype,
            blocks=problem.B * m_tiles * ceil_div(problem.N, t.block_n) * k.split_k,
            loops=ceil_div(problem.K, t.block_k * k.split_k),
            loop_flops=2 * t.block_m * t.block_n * t.block_k,
            loop_bytes=(rows + t.block_n) * t.k_bytes,
            loads_in_flight=1.5,
            wave_reuse=t.block_n / t.waves,
            store_bytes=2 * rows * t.block_n,
            threads=t.threads,
            lds_bytes=t.lds_bytes,
            registers=t.registers,
            memory_bytes=problem.traffic_bytes,
            split_k=k.split_k,
            features={
                "narrow_stores": narrow_stores,
                "over_registers": np.maximum(0, t.simd_registers / xdl.MAX_REGISTERS - 1),
            },
        )

    def mean_m_tiles(self, problem: Gemm, block_m: Any) -> Any:
        """Returns the count of tiles along M. Only in `GroupedGemm` is that count a mean."""
        return ceil_div(problem.M, block_m)

    def deterministic(self, k: Any, problem: Gemm) -> Any:
        """Returns a mask of the kernels that give the same bits on every call."""
        return k.split_k == 1  # splits add atomically

    def roundings(self, problem: Gemm, candidate: Candidate) -> int:
        """Returns how often the result is rounded to its type, which is once for each split."""
        return candidate.split_k

    def recipes(self, problem: Gemm, device: Device, candidate: Candidate) -> list[Recipe]:
        """Returns what to compile: the template, rendered for this kernel and this shape."""
        t = self.tile(self.parameters(problem, candidate), problem)
        step_of_all_splits = t.block_k * candidate.split_k
        # With stores of 8 elements, CK's epilogue handles 32 rows at a time, and gives a wrong
        # result for a `block_m` such as 48. Such tiles store 4 elements at a time.
        can_store_8 = t.block_m % 32 == 0 and problem.out_dtype != "fp32"
        variant = FlatVariant(
            pad_n=problem.N % t.block_n != 0,
            pad_k=problem.K % step_of_all_splits != 0,
            odd_loops=ceil_div(problem.K, step_of_all_splits) % 2 == 1,
            atomic=candidate.split_k > 1,
            out_vector=math.gcd(problem.N, 8 if can_store_8 else 4),
            minimum_occupancy=int(min(t.occupancy, t.possible_occupancy)),
        )
        arguments = {"t": t, "v": variant, "problem": problem}
        # Kernels that are close in this order are similar, and are compiled together.
        batch_order = (problem.dtype, t.waves, t.block_k, t.block_m, t.block_n)
        return self.render(problem, device, candidate, arguments, batch_order)

    def load(
        self, problem: Gemm, gpu: "Gpu", candidate: Candidate, builds: Sequence[Build]
    ) -> Launch:
        """Returns the function that launches the compiled candidate."""
        return gemm_launcher(problem, gpu, candidate.split_k, builds[0], has_groups=True)


def element_bytes(problem: Gemm) -> int:
    return int(dtypes.BYTES[problem.dtype])


# AITER's names for the grouped kernels give the K step in bytes, and not in elements.
_GROUPED_NAMES = NameFormat(
    "deepgemm_{threads}x{block_m}x{block_n}x{k_bytes}_16x16x{warp_k}_1x{waves}"
)


class GroupedGemm(FlatGemm):
    """Runs `B` flatmm GEMMs (groups) in one launch, as AITER's deepgemm does.

    Each group has up to M rows. The real row counts are in a tensor on the device.
    """

    title = "CK Tile grouped GEMM"
    space_file = "ck/gemm_tile_grouped.json"
    examples = tuple(example(dtype, B=2, grouped=True) for dtype in ("int8", "fp8", "bf16"))
    tile_fields = ("block_m", "block_n", "k_bytes")

    def takes_layout(self, problem: Gemm) -> bool:
        return problem.grouped

    def names(self, problem: Gemm) -> NameFormat:
        return _GROUPED_NAMES

    def generate(self, axes: Axes, problem: Gemm, device: Device) -> Grid:
        """Returns every combination of the axes, with the two further fields of a kernel's name."""
        k = Grid.product(**axes)
        return k.assign(threads=k.waves * xdl.WAVE, k_bytes=k.block_k * element_bytes(problem))

    def tile(self, k: Any, problem: Gemm) -> Tile:
        block_k = k.k_bytes // element_bytes(problem)
        return Tile(element_bytes(problem), k.block_m, k.block_n, block_k, k.waves, k.warp_k)

    def kernel_rules(self, k: Grid, problem: Gemm, device: Device) -> Rules:
        yield "the threads are not 64 for each wave", k.threads == k.waves * xdl.WAVE
        yield from super().kernel_rules(k, problem, device)

    def mean_m_tiles(self, problem: Gemm, block_m: Any) -> Any:
        """Returns a group's mean count of tiles along M, for row counts spread evenly from 1 to M.

        With M = 128 and `block_m` = 32, a group has 1, 2, 3 or 4 tiles, and the mean is 2.5.
        """
        max_tiles = ceil_div(problem.M, block_m)
        # Tile i is unused with probability i * block_m / M, for i from 0 to `max_tiles - 1`.
        mean_unused_share = (max_tiles - 1) * block_m / (2 * problem.M)
        return max_tiles * (1 - mean_unused_share)


FAMILIES = [FlatGemm(), GroupedGemm()]
