"""Defines the base of families that generate kernels from axes and rules, and rank them by cost."""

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
    """The pairs of a kernel and a split that a search may try on one shape."""

    kernels: Grid
    splits: Any
    is_valid: Any
    """A boolean array with a row for each kernel and a column for each split."""
    rejected: Counter[str]
    """How many of the other pairs each rule pruned."""

    @property
    def count_valid(self) -> int:
        return int(np.count_nonzero(self.is_valid))

    def as_grid(self) -> Grid:
        kernel, split = np.nonzero(self.is_valid)
        return self.kernels[kernel].assign(split_k=self.splits[split])


class GeneratedFamily(Family[P]):
    """Generates, prunes and ranks kernels. A subclass gives the axes, the rules and the cost.

    In every method, `k` is a `Grid` of kernels.
    """

    space_file: ClassVar[str]
    """The file of default axes, under `instances/`. An axis named `split_k` turns split-K on."""
    tile_fields: ClassVar[tuple[str, ...]] = ("block_m", "block_n", "block_k")

    def __init__(self) -> None:
        self._spaces: dict[object, tuple[Grid, Counter[str]]] = {}
        self._proven: dict[Grid, Any] = {}

    @abstractmethod
    def names(self, problem: P) -> NameFormat:
        """Returns the format of the kernels' names. Its fields are the columns of every grid."""

    def generate(self, axes: Axes, problem: P, device: Device) -> Grid:
        """Returns every kernel that the axes describe. It must not read the problem's sizes."""
        return Grid.product(**axes)

    @abstractmethod
    def kernel_rules(self, k: Grid, problem: P, device: Device) -> Rules:
        """Yields the rules for compiling and fitting the device, which hold for any sizes."""

    @abstractmethod
    def shape_rules(self, k: Grid, problem: P, device: Device) -> Rules:
        """Yields the rules that relate a kernel and its `k.split_k` to the problem's sizes."""

    @abstractmethod
    def tiling(self, k: Grid, problem: P, device: Device) -> cost.Tiling:
        """Returns the work of each kernel, as the cost model sees it."""

    def worth_trying(self, k: Grid, problem: P, device: Device) -> Rules:
        """Yields rules that only prune the default space. A row that breaks them still runs."""
        yield from ()

    def toolchain_rules(self, k: Grid, problem: P, device: Device) -> Rules:
        """Yields the rules of this machine's toolchain. A row that breaks them is still valid."""
        yield from ()

    def estimate_us(self, k: Grid, problem: P, device: Device) -> Any:
        """Returns each kernel's estimated time, including the fitted correction."""
        c = self.coefficients
        analytic_us, factor = cost.estimate(self.tiling(k, problem, device), device, c)
        if c.knows_splits or not np.any(k.split_k > 1):
            return analytic_us * factor
        # The model was not fitted to splits. So a split is credited with at most its analytic gain,
        # and with no gain if the unsplit kernel already fills the device.
        unsplit = self.tiling(k.assign(split_k=1), problem, device)
        unsplit_us, unsplit_factor = cost.estimate(unsplit, device, c)
        is_needless = (k.split_k > 1) & (unsplit.blocks > 2 * device.cu_num)
        min_us = is_needless * (unsplit_us + c.split_us)
        return np.maximum(analytic_us, min_us) * np.maximum(factor, unsplit_factor)

    def proven_kernels(self, problem: P) -> Iterator[dict[str, int | str]]:
        """Yields the parameters of the kernels that have won a measured shape."""
        return filter(None, map(self.names(problem).parse, self.coefficients.proven))

    def deterministic(self, k: Any, problem: P) -> Any:
        """Returns, for each kernel, whether it gives the same bits on every call."""
        return True

    @functools.cached_property
    def coefficients(self) -> cost.Coefficients:
        return cost.coefficients(self.model_file)

    def with_model(self, coefficients: cost.Coefficients) -> Self:
        """Returns a copy of the family that ranks by other coefficients."""
        twin = copy.copy(self)
        twin.coefficients, twin._proven = coefficients, {}
        return twin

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
        """Returns each kernel's values on those of `TILE_AXES` that this family has."""
        return {axis: k.columns[axis] for axis in TILE_AXES.values() if axis in k.columns}

    def kernels(self, problem: P, device: Device, space: Space) -> tuple[Grid, Counter[str]]:
        """Returns the kernels that fit the device, and how many kernels each rule rejected."""
        key = (device.gfx, problem.kind, *space.axes.items(), space.kernels)
        if key not in self._spaces:
            grid = self._with_asked_tiles(self._unpruned(problem, device, space), problem, space)
            alive, rejected = apply_rules(self.kernel_rules(grid, problem, device), (len(grid),))
            self._spaces[key] = grid[alive], rejected
        return self._spaces[key]

    def valid_pairs(self, kernels: Grid, problem: P, device: Device, space: Space) -> ValidPairs:
        """Applies the rules that depend on the shape to kernels that fit the device."""
        splits = self._splits(problem, space)
        k = kernels.against(split_k=splits)
        rules = self._search_rules(k, problem, device, space)
        is_valid, rejected = apply_rules(rules, (len(kernels), len(splits)))
        return ValidPairs(kernels, np.array(splits), is_valid, rejected)

    def rank(self, problem: P, device: Device, space: Space, limit: int | None) -> Ranking:
        kernels, unfit = self.kernels(problem, device, space)
        is_proven = self._is_proven(problem, kernels)
        # The consumer's rule rejects most families entirely, so applying it first saves time.
        if rule := space.consumer_rule:
            kept = np.broadcast_to(rule(self, kernels.assign(split_k=1), problem), len(kernels))
            kernels, is_proven = kernels[kept], is_proven[kept]
        _, splits, alive, rejected = self.valid_pairs(kernels, problem, device, space)
        if not (valid := int(np.count_nonzero(alive))):
            return Ranking([], 0, unfit + rejected)
        pairs = Pairs(kernels, splits, self.tile_fields)
        estimate = functools.partial(self._estimates, problem=problem, device=device)
        if space.kernels:
            (leaders, estimates), opening = pairs.each_kernel_first(alive, estimate, limit), 0
        else:
            proven = np.flatnonzero(is_proven)
            # A consumer may later refuse a split, which would drop a proven kernel that was listed
            # only at that split. So with a consumer's rule, each is listed at its smallest split.
            leaders, estimates, opening = pairs.proven_first(
                alive, proven, estimate, limit, unsplit=bool(space.consumer_rule)
            )
        entries = self._entries(problem, leaders, estimates)
        # The opening is the first batch that a guided search times.
        entries[:opening] = [entry._replace(opens=True) for entry in entries[:opening]]
        return Ranking(entries, valid, unfit + rejected)

    def describe(self, problem: P, device: Device, candidates: Sequence[Candidate]) -> list[Ranked]:
        k = self.grid_of(problem, candidates)
        return self._entries(problem, k, self.estimate_us(k, problem, device))

    def grid_of(self, problem: P, candidates: Sequence[Candidate]) -> Grid:
        return Grid.of([self._parse(problem, candidate) for candidate in candidates])

    def owns(self, problem: P, kernel: str) -> bool:
        return self.names(problem).parse(kernel) is not None

    def objection(self, problem: P, device: Device, candidate: Candidate) -> str | None:
        k = self.grid_of(problem, [candidate])
        for rules in (self.kernel_rules, self.size_rules):
            _, rejected = apply_rules(rules(k, problem, device), (1,))
            if rejected:
                return next(iter(rejected))
        return None

    def axis_names(self) -> Collection[str]:
        return self.default_axes.keys()

    def expected_us(self, problem: P, device: Device, candidate: Candidate) -> float:
        """Returns the analytic time, as the fitted correction compares kernels only at one size."""
        tiling = self.tiling(self.grid_of(problem, [candidate]), problem, device)
        # A tuned tile often fills the CUs exactly, so a slightly larger size needs another round of
        # blocks. `rounding=1` counts a partly filled round as a whole one.
        c = dataclasses.replace(self.coefficients, rounding=1)
        return float(np.max(cost.parts(tiling, device, c).total_us(c.overlap)))

    def is_deterministic(self, problem: P, candidate: Candidate) -> bool:
        return bool(self.deterministic(self.parameters(problem, candidate), problem))

    def _parse(self, problem: P, candidate: Candidate) -> dict[str, int | str]:
        parameters = self.names(problem).parse(candidate.kernel)
        if parameters is None:
            raise TuneError(f"'{candidate.kernel}' is not a kernel of {self.title}")
        return parameters | {"split_k": candidate.split_k}

    def _is_proven(self, problem: P, kernels: Grid) -> Any:
        if kernels not in self._proven:
            is_proven = np.zeros(len(kernels), dtype=bool)
            for kernel in self.proven_kernels(problem):
                is_proven[kernels.find(kernel)] = True
            self._proven[kernels] = is_proven
        return self._proven[kernels]

    def _axes(self, space: Space) -> Axes:
        axes = {name: space.axes.get(name, usual) for name, usual in self.default_axes.items()}
        for name, usual in self.default_axes.items():
            is_word = isinstance(usual[0], str)
            for value in axes[name]:
                if value not in usual and (is_word or isinstance(value, str) or not value):
                    remedy = f"one of {', '.join(map(str, usual))}" if is_word else "1 or more"
                    raise TuneError(f"--space: {ck_name(name)} cannot be {value!r}; use {remedy}")
        return axes

    def _splits(self, problem: P, space: Space) -> Sequence[int]:
        """Returns the splits to try. `size_rules` later rejects those that the family cannot do."""
        splits: Any = self._axes(space).get("split_k", (1,))
        if problem.op in _OPS_WITH_GEMM_TILES and "split_k" in space.axes:
            return [split for split in space.axes["split_k"] if isinstance(split, int) and split]
        listed = (split for name, split in space.kernel_splits if self.owns(problem, name))
        return list(dict.fromkeys([*splits, *listed]))

    def _with_asked_tiles(self, k: Grid, problem: P, space: Space) -> Grid:
        """Keeps the kernels that have the tile sizes that the space asks for.

        `generate` alone cannot ensure them, because it derives some tile sizes from other axes.
        """
        asked = [axis for axis in TILE_AXES.values() if axis in space.axes]
        if not asked or problem.op not in _OPS_WITH_GEMM_TILES:
            return k
        with np.errstate(divide="ignore"):  # a listed name may hold any numbers
            tile = self.tile_axes(k, problem)
        is_asked = np.ones(len(k), dtype=bool)
        for axis in asked:
            is_asked &= axis in tile and np.isin(tile[axis], space.axes[axis])
        return k[is_asked]

    def _listed_split_rules(self, k: Grid, problem: P, space: Space) -> Rules:
        """Yields the rule that holds each kernel to the splits that the user's list gives it."""
        if "split_k" in space.axes:
            return
        kernels = Grid({name: k.columns[name].ravel() for name in self.names(problem).fields})
        is_listed = np.ones((len(kernels), k.split_k.size), dtype=bool)
        is_listed &= np.isin(k.split_k, self.default_axes.get("split_k", (1,)))
        for name, pairs in grouped(space.kernel_splits, lambda pair: pair[0]).items():
            if kernel := self.names(problem).parse(name):
                is_listed[kernels.find(kernel)] = np.isin(k.split_k, [s for _, s in pairs])
        yield "the list gives it another split_k", is_listed

    def _unpruned(self, problem: P, device: Device, space: Space) -> Grid:
        names = self.names(problem)
        if space.kernels is None:
            axes = {name: axis for name, axis in self._axes(space).items() if name != "split_k"}
            return self.generate(axes, problem, device).only(names.fields)
        if listed := [kernel for kernel in map(names.parse, space.kernels) if kernel]:
            return Grid.of(listed)
        return Grid(
            {name: np.array([], str if name in names.words else int) for name in names.fields}
        )

    def size_rules(self, k: Grid, problem: P, device: Device) -> Rules:
        """Yields the limit on `split_k`, followed by the family's `shape_rules`."""
        if "split_k" in self.default_axes:
            yield f"split_k is over {MAX_SPLIT_K}", at_most("it", k.split_k, MAX_SPLIT_K)
        else:
            yield "split_k is over 1, and this family does not split K", k.split_k <= 1
        yield from self.shape_rules(k, problem, device)

    def _search_rules(self, k: Grid, problem: P, device: Device, space: Space) -> Rules:
        if space.kernel_splits:
            yield from self._listed_split_rules(k, problem, space)
        yield from self.size_rules(k, problem, device)
        yield from self.toolchain_rules(k, problem, device)
        if not space.is_narrowed:
            yield from self.worth_trying(k, problem, device)
        if space.deterministic:
            yield "not deterministic", self.deterministic(k, problem)
        if space.consumer_rule:
            yield "the consumer cannot run it", space.consumer_rule(self, k, problem)

    def _estimates(self, k: Grid, problem: P, device: Device) -> Any:
        return np.broadcast_to(self.estimate_us(k, problem, device), len(k))

    def _entries(self, problem: P, k: Grid, estimates: Any) -> list[Ranked]:
        names = self.names(problem)
        sizes = np.log2([k.columns[name] for name in (*self.tile_fields, "split_k")]).T.tolist()
        others = [name for name in names.fields if name not in self.tile_fields]
        return [
            Ranked(
                Candidate(self.backend, names.format(kernel), kernel["split_k"]),
                estimate,
                tuple(tile),
                tuple(kernel[name] for name in others),
            )
            for kernel, estimate, tile in zip(k.records(), estimates.tolist(), sizes, strict=True)
        ]
