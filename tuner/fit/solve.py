"""Finds coefficients under which the measured winners rank first, at about their measured times."""

import dataclasses
import itertools
from typing import Any

import numpy as np
from scipy.optimize import minimize

from tuner.backends.cost import Coefficients
from tuner.fit.dataset import Dataset

# Kernels whose logs of time are this close are nearly as likely to win.
TEMPERATURE = 0.04
# In a sweep, a kernel this much slower than the best counts a third as much.
INTEREST = 0.3
TIME_WEIGHT = 10
# These pull the physical constants toward where they started, and the terms toward zero.
PHYSICS_PULL = 0.02
TERM_PULL = 0.5
TERMS_AT_A_TIME = 4
ITERATIONS = 40
_PHYSICAL = [field.name for field in dataclasses.fields(Coefficients) if field.name != "traits"]


def fit(data: Dataset, start: Coefficients, products: int) -> Coefficients:
    """Fits every single feature, then adds the `products` of two that help the most."""
    features = {name: values for name, values in data.features().items() if np.ptp(values)}
    objective = _Objective(data, start)
    terms = dict(features)
    point = objective.minimise(np.zeros(len(_PHYSICAL)), terms)
    while len(terms) < len(features) + products:
        slope = objective.slope_at(point, terms)
        count = min(TERMS_AT_A_TIME, len(features) + products - len(terms))
        if not (added := _most_promising(data, features, terms, slope, count)):
            break
        terms |= added
        point = objective.minimise(point, terms)
    weights = {
        name: round(float(w), 4) for name, w in zip(terms, point[len(_PHYSICAL) :], strict=True)
    }
    constants = {
        n: float(f"{v:.4g}") for n, v in vars(objective.physics(point)).items() if n in _PHYSICAL
    }
    return Coefficients(**constants, traits=weights)


class _Objective:
    """A point is the log of each physical constant over its start, and then the terms' weights."""

    def __init__(self, data: Dataset, start: Coefficients) -> None:
        self._data = data
        self._start = start
        behind = data.log_times - data.each(np.minimum, data.log_times)
        self._wanted = self._shares(-behind / TEMPERATURE)
        self._interest = self._shares(-behind / INTEREST)
        self._log_times = np.where(np.isfinite(behind), data.log_times, 0)

    def physics(self, point: Any) -> Coefficients:
        scaled = zip(_PHYSICAL, np.exp(point[: len(_PHYSICAL)]), strict=True)
        values: dict[str, Any] = {name: getattr(self._start, name) * by for name, by in scaled}
        return dataclasses.replace(self._start, **values)

    def minimise(self, point: Any, terms: dict[str, Any]) -> Any:
        matrix, count = np.column_stack(list(terms.values())), len(_PHYSICAL)
        pull = np.r_[np.full(count, PHYSICS_PULL), np.full(len(terms), TERM_PULL)]
        # The terms move the loss far more than the constants do, which would stall the solver.
        unit = np.r_[np.ones(count), np.full(len(terms), 0.05)]

        def loss(scaled: Any) -> tuple[float, Any]:
            point = scaled * unit
            analytic = self._data.log_analytic(self.physics(point))
            value, slope = self._loss(analytic + matrix @ point[count:])
            nudged = (self.physics(point[:count] + 1e-5 * step) for step in np.eye(count))
            physical = [slope @ (self._data.log_analytic(c) - analytic) / 1e-5 for c in nudged]
            return value + pull @ point**2, (
                np.r_[physical, slope @ matrix] + 2 * pull * point
            ) * unit

        first = np.r_[point, np.zeros(len(unit) - len(point))] / unit
        bounds = [(-3, 3)] * count + [(None, None)] * len(terms)
        return (
            unit * minimize(loss, first, jac=True, bounds=bounds, options={"maxiter": ITERATIONS}).x
        )

    def slope_at(self, point: Any, terms: dict[str, Any]) -> tuple[Any, Any]:
        """The loss's slope at each kernel's estimate, and how much each kernel matters."""
        weights = point[len(_PHYSICAL) :]
        estimates = self._data.log_analytic(self.physics(point))
        estimates += np.column_stack(list(terms.values())) @ weights
        return self._loss(estimates)[1], self._shares(-estimates / TEMPERATURE) + self._interest

    def _loss(self, estimates: Any) -> tuple[float, Any]:
        data, contests = self._data, len(self._data.sizes)
        chances = self._shares(-estimates / TEMPERATURE)
        ranking = -self._wanted @ np.log(chances + 1e-300)
        errors = estimates - self._log_times
        # A shape's common error says little about its order, and tables come from many builds.
        common = data.each(np.add, self._interest * errors)
        apart = np.hypot(errors - common, 0.1)
        value = ranking + TIME_WEIGHT * self._interest @ apart + self._interest @ common**2
        pulls = TIME_WEIGHT * self._interest * (errors - common) / apart
        slope = (self._wanted - chances) / TEMPERATURE + 2 * self._interest * common
        slope += pulls - self._interest * data.each(np.add, pulls)
        return value / contests, slope / contests

    def _shares(self, scores: Any) -> Any:
        odds = np.exp(scores - self._data.each(np.maximum, scores))
        return odds / self._data.each(np.add, odds)


def _most_promising(
    data: Dataset,
    features: dict[str, Any],
    terms: dict[str, Any],
    slope: tuple[Any, Any],
    count: int,
) -> dict[str, Any]:
    """Products by the loss that each would remove alone, by a Newton step."""
    gradient, weight = slope
    total, gains = data.each(np.add, weight), {}
    for one, other in itertools.combinations_with_replacement(features, 2):
        product = features[one] * features[other]
        spread = weight @ (product - data.each(np.add, weight * product) / total) ** 2
        if f"{one}*{other}" not in terms and spread > 0:
            gains[one, other] = (gradient @ product) ** 2 / (spread / len(data.sizes) + 0.01)
    best = sorted(gains, key=gains.__getitem__, reverse=True)[:count]
    return {f"{one}*{other}": features[one] * features[other] for one, other in best}
