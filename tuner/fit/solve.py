"""Finds the analytic model's constants, and then the correction of what they leave."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from scipy.optimize import minimize

from tuner.fit.dataset import Dataset
from tuner.fit.loss import Loss
from tuner.kernels.cost import Coefficients

# These hold the numbers near the prior's, each with the weight of so many lone winners.
PHYSICS_PULL = 5.0
CORRECTION_PULL = 3.0
# The size of a usual term in the log of the time. The solver works in multiples of it.
TERM = 0.1
PHYSICS_ITERATIONS = 20
CORRECTION_ITERATIONS = 100
RESUMED_ITERATIONS = 30
_SPLIT_TERMS = ("split_us", "split_bytes_per_clock", "splits", "is_split")
_SHARES = ("memory_share", "compute_share")
_PHYSICAL = [field.name for field in dataclasses.fields(Coefficients) if field.type is float]


def fit_physics(data: Dataset, prior: Coefficients, most_share: float = 2) -> Coefficients:
    """The constants, and the penalties that the prior has, which stay penalties.

    A share over 1 of a datasheet rate stands for what the model leaves out, such as cache hits.
    """
    features, loss = data.features(prior), Loss(data)
    fixed = _uninformed(data, features)
    constants = {name: getattr(prior, name) for name in _PHYSICAL if name not in fixed}
    penalised = np.column_stack([features.get(name, 0 * features["one"]) for name in prior.traits])
    penalties, count = np.array(list(prior.traits.values())), len(constants)

    def values(logs: Any) -> dict[str, Any]:
        return dict(zip(constants, np.exp(logs) * list(constants.values()), strict=True))

    def log_analytic(logs: Any) -> Any:
        return data.log_analytic(dataclasses.replace(prior, **values(logs)))

    def objective(point: Any) -> tuple[float, Any]:
        analytic = log_analytic(point[:count])
        value, slope = loss(analytic + penalised @ (penalties + TERM * point[count:]))
        nudged = (log_analytic(point[:count] + 1e-5 * step) for step in np.eye(count))
        physical = [slope @ (other - analytic) / 1e-5 for other in nudged]
        return value, np.r_[physical, TERM * slope @ penalised]

    most = {name: np.log(most_share / constants[name]) for name in _SHARES}
    bounds = [(-2.0, most.get(name, 2.0)) for name in constants]
    bounds += [(-penalty / TERM, np.inf) for penalty in penalties]
    point = _minimise(objective, np.zeros(len(bounds)), PHYSICS_PULL, PHYSICS_ITERATIONS, bounds)
    rounded: dict[str, Any] = {n: float(f"{v:.4g}") for n, v in values(point[:count]).items()}
    traits = zip(
        prior.traits, np.abs(penalties + TERM * point[count:]).round(3).tolist(), strict=True
    )
    return dataclasses.replace(prior, **rounded, traits=dict(traits))


class Correction:
    """A weight for each feature, and its weights in `units` sums. A fit resumes from the last."""

    def __init__(self, physics: Coefficients, units: int) -> None:
        self._physics = physics
        self._units = units
        self._point: Any = None

    def fit(self, data: Dataset) -> Coefficients:
        features, loss = data.features(self._physics), Loss(data)
        fixed = _uninformed(data, features)
        names = sorted(features)
        is_free = [n == "one" or (n not in fixed and np.ptp(features[n]) > 0) for n in names]
        matrix = np.array([features[name] for name in names], dtype=np.float32)
        matrix[np.logical_not(is_free)] = 0
        penalties = (w * features.get(name, 0) for name, w in self._physics.traits.items())
        base = data.log_analytic(self._physics) + sum(penalties)
        # The pull would keep a few rows from moving every estimate as far as they ask.
        level = float(np.median((data.log_times - base)[np.isfinite(data.log_times)]))
        base += level

        def objective(point: Any) -> tuple[float, Any]:
            inner, outer = self._unpack(point.astype(np.float32))
            sums = inner @ matrix
            squashed = np.tanh(sums[1:])
            value, slope = loss(base + TERM * (sums[0] + outer @ squashed))
            slope = (TERM * slope).astype(np.float32)
            slopes = np.vstack([slope, outer[:, None] * (1 - squashed**2) * slope])
            return value, np.r_[squashed @ slope, (slopes @ matrix.T).ravel()]

        iterations = RESUMED_ITERATIONS
        if self._point is None:
            size = self._units + (1 + self._units) * len(names)
            self._point = np.random.default_rng(0).normal(0, 0.15, size)
            iterations = CORRECTION_ITERATIONS
        self._point = _minimise(objective, self._point, CORRECTION_PULL, iterations)
        return self._coefficients({n: at for at, n in enumerate(names) if is_free[at]}, level)

    def _unpack(self, point: Any) -> tuple[Any, Any]:
        """Each feature's own weight above its weights in the sums; and the sums' weights."""
        return point[self._units :].reshape(1 + self._units, -1), point[: self._units]

    def _coefficients(self, places: dict[str, int], level: float) -> Coefficients:
        inner, outer = self._unpack(self._point)
        traits = {**self._physics.traits, "one": level}
        for name, place in places.items():
            traits[name] = round(traits.get(name, 0) + TERM * float(inner[0, place]), 4)
        live = np.abs(outer) > 0.01  # the pull silences the sums that the data do not need
        in_sums = inner[1:][live].T.round(3).tolist()
        return dataclasses.replace(
            self._physics,
            traits=traits,
            units={name: in_sums[place] for name, place in places.items() if any(in_sums[place])},
            unit_weights=(TERM * outer[live]).round(4).tolist(),
        )


def _uninformed(data: Dataset, features: dict[str, Any]) -> tuple[str, ...]:
    """The terms of split-K keep their priors unless some heat compares split counts."""
    splits = features["splits"]
    return () if np.any(data.each(np.maximum, splits) > splits) else _SPLIT_TERMS


def _minimise(
    objective: Callable[[Any], tuple[float, Any]],
    start: Any,
    pull: float,
    iterations: int,
    bounds: Sequence[tuple[float, float]] | None = None,
) -> Any:
    # The solver's first step is as long as the slope, and a long one would overflow the model.
    scale = 1 / max(1, float(np.linalg.norm(objective(start)[1])))

    def pulled(point: Any) -> tuple[float, Any]:
        value, slope = objective(point)
        return scale * (value + pull * point @ point), scale * (slope + 2 * pull * point)

    options = {"maxiter": iterations}
    return minimize(pulled, start, jac=True, method="L-BFGS-B", bounds=bounds, options=options).x
