"""Describes CK Tile's flatmm GEMM, in which x passes through LDS and the weights do not.

A block has `waves` waves, side by side along N. It computes a `block_m` x `block_n` tile in steps
of `block_k`, from warp products of 16 x 16 x `warp_k`. Two parameters set the order of the tiles:
`dies` (CK's `GroupNum`) is the number of dies that they are spread over, and `band` (CK's `M01`) is
how many tiles along M run before the next column starts. The compiler is asked to leave room for
`occupancy` waves on a SIMD.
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

# The fields that are fixed here are the same in all of AITER's kernels.
_FIELDS = (
    "0x0x{dies}x{band}x1x0x0x0x0x{occupancy}_{block_m}x{block_n}x{block_k}"
    "_1x{waves}x1_16x16x{warp_k}_default"
)
_NAMES = {
    1: NameFormat(f"a8w8_bpreshuffle_cktile_{_FIELDS}"),
    2: NameFormat(f"a16w16_bpreshuffle_cktile_{_FIELDS}"),
}
USUAL_BAND = 4
# This limits the products in one K step of a wave to those of AITER's largest kernel.
MAX_WARP_PRODUCTS = 128
MAX_GROUPS = 65535  # the limit on a launch grid's height


@dataclass(frozen=True)
class Tile:
    """Holds a flatmm kernel's parameters, as numbers or as arrays with a value for each kernel."""

    element_bytes: int
    block_m: Any
    block_n: Any
    block_k: Any
    waves: Any
    warp_k: Any
    occupancy: Any = 1
    dies: Any = 8
    band: Any = USUAL_BAND

    @property
    def threads(self) -> Any:
        return self.waves * xdl.WAVE

    @property
    def k_bytes(self) -> Any:
        return self.block_k * self.element_bytes

    @property
    def lds_bytes(self) -> Any:
        """Returns the LDS for two tiles of x. The result reuses the first of them."""
        x_bytes = self.block_m * self.k_bytes
        return x_bytes + np.maximum(x_bytes, 1024 * self.waves)

    @property
    def registers(self) -> Any:
        """Estimates a thread's registers: sums, two K steps of weights, and x going to LDS."""
        loading = (2 * self.block_n + self.block_m) * self.k_bytes / 4
        return 40 + (self.block_m * self.block_n + loading) / self.threads

    @property
    def simd_registers(self) -> Any:
        return self.registers * ceil_div(self.waves, 4)

    @property
    def possible_occupancy(self) -> Any:
        """Returns the most waves that a SIMD can hold. To ask for more would cause spills."""
        return np.maximum(1, xdl.MAX_REGISTERS // self.registers)


@dataclass(frozen=True)
class FlatVariant:
    """The template arguments that follow from the shape, and not from the kernel's name."""

    pad_n: bool
    pad_k: bool
    odd_loops: bool
    atomic: bool
    out_vector: int
    minimum_occupancy: int


class FlatGemm(CkFamily[Gemm]):
    """The family of CK Tile's flatmm kernels, for GEMMs with preshuffled weights."""

    title = "CK Tile preshuffled GEMM"
    problem_type = Gemm
    space_file = "ck/gemm_tile_flat.json"
    template = "gemm_tile_flat.hip.j2"
    schemes = (*UNSCALED, *ROWWISE, *PER_TENSOR)
    examples = tuple(example(dtype, preshuffle=True) for dtype in ("int8", "fp8", "bf16"))

    def flags(self, device: Device) -> tuple[str, ...]:
        """Selects the compiler's bf16 type on gfx950, where CK's atomic add needs it.

        That type is CK's default only from HIP 6.5 on.
        """
        return ("-DCK_TILE_USE_LLVM_BUILTIN_BF16=1",) if device.gfx == "gfx950" else ()

    def serves(self, problem: Gemm, device: Device) -> bool:
        is_ours = problem.scheme in self.schemes and self.takes_layout(problem)
        return is_ours and device.architecture.has_xdl

    def takes_layout(self, problem: Gemm) -> bool:
        return problem.preshuffle and not problem.grouped

    def names(self, problem: Gemm) -> NameFormat:
        return _NAMES[element_bytes(problem)]

    def tile(self, k: Any, problem: Gemm) -> Tile:
        fields = {name: getattr(k, name) for name in self.names(problem).fields}
        return Tile(element_bytes(problem), **fields)

    def tile_sizes(self, k: Grid, problem: Gemm) -> tuple[Any, ...]:
        t = self.tile(k, problem)
        return t.block_m, t.block_n, t.block_k, t.block_m // 16, t.block_n // (16 * t.waves)

    def named_parameters(self, problem: Gemm, candidate: Candidate) -> dict[str, Any]:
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
        t = self.tile(k, problem)
        yield "the block is not 1, 2, 4 or 8 waves", one_of("it", t.waves, (1, 2, 4, 8))
        # With one wave, a `warp_k` of 128 overruns a table in CK's instruction scheduler.
        wide = (problem.dtype == "fp8" and device.architecture.has_double_k_mfma) & (t.waves > 1)
        yield (
            "no such warp product",
            (t.warp_k * t.element_bytes == 64) | (wide & (t.warp_k == 128)),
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
        yield "the order of tiles has no dies or no band", (t.dies >= 1) & (t.band >= 1)
        yield from xdl.resource_rules(t.lds_bytes, t.simd_registers, device)
        products = t.block_m // 16 * (t.block_n // 16 // t.waves) * (t.block_k // t.warp_k)
        is_short = at_most("the count of a wave's products in a step", products, MAX_WARP_PRODUCTS)
        yield "a step unrolls too far", is_short

    def shape_rules(self, k: Grid, problem: Gemm, device: Device) -> Rules:
        t = self.tile(k, problem)
        M, N, K = problem.M, problem.N, problem.K
        yield "K is not a multiple of 16 bytes", K * t.element_bytes % xdl.MAX_VECTOR_BYTES == 0
        yield "N is not a multiple of 4", N % 4 == 0
        yield f"the batch is over {MAX_GROUPS}", problem.B <= MAX_GROUPS
        # Rows past the edge of a tile are addressed too, and their offsets must not wrap.
        inputs = (np.maximum(M + t.block_m, N + t.block_n) + 16) * float(K * t.element_bytes)
        output = (M + t.block_m + 1) * float(N * dtypes.BYTES[problem.out_dtype])
        yield xdl.buffer_rule(np.maximum(inputs, output))
        loops = ceil_div(K, t.block_k * k.split_k)
        last_start = loops * t.block_k * (k.split_k - 1)
        yield "the last split is empty", at_most("its first column", last_start, K - 1)

    def worth_trying(self, k: Grid, problem: Gemm, device: Device) -> Rules:
        t = self.tile(k, problem)
        yield from cost.sensible(k, self.tiling(k, problem, device), problem.M, device)
        yield "the registers rule out this occupancy", t.occupancy <= t.possible_occupancy
        # A band is clipped to the count of tiles along M, so two bands may act alike.
        m_tiles = ceil_div(problem.M, t.block_m)
        differs = np.minimum(t.band, m_tiles) != np.minimum(USUAL_BAND, m_tiles)
        yield "the band changes nothing", (t.band == USUAL_BAND) | differs

    def tiling(self, k: Grid, problem: Gemm, device: Device) -> cost.Tiling:
        t = self.tile(k, problem)
        m_tiles = self.mean_m_tiles(problem, t.block_m)
        rows = problem.mean_rows / m_tiles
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
                "narrow_stores": np.log2(4 / np.minimum(t.waves, 4)) + (t.block_m % 32 != 0),
                "over_registers": np.maximum(0, t.simd_registers / xdl.MAX_REGISTERS - 1),
            },
        )

    def mean_m_tiles(self, problem: Gemm, block_m: Any) -> Any:
        return ceil_div(problem.M, block_m)

    def deterministic(self, k: Any, problem: Gemm) -> Any:
        return k.split_k == 1  # splits add atomically

    def roundings(self, problem: Gemm, candidate: Candidate) -> int:
        return candidate.split_k

    def recipes(self, problem: Gemm, device: Device, candidate: Candidate) -> list[Recipe]:
        t = self.tile(self.parameters(problem, candidate), problem)
        grain = t.block_k * candidate.split_k
        # With stores of 8 elements, CK's epilogue handles 32 rows at a time. Its result is wrong if
        # `block_m` leaves 16 rows over.
        wide = t.block_m % 32 == 0 and problem.out_dtype != "fp32"
        variant = FlatVariant(
            pad_n=problem.N % t.block_n != 0,
            pad_k=problem.K % grain != 0,
            odd_loops=ceil_div(problem.K, grain) % 2 == 1,
            atomic=candidate.split_k > 1,
            out_vector=math.gcd(problem.N, 8 if wide else 4),
            minimum_occupancy=int(min(t.occupancy, t.possible_occupancy)),
        )
        arguments = {"t": t, "v": variant, "problem": problem}
        order = (problem.dtype, t.waves, t.block_k, t.block_m, t.block_n)
        return self.render(problem, device, candidate, arguments, order)

    def load(
        self, problem: Gemm, gpu: "Gpu", candidate: Candidate, builds: Sequence[Build]
    ) -> Launch:
        return gemm_launcher(problem, gpu, candidate.split_k, builds[0], has_groups=True)


def element_bytes(problem: Gemm) -> int:
    return int(dtypes.BYTES[problem.dtype])


# AITER spells this family's K step in bytes.
_GROUPED_NAMES = NameFormat(
    "deepgemm_{threads}x{block_m}x{block_n}x{k_bytes}_16x16x{warp_k}_1x{waves}"
)


class GroupedGemm(FlatGemm):
    """Runs flatmm over groups whose row counts are on the device, as AITER's deepgemm does."""

    title = "CK Tile grouped GEMM"
    space_file = "ck/gemm_tile_grouped.json"
    examples = tuple(example(dtype, B=2, grouped=True) for dtype in ("int8", "fp8", "bf16"))
    tile_fields = ("block_m", "block_n", "k_bytes")

    def takes_layout(self, problem: Gemm) -> bool:
        return problem.grouped

    def names(self, problem: Gemm) -> NameFormat:
        return _GROUPED_NAMES

    def generate(self, axes: Axes, problem: Gemm, device: Device) -> Grid:
        k = Grid.product(**axes)
        return k.assign(threads=k.waves * xdl.WAVE, k_bytes=k.block_k * element_bytes(problem))

    def tile(self, k: Any, problem: Gemm) -> Tile:
        size = element_bytes(problem)
        return Tile(size, k.block_m, k.block_n, k.k_bytes // size, k.waves, k.warp_k)

    def kernel_rules(self, k: Grid, problem: Gemm, device: Device) -> Rules:
        yield "the threads are not 64 for each wave", k.threads == k.waves * xdl.WAVE
        yield from super().kernel_rules(k, problem, device)

    def mean_m_tiles(self, problem: Gemm, block_m: Any) -> Any:
        """Returns the mean count of tiles along M, for row counts spread evenly from 1 to M."""
        most = ceil_div(problem.M, block_m)
        return most * (1 - (most - 1) * block_m / (2 * problem.M))


FAMILIES = [FlatGemm(), GroupedGemm()]
