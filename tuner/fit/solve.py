"""Defines the loss of the cost model's fit, and the two steps that minimise it.

`fit_physics` first fits the constants of the analytic time. `Correction` then fits a small network
to the error that remains. The data has a group of kernels for each shape, which the model should
put in the right order. A group is a sweep if many of its kernels have measured times. It has a lone
winner if only the best kernel has a time, and the other kernels lost or were never tried.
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
# Slow kernels matter less. In a sweep, a kernel whose log time is this far behind the best has 1/e
# of the best kernel's weight in the time loss.
RELEVANCE_SCALE = 0.3
# An error in log time has two parts: the group's mean error, and the kernel's deviation from that
# mean. Only the deviation changes the order of the kernels, so it weighs more.
DEVIATION_WEIGHT = 10
MEAN_ERROR_WEIGHT = 0.5
# A winner that the model finds less likely than this is taken for an outlier.
OUTLIER_CHANCE = 1e-3
# This is added to the log estimate of a kernel that was never timed. Such a kernel may really be
# faster than the winner, so the loss tolerates a lead of this size.
UNTRIED_LEAD = 0.1

# These L2 weights keep the coefficients near their prior values. For scale, a lone winner has a
# weight of 1 in the loss.
PHYSICS_L2 = 5.0
CORRECTION_L2 = 3.0
# A typical weight changes the log of the time by this much. The solver uses this as its unit.
WEIGHT_UNIT = 0.1
PHYSICS_ITERATIONS = 20
CORRECTION_ITERATIONS = 100
RESUMED_ITERATIONS = 30
_SPLIT_TERMS = ("split_us", "split_bytes_per_clock", "splits", "is_split")
_SHARES = ("memory_share", "compute_share")
_ANALYTIC_CONSTANTS = [
    field.name for field in dataclasses.fields(Coefficients) if field.type is float
]


class Loss:
    """Scores estimated log times against a dataset.

    The loss is a softmax cross-entropy on the order within each group, plus a robust error of the
    log times. `data.each(np.add, x)` gives each kernel the sum of `x` over the kernel's group.
    """

    def __init__(self, data: Dataset) -> None:
        self._data = data
        # A time is infinite for a kernel that is only known to have lost, and NaN if it never ran.
        is_measured = np.isfinite(data.log_times)
        log_times = np.where(is_measured, data.log_times, np.inf)
        gap_to_best = log_times - data.each(np.minimum, log_times)
        is_sweep = data.each(np.add, is_measured.astype(int)) > 1
        group_weight = np.where(is_sweep, SWEEP_WEIGHT, 1)
        self._temperature = np.where(is_sweep, SWEEP_TEMPERATURE, LONE_TEMPERATURE)
        self._handicap = np.where(np.isnan(data.log_times), UNTRIED_LEAD, 0.0)

        # The arrays below have one element for each measured kernel.
        self._measured = np.flatnonzero(is_measured)
        # The cross-entropy's target is a kernel's chance to win, times the weight of its group.
        win_chances = self._softmax(-gap_to_best / self._temperature)
        self._targets = (group_weight * win_chances)[is_measured]
        self._relevance = self._softmax(-gap_to_best / RELEVANCE_SCALE)[is_measured]
        # A placeholder time teaches only the order, so it has no weight in the time loss.
        self._time_weight = np.where(data.is_timed, group_weight, 0)[is_measured]
        self._group = np.repeat(np.arange(len(data.sizes)), data.sizes)[is_measured]
        self._log_times = log_times[is_measured]

    def __call__(self, log_estimates: Any) -> tuple[float, Any]:
        """Returns the loss, and its gradient with respect to each estimate."""
        measured = self._measured
        chances = self._softmax(-(log_estimates + self._handicap) / self._temperature)
        floored_chances = chances[measured] + OUTLIER_CHANCE
        order_loss = -self._targets @ np.log(floored_chances)
        # This is the softmax's usual gradient, target - chance * (the group's sum of targets). The
        # floor shrinks the target of a kernel whose chance is near `OUTLIER_CHANCE` or below.
        targets = self._targets * chances[measured] / floored_chances
        target_sums = np.bincount(self._group, targets)
        gradient = -chances * np.repeat(target_sums, self._data.sizes)
        gradient[measured] += targets
        gradient /= self._temperature

        time_loss, time_gradient = self._time_loss(log_estimates[measured] - self._log_times)
        gradient[measured] += time_gradient
        return time_loss + order_loss, gradient

    def _time_loss(self, errors: Any) -> tuple[float, Any]:
        """Returns the loss and the gradient for the errors in the measured kernels' log times."""
        weight = self._time_weight * self._relevance
        # The relevances of a group add up to 1, so this sum is a weighted mean.
        mean_error = self._group_sums(self._relevance * errors)
        deviation = errors - mean_error
        # `hypot` is an absolute value that is smooth near zero.
        abs_deviation = np.hypot(deviation, 0.1)
        abs_mean = np.hypot(mean_error, 0.1)
        value = weight @ (DEVIATION_WEIGHT * abs_deviation + MEAN_ERROR_WEIGHT * abs_mean)

        # An error changes its own deviation directly, and the group's deviations through the mean.
        slopes = DEVIATION_WEIGHT * weight * deviation / abs_deviation
        deviation_gradient = slopes - self._relevance * self._group_sums(slopes)
        mean_gradient = MEAN_ERROR_WEIGHT * weight * mean_error / abs_mean
        return value, deviation_gradient + mean_gradient

    def _group_sums(self, values: Any) -> Any:
        """Gives each measured kernel the sum of `values` over its group's measured kernels."""
        return np.bincount(self._group, values)[self._group]

    def _softmax(self, scores: Any) -> Any:
        """Returns the softmax of the scores within each group."""
        odds = np.exp(scores - self._data.each(np.maximum, scores))
        return odds / self._data.each(np.add, odds)


def fit_physics(data: Dataset, prior: Coefficients, max_share: float = 2) -> Coefficients:
    """Fits the analytic model's constants, and the penalties in `prior.weights`.

    A penalty is the weight of a feature that slows a kernel, such as `narrow_loads`, so it cannot
    go negative. `max_share` limits the fitted shares of the datasheet's memory and compute rates. A
    share over 1 makes up for effects that the model leaves out, such as cache hits.
    """
    features, loss = data.features(prior), Loss(data)
    fixed = _unfittable_terms(data, features)
    constants = {name: getattr(prior, name) for name in _ANALYTIC_CONSTANTS if name not in fixed}
    zeros = np.zeros_like(features["one"])
    penalty_features = np.column_stack([features.get(name, zeros) for name in prior.weights])
    prior_penalties = np.array(list(prior.weights.values()))
    # The solver's vector is `point`. Each of its first `count` entries is log(fitted / prior) for
    # one constant. The other entries are the changes to the penalties, in units of `WEIGHT_UNIT`.
    count = len(constants)

    def constants_at(log_ratios: Any) -> dict[str, Any]:
        return dict(zip(constants, np.exp(log_ratios) * list(constants.values()), strict=True))

    def log_analytic(log_ratios: Any) -> Any:
        return data.log_analytic(dataclasses.replace(prior, **constants_at(log_ratios)))

    def objective(point: Any) -> tuple[float, Any]:
        log_ratios = point[:count]
        penalties = prior_penalties + WEIGHT_UNIT * point[count:]
        analytic = log_analytic(log_ratios)
        value, gradient = loss(analytic + penalty_features @ penalties)
        # The constants' gradients come from finite differences.
        step = 1e-5
        constant_gradients = []
        for direction in np.eye(count):
            change = log_analytic(log_ratios + step * direction) - analytic
            constant_gradients.append(gradient @ change / step)
        penalty_gradients = WEIGHT_UNIT * gradient @ penalty_features
        return value, np.concatenate([constant_gradients, penalty_gradients])

    # A constant stays within a factor of e^2 of its prior, and a share ends at `max_share`.
    share_limits = {name: np.log(max_share / constants[name]) for name in _SHARES}
    bounds = [(-2.0, share_limits.get(name, 2.0)) for name in constants]
    bounds += [(-penalty / WEIGHT_UNIT, np.inf) for penalty in prior_penalties]
    point = _minimise(objective, np.zeros(len(bounds)), PHYSICS_L2, PHYSICS_ITERATIONS, bounds)

    fitted = constants_at(point[:count])
    rounded: dict[str, Any] = {name: float(f"{value:.4g}") for name, value in fitted.items()}
    # `abs` keeps a penalty that ended at its bound from being written as -0.0.
    fitted_penalties = np.abs(prior_penalties + WEIGHT_UNIT * point[count:]).round(3).tolist()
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
        fixed = _unfittable_terms(data, features)
        names = sorted(features)
        # `matrix` has a row for each feature. A feature that never varies teaches nothing, so its
        # row stays zero. The exception is the constant feature "one", which is the bias.
        matrix = np.zeros((len(names), len(data.log_times)), dtype=np.float32)
        fitted_rows = {}
        for row, name in enumerate(names):
            if name == "one" or (name not in fixed and np.ptp(features[name]) > 0):
                matrix[row] = features[name]
                fitted_rows[name] = row
        penalties = (w * features.get(name, 0) for name, w in self._physics.weights.items())
        uncorrected = data.log_analytic(self._physics) + sum(penalties)
        # Remove the median error first. With little data, the L2 term would keep the solver from
        # fitting that offset in full.
        errors = (data.log_times - uncorrected)[np.isfinite(data.log_times) & data.is_timed]
        offset = float(np.median(errors)) if len(errors) else 0
        uncorrected += offset

        def objective(point: Any) -> tuple[float, Any]:
            input_weights, output_weights = self._unpack(point.astype(np.float32))
            layer = input_weights @ matrix
            linear, hidden = layer[0], np.tanh(layer[1:])
            value, gradient = loss(uncorrected + WEIGHT_UNIT * (linear + output_weights @ hidden))
            # Backpropagate. The derivative of tanh is 1 - tanh^2.
            gradient = (WEIGHT_UNIT * gradient).astype(np.float32)
            hidden_gradient = output_weights[:, None] * (1 - hidden**2) * gradient
            input_gradient = np.vstack([gradient, hidden_gradient]) @ matrix.T
            output_gradient = hidden @ gradient
            return value, np.concatenate([output_gradient, input_gradient.ravel()])

        iterations = RESUMED_ITERATIONS
        if self._point is None:
            size = self._units + (1 + self._units) * len(names)
            self._point = np.random.default_rng(0).normal(0, 0.15, size)
            iterations = CORRECTION_ITERATIONS
        self._point = _minimise(objective, self._point, CORRECTION_L2, iterations)
        return self._coefficients(fitted_rows, offset)

    def _unpack(self, point: Any) -> tuple[Any, Any]:
        """Splits the solver's vector into the input weights and the output weights.

        Row 0 of the input weights is the linear term, and each further row is a hidden unit.
        """
        output_weights = point[: self._units]
        input_weights = point[self._units :].reshape(1 + self._units, -1)
        return input_weights, output_weights

    def _coefficients(self, feature_indices: dict[str, int], offset: float) -> Coefficients:
        """Returns the solution, rounded, for the fitted features. `offset` is added to the bias."""
        input_weights, output_weights = self._unpack(self._point)
        linear_weights, unit_weights = input_weights[0], input_weights[1:]
        # The L2 term drives the units that the data do not need to zero, and those are dropped.
        is_used = np.abs(output_weights) > 0.01
        hidden_by_feature = unit_weights[is_used].T.round(3).tolist()
        weights = {**self._physics.weights, "one": offset}
        hidden_weights = {}
        for name, index in feature_indices.items():
            change = WEIGHT_UNIT * float(linear_weights[index])
            weights[name] = round(weights.get(name, 0) + change, 4)
            if any(hidden_by_feature[index]):
                hidden_weights[name] = hidden_by_feature[index]
        return dataclasses.replace(
            self._physics,
            weights=weights,
            hidden_weights=hidden_weights,
            output_weights=(WEIGHT_UNIT * output_weights[is_used]).round(4).tolist(),
        )


def _unfittable_terms(data: Dataset, features: dict[str, Any]) -> tuple[str, ...]:
    """Returns the terms that the data cannot teach, which keep their prior values.

    These are the split-K terms, unless some group compares different split counts.
    """
    splits = features["splits"]
    compares_splits = np.any(data.each(np.maximum, splits) > splits)
    return () if compares_splits else _SPLIT_TERMS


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
