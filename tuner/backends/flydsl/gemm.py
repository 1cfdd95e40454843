"""Defines the kernel family for the preshuffled int8 and fp8 GEMM in `instances/flydsl/gemm.py`.

A block of `m_waves` x `n_waves` waves computes a tile of `block_m` x `block_n`, in steps of
`block_k` along K, and loads `depth` steps ahead. `k` holds these parameters, for one kernel or as
numpy columns for many. A rule is a pair: the reason for rejection, and a mask of the kernels that
pass. The weights go straight to registers, and the activations `x` go through two LDS buffers.

With split-K, each split writes an fp32 matrix, and a second kernel adds the matrices in a fixed
order, so every kernel is deterministic. N and K are compiled in, while M is a launch argument. On
gfx950 the kernel still uses gfx942's matrix instructions.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from tuner import dtypes
from tuner.backends.ck import xdl
from tuner.backends.flydsl import pinned
from tuner.backends.flydsl.recipe import FlyRecipe
from tuner.build.recipe import Build, Recipe
from tuner.devices import Device
from tuner.gpu import launcher
from tuner.kernels import cost
from tuner.kernels.candidate import Candidate
from tuner.kernels.family import Launch
from tuner.kernels.generated import GeneratedFamily
from tuner.kernels.grid import Grid, Rules, ceil_div, divides, is_power_of_two
from tuner.kernels.naming import NameFormat
from tuner.ops.gemm import Gemm
from tuner.ops.schemes import ROWWISE

if TYPE_CHECKING:
    from tuner.gpu.device import Gpu

_NAMES = NameFormat("fly_a8w8_{block_m}x{block_n}x{block_k}_{m_waves}x{n_waves}_d{depth}")
# The kernel that adds up the splits has this many threads in a block, and results for each thread.
SUM_THREADS = 256
SUMS_PER_THREAD = 4
MAX_GRID_HEIGHT = 65535  # the limit on a launch grid's second dimension, which counts M's tiles
# A wave works in products of 16 x 16 x 64. One iteration of its loop may unroll this many of them.
MAX_UNROLLED_PRODUCTS = 256


def threads(k: Any) -> Any:
    return xdl.WAVE * k.m_waves * k.n_waves


def lds_bytes(k: Any) -> Any:
    """Returns the size of the two LDS buffers that hold tiles of `x`."""
    return 2 * k.block_m * k.block_k


def registers(k: Any) -> Any:
    """Estimates a thread's registers, which hold the accumulators and the loads in flight.

    Each of the `m_waves` rows of waves loads its own copy of the weights.
    """
    step_bytes = (k.block_m + k.block_n * k.m_waves) * k.block_k
    accumulators = k.block_m * k.block_n
    load_registers = k.depth * step_bytes / 4  # a register holds 4 bytes
    return 32 + (accumulators + load_registers) / threads(k)  # 32 are for everything else


class FlyGemm(GeneratedFamily[Gemm]):
    """Generates, ranks and launches the kernels. Their cost model is not fitted to timings."""

    backend = "flydsl"
    title = "FlyDSL preshuffled GEMM"
    problem_type = Gemm
    space_file = "flydsl/gemm.json"
    schemes = ROWWISE

    def serves(self, problem: Gemm, device: Device) -> bool:
        """Returns whether the GEMM is rowwise and preshuffled, and the GPU has MFMA."""
        has_layout = problem.preshuffle and not problem.batched
        return problem.scheme in self.schemes and has_layout and device.architecture.has_xdl

    def why_unavailable(self, *, named: bool = False) -> str | None:
        """Returns why FlyDSL cannot compile here, or None if it can.

        `named` is true if the user asked for this backend, which allows FlyDSL to be downloaded.
        """
        return pinned.why_unavailable(may_fetch=named)

    def names(self, problem: Gemm) -> NameFormat:
        return _NAMES

    def kernel_rules(self, k: Grid, problem: Gemm, device: Device) -> Rules:
        """Yields the rules that a kernel must pass to compile and fit the GPU, at any shape."""
        waves = k.m_waves * k.n_waves
        yield "the block is not 1, 2, 4 or 8 waves", np.isin(waves, (1, 2, 4, 8))
        yield (
            "the waves do not cover the tile",
            divides(16 * k.m_waves, k.block_m) & divides(16 * k.n_waves, k.block_n),
        )
        yield (
            "block_k is not a power of two of 64 or more",
            is_power_of_two(k.block_k) & (k.block_k >= 64),
        )
        yield "the depth is not 1 to 8", (k.depth >= 1) & (k.depth <= 8)
        simd_registers = registers(k) * ceil_div(waves, 4)  # the waves share a CU's four SIMDs
        yield from xdl.resource_rules(lds_bytes(k), simd_registers, device)
        products_per_step = k.block_m // 16 * (k.block_n // 16) * (k.block_k // 64) // waves
        yield "the loop unrolls too far", k.depth * products_per_step <= MAX_UNROLLED_PRODUCTS

    def shape_rules(self, k: Grid, problem: Gemm, device: Device) -> Rules:
        """Yields the rules that relate a kernel and its `split_k` to the problem's sizes."""
        M, N, K = problem.M, problem.N, problem.K
        yield "N is not a multiple of 16", N % 16 == 0
        yield "K is not whole steps in every split", divides(k.block_k * k.split_k, K)
        yield f"M is over {MAX_GRID_HEIGHT} tiles", ceil_div(M, k.block_m) <= MAX_GRID_HEIGHT
        # The last tile also addresses rows past the matrix's edge, and no 32-bit offset may wrap.
        rows, columns = M + k.block_m, N + k.block_n
        input_bytes = np.maximum(rows, columns) * float(K)
        # A split writes its partial result in fp32.
        out_element_bytes = np.where(k.split_k > 1, 4.0, dtypes.BYTES[problem.out_dtype])
        largest_bytes = np.maximum(input_bytes, rows * out_element_bytes * columns)
        yield "a matrix is 2 GiB or more", largest_bytes < xdl.MAX_BUFFER_BYTES

    def worth_trying(self, k: Grid, problem: Gemm, device: Device) -> Rules:
        """Yields the rules that drop hopeless kernels, such as tiles that are mostly padding."""
        yield from cost.pruning_rules(k, self.tiling(k, problem, device), problem.M, device)

    def tiling(self, k: Grid, problem: Gemm, device: Device) -> cost.Tiling:
        """Returns each kernel's work and resources, which are the cost model's input."""
        m_tiles = ceil_div(problem.M, k.block_m)
        rows = problem.M / m_tiles  # the rows of a tile that are not padding
        loops = problem.K // (k.block_k * k.split_k)
        thread_registers = registers(k)
        waves_per_simd = ceil_div(threads(k), 4 * xdl.WAVE)  # a CU has four SIMDs
        simd_registers = thread_registers * waves_per_simd
        out_element_bytes = np.where(k.split_k > 1, 4, 2)  # a split writes fp32
        return cost.Tiling(
            dtype=problem.dtype,
            blocks=m_tiles * ceil_div(problem.N, k.block_n) * k.split_k,
            loops=loops,
            loop_flops=2 * k.block_m * k.block_n * k.block_k,
            loop_bytes=(rows + k.block_n * k.m_waves) * k.block_k,
            loads_in_flight=np.minimum(k.depth - 0.5, loops),
            wave_reuse=k.block_n / k.n_waves,
            store_bytes=out_element_bytes * rows * k.block_n,
            threads=threads(k),
            lds_bytes=lds_bytes(k),
            registers=thread_registers,
            memory_bytes=problem.traffic_bytes,
            split_k=k.split_k,
            features={"over_registers": np.maximum(0, simd_registers / xdl.MAX_REGISTERS - 1)},
        )

    def recipes(self, problem: Gemm, device: Device, candidate: Candidate) -> list[Recipe]:
        """Returns what to compile: the kernel `product`, with its compile-time constants."""
        constants = {
            **vars(self.parameters(problem, candidate)),
            "sum_threads": SUM_THREADS,
            "N": problem.N,
            "K": problem.K,
            "dtype": problem.dtype,
            "out_dtype": problem.out_dtype,
            "bias": problem.bias,
        }
        return [FlyRecipe(device.gfx, "gemm.py", "product", tuple(constants.items()))]

    def load(
        self, problem: Gemm, gpu: "Gpu", candidate: Candidate, builds: Sequence[Build]
    ) -> Launch:
        """Returns the function that launches the GEMM, and with split-K also adds the splits."""
        k = self.parameters(problem, candidate)
        (build,) = builds  # one code object holds both kernels
        M, N, splits = problem.M, problem.N, candidate.split_k
        grid = (ceil_div(N, k.block_n), ceil_div(M, k.block_m), splits)
        code_object = build.file.read_bytes()
        product = launcher.bind(launcher.Kernel(code_object, "product", threads(k)), gpu, grid, [M])
        dtype = dtypes.to_torch(problem.out_dtype, gpu.device.gfx)
        fp32 = dtypes.to_torch("fp32", gpu.device.gfx)
        if splits > 1:
            grid = (ceil_div(M * N, SUM_THREADS * SUMS_PER_THREAD), 1, 1)
            add_splits = launcher.bind(
                launcher.Kernel(code_object, "add_splits", SUM_THREADS), gpu, grid, [M]
            )

        def launch(
            empty: Any, x: Any, w: Any, x_scale: Any, w_scale: Any, bias: Any, _row_counts: Any
        ) -> Any:
            out = empty((M, N), dtype=dtype)
            if splits == 1:
                product(x, w, x_scale, w_scale, bias, out)
            else:
                partial_sums = empty((splits, M, N), dtype=fp32)
                product(x, w, x_scale, w_scale, None, partial_sums)
                add_splits(partial_sums, bias, out)
            return out

        return launch


FAMILIES = [FlyGemm()]
