"""Defines the kernel family for our Triton GEMM, whose source is `instances/triton/gemm.py`.

A block of `warps` warps computes a tile of `block_m` x `block_n`, in steps of `block_k` along K,
with a pipeline of `stages` stages. With `split_k` over 1, each split of K writes fp32 partial sums,
and a second kernel adds them in a fixed order.

`k` holds these parameters, for one kernel or as numpy columns for many. A rule is a pair: the
reason for rejection, and a mask of the kernels that pass. The module `tiles` has the rules and the
cost that this GEMM shares with our Triton MoE, and `amd` has the rules for AMD's compiler options.
"""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from tuner import dtypes
from tuner.backends.triton import amd, tiles
from tuner.backends.triton.recipe import TritonRecipe, is_supported
from tuner.build.recipe import Build
from tuner.devices import Device
from tuner.kernels import cost
from tuner.kernels.candidate import Candidate
from tuner.kernels.family import Launch
from tuner.kernels.grid import Grid, Rules, ceil_div
from tuner.kernels.naming import NameFormat
from tuner.ops.gemm import Gemm
from tuner.ops.schemes import BLOCK_SCALED, PER_TENSOR, ROWWISE, UNSCALED

if TYPE_CHECKING:
    from tuner.gpu.device import Gpu

_NAMES = amd.NamesWithOptions("triton_" + tiles.FIELDS)
REDUCE_BLOCK = 512  # the results that one block of the second kernel adds up
MAX_BATCH = 65535  # the limit of a grid's third dimension
MAX_OFFSET = 2**31  # the kernels compute offsets in 32 bits
# This limits split-K's scratch buffer to 512 MiB of fp32, which is well within `MAX_OFFSET` bytes.
MAX_PARTIAL_SUMS = 2**27


class TritonGemm(tiles.MatrixFamily[Gemm]):
    """Gives the rules, the cost, the recipes and the launch of the GEMM kernel."""

    title = "Triton GEMM"
    problem_type = Gemm
    space_file = "triton/gemm.json"  # the values to try for each parameter, in `instances/`
    schemes = (*UNSCALED, *ROWWISE, *PER_TENSOR, *BLOCK_SCALED)

    def serves(self, problem: Gemm, device: Device) -> bool:
        """Returns whether the kernel takes the problem's types, scales and weight layout."""
        # With preshuffled weights, block scales come transposed, which this kernel cannot read.
        transposed_scales = problem.preshuffle and problem.scheme in BLOCK_SCALED
        takes_layout = not (transposed_scales or problem.row_pad)
        return problem.scheme in self.schemes and takes_layout and is_supported(device)

    def names(self, problem: Gemm) -> NameFormat:
        """Returns the format of the kernels' names, such as `triton_64x128x64_w4_s3`."""
        return _NAMES

    def kernel_rules(self, k: Grid, problem: Gemm, device: Device) -> Rules:
        """Yields the rules that hold for any M, N and K, such as that the tile must fit in LDS."""
        return tiles.rules(k, problem.dtype, problem.scale, device)

    def shape_rules(self, k: Grid, problem: Gemm, device: Device) -> Rules:
        """Yields the rules that a kernel must pass to run this problem's sizes."""
        yield f"the batch is over {MAX_BATCH}", problem.B <= MAX_BATCH
        yield from tiles.layout_rules(problem.preshuffle, problem.dtype, problem.N, problem.K)
        longest = max(problem.N, problem.K)
        yield "a tile spans 2**31 elements", (k.block_m + k.block_n) * longest < MAX_OFFSET
        loops = ceil_div(problem.K, k.block_k)
        yield "a split is empty", k.split_k <= loops
        partial_sums = k.split_k * math.prod(problem.out_shape)
        yield "the partial sums are too many", (k.split_k == 1) | (partial_sums < MAX_PARTIAL_SUMS)
        yield from amd.shape_rules(k, _largest_bytes(problem))

    def worth_trying(self, k: Grid, problem: Gemm, device: Device) -> Rules:
        """Yields the rules that drop valid but unpromising kernels from the default search.

        Examples are a kernel that would spill registers, and a tile that is mostly padding.
        """
        yield from tiles.worth_trying(k, problem.dtype, device, _largest_bytes(problem))
        yield from cost.pruning_rules(k, self.tiling(k, problem, device), problem.M, device)

    def tiling(self, k: Grid, problem: Gemm, device: Device) -> cost.Tiling:
        """Returns each kernel's work and resources, from which the cost model estimates a time."""
        # `mean_rows` is M, except in a grouped GEMM, where each group has its own row count.
        m_tiles = ceil_div(problem.mean_rows, k.block_m)
        return tiles.tiling(
            k,
            problem.dtype,
            device,
            tiles=problem.B * m_tiles * ceil_div(problem.N, k.block_n),
            rows=problem.mean_rows / m_tiles,  # a tile's rows that are not padding
            K=problem.K,
            memory_bytes=problem.traffic_bytes,
        )

    def recipes(self, problem: Gemm, device: Device, candidate: Candidate) -> list[TritonRecipe]:
        """Returns what to compile: the GEMM and, with split-K, the kernel that adds the splits."""
        p, splits = problem, candidate.split_k
        product_dtype = "fp32" if splits > 1 else p.out_dtype
        product = TritonRecipe.of(
            device.gfx,
            "gemm.gemm",
            # The types of x, w, x_scale, w_scale, bias, row_counts and the result.
            (p.dtype, p.dtype, "fp32", "fp32", p.out_dtype, "int32", product_dtype),
            N=p.N,
            K=p.K,
            SPLIT=splits > 1,
            BIAS=p.bias,
            GROUPED=p.grouped,
            **tiles.constants(self.parameters(p, candidate), p.scale, p.preshuffle),
        )
        if splits == 1:
            return [product]
        reduce = TritonRecipe.of(
            device.gfx,
            "tiles.add_slices",
            ("fp32", p.out_dtype),
            SLICES=splits,
            BLOCK=REDUCE_BLOCK,
            MULTIPLE=math.gcd(p.N, 16),  # divides M x N for every M, which allows wide loads
        )
        return [product, reduce]

    def load(
        self, problem: Gemm, gpu: "Gpu", candidate: Candidate, builds: Sequence[Build]
    ) -> Launch:
        """Returns a function that allocates the result with `empty`, and launches the kernels."""
        k, splits = self.parameters(problem, candidate), candidate.split_k
        recipes = self.recipes(problem, gpu.device, candidate)
        blocks = ceil_div(problem.M, k.block_m) * ceil_div(problem.N, k.block_n)
        # `bind` fixes a kernel's grid and integer arguments, so that a call passes only tensors.
        product_grid = (blocks, splits, problem.B)
        product = recipes[0].bind(builds[0], gpu, product_grid, problem.M)
        shape, dtype = problem.out_shape, dtypes.to_torch(problem.out_dtype, gpu.device.gfx)

        def launch_unsplit(empty: Any, *inputs: Any) -> Any:
            out = empty(shape, dtype=dtype)
            product(*inputs, out)
            return out

        if splits == 1:
            return launch_unsplit
        out_elements, fp32 = math.prod(shape), dtypes.to_torch("fp32", gpu.device.gfx)
        reduce_grid = (ceil_div(out_elements, REDUCE_BLOCK), 1, 1)
        reduce = recipes[1].bind(builds[1], gpu, reduce_grid, out_elements)

        def launch_split(empty: Any, *inputs: Any) -> Any:
            partial_sums = empty((splits * out_elements,), dtype=fp32)
            product(*inputs, partial_sums)
            out = empty(shape, dtype=dtype)
            reduce(partial_sums, out)
            return out

        return launch_split


def _largest_bytes(problem: Gemm) -> float:
    """Returns the size of the largest input or output, for the rules about tensors over 2 GiB.

    Split-K's partial sums are not counted, because `MAX_PARTIAL_SUMS` keeps them far smaller.
    """
    return problem.B * problem.largest_matrix_bytes


FAMILIES = [TritonGemm()]
