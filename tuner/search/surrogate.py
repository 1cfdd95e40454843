"""Corrects the cost model's estimates by measured times, with a Gaussian process.

The process models a kernel's error, log(measured time / estimate). Errors are correlated between
kernels with similar tiles, between kernels with equal details (the parameters other than the tile),
and between shapes of similar sizes. `strategy.Guided` uses the posterior to choose what to time.
"""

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
# `expected_improvement` interpolates in this table, because numpy has no normal CDF.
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

    Standard deviations are in log(time), and length scales in log2 of a size. The values were
    chosen by replaying the search on recorded H100 timings.
    """

    level: float = 0.3
    """The deviation of the error that all kernels of a shape share."""
    tile: float = 0.10
    """The deviation of the error that is due to a kernel's tile."""
    tile_length_scale: float = 0.9
    kernel: float = 0.07
    """The deviation of the error that is due to a kernel's details."""
    details_length_scale: float = 0.5
    """The share of differing details at which two kernels' correlation falls to 1/e."""
    own: float = 0.025
    """The deviation of the error that one kernel shares with no other."""
    noise: float = 0.015
    """The deviation of a measurement."""
    shape_length_scale: float = 2.5
    shared: float = 0.75
    """The share of a kernel's error that carries over to a very similar shape."""


class Surrogate:
    """The posterior over the times of the candidates in `pool`, which are of one family and shape.

    The private arrays have an entry (in `_basis`, a column) for each point. The points are the
    pool's candidates, followed by the observations.
    """

    def __init__(
        self,
        problem: Problem,
        pool: Sequence[Ranked],
        observations: Sequence[Observation],
        prior: Prior = Prior(),
    ) -> None:
        self._prior = prior
        self._pool_size = len(pool)
        entries = [*pool, *(observation.entry for observation in observations)]
        self._tiles = np.array([entry.tile for entry in entries])  # log2 of each tile's sizes
        # Details are compared only for equality, so their hashes are enough.
        self._details = np.array([_hashes(entry.details) for entry in entries])
        self._log_estimates = np.log([entry.estimate_us for entry in entries])

        # Give each point the id and the log2 sizes of its shape. Consecutive points mostly share a
        # shape, so these are computed once for each run of such points, and then repeated.
        shapes, run_lengths = [problem], [len(pool)]
        for shape, run in itertools.groupby(observation.problem for observation in observations):
            shapes.append(shape)
            run_lengths.append(len(list(run)))
        id_of_shape = {shape: index for index, shape in enumerate(shapes)}
        self._shape_ids = np.repeat([id_of_shape[shape] for shape in shapes], run_lengths)
        log_sizes = [np.log2(shape.sizes()) for shape in shapes]
        self._log_sizes = np.repeat(log_sizes, run_lengths, axis=0)

        observed = np.arange(len(pool), len(entries))
        errors = np.log([o.time_us for o in observations]) - self._log_estimates[observed]
        if observations:
            # Cap large errors: a kernel that spills badly says little about similar kernels.
            errors = np.minimum(errors, np.median(errors) + 0.5)
        # With K the covariance and L the Cholesky factor of K[observed, observed] plus noise,
        # `_basis` is L^-1 K[observed, :], and the posterior covariance is K - _basis.T @ _basis.
        covariance = self._covariance(observed)
        noise = prior.noise**2 * np.eye(len(observed))
        cholesky = np.linalg.cholesky(covariance[:, observed] + noise)
        self._basis = np.linalg.solve(cholesky, covariance)
        # The posterior mean of log(time) is the log estimate plus the predicted error.
        self._mean = self._log_estimates + np.linalg.solve(cholesky, errors) @ self._basis

    @property
    def expected_us(self) -> Any:
        """Each candidate's estimated time, corrected by the observations."""
        return np.exp(self._mean[: self._pool_size])

    def expected_improvement(self, best_us: float) -> Any:
        """Returns, for each candidate, the expected drop in log(best time) if it were timed."""
        prior = self._prior
        prior_variance = prior.level**2 + prior.tile**2 + prior.kernel**2 + prior.own**2
        variance = np.maximum(prior_variance - (self._basis**2).sum(0), 1e-8)
        deviation = np.sqrt(variance)[: self._pool_size]
        # `z` is how many standard deviations the candidate is expected to beat `best_us` by. The
        # result is the usual deviation * (z * cdf(z) + pdf(z)), in a form that can use `_EXCESS`.
        z = (math.log(best_us) - self._mean[: self._pool_size]) / deviation
        return deviation * (np.maximum(z, 0) + np.interp(np.abs(z), _DEVIATIONS, _EXCESS))

    def assume_timed(self, index: int) -> None:
        """Conditions on a candidate as if it had been timed at its expected time.

        The variance of similar candidates falls, so a batch does not fill up with near copies.
        """
        # One more observation adds one row to `_basis`: the candidate's posterior covariance with
        # every point, divided by the observation's standard deviation. The mean does not change.
        prior_row = self._covariance(np.array([index]))[0]
        posterior_row = prior_row - self._basis[:, index] @ self._basis
        scale = math.sqrt(max(posterior_row[index], 0) + self._prior.noise**2)
        self._basis = np.vstack([self._basis, posterior_row / scale])

    def _covariance(self, rows: Any) -> Any:
        """Returns the prior covariance of the points at the indices `rows` with all points.

        It is the covariance of two points' kernels, multiplied by the correlation of their shapes.
        Each `near_` array is largest where two points agree, and falls towards 0 as they differ.
        """
        prior = self._prior
        tile_distance = _squared_distances(self._tiles[rows], self._tiles)
        near_tile = np.exp(-tile_distance / (2 * prior.tile_length_scale**2))
        differing_details = (self._details[rows, None] != self._details[None]).sum(2)
        differing_share = differing_details / max(1, self._details.shape[1])
        near_details = np.exp(-differing_share / prior.details_length_scale)
        same_kernel = (tile_distance < 1e-6) & (differing_details == 0)
        similar_kernels = near_tile * (prior.tile**2 + prior.kernel**2 * near_details)
        kernel_covariance = similar_kernels + np.where(same_kernel, prior.own**2, 0)

        same_shape = self._shape_ids[rows, None] == self._shape_ids
        shape_distance = _squared_distances(self._log_sizes[rows], self._log_sizes)
        near_shape = prior.shared * np.exp(-shape_distance / (2 * prior.shape_length_scale**2))
        shape_correlation = near_shape + np.where(same_shape, 1 - prior.shared, 0)
        return (prior.level**2 + kernel_covariance) * shape_correlation


@functools.lru_cache(maxsize=2**16)
def _hashes(details: tuple[object, ...]) -> tuple[int, ...]:
    return tuple(map(hash, details))


def _squared_distances(some: Any, others: Any) -> Any:
    """Returns the squared distance from each row of `some` to each row of `others`."""
    # This expands |a - b|^2 to |a|^2 + |b|^2 - 2 a.b.
    return (some**2).sum(1)[:, None] + (others**2).sum(1) - 2 * some @ others.T
