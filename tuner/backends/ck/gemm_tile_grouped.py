"""The flatmm pipeline over groups whose row counts are on the device, as AITER's deepgemm."""

from typing import Any

from tuner.backends.ck import xdl
from tuner.backends.ck.gemm_tile_flat import FlatGemm, Tile, element_bytes
from tuner.backends.ck.xdl_gemm import example
from tuner.devices import Device
from tuner.kernels.grid import Grid, Rules, ceil_div
from tuner.kernels.naming import NameFormat
from tuner.kernels.space import Axes
from tuner.ops.gemm import Gemm

# AITER spells this family's K step in bytes.
_NAMES = NameFormat("deepgemm_{threads}x{block_m}x{block_n}x{k_bytes}_16x16x{warp_k}_1x{waves}")


class GroupedGemm(FlatGemm):
    title = "CK Tile grouped GEMM"
    space_file = "ck/gemm_tile_grouped.json"
    examples = tuple(example(dtype, B=2, grouped=True) for dtype in ("int8", "fp8", "bf16"))
    tile_fields = ("block_m", "block_n", "k_bytes")

    def serves_layout(self, problem: Gemm) -> bool:
        return problem.grouped

    def names(self, problem: Gemm) -> NameFormat:
        return _NAMES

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
        """Over row counts that are spread evenly from 1 to M."""
        most = ceil_div(problem.M, block_m)
        return most * (1 - (most - 1) * block_m / (2 * problem.M))


FAMILIES = [GroupedGemm()]
