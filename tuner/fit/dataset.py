"""Heats as flat arrays, with one place for each kernel of each heat."""

import dataclasses
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from tuner.devices import Device
from tuner.fit.heats import Heat
from tuner.kernels import cost

_ARRAYS = [f.name for f in dataclasses.fields(cost.Tiling) if f.name not in ("dtype", "traits")]


class Dataset:
    def __init__(self, heats: Iterable[Heat]) -> None:
        groups: dict[tuple[Device, str, object], list[Heat]] = defaultdict(list)
        for heat in heats:
            groups[heat.contest.device, heat.tiling.dtype, heat.contest.family].append(heat)
        self._parts = [(device, _joined(members)) for (device, *_), members in groups.items()]
        times = [heat.times_us for members in groups.values() for heat in members]
        self.sizes = np.array([len(known) for known in times])
        self.log_times = np.log(np.concatenate(times))
        self._starts = np.cumsum(self.sizes) - self.sizes

    def log_analytic(self, c: cost.Coefficients) -> Any:
        times = [cost.parts(t, device, c).total_us(c.overlap) for device, t in self._parts]
        return np.log(np.concatenate(times))

    def features(self, c: cost.Coefficients) -> dict[str, Any]:
        parts = [cost.analyse(tiling, device, c) for device, tiling in self._parts]
        names = dict.fromkeys(name for _, found in parts for name in found)
        return {
            name: _column((found.get(name, 0), len(times)) for times, found in parts)
            for name in names
        }

    def each(self, reduction: np.ufunc, values: Any) -> Any:
        """The reduction over each heat, repeated for each of its kernels."""
        return np.repeat(reduction.reduceat(values, self._starts), self.sizes)


def _joined(heats: Sequence[Heat]) -> cost.Tiling:
    tilings = [(heat.tiling, len(heat.times_us)) for heat in heats]
    first = heats[0].tiling
    return cost.Tiling(
        dtype=first.dtype,
        traits={name: _column((t.traits[name], n) for t, n in tilings) for name in first.traits},
        **{name: _column((getattr(t, name), n) for t, n in tilings) for name in _ARRAYS},
    )


def _column(pieces: Iterable[tuple[Any, int]]) -> Any:
    """Each piece is an array or a number, and its length."""
    arrays = [value if np.ndim(value) else np.full(length, value) for value, length in pieces]
    return np.concatenate(arrays, dtype=float)
