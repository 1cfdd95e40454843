"""What a fit learns from: measured shapes, their ranking groups, and those as flat arrays."""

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
from tuner.kernels.candidate import Candidate
from tuner.kernels.generated import GeneratedFamily
from tuner.kernels.grid import Grid, apply_rules
from tuner.kernels.space import Space
from tuner.kernels.two_stage import JOINT
from tuner.ops.gemm import Gemm
from tuner.ops.moe import Moe
from tuner.ops.problem import Problem
from tuner.tables.row import Row

# Kernels slower than this, against the best of a sweep, teach nothing about winners.
MAX_SLOWDOWN = 2
CHALLENGERS = 8

_ARRAYS = [f.name for f in dataclasses.fields(cost.Tiling) if f.name not in ("dtype", "features")]


@dataclasses.dataclass(frozen=True)
class MeasuredShape:
    """What is known of one family's kernels for one shape on one device."""

    family: GeneratedFamily[Any]
    problem: Problem
    device: Device
    times_us: dict[Candidate, float]
    """One for a table's winner; many where the rows hold a whole sweep."""
    is_timed: bool = True
    """False where only the choice is known. Its time is then a placeholder."""

    @property
    def winner(self) -> Candidate:
        return min(self.times_us, key=self.times_us.__getitem__)


class RankingGroup(NamedTuple):
    """The kernels that a fit must put in order for one shape."""

    shape: MeasuredShape
    tiling: cost.Tiling
    times_us: Any
    """Infinite where a kernel is only known to have lost, and NaN where it never ran."""


def measured_shapes(rows: Iterable[Row]) -> list[MeasuredShape]:
    """Those of the rows whose kernels are of a generated family. A MoE row gives its stages."""
    found: dict[tuple[GeneratedFamily[Any], Problem, Device], dict[Candidate, float]]
    found = defaultdict(dict)
    for row in rows:
        if row.time_us and row.gfx in ARCHITECTURES:
            device = describe(row.gfx, row.cu_num)
            for problem, candidate, time_us in _timings(row, row.time_us):
                family = registry.find_family(problem, device, candidate)
                if isinstance(family, GeneratedFamily):
                    found[family, problem, device][candidate] = time_us
    return [MeasuredShape(*key, times_us) for key, times_us in found.items()]


def _timings(row: Row, time_us: float) -> Iterator[tuple[Problem, Candidate, float]]:
    if not isinstance(row.problem, Moe):
        yield row.problem, row.candidate, time_us
        return
    backends = row["backend"].split(JOINT)
    for stage, kernel in enumerate(row["kernelName"].split(JOINT), 1):
        stage_us, block_m = row.number(f"us{stage}") or 0, row["block_m"]
        if 0 < stage_us < np.inf and block_m.isdecimal() and int(block_m):
            backend = backends[0] if stage == 1 else backends[-1]
            yield (
                row.problem.stage_problem(stage, int(block_m)),
                Candidate(backend, kernel),
                stage_us,
            )


def read_choices(path: Path, device: Device) -> list[MeasuredShape]:
    """A CSV of GEMM shapes, each with the CK kernel that a library picks for it, and no time."""
    known = (*(column.name for column in Gemm.columns()), "kernelName", "split_k")
    sheet = csvfile.read_sheet(path, known, lambda found: "kernelName" in found, "kernelName")
    shapes = []
    for line, cells in sheet.records:
        place = f"{path}:{line}"
        problem = Gemm.from_cells({**cells, "dtype": cells.get("dtype") or "fp8"}, place)
        split_k = values.read(values.size, cells.get("split_k") or "1", f"{place}: split_k")
        candidate = Candidate("ck", cells.get("kernelName", ""), split_k)
        family = registry.find_family(problem, device, candidate)
        if not isinstance(family, GeneratedFamily):
            raise TuneError(
                f"{place}: '{candidate.kernel}' is no CK kernel for {problem}; name one as "
                "--list prints it, and give the columns dtype and scale unless it is fp8 rowwise"
            )
        shapes.append(MeasuredShape(family, problem, device, {candidate: 1}, is_timed=False))
    return shapes


def ranking_groups(shapes: Sequence[MeasuredShape], listed: Iterable[str]) -> list[RankingGroup]:
    """A lone winner has beaten the `listed` kernels, and those that win elsewhere on its device.

    A choice without a time comes from another library's list, so it beat only the other choices.
    """
    groups = []
    for (_, is_timed), own in grouped(shapes, lambda s: (s.device, s.is_timed)).items():
        names = {shape.winner.kernel for shape in own}.union(listed if is_timed else ())
        rivals = Space(kernels=tuple(sorted(names)))
        groups += [_sweep(s) if len(s.times_us) > 1 else _lone_winner(s, rivals) for s in own]
    return [group for group in groups if np.isfinite(group.times_us).any()]


def challenged(shape: MeasuredShape, coefficients: cost.Coefficients) -> RankingGroup:
    """The winner against what the coefficients like best in the whole generated space."""
    family, problem, winner = shape.family.with_model(coefficients), shape.problem, shape.winner
    space = Space(axes={"split_k": (winner.split_k,)})
    leaders = family.rank(problem, shape.device, space, CHALLENGERS).entries
    others = [entry.candidate for entry in leaders if entry.candidate != winner]
    tiling = family.tiling(family.grid_of(problem, [winner, *others]), problem, shape.device)
    return RankingGroup(shape, tiling, np.r_[shape.times_us[winner], np.full(len(others), np.nan)])


def _sweep(shape: MeasuredShape) -> RankingGroup:
    limit_us = MAX_SLOWDOWN * shape.times_us[shape.winner]
    close = {kernel: time_us for kernel, time_us in shape.times_us.items() if time_us < limit_us}
    k = shape.family.grid_of(shape.problem, list(close))
    return _valid_part(shape, k, np.array(list(close.values())))


def _lone_winner(shape: MeasuredShape, rivals: Space) -> RankingGroup:
    """The rivals take the winner's split count: a table does not say which others were tried."""
    family, problem, winner = shape.family, shape.problem, shape.winner
    k, _ = family.kernels(problem, shape.device, rivals)
    times_us = np.full(len(k), np.inf)
    times_us[k.find(vars(family.parameters(problem, winner)))] = shape.times_us[winner]
    return _valid_part(shape, k.assign(split_k=winner.split_k), times_us)


def _valid_part(shape: MeasuredShape, k: Grid, times_us: Any) -> RankingGroup:
    family, problem, device = shape.family, shape.problem, shape.device
    valid, _ = apply_rules(family.shape_rules(k, problem, device), (len(k),))
    return RankingGroup(shape, family.tiling(k[valid], problem, device), times_us[valid])


class Dataset:
    """Ranking groups as flat arrays, with one place for each kernel of each group."""

    def __init__(self, groups: Iterable[RankingGroup]) -> None:
        alike = grouped(groups, lambda g: (g.shape.device, g.tiling.dtype, g.shape.family))
        self._parts = [(device, _joined(members)) for (device, *_), members in alike.items()]
        groups = [group for members in alike.values() for group in members]
        self.sizes = np.array([len(group.times_us) for group in groups])
        self.log_times = np.log(np.concatenate([group.times_us for group in groups]))
        self.is_timed = np.repeat([group.shape.is_timed for group in groups], self.sizes)
        self._starts = np.cumsum(self.sizes) - self.sizes

    def log_analytic(self, c: cost.Coefficients) -> Any:
        times = [cost.parts(t, device, c).total_us(c.overlap) for device, t in self._parts]
        return np.log(np.concatenate(times))

    def features(self, c: cost.Coefficients) -> dict[str, Any]:
        parts = [cost.analyse(tiling, device, c) for device, tiling in self._parts]
        names = dict.fromkeys(name for _, found in parts for name in found)
        return {
            name: _column((found.get(name, 0), len(times)) for times, found in parts)
            for name in names
        }

    def each(self, reduction: np.ufunc, values: Any) -> Any:
        """The reduction over each group, repeated for each of its kernels."""
        return np.repeat(reduction.reduceat(values, self._starts), self.sizes)


def _joined(groups: Sequence[RankingGroup]) -> cost.Tiling:
    tilings = [(group.tiling, len(group.times_us)) for group in groups]
    first = groups[0].tiling
    return cost.Tiling(
        dtype=first.dtype,
        features={f: _column((t.features[f], n) for t, n in tilings) for f in first.features},
        **{name: _column((getattr(t, name), n) for t, n in tilings) for name in _ARRAYS},
    )


def _column(pieces: Iterable[tuple[Any, int]]) -> Any:
    """Each piece is an array or a number, and its length."""
    arrays = [value if np.ndim(value) else np.full(length, value) for value, length in pieces]
    return np.concatenate(arrays, dtype=float)
