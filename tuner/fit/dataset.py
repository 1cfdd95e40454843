"""Contests as flat arrays, with one place for each kernel of each contest."""

import dataclasses
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

from tuner.backends import cost
from tuner.backends.candidate import Candidate
from tuner.backends.generated import GeneratedFamily
from tuner.backends.grid import Grid, apply_rules
from tuner.devices import Device
from tuner.fit.contests import Contest

_ARRAYS = [f.name for f in dataclasses.fields(cost.Tiling) if f.name not in ("dtype", "traits")]


class Dataset:
    """A lone winner is taken to have beaten every candidate that wins elsewhere on its device."""

    def __init__(self, family: GeneratedFamily[Any], contests: Sequence[Contest]) -> None:
        winners: dict[Device, dict[Candidate, None]] = defaultdict(dict)
        groups: dict[tuple[Device, str], list[Contest]] = defaultdict(list)
        for contest in contests:
            winners[contest.device][min(contest.times_us, key=contest.times_us.__getitem__)] = None
            groups[contest.device, contest.problem.dtype].append(contest)
        self._parts: list[tuple[Device, cost.Tiling]] = []
        times = []
        for (device, _), members in groups.items():
            field = list(winners[device])
            grid = family.grid_of(members[0].problem, field)
            entered = [_enter(family, contest, field, grid) for contest in members]
            entered = [(tiling, known) for tiling, known in entered if np.isfinite(known).any()]
            if entered:
                times += [known for _, known in entered]
                self._parts.append((device, _joined(entered)))
        self.sizes = np.array([len(known) for known in times], dtype=int)
        self.starts = np.cumsum(self.sizes) - self.sizes
        self.log_times = np.log(np.concatenate(times or [[]]))
        """Infinite where a kernel is only known to have lost."""

    def log_analytic(self, coefficients: cost.Coefficients) -> Any:
        parts = [cost.analytic_us(tiling, device, coefficients) for device, tiling in self._parts]
        return np.log(np.concatenate(parts))

    def features(self) -> dict[str, Any]:
        parts = [cost.features(tiling, device) for device, tiling in self._parts]
        return {
            name: np.concatenate([part[name] for part in parts]).astype(float) for name in parts[0]
        }

    def each(self, reduction: np.ufunc, values: Any) -> Any:
        """The reduction over each contest, repeated for each of its kernels."""
        return np.repeat(reduction.reduceat(values, self.starts), self.sizes)


def _enter(
    family: GeneratedFamily[Any], contest: Contest, field: list[Candidate], grid: Grid
) -> tuple[cost.Tiling, Any]:
    problem, device = contest.problem, contest.device
    if len(contest.times_us) > 1:
        field = list(contest.times_us)
        grid = family.grid_of(problem, field)
    valid, _ = apply_rules(family.shape_rules(grid, problem, device), (len(field),))
    known = np.array([contest.times_us.get(candidate, np.inf) for candidate in field])
    return family.tiling(grid[valid], problem, device), known[valid]


def _joined(entered: Sequence[tuple[cost.Tiling, Any]]) -> cost.Tiling:
    def column(values: Any) -> Any:
        pairs = zip(values, entered, strict=True)
        return np.concatenate([np.broadcast_to(value, len(known)) for value, (_, known) in pairs])

    first = entered[0][0]
    return cost.Tiling(
        dtype=first.dtype,
        traits={name: column(t.traits[name] for t, _ in entered) for name in first.traits},
        **{name: column(getattr(t, name) for t, _ in entered) for name in _ARRAYS},
    )
