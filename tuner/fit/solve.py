"""Defines the loss of the cost model's fit, and the two steps that minimise it.

The model estimates the log of a kernel's time as

    log(analytic time) + weights @ features + a small neural network of the features

The analytic time is a formula with constants such as the launch overhead. `fit_formula` first fits
those constants, and `Correction` then fits the error that remains.

The data has a group of kernels for each shape, which the model should put in the right order. A
group is a *sweep* if several of its kernels have times. It has a *lone winner* if only the best
kernel has a time, and the other kernels lost or were never tried.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from scipy.optimize import minimize

from tuner.fit.data import Dataset
from tuner.kernels.cost import Coefficients

# These are softmax temperatures: two kernels whose log times differ by less than this have similar
# chances to win. A lone winner is weaker evidence than a sweep, because the tables that name lone
# winners were measured with many different builds.
LONE_TEMPERATURE = 0.1
SWEEP_TEMPERATURE = 0.04
SWEEP_IMPORTANCE = 16  # in the loss, one sweep counts as much as this many lone winners
# The times of slow kernels matter less. A kernel whose log time is this far behind the best of its
# sweep counts 1/e as much as the best kernel does.
RELEVANCE_SCALE = 0.3
# An error in log time has two parts: the group's mean error, and the kernel's deviation from that
# mean. Only the deviation changes the order of the kernels, so it counts more.
DEVIATION_IMPORTANCE = 10
MEAN_ERROR_IMPORTANCE = 0.5
# If the model gives a winner less than this chance to win, the winner is taken for an outlier.
OUTLIER_CHANCE = 1e-3
# A kernel that was never tried may really beat the winner. The loss therefore adds this much to an
# untried kernel's estimated log time, which lets the model put it about 10% ahead of the winner.
UNTRIED_HANDICAP = 0.1

# The strengths of the L2 terms, which keep the coefficients near their prior values. For scale, a
# lone winner has an importance of 1.
PHYSICS_L2 = 5.0
CORRECTION_L2 = 3.0
# The solver counts the features' weights in this unit. It is the size of a typical weight, which
# changes the estimated time by about 10%.
WEIGHT_UNIT = 0.1
PHYSICS_ITERATIONS = 20
CORRECTION_ITERATIONS = 100
RESUMED_ITERATIONS = 30
# These constants and features describe the cost of split-K.
_SPLIT_TERMS = ("split_us", "split_bytes_per_clock", "splits", "is_split")
# These constants are the shares of the datasheet's memory and compute rates that a kernel reaches.
_SHARES = ("memory_share", "compute_share")
_ANALYTIC_CONSTANTS = [
    field.name for field in dataclasses.fields(Coefficients) if field.type is float
]


class Loss:
    """Scores estimated log times against a dataset.

    The loss is the sum of two parts. The *order loss* turns a group's estimates into each kernel's
    chance to win, and takes the cross-entropy with the chances that the real times give. The *time
    loss* is the absolute error of the log times.

    Arrays come in two lengths. Most have an element for every kernel, and those named `timed_*`
    have one only for each kernel that has a time. `data.each(np.add, x)` gives every kernel the sum
    of `x` over the kernel's group, and `data.sizes` has the number of kernels in each group.
    """

    def __init__(self, data: Dataset) -> None:
        self._data = data
        # A time is infinite for a kernel that is only known to have lost, and NaN if it never ran.
        has_time = np.isfinite(data.log_times)
        log_times = np.where(has_time, data.log_times, np.inf)
        gap_to_best = log_times - data.each(np.minimum, log_times)
        is_sweep = data.each(np.add, has_time.astype(int)) > 1
        importance = np.where(is_sweep, SWEEP_IMPORTANCE, 1)
        self._temperature = np.where(is_sweep, SWEEP_TEMPERATURE, LONE_TEMPERATURE)
        self._handicap = np.where(np.isnan(data.log_times), UNTRIED_HANDICAP, 0.0)

        group_numbers = np.repeat(np.arange(len(data.sizes)), data.sizes)
        self._timed_indices = np.flatnonzero(has_time)
        self._timed_groups = group_numbers[has_time]
        self._timed_log_times = log_times[has_time]
        # The order loss's target is a kernel's real chance to win, multiplied by its importance.
        win_chances = self._softmax(-gap_to_best / self._temperature)
        self._timed_targets = (importance * win_chances)[has_time]
        # A kernel's relevance is its share of its group's time loss.
        self._timed_relevance = self._softmax(-gap_to_best / RELEVANCE_SCALE)[has_time]
        # For some shapes we know only which kernel a library picks, and the data gives that winner
        # a made-up time. Such a group teaches the order, but is left out of the time loss.
        has_made_up_time = ~data.is_timed
        self._timed_importance = np.where(has_made_up_time, 0, importance)[has_time]

    def __call__(self, log_estimates: Any) -> tuple[float, Any]:
        """Returns the loss, and its gradient with respect to each estimate."""
        order_loss, gradient = self._order_loss(log_estimates)
        timed_errors = log_estimates[self._timed_indices] - self._timed_log_times
        time_loss, timed_gradient = self._time_loss(timed_errors)
        gradient[self._timed_indices] += timed_gradient
        return time_loss + order_loss, gradient

    def _order_loss(self, log_estimates: Any) -> tuple[float, Any]:
        """Returns the order loss, and its gradient for every kernel."""
        chances = self._softmax(-(log_estimates + self._handicap) / self._temperature)
        timed_chances = chances[self._timed_indices]
        # Adding `OUTLIER_CHANCE` limits the loss that one outlier can cause.
        timed_floored_chances = timed_chances + OUTLIER_CHANCE
        value = -self._timed_targets @ np.log(timed_floored_chances)

        # In the gradient, adding `OUTLIER_CHANCE` acts as if an outlier had a smaller target.
        timed_effective_targets = self._timed_targets * timed_chances / timed_floored_chances
        # The rest is the usual gradient of a softmax's cross-entropy:
        # (target - chance * the group's sum of targets) / temperature.
        target_sum_by_group = np.bincount(self._timed_groups, timed_effective_targets)
        gradient = -chances * np.repeat(target_sum_by_group, self._data.sizes)
        gradient[self._timed_indices] += timed_effective_targets
        gradient /= self._temperature
        return value, gradient

    def _time_loss(self, errors: Any) -> tuple[float, Any]:
        """Returns the time loss and its gradient. All arrays here cover only the timed kernels."""
        relevance = self._timed_relevance
        importance = self._timed_importance * relevance
        # The relevances of a group add up to 1, so this sum is the group's mean error.
        mean_error = self._group_sums(relevance * errors)
        deviation = errors - mean_error
        # `hypot(x, 0.1)` is an absolute value that is smooth near 0. Its slope is x / hypot.
        abs_deviation = np.hypot(deviation, 0.1)
        abs_mean = np.hypot(mean_error, 0.1)
        kernel_losses = DEVIATION_IMPORTANCE * abs_deviation + MEAN_ERROR_IMPORTANCE * abs_mean
        value = importance @ kernel_losses

        # A larger error raises the kernel's own deviation. It also raises the group's mean, in
        # proportion to the kernel's relevance, and that lowers every deviation in the group.
        slopes = DEVIATION_IMPORTANCE * importance * deviation / abs_deviation
        deviation_gradient = slopes - relevance * self._group_sums(slopes)
        mean_gradient = MEAN_ERROR_IMPORTANCE * importance * mean_error / abs_mean
        return value, deviation_gradient + mean_gradient

    def _group_sums(self, timed_values: Any) -> Any:
        """Gives each timed kernel the sum of `timed_values` over the kernel's group."""
        sum_by_group = np.bincount(self._timed_groups, timed_values)
        return sum_by_group[self._timed_groups]

    def _softmax(self, scores: Any) -> Any:
        """Returns the softmax of the scores within each group."""
        odds = np.exp(scores - self._data.each(np.maximum, scores))
        return odds / self._data.each(np.add, odds)


def fit_formula(data: Dataset, prior: Coefficients, max_share: float = 2) -> Coefficients:
    """Fits the constants of the analytic time and the features' weights, starting from `prior`.

    Only the features in `prior.weights` get a weight here. They all slow a kernel, as
    `narrow_loads` does, so no weight may go negative. Neither of the `_SHARES` may exceed
    `max_share`. A share over 1 makes up for effects that the model leaves out, such as cache hits.
    """
    features, loss = data.features(prior), Loss(data)
    fixed = _unfittable_terms(data, features)
    constants = {name: getattr(prior, name) for name in _ANALYTIC_CONSTANTS if name not in fixed}
    zeros = np.zeros_like(features["one"])  # stands in for a feature that the data lacks
    feature_columns = np.column_stack([features.get(name, zeros) for name in prior.weights])
    prior_weights = np.array(list(prior.weights.values()))

    def unpack(point: Any) -> tuple[Any, Any]:
        """Splits the solver's vector into the constants' log ratios and the features' weights.

        The vector stores a constant as log(fitted / prior), and a weight as its change from the
        prior in units of `WEIGHT_UNIT`. A vector of zeros is therefore the prior.
        """
        log_ratios, weight_changes = point[: len(constants)], point[len(constants) :]
        return log_ratios, prior_weights + WEIGHT_UNIT * weight_changes

    def constants_at(log_ratios: Any) -> dict[str, Any]:
        return dict(zip(constants, np.exp(log_ratios) * list(constants.values()), strict=True))

    def log_analytic(log_ratios: Any) -> Any:
        return data.log_analytic(dataclasses.replace(prior, **constants_at(log_ratios)))

    def objective(point: Any) -> tuple[float, Any]:
        log_ratios, weights = unpack(point)
        analytic = log_analytic(log_ratios)
        value, gradient = loss(analytic + feature_columns @ weights)
        # The constants' gradients come from finite differences: nudge one constant at a time.
        step = 1e-5
        constant_gradients = []
        for direction in np.eye(len(constants)):
            change = log_analytic(log_ratios + step * direction) - analytic
            constant_gradients.append(gradient @ change / step)
        weight_gradients = WEIGHT_UNIT * gradient @ feature_columns
        return value, np.concatenate([constant_gradients, weight_gradients])

    # Each constant stays within a factor of e^2 of its prior, except that a share may rise up to
    # `max_share`. Each weight stays at or above 0.
    share_limits = {name: np.log(max_share / constants[name]) for name in _SHARES}
    bounds = [(-2.0, share_limits.get(name, 2.0)) for name in constants]
    bounds += [(-weight / WEIGHT_UNIT, np.inf) for weight in prior_weights]
    point = _minimise(objective, np.zeros(len(bounds)), PHYSICS_L2, PHYSICS_ITERATIONS, bounds)

    log_ratios, weights = unpack(point)
    fitted = constants_at(log_ratios)
    rounded: dict[str, Any] = {name: float(f"{value:.4g}") for name, value in fitted.items()}
    # `abs` keeps a weight that ended at its bound from being written as -0.0.
    rounded_weights = np.abs(weights).round(3).tolist()
    weight_by_feature = dict(zip(prior.weights, rounded_weights, strict=True))
    return dataclasses.replace(prior, **rounded, weights=weight_by_feature)


class Correction:
    """Fits a small network to the error that remains after `fit_formula` has given `physics`.

    The network is a linear term in the features, plus one hidden layer of `units` tanh units.
    """

    def __init__(self, physics: Coefficients, units: int) -> None:
        self._physics = physics
        self._units = units
        self._point: Any = None
        """The solver's vector after the last fit. `_unpack` gives its layout."""

    def fit(self, data: Dataset) -> Coefficients:
        """Returns the fitted coefficients. A second call resumes from the first call's result."""
        features, loss = data.features(self._physics), Loss(data)
        fixed = _unfittable_terms(data, features)
        names = sorted(features)
        # `matrix` has a row for each feature, and a column for each kernel. A feature that never
        # varies teaches nothing, so its row stays zero. The exception is the feature "one", which
        # is always 1 and so provides the network's bias.
        matrix = np.zeros((len(names), len(data.log_times)), dtype=np.float32)
        fitted_rows = {}
        for row, name in enumerate(names):
            varies = np.ptp(features[name]) > 0
            if name == "one" or (varies and name not in fixed):
                matrix[row] = features[name]
                fitted_rows[name] = row
        feature_terms = (w * features.get(name, 0) for name, w in self._physics.weights.items())
        uncorrected = data.log_analytic(self._physics) + sum(feature_terms)
        # Remove the median error before the solver runs. With little data, the L2 term would keep
        # the solver from fitting that offset in full.
        has_real_time = np.isfinite(data.log_times) & data.is_timed
        errors = (data.log_times - uncorrected)[has_real_time]
        offset = float(np.median(errors)) if len(errors) else 0
        uncorrected += offset

        def objective(point: Any) -> tuple[float, Any]:
            input_weights, output_weights = self._unpack(point.astype(np.float32))
            weighted_sums = input_weights @ matrix
            linear, hidden = weighted_sums[0], np.tanh(weighted_sums[1:])
            correction = WEIGHT_UNIT * (linear + output_weights @ hidden)
            value, gradient = loss(uncorrected + correction)
            # Backpropagate. The derivative of tanh is 1 - tanh^2.
            gradient = (WEIGHT_UNIT * gradient).astype(np.float32)
            hidden_gradient = output_weights[:, None] * (1 - hidden**2) * gradient
            weighted_sums_gradient = np.vstack([gradient, hidden_gradient])
            input_gradient = weighted_sums_gradient @ matrix.T
            output_gradient = hidden @ gradient
            return value, np.concatenate([output_gradient, input_gradient.ravel()])

        iterations = RESUMED_ITERATIONS
        if self._point is None:
            input_weight_count = (1 + self._units) * len(names)
            size = self._units + input_weight_count
            self._point = np.random.default_rng(seed=0).normal(loc=0, scale=0.15, size=size)
            iterations = CORRECTION_ITERATIONS
        self._point = _minimise(objective, self._point, CORRECTION_L2, iterations)
        return self._coefficients(fitted_rows, offset)

    def _unpack(self, point: Any) -> tuple[Any, Any]:
        """Splits the solver's vector into the input weights and the output weights.

        The input weights have a column for each feature. Their row 0 is the linear term, and each
        further row is a hidden unit. There is one output weight for each hidden unit.
        """
        output_weights = point[: self._units]
        input_weights = point[self._units :].reshape(1 + self._units, -1)
        return input_weights, output_weights

    def _coefficients(self, feature_indices: dict[str, int], offset: float) -> Coefficients:
        """Converts the solver's vector to rounded `Coefficients`, and adds `offset` to the bias.

        `feature_indices` maps each fitted feature to its column of the input weights.
        """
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
    """Returns the names of the constants and features that must keep their prior values.

    The cost of split-K can be learnt only from a group whose kernels have different split counts.
    Without such a group, the result is the split-K terms, and otherwise it is empty.
    """
    splits = features["splits"]
    most_splits_in_group = data.each(np.maximum, splits)
    compares_splits = np.any(splits < most_splits_in_group)
    return () if compares_splits else _SPLIT_TERMS


def _minimise(
    objective: Callable[[Any], tuple[float, Any]],
    start: Any,
    l2_strength: float,
    iterations: int,
    bounds: Sequence[tuple[float, float]] | None = None,
) -> Any:
    """Minimises `objective`, which returns a value and a gradient, plus an L2 term."""
    # Scale the loss down until its first gradient is no longer than 1. The solver's first step is
    # as long as that gradient, and a long step would overflow the model.
    _, first_gradient = objective(start)
    scale = 1 / max(1, float(np.linalg.norm(first_gradient)))

    def regularised(point: Any) -> tuple[float, Any]:
        value, gradient = objective(point)
        value = value + l2_strength * point @ point
        gradient = gradient + 2 * l2_strength * point
        return scale * value, scale * gradient

    options = {"maxiter": iterations}
    return minimize(
        regularised, start, jac=True, method="L-BFGS-B", bounds=bounds, options=options
    ).x
