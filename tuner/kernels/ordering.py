"""Orders a family's candidates, each of which is a pair of a kernel and a split count.

A kernel is "proven" if it won a shape in the tables that the cost model was fitted to. The
"opening" is the first batch that a guided search times.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from tuner.kernels.grid import Grid

# A kernel's estimate is raised by this share for each better kernel with the same tile and split,
# so that the leaders do not all share one tile.
CROWDING = 0.04
# With more pairs than this, only each tile's best few kernels are considered at every split.
MAX_PAIRS = 30_000
SPLIT_TWINS = 8

# If the cost model lists proven kernels, the opening's length lies between these bounds.
MIN_OPENING, MAX_OPENING = 7, 14
# One place in this many goes to the best unproven candidate, so that the search also explores.
EXPLORING_PERIOD = 5
# A proven kernel loses its place if its estimate is over this many times the best proven one's.
MAX_PROVEN_SLOWDOWN = 1.5
# Most kernels were proven without a split, so a split is chosen only if it promises this speed-up.
MIN_SPLIT_SPEEDUP = 1.25

Estimate = Callable[[Grid], Any]


@dataclass(frozen=True)
class Pairs:
    """Orders the pairs of `kernels` and `splits`.

    Each method takes `alive`, which has a row for each kernel and a column for each split, and says
    which pairs are valid.
    """

    kernels: Grid
    splits: Any
    tile_fields: tuple[str, ...]

    def each_kernel_first(
        self, alive: Any, estimate: Estimate, limit: int | None
    ) -> tuple[Grid, Any]:
        """Returns every kernel with its best split, and then the other pairs by estimate.

        The kernels are ordered by their estimates at the fewest splits, because tables have
        measured that order. The gain of a split is mostly the analytic model's guess.
        """
        kernel, split, estimates, _ = self._each_kernel(alive, estimate)
        return self._at(kernel[:limit], split[:limit]), estimates[:limit]

    def proven_first(
        self, alive: Any, proven: Any, estimate: Estimate, limit: int | None, *, unsplit: bool
    ) -> tuple[Grid, Any, int]:
        """Orders the pairs by estimate, after an opening that consists mostly of proven kernels.

        `proven` holds those kernels' indices. If `unsplit`, they keep their fewest splits.

        Returns:
            The pairs, their estimates, and the length of the opening.
        """
        kernel, split, estimates = self._by_estimate(alive, estimate, limit and limit + MAX_OPENING)
        own = Pairs(self.kernels[proven], self.splits, self.tile_fields)
        if not alive[proven].any():
            return self._at(kernel[:limit], split[:limit]), estimates[:limit], 0
        row, own_split, own_estimates, count = own._each_kernel(
            alive[proven], estimate, np.inf if unsplit else MIN_SPLIT_SPEEDUP
        )
        is_close = own_estimates[:count] <= MAX_PROVEN_SLOWDOWN * own_estimates[:count].min()
        taken = np.flatnonzero(is_close)[: MAX_OPENING - MAX_OPENING // EXPLORING_PERIOD]
        kernel, split = np.r_[proven[row[taken]], kernel], np.r_[own_split[taken], split]
        estimates = np.r_[own_estimates[taken], estimates]
        distinct = np.sort(np.unique(kernel * len(self.splits) + split, return_index=True)[1])
        # The proven pairs get the sort keys 0, 1, 2, ... The others get 3.5, 7.5, ..., which puts
        # one of them after each run of four proven pairs.
        run = EXPLORING_PERIOD - 1
        turns = np.r_[: len(taken), run * np.arange(1, len(distinct) - len(taken) + 1) - 0.5]
        order = distinct[np.argsort(turns)][:limit]
        opening = max(MIN_OPENING, len(taken) + len(taken) // run)
        return self._at(kernel[order], split[order]), estimates[order], min(opening, MAX_OPENING)

    def _by_estimate(
        self, alive: Any, estimate: Estimate, limit: int | None
    ) -> tuple[Any, Any, Any]:
        """Returns the pairs' kernels, splits and estimates, in the order of the estimates.

        A pair moves down for each better one with the same tile and split.
        """
        tiles = self._tile_numbers()
        if limit and len(self.splits) > 1 and np.count_nonzero(alive) > MAX_PAIRS:
            kernel, split, estimates = self._shortlist(alive, tiles, estimate)
        else:
            kernel, split = np.nonzero(alive)
            estimates = estimate(self._at(kernel, split))
        # Crowding only moves kernels down, so the leaders are among the best few by estimate.
        order = _least(estimates, limit and max(4096, 32 * limit))
        places = _places(tiles[kernel[order]] * len(self.splits) + split[order])
        order = order[np.argsort(estimates[order] * (1 + CROWDING * places), kind="stable")][:limit]
        return kernel[order], split[order], estimates[order]

    def _each_kernel(
        self, alive: Any, estimate: Estimate, min_speedup: float = 1
    ) -> tuple[Any, Any, Any, int]:
        """Returns kernels, splits and estimates, with one pair of each kernel first.

        The fourth value is the count of those first pairs.
        """
        kernel, split = np.nonzero(alive)
        k = self._at(kernel, split)
        estimates = estimate(k)
        by_estimate = np.argsort(estimates, kind="stable")
        by_split = np.argsort(k.split_k, kind="stable")
        best, fewest = (
            o[np.unique(kernel[o], return_index=True)[1]] for o in (by_estimate, by_split)
        )
        best = np.where(estimates[fewest] >= min_speedup * estimates[best], best, fewest)
        firsts = best[np.argsort(estimates[fewest], kind="stable")]
        order = np.r_[firsts, by_estimate[~np.isin(by_estimate, best)]]
        return kernel[order], split[order], estimates[order], len(firsts)

    def _shortlist(self, alive: Any, tiles: Any, estimate: Estimate) -> tuple[Any, Any, Any]:
        """Estimates each kernel at its first valid split, and each tile's best at every split."""
        kernel = np.flatnonzero(alive.any(axis=1))
        first = alive.argmax(axis=1)[kernel]
        estimates = estimate(self._at(kernel, first))
        order = np.argsort(estimates)
        best = order[_places(tiles[kernel[order]]) < SPLIT_TWINS]
        is_other = np.arange(len(self.splits)) != first[best, None]
        row, split = np.nonzero(alive[kernel[best]] & is_other)
        again = kernel[best[row]]
        others = estimate(self._at(again, split))
        return np.r_[kernel, again], np.r_[first, split], np.r_[estimates, others]

    def _tile_numbers(self) -> Any:
        """Returns a number for each kernel that is the same for kernels with the same tile."""
        numbers = np.zeros(len(self.kernels), dtype=np.int64)
        for name in self.tile_fields:
            numbers = numbers * 4099 + self.kernels.columns[name]
        return numbers

    def _at(self, kernel: Any, split: Any) -> Grid:
        return self.kernels[kernel].assign(split_k=self.splits[split])


def _least(values: Any, count: int | None) -> Any:
    """Returns the indices of the least values, in order. Equal values keep their order."""
    most = np.partition(values, count)[count] if count and count < len(values) else np.inf
    chosen = np.flatnonzero(values <= most)
    return chosen[np.argsort(values[chosen], kind="stable")]


def _places(groups: Any) -> Any:
    """Returns, for each item, how many earlier items are in the same group."""
    by_group = np.argsort(groups, kind="stable")
    places = np.empty(len(groups), dtype=int)
    places[by_group] = np.arange(len(groups)) - np.searchsorted(groups[by_group], groups[by_group])
    return places
