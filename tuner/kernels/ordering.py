"""The order in which a family offers its pairs of a kernel and a split count."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from tuner.kernels.grid import Grid

# Each further kernel of one tile ranks this much lower, so that the leaders are not all twins.
CROWDING = 0.04
# With more pairs than this, only each tile's best few kernels are considered at every split.
MAX_PAIRS = 30_000
SPLIT_TWINS = 8

Estimate = Callable[[Grid], Any]


@dataclass(frozen=True)
class Pairs:
    """Kernels down and splits across. `alive` says which of them are valid."""

    kernels: Grid
    splits: Any
    tile_fields: tuple[str, ...]

    def best_first(self, alive: Any, estimate: Estimate, limit: int | None) -> tuple[Grid, Any]:
        """By estimate, with twins of one tile and split moved down."""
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
        return self._at(kernel[order], split[order]), estimates[order]

    def each_kernel_first(
        self, alive: Any, estimate: Estimate, limit: int | None
    ) -> tuple[Grid, Any]:
        """Every kernel with its best split, and then the other pairs by estimate.

        The kernels go by their estimates with the fewest splits: that is the order which tables
        have measured, while the gain of a split is mostly the analytic model's guess.
        """
        kernel, split = np.nonzero(alive)
        k = self._at(kernel, split)
        estimates = estimate(k)
        by_estimate = np.argsort(estimates, kind="stable")
        by_split = np.argsort(k.split_k, kind="stable")
        best, fewest = (
            o[np.unique(kernel[o], return_index=True)[1]] for o in (by_estimate, by_split)
        )
        firsts = best[np.argsort(estimates[fewest], kind="stable")]
        order = np.r_[firsts, by_estimate[~np.isin(by_estimate, best)]][:limit]
        return k[order], estimates[order]

    def _shortlist(self, alive: Any, tiles: Any, estimate: Estimate) -> tuple[Any, Any, Any]:
        """Kernels, splits and estimates: every kernel at its first split, and the best at all."""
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
        numbers = np.zeros(len(self.kernels), dtype=np.int64)
        for name in self.tile_fields:
            numbers = numbers * 4099 + self.kernels.columns[name]
        return numbers

    def _at(self, kernel: Any, split: Any) -> Grid:
        return self.kernels[kernel].assign(split_k=self.splits[split])


def _least(values: Any, count: int | None) -> Any:
    """The places of the least values, in order. Equal values keep theirs."""
    most = np.partition(values, count)[count] if count and count < len(values) else np.inf
    chosen = np.flatnonzero(values <= most)
    return chosen[np.argsort(values[chosen], kind="stable")]


def _places(groups: Any) -> Any:
    """For each item, how many earlier ones are of its group."""
    by_group = np.argsort(groups, kind="stable")
    places = np.empty(len(groups), dtype=int)
    places[by_group] = np.arange(len(groups)) - np.searchsorted(groups[by_group], groups[by_group])
    return places
