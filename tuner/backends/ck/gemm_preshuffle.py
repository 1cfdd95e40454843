"""Defines the base of the XDL GEMMs for preshuffled weights, and the rowwise family.

Each wave loads its own weights straight into registers, so only A passes through LDS.
"""

from dataclasses import replace
from typing import Any

import numpy as np

from tuner.backends.ck import like_aiter, xdl
from tuner.backends.ck.xdl_gemm import XdlGemm, example
from tuner.devices import Device
from tuner.kernels import cost
from tuner.kernels.grid import Grid, Rules, divides, is_power_of_two
from tuner.kernels.naming import NameFormat
from tuner.kernels.requirements import at_least, multiple_of, one_of
from tuner.kernels.space import Axes
from tuner.ops.gemm import Gemm
from tuner.ops.schemes import FP8_ROWWISE, PER_TENSOR, ROWWISE

XDL = 16  # the layout stores 16 rows together


class PreshuffledNames(NameFormat):
    """AITER's names for these kernels. They leave out the repeats, which `parse` derives."""

    def __init__(self, prefix: str, c_vectors: str) -> None:
        parts = (prefix, xdl.TILE, xdl.VECTORS, xdl.XDL, xdl.CLUSTERS, c_vectors, xdl.SCHEDULE)
        super().__init__("_".join(parts), scheduler=xdl.SCHEDULERS)
        self.fields += ["m_repeat", "n_repeat"]

    def parse(self, name: str) -> dict[str, int | str] | None:
        if (parameters := super().parse(name)) is None:
            return None
        (kernel,) = with_implied_repeats(Grid.of([parameters])).records()
        return kernel


def with_implied_repeats(k: Grid) -> Grid:
    """Adds the repeats that put as many waves along N as the tile and its shuffle allow.

    Waves along M are avoided, because each of them would load the same weights again.
    """
    k = k.assign(m_repeat=0, n_repeat=0)
    with np.errstate(divide="ignore"):
        for n_waves in (1, 2, 4):
            m_waves = k.threads // xdl.WAVE // n_waves
            m_step, n_step = m_waves * k.xdl, n_waves * k.xdl
            tried = k.assign(m_repeat=k.block_m // m_step, n_repeat=k.block_n // n_step)
            fits = divides(m_step, k.block_m) & divides(n_step, k.block_n)
            fits &= xdl.covers_shuffle(tried)
            k = k.assign(
                m_repeat=np.where(fits, tried.m_repeat, k.m_repeat),
                n_repeat=np.where(fits, tried.n_repeat, k.n_repeat),
            )
    return k


class PreshuffledGemm(XdlGemm):
    max_shuffled = 2
    sum_bytes = 4
    """The size of one sum while the result passes through LDS."""

    def generate(self, axes: Axes, problem: Gemm, device: Device) -> Grid:
        k = xdl.output_tiles({**axes, "xdl": (XDL,)}, self.max_shuffled)
        k = k[with_implied_repeats(k).n_repeat == k.n_repeat]
        return xdl.byte_copies(k, axes)

    def pipeline_rules(self, k: Grid, problem: Gemm, device: Device) -> Rules:
        yield from xdl.byte_copy_rules(k)
        yield "the weights are stored for 16x16 instructions", (k.xdl == XDL) & (k.b_k1 == 16)
        yield "not every thread copies A", (k.pipeline <= 2) | (k.a_k0 * k.a_rows == k.threads)

    def shape_rules(self, k: Grid, problem: Gemm, device: Device) -> Rules:
        yield (
            "N is not a multiple of 16 for each wave along it",
            multiple_of("N", problem.N, "16 x the waves along N", XDL * xdl.waves(k)[1]),
        )
        yield (
            "K is not a multiple of the kernel's K step times split_k",
            multiple_of("K", self.stored(problem)[1], "KPerBlock x splitK", k.block_k * k.split_k),
        )
        yield from super().shape_rules(k, problem, device)

    @staticmethod
    def loads(k: Any) -> tuple[Any, Any]:
        """Returns a thread's loads of A and of B in one K step, as CK's schedulers count them."""
        step = k.block_k / k.threads
        return k.block_m * step // k.a_k1, k.block_n * step // k.b_k1

    def minimum_occupancy(self, k: Any) -> Any:
        return 2

    def usage(self, k: Any, problem: Gemm, device: Device) -> xdl.Usage:
        a_bytes = k.block_m * k.block_k
        lds = np.maximum(a_bytes, xdl.shuffle_bytes(k) * self.sum_bytes // 4)
        # B has two buffers. v1 holds a wave's whole A, v2 two of them, and v3 only two repeats.
        repeats = 2 * k.n_repeat + np.where(k.pipeline == 3, 2, k.pipeline * k.m_repeat)
        operands = repeats * XDL * k.block_k / xdl.WAVE / 4
        a_tiles = np.where(k.pipeline == 2, 2, 1)
        registers = 24 + operands + (k.block_m * k.block_n + a_tiles * a_bytes / 4) / k.threads
        return xdl.Usage(
            lds_bytes=lds * np.where(k.pipeline == 1, 1, 2),
            registers=registers,
            loads_in_flight=np.where(k.pipeline == 2, 2, 1.5),
            minimum_occupancy=self.minimum_occupancy(k),
        )

    def prefetch_stages(self, k: Any, problem: Gemm) -> Any:
        return np.where(k.pipeline == 2, 3, 2)

    def variant_loops(self, k: Any, problem: Gemm, loops: int) -> int:
        return xdl.fewest_loops(loops, int(self.prefetch_stages(k, problem)), period=2)

    def tiling(self, k: Grid, problem: Gemm, device: Device) -> cost.Tiling:
        tiling = super().tiling(k, problem, device)
        repeated_b = (xdl.waves(k)[0] - 1) * k.block_n * k.block_k
        return replace(
            tiling, loop_bytes=tiling.loop_bytes + repeated_b, wave_reuse=k.n_repeat * XDL
        )

    def suits_aiter(self, k: Any, problem: Gemm) -> Any:
        """Returns which kernels AITER can run. It needs whole tiles along N, and has no bias."""
        whole_tiles = (problem.N % k.block_n == 0) & self.has_full_vectors(k, problem)
        return whole_tiles & (not problem.bias)


_NAMES = PreshuffledNames("a8w8_bpreshuffle", "{c_vector}x{c_vector}x1")


class PreshuffledRowwiseGemm(PreshuffledGemm):
    """`DeviceGemmMultiD_Xdl_CShuffle_V3_BPreshuffle`: 8 bits with rowwise or per-tensor scales."""

    title = "CK preshuffled GEMM"
    space_file = "ck/gemm_preshuffle.json"
    template = "gemm_preshuffle.hip.j2"
    aiter_module = like_aiter.PRESHUFFLED
    examples = tuple(example(dtype, preshuffle=True) for dtype in ("int8", "fp8"))
    schemes = (*ROWWISE, *PER_TENSOR)
    feature = "preshuffle"
    two_buffer_pipelines = (2, 3)
    short_pipelines = ()

    def takes_layout(self, problem: Gemm) -> bool:
        return problem.preshuffle and not problem.batched

    def names(self, problem: Gemm) -> NameFormat:
        return _NAMES

    def pipeline_rules(self, k: Grid, problem: Gemm, device: Device) -> Rules:
        yield from super().pipeline_rules(k, problem, device)
        yield "no such pipeline", one_of("the pipeline's version", k.pipeline, (1, 2, 3))
        enough = at_least("MXdlPerWave", k.m_repeat, np.where(k.pipeline == 3, 4, 0))
        yield "pipeline v3 needs 4 repeats along M", enough
        if device.architecture.has_double_k_mfma and problem.dtype == "fp8":
            # The pipelines assume that A's vector is half of an operand, which is 16 bytes here.
            yield "fp8 on gfx950 needs 16-byte vectors of A", k.a_k1 == 16

    def minimum_occupancy(self, k: Any) -> Any:
        """Returns CK's launch bound: 1 if A, B and the sums need 256 registers or more, else 2."""
        a = k.block_m * k.block_k // k.threads // 4 * (1 + xdl.waves(k)[1])
        b = k.block_n * k.block_k // k.threads // 4 * 2
        return np.where(a + b + k.block_m * k.block_n // k.threads >= 256, 1, 2)

    def suits_aiter(self, k: Any, problem: Gemm) -> Any:
        if problem.scheme != FP8_ROWWISE:
            return False
        return super().suits_aiter(k, problem) & is_power_of_two(k.split_k)


FAMILIES = [PreshuffledRowwiseGemm()]
