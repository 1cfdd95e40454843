"""Tunes each stage of a multi-stage kernel separately, such as the two GEMMs of a MoE layer.

Two stages with m and n candidates then cost m + n timings, not m * n. A plan is one way to cut the
problem into stages; for MoE there is a plan for each `block_m`, which both stages must share. The
race that tunes a shape uses `Stages` to assemble whole-layer candidates from the stages' winners.
"""

import math
from collections.abc import Callable
from typing import Any

from tuner.kernels import registry
from tuner.kernels.candidate import Candidate
from tuner.kernels.family import Family, Ranked, Staged
from tuner.kernels.space import Space
from tuner.ops.problem import Problem
from tuner.search.screening import Contest, GpuContext, Screening

PoolOf = Callable[[Family[Any], Problem], list[Ranked]]
"""Returns the candidates of a family that one consumer may choose from for a stage."""


class Stages:
    """Screens (briefly times) one shape's stages. All consumers of the shape share the timings."""

    def __init__(self, gpu: GpuContext, whole_shape: Screening) -> None:
        self._gpu, self._whole_shape = gpu, whole_shape
        self._screenings: dict[Problem, Screening] = {}

    @property
    def screenings(self) -> list[Screening]:
        return list(self._screenings.values())

    def join(self, family: Family[Any], space: Space, pool_of: PoolOf) -> list[Candidate]:
        """Returns whole candidates, each made of the fastest kernel for every stage of a plan.

        A few kernels are timed for each of the best-ranked plans, and only the fastest plan is
        searched further. An exhaustive run searches every plan.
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
            stage_times_us = []
            for stage in plan:
                time_us, _ = self._search(family, stage, pool_of, settings.timed_at_a_glance)
                stage_times_us.append(time_us)
            plan_us[plan] = sum(stage_times_us)
        working_plans = [plan for plan, time_us in plan_us.items() if time_us < math.inf]
        working_plans.sort(key=lambda plan: plan_us[plan])
        chosen_plans = working_plans if is_exhaustive else working_plans[:1]

        whole_candidates = []
        for plan in chosen_plans:
            stage_winners = []
            for stage in plan:
                _, winner = self._search(family, stage, pool_of, settings.timed_in_a_stage)
                if winner:
                    stage_winners.append(winner)
            whole_candidates.append(family.join(problem, plan, stage_winners))
        return whole_candidates

    def _search(
        self, family: Family[Any], stage: Problem, pool_of: PoolOf, max_timed: int
    ) -> tuple[float, Candidate | None]:
        """Times up to `max_timed` kernels of a stage, and returns the best time with its kernel.

        If no kernel passes, the time is infinite and the kernel is None.
        """
        if stage not in self._screenings:
            self._screenings[stage] = self._whole_shape.of_stage(stage)
        screening = self._screenings[stage]
        stage_families = registry.families_for(stage, self._gpu.bench.card.device, [family.backend])
        pools = {f: pool_of(f, stage) for f in stage_families if f.role is family.role}
        eligible = {entry.candidate for pool in pools.values() for entry in pool}
        # The screening is shared, so it may have results from an earlier call or another consumer.
        # As seeds, those candidates take part in this search without being timed again.
        already_tried = [candidate for candidate in screening.verdicts if candidate in eligible]
        try:
            screening.search(Contest(pools, max_timed, seeds=already_tried))
        finally:
            screening.release()
        for candidate, time_us in screening.timings().items():  # fastest first
            if candidate in eligible:
                return time_us, candidate
        return math.inf, None
