"""Which kernel serves a shape on a device, and why."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from tuner.devices import Device
from tuner.kernels import registry
from tuner.kernels.candidate import Candidate
from tuner.kernels.registry import default_candidates
from tuner.kernels.space import Space
from tuner.ops.problem import Problem
from tuner.tables.policy import DISPATCHED, best_rows, flaw
from tuner.tables.row import SPARE, TAG, Row
from tuner.tables.store import DeviceKey, Kind, TableFile, devices_in, table_path
from tuner.values import StrEnum, next_power_of_two


class Tier(StrEnum):
    EXACT = "exact"
    PADDED = "padded"
    """The smallest tuned size up to the next power of two."""
    LARGEST = "largest"
    """Above the largest tuned size, whose kernel already fills the device."""
    PREDICTED = "predicted"
    HEURISTIC = "heuristic"

    @property
    def is_measured(self) -> bool:
        return self not in (Tier.PREDICTED, Tier.HEURISTIC)


@dataclass(frozen=True)
class Choice:
    tier: Tier
    candidate: Candidate
    row: Row | None = None
    objection: str | None = None
    """Why lookup passes over it."""


class Tables:
    """One device's tables, each read on first use."""

    def __init__(self, results: Path, device: Device) -> None:
        self.results = results
        self.device = device
        self._files: dict[tuple[DeviceKey, str, Kind], TableFile] = {}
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
        tuned = problem.as_tuned(self.device)
        problem = problem.as_run(self.device)
        for kind in (Kind.MEASURED, Kind.PREDICTED):
            for tier, row in reach(self.series(tuned, kind), tuned.size):
                objection = self._objection(problem, row, tier, deterministic)
                if kind is Kind.MEASURED and (found := flaw(row)):
                    objection = objection or found.message
                tier = tier if kind is Kind.MEASURED else Tier.PREDICTED
                yield Choice(tier, row.candidate, row, objection)
        families = registry.families_for(problem, self.device, registry.DISPATCH_BACKENDS)
        space = Space(deterministic=deterministic)
        for candidate in default_candidates(problem, self.device, families, space):
            yield Choice(Tier.HEURISTIC, candidate)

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
        return next((r for r in self.series(problem, kind) if r.problem.size == problem.size), None)

    def _file(self, op: str, kind: Kind, device: DeviceKey) -> TableFile:
        if (device, op, kind) not in self._files:
            path = table_path(self.results, device, op, kind)
            self._files[device, op, kind] = TableFile(path, op)
        return self._files[device, op, kind]

    def _read(self, op: str, kind: Kind, device: DeviceKey) -> list[Row]:
        return self._file(op, kind, device).rows()

    def _read_series(self, problem: Problem, kind: Kind, device: DeviceKey) -> list[Row]:
        return self._file(problem.op, kind, device).series(problem)

    def _objection(self, problem: Problem, row: Row, tier: Tier, deterministic: bool) -> str | None:
        if objection := registry.objection(problem, self.device, row.candidate):
            return objection
        family = registry.family_of(problem, self.device, row.candidate)
        if family.role not in DISPATCHED:
            return "only AITER can run it"
        if deterministic and not family.is_deterministic(problem, row.candidate):
            return "it is not deterministic"
        if tier is Tier.LARGEST and not family.fills_device(
            row.problem, self.device, row.candidate
        ):
            return "it does not fill the device, so a larger size needs another kernel"
        return None


def reach(series: list[Row], size: int) -> Iterator[tuple[Tier, Row]]:
    for row in series:
        if size <= row.problem.size <= next_power_of_two(size):
            yield Tier.EXACT if row.problem.size == size else Tier.PADDED, row
    if series and series[-1].problem.size < size:
        yield Tier.LARGEST, series[-1]
