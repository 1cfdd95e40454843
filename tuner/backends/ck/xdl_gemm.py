"""Defines the base of classic CK's GEMM families, from the rules on sizes to the launch."""

import math
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import numpy as np

from tuner import dtypes
from tuner.backends.ck import xdl
from tuner.backends.ck.family import CkFamily
from tuner.backends.ck.library import gemm_launcher
from tuner.build.recipe import Build, Recipe
from tuner.devices import Device
from tuner.kernels import cost
from tuner.kernels.candidate import Candidate
from tuner.kernels.family import Launch
from tuner.kernels.grid import Grid, Rules, ceil_div, is_power_of_two
from tuner.kernels.requirements import at_least, at_most
from tuner.ops.gemm import Gemm
from tuner.ops.schemes import Scaling, Scheme

if TYPE_CHECKING:
    from tuner.gpu.device import Gpu

X_SCALE, W_SCALE, BIAS = 2, 3, 4  # indices into the launch's tensors
# A matrix of 2 GiB or more is cut into slabs of rows, which are launched one by one. This is the
# row count of the smallest slab, including the rows that a tile addresses past the slab's edge.
SMALLEST_SLAB = 514


@dataclass(frozen=True)
class Variant:
    """The choices that CK's invoker would make from the shape. A kernel's name omits them."""

    pad_k: bool
    a_vector: int
    b_vector: int
    c_vector: int
    loops: int
    atomic: bool
    two_buffers: bool
    minimum_occupancy: int
    slab_scales: str | None
    """A C++ expression for the count of scales in a row of x.

    It is None if x cannot be cut into slabs of rows, as a matrix of 2 GiB or more must be.
    """
    row_pad: int


class Operand(NamedTuple):
    """One of the epilogue's tensors, broadcast along the other dimension."""

    tensor: int
    dtype: str
    layout: str
    vector: int


class GemmEpilogue(NamedTuple):
    """Describes the scales and the bias that a kernel applies to its result."""

    operands: list[Operand]
    """The rowwise scales, with the weights' first as in AITER, and then the bias."""
    scales: int
    per_tensor: bool


class XdlGemm(CkFamily[Gemm]):
    """Prunes, ranks and launches XDL GEMMs. A subclass describes one CK device class."""

    problem_type = Gemm
    schemes: ClassVar[tuple[Scheme, ...]]
    feature: ClassVar[str]
    """The name of the feature that stands for this family in the cost model."""
    two_buffer_pipelines: ClassVar[tuple[int, ...]] = ()
    """The pipelines that have a kernel function of their own, with two LDS buffers."""
    short_pipelines: ClassVar[tuple[int, ...]] = (1,)
    """The pipelines that CK can also run when K is too short for a main loop."""
    takes_row_pad: ClassVar[bool] = False
    """Whether the family's template reads weights whose rows are more than K apart."""

    def serves(self, problem: Gemm, device: Device) -> bool:
        is_ours = problem.scheme in self.schemes and self.takes_layout(problem)
        takes_stride = self.takes_row_pad or not problem.row_pad
        return is_ours and takes_stride and device.architecture.has_xdl

    @abstractmethod
    def takes_layout(self, problem: Gemm) -> bool:
        """Returns whether the family takes the problem's layout of weights and kind of batch."""

    @abstractmethod
    def pipeline_rules(self, k: Grid, problem: Gemm, device: Device) -> Rules:
        """Yields what the family's pipelines demand of a kernel."""

    @abstractmethod
    def usage(self, k: Any, problem: Gemm, device: Device) -> xdl.Usage: ...

    @abstractmethod
    def prefetch_stages(self, k: Any, problem: Gemm) -> Any: ...

    @abstractmethod
    def variant_loops(self, k: Any, problem: Gemm, loops: int) -> int:
        """Returns the smallest loop count that needs the same main loop and tail as `loops`."""

    def stored(self, problem: Gemm) -> tuple[str, int]:
        """Returns a type as wide as the unit of `block_k`, and the length of K in that unit.

        For example, the fp4 family counts bytes, so it returns `("int8", K // 2)`.
        """
        return problem.dtype, problem.K

    def loops(self, k: Any, problem: Gemm) -> Any:
        """Returns the number of K steps that one split runs."""
        return ceil_div(self.stored(problem)[1], k.block_k * k.split_k)

    def tile_sizes(self, k: Grid, problem: Gemm) -> tuple[Any, ...]:
        return xdl.tile_sizes(k)

    def named_parameters(self, problem: Gemm, candidate: Candidate) -> dict[str, Any]:
        return xdl.template_parameters(self.parameters(problem, candidate))

    def kernel_rules(self, k: Grid, problem: Gemm, device: Device) -> Rules:
        yield from xdl.layout_rules(k, self.stored(problem)[0])
        yield from self.pipeline_rules(k, problem, device)
        used = self.usage(k, problem, device)
        yield from xdl.resource_rules(used.lds_bytes, used.registers, device)

    def shape_rules(self, k: Grid, problem: Gemm, device: Device) -> Rules:
        M, N, K = problem.M, problem.N, problem.K
        # Rows past the edge of a tile are addressed too, and their offsets must not wrap.
        rows = SMALLEST_SLAB if _slab_scales(problem) else M + k.block_m
        columns = N + k.block_n
        inputs = np.maximum(rows, columns) * float(K * dtypes.BYTES[problem.dtype])
        output = rows * float(N * dtypes.BYTES[problem.out_dtype])
        yield xdl.buffer_rule(np.maximum(inputs, output))
        prefetched = self.prefetch_stages(k, problem)
        fewest = np.where(np.isin(k.pipeline, self.short_pipelines), 0, prefetched + 1)
        enough = at_least("the count of K steps in a split", self.loops(k, problem), fewest)
        yield "K is too short for the pipeline's prefetch", enough
        vector = k.block_k // np.minimum(k.a_k0, k.b_k0)
        last_start = ceil_div(K, k.split_k * vector) * vector * (k.split_k - 1)
        yield "the last split is empty", at_most("its first column", last_start, K - 1)
        yield (
            "split-K adds pairs, so N must be even",
            (k.split_k == 1) | ((N % 2 == 0) & (k.c_vector > 1)),
        )

    def tiling(self, k: Grid, problem: Gemm, device: Device) -> cost.Tiling:
        m_tiles = ceil_div(problem.M, k.block_m)
        dtype, length = self.stored(problem)
        tiling = xdl.tiling(
            k,
            dtype,
            device,
            tiles=problem.B * m_tiles * ceil_div(problem.N, k.block_n),
            rows=problem.M / m_tiles,
            K=length,
            memory_bytes=problem.traffic_bytes,
            used=self.usage(k, problem, device),
        )
        own = _kernel_features(k, dtypes.BYTES[dtype]) | _shape_features(k, problem, length)
        return replace(tiling, features={**tiling.features, **own, self.feature: 1})

    def deterministic(self, k: Any, problem: Gemm) -> Any:
        return k.split_k == 1  # splits add atomically

    def roundings(self, problem: Gemm, candidate: Candidate) -> int:
        return candidate.split_k

    def has_full_vectors(self, k: Any, problem: Gemm) -> Any:
        """Returns whether the kernel runs this shape with its widest vectors, in one launch.

        We narrow loads and stores, and cut tall matrices into slabs, to fit the sizes. AITER does
        neither.
        """
        vector = k.block_k // np.minimum(k.a_k0, k.b_k0)
        fits = (self.stored(problem)[1] % vector == 0) & (problem.N % k.c_vector == 0)
        in_one_launch = problem.largest_matrix_bytes < xdl.MAX_BUFFER_BYTES
        return fits & (problem.out_dtype != "fp32" and in_one_launch)

    def variant(self, k: Any, problem: Gemm, device: Device) -> Variant:
        """Returns the template arguments that depend on the shape."""
        widest_store = int(xdl.MAX_VECTOR_BYTES // dtypes.BYTES[problem.out_dtype])
        _, length = self.stored(problem)
        return Variant(
            pad_k=length % (k.block_k * k.split_k) != 0,
            a_vector=math.gcd(length, k.block_k // k.a_k0),
            b_vector=math.gcd(length, k.block_k // k.b_k0),
            c_vector=math.gcd(problem.N, k.c_vector, widest_store),
            loops=self.variant_loops(k, problem, self.loops(k, problem)),
            atomic=k.split_k > 1,
            two_buffers=k.pipeline in self.two_buffer_pipelines,
            minimum_occupancy=int(self.usage(k, problem, device).minimum_occupancy),
            slab_scales=_slab_scales(problem),
            row_pad=problem.row_pad,
        )

    def recipes(self, problem: Gemm, device: Device, candidate: Candidate) -> list[Recipe]:
        k = self.parameters(problem, candidate)
        variant = self.variant(k, problem, device)
        arguments = {
            "k": k,
            "v": variant,
            "e": _epilogue(problem, variant.c_vector),
            "dtype": problem.dtype,
            "out_dtype": problem.out_dtype,
        }
        order = (problem.dtype, *xdl.batch_order(k))
        return self.render(problem, device, candidate, arguments, order)

    def load(
        self, problem: Gemm, gpu: "Gpu", candidate: Candidate, builds: Sequence[Build]
    ) -> Launch:
        return gemm_launcher(problem, gpu, candidate.split_k, builds[0], has_groups=False)


def example(dtype: str, **layout: Any) -> Gemm:
    """Returns a small problem, for a family's `examples`."""
    return Gemm(M=16, N=256, K=1024, dtype=dtype, **layout)


def _slab_scales(problem: Gemm) -> str | None:
    """Returns the value of `Variant.slab_scales` for the problem."""
    if problem.batched or (problem.scheme.block_k and problem.preshuffle):
        return None  # their rows, or their rows' scales, are not contiguous
    return {Scaling.ROWWISE: "1", Scaling.BLOCK: "K / 128"}.get(problem.scheme.scaling, "0")


def _epilogue(problem: Gemm, vector: int) -> GemmEpilogue:
    rowwise = [Operand(W_SCALE, "fp32", "Row", vector), Operand(X_SCALE, "fp32", "Col", 1)]
    scales = rowwise if problem.scheme.scaling is Scaling.ROWWISE else []
    bias = [Operand(BIAS, problem.out_dtype, "Row", vector)] if problem.bias else []
    return GemmEpilogue(
        scales + bias, len(scales), per_tensor=problem.scheme.scaling is Scaling.TENSOR
    )


def _kernel_features(k: Grid, element_bytes: float) -> dict[str, Any]:
    """Returns the cost model's features that depend only on the kernel."""
    step_bytes, area = k.block_k * element_bytes, k.block_m * k.block_n
    return {
        "height": np.log2(k.block_m / 64) / 1.5,
        "width": np.log2(k.block_n / 128),
        "step": np.log2(step_bytes / 256),
        "oblong": np.abs(np.log2(k.block_m / k.block_n)),
        "lowest": k.block_m == 16,
        "largest": area >= 192 * 256,
        "long_step": step_bytes >= 512,
        "short_step": step_bytes <= 64,
        "odd_height": ~is_power_of_two(k.block_m),
        "odd_width": ~is_power_of_two(k.block_n),
        "sums": np.log2(area / k.threads / 32) / 1.5,
        "xdl_32": k.xdl == 32,
        "m_waves": np.log2(xdl.waves(k)[0]),
        "m_repeat": np.log2(k.m_repeat) - 1,
        "n_repeat": np.log2(k.n_repeat) - 1,
        "m_shuffle": np.log2(k.m_shuffle),
        "n_shuffle": np.log2(k.n_shuffle),
        "c_columns": np.log2(k.c_columns / 8),
        "idle_copiers": ~xdl.all_threads_copy(k),
        "v3": k.pipeline == 3,
    }


def _shape_features(k: Grid, problem: Gemm, length: int) -> dict[str, Any]:
    """Returns the cost model's features of a shape. `length` is K in `block_k`'s elements."""
    M, N = problem.M, problem.N
    m_tiles = ceil_div(M, k.block_m)
    return {
        "rows": np.clip(np.log2(M), 3, 15) / 3 - 3,
        "few_rows": M <= 16,
        "fp8": problem.dtype == "fp8",
        "two_bytes": dtypes.BYTES[problem.dtype] == 2,
        "m_tiles": np.minimum(np.log2(m_tiles), 4) / 2,
        "m_padding": np.log2(m_tiles * k.block_m / max(M, 16)),
        "n_padding": np.log2(ceil_div(N, k.block_n) * k.block_n / N),
        "ragged_m": M % k.block_m != 0,
        "ragged_n": N % k.block_n != 0,
        "ragged_k": length % (k.block_k * k.split_k) != 0,
    }
