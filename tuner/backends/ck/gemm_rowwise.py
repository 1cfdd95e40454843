"""`DeviceGemmMultiD_Xdl_CShuffle_V3`: int8 and fp8 with rowwise scales, bf16 and fp16."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from tuner import dtypes
from tuner.backends import cost
from tuner.backends.candidate import Candidate
from tuner.backends.ck import xdl
from tuner.backends.ck.library import entry_point
from tuner.backends.ck.recipe import CkRecipe
from tuner.backends.family import Launch
from tuner.backends.generated import GeneratedFamily
from tuner.backends.grid import Grid, Rules, ceil_div
from tuner.backends.naming import NameFormat
from tuner.backends.space import Axes
from tuner.build.recipe import Build, Recipe
from tuner.devices import Device
from tuner.ops.gemm import Gemm

if TYPE_CHECKING:
    from tuner.measure.gpu import Gpu

_FIELDS = (xdl.TILE, xdl.WAVES, xdl.CLUSTERS, "{c_vector}x{c_vector}x1", xdl.SCHEDULE)
_NAMES = {1: xdl.name_format("a8w8_rowwise", *_FIELDS), 2: xdl.name_format("a16w16", *_FIELDS)}
X_SCALE, W_SCALE, BIAS = 2, 3, 4  # places among the launch's tensors


@dataclass(frozen=True)
class Variant:
    """What follows from the shape and not from the kernel's name."""

    pad_k: bool
    a_vector: int
    b_vector: int
    c_vector: int
    loops: int
    atomic: bool
    minimum_occupancy: int


class Operand(NamedTuple):
    """One of the epilogue's tensors, broadcast along the other dimension."""

    tensor: int
    dtype: str
    layout: str
    vector: int


class RowwiseGemm(GeneratedFamily[Gemm]):
    backend = "ck"
    title = "CK GEMM"
    problem_type = Gemm
    space_file = "ck/gemm.json"
    template = "gemm_rowwise.hip.j2"

    def serves(self, problem: Gemm, device: Device) -> bool:
        plain = not (problem.preshuffle or problem.batched)
        return (
            device.architecture.vendor == "amd" and plain and problem.scale in ("none", "rowwise")
        )

    def names(self, problem: Gemm) -> NameFormat:
        return _NAMES[int(dtypes.BYTES[problem.dtype])]

    def generate(self, axes: Axes, problem: Gemm, device: Device) -> Grid:
        return xdl.generate(axes, problem.dtype)

    def kernel_rules(self, k: Grid, problem: Gemm, device: Device) -> Rules:
        dtype = problem.dtype
        yield from xdl.layout_rules(k, dtype)
        yield from xdl.pipeline_rules(k)
        lds = xdl.lds_bytes(k, dtype, device)
        yield from xdl.resource_rules(lds, xdl.registers(k, dtype), device)

    def shape_rules(self, k: Grid, problem: Gemm, device: Device) -> Rules:
        M, N, K = problem.M, problem.N, problem.K
        # Rows past the edge of a tile are addressed too, and their offsets must not wrap.
        rows, columns = M + k.block_m, N + k.block_n
        inputs = np.maximum(rows, columns) * float(K * dtypes.BYTES[problem.dtype])
        output = rows * float(N * dtypes.BYTES[problem.out_dtype])
        yield "a tensor is 2 GiB or more", np.maximum(inputs, output) < xdl.MAX_BUFFER_BYTES
        loops = ceil_div(K, k.block_k * k.split_k)
        enough = (k.pipeline == 1) | (loops > xdl.prefetch_stages(k, problem.dtype))
        yield "K is too short for the pipeline's prefetch", enough
        vector = k.block_k // np.minimum(k.a_k0, k.b_k0)
        yield (
            "the last split is empty",
            ceil_div(K, k.split_k * vector) * vector * (k.split_k - 1) < K,
        )
        yield (
            "split-K adds pairs, so N must be even",
            (k.split_k == 1) | ((N % 2 == 0) & (k.c_vector > 1)),
        )

    def tiling(self, k: Grid, problem: Gemm, device: Device) -> cost.Tiling:
        m_tiles = ceil_div(problem.M, k.block_m)
        return xdl.tiling(
            k,
            problem.dtype,
            device,
            tiles=problem.B * m_tiles * ceil_div(problem.N, k.block_n),
            rows=problem.M / m_tiles,
            K=problem.K,
            memory_bytes=problem.traffic_bytes,
        )

    def deterministic(self, k: Any, problem: Gemm) -> Any:
        return k.split_k <= 2  # two partial sums give the same bits in either order

    def roundings(self, problem: Gemm, candidate: Candidate) -> int:
        return candidate.split_k

    def exportable(self, k: Any, problem: Gemm) -> Any:
        """AITER has fixed vector widths, splits by powers of two, and adds the bias each split."""
        if problem.scale != "rowwise" or problem.out_dtype == "fp32":
            return False
        vectors = (
            (k.block_k // k.b_k0 == 16) & (problem.K % 16 == 0) & (problem.N % k.c_vector == 0)
        )
        power_of_two = k.split_k & (k.split_k - 1) == 0
        return vectors & (k.split_k == 1 if problem.bias else power_of_two)

    def variant(self, k: Any, problem: Gemm) -> Variant:
        widest_store = int(xdl.MAX_VECTOR_BYTES // dtypes.BYTES[problem.out_dtype])
        loops = ceil_div(problem.K, k.block_k * k.split_k)
        return Variant(
            pad_k=problem.K % (k.block_k * k.split_k) != 0,
            a_vector=math.gcd(problem.K, k.block_k // k.a_k0),
            b_vector=math.gcd(problem.K, k.block_k // k.b_k0),
            c_vector=math.gcd(problem.N, k.c_vector, widest_store),
            loops=xdl.variant_loops(k, problem.dtype, loops),
            atomic=k.split_k > 1,
            minimum_occupancy=int(xdl.minimum_occupancy(k)),
        )

    def operands(self, problem: Gemm, vector: int) -> list[Operand]:
        """The scales, weight's first as in AITER, then the bias."""
        scales = [Operand(W_SCALE, "fp32", "Row", vector), Operand(X_SCALE, "fp32", "Col", 1)]
        bias = [Operand(BIAS, problem.out_dtype, "Row", vector)]
        return (scales if problem.scale != "none" else []) + (bias if problem.bias else [])

    def recipes(self, problem: Gemm, device: Device, candidate: Candidate) -> list[Recipe]:
        k = self.parameters(problem, candidate)
        variant = self.variant(k, problem)
        operands = self.operands(problem, variant.c_vector)
        arguments = {
            "k": k,
            "v": variant,
            "dtype": problem.dtype,
            "out_dtype": problem.out_dtype,
            "operands": operands,
            "scales": len(operands) - problem.bias,
        }
        order = (problem.dtype, *xdl.batch_order(k))
        return [CkRecipe.render(self.template, device.gfx, arguments, order=order)]

    def load(
        self, problem: Gemm, gpu: "Gpu", candidate: Candidate, builds: Sequence[Build]
    ) -> Launch:
        sizes = (problem.M, problem.N, problem.K, candidate.split_k, problem.B)
        call = entry_point(builds[0], gpu.stream, *sizes)
        shape, dtype = problem.out_shape, dtypes.to_torch(problem.out_dtype, gpu.device.gfx)

        def launch(
            empty: Any, x: Any, w: Any, x_scale: Any, w_scale: Any, bias: Any, _: Any
        ) -> Any:
            out = empty(shape, dtype=dtype)
            call(x, w, x_scale, w_scale, bias, out)
            return out

        return launch


FAMILIES = [RowwiseGemm()]
