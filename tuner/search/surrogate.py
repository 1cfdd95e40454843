"""Corrects a ranking by measured times, with a Gaussian process on log(time / estimate)."""

import functools
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import NormalDist
from typing import Any, NamedTuple

import numpy as np

from tuner.kernels.family import Ranked
from tuner.ops.problem import Problem

# `_EXCESS` tabulates E[max(Z - z, 0)] for a standard normal Z, at each z of `_DEVIATIONS`.
_DEVIATIONS = np.linspace(0, 7, 701)
_EXCESS = np.array([NormalDist().pdf(z) - z * NormalDist().cdf(-z) for z in _DEVIATIONS])


class Observation(NamedTuple):
    """A candidate's measured time for a shape."""

    problem: Problem
    entry: Ranked
    time_us: float


@dataclass(frozen=True)
class Prior:
    """Holds the parameters of the Gaussian process's covariance.

    Deviations are in log(time), and length scales in log2 of a size. The values were chosen by
    replaying the recorded H100 sweeps.
    """

    level: float = 0.3
    """The model's error that all kernels of a shape share."""
    tile: float = 0.10
    tile_length_scale: float = 0.9
    kernel: float = 0.07
    """The deviation of the error that is due to a kernel's parameters other than its tile."""
    details_length_scale: float = 0.5
    """The share of those parameters that may differ before kernels stop being alike."""
    own: float = 0.025
    """The deviation of the error that one kernel shares with no other."""
    noise: float = 0.015
    shape_length_scale: float = 2.5
    shared: float = 0.75
    """The share of a kernel's error that carries over to a very similar shape."""


class Surrogate:
    """The posterior over the times of one family's candidates for a shape."""

    def __init__(
        self,
        problem: Problem,
        pool: Sequence[Ranked],
        observations: Sequence[Observation],
        prior: Prior = Prior(),
    ) -> None:
        self._prior = prior
        entries = [*pool, *(observation.entry for observation in observations)]
        self._tiles = np.array([entry.tile for entry in entries])
        # Details are compared only for equality, so their cached hashes stand for them.
        self._details = np.array([_codes(entry.details) for entry in entries])
        runs = itertools.groupby(observation.problem for observation in observations)
        shapes = [(problem, len(pool)), *((shape, len(list(run))) for shape, run in runs)]
        numbers = {shape: number for number, (shape, _) in enumerate(shapes)}
        places = [(numbers[shape], *np.log2(shape.sizes())) for shape, _ in shapes]
        self._places = np.repeat(places, [count for _, count in shapes], axis=0)
        self._log_estimates = np.log([entry.estimate_us for entry in entries])
        self._pool = len(pool)

        seen = np.arange(len(pool), len(entries))
        errors = np.log([o.time_us for o in observations]) - self._log_estimates[seen]
        # Cap large errors: a kernel that spills badly says little about similar kernels.
        errors = np.minimum(errors, np.median(errors) + 0.5) if len(seen) else errors
        across = self._covariance(seen)
        lower = np.linalg.cholesky(across[:, seen] + prior.noise**2 * np.eye(len(seen)))
        self._basis = np.linalg.solve(lower, across)
        self._mean = self._log_estimates + np.linalg.solve(lower, errors) @ self._basis

    @property
    def expected_us(self) -> Any:
        return np.exp(self._mean[: self._pool])

    def expected_improvement(self, best_us: float) -> Any:
        """Returns, for each candidate, the expected drop in log(best time) if it were timed."""
        p = self._prior
        total = p.level**2 + p.tile**2 + p.kernel**2 + p.own**2
        spread = np.sqrt(np.maximum(total - (self._basis**2).sum(0), 1e-8))[: self._pool]
        z = (math.log(best_us) - self._mean[: self._pool]) / spread
        return spread * (np.maximum(z, 0) + np.interp(np.abs(z), _DEVIATIONS, _EXCESS))

    def assume_timed(self, index: int) -> None:
        """Treats a candidate as timed at its expected time, so similar ones promise less."""
        row = self._covariance(np.array([index]))[0] - self._basis[:, index] @ self._basis
        scale = math.sqrt(max(row[index], 0) + self._prior.noise**2)
        self._basis = np.vstack([self._basis, row / scale])

    def _covariance(self, rows: Any) -> Any:
        p = self._prior
        tile_distance = _squared_distances(self._tiles[rows], self._tiles)
        near_tile = np.exp(-tile_distance / (2 * p.tile_length_scale**2))
        differing = (self._details[rows, None] != self._details[None]).sum(2)
        near_details = np.exp(-differing / max(1, self._details.shape[1]) / p.details_length_scale)
        same_kernel = (tile_distance < 1e-6) & (differing == 0)
        same_shape = self._places[rows, :1] == self._places[:, 0]
        shape_distance = _squared_distances(self._places[rows, 1:], self._places[:, 1:])
        near_shape = p.shared * np.exp(-shape_distance / (2 * p.shape_length_scale**2))
        kernels = near_tile * (p.tile**2 + p.kernel**2 * near_details) + p.own**2 * same_kernel
        return (p.level**2 + kernels) * (near_shape + (1 - p.shared) * same_shape)


@functools.lru_cache(maxsize=2**16)
def _codes(details: tuple[object, ...]) -> tuple[int, ...]:
    return tuple(map(hash, details))


def _squared_distances(some: Any, others: Any) -> Any:
    return (some**2).sum(1)[:, None] + (others**2).sum(1) - 2 * some @ others.T
