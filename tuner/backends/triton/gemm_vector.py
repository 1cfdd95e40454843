"""Defines the kernel family for our Triton matrix-vector product, a GEMM with M = 1.

A block of `warps` warps takes `block_n` rows of the weights, in steps of `block_k` along K. The
kernel uses no matrix instructions, so `block_n` can be as low as 1. That gives enough blocks to
fill the GPU without splitting K, so no reduction kernel is needed.

`k` holds these parameters, for one kernel or as numpy columns for many. A rule is a pair: the
reason for rejection, and a mask of the kernels that pass.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from tuner import dtypes
from tuner.backends.triton.recipe import NeedsTriton, TritonRecipe, is_supported
from tuner.backends.triton.tiles import SCALES
from tuner.build.recipe import Build
from tuner.devices import Device
from tuner.kernels import cost
from tuner.kernels.candidate import Candidate
from tuner.kernels.family import Launch
from tuner.kernels.generated import GeneratedFamily
from tuner.kernels.grid import Grid, Rules, ceil_div, is_power_of_two
from tuner.kernels.naming import NameFormat
from tuner.kernels.norm import MAX_THREADS
from tuner.ops.gemm import Gemm
from tuner.ops.schemes import PER_TENSOR, ROWWISE, UNSCALED

if TYPE_CHECKING:
    from tuner.gpu.device import Gpu

_NAMES = NameFormat("triton_gemv_{block_n}x{block_k}_w{warps}")
MAX_SUMS_PER_THREAD = 64
MAX_STEPS = 32  # the loop over K is unrolled, so each step adds code
MAX_LOADS = 64  # the compile time grows with the loads of a thread
VECTOR_BYTES = 16


class TritonGemv(NeedsTriton, GeneratedFamily[Gemm]):
    backend = "triton"
    title = "Triton matrix-vector product"
    problem_type = Gemm
    space_file = "triton/gemv.json"
    schemes = (*UNSCALED, *ROWWISE, *PER_TENSOR)
    tile_fields = ("block_n", "block_k", "warps")

    def serves(self, problem: Gemm, device: Device) -> bool:
        is_plain = not (problem.preshuffle or problem.batched or problem.row_pad)
        return problem.scheme in self.schemes and is_plain and is_supported(device)

    def names(self, problem: Gemm) -> NameFormat:
        return _NAMES

    def kernel_rules(self, k: Grid, problem: Gemm, device: Device) -> Rules:
        """Yields the rules that a kernel must pass to compile and fit the GPU, at any sizes."""
        for name in self.tile_fields:
            yield f"{name} is not a power of two", is_power_of_two(getattr(k, name))
        yield f"the block is over {MAX_THREADS} threads", _threads(k, device) <= MAX_THREADS
        yield "the sums do not fit in registers", _sums_per_thread(k, device) <= MAX_SUMS_PER_THREAD

    def shape_rules(self, k: Grid, problem: Gemm, device: Device) -> Rules:
        yield "the matrix-vector kernel takes only M=1", problem.M == 1
        yield f"K is over {MAX_STEPS} steps", MAX_STEPS * k.block_k >= problem.K
        yield "a tile spans 2**31 elements", k.block_n * float(problem.K) < 2**31

    def worth_trying(self, k: Grid, problem: Gemm, device: Device) -> Rules:
        """Yields rules that prune kernels which would work, but run or compile slowly."""
        element_bytes, threads = dtypes.BYTES[problem.dtype], _threads(k, device)
        # With narrower loads, Triton spreads x and w over the threads differently, and x then has
        # to pass through LDS.
        has_wide_loads = k.block_k * element_bytes >= VECTOR_BYTES * threads
        yield f"a thread has under {VECTOR_BYTES} bytes of a row", has_wide_loads
        loads = k.block_n * problem.K * element_bytes / (VECTOR_BYTES * threads)
        yield f"a thread has over {MAX_LOADS} loads", loads <= MAX_LOADS
        yield "over half of the tile is padding", k.block_k < 2 * problem.K

    def tiling(self, k: Grid, problem: Gemm, device: Device) -> cost.Tiling:
        """Describes each kernel's work and resources for the cost model."""
        steps = ceil_div(problem.K, k.block_k)
        return cost.Tiling(
            dtype=problem.dtype,
            blocks=ceil_div(problem.N, k.block_n),
            loops=steps,
            loop_flops=2 * k.block_n * k.block_k,
            loop_bytes=k.block_n * k.block_k * dtypes.BYTES[problem.dtype],
            loads_in_flight=np.minimum(steps, 4),
            wave_reuse=1,
            store_bytes=2 * k.block_n,
            threads=_threads(k, device),
            lds_bytes=0,
            registers=24 + 2 * _sums_per_thread(k, device),
            memory_bytes=problem.traffic_bytes,
        )

    def recipes(self, problem: Gemm, device: Device, candidate: Candidate) -> list[TritonRecipe]:
        p, k = problem, self.parameters(problem, candidate)
        recipe = TritonRecipe.of(
            device.gfx,
            "gemv.gemv",
            # The types of x, w, x_scale, w_scale, bias and the result.
            (p.dtype, p.dtype, "fp32", "fp32", p.out_dtype, p.out_dtype),
            warps=k.warps,
            N=p.N,
            K=p.K,
            BIAS=p.bias,
            BLOCK_N=k.block_n,
            BLOCK_K=k.block_k,
            SCALE=SCALES[p.scale],
        )
        return [recipe]

    def load(
        self, problem: Gemm, gpu: "Gpu", candidate: Candidate, builds: Sequence[Build]
    ) -> Launch:
        (recipe,) = self.recipes(problem, gpu.device, candidate)
        blocks = ceil_div(problem.N, self.parameters(problem, candidate).block_n)
        product = recipe.bind(builds[0], gpu, (blocks, 1, 1))
        shape, dtype = problem.out_shape, dtypes.to_torch(problem.out_dtype, gpu.device.gfx)

        def launch(
            empty: Any, x: Any, w: Any, x_scale: Any, w_scale: Any, bias: Any, _row_counts: Any
        ) -> Any:
            out = empty(shape, dtype=dtype)
            product(x, w, x_scale, w_scale, bias, out)
            return out

        return launch


def _threads(k: Grid, device: Device) -> Any:
    return k.warps * device.architecture.wave_size


def _sums_per_thread(k: Grid, device: Device) -> Any:
    """Returns a thread's accumulators. A block has one for each element of its weight tile."""
    return k.block_n * k.block_k / _threads(k, device)


FAMILIES = [TritonGemv()]
