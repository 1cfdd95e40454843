"""Tunes each stage of a multi-stage kernel, such as a MoE layer, on its own.

Two stages with m and n candidates then cost m + n timings, not m * n.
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
    """The screenings of one shape's stages, which all consumers of a race share."""

    def __init__(self, gpu: GpuContext, whole: Screening) -> None:
        self._gpu, self._whole = gpu, whole
        self._screenings: dict[Problem, Screening] = {}

    @property
    def screenings(self) -> list[Screening]:
        return list(self._screenings.values())

    def join(self, family: Family[Any], space: Space, pool_of: PoolOf) -> list[Candidate]:
        """Returns whole candidates, each made of the fastest kernel for every stage of a plan.

        A plan is one way to cut the problem into stages, such as one `block_m`. The best-ranked
        plans are timed briefly, and only the fastest is searched further. An exhaustive run
        searches all of them.
        """
        assert isinstance(family, Staged)
        settings, problem = self._gpu.request.settings, self._whole.problem
        is_exhaustive = self._gpu.request.is_exhaustive
        plans = family.stage_plans(problem, self._gpu.bench.card.device, space)
        times_us = {}
        for plan in plans if is_exhaustive else plans[: settings.stage_plans]:
            glances = [self._search(family, s, pool_of, settings.timed_at_a_glance) for s in plan]
            times_us[plan] = sum(time_us for time_us, _ in glances)
        working = sorted((p for p in times_us if times_us[p] < math.inf), key=times_us.__getitem__)
        joined = []
        for plan in working if is_exhaustive else working[:1]:
            bests = [self._search(family, s, pool_of, settings.timed_in_a_stage) for s in plan]
            joined.append(family.join(problem, plan, [winner for _, winner in bests if winner]))
        return joined

    def _search(
        self, family: Family[Any], stage: Problem, pool_of: PoolOf, max_timed: int
    ) -> tuple[float, Candidate | None]:
        """Times up to `max_timed` kernels of a stage, and returns the best time with its kernel."""
        if stage not in self._screenings:
            self._screenings[stage] = self._whole.of_stage(stage)
        screening = self._screenings[stage]
        serving = registry.families_for(stage, self._gpu.bench.card.device, [family.backend])
        pools = {f: pool_of(f, stage) for f in serving if f.role is family.role}
        listed = {entry.candidate for pool in pools.values() for entry in pool}
        known = [candidate for candidate in screening.verdicts if candidate in listed]
        try:
            screening.search(Contest(pools, max_timed, known))
        finally:
            screening.release()
        timings = ((time_us, c) for c, time_us in screening.timings().items() if c in listed)
        return next(timings, (math.inf, None))
