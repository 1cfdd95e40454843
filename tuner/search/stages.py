"""Tunes each stage of a problem alone, so that the search costs a sum and not a product."""

import math
from collections.abc import Sequence
from typing import Any

from tuner.kernels import registry
from tuner.kernels.candidate import Candidate
from tuner.kernels.family import Family
from tuner.kernels.space import Space
from tuner.ops.problem import Problem
from tuner.search import strategy
from tuner.search.journal import Entry
from tuner.search.screening import Screening, Track

# The model barely tells the best plans apart, so a glance at each picks the one to search.
PLANS = 2
TIMED_AT_A_GLANCE = 2
TIMED_IN_ALL = 6


def tune_stages(
    track: Track,
    problem: Problem,
    family: Family[Any],
    plans: Sequence[Sequence[Problem]],
    space: Space,
    priority: float,
) -> tuple[list[Candidate], list[Entry]]:
    """The joined winners of the best plans, and what was tried on the way."""
    device = track.bench.card.device
    plans = plans[: None if track.exhaustive else PLANS]
    screenings = [[Screening(track, stage, priority) for stage in plan] for plan in plans]

    def search(plan: Sequence[Screening], max_timed: int) -> float:
        limit = None if track.exhaustive else strategy.POOL
        for stage in plan:
            families = registry.families_for(stage.problem, device, [family.backend])
            pools = {f: f.rank(stage.problem, device, space, limit).entries for f in families}
            try:
                stage.search(pools, max_timed)
            finally:
                stage.release()
        return sum(stage.ranked()[0][0] if stage.passed else math.inf for stage in plan)

    glances = [(search(plan, TIMED_AT_A_GLANCE), place) for place, plan in enumerate(screenings)]
    working = [screenings[place] for time_us, place in sorted(glances) if time_us < math.inf]
    joined = []
    for plan in working if track.exhaustive else working[:1]:
        search(plan, TIMED_IN_ALL)
        winners = [stage.ranked()[0][1] for stage in plan]
        joined.append(family.join(problem, [stage.problem for stage in plan], winners))
    stages = (stage for plan in screenings for stage in plan)
    return joined, [e._replace(phase=f"stage {s.problem}") for s in stages for e in s.entries]
