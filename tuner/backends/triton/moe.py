"""Our Triton fused MoE. It uses no atomics, so it is deterministic."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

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
from tuner.values import next_power_of_two

if TYPE_CHECKING:
    from tuner.gpu.device import Gpu

_NAMES = {stage: amd.Names(f"triton_moe{stage}_{tiles.FIELDS}") for stage in (1, 2)}
_SORTED = ("int32", "fp32", "int32", "int32")
COMBINE_BLOCK = 1024
SORT_CHUNK = 512
QUANTISE_ELEMENTS = 1024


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
        return tiles.tiling(
            k,
            problem.dtype,
            device,
            tiles=problem.blocks * ceil_div(problem.N, k.block_n),
            rows=max(1, sum(problem.expert_loads) / problem.blocks),
            K=problem.K,
            memory_bytes=problem.traffic_bytes,
        )

    def roundings(self, problem: MoeStage, candidate: Candidate) -> int:
        return 1 if problem.stage == 1 else 3  # each expert's row is rounded before the sum

    def recipes(
        self, problem: MoeStage, device: Device, candidate: Candidate
    ) -> list[TritonRecipe]:
        p = problem
        project = TritonRecipe.of(
            device.gfx,
            "moe.project",
            (p.dtype, "fp32", p.dtype, "fp32", *_SORTED, p.out_dtype),
            STAGE=p.stage,
            N=p.N,
            K=p.K,
            TOPK=p.topk,
            GELU=p.stage == 1 and p.activation == "gelu",
            **tiles.constants(self.parameters(p, candidate), p.scale, bool(p.preshuffle)),
        )
        if p.stage == 1:
            return [project]
        pointers = (p.out_dtype, "int32", p.out_dtype)
        sizes: dict[str, Any] = {"N": p.N, "TOPK": p.topk, "BLOCK": COMBINE_BLOCK}
        return [project, TritonRecipe.of(device.gfx, "moe.combine", pointers, **sizes)]

    def load(
        self, problem: MoeStage, gpu: "Gpu", candidate: Candidate, builds: Sequence[Build]
    ) -> Launch:
        p, recipes = problem, self.recipes(problem, gpu.device, candidate)
        blocks = p.max_blocks * ceil_div(p.N, self.parameters(p, candidate).block_n)
        project = recipes[0].bind(builds[0], gpu, (blocks, 1, 1), p.tokens)
        shape, dtype = (
            (p.tokens, p.topk, p.out_shape[-1]),
            dtypes.to_torch(p.out_dtype, gpu.device.gfx),
        )

        def rows(empty: Any, *inputs: Any) -> Any:
            out = empty(shape, dtype=dtype)
            project(*inputs[:-1], out)
            return out

        if p.stage == 1:
            return rows
        grid = (p.tokens, ceil_div(p.N, COMBINE_BLOCK), 1)
        combine = recipes[1].bind(builds[1], gpu, grid)

        def combined(empty: Any, *inputs: Any) -> Any:
            out = empty(p.out_shape, dtype=dtype)
            combine(rows(empty, *inputs), inputs[-1], out)
            return out

        return combined


class TritonMoe(NeedsTriton, two_stage.TwoStageMoe):
    backend = "triton"
    title = "Triton MoE"

    def glue_recipes(self, first: MoeStage, device: Device) -> list[TritonRecipe]:
        sort = TritonRecipe.of(
            device.gfx,
            "moe.sort",
            ("int32", "fp32", "int32", *_SORTED, "int32"),
            EXPERTS=first.experts,
            LOCAL=first.local_experts,
            BINS=max(64, next_power_of_two(first.local_experts)),
            TOPK=first.topk,
            BLOCK_M=first.block_m,
            CHUNK=SORT_CHUNK,
        )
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
        return [sort, *quantisers]

    def load_glue(self, first: MoeStage, gpu: "Gpu", builds: Sequence[Build]) -> two_stage.Glue:
        recipes = self.glue_recipes(first, gpu.device)
        fill = recipes[0].bind(builds[0], gpu, (first.local_experts, 1, 1), first.tokens)
        dtype, fp32 = (dtypes.to_torch(name, gpu.device.gfx) for name in (first.dtype, "fp32"))

        def sort(empty: Any, *routes: Any) -> tuple[Any, ...]:
            routed = two_stage.empty_sorted(empty, first)
            fill(*routes, *routed)
            return routed

        def quantiser(place: int, shape: tuple[int, ...], width: int) -> Launch:
            groups = math.prod(shape) // width
            grid = (ceil_div(groups, _groups_per_block(width)), 1, 1)
            call = recipes[place].bind(builds[place], gpu, grid, groups)

            def quantise(empty: Any, values: Any) -> tuple[Any, Any]:
                results = empty(shape, dtype=dtype), empty((groups,), dtype=fp32)
                call(values, *results)
                return results

            return quantise

        inputs = enumerate(_quantised(first), 1)
        return two_stage.Glue(sort, [quantiser(place, *sizes) for place, sizes in inputs])


def _largest_bytes(stage: MoeStage) -> float:
    """The weights, or a row of 16-bit values for each pair of a token and an expert."""
    weights = stage.local_experts * stage.N * stage.K * dtypes.BYTES[stage.dtype]
    return max(weights, 2 * stage.tokens * stage.topk * max(stage.N, stage.K))


def _quantised(first: MoeStage) -> list[tuple[tuple[int, ...], int]]:
    """The shape of each stage's input, and how many of its values share a scale."""
    shapes = [] if first.scale == "none" else [(first.tokens, first.model_dim), first.out_shape]
    return [(shape, first.scheme.block_k or shape[-1]) for shape in shapes]


def _groups_per_block(width: int) -> int:
    return max(1, QUANTISE_ELEMENTS // next_power_of_two(width))


_STAGES = TritonMoeStage()
FAMILIES = [TritonMoe(_STAGES), _STAGES]
