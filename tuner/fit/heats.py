"""A contest as the cost model sees it: the tiling of each kernel that took part."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from tuner.devices import Device
from tuner.fit.contests import Contest
from tuner.kernels import cost
from tuner.kernels.grid import apply_rules
from tuner.kernels.space import Space

# Kernels slower than this, against the best of a sweep, teach nothing about winners.
SLOWEST = 2
CHALLENGERS = 8


class Heat(NamedTuple):
    contest: Contest
    tiling: cost.Tiling
    times_us: Any
    """Infinite where a kernel is only known to have lost, and NaN where it never ran."""


def heats_of(contests: Sequence[Contest], listed: Iterable[str]) -> list[Heat]:
    """A lone winner has beaten the `listed` kernels, and those that win elsewhere on its device."""
    winners: dict[Device, set[str]] = defaultdict(lambda: set(listed))
    for contest in contests:
        winners[contest.device].add(contest.winner.kernel)
    rivals = {device: Space(kernels=tuple(sorted(names))) for device, names in winners.items()}
    heats = (_swept(c) if len(c.times_us) > 1 else _won(c, rivals[c.device]) for c in contests)
    return [heat for heat in heats if np.isfinite(heat.times_us).any()]


def challenged(contest: Contest, coefficients: cost.Coefficients) -> Heat:
    """The winner against what the coefficients like best in the whole generated space."""
    family, problem, winner = (
        contest.family.with_model(coefficients),
        contest.problem,
        contest.winner,
    )
    space = Space(axes={"split_k": (winner.split_k,)})
    leaders = family.rank(problem, contest.device, space, CHALLENGERS).entries
    others = [entry.candidate for entry in leaders if entry.candidate != winner]
    tiling = family.tiling(family.grid_of(problem, [winner, *others]), problem, contest.device)
    return Heat(contest, tiling, np.r_[contest.times_us[winner], np.full(len(others), np.nan)])


def _swept(contest: Contest) -> Heat:
    limit_us = SLOWEST * contest.times_us[contest.winner]
    close = {kernel: time_us for kernel, time_us in contest.times_us.items() if time_us < limit_us}
    k = contest.family.grid_of(contest.problem, list(close))
    return _valid_part(contest, k, np.array(list(close.values())))


def _won(contest: Contest, rivals: Space) -> Heat:
    """The rivals take the winner's split count: a table does not say which others were tried."""
    family, problem, winner = contest.family, contest.problem, contest.winner
    k, _ = family.kernels(problem, contest.device, rivals)
    parameters = vars(family.parameters(problem, winner))
    is_winner = np.all([column == parameters[name] for name, column in k.columns.items()], axis=0)
    times_us = np.where(is_winner, contest.times_us[winner], np.inf)
    return _valid_part(contest, k.assign(split_k=winner.split_k), times_us)


def _valid_part(contest: Contest, k: Any, times_us: Any) -> Heat:
    family, problem, device = contest.family, contest.problem, contest.device
    valid, _ = apply_rules(family.shape_rules(k, problem, device), (len(k),))
    return Heat(contest, family.tiling(k[valid], problem, device), times_us[valid])
