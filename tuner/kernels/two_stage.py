"""Runs a MoE layer in five steps: sort, quantise, stage 1, quantise, stage 2.

A backend provides the two GEMM stages, and the sort and quantise kernels, which we call glue.
"""

from abc import abstractmethod
from collections import Counter
from collections.abc import Callable, Collection, Sequence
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
    """Takes topk_ids, topk_weights and expert_map, and gives the fields of `Sorted`."""
    quantisers: Sequence[Launch]
    """One launch for each stage's input. It takes the values, and gives them with their scales."""


class TwoStageMoe(Family[Moe]):
    """Combines two stage kernels and their glue into one candidate for a whole MoE layer.

    The candidate's name joins the names of its stages, and its `split_k` is the first stage's.
    """

    problem_type = Moe

    def __init__(self, stages: GeneratedFamily[MoeStage]) -> None:
        """Takes the family of the two GEMM stages.

        That family must have a `block_m` axis, and must reject any kernel whose `block_m` differs
        from the `MoeStage`'s.
        """
        self.stages = stages

    @abstractmethod
    def glue_recipes(self, first: MoeStage, device: Device) -> Sequence[Recipe]: ...

    @abstractmethod
    def load_glue(self, first: MoeStage, gpu: "Gpu", builds: Sequence[Build]) -> Glue: ...

    def serves(self, problem: Moe, device: Device) -> bool:
        return self.stages.serves(problem.stage_problem(1, 1), device)

    def owns(self, problem: Moe, kernel: str) -> bool:
        names = kernel.split(JOINT)
        return len(names) == 2 and all(
            self.stages.owns(problem.stage_problem(stage, 1), name)
            for stage, name in enumerate(names, 1)
        )

    def parts(self, problem: Moe, candidate: Candidate) -> list[tuple[MoeStage, Candidate]]:
        """Returns the problem and the candidate of each of the layer's two stages."""
        names = candidate.kernel.split(JOINT)
        first, second = candidate._replace(kernel=names[0]), Candidate(self.backend, names[1])
        block_m = self.stages.parameters(problem.stage_problem(1, 1), first).block_m
        return [
            (problem.stage_problem(1, block_m), first),
            (problem.stage_problem(2, block_m), second),
        ]

    def join(
        self, problem: Moe, plan: Sequence[Problem], winners: Sequence[Candidate]
    ) -> Candidate:
        return winners[0]._replace(kernel=JOINT.join(winner.kernel for winner in winners))

    def rank(self, problem: Moe, device: Device, space: Space, limit: int | None) -> Ranking:
        entries, valid, rejected = [], 0, Counter[str]()
        glue_us = self.glue_us(problem, device)
        for plan, (first, second) in self._ranked_plans(problem, device, space, limit or 1):
            valid += first.valid + second.valid
            rejected += first.rejected + second.rejected
            for one, two in zip(first.entries, second.entries, strict=False):
                candidate = self.join(problem, plan, [one.candidate, two.candidate])
                entries.append(Ranked(candidate, glue_us + one.estimate_us + two.estimate_us))
        return Ranking(sorted(entries, key=lambda e: e.estimate_us)[:limit], valid, rejected)

    def stage_plans(self, problem: Moe, device: Device, space: Space) -> list[tuple[Problem, ...]]:
        costs: dict[tuple[Problem, ...], float] = {
            plan: sum(ranking.entries[0].estimate_us for ranking in rankings)
            for plan, rankings in self._ranked_plans(problem, device, space, 1)
            if all(ranking.entries for ranking in rankings)
        }
        return sorted(costs, key=costs.__getitem__)

    def objection(self, problem: Moe, device: Device, candidate: Candidate) -> str | None:
        parts = self.parts(problem, candidate)
        return next(filter(None, (self.stages.objection(p, device, c) for p, c in parts)), None)

    def recipes(self, problem: Moe, device: Device, candidate: Candidate) -> Sequence[Recipe]:
        parts = self.parts(problem, candidate)
        stages = [recipe for p, c in parts for recipe in self.stages.recipes(p, device, c)]
        return [*stages, *self.glue_recipes(parts[0][0], device)]

    def load(
        self, problem: Moe, gpu: "Gpu", candidate: Candidate, builds: Sequence[Build]
    ) -> Launch:
        parts, stages = self.parts(problem, candidate), []
        for stage, kernel in parts:
            count = len(self.stages.recipes(stage, gpu.device, kernel))
            stages.append(self.stages.load(stage, gpu, kernel, builds[:count]))
            builds = builds[count:]
        first, second = stages
        sort, quantisers = self.load_glue(parts[0][0], gpu, builds)
        quantise_x, quantise_inter = quantisers or (_as_is, _as_is)

        def launch(empty: Any, x: Any, w1: Any, w2: Any, weights: Any, ids: Any, *rest: Any) -> Any:
            w1_scale, w2_scale, expert_map = rest
            routed = sort(empty, ids, weights, expert_map)
            inter = first(empty, *quantise_x(empty, x), w1, w1_scale, *routed)
            return second(empty, *quantise_inter(empty, inter), w2, w2_scale, *routed)

        return launch

    def tile_columns(self, problem: Moe, candidate: Candidate) -> dict[str, int]:
        """Returns both stages' columns. Each name ends in the number of its stage."""
        return {
            f"{name}{stage.stage}": size
            for stage, kernel in self.parts(problem, candidate)
            for name, size in self.stages.tile_columns(stage, kernel).items()
        }

    def axis_names(self) -> Collection[str]:
        return self.stages.axis_names()

    def expected_us(self, problem: Moe, device: Device, candidate: Candidate) -> float:
        stages = (self.stages.expected_us(p, device, c) for p, c in self.parts(problem, candidate))
        return self.glue_us(problem, device) + sum(stages)

    def is_deterministic(self, problem: Moe, candidate: Candidate) -> bool:
        return self._all(self.stages.is_deterministic, problem, candidate)

    def roundings(self, problem: Moe, candidate: Candidate) -> int:
        return self.stages.roundings(*self.parts(problem, candidate)[1])

    def _all(
        self, test: Callable[[MoeStage, Candidate], bool], problem: Moe, candidate: Candidate
    ) -> bool:
        return all(test(*part) for part in self.parts(problem, candidate))

    def glue_us(self, problem: Moe, device: Device) -> float:
        """Estimates the time of the sort's launch, and of each quantiser's launch and traffic."""
        p, c = problem, self.stages.coefficients
        if not p.scheme.is_scaled:
            return c.launch_us
        values = p.tokens * (p.model_dim + p.topk * p.inter_dim)
        traffic = values * (dtypes.BYTES[p.out_dtype] + dtypes.BYTES[p.dtype])
        return 3 * c.launch_us + traffic / (c.memory_share * device.bytes_per_us)

    def _ranked_plans(
        self, problem: Moe, device: Device, space: Space, limit: int
    ) -> list[tuple[tuple[MoeStage, ...], list[Ranking]]]:
        """Returns a pair of stages for each `block_m`, with each stage's ranking.

        Both stages need the same `block_m`, because they read the same sorted rows.
        """
        kernels, _ = self.stages.kernels(problem.stage_problem(1, 1), device, space)
        heights = sorted(set(kernels.block_m.tolist())) or [1]
        plans = [tuple(problem.stage_problem(stage, m) for stage in (1, 2)) for m in heights]
        return [(plan, [self.stages.rank(s, device, space, limit) for s in plan]) for plan in plans]


def empty_sorted(empty: Any, first: MoeStage) -> tuple[Any, ...]:
    """Returns the tensors of `Sorted`, for a sort to fill."""
    import torch

    rows = (first.max_blocks * first.block_m,)
    return (
        empty(rows, dtype=torch.int32),
        empty(rows, dtype=torch.float32),
        empty((first.max_blocks,), dtype=torch.int32),
        empty((2,), dtype=torch.int32),
        empty((first.tokens, first.topk), dtype=torch.int32),
    )


def is_standard(problem: Moe) -> bool:
    """Returns whether our families can build this layer. Imported tables also hold other kinds."""
    return (
        problem.gated
        and not (problem.weight_first or problem.bias)
        and problem.activation in ("silu", "gelu")
        and (problem.scheme.is_scaled or problem.out_dtype == problem.dtype)
    )


def _as_is(empty: Any, values: Any) -> tuple[Any, None]:
    return values, None
