"""How far estimates are from putting the measured winners first, at about their measured times."""

from typing import Any

import numpy as np

from tuner.fit.dataset import Dataset

# Kernels whose logs of time are this close are nearly as likely to win. A table's lone winner is
# the noisier evidence, since tables come from many builds.
LONE_TEMPERATURE = 0.1
SWEEP_TEMPERATURE = 0.04
SWEEP_WORTH = 16  # in lone winners
# In a sweep, a kernel this much slower than the best counts a third as much.
INTEREST = 0.3
APART_WEIGHT = 10
COMMON_WEIGHT = 0.5
# A winner that the model finds less likely than this is taken for a fluke.
FLUKE = 1e-3
# An estimate may put a kernel that never ran this far ahead of a winner, and no further.
UNTRIED_LEAD = 0.1


class Loss:
    def __init__(self, data: Dataset) -> None:
        self._data = data
        is_timed = np.isfinite(data.log_times)
        log_times = np.where(is_timed, data.log_times, np.inf)
        behind = log_times - data.each(np.minimum, log_times)
        is_sweep = data.each(np.add, is_timed.astype(int)) > 1
        worth = np.where(is_sweep, SWEEP_WORTH, 1)
        self._temperature = np.where(is_sweep, SWEEP_TEMPERATURE, LONE_TEMPERATURE)
        self._handicap = UNTRIED_LEAD * np.isnan(data.log_times)
        self._timed = np.flatnonzero(is_timed)
        self._wanted = (worth * self._shares(-behind / self._temperature))[is_timed]
        self._interest = self._shares(-behind / INTEREST)[is_timed]
        self._worth = worth[is_timed]
        self._heat = np.repeat(np.arange(len(data.sizes)), data.sizes)[is_timed]
        self._log_times = log_times[is_timed]

    def __call__(self, log_estimates: Any) -> tuple[float, Any]:
        """The loss, and its slope at each estimate."""
        chances = self._shares(-(log_estimates + self._handicap) / self._temperature)
        floored = chances[self._timed] + FLUKE
        pulls = self._wanted * chances[self._timed] / floored
        slope = -chances * np.repeat(np.bincount(self._heat, pulls), self._data.sizes)
        slope[self._timed] += pulls
        slope /= self._temperature
        value, time_slope = self._time_loss(log_estimates[self._timed] - self._log_times)
        slope[self._timed] += time_slope
        return value - self._wanted @ np.log(floored), slope

    def _time_loss(self, errors: Any) -> tuple[float, Any]:
        """A shape's common error says little about its order, so it weighs less."""
        weight = self._worth * self._interest
        common = np.bincount(self._heat, self._interest * errors)[self._heat]
        apart, off = np.hypot(errors - common, 0.1), np.hypot(common, 0.1)
        pulls = APART_WEIGHT * weight * (errors - common) / apart
        slope = pulls - self._interest * np.bincount(self._heat, pulls)[self._heat]
        value = weight @ (APART_WEIGHT * apart + COMMON_WEIGHT * off)
        return value, slope + COMMON_WEIGHT * weight * common / off

    def _shares(self, scores: Any) -> Any:
        odds = np.exp(scores - self._data.each(np.maximum, scores))
        return odds / self._data.each(np.add, odds)
