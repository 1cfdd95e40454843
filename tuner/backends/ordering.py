"""The order in which a family offers its pairs of a kernel and a split count."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from tuner.backends.grid import Grid

# Each further kernel of one tile ranks this much lower, so that the leaders are not all twins.
CROWDING = 0.04
# With more pairs than this, a few scouts of each tile show which tiles and splits deserve a look.
MOST_UNSCOUTED = 30_000
SCOUTS = 3
LEAST_KEPT = 48
_GOLDEN = (5**0.5 - 1) / 2

Estimate = Callable[[Grid], Any]


@dataclass(frozen=True)
class Pairs:
    """Kernels down and splits across. `alive` says which of them are valid."""

    kernels: Grid
    splits: Any
    tile_fields: tuple[str, ...]

    def best_first(self, alive: Any, estimate: Estimate, limit: int | None) -> tuple[Grid, Any]:
        """By estimate, with twins of one tile and split moved down."""
        _, tiles = np.unique(self._tile_numbers(), return_inverse=True)
        if limit and np.count_nonzero(alive) > MOST_UNSCOUTED:
            alive = alive & self._promising(alive, tiles, estimate, max(LEAST_KEPT, limit))[tiles]
        kernel, split = np.nonzero(alive)
        k = self._at(kernel, split)
        estimates = estimate(k)
        order = np.argsort(estimates, kind="stable")
        places = _places((tiles[kernel] * len(self.splits) + split)[order])
        order = order[np.argsort(estimates[order] * (1 + CROWDING * places), kind="stable")][:limit]
        return k[order], estimates[order]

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

    def _promising(self, alive: Any, tiles: Any, estimate: Estimate, count: int) -> Any:
        """For each tile and split, whether its scouts put it among the best `count`."""
        running = np.flatnonzero(alive.any(axis=1))
        # Sorting by multiples of the golden ratio spreads the scouts over every other axis.
        running = running[np.argsort(running * _GOLDEN % 1)]
        scouts = running[_places(tiles[running]) < SCOUTS]
        scout, split = np.nonzero(alive[scouts])
        best = np.full((tiles.max() + 1, len(self.splits)), np.inf)
        np.minimum.at(best, (tiles[scouts[scout]], split), estimate(self._at(scouts[scout], split)))
        return best <= np.sort(best, axis=None)[:count][-1]

    def _tile_numbers(self) -> Any:
        numbers = np.zeros(len(self.kernels), dtype=np.int64)
        for name in self.tile_fields:
            numbers = numbers * 4099 + self.kernels.columns[name]
        return numbers

    def _at(self, kernel: Any, split: Any) -> Grid:
        return self.kernels[kernel].assign(split_k=self.splits[split])


def _places(groups: Any) -> Any:
    """For each item, how many earlier ones are of its group."""
    by_group = np.argsort(groups, kind="stable")
    places = np.empty(len(groups), dtype=int)
    places[by_group] = np.arange(len(groups)) - np.searchsorted(groups[by_group], groups[by_group])
    return places
