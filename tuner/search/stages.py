"""Tunes each stage of a multi-stage kernel separately, such as the two GEMMs of a MoE layer.

Two stages with m and n candidates then cost m + n timings, not m * n. A plan is one way to cut the
problem into stages; for MoE there is a plan for each `block_m`, which both stages must share. The
race that tunes a shape uses `Stages` to assemble whole-layer candidates from the stages' winners.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from tuner.kernels import registry
from tuner.kernels.candidate import Candidate
from tuner.kernels.family import Family, Ranked, Staged
from tuner.kernels.space import Space
from tuner.ops.problem import Problem
from tuner.search.screening import Contest, GpuContext, Screening

PoolOf = Callable[[Family[Any], Problem], list[Ranked]]
"""Given a family and a stage, returns the pool: the ranked kernels that one consumer can run."""


class _Fastest(NamedTuple):
    """The fastest kernel of a stage. If none passed, it is None and the time is infinite."""

    time_us: float
    candidate: Candidate | None


class Stages:
    """Screens (briefly times) one shape's stages. All consumers of the shape share the timings.

    A `Screening` builds, checks and times the candidates of one problem, and keeps the results.
    `whole_shape` is the whole layer's screening, and each stage gets another with the same log.
    """

    def __init__(self, gpu: GpuContext, whole_shape: Screening) -> None:
        self._gpu, self._whole_shape = gpu, whole_shape
        self._screenings: dict[Problem, Screening] = {}

    @property
    def screenings(self) -> list[Screening]:
        return list(self._screenings.values())

    def join(self, family: Family[Any], space: Space, pool_of: PoolOf) -> list[Candidate]:
        """Returns whole candidates, each made of the fastest kernel for every stage of a plan.

        The first pass times a few kernels for each of the best-ranked plans. The second pass times
        more kernels, for the fastest plan only. An exhaustive run takes every plan through both.
        """
        assert isinstance(family, Staged)
        settings, problem = self._gpu.request.settings, self._whole_shape.problem
        is_exhaustive = self._gpu.request.is_exhaustive
        plans = family.stage_plans(problem, self._gpu.bench.card.device, space)
        if not is_exhaustive:
            plans = plans[: settings.stage_plans]

        # A plan's time is the sum of its stages' best times, and is infinite if a stage failed.
        plan_us = {}
        for plan in plans:
            fastest_of_stages = [
                self._search(family, stage, pool_of, max_timed=settings.timed_at_a_glance)
                for stage in plan
            ]
            plan_us[plan] = sum(fastest.time_us for fastest in fastest_of_stages)
        working_plans = [plan for plan, time_us in plan_us.items() if time_us < math.inf]
        working_plans.sort(key=lambda plan: plan_us[plan])
        chosen_plans = working_plans if is_exhaustive else working_plans[:1]

        whole_candidates = []
        for plan in chosen_plans:
            stage_winners = []
            for stage in plan:
                fastest = self._search(family, stage, pool_of, max_timed=settings.timed_in_a_stage)
                if fastest.candidate:
                    stage_winners.append(fastest.candidate)
            whole_candidates.append(family.join(problem, plan, stage_winners))
        return whole_candidates

    def _search(
        self, layer_family: Family[Any], stage: Problem, pool_of: PoolOf, max_timed: int
    ) -> _Fastest:
        """Times up to `max_timed` kernels from each of a stage's pools, and returns the fastest."""
        if stage not in self._screenings:
            self._screenings[stage] = self._whole_shape.of_stage(stage)
        screening = self._screenings[stage]
        # A stage has families of its own. Those that belong to the layer's family have its backend
        # and its role (searched kernels, or a library's default).
        device = self._gpu.bench.card.device
        pools = {
            family: pool_of(family, stage)
            for family in registry.families_for(stage, device, [layer_family.backend])
            if family.role is layer_family.role
        }
        eligible = {entry.candidate for pool in pools.values() for entry in pool}
        # The screening is shared, so it may have results from an earlier call or another consumer.
        # As seeds, those candidates take part in this search without being timed again.
        already_tried = [candidate for candidate in screening.verdicts if candidate in eligible]
        try:
            screening.search(Contest(pools, max_timed, seeds=already_tried))
        finally:
            screening.release()  # frees the stage's tensors on the GPU
        for candidate, time_us in screening.timings().items():  # fastest first
            if candidate in eligible:
                return _Fastest(time_us, candidate)
        return _Fastest(math.inf, None)
