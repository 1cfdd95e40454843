"""Defines the base of the GEMM families that use CK's XDL (matrix instruction) device classes.

The base class rejects the kernels that cannot run a shape, describes the others to the cost model,
renders their C++ template, and launches their builds. The subclasses are in the `gemm_*.py` files.

`k` holds tuning parameters, for one kernel or as numpy columns for many, and `xdl.py` explains each
parameter. A rule is a pair: the reason for rejection, and a mask of the kernels that pass. A split
is one of the `split_k` parts of K, which separate blocks compute and then add up atomically.
"""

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
# CK's offsets have 32 bits. So if the activations (x) or the result take 2 GiB or more, they are
# cut into slabs of rows, with one launch for each slab. The offsets of even the smallest slab span
# this many rows: 256 of its own, and a margin for a tile that reaches past the slab's edge. The
# number must agree with `slab_rows` in `xdl_gemm.hip.j2`.
SMALLEST_SLAB_ROWS = 514


@dataclass(frozen=True)
class Variant:
    """The template arguments that follow from the shape, and not from the kernel's name.

    CK's own launcher compiles many variants and picks one at run time. We compile only this one.
    """

    pad_k: bool
    """Whether K is not a multiple of `block_k` x `split_k`, so that the kernel must pad K."""
    a_vector: int
    """The elements in one load of A (x). `b_vector` is for B (weights), `c_vector` for stores."""
    b_vector: int
    c_vector: int
    loops: int
    """A count of K steps, from which CK chooses the code of its main loop and its tail.

    It is the smallest count that gives the same code as the shape's own count, so that shapes with
    different K can share a build.
    """
    atomic: bool
    """Whether the kernel adds to the result atomically, as it must if K is split."""
    two_buffers: bool
    """Whether to launch CK's kernel function with two LDS buffers."""
    minimum_occupancy: int
    """The launch bound: how many waves must fit on each SIMD."""
    slab_scales: str | None
    """A C++ expression for the count of scales in a row of x, to find each slab's first scale.

    It is None if x cannot be cut into slabs, which limits x and the result to under 2 GiB.
    """
    row_pad: int
    """The unused elements after each row of the weights."""


class Operand(NamedTuple):
    """A vector of scales or biases, which the epilogue broadcasts over the result."""

    tensor: int
    """The vector's index among the launch's tensors."""
    dtype: str
    layout: str
    """`Row` for a vector of length N, or `Col` for a vector of length M."""
    vector: int
    """The elements in one load."""


class GemmEpilogue(NamedTuple):
    """Describes the scales and the bias that a kernel applies to its result."""

    operands: list[Operand]
    """The rowwise scales, in AITER's order (the weights' scales first), and then the bias."""
    scales: int
    """How many of the `operands` are scales."""
    per_tensor: bool


class XdlGemm(CkFamily[Gemm]):
    """Prunes, ranks and launches XDL GEMMs. A subclass describes one CK device class."""

    problem_type = Gemm
    schemes: ClassVar[tuple[Scheme, ...]]
    feature: ClassVar[str]
    """The name of an input of the cost model that is 1 for this family's kernels."""
    two_buffer_pipelines: ClassVar[tuple[int, ...]] = ()
    """The pipeline versions, such as 4, that have a kernel function with two LDS buffers."""
    short_pipelines: ClassVar[tuple[int, ...]] = (1,)
    """The pipeline versions that CK can also run when K is too short for a main loop."""
    takes_row_pad: ClassVar[bool] = False
    """Whether the family's template reads weights whose rows are more than K apart."""

    def serves(self, problem: Gemm, device: Device) -> bool:
        is_supported = problem.scheme in self.schemes and self.takes_layout(problem)
        takes_stride = self.takes_row_pad or not problem.row_pad
        return is_supported and takes_stride and device.architecture.has_xdl

    @abstractmethod
    def takes_layout(self, problem: Gemm) -> bool:
        """Returns whether the family takes the problem's layout of weights and kind of batch."""

    @abstractmethod
    def pipeline_rules(self, k: Grid, problem: Gemm, device: Device) -> Rules:
        """Yields what the family's pipelines demand of a kernel."""

    @abstractmethod
    def usage(self, k: Any, problem: Gemm, device: Device) -> xdl.Usage:
        """Estimates the LDS and the registers that each kernel takes."""

    @abstractmethod
    def prefetch_stages(self, k: Any, problem: Gemm) -> Any:
        """Returns how many K steps each kernel loads before its main loop."""

    @abstractmethod
    def variant_loops(self, k: Any, problem: Gemm, loops: int) -> int:
        """Returns the smallest loop count that needs the same main loop and tail as `loops`."""

    def stored(self, problem: Gemm) -> tuple[str, int]:
        """Returns the element type as CK sees it, and K as a count of such elements.

        The fp4 family packs two values in a byte, so it returns `("int8", K // 2)`.
        """
        return problem.dtype, problem.K

    def loops(self, k: Any, problem: Gemm) -> Any:
        """Returns the number of K steps that one split runs."""
        _, stored_k = self.stored(problem)
        return ceil_div(stored_k, k.block_k * k.split_k)

    def tile_sizes(self, k: Grid, problem: Gemm) -> tuple[Any, ...]:
        """Returns `block_m`, `block_n`, `block_k`, `m_repeat` and `n_repeat`."""
        return xdl.tile_sizes(k)

    def named_parameters(self, problem: Gemm, candidate: Candidate) -> dict[str, Any]:
        """Returns one kernel's parameters under CK's own names, such as `MPerBlock`."""
        return xdl.template_parameters(self.parameters(problem, candidate))

    def kernel_rules(self, k: Grid, problem: Gemm, device: Device) -> Rules:
        """Yields the rules that a kernel must pass whatever the shape's sizes."""
        stored_dtype, _ = self.stored(problem)
        yield from xdl.layout_rules(k, stored_dtype)
        yield from self.pipeline_rules(k, problem, device)
        used = self.usage(k, problem, device)
        yield from xdl.resource_rules(used.lds_bytes, used.registers, device)

    def shape_rules(self, k: Grid, problem: Gemm, device: Device) -> Rules:
        """Yields the rules that depend on M, N and K."""
        M, N, K = problem.M, problem.N, problem.K
        # Each buffer must be small enough for CK's 32-bit offsets. The last tile also addresses
        # rows past the matrix's edge, so a tile is added to M and to N. If x can be cut into slabs,
        # only the smallest slab has to fit.
        can_use_slabs = _slab_scales(problem) is not None
        rows = SMALLEST_SLAB_ROWS if can_use_slabs else M + k.block_m
        columns = N + k.block_n
        input_bytes = np.maximum(rows, columns) * float(K * dtypes.BYTES[problem.dtype])
        output_bytes = rows * float(N * dtypes.BYTES[problem.out_dtype])
        yield xdl.buffer_rule(np.maximum(input_bytes, output_bytes))

        can_skip_main_loop = np.isin(k.pipeline, self.short_pipelines)
        min_loops = np.where(can_skip_main_loop, 0, self.prefetch_stages(k, problem) + 1)
        yield (
            "K is too short for the pipeline's prefetch",
            at_least("the count of K steps in a split", self.loops(k, problem), min_loops),
        )

        # CK rounds each split up to whole load vectors, which can leave nothing for the last split.
        # With K = 48, 4 splits and vectors of 16, the first three splits already cover K.
        vector = _widest_load(k)
        split_length = ceil_div(K, k.split_k * vector) * vector
        last_split_start = split_length * (k.split_k - 1)
        yield "the last split is empty", at_most("its first column", last_split_start, K - 1)
        # An atomic add of 16-bit results writes two neighbouring columns.
        yield (
            "split-K adds pairs, so N must be even",
            (k.split_k == 1) | ((N % 2 == 0) & (k.c_vector > 1)),
        )

    def tiling(self, k: Grid, problem: Gemm, device: Device) -> cost.Tiling:
        """Describes each kernel's work on this shape, for the cost model."""
        m_tiles = ceil_div(problem.M, k.block_m)
        dtype, stored_k = self.stored(problem)
        tiling = xdl.tiling(
            k,
            dtype,
            device,
            tiles=problem.B * m_tiles * ceil_div(problem.N, k.block_n),
            rows=problem.M / m_tiles,
            K=stored_k,
            memory_bytes=problem.traffic_bytes,
            used=self.usage(k, problem, device),
        )
        features = {
            **tiling.features,
            **_kernel_features(k, dtypes.BYTES[dtype]),
            **_shape_features(k, problem, stored_k),
            self.feature: 1,
        }
        return replace(tiling, features=features)

    def deterministic(self, k: Any, problem: Gemm) -> Any:
        return k.split_k == 1  # splits add atomically

    def roundings(self, problem: Gemm, candidate: Candidate) -> int:
        """Returns how often a result is rounded to its type: once for each split's atomic add."""
        return candidate.split_k

    def has_full_vectors(self, k: Any, problem: Gemm) -> Any:
        """Returns whether the kernel runs this shape with its widest vectors, in one launch.

        AITER can run only such kernels. Our own launch also handles other sizes, by narrowing the
        loads and stores and by cutting a tall matrix into slabs.
        """
        _, stored_k = self.stored(problem)
        has_whole_vectors = (stored_k % _widest_load(k) == 0) & (problem.N % k.c_vector == 0)
        in_one_launch = problem.largest_matrix_bytes < xdl.MAX_BUFFER_BYTES
        has_16_bit_result = problem.out_dtype != "fp32"  # fp32 would narrow the stores
        return has_whole_vectors & (has_16_bit_result and in_one_launch)

    def variant(self, k: Any, problem: Gemm, device: Device) -> Variant:
        """Returns the template arguments that depend on the shape."""
        widest_store = int(xdl.MAX_VECTOR_BYTES // dtypes.BYTES[problem.out_dtype])
        _, stored_k = self.stored(problem)
        # Each `gcd` narrows the kernel's vector until it divides the shape's K or N.
        return Variant(
            pad_k=stored_k % (k.block_k * k.split_k) != 0,
            a_vector=math.gcd(stored_k, k.block_k // k.a_k0),
            b_vector=math.gcd(stored_k, k.block_k // k.b_k0),
            c_vector=math.gcd(problem.N, k.c_vector, widest_store),
            loops=self.variant_loops(k, problem, self.loops(k, problem)),
            atomic=k.split_k > 1,
            two_buffers=k.pipeline in self.two_buffer_pipelines,
            minimum_occupancy=int(self.usage(k, problem, device).minimum_occupancy),
            slab_scales=_slab_scales(problem),
            row_pad=problem.row_pad,
        )

    def recipes(self, problem: Gemm, device: Device, candidate: Candidate) -> list[Recipe]:
        """Returns the candidate's one recipe: the family's Jinja template, filled in."""
        k = self.parameters(problem, candidate)
        variant = self.variant(k, problem, device)
        arguments = {
            "k": k,
            "v": variant,
            "e": _epilogue(problem, variant.c_vector),
            "dtype": problem.dtype,
            "out_dtype": problem.out_dtype,
        }
        # This sort key puts similar kernels next to each other, to be compiled in one batch.
        batch_order = (problem.dtype, *xdl.batch_order(k))
        return self.render(problem, device, candidate, arguments, batch_order)

    def load(
        self, problem: Gemm, gpu: "Gpu", candidate: Candidate, builds: Sequence[Build]
    ) -> Launch:
        return gemm_launcher(problem, gpu, candidate.split_k, builds[0], has_groups=False)


def example(dtype: str, **layout: Any) -> Gemm:
    """Returns a small problem, for a family's `examples`."""
    return Gemm(M=16, N=256, K=1024, dtype=dtype, **layout)


def _widest_load(k: Any) -> Any:
    """Returns the elements in one load of A or in one load of B, whichever has more."""
    return k.block_k // np.minimum(k.a_k0, k.b_k0)


def _slab_scales(problem: Gemm) -> str | None:
    """Returns C++ for the count of scales in a row of x, or None if x cannot be cut into slabs."""
    if problem.batched:
        return None  # a slab's rows would not be contiguous
    if problem.scheme.block_k and problem.preshuffle:
        return None  # the scales of a slab's rows would not be contiguous
    scales_per_row = {Scaling.ROWWISE: "1", Scaling.BLOCK: "K / 128"}
    return scales_per_row.get(problem.scheme.scaling, "0")


def _epilogue(problem: Gemm, vector: int) -> GemmEpilogue:
    """Returns the problem's scales and bias. `vector` is the elements in one store."""
    scales = []
    if problem.scheme.scaling is Scaling.ROWWISE:
        scales = [Operand(W_SCALE, "fp32", "Row", vector), Operand(X_SCALE, "fp32", "Col", 1)]
    bias = [Operand(BIAS, problem.out_dtype, "Row", vector)] if problem.bias else []
    per_tensor = problem.scheme.scaling is Scaling.TENSOR
    return GemmEpilogue(operands=scales + bias, scales=len(scales), per_tensor=per_tensor)


def _kernel_features(k: Grid, element_bytes: float) -> dict[str, Any]:
    """Returns the cost model's features that depend only on the kernel.

    `tune fit` learns from measurements how each feature corrects the estimated time, and stores the
    result under the feature's name in a `*.model.json` file. The constants here only centre and
    scale each feature.
    """
    step_bytes, area = k.block_k * element_bytes, k.block_m * k.block_n
    m_waves, _ = xdl.waves(k)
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
        "sums": np.log2(area / k.threads / 32) / 1.5,  # the accumulators of each thread
        "xdl_32": k.xdl == 32,
        "m_waves": np.log2(m_waves),
        "m_repeat": np.log2(k.m_repeat) - 1,
        "n_repeat": np.log2(k.n_repeat) - 1,
        "m_shuffle": np.log2(k.m_shuffle),
        "n_shuffle": np.log2(k.n_shuffle),
        "c_columns": np.log2(k.c_columns / 8),
        "idle_copiers": ~xdl.all_threads_copy(k),
        "v3": k.pipeline == 3,
    }


def _shape_features(k: Grid, problem: Gemm, stored_k: int) -> dict[str, Any]:
    """Returns the cost model's features of the shape, and of how well each tile divides it."""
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
        "ragged_k": stored_k % (k.block_k * k.split_k) != 0,
    }
