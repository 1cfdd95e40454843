"""Defines the fit's loss, and its two steps.

`fit_physics` first fits the constants of the analytic time. `Correction` then fits a small network
to the error that remains. `data.py` explains sweeps, lone winners and groups.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from scipy.optimize import minimize

from tuner.fit.data import Dataset
from tuner.kernels.cost import Coefficients

# These are softmax temperatures: kernels whose log times are this close are nearly as likely to
# win. A lone winner is noisier evidence than a sweep, since tables come from many builds.
LONE_TEMPERATURE = 0.1
SWEEP_TEMPERATURE = 0.04
SWEEP_WEIGHT = 16  # one sweep counts as much as this many lone winners
# In a sweep, a kernel's weight in the time loss falls by a factor of e for each `INTEREST` by which
# its log time exceeds the best kernel's.
INTEREST = 0.3
# An error in log time has two parts: the group's mean error, and the kernel's deviation from that
# mean. `APART_WEIGHT` weighs the deviation, and `COMMON_WEIGHT` weighs the mean.
APART_WEIGHT = 10
COMMON_WEIGHT = 0.5
# A winner that the model finds less likely than this is taken for an outlier.
OUTLIER_CHANCE = 1e-3
# This is added to the log estimate of a kernel that was never timed. Such a kernel may really be
# faster than the winner, so the loss tolerates a lead of this size.
UNTRIED_LEAD = 0.1

# These L2 weights keep the coefficients near their prior values. For scale, a lone winner has a
# weight of 1 in the loss.
PHYSICS_L2 = 5.0
CORRECTION_L2 = 3.0
# The size of a usual term in the log of the time. The solver works in multiples of it.
TERM = 0.1
PHYSICS_ITERATIONS = 20
CORRECTION_ITERATIONS = 100
RESUMED_ITERATIONS = 30
_SPLIT_TERMS = ("split_us", "split_bytes_per_clock", "splits", "is_split")
_SHARES = ("memory_share", "compute_share")
_PHYSICAL = [field.name for field in dataclasses.fields(Coefficients) if field.type is float]


class Loss:
    """Scores estimated log times against a dataset.

    The loss is a softmax cross-entropy on the order within each group, plus a robust error of the
    log times.
    """

    def __init__(self, data: Dataset) -> None:
        self._data = data
        is_known = np.isfinite(data.log_times)
        log_times = np.where(is_known, data.log_times, np.inf)
        # `behind` is each kernel's gap to the fastest kernel of its group.
        behind = log_times - data.each(np.minimum, log_times)
        is_sweep = data.each(np.add, is_known.astype(int)) > 1
        group_weight = np.where(is_sweep, SWEEP_WEIGHT, 1)
        self._temperature = np.where(is_sweep, SWEEP_TEMPERATURE, LONE_TEMPERATURE)
        self._handicap = np.where(np.isnan(data.log_times), UNTRIED_LEAD, 0.0)
        self._known = np.flatnonzero(is_known)
        # These are the cross-entropy's targets: each measured kernel's weighted chance to win.
        self._wanted = (group_weight * self._shares(-behind / self._temperature))[is_known]
        self._interest = self._shares(-behind / INTEREST)[is_known]
        self._time_weight = (group_weight * data.is_timed)[is_known]
        self._group = np.repeat(np.arange(len(data.sizes)), data.sizes)[is_known]
        self._log_times = log_times[is_known]

    def __call__(self, log_estimates: Any) -> tuple[float, Any]:
        """Returns the loss, and its gradient with respect to each estimate."""
        chances = self._shares(-(log_estimates + self._handicap) / self._temperature)
        floored = chances[self._known] + OUTLIER_CHANCE
        forces = self._wanted * chances[self._known] / floored
        gradient = -chances * np.repeat(np.bincount(self._group, forces), self._data.sizes)
        gradient[self._known] += forces
        gradient /= self._temperature
        value, time_gradient = self._time_loss(log_estimates[self._known] - self._log_times)
        gradient[self._known] += time_gradient
        return value - self._wanted @ np.log(floored), gradient

    def _time_loss(self, errors: Any) -> tuple[float, Any]:
        """Returns the loss and the gradient for the errors in the measured kernels' log times.

        An error that all of a shape's kernels share does not change their order, so it weighs less.
        """
        weight = self._time_weight * self._interest
        common = np.bincount(self._group, self._interest * errors)[self._group]
        # `hypot` is an absolute value that is smooth near zero.
        apart = np.hypot(errors - common, 0.1)
        off = np.hypot(common, 0.1)
        forces = APART_WEIGHT * weight * (errors - common) / apart
        gradient = forces - self._interest * np.bincount(self._group, forces)[self._group]
        value = weight @ (APART_WEIGHT * apart + COMMON_WEIGHT * off)
        return value, gradient + COMMON_WEIGHT * weight * common / off

    def _shares(self, scores: Any) -> Any:
        """Returns the softmax of the scores within each group."""
        odds = np.exp(scores - self._data.each(np.maximum, scores))
        return odds / self._data.each(np.add, odds)


def fit_physics(data: Dataset, prior: Coefficients, max_share: float = 2) -> Coefficients:
    """Fits the analytic model's constants and the prior's penalties, which cannot go negative.

    `max_share` limits the fitted shares of the datasheet's memory and compute rates. A share over 1
    stands for effects that the model leaves out, such as cache hits.
    """
    features, loss = data.features(prior), Loss(data)
    fixed = _uninformed(data, features)
    constants = {name: getattr(prior, name) for name in _PHYSICAL if name not in fixed}
    penalised = np.column_stack([features.get(name, 0 * features["one"]) for name in prior.weights])
    penalties = np.array(list(prior.weights.values()))
    # The solver's vector is `point`. Each of its first `count` entries is log(fitted / prior) for
    # one constant. The other entries are the changes to the penalties, in units of `TERM`.
    count = len(constants)

    def values(logs: Any) -> dict[str, Any]:
        return dict(zip(constants, np.exp(logs) * list(constants.values()), strict=True))

    def log_analytic(logs: Any) -> Any:
        return data.log_analytic(dataclasses.replace(prior, **values(logs)))

    def objective(point: Any) -> tuple[float, Any]:
        analytic = log_analytic(point[:count])
        value, gradient = loss(analytic + penalised @ (penalties + TERM * point[count:]))
        # The constants' gradients come from finite differences.
        nudged = (log_analytic(point[:count] + 1e-5 * step) for step in np.eye(count))
        physical = [gradient @ (other - analytic) / 1e-5 for other in nudged]
        return value, np.r_[physical, TERM * gradient @ penalised]

    upper = {name: np.log(max_share / constants[name]) for name in _SHARES}
    bounds = [(-2.0, upper.get(name, 2.0)) for name in constants]
    bounds += [(-penalty / TERM, np.inf) for penalty in penalties]
    point = _minimise(objective, np.zeros(len(bounds)), PHYSICS_L2, PHYSICS_ITERATIONS, bounds)
    rounded: dict[str, Any] = {n: float(f"{v:.4g}") for n, v in values(point[:count]).items()}
    fitted_penalties = np.abs(penalties + TERM * point[count:]).round(3).tolist()
    weights = dict(zip(prior.weights, fitted_penalties, strict=True))
    return dataclasses.replace(prior, **rounded, weights=weights)


class Correction:
    """Fits a linear term and a hidden layer of `units` tanh units to the analytic time's error."""

    def __init__(self, physics: Coefficients, units: int) -> None:
        self._physics = physics
        self._units = units
        self._point: Any = None

    def fit(self, data: Dataset) -> Coefficients:
        """Returns the fitted coefficients. A second call resumes from the first call's result."""
        features, loss = data.features(self._physics), Loss(data)
        fixed = _uninformed(data, features)
        names = sorted(features)
        is_free = [n == "one" or (n not in fixed and np.ptp(features[n]) > 0) for n in names]
        matrix = np.array([features[name] for name in names], dtype=np.float32)
        matrix[np.logical_not(is_free)] = 0
        penalties = (w * features.get(name, 0) for name, w in self._physics.weights.items())
        base = data.log_analytic(self._physics) + sum(penalties)
        # Remove the median error first. With few rows, the L2 term would keep the solver from
        # fitting that offset in full.
        errors = (data.log_times - base)[np.isfinite(data.log_times) & data.is_timed]
        level = float(np.median(errors)) if len(errors) else 0
        base += level

        def objective(point: Any) -> tuple[float, Any]:
            inner, outer = self._unpack(point.astype(np.float32))
            activations = inner @ matrix
            squashed = np.tanh(activations[1:])
            value, gradient = loss(base + TERM * (activations[0] + outer @ squashed))
            gradient = (TERM * gradient).astype(np.float32)
            gradients = np.vstack([gradient, outer[:, None] * (1 - squashed**2) * gradient])
            return value, np.r_[squashed @ gradient, (gradients @ matrix.T).ravel()]

        iterations = RESUMED_ITERATIONS
        if self._point is None:
            size = self._units + (1 + self._units) * len(names)
            self._point = np.random.default_rng(0).normal(0, 0.15, size)
            iterations = CORRECTION_ITERATIONS
        self._point = _minimise(objective, self._point, CORRECTION_L2, iterations)
        return self._coefficients({n: at for at, n in enumerate(names) if is_free[at]}, level)

    def _unpack(self, point: Any) -> tuple[Any, Any]:
        """Splits the solver's vector into the input weights and the output weights.

        Row 0 of the input weights is the linear term, and each further row is a hidden unit.
        """
        return point[self._units :].reshape(1 + self._units, -1), point[: self._units]

    def _coefficients(self, places: dict[str, int], level: float) -> Coefficients:
        """Returns the solution, rounded. `places` maps each fitted feature to its column."""
        inner, outer = self._unpack(self._point)
        weights = {**self._physics.weights, "one": level}
        for name, place in places.items():
            weights[name] = round(weights.get(name, 0) + TERM * float(inner[0, place]), 4)
        live = np.abs(outer) > 0.01  # the L2 term silences the units that the data do not need
        hidden = inner[1:][live].T.round(3).tolist()
        return dataclasses.replace(
            self._physics,
            weights=weights,
            hidden_weights={
                name: hidden[place] for name, place in places.items() if any(hidden[place])
            },
            output_weights=(TERM * outer[live]).round(4).tolist(),
        )


def _uninformed(data: Dataset, features: dict[str, Any]) -> tuple[str, ...]:
    """Returns the terms that the data cannot teach, which keep their prior values.

    These are the split-K terms, unless some group compares different split counts.
    """
    splits = features["splits"]
    return () if np.any(data.each(np.maximum, splits) > splits) else _SPLIT_TERMS


def _minimise(
    objective: Callable[[Any], tuple[float, Any]],
    start: Any,
    l2_weight: float,
    iterations: int,
    bounds: Sequence[tuple[float, float]] | None = None,
) -> Any:
    """Minimises `objective`, which returns a value and a gradient, plus an L2 penalty."""
    # The solver's first step is as long as the gradient, and a long one would overflow the model.
    scale = 1 / max(1, float(np.linalg.norm(objective(start)[1])))

    def regularised(point: Any) -> tuple[float, Any]:
        value, gradient = objective(point)
        value = value + l2_weight * point @ point
        gradient = gradient + 2 * l2_weight * point
        return scale * value, scale * gradient

    options = {"maxiter": iterations}
    return minimize(
        regularised, start, jac=True, method="L-BFGS-B", bounds=bounds, options=options
    ).x
