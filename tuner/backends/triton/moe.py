"""Defines the kernel families for our Triton MoE, whose source is `instances/triton/moe.py`.

A pair is one token with one of its `topk` experts. A layer sorts the pairs by expert, and then runs
two GEMM stages: stage 1 is gate and up, and stage 2 is down. The glue is the kernels that sort the
pairs and quantise each stage's input. A last kernel, `combine`, adds up each token's rows without
atomics, so the layer is deterministic.

`k` holds a stage's tuning parameters, such as its tile of `block_m` x `block_n`, for one kernel or
as numpy columns for many. A rule is a pair: the reason for rejection, and a mask of the kernels
that pass. The rules and costs that the stages share with our Triton GEMM come from `tiles.py`.
"""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from tuner import dtypes
from tuner.backends.triton import amd, tiles
from tuner.backends.triton.recipe import NeedsTriton, TritonRecipe, is_supported
from tuner.build.recipe import Build
from tuner.devices import Device
from tuner.kernels import cost, two_stage
from tuner.kernels.candidate import Candidate
from tuner.kernels.family import Launch
from tuner.kernels.grid import Grid, Rules, ceil_div
from tuner.kernels.naming import NameFormat
from tuner.ops.moe import MoeStage
from tuner.ops.schemes import FP8_BLOCK, FP8_ROWWISE, UNSCALED
from tuner.values import next_power_of_two, round_up

if TYPE_CHECKING:
    from tuner.gpu.device import Gpu

_NAMES = {stage: amd.NamesWithOptions(f"triton_moe{stage}_{tiles.FIELDS}") for stage in (1, 2)}
# The types of the sort's results: the pairs' ids and weights, each block's expert, and the lengths.
SORTED_TYPES = ("int32", "fp32", "int32", "int32")
COMBINE_BLOCK = 1024  # the columns of a token that one block adds up
# The sort cuts the pairs into chunks, one for each thread block. A block reads this many pairs of
# its chunk at a time.
SORT_LANES = 128
MAX_SORT_CHUNKS = 128
QUANTISE_ELEMENTS = 2048  # the values that one block quantises
# Each block of an expert's rows reads all of that expert's weights. Weights over this size have
# left the cache by the time that the next block wants them. So for such an expert, `GROUP_BLOCKS`
# blocks run together and share each tile of weights. Smaller experts are not grouped, because
# grouping slows them by up to 10% on an H100.
CACHED_EXPERT_BYTES = 16 * 2**20
GROUP_BLOCKS = 8


class _Built(NamedTuple):
    """A kernel's recipe with its compiled file. Both are needed to launch the kernel."""

    recipe: TritonRecipe
    build: Build


class TritonMoeStage(tiles.MatrixFamily[MoeStage]):
    """Generates, ranks and launches the kernels of one GEMM stage."""

    title = "Triton MoE stage"
    problem_type = MoeStage
    space_file = "triton/moe.json"
    schemes = (*UNSCALED, FP8_ROWWISE, FP8_BLOCK)
    # The GEMM's cost model is used, because the main loop is the same.
    model_file = Path("triton/gemm.model.json")

    def serves(self, problem: MoeStage, device: Device) -> bool:
        """Returns whether the family handles the layer's types and activation on this GPU."""
        is_known_layer = problem.scheme in self.schemes and two_stage.can_generate_for(problem)
        return is_known_layer and is_supported(device)

    def names(self, problem: MoeStage) -> NameFormat:
        return _NAMES[problem.stage]

    def kernel_rules(self, k: Grid, problem: MoeStage, device: Device) -> Rules:
        """Yields the rules that a kernel must pass to compile and fit the GPU, at any shape."""
        return tiles.rules(k, problem.dtype, problem.scale, device)

    def shape_rules(self, k: Grid, problem: MoeStage, device: Device) -> Rules:
        """Yields the rules that relate a kernel to the stage's sizes."""
        # The sort pads each expert's rows to one `block_m`, and both stages read the sort's result.
        yield "the stages must share block_m", k.block_m == problem.block_m
        yield from tiles.layout_rules(bool(problem.preshuffle), problem.dtype, problem.N, problem.K)
        yield "an expert has 2**31 weights or more", problem.N * problem.K < 2**31
        yield from amd.shape_rules(k, _largest_bytes(problem))

    def worth_trying(self, k: Grid, problem: MoeStage, device: Device) -> Rules:
        """Yields the rules that drop valid but unpromising kernels from the default search."""
        return tiles.worth_trying(k, problem.dtype, device, _largest_bytes(problem))

    def tiling(self, k: Grid, problem: MoeStage, device: Device) -> cost.Tiling:
        """Returns each kernel's work and resources, which are the cost model's input."""
        # Each expert's rows are padded to whole blocks of `block_m`. Many kernels share a
        # `block_m`, so the blocks are counted once for each distinct value, and then looked up.
        distinct_block_m, index_of_kernel = np.unique(k.block_m, return_inverse=True)
        rows_per_expert = np.array(problem.expert_loads)
        # `blocks_per_expert` has a row for each distinct `block_m`, and a column for each expert.
        blocks_per_expert = np.ceil(rows_per_expert / distinct_block_m[:, None])
        total_blocks = blocks_per_expert.sum(axis=1)
        blocks = total_blocks[index_of_kernel].reshape(np.shape(k.block_m))
        return tiles.tiling(
            k,
            problem.dtype,
            device,
            tiles=blocks * ceil_div(problem.N, k.block_n),
            rows=np.maximum(1, sum(problem.expert_loads) / blocks),
            K=problem.K,
            memory_bytes=problem.traffic_bytes,
        )

    def roundings(self, problem: MoeStage, candidate: Candidate) -> int:
        """Returns how many roundings to the output's type the check of the result allows for."""
        return 1 if problem.stage == 1 else 3  # stage 2 rounds each expert's row before the sum

    def recipes(
        self, problem: MoeStage, device: Device, candidate: Candidate
    ) -> list[TritonRecipe]:
        """Returns what to compile: the stage's GEMM, and for stage 2 also `combine`."""
        p = problem
        expert_bytes = p.expert_elements * dtypes.BYTES[p.dtype]
        # The GEMM's pointers are the activations, the weights, the sort's results and the output.
        values_and_scales = (p.dtype, "fp32")
        pointer_types = (*values_and_scales, *values_and_scales, *SORTED_TYPES, p.out_dtype)
        gemm = TritonRecipe.of(
            device.gfx,
            "moe.project",
            pointer_types,
            STAGE=p.stage,
            N=p.N,
            K=p.K,
            TOPK=p.topk,
            GELU=p.stage == 1 and p.activation == "gelu",
            GROUP=GROUP_BLOCKS if expert_bytes > CACHED_EXPERT_BYTES else 1,
            **tiles.constants(self.parameters(p, candidate), p.scale, bool(p.preshuffle)),
        )
        return [gemm] if p.stage == 1 else [gemm, combine_recipe(p, device)]

    def load(
        self, problem: MoeStage, gpu: "Gpu", candidate: Candidate, builds: Sequence[Build]
    ) -> Launch:
        """Returns the function that launches the stage. `builds` are its compiled `recipes`."""
        product = self.load_product(problem, gpu, candidate, builds[0])
        return product if problem.stage == 1 else combined(problem, gpu, product, builds[1])

    def load_product(
        self, problem: MoeStage, gpu: "Gpu", candidate: Candidate, build: Build
    ) -> Launch:
        """Returns the launch of the GEMM alone, which gives one row for each pair."""
        p, recipe = problem, self.recipes(problem, gpu.device, candidate)[0]
        blocks = p.max_blocks * ceil_div(p.N, self.parameters(p, candidate).block_n)
        gemm = recipe.bind(build, gpu, (blocks, 1, 1), p.tokens)
        shape = (p.tokens, p.topk, p.out_shape[-1])
        dtype = dtypes.to_torch(p.out_dtype, gpu.device.gfx)

        def product(empty: Any, *inputs: Any) -> Any:
            out = empty(shape, dtype=dtype)
            gemm_inputs = inputs[:-1]  # the last input, `is_routed`, is only for `combine`
            gemm(*gemm_inputs, out)
            return out

        return product


class TritonMoe(NeedsTriton, two_stage.TwoStageMoe):
    """Runs a whole layer: the two stages, and the glue around them."""

    backend = "triton"
    title = "Triton MoE"

    def glue_recipes(self, first_stage: MoeStage, device: Device) -> list[TritonRecipe]:
        """Returns the recipes that count the pairs, sort them, and quantise each stage's input.

        `first_stage` stands for the whole layer, because it has the layer's sizes and `block_m`.
        """
        sizes: dict[str, Any] = {
            "EXPERTS": first_stage.experts,
            "LOCAL": first_stage.local_experts,
            "BINS": _bins(first_stage),
            "TOPK": first_stage.topk,
            "LANES": SORT_LANES,
        }
        # `count` takes topk_ids, expert_map and counts.
        count = TritonRecipe.of(device.gfx, "moe.count", ("int32",) * 3, **sizes)
        # `sort` takes topk_ids, topk_weights, expert_map, counts, its results, and is_routed, which
        # is a mask of the pairs whose expert is on this GPU.
        pointers = ("int32", "fp32", "int32", "int32", *SORTED_TYPES, "int32")
        sort = TritonRecipe.of(
            device.gfx, "moe.sort", pointers, **sizes, BLOCK_M=first_stage.block_m
        )
        largest_fp8 = 240.0 if device.architecture.has_fnuz_fp8 else 448.0
        # `quantise` takes the values, and writes the quantised values and their scales.
        quantisers = [
            TritonRecipe.of(
                device.gfx,
                "moe.quantise",
                (first_stage.out_dtype, first_stage.dtype, "fp32"),
                WIDTH=width,
                PADDED=next_power_of_two(width),
                GROUPS=_groups_per_block(width),
                LARGEST=largest_fp8,
            )
            for _, width in _inputs_to_quantise(first_stage)
        ]
        return [count, sort, *quantisers]

    def load_glue(
        self, first_stage: MoeStage, gpu: "Gpu", builds: Sequence[Build]
    ) -> two_stage.Glue:
        """Returns the launches of the sort and the quantisers, given their compiled recipes."""
        recipes = self.glue_recipes(first_stage, gpu.device)
        kernels = [_Built(recipe, build) for recipe, build in zip(recipes, builds, strict=False)]
        count, sort, *quantisers = kernels
        sort_launch = _sorter(first_stage, gpu, count, sort)
        inputs = _inputs_to_quantise(first_stage)
        quantise_launches = [
            _quantiser(first_stage, gpu, kernel, shape, width)
            for kernel, (shape, width) in zip(quantisers, inputs, strict=True)
        ]
        return two_stage.Glue(sort_launch, quantise_launches)


def combine_recipe(second_stage: MoeStage, device: Device) -> TritonRecipe:
    """Returns the recipe of the kernel that adds up each token's `topk` rows."""
    pointers = (second_stage.out_dtype, "int32", second_stage.out_dtype)
    sizes: dict[str, Any] = {"N": second_stage.N, "TOPK": second_stage.topk, "BLOCK": COMBINE_BLOCK}
    return TritonRecipe.of(device.gfx, "moe.combine", pointers, **sizes)


def combined(second_stage: MoeStage, gpu: "Gpu", product: Launch, build: Build) -> Launch:
    """Returns a launch that runs stage 2's GEMM, `product`, and adds up each token's rows."""
    grid = (second_stage.tokens, ceil_div(second_stage.N, COMBINE_BLOCK), 1)
    combine = combine_recipe(second_stage, gpu.device).bind(build, gpu, grid)
    dtype = dtypes.to_torch(second_stage.out_dtype, gpu.device.gfx)

    def launch(empty: Any, *inputs: Any) -> Any:
        out = empty(second_stage.out_shape, dtype=dtype)
        pair_rows, is_routed = product(empty, *inputs), inputs[-1]
        combine(pair_rows, is_routed, out)
        return out

    return launch


def _sorter(first_stage: MoeStage, gpu: "Gpu", count: _Built, sort: _Built) -> Launch:
    """Returns the launch that sorts the pairs by expert.

    With several chunks, `count` first counts each expert's pairs in each chunk, which tells each
    block of `sort` where its pairs go.
    """
    import torch

    pairs = first_stage.tokens * first_stage.topk
    chunk_pairs = round_up(ceil_div(pairs, MAX_SORT_CHUNKS), SORT_LANES)
    chunks = ceil_div(pairs, chunk_pairs)
    sizes = (first_stage.tokens, chunk_pairs)
    count_chunks = count.recipe.bind(count.build, gpu, (chunks, 1, 1), *sizes)
    # The sort has a block for each chunk. Any further blocks only help to write the padding.
    sort_grid = (max(chunks, first_stage.block_m), 1, 1)
    sort_chunks = sort.recipe.bind(sort.build, gpu, sort_grid, *sizes)

    def launch(empty: Any, topk_ids: Any, topk_weights: Any, expert_map: Any) -> tuple[Any, ...]:
        sorted_pairs = two_stage.empty_sorted(empty, first_stage)
        counts = None
        if chunks > 1:
            counts = empty((chunks, _bins(first_stage)), dtype=torch.int32)
            count_chunks(topk_ids, expert_map, counts)
        sort_chunks(topk_ids, topk_weights, expert_map, counts, *sorted_pairs)
        return sorted_pairs

    return launch


def _quantiser(
    first_stage: MoeStage, gpu: "Gpu", kernel: _Built, shape: tuple[int, ...], width: int
) -> Launch:
    """Returns the launch that quantises a tensor, with a scale for each group of `width` values."""
    dtype = dtypes.to_torch(first_stage.dtype, gpu.device.gfx)
    fp32 = dtypes.to_torch("fp32", gpu.device.gfx)
    groups = math.prod(shape) // width
    grid = (ceil_div(groups, _groups_per_block(width)), 1, 1)
    call = kernel.recipe.bind(kernel.build, gpu, grid, groups)

    def quantise(empty: Any, values: Any) -> tuple[Any, Any]:
        quantised, scales = empty(shape, dtype=dtype), empty((groups,), dtype=fp32)
        call(values, quantised, scales)
        return quantised, scales

    return quantise


def _bins(first_stage: MoeStage) -> int:
    """Returns the size of the sort's histogram, which has a bin for each expert on this GPU."""
    return max(SORT_LANES, next_power_of_two(first_stage.local_experts))


def _largest_bytes(stage: MoeStage) -> float:
    """Returns the size of the largest tensor: the weights, or the 16-bit rows of all pairs."""
    weights = stage.local_experts * stage.N * stage.K * dtypes.BYTES[stage.dtype]
    return max(weights, 2 * stage.tokens * stage.topk * max(stage.N, stage.K))


def _inputs_to_quantise(first_stage: MoeStage) -> list[tuple[tuple[int, ...], int]]:
    """Returns the shape of each stage's input, and how many of its values share a scale."""
    if first_stage.scale == "none":
        return []
    shapes = [(first_stage.tokens, first_stage.model_dim), first_stage.out_shape]
    return [(shape, first_stage.scheme.block_k or shape[-1]) for shape in shapes]


def _groups_per_block(width: int) -> int:
    """Returns how many groups one block quantises. A group is `width` values with one scale."""
    return max(1, QUANTISE_ELEMENTS // next_power_of_two(width))


STAGES = TritonMoeStage()
FAMILIES = [TritonMoe(STAGES), STAGES]
