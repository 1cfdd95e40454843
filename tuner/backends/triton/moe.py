"""Our Triton fused MoE. It uses no atomics, so it is deterministic.

A pair is one token with one of its `topk` experts. The kernels are in `instances/triton/moe.py`.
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
SORTED = ("int32", "fp32", "int32", "int32")
COMBINE_BLOCK = 1024
SORT_LANES = 128
MAX_SORT_CHUNKS = 128
QUANTISE_ELEMENTS = 2048
# An expert over this size does not stay in the cache from one block of rows to the next, so
# `GROUP_BLOCKS` blocks go through it together. Grouping slows small experts by up to 10% on an
# H100.
CACHED_EXPERT_BYTES = 16 * 2**20
GROUP_BLOCKS = 8


class _Built(NamedTuple):
    recipe: TritonRecipe
    build: Build


class TritonMoeStage(tiles.MatrixFamily[MoeStage]):
    title = "Triton MoE stage"
    problem_type = MoeStage
    space_file = "triton/moe.json"
    schemes = (*UNSCALED, FP8_ROWWISE, FP8_BLOCK)
    model_file = Path("triton/gemm.model.json")  # the main loop is the same

    def serves(self, problem: MoeStage, device: Device) -> bool:
        is_ours = problem.scheme in self.schemes and two_stage.is_standard(problem)
        return is_ours and is_supported(device)

    def names(self, problem: MoeStage) -> NameFormat:
        return _NAMES[problem.stage]

    def kernel_rules(self, k: Grid, problem: MoeStage, device: Device) -> Rules:
        return tiles.rules(k, problem.dtype, problem.scale, device)

    def shape_rules(self, k: Grid, problem: MoeStage, device: Device) -> Rules:
        yield "the stages must share block_m", k.block_m == problem.block_m
        yield from tiles.layout_rules(bool(problem.preshuffle), problem.dtype, problem.N, problem.K)
        yield "an expert has 2**31 weights", problem.N * problem.K < 2**31
        yield from amd.shape_rules(k, _largest_bytes(problem))

    def worth_trying(self, k: Grid, problem: MoeStage, device: Device) -> Rules:
        return tiles.worth_trying(k, problem.dtype, device, _largest_bytes(problem))

    def tiling(self, k: Grid, problem: MoeStage, device: Device) -> cost.Tiling:
        # Count the blocks of rows once for each distinct `block_m`, and not for each candidate.
        heights, places = np.unique(k.block_m, return_inverse=True)
        each_height = np.ceil(np.array(problem.expert_loads) / heights[:, None]).sum(1)
        blocks = each_height[places].reshape(np.shape(k.block_m))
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
        return 1 if problem.stage == 1 else 3  # each expert's row is rounded before the sum

    def recipes(
        self, problem: MoeStage, device: Device, candidate: Candidate
    ) -> list[TritonRecipe]:
        p = problem
        expert_bytes = p.expert_elements * dtypes.BYTES[p.dtype]
        project = TritonRecipe.of(
            device.gfx,
            "moe.project",
            (p.dtype, "fp32", p.dtype, "fp32", *SORTED, p.out_dtype),
            STAGE=p.stage,
            N=p.N,
            K=p.K,
            TOPK=p.topk,
            GELU=p.stage == 1 and p.activation == "gelu",
            GROUP=GROUP_BLOCKS if expert_bytes > CACHED_EXPERT_BYTES else 1,
            **tiles.constants(self.parameters(p, candidate), p.scale, bool(p.preshuffle)),
        )
        return [project] if p.stage == 1 else [project, combine_recipe(p, device)]

    def load(
        self, problem: MoeStage, gpu: "Gpu", candidate: Candidate, builds: Sequence[Build]
    ) -> Launch:
        product = self.load_product(problem, gpu, candidate, builds[0])
        return product if problem.stage == 1 else combined(problem, gpu, product, builds[1])

    def load_product(
        self, problem: MoeStage, gpu: "Gpu", candidate: Candidate, build: Build
    ) -> Launch:
        """Returns the launch of the GEMM alone, which gives one row for each pair."""
        p, recipe = problem, self.recipes(problem, gpu.device, candidate)[0]
        blocks = p.max_blocks * ceil_div(p.N, self.parameters(p, candidate).block_n)
        project = recipe.bind(build, gpu, (blocks, 1, 1), p.tokens)
        shape = (p.tokens, p.topk, p.out_shape[-1])
        dtype = dtypes.to_torch(p.out_dtype, gpu.device.gfx)

        def product(empty: Any, *inputs: Any) -> Any:
            out = empty(shape, dtype=dtype)
            project(*inputs[:-1], out)
            return out

        return product


class TritonMoe(NeedsTriton, two_stage.TwoStageMoe):
    backend = "triton"
    title = "Triton MoE"

    def glue_recipes(self, first: MoeStage, device: Device) -> list[TritonRecipe]:
        """Returns the recipes that count the pairs, sort them, and quantise each stage's input."""
        sizes: dict[str, Any] = {
            "EXPERTS": first.experts,
            "LOCAL": first.local_experts,
            "BINS": _bins(first),
            "TOPK": first.topk,
            "LANES": SORT_LANES,
        }
        count = TritonRecipe.of(device.gfx, "moe.count", ("int32",) * 3, **sizes)
        pointers = ("int32", "fp32", "int32", "int32", *SORTED, "int32")
        sort = TritonRecipe.of(device.gfx, "moe.sort", pointers, **sizes, BLOCK_M=first.block_m)
        quantisers = [
            TritonRecipe.of(
                device.gfx,
                "moe.quantise",
                (first.out_dtype, first.dtype, "fp32"),
                WIDTH=width,
                PADDED=next_power_of_two(width),
                GROUPS=_groups_per_block(width),
                LARGEST=240.0 if device.architecture.has_fnuz_fp8 else 448.0,
            )
            for _, width in _quantised(first)
        ]
        return [count, sort, *quantisers]

    def load_glue(self, first: MoeStage, gpu: "Gpu", builds: Sequence[Build]) -> two_stage.Glue:
        count, sort, *quantisers = map(_Built, self.glue_recipes(first, gpu.device), builds)
        inputs = zip(quantisers, _quantised(first), strict=True)
        return two_stage.Glue(
            _sorter(first, gpu, count, sort),
            [_quantiser(first, gpu, kernel, *sizes) for kernel, sizes in inputs],
        )


def combine_recipe(second: MoeStage, device: Device) -> TritonRecipe:
    pointers = (second.out_dtype, "int32", second.out_dtype)
    sizes: dict[str, Any] = {"N": second.N, "TOPK": second.topk, "BLOCK": COMBINE_BLOCK}
    return TritonRecipe.of(device.gfx, "moe.combine", pointers, **sizes)


def combined(second: MoeStage, gpu: "Gpu", product: Launch, build: Build) -> Launch:
    """Returns a launch that runs the second stage's `product`, and adds up each token's rows."""
    grid = (second.tokens, ceil_div(second.N, COMBINE_BLOCK), 1)
    combine = combine_recipe(second, gpu.device).bind(build, gpu, grid)
    dtype = dtypes.to_torch(second.out_dtype, gpu.device.gfx)

    def launch(empty: Any, *inputs: Any) -> Any:
        out = empty(second.out_shape, dtype=dtype)
        combine(product(empty, *inputs), inputs[-1], out)
        return out

    return launch


def _sorter(first: MoeStage, gpu: "Gpu", count: _Built, sort: _Built) -> Launch:
    import torch

    pairs = first.tokens * first.topk
    chunk_pairs = round_up(ceil_div(pairs, MAX_SORT_CHUNKS), SORT_LANES)
    chunks = ceil_div(pairs, chunk_pairs)
    sizes = (first.tokens, chunk_pairs)
    count_chunks = count.recipe.bind(count.build, gpu, (chunks, 1, 1), *sizes)
    # Programs past the last chunk only help to write the padding.
    fill = sort.recipe.bind(sort.build, gpu, (max(chunks, first.block_m), 1, 1), *sizes)

    def launch(empty: Any, topk_ids: Any, topk_weights: Any, expert_map: Any) -> tuple[Any, ...]:
        routed, counts = two_stage.empty_sorted(empty, first), None
        if chunks > 1:
            counts = empty((chunks, _bins(first)), dtype=torch.int32)
            count_chunks(topk_ids, expert_map, counts)
        fill(topk_ids, topk_weights, expert_map, counts, *routed)
        return routed

    return launch


def _quantiser(
    first: MoeStage, gpu: "Gpu", kernel: _Built, shape: tuple[int, ...], width: int
) -> Launch:
    dtype, fp32 = (dtypes.to_torch(name, gpu.device.gfx) for name in (first.dtype, "fp32"))
    groups = math.prod(shape) // width
    grid = (ceil_div(groups, _groups_per_block(width)), 1, 1)
    call = kernel.recipe.bind(kernel.build, gpu, grid, groups)

    def quantise(empty: Any, values: Any) -> tuple[Any, Any]:
        results = empty(shape, dtype=dtype), empty((groups,), dtype=fp32)
        call(values, *results)
        return results

    return quantise


def _bins(first: MoeStage) -> int:
    return max(SORT_LANES, next_power_of_two(first.local_experts))


def _largest_bytes(stage: MoeStage) -> float:
    """Returns the size of the largest tensor: the weights, or the 16-bit rows of all pairs."""
    weights = stage.local_experts * stage.N * stage.K * dtypes.BYTES[stage.dtype]
    return max(weights, 2 * stage.tokens * stage.topk * max(stage.N, stage.K))


def _quantised(first: MoeStage) -> list[tuple[tuple[int, ...], int]]:
    """Returns the shape of each stage's input, and how many of its values share a scale."""
    shapes = [] if first.scale == "none" else [(first.tokens, first.model_dim), first.out_shape]
    return [(shape, first.scheme.block_k or shape[-1]) for shape in shapes]


def _groups_per_block(width: int) -> int:
    return max(1, QUANTISE_ELEMENTS // next_power_of_two(width))


STAGES = TritonMoeStage()
FAMILIES = [TritonMoe(STAGES), STAGES]
