"""The tables that `--results` names, for commands that explain lookup: ours, or AITER's."""

import functools
import os
from pathlib import Path

from tuner import paths, values
from tuner.devices import Device, folder_names
from tuner.grouping import grouped
from tuner.ops.problem import Problem
from tuner.tables.lookup import Tables
from tuner.tables.row import Row
from tuner.tables.store import DeviceKey, Kind, devices_in
from tuner.tabletools import sources

# Fusing a small projection into a large one changes a dimension by about this much at most.
NEAR_SHARE = 0.1


class Catalogue(Tables):
    """A results folder reads as it does in dispatch; anything else, as every table in it."""

    def __init__(self, named: Path | None, device: Device) -> None:
        is_file = bool(named and os.path.isfile(named))  # noqa: PTH113 (never raises)
        super().__init__(paths.results_dir(named, must_exist=not is_file), device)
        self._indexes: dict[tuple[str, Kind, DeviceKey], dict[tuple[str, ...], list[Row]]] = {}

    @property
    def devices(self) -> list[DeviceKey]:
        if self._loose is None:
            return super().devices
        return self._loose_devices

    def elsewhere(self, problem: Problem) -> list[str]:
        """Other devices that have rows of this series. Their rows never serve this one."""
        problem = problem.as_tuned(self.device)
        others = (key for key in self.devices if key != self.device.key)
        return folder_names(key for key in others if self._read_series(problem, Kind.MEASURED, key))

    def near(self, problem: Problem) -> list[str]:
        """The one column in which a tuned series differs, as when a server fuses projections."""
        problem = problem.as_tuned(self.device)
        columns = [c for c in problem.columns() if c.in_key and c.name != problem.axis]
        wanted, found = problem.series, []
        for series in self._index(problem.op, Kind.MEASURED, self.device.key):
            changes = [c for c in zip(columns, wanted, series, strict=True) if c[1] != c[2]]
            if len(changes) == 1:
                column, ours, theirs = changes[0]
                are_sizes = column.parse is values.size and ours and theirs
                if not are_sizes or abs(int(theirs) / int(ours) - 1) < NEAR_SHARE:
                    found.append(f"{column.name}={theirs}")
        return found

    @functools.cached_property
    def _loose(self) -> sources.Sources | None:
        if not self.results.exists() or devices_in(self.results):
            return None
        if self.results.is_dir() and not any(self.results.rglob("*.[cC][sS][vV]")):
            return None  # nothing has been tuned yet
        return sources.read_sources([self.results])

    @functools.cached_property
    def _loose_devices(self) -> list[DeviceKey]:
        return sorted({row.device_key for row in self._loose.rows()}) if self._loose else []

    def _index(self, op: str, kind: Kind, device: DeviceKey) -> dict[tuple[str, ...], list[Row]]:
        if (op, kind, device) not in self._indexes:
            rows = self.rows(op, kind, device)
            self._indexes[op, kind, device] = grouped(rows, lambda row: row.problem.series)
        return self._indexes[op, kind, device]

    def _read_series(self, problem: Problem, kind: Kind, device: DeviceKey) -> list[Row]:
        if self._loose is None:
            return super()._read_series(problem, kind, device)
        return self._index(problem.op, kind, device).get(problem.series, [])

    def _read(self, op: str, kind: Kind, device: DeviceKey) -> list[Row]:
        return super()._read(op, kind, device) if self._loose is None else self._loose.rows(kind)
