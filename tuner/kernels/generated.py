"""Defines the base class of kernel families that generate their kernels from a template.

A family gets from its template's parameters to a ranked list of candidates in three steps:

1. `kernels` combines the values of every *axis*, such as `block_m` in (16, 32, 64), into a `Grid`,
   which has a numpy array for each parameter. It drops the kernels that do not fit the device.
2. `valid_pairs` pairs those kernels with counts of K splits, and drops the pairs that do not suit
   the shape.
3. `rank` orders the remaining pairs by the cost model's estimates.

Kernels are dropped by *rules*. A rule is the reason for a rejection, with a boolean array that is
true for the kernels that pass: `yield "the tile is too tall", k.block_m <= 256`.
"""

import copy
import dataclasses
import functools
from abc import abstractmethod
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any, ClassVar, NamedTuple

import numpy as np
from typing_extensions import Self

from tuner.devices import Device
from tuner.errors import TuneError
from tuner.grouping import grouped
from tuner.kernels import cost
from tuner.kernels.candidate import Candidate
from tuner.kernels.family import Family, P, Ranked, Ranking
from tuner.kernels.grid import Grid, Rules, apply_rules
from tuner.kernels.naming import NameFormat
from tuner.kernels.ordering import Pairs
from tuner.kernels.requirements import at_most
from tuner.kernels.space import TILE_AXES, Axes, Space, ck_name, read_axes
from tuner.paths import INSTANCES

MAX_SPLIT_K = 64
_OPS_WITH_GEMM_TILES = ("gemm", "moe")


class ValidPairs(NamedTuple):
    """The pairs of a kernel and a split count that a search may try on one shape."""

    kernels: Grid
    splits: Any
    is_valid: Any
    """A boolean array with a row for each kernel and a column for each split."""
    rejected: Counter[str]
    """How many of the invalid pairs each rule pruned."""

    @property
    def count_valid(self) -> int:
        return int(np.count_nonzero(self.is_valid))

    def as_grid(self) -> Grid:
        """Returns a grid with one entry for each valid pair, and with a `split_k` column."""
        kernel, split = np.nonzero(self.is_valid)
        return self.kernels[kernel].assign(split_k=self.splits[split])


class GeneratedFamily(Family[P]):
    """Generates, prunes and ranks kernels. A subclass gives the axes, the rules and the cost.

    In every method, `k` holds kernels' parameters, usually as a `Grid`. A `Space` has the user's
    limits on the search: other values for some axes, or a list of kernels by name.
    """

    space_file: ClassVar[str]
    """The file of default axes, under `instances/`. An axis named `split_k` turns split-K on."""
    tile_fields: ClassVar[tuple[str, ...]] = ("block_m", "block_n", "block_k")
    """The parameters that give the size of a block's tile."""

    def __init__(self) -> None:
        self._kernels_cache: dict[object, tuple[Grid, Counter[str]]] = {}
        """Caches the results of `kernels`."""
        self._proven_cache: dict[Grid, Any] = {}
        """Caches the results of `_is_proven`."""

    @abstractmethod
    def names(self, problem: P) -> NameFormat:
        """Returns the format of the kernels' names. Its fields are the columns of every grid."""

    def generate(self, axes: Axes, problem: P, device: Device) -> Grid:
        """Returns every kernel that the axes describe, whatever the problem's sizes are."""
        return Grid.product(**axes)

    @abstractmethod
    def kernel_rules(self, k: Grid, problem: P, device: Device) -> Rules:
        """Yields the rules that a kernel must pass to compile and fit the device, at any sizes."""

    @abstractmethod
    def shape_rules(self, k: Grid, problem: P, device: Device) -> Rules:
        """Yields the rules that relate a kernel and its `k.split_k` to the problem's sizes."""

    @abstractmethod
    def tiling(self, k: Grid, problem: P, device: Device) -> cost.Tiling:
        """Returns the work of each kernel, as the cost model sees it."""

    def worth_trying(self, k: Grid, problem: P, device: Device) -> Rules:
        """Yields rules that drop valid but unpromising kernels, from the default search only."""
        yield from ()

    def toolchain_rules(self, k: Grid, problem: P, device: Device) -> Rules:
        """Yields the limits of this machine's compiler, which apply to searches but not to rows."""
        yield from ()

    def estimate_us(self, k: Grid, problem: P, device: Device) -> Any:
        """Returns each kernel's estimated time: an analytic time, times a fitted correction."""
        model = self.coefficients
        analytic_us, factor = cost.estimate(self.tiling(k, problem, device), device, model)
        if model.knows_splits or not np.any(k.split_k > 1):
            return analytic_us * factor
        # The model was not fitted to split-K timings, so the unsplit kernel sets two floors that
        # keep a split from looking too fast.
        unsplit = self.tiling(k.assign(split_k=1), problem, device)
        unsplit_us, unsplit_factor = cost.estimate(unsplit, device, model)
        # If the unsplit kernel already fills the device, a split only adds its overhead.
        is_needless_split = (k.split_k > 1) & (unsplit.blocks > 2 * device.cu_num)
        min_us = np.where(is_needless_split, unsplit_us + model.split_us, 0)
        floored_us = np.maximum(analytic_us, min_us)
        floored_factor = np.maximum(factor, unsplit_factor)
        return floored_us * floored_factor

    def proven_kernels(self, problem: P) -> Iterator[dict[str, int | str]]:
        """Yields the parameters of the kernels that won shapes in the cost model's data."""
        parsed = map(self.names(problem).parse, self.coefficients.proven)
        return filter(None, parsed)  # a name in another format parses to None

    def deterministic(self, k: Any, problem: P) -> Any:
        """Returns, for each kernel, whether it gives the same bits on every call."""
        return True

    @functools.cached_property
    def coefficients(self) -> cost.Coefficients:
        return cost.coefficients(self.model_file)

    def with_model(self, coefficients: cost.Coefficients) -> Self:
        """Returns a copy of the family that ranks by other coefficients."""
        family = copy.copy(self)
        family.coefficients = coefficients
        family._proven_cache = {}
        return family

    @property
    def model_file(self) -> Path:
        """Where `tune fit` puts this family's coefficients, under `instances/` or TUNE_MODEL."""
        return Path(self.space_file).with_suffix(".model.json")

    @functools.cached_property
    def default_axes(self) -> Axes:
        return read_axes(INSTANCES / self.space_file)

    def parameters(self, problem: P, candidate: Candidate) -> Any:
        """Returns one kernel's parameters as attributes, for templates and launches."""
        return SimpleNamespace(**self._parse(problem, candidate))

    def named_parameters(self, problem: P, candidate: Candidate) -> dict[str, Any]:
        """Returns one kernel's parameters under its library's own names, for people to read."""
        return dict(self.names(problem).parse(candidate.kernel) or {})

    def tile_axes(self, k: Grid, problem: P) -> dict[str, Any]:
        """Returns the grid's columns for the tile sizes in `TILE_AXES` that this family has."""
        return {axis: k.columns[axis] for axis in TILE_AXES.values() if axis in k.columns}

    def kernels(self, problem: P, device: Device, space: Space) -> tuple[Grid, Counter[str]]:
        """Returns the kernels that fit the device, and how many kernels each rule rejected."""
        key = (device.gfx, problem.kind, *space.axes.items(), space.kernels)
        if key not in self._kernels_cache:
            grid = self._unpruned(problem, device, space)
            grid = self._with_asked_tiles(grid, problem, space)
            is_valid, rejected = apply_rules(self.kernel_rules(grid, problem, device), (len(grid),))
            self._kernels_cache[key] = grid[is_valid], rejected
        return self._kernels_cache[key]

    def valid_pairs(self, kernels: Grid, problem: P, device: Device, space: Space) -> ValidPairs:
        """Applies the rules that depend on the shape to kernels that fit the device."""
        splits = self._splits(problem, space)
        k = kernels.against(split_k=splits)  # its arrays broadcast to [kernels, splits]
        rules = self._search_rules(k, problem, device, space)
        is_valid, rejected = apply_rules(rules, (len(kernels), len(splits)))
        return ValidPairs(kernels, np.array(splits), is_valid, rejected)

    def rank(self, problem: P, device: Device, space: Space, limit: int | None) -> Ranking:
        kernels, rejected_for_device = self.kernels(problem, device, space)
        is_proven = self._is_proven(problem, kernels)
        # A consumer such as AITER may be able to run only some kernels. `valid_pairs` applies its
        # rule too, but the rule rejects most families entirely, so applying it first saves time.
        if space.consumer_rule:
            can_run = space.consumer_rule(self, kernels.assign(split_k=1), problem)
            kept = np.broadcast_to(can_run, len(kernels))
            kernels, is_proven = kernels[kept], is_proven[kept]
        valid = self.valid_pairs(kernels, problem, device, space)
        rejected = rejected_for_device + valid.rejected
        valid_count = valid.count_valid
        if not valid_count:
            return Ranking([], 0, rejected)

        pairs = Pairs(kernels, valid.splits, self.tile_fields)
        estimate = functools.partial(self._estimates, problem=problem, device=device)
        # `leaders` are the best `limit` pairs. The first `opening_size` of them are the opening,
        # which a guided search times before it chooses any candidate itself.
        if space.kernels:
            # Each of the user's kernels comes once before any kernel comes with a second split.
            leaders, estimates = pairs.each_kernel_first(valid.is_valid, estimate, limit)
            opening_size = 0
        else:
            proven = np.flatnonzero(is_proven)
            # The opening has each proven kernel at only one split count. A consumer with a rule may
            # later refuse a large count, so for such a consumer the smallest count is listed.
            leaders, estimates, opening_size = pairs.proven_first(
                valid.is_valid, proven, estimate, limit, unsplit=bool(space.consumer_rule)
            )
        entries = self._entries(problem, leaders, estimates)
        entries[:opening_size] = [
            entry._replace(is_in_opening=True) for entry in entries[:opening_size]
        ]
        return Ranking(entries, valid_count, rejected)

    def describe(self, problem: P, device: Device, candidates: Sequence[Candidate]) -> list[Ranked]:
        """Returns the entries that these candidates would have in a ranking."""
        k = self.grid_of(problem, candidates)
        return self._entries(problem, k, self.estimate_us(k, problem, device))

    def grid_of(self, problem: P, candidates: Sequence[Candidate]) -> Grid:
        return Grid.of([self._parse(problem, candidate) for candidate in candidates])

    def owns(self, problem: P, kernel: str) -> bool:
        return self.names(problem).parse(kernel) is not None

    def why_invalid(self, problem: P, device: Device, candidate: Candidate) -> str | None:
        """Returns why the candidate cannot run the shape: the first rule that it fails, or None."""
        k = self.grid_of(problem, [candidate])
        for rules in (self.kernel_rules, self.shape_and_split_rules):
            _, rejected = apply_rules(rules(k, problem, device), shape=(1,))
            if rejected:
                return next(iter(rejected))
        return None

    def axis_names(self) -> Collection[str]:
        return self.default_axes.keys()

    def expected_us(self, problem: P, device: Device, candidate: Candidate) -> float:
        """Returns the analytic time, which lookup uses to scale a row's time to another size.

        The fitted correction is left out, because it only compares kernels at the same size.
        """
        tiling = self.tiling(self.grid_of(problem, [candidate]), problem, device)
        # A tuned tile often fills the CUs exactly, so a slightly larger size needs another round of
        # blocks. `rounding=1` counts a partly filled round as a whole one.
        model = dataclasses.replace(self.coefficients, rounding=1)
        times_us = cost.parts(tiling, device, model).total_us(model.overlap)
        return float(np.max(times_us))  # `times_us` has only one value

    def is_deterministic(self, problem: P, candidate: Candidate) -> bool:
        return bool(self.deterministic(self.parameters(problem, candidate), problem))

    def _parse(self, problem: P, candidate: Candidate) -> dict[str, int | str]:
        parameters = self.names(problem).parse(candidate.kernel)
        if parameters is None:
            raise TuneError(f"'{candidate.kernel}' is not a kernel of {self.title}")
        return parameters | {"split_k": candidate.split_k}

    def _is_proven(self, problem: P, kernels: Grid) -> Any:
        """Returns a boolean array that is true for each proven kernel."""
        if kernels not in self._proven_cache:
            is_proven = np.zeros(len(kernels), dtype=bool)
            for kernel in self.proven_kernels(problem):
                is_proven[kernels.find(kernel)] = True
            self._proven_cache[kernels] = is_proven
        return self._proven_cache[kernels]

    def _axes(self, space: Space) -> Axes:
        """Returns the family's axes, with the user's values in place of the defaults.

        An axis of words accepts only its default words. An axis of numbers accepts its defaults,
        and any other positive number.
        """
        axes = {}
        for name, defaults in self.default_axes.items():
            axes[name] = space.axes.get(name, defaults)
            takes_words = isinstance(defaults[0], str)
            for value in axes[name]:
                is_positive_number = not isinstance(value, str) and value != 0
                if value in defaults or (is_positive_number and not takes_words):
                    continue
                remedy = f"one of {', '.join(map(str, defaults))}" if takes_words else "1 or more"
                raise TuneError(f"--space: {ck_name(name)} cannot be {value!r}; use {remedy}")
        return axes

    def _splits(self, problem: P, space: Space) -> Sequence[int]:
        """Returns the split counts to try. The rules reject any that the family cannot do."""
        splits: Any = self._axes(space).get("split_k", (1,))
        # The user's `split_k` axis applies even to a family that has no such axis by default.
        if problem.op in _OPS_WITH_GEMM_TILES and "split_k" in space.axes:
            return [split for split in space.axes["split_k"] if isinstance(split, int) and split]
        # A user's list of kernels may give further split counts.
        listed = (split for name, split in space.kernel_splits if self.owns(problem, name))
        return list(dict.fromkeys([*splits, *listed]))

    def _with_asked_tiles(self, k: Grid, problem: P, space: Space) -> Grid:
        """Keeps only the kernels with the tile sizes that the user asked for.

        A family may derive a size such as `m_repeat` from its other axes, and then `generate`
        ignores the user's values for that size.
        """
        asked = [axis for axis in TILE_AXES.values() if axis in space.axes]
        if not asked or problem.op not in _OPS_WITH_GEMM_TILES:
            return k
        with np.errstate(divide="ignore"):  # a kernel name from the user may contain a zero
            tile = self.tile_axes(k, problem)
        is_asked = np.ones(len(k), dtype=bool)
        for axis in asked:
            if axis in tile:
                is_asked &= np.isin(tile[axis], space.axes[axis])
            else:  # the family's kernels have no such tile size
                is_asked[:] = False
        return k[is_asked]

    def _listed_split_rules(self, k: Grid, problem: P, space: Space) -> Rules:
        """Yields the rule that limits each kernel to the split counts that the user's list gives.

        A kernel that is listed without a split count keeps the family's default counts. The rule's
        array has a row for each kernel and a column for each split count.
        """
        if "split_k" in space.axes:  # the user's axis overrides the list
            return
        names = self.names(problem)
        # In `k`, each parameter has the shape [kernels, 1], and `split_k` has [1, splits].
        kernels = Grid({field: k.columns[field].ravel() for field in names.fields})
        is_allowed = np.ones((len(kernels), k.split_k.size), dtype=bool)
        is_allowed &= np.isin(k.split_k, self.default_axes.get("split_k", (1,)))
        for name, pairs in grouped(space.kernel_splits, lambda pair: pair[0]).items():
            if parameters := names.parse(name):
                listed_splits = [split for _, split in pairs]
                is_allowed[kernels.find(parameters)] = np.isin(k.split_k, listed_splits)
        yield "the --space file lists this kernel with another split_k", is_allowed

    def _unpruned(self, problem: P, device: Device, space: Space) -> Grid:
        """Returns the space's kernels before any rule: generated from axes, or listed by name."""
        names = self.names(problem)
        if space.kernels is None:
            axes = {name: axis for name, axis in self._axes(space).items() if name != "split_k"}
            return self.generate(axes, problem, device).only(names.fields)
        listed = [parameters for parameters in map(names.parse, space.kernels) if parameters]
        if listed:
            return Grid.of(listed)
        # No listed kernel is of this family. The rules still need columns of the right types.
        empty_columns = {}
        for field in names.fields:
            empty_columns[field] = np.array([], dtype=str if field in names.words else int)
        return Grid(empty_columns)

    def shape_and_split_rules(self, k: Grid, problem: P, device: Device) -> Rules:
        """Yields the limit on `split_k`, followed by the family's `shape_rules`."""
        if "split_k" in self.default_axes:
            yield f"split_k is over {MAX_SPLIT_K}", at_most("it", k.split_k, MAX_SPLIT_K)
        else:
            yield "split_k is over 1, and this family does not split K", k.split_k <= 1
        yield from self.shape_rules(k, problem, device)

    def _search_rules(self, k: Grid, problem: P, device: Device, space: Space) -> Rules:
        """Yields every rule that a search applies to pairs of a kernel and a split count."""
        if space.kernel_splits:
            yield from self._listed_split_rules(k, problem, space)
        yield from self.shape_and_split_rules(k, problem, device)
        yield from self.toolchain_rules(k, problem, device)
        if not space.is_narrowed:
            yield from self.worth_trying(k, problem, device)
        if space.deterministic:
            yield "not deterministic", self.deterministic(k, problem)
        if space.consumer_rule:
            yield "the consumer cannot run it", space.consumer_rule(self, k, problem)

    def _estimates(self, k: Grid, problem: P, device: Device) -> Any:
        """Returns `estimate_us` as an array with a value for each kernel, even if all are equal."""
        return np.broadcast_to(self.estimate_us(k, problem, device), len(k))

    def _entries(self, problem: P, k: Grid, estimates: Any) -> list[Ranked]:
        """Converts a grid of candidates and their estimates into the entries of a ranking.

        The search judges how alike two entries are by their log tile sizes and their other fields.
        """
        names = self.names(problem)
        tile_columns = [k.columns[name] for name in (*self.tile_fields, "split_k")]
        log_tiles = np.log2(tile_columns).T.tolist()  # one list of logarithms for each candidate
        detail_fields = [name for name in names.fields if name not in self.tile_fields]
        entries = []
        for kernel, estimate_us, tile in zip(
            k.records(), estimates.tolist(), log_tiles, strict=True
        ):
            candidate = Candidate(self.backend, names.format(kernel), kernel["split_k"])
            details = tuple(kernel[name] for name in detail_fields)
            entries.append(Ranked(candidate, estimate_us, tuple(tile), details))
        return entries
