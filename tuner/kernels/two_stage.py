"""Runs a MoE layer in five steps: sort tokens by expert, quantise, stage 1, quantise, stage 2.

Stage 1 is the gate and up GEMM with the activation, and stage 2 is the down GEMM. A backend
subclasses `TwoStageMoe`, and provides a kernel family for the stages and the glue, which is the
sort and quantise kernels.

The sort pads each expert's tokens to a multiple of `block_m`, so both stages need the same
`block_m`. The search therefore tunes the stages in *plans*. The plan for `block_m` = 32, say, is a
pair of `MoeStage` problems: stage 1 with that `block_m`, and stage 2 with that `block_m`.
"""

from abc import abstractmethod
from collections import Counter
from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from tuner import dtypes
from tuner.build.recipe import Build, Recipe
from tuner.devices import Device
from tuner.kernels.candidate import JOINT, Candidate
from tuner.kernels.family import Family, Launch, Ranked, Ranking
from tuner.kernels.generated import GeneratedFamily
from tuner.kernels.space import Space
from tuner.ops.moe import Moe, MoeStage
from tuner.ops.problem import Problem

if TYPE_CHECKING:
    from tuner.gpu.device import Gpu


class Glue(NamedTuple):
    """The launches of a layer that are not its two GEMMs."""

    sort: Launch
    """Takes topk_ids, topk_weights and expert_map, and returns the tensors of `empty_sorted`."""
    quantisers: Sequence[Launch]
    """One launch for each stage's input, which returns the quantised values and their scales.
    The sequence is empty if the layer is not quantised."""


class TwoStageMoe(Family[Moe]):
    """Combines two stage kernels and their glue into one candidate for a whole MoE layer.

    The candidate's name is `FIRST+SECOND`, where `+` is `JOINT`. Its `split_k` is stage 1's. Most
    methods split the candidate with `parts`, and ask the stages' family about each half.
    """

    problem_type = Moe

    def __init__(self, stages: GeneratedFamily[MoeStage]) -> None:
        """Takes the family of the two GEMM stages.

        Its kernels must have a `block_m` parameter, and it must reject any kernel whose `block_m`
        differs from the `MoeStage`'s.
        """
        self.stages = stages

    @abstractmethod
    def glue_recipes(self, first: MoeStage, device: Device) -> Sequence[Recipe]:
        """Returns what to compile for the glue of the layer whose stage 1 is `first`."""

    @abstractmethod
    def load_glue(self, first: MoeStage, gpu: "Gpu", builds: Sequence[Build]) -> Glue:
        """Returns the glue's launches, given the builds of `glue_recipes`."""

    def serves(self, problem: Moe, device: Device) -> bool:
        return self.stages.serves(_any_block_m(problem, stage=1), device)

    def owns(self, problem: Moe, kernel: str) -> bool:
        """Returns whether `kernel` is the joined names of two of this family's stage kernels."""
        names = kernel.split(JOINT)
        return len(names) == 2 and all(
            self.stages.owns(_any_block_m(problem, stage), name)
            for stage, name in enumerate(names, 1)
        )

    def parts(self, problem: Moe, candidate: Candidate) -> list[tuple[MoeStage, Candidate]]:
        """Returns the problem and the candidate of each of the layer's two stages."""
        names = candidate.kernel.split(JOINT)
        first = candidate._replace(kernel=names[0])  # keeps the candidate's `split_k`
        second = Candidate(self.backend, names[1])
        block_m = self.stages.parameters(_any_block_m(problem, stage=1), first).block_m
        return [
            (problem.stage_problem(1, block_m), first),
            (problem.stage_problem(2, block_m), second),
        ]

    def join(
        self, problem: Moe, plan: Sequence[Problem], winners: Sequence[Candidate]
    ) -> Candidate:
        """Returns the layer's candidate that runs `winners`, which has a kernel for each stage."""
        return winners[0]._replace(kernel=JOINT.join(winner.kernel for winner in winners))

    def rank(self, problem: Moe, device: Device, space: Space, limit: int | None) -> Ranking:
        """Returns `limit` promising pairs of stage kernels, sorted by the layer's estimate.

        Without a limit, it returns the best pair for each `block_m`. A race searches the stages
        one by one, and so never needs all pairs.
        """
        entries, valid_count, rejected = [], 0, Counter[str]()
        glue_us = self.glue_us(problem, device)
        for plan, (ranking1, ranking2) in self._ranked_plans(problem, device, space, limit or 1):
            valid_count += ranking1.valid + ranking2.valid
            rejected += ranking1.rejected + ranking2.rejected
            # Pair the best kernels of both stages, then the second best, and so on.
            for entry1, entry2 in zip(ranking1.entries, ranking2.entries, strict=False):
                candidate = self.join(problem, plan, [entry1.candidate, entry2.candidate])
                entries.append(Ranked(candidate, glue_us + entry1.estimate_us + entry2.estimate_us))
        entries.sort(key=lambda entry: entry.estimate_us)
        return Ranking(entries[:limit], valid_count, rejected)

    def stage_plans(self, problem: Moe, device: Device, space: Space) -> list[tuple[Problem, ...]]:
        """Returns the plans that have a kernel for both stages, with the lowest estimate first."""
        plan_us: dict[tuple[Problem, ...], float] = {}
        for plan, (ranking1, ranking2) in self._ranked_plans(problem, device, space, limit=1):
            if ranking1.entries and ranking2.entries:
                plan_us[plan] = ranking1.entries[0].estimate_us + ranking2.entries[0].estimate_us
        return sorted(plan_us, key=lambda plan: plan_us[plan])

    def why_invalid(self, problem: Moe, device: Device, candidate: Candidate) -> str | None:
        """Returns why one of the stages' kernels cannot run the layer, or None if both can."""
        for stage, kernel in self.parts(problem, candidate):
            if reason := self.stages.why_invalid(stage, device, kernel):
                return reason
        return None

    def recipes(self, problem: Moe, device: Device, candidate: Candidate) -> Sequence[Recipe]:
        (first_stage, first_kernel), (second_stage, second_kernel) = self.parts(problem, candidate)
        return [
            *self.stages.recipes(first_stage, device, first_kernel),
            *self.stages.recipes(second_stage, device, second_kernel),
            *self.glue_recipes(first_stage, device),
        ]

    def load(
        self, problem: Moe, gpu: "Gpu", candidate: Candidate, builds: Sequence[Build]
    ) -> Launch:
        """Returns a function that runs the five steps, and allocates its tensors with `empty`."""
        # `builds` follows the order of `recipes`: stage 1, stage 2, and then the glue.
        parts = self.parts(problem, candidate)
        stage_launches = []
        for stage, kernel in parts:
            count = len(self.stages.recipes(stage, gpu.device, kernel))
            stage_launches.append(self.stages.load(stage, gpu, kernel, builds[:count]))
            builds = builds[count:]
        run_stage1, run_stage2 = stage_launches
        first_stage, _ = parts[0]
        sort, quantisers = self.load_glue(first_stage, gpu, builds)
        quantise_x, quantise_hidden = quantisers or (_no_quantise, _no_quantise)

        def launch(empty: Any, x: Any, w1: Any, w2: Any, weights: Any, ids: Any, *rest: Any) -> Any:
            # `ids` are each token's top-k experts, and `weights` are their routing weights.
            w1_scale, w2_scale, expert_map = rest
            routing = sort(empty, ids, weights, expert_map)
            hidden = run_stage1(empty, *quantise_x(empty, x), w1, w1_scale, *routing)
            return run_stage2(empty, *quantise_hidden(empty, hidden), w2, w2_scale, *routing)

        return launch

    def tile_columns(self, problem: Moe, candidate: Candidate) -> dict[str, int]:
        """Returns both stages' tile sizes, under names such as `MPerBlock1` and `MPerBlock2`."""
        return {
            f"{name}{stage.stage}": size
            for stage, kernel in self.parts(problem, candidate)
            for name, size in self.stages.tile_columns(stage, kernel).items()
        }

    def axis_names(self) -> Collection[str]:
        """Returns the names of the kernel parameters that `--space` can set."""
        return self.stages.axis_names()

    def expected_us(self, problem: Moe, device: Device, candidate: Candidate) -> float:
        """Returns the cost model's time for the glue and both stages."""
        parts = self.parts(problem, candidate)
        stages_us = sum(self.stages.expected_us(stage, device, kernel) for stage, kernel in parts)
        return self.glue_us(problem, device) + stages_us

    def is_deterministic(self, problem: Moe, candidate: Candidate) -> bool:
        parts = self.parts(problem, candidate)
        return all(self.stages.is_deterministic(stage, kernel) for stage, kernel in parts)

    def roundings(self, problem: Moe, candidate: Candidate) -> int:
        """Returns how often the layer's output is rounded. Only stage 2 writes that output."""
        _, (second_stage, second_kernel) = self.parts(problem, candidate)
        return self.stages.roundings(second_stage, second_kernel)

    def glue_us(self, problem: Moe, device: Device) -> float:
        """Estimates the time of the sort's launch, and of each quantiser's launch and traffic."""
        cost_model = self.stages.coefficients
        if not problem.scheme.is_scaled:
            return cost_model.launch_us  # nothing is quantised, so only the sort runs
        # The quantisers handle each token's input, and its `topk` results of stage 1.
        values = problem.tokens * (problem.model_dim + problem.topk * problem.inter_dim)
        # Each value is read in `out_dtype`, and written in the quantised `dtype`.
        traffic_bytes = values * (dtypes.BYTES[problem.out_dtype] + dtypes.BYTES[problem.dtype])
        traffic_us = traffic_bytes / (cost_model.memory_share * device.bytes_per_us)
        return 3 * cost_model.launch_us + traffic_us  # the sort and the two quantisers

    def _ranked_plans(
        self, problem: Moe, device: Device, space: Space, limit: int
    ) -> list[tuple[tuple[MoeStage, ...], list[Ranking]]]:
        """Returns the plan for each `block_m` of the space, with the rankings of its two stages."""
        kernels, _ = self.stages.kernels(_any_block_m(problem, stage=1), device, space)
        # If no kernel is valid, a placeholder `block_m` of 1 is ranked, only to collect the reasons
        # why the kernels were rejected.
        block_ms = sorted(set(kernels.block_m.tolist())) or [1]
        ranked_plans: list[tuple[tuple[MoeStage, ...], list[Ranking]]] = []
        for block_m in block_ms:
            plan = (problem.stage_problem(1, block_m), problem.stage_problem(2, block_m))
            rankings = [self.stages.rank(stage, device, space, limit) for stage in plan]
            ranked_plans.append((plan, rankings))
        return ranked_plans


def empty_sorted(empty: Any, first: MoeStage) -> tuple[Any, ...]:
    """Allocates the tensors that the sort fills. They are the fields of `moe_workload.Sorted`."""
    import torch

    rows = (first.max_blocks * first.block_m,)
    return (
        empty(rows, dtype=torch.int32),  # each sorted row's token and top-k slot
        empty(rows, dtype=torch.float32),  # each sorted row's routing weight
        empty((first.max_blocks,), dtype=torch.int32),  # each block's expert
        empty((2,), dtype=torch.int32),  # the counts of rows in use and of tokens
        empty((first.tokens, first.topk), dtype=torch.int32),  # 1 if the expert is on this GPU
    )


def can_generate_for(problem: Moe) -> bool:
    """Returns whether tune can generate kernels for the layer.

    Tables that were imported from a library also describe other layers, such as those with a bias,
    or those that apply the routing weights in stage 1 (`weight_first`).
    """
    return (
        problem.gated
        and not (problem.weight_first or problem.bias)
        and problem.activation in ("silu", "gelu")
        and (problem.scheme.is_scaled or problem.out_dtype == problem.dtype)
    )


def _any_block_m(problem: Moe, stage: int) -> MoeStage:
    """Returns a stage with a placeholder `block_m`, for questions that do not depend on it."""
    return problem.stage_problem(stage, block_m=1)


def _no_quantise(empty: Any, values: Any) -> tuple[Any, None]:
    """Replaces a quantiser in a layer that is not quantised, and so has no scales."""
    return values, None
