"""Turns table rows into the data from which `tune fit` fits the kernels' cost model.

The data passes through three forms:

1. A `MeasuredShape` has the known times for one shape. Those are either a *sweep* of many kernels,
   or only the time of a *lone winner*, which is the kernel in a table's row.
2. A `RankingGroup` has the kernels that the model must put in order for that shape.
3. A `Dataset` joins all groups into flat arrays for the solver.
"""

import dataclasses
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tuner import csvfile, values
from tuner.devices import ARCHITECTURES, Device, describe
from tuner.errors import TuneError
from tuner.grouping import grouped
from tuner.kernels import cost, registry
from tuner.kernels.candidate import JOINT, Candidate
from tuner.kernels.generated import GeneratedFamily
from tuner.kernels.grid import Grid, apply_rules
from tuner.kernels.space import Space
from tuner.ops.gemm import Gemm
from tuner.ops.moe import Moe
from tuner.ops.problem import Problem
from tuner.tables.row import Row

# A sweep drops kernels that are slower than its best by this factor. They say little about winners.
MAX_SLOWDOWN = 2
# `challenge_group` compares a winner with this many of the kernels that the model ranks highest.
CHALLENGERS = 8

_TILING_ARRAYS = [
    f.name for f in dataclasses.fields(cost.Tiling) if f.name not in ("dtype", "features")
]


@dataclasses.dataclass(frozen=True)
class MeasuredShape:
    """Holds the known times of one family's kernels, for one shape on one device."""

    family: GeneratedFamily[Any]
    problem: Problem
    device: Device
    times_us: dict[Candidate, float]
    """A lone winner has one entry here, and a sweep has one for each kernel."""
    is_timed: bool = True
    """False if we know which kernel a library picks, but not its time. Its time is then a dummy."""

    @property
    def winner(self) -> Candidate:
        return min(self.times_us, key=self.times_us.__getitem__)


class RankingGroup(NamedTuple):
    """Holds the kernels that a fit must put in order for one shape."""

    shape: MeasuredShape
    tiling: cost.Tiling
    """The cost model's input, such as each kernel's count of blocks and of K steps."""
    times_us: Any
    """Each kernel's time. Infinity marks a rival that is assumed to have lost to the winner. NaN
    marks an untried kernel, which may be faster than the winner, but not by much."""


def measured_shapes(rows: Iterable[Row]) -> list[MeasuredShape]:
    """Groups the timed rows by shape.

    Only the kernels that `tune` generates itself have a cost model, so the others are skipped.
    """
    by_shape: dict[tuple[GeneratedFamily[Any], Problem, Device], dict[Candidate, float]]
    by_shape = defaultdict(dict)
    for row in rows:
        if row.time_us and row.gfx in ARCHITECTURES:
            device = describe(row.gfx, row.cu_num)
            for problem, candidate, time_us in _timings(row, row.time_us):
                family = registry.find_family(problem, device, candidate)
                if isinstance(family, GeneratedFamily):
                    by_shape[family, problem, device][candidate] = time_us
    return [
        MeasuredShape(family, problem, device, times_us)
        for (family, problem, device), times_us in by_shape.items()
    ]


def _timings(row: Row, time_us: float) -> Iterator[tuple[Problem, Candidate, float]]:
    """Yields the row's problem, kernel and time. A MoE row yields these for each stage."""
    if not isinstance(row.problem, Moe):
        yield row.problem, row.candidate, time_us
        return
    # A MoE row names its kernels as `first+second`, and has either one backend or one for each.
    backends = row["backend"].split(JOINT)
    for stage, kernel in enumerate(row["kernelName"].split(JOINT), 1):
        stage_us = row.number(f"us{stage}") or 0
        block_m = row["block_m"]
        if 0 < stage_us < np.inf and block_m.isdecimal() and int(block_m) > 0:
            backend = backends[0] if stage == 1 else backends[-1]
            yield (
                row.problem.stage_problem(stage, int(block_m)),
                Candidate(backend, kernel),
                stage_us,
            )


def read_choices(path: Path, device: Device) -> list[MeasuredShape]:
    """Reads a CSV of GEMM shapes, each with the CK kernel that a library picks, and no times."""
    known = (*(column.name for column in Gemm.columns()), "kernelName", "split_k")
    sheet = csvfile.read_sheet(path, known, lambda header: "kernelName" in header, "kernelName")
    shapes = []
    for line, cells in sheet.records:
        place = f"{path}:{line}"
        problem = Gemm.from_cells({**cells, "dtype": cells.get("dtype") or "fp8"}, place)
        split_k = values.read(values.size, cells.get("split_k") or "1", f"{place}: split_k")
        candidate = Candidate("ck", cells.get("kernelName", ""), split_k)
        family = registry.find_family(problem, device, candidate)
        if not isinstance(family, GeneratedFamily):
            raise TuneError(
                f"{place}: '{candidate.kernel}' is not a CK kernel for {problem}; name one as "
                "--list prints it, and give the columns dtype and scale unless it is fp8 rowwise"
            )
        shapes.append(MeasuredShape(family, problem, device, {candidate: 1}, is_timed=False))
    return shapes


def ranking_groups(shapes: Sequence[MeasuredShape], listed: Iterable[str]) -> list[RankingGroup]:
    """Returns a ranking group for each shape.

    A table does not say which kernels a lone winner beat, so its rivals are assumed:

    - A timed winner beat the kernels named in `listed`, and the other shapes' winners on its GPU.
    - An untimed winner, which a library picked from its own kernels, beat only that library's picks
      for the other shapes.
    """
    groups = []
    by_source = grouped(shapes, lambda shape: (shape.device, shape.is_timed))
    for (_, is_timed), source_shapes in by_source.items():
        names = {shape.winner.kernel for shape in source_shapes}
        if is_timed:
            names.update(listed)
        rivals = Space(kernels=tuple(sorted(names)))
        for shape in source_shapes:
            is_sweep = len(shape.times_us) > 1
            groups.append(_sweep_group(shape) if is_sweep else _lone_winner_group(shape, rivals))
    # Drop a group without a finite time. The family's rules have rejected all its measured kernels.
    return [group for group in groups if np.isfinite(group.times_us).any()]


def challenge_group(shape: MeasuredShape, coefficients: cost.Coefficients) -> RankingGroup:
    """Returns a group of the winner and the untried kernels that the model ranks highest.

    The untried kernels come from all that the family can generate, so the fit learns not to rank
    any of them far above a winner.
    """
    family = shape.family.with_model(coefficients)
    problem, winner = shape.problem, shape.winner
    space = Space(axes={"split_k": (winner.split_k,)})
    leaders = family.rank(problem, shape.device, space, CHALLENGERS).entries
    others = [entry.candidate for entry in leaders if entry.candidate != winner]
    tiling = family.tiling(family.grid_of(problem, [winner, *others]), problem, shape.device)
    times_us = np.full(1 + len(others), np.nan)
    times_us[0] = shape.times_us[winner]
    return RankingGroup(shape, tiling, times_us)


def _sweep_group(shape: MeasuredShape) -> RankingGroup:
    """Returns the group of a sweep's kernels, without those that are far behind."""
    limit_us = MAX_SLOWDOWN * shape.times_us[shape.winner]
    close = {kernel: time_us for kernel, time_us in shape.times_us.items() if time_us < limit_us}
    kernels = shape.family.grid_of(shape.problem, list(close))
    return _group_of_valid(shape, kernels, np.array(list(close.values())))


def _lone_winner_group(shape: MeasuredShape, rivals: Space) -> RankingGroup:
    """Returns a group in which the winner beats each of the `rivals`.

    The rivals take the winner's split count, because a table does not say which counts were tried.
    """
    family, problem, winner = shape.family, shape.problem, shape.winner
    kernels, _ = family.kernels(problem, shape.device, rivals)
    times_us = np.full(len(kernels), np.inf)
    winner_parameters = vars(family.parameters(problem, winner))
    times_us[kernels.find(winner_parameters)] = shape.times_us[winner]
    return _group_of_valid(shape, kernels.assign(split_k=winner.split_k), times_us)


def _group_of_valid(shape: MeasuredShape, kernels: Grid, times_us: Any) -> RankingGroup:
    """Returns the group of the kernels that can run the shape. A `Grid` has a row for each."""
    family, problem, device = shape.family, shape.problem, shape.device
    valid, _ = apply_rules(family.shape_rules(kernels, problem, device), (len(kernels),))
    return RankingGroup(shape, family.tiling(kernels[valid], problem, device), times_us[valid])


class Dataset:
    """Holds ranking groups as flat arrays, with one element for each kernel of each group."""

    def __init__(self, groups: Iterable[RankingGroup]) -> None:
        # The cost model takes one device, type and family in each call, so batch by those three.
        alike = grouped(groups, lambda g: (g.shape.device, g.tiling.dtype, g.shape.family))
        self._tilings = [
            (device, _joined_tiling(members)) for (device, _, _), members in alike.items()
        ]
        # Put the groups in the same order as the kernels of `_tilings`.
        groups = [group for members in alike.values() for group in members]
        self.sizes = np.array([len(group.times_us) for group in groups])
        """The number of kernels in each group."""
        self.log_times = np.log(np.concatenate([group.times_us for group in groups]))
        self.is_timed = np.repeat([group.shape.is_timed for group in groups], self.sizes)
        self._starts = np.cumsum(self.sizes) - self.sizes

    def log_analytic(self, c: cost.Coefficients) -> Any:
        """Returns the logarithm of each kernel's time by the model's formula, uncorrected."""
        times = [cost.parts(t, device, c).total_us(c.overlap) for device, t in self._tilings]
        return np.log(np.concatenate(times))

    def features(self, c: cost.Coefficients) -> dict[str, Any]:
        """Returns an array for each input of the model's correction, with 0 where it is absent."""
        batches = []  # each batch's features, and its count of kernels
        for device, tiling in self._tilings:
            analytic_us, of_batch = cost.analyse(tiling, device, c)
            batches.append((of_batch, len(analytic_us)))
        names = dict.fromkeys(name for of_batch, _ in batches for name in of_batch)
        return {
            name: _column((of_batch.get(name, 0), count) for of_batch, count in batches)
            for name in names
        }

    def each(self, reduction: np.ufunc, values: Any) -> Any:
        """Reduces `values` within each group, and repeats the result for each of its kernels.

        With groups of 2 and 1 kernels, `each(np.add, [1, 2, 5])` is `[3, 3, 5]`.
        """
        return np.repeat(reduction.reduceat(values, self._starts), self.sizes)


def _joined_tiling(groups: Sequence[RankingGroup]) -> cost.Tiling:
    """Concatenates the groups' tilings, so that the cost model evaluates them in one call."""
    first = groups[0].tiling
    features = {}
    for name in first.features:
        features[name] = _column((g.tiling.features[name], len(g.times_us)) for g in groups)
    arrays = {}
    for name in _TILING_ARRAYS:
        arrays[name] = _column((getattr(g.tiling, name), len(g.times_us)) for g in groups)
    return cost.Tiling(dtype=first.dtype, features=features, **arrays)


def _column(pieces: Iterable[tuple[Any, int]]) -> Any:
    """Concatenates (value, length) pairs. A value that is a number is repeated `length` times."""
    arrays = [value if np.ndim(value) else np.full(length, value) for value, length in pieces]
    return np.concatenate(arrays, dtype=float)
