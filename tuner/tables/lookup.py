"""Which kernel serves a shape on a device, and why.

A size's bucket reaches up to the next power of two, and a row in it serves the size. Otherwise the
nearest row on either side competes with the default: each row's measured time is scaled to the size
by its family's cost model, and the default's is interpolated from the rows' baselines.
"""

import bisect
import functools
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from tuner.devices import Device
from tuner.errors import TuneError
from tuner.kernels import registry
from tuner.kernels.candidate import Candidate
from tuner.kernels.family import Role
from tuner.kernels.library import ROOFLINE_SHARE, library_estimate_us
from tuner.kernels.space import Space
from tuner.ops.problem import Problem
from tuner.tables.policy import DISPATCHED, best_rows, row_error
from tuner.tables.row import SPARE, TAG, Row
from tuner.tables.store import DeviceKey, Kind, TableFile, devices_in, table_path
from tuner.values import StrEnum, next_power_of_two

# Rows that are looked at in one place, so that a long series of unusable ones costs no more.
MAX_ROWS = 8
# Kernels are compared at this size for any larger one, since by then they scale alike.
MAX_COMPARED_SIZE = 2**15
# The worse the model says that a kernel scales, the less it is believed: that loss counts again to
# this power. Without it, replays of H100 timings ran a decode tile where torch was 12% faster.
MISFIT_CAUTION = 0.5
# What a row without a baseline is taken to gain over the default: on the H100, about what a search
# gains over a ranking's leader.
ASSUMED_GAIN = 1.15


class Tier(StrEnum):
    EXACT = "exact"
    PADDED = "padded"
    """The smallest measured size in the bucket."""
    BORROWED = "borrowed"
    """A measured row from outside the bucket, which is expected to beat the default."""
    PREDICTED = "predicted"
    HEURISTIC = "heuristic"

    @property
    def is_measured(self) -> bool:
        """Whether the size's bucket has been tuned. Any other tier is a miss."""
        return self in (Tier.EXACT, Tier.PADDED)


@dataclass(frozen=True)
class Choice:
    tier: Tier
    candidate: Candidate
    row: Row | None = None
    objection: str | None = None
    """Why lookup passes over it."""
    is_last_resort: bool = False
    """Whether its only fault is that the default is expected to be faster."""


class Tables:
    """One device's tables, each read on first use.

    Args:
        results: The folder.
        device: Only its own rows serve it.
        on_fault: Hears of each line or file that cannot be read, which is then passed over. Without
            it, they raise `TuneError`.
    """

    def __init__(
        self, results: Path, device: Device, on_fault: Callable[[TuneError], None] | None = None
    ) -> None:
        self.results = results
        self.device = device
        self._on_fault = on_fault
        self._files: dict[tuple[DeviceKey, str, Kind], TableFile | None] = {}
        self._series: dict[tuple[str, Kind, tuple[str, ...]], list[Row]] = {}

    @property
    def devices(self) -> list[DeviceKey]:
        """Those that have tables in the same folder."""
        return devices_in(self.results)

    def choose(self, problem: Problem, *, deterministic: bool = False) -> Choice | None:
        choices = self.choices(problem, deterministic=deterministic)
        return next((choice for choice in choices if not choice.objection), None)

    def choices(self, problem: Problem, *, deterministic: bool = False) -> Iterator[Choice]:
        """Everything that lookup considers, in its order."""
        last_resorts = []
        for choice in self.row_choices(problem, deterministic=deterministic):
            yield choice
            if choice.is_last_resort:
                last_resorts.append(replace(choice, objection=None))
        problem = problem.as_run(self.device)
        families = registry.families_for(problem, self.device, registry.DISPATCH_BACKENDS)
        space = Space(deterministic=deterministic)
        for candidate in registry.default_candidates(problem, self.device, families, space):
            yield Choice(Tier.HEURISTIC, candidate)
        yield from last_resorts

    def row_choices(self, problem: Problem, *, deterministic: bool = False) -> Iterator[Choice]:
        """The choices that come before the default, which takes a whole ranking to name."""
        tuned = problem.as_tuned(self.device)
        problem, size = problem.as_run(self.device), tuned.size

        def judge(row: Row, kind: Kind, tier: Tier) -> Choice:
            objection = self._objection(problem, row, deterministic)
            if kind is Kind.PREDICTED:
                return Choice(Tier.PREDICTED, row.candidate, row, objection)
            found = row_error(row)
            return Choice(tier, row.candidate, row, objection or (found.message if found else None))

        around = {}
        for kind in (Kind.MEASURED, Kind.PREDICTED):
            _, bucket, _ = around[kind] = _around(self.series(tuned, kind), size)
            for row in bucket:
                yield judge(row, kind, Tier.EXACT if row.problem.size == size else Tier.PADDED)
        for kind, (below, bucket, above) in around.items():
            usable = (
                (row for row in side if not judge(row, kind, Tier.BORROWED).objection)
                for side in (below, above)
            )
            if neighbours := _firsts(usable):
                believed = (
                    (row for row in side if kind is Kind.PREDICTED or not row_error(row))
                    for side in (below, bucket + above)
                )
                tier = Tier.BORROWED if kind is Kind.MEASURED else Tier.PREDICTED
                yield from _borrowed(tier, neighbours, _firsts(believed), size, self.device)
                return

    def series(self, problem: Problem, kind: Kind = Kind.MEASURED) -> list[Row]:
        """The rows that differ from the problem only along its axis, smallest first.

        Each size has one main row, and after it our spare if there is one.
        """
        key = problem.op, kind, problem.series
        if key not in self._series:
            found = self._read_series(problem, kind, self.device.key)
            usable = (r for r in found if r.device_key == self.device.key and r[TAG] in ("", SPARE))
            self._series[key] = [row for _, row in sorted(best_rows(usable).items())]
        return self._series[key]

    def rows(self, op: str, kind: Kind, device: DeviceKey) -> list[Row]:
        """The main rows of a whole table."""
        rows = self._read(op, kind, device)
        return [r for r in rows if r.device_key == device and r.problem.op == op and not r[TAG]]

    def row(self, problem: Problem, kind: Kind = Kind.MEASURED) -> Row | None:
        _, bucket, _ = _around(self.series(problem, kind), problem.size)
        return next((row for row in bucket if row.problem.size == problem.size), None)

    def _file(self, op: str, kind: Kind, device: DeviceKey) -> TableFile | None:
        if (key := (device, op, kind)) not in self._files:
            try:
                path = table_path(self.results, device, op, kind)
                self._files[key] = TableFile(path, op, self._on_fault)
            except TuneError as error:
                if self._on_fault is None:
                    raise
                self._files[key] = None
                self._on_fault(error)
        return self._files[key]

    def _read(self, op: str, kind: Kind, device: DeviceKey) -> list[Row]:
        file = self._file(op, kind, device)
        return file.rows() if file else []

    def _read_series(self, problem: Problem, kind: Kind, device: DeviceKey) -> list[Row]:
        file = self._file(problem.op, kind, device)
        return file.series(problem) if file else []

    def _objection(self, problem: Problem, row: Row, deterministic: bool) -> str | None:
        if objection := self._size_objection(problem, row):
            return objection
        family = registry.family_of(problem, self.device, row.candidate)
        if family.role not in DISPATCHED:
            return "only AITER can run it"
        if deterministic and not family.is_deterministic(problem, row.candidate):
            return "it is not deterministic"
        return None

    def _size_objection(self, problem: Problem, row: Row) -> str | None:
        return registry.objection(problem, self.device, row.candidate)


def compared_size(size: int) -> int:
    """Where kernels are compared for a size: 1, 2, 4, 8, 16, then four steps to each doubling.

    The steps are whole tiles, and between two of them only a row can change lookup's choice.
    """
    bucket = next_power_of_two(size)
    step = max(bucket // 8, min(bucket, 16))
    return -(-size // step) * step


def _around(series: list[Row], size: int) -> tuple[list[Row], list[Row], list[Row]]:
    """The rows below the size's bucket, in it, and above it, each with the nearest first."""
    start = bisect.bisect_left(series, size, key=_size)
    end = bisect.bisect_right(series, next_power_of_two(size), start, key=_size)
    # The power of two is what gets tuned, so its main row and its spare are always among them.
    cut = min(start + MAX_ROWS, end)
    bucket = series[start:cut] + series[max(cut, end - 2) : end]
    return series[max(0, start - MAX_ROWS) : start][::-1], bucket, series[end : end + MAX_ROWS]


def _borrowed(
    tier: Tier, neighbours: list[Row], nearest: list[Row], size: int, device: Device
) -> Iterator[Choice]:
    """The neighbours, fastest first. `nearest` are the rows that tell the default's time."""
    size = min(compared_size(size), max(MAX_COMPARED_SIZE, *map(_size, neighbours)))
    default_us = _default_us(nearest, size, device)
    timed = []
    for row in neighbours:
        if registry.family_of(row.problem, device, row.candidate).role is not Role.DEFAULT:
            timed.append((_scaled_us(row, size, device), row))
    for time_us, row in sorted(timed, key=lambda pair: pair[0]):
        choice = Choice(tier, row.candidate, row)
        if time_us >= default_us:
            objection = f"at this size it may take {time_us / default_us:.2f}x the default's time"
            choice = replace(choice, objection=objection, is_last_resort=True)
        yield choice


def _scaled_us(row: Row, size: int, device: Device) -> float:
    """The time that a row's kernel is expected to take at another size."""
    problem, usual = row.problem, functools.partial(library_estimate_us, device=device)
    estimate = functools.partial(_estimate_us, problem, device, row.candidate)
    growth = estimate(size) / estimate(problem.size)
    misfit = growth / (usual(problem.resized(size)) / usual(problem))
    caution: float = max(1, misfit) ** MISFIT_CAUTION
    return _time_us(row, device) * min(growth * caution, 1 if size < problem.size else math.inf)


def _default_us(rows: list[Row], size: int, device: Device) -> float:
    """A library's usual time, corrected by the baselines of one row, or of one on either side."""
    low, high = rows[0].problem, rows[-1].problem
    usual_us = library_estimate_us(low.resized(size), device)
    factors = [_baseline_us(row, device) / library_estimate_us(row.problem, device) for row in rows]
    if low.size < high.size:
        share = min(1, math.log(size / low.size) / math.log(high.size / low.size))
        return float(usual_us * factors[0] ** (1 - share) * factors[1] ** share)
    # Where arithmetic is little of the time, a slow default is taken to have a fixed overhead.
    own_us, factor = library_estimate_us(low, device), factors[0]
    arithmetic = low.flops / device.flops_per_us(low.dtype) / ROOFLINE_SHARE / own_us
    return float(factor * own_us + (usual_us - own_us) * min(factor, factor**arithmetic))


def _baseline_us(row: Row, device: Device) -> float:
    if 0 < (baseline_us := row.number("baseline_us") or 0) < math.inf:
        return baseline_us
    return _time_us(row, device) * (1 if row["backend"] == "vendor" else ASSUMED_GAIN)


def _time_us(row: Row, device: Device) -> float:
    """As measured, or else as predicted."""
    predicted_us = row.number("predicted_us") or 0
    known_us = row.time_us or (predicted_us if 0 < predicted_us < math.inf else None)
    return known_us or library_estimate_us(row.problem, device)


@functools.lru_cache(maxsize=4096)
def _estimate_us(problem: Problem, device: Device, candidate: Candidate, size: int) -> float:
    family = registry.family_of(problem, device, candidate)
    return family.expected_us(problem.resized(size), device, candidate)


def _firsts(sides: Iterable[Iterator[Row]]) -> list[Row]:
    return [row for side in sides if (row := next(side, None))]


def _size(row: Row) -> int:
    return row.problem.size
