"""Orders a family's candidates, each of which is a pair of a kernel and a count of K splits.

`GeneratedFamily.rank` calls this module. The order mostly follows the cost model's estimates, but
starts with the opening: the first batch that a guided search times. The opening consists mostly of
proven kernels, which won a shape in the tables that the cost model was fitted to.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from tuner.kernels.grid import Grid

# For sorting, a kernel's estimate is raised by this share for each better kernel with the same tile
# and split. Without this penalty, the first candidates would all be variants of one tile.
CROWDING = 0.04
# With more than `MAX_PAIRS` pairs, only the best `SHORTLIST_PER_TILE` kernels of each tile are
# estimated at every split.
MAX_PAIRS = 30_000
SHORTLIST_PER_TILE = 8

# If the cost model lists proven kernels, the opening's length lies between these bounds.
MIN_OPENING, MAX_OPENING = 7, 14
# One place in this many goes to the best unproven candidate, so that the search also explores.
EXPLORING_PERIOD = 5
# A proven kernel is left out of the opening if its estimate is over this many times the lowest
# estimate of any proven kernel.
MAX_PROVEN_SLOWDOWN = 1.5
# Most kernels were proven without a split, so a split is chosen only if it promises this speed-up.
MIN_SPLIT_SPEEDUP = 1.25

Estimate = Callable[[Grid], Any]
"""Returns an array with the estimated time of each candidate in the grid."""


class _PairList(NamedTuple):
    """A list of (kernel, split) pairs, as three numpy arrays of the same length."""

    kernel: Any
    """Indices into `Pairs.kernels`."""
    split: Any
    """Indices into `Pairs.splits`."""
    estimates: Any
    """The estimated time of each pair."""

    def take(self, selection: Any) -> "_PairList":
        """Returns the pairs at these indices, in that order."""
        return _PairList(self.kernel[selection], self.split[selection], self.estimates[selection])

    def followed_by(self, other: "_PairList") -> "_PairList":
        return _PairList(
            np.concatenate([self.kernel, other.kernel]),
            np.concatenate([self.split, other.split]),
            np.concatenate([self.estimates, other.estimates]),
        )


@dataclass(frozen=True)
class Pairs:
    """Orders the pairs of `kernels` and `splits`, in one of two ways.

    A search normally uses `proven_first`. If the user names the kernels, it uses
    `each_kernel_first`, so that no named kernel waits behind another kernel's other splits.

    Both methods take `is_valid`, a boolean array with a row for each kernel and a column for each
    split. They return at most `limit` pairs, or all pairs if `limit` is None.
    """

    kernels: Grid
    """The kernels' parameters, as a numpy column for each parameter."""
    splits: Any
    """An array with the counts of K splits, such as [1, 2, 4]."""
    tile_fields: tuple[str, ...]
    """The columns of `kernels` that make up a tile, such as `block_m`, `block_n` and `block_k`."""

    def each_kernel_first(
        self, is_valid: Any, estimate: Estimate, limit: int | None
    ) -> tuple[Grid, Any]:
        """Lists every kernel with its best split, and then the other pairs by estimate.

        Returns:
            The pairs, as a grid of kernels with a column `split_k`, and their estimates.
        """
        one_per_kernel, others = self._one_pair_per_kernel(is_valid, estimate)
        return self._leading(one_per_kernel.followed_by(others), limit)

    def proven_first(
        self, is_valid: Any, proven: Any, estimate: Estimate, limit: int | None, *, unsplit: bool
    ) -> tuple[Grid, Any, int]:
        """Orders the pairs by estimate, after an opening that consists mostly of proven kernels.

        With P for a proven pair and E for the next pair by estimate, the order is PPPPE PPPPE ...
        until the proven pairs run out.

        `proven` has the indices of the proven kernels. If `unsplit`, each proven kernel is listed
        with its smallest valid count of splits.

        Returns:
            The pairs, their estimates, and the length of the opening.
        """
        # Ask for extra pairs, because some will be dropped as duplicates of proven pairs.
        extended_limit = limit + MAX_OPENING if limit else limit
        by_estimate = self._by_estimate(is_valid, estimate, extended_limit)
        if not is_valid[proven].any():
            grid, estimates = self._leading(by_estimate, limit)
            return grid, estimates, 0

        proven_pairs = self._proven_pairs(is_valid, proven, estimate, unsplit=unsplit)
        proven_count = len(proven_pairs.kernel)
        pairs = proven_pairs.followed_by(by_estimate)
        # A proven pair may also be in `by_estimate`, so keep only each pair's first occurrence.
        pair_ids = pairs.kernel * len(self.splits) + pairs.split
        pairs = pairs.take(np.sort(_first_occurrences(pair_ids)))

        run_length = EXPLORING_PERIOD - 1
        order = _interleaved(proven_count, len(pairs.kernel) - proven_count, run_length)
        grid, estimates = self._leading(pairs.take(order), limit)
        # The opening has the proven pairs, and the other pair that follows each full run of them.
        opening_size = max(MIN_OPENING, proven_count + proven_count // run_length)
        return grid, estimates, min(opening_size, MAX_OPENING)

    def _proven_pairs(
        self, is_valid: Any, proven: Any, estimate: Estimate, *, unsplit: bool
    ) -> _PairList:
        """Returns one pair for each of the proven kernels that belong in the opening."""
        only_proven = Pairs(self.kernels[proven], self.splits, self.tile_fields)
        min_speedup = np.inf if unsplit else MIN_SPLIT_SPEEDUP
        pairs, _ = only_proven._one_pair_per_kernel(is_valid[proven], estimate, min_speedup)
        is_close = pairs.estimates <= MAX_PROVEN_SLOWDOWN * pairs.estimates.min()
        max_proven = MAX_OPENING - MAX_OPENING // EXPLORING_PERIOD
        pairs = pairs.take(np.flatnonzero(is_close)[:max_proven])
        # Convert indices into `only_proven.kernels` to indices into `self.kernels`.
        return pairs._replace(kernel=proven[pairs.kernel])

    def _by_estimate(self, is_valid: Any, estimate: Estimate, limit: int | None) -> _PairList:
        """Returns the pairs in the order of their estimates, adjusted by `CROWDING`."""
        tiles = self._tile_ids()
        if limit and len(self.splits) > 1 and np.count_nonzero(is_valid) > MAX_PAIRS:
            pairs = self._shortlist(is_valid, tiles, estimate)
        else:
            kernel, split = np.nonzero(is_valid)
            pairs = self._estimated(kernel, split, estimate)
        # To save time, sort only the few thousand best estimates. The crowding penalty reorders
        # pairs, but should not lift a pair from beyond that many into the first `limit`.
        sorted_count = max(4096, 32 * limit) if limit else None
        pairs = pairs.take(_indices_of_smallest(pairs.estimates, sorted_count))
        tile_and_split = tiles[pairs.kernel] * len(self.splits) + pairs.split
        crowded_estimates = pairs.estimates * (1 + CROWDING * _ranks_in_group(tile_and_split))
        return pairs.take(np.argsort(crowded_estimates, kind="stable")[:limit])

    def _one_pair_per_kernel(
        self, is_valid: Any, estimate: Estimate, min_speedup: float = 1
    ) -> tuple[_PairList, _PairList]:
        """Returns one pair for each kernel, and separately all other pairs by estimate.

        Take a kernel that is valid with 1, 2 or 4 splits, and has its best estimate with 4. Its
        pair has 4 splits if that is at least `min_speedup` times as fast as 1 split, the fewest.
        Otherwise its pair has 1 split.

        The kernels are ordered by their estimates at the fewest splits. Those estimates were fitted
        to measured tables, while the gain of a split is mostly the analytic model's guess.
        """
        kernel, split = np.nonzero(is_valid)
        pairs = self._estimated(kernel, split, estimate)
        estimates = pairs.estimates
        by_estimate = np.argsort(estimates, kind="stable")
        by_split = np.argsort(self.splits[split], kind="stable")
        # For each kernel, `best` is the index in `pairs` of its pair with the lowest estimate, and
        # `fewest` is the index of its pair with the fewest splits.
        best = by_estimate[_first_occurrences(kernel[by_estimate])]
        fewest = by_split[_first_occurrences(kernel[by_split])]
        chosen = np.where(estimates[fewest] >= min_speedup * estimates[best], best, fewest)
        chosen_in_order = chosen[np.argsort(estimates[fewest], kind="stable")]
        others = by_estimate[~np.isin(by_estimate, chosen)]
        return pairs.take(chosen_in_order), pairs.take(others)

    def _shortlist(self, is_valid: Any, tiles: Any, estimate: Estimate) -> _PairList:
        """Returns estimates for only some pairs, where estimating all would take too long.

        Every kernel is estimated at its first valid split. The best `SHORTLIST_PER_TILE` kernels of
        each tile are then estimated at their other splits too.
        """
        kernel = np.flatnonzero(is_valid.any(axis=1))
        first_split = is_valid.argmax(axis=1)[kernel]
        at_first_split = self._estimated(kernel, first_split, estimate)

        order = np.argsort(at_first_split.estimates)
        is_shortlisted = _ranks_in_group(tiles[kernel[order]]) < SHORTLIST_PER_TILE
        shortlist = at_first_split.take(order[is_shortlisted])
        # This mask has a row for each shortlisted kernel, and a column for each split.
        is_other_split = np.arange(len(self.splits)) != shortlist.split[:, None]
        row, other_split = np.nonzero(is_valid[shortlist.kernel] & is_other_split)
        at_other_splits = self._estimated(shortlist.kernel[row], other_split, estimate)
        return at_first_split.followed_by(at_other_splits)

    def _tile_ids(self) -> Any:
        """Returns a hash of each kernel's tile sizes, so that equal tiles have equal ids."""
        ids = np.zeros(len(self.kernels), dtype=np.int64)
        for name in self.tile_fields:
            ids = ids * 4099 + self.kernels.columns[name]
        return ids

    def _estimated(self, kernel: Any, split: Any, estimate: Estimate) -> _PairList:
        return _PairList(kernel, split, estimate(self._grid(kernel, split)))

    def _leading(self, pairs: _PairList, limit: int | None) -> tuple[Grid, Any]:
        """Returns the first `limit` pairs as a grid, with their estimates."""
        return self._grid(pairs.kernel[:limit], pairs.split[:limit]), pairs.estimates[:limit]

    def _grid(self, kernel: Any, split: Any) -> Grid:
        return self.kernels[kernel].assign(split_k=self.splits[split])


def _interleaved(proven_count: int, other_count: int, run_length: int) -> Any:
    """Returns the indices that put one other item after each `run_length` proven items.

    The indices are into a list that has the proven items first. With 5 proven items, 2 others and a
    run of 4, they are [0, 1, 2, 3, 5, 4, 6].
    """
    # With a run of 4, the proven items get the keys 0, 1, 2, ... and the others get 3.5, 7.5, ...
    proven_keys = np.arange(proven_count)
    other_keys = run_length * np.arange(1, other_count + 1) - 0.5
    return np.argsort(np.concatenate([proven_keys, other_keys]))


def _first_occurrences(values: Any) -> Any:
    """Returns the index at which each distinct value first occurs, ordered by value."""
    _, indices = np.unique(values, return_index=True)
    return indices


def _indices_of_smallest(values: Any, count: int | None) -> Any:
    """Returns the indices of at least the `count` smallest values, or of all if `count` is None.

    The smallest value comes first, and equal values keep their order.
    """
    cutoff = np.partition(values, count)[count] if count and count < len(values) else np.inf
    chosen = np.flatnonzero(values <= cutoff)
    return chosen[np.argsort(values[chosen], kind="stable")]


def _ranks_in_group(groups: Any) -> Any:
    """Counts each item's earlier items in the same group: [7, 3, 7, 7] gives [0, 0, 1, 2]."""
    by_group = np.argsort(groups, kind="stable")
    sorted_groups = groups[by_group]
    group_starts = np.searchsorted(sorted_groups, sorted_groups)
    ranks = np.empty(len(groups), dtype=int)
    ranks[by_group] = np.arange(len(groups)) - group_starts
    return ranks
