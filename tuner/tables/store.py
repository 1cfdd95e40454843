"""Reads and writes the tables of a results folder. Reading never writes, and writing is atomic."""

import contextlib
import functools
import logging
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from tuner.devices import Device
from tuner.errors import TuneError
from tuner.grouping import grouped
from tuner.ops.problem import Problem
from tuner.tables import layout, policy
from tuner.tables.file import TableFile
from tuner.tables.layout import DISPATCH, PREDICTED, TableId
from tuner.tables.reading import OnFault
from tuner.tables.row import TAG, DeviceKey, Identity, Row, RowStatus, card_model, series_of
from tuner.tables.series import Series

_identity = operator.attrgetter("identity")


def log_fault(fault: TuneError) -> None:
    logging.getLogger("tuner").warning("passed over %s", fault)


def noting(note: Callable[[str], None]) -> OnFault:
    """Returns an `on_fault` that tells the user of each line or file that is passed over."""
    return lambda fault: note(f"warning: passed over {fault}")


class Tables:
    """The tables of one results folder. Each file is read when it is first needed.

    Args:
        results: The folder.
        on_fault: Is called for each line or file that cannot be read, which is then skipped.
        loose: Rows to use instead of the folder's files, for tables outside a results folder.
    """

    def __init__(
        self,
        results: Path,
        on_fault: OnFault = log_fault,
        loose: Mapping[TableId, Sequence[Row]] | None = None,
    ) -> None:
        self.results = results
        self._on_fault = on_fault
        self._loose = loose
        self._files: dict[Path, TableFile | None] = {}
        self._series: dict[object, Series] = {}
        self._examples: dict[tuple[DeviceKey, str], list[Problem]] = {}
        self._loose_series: dict[object, dict[tuple[Any, ...], list[Row]]] = {}

    # Reading

    @functools.cached_property
    def ids(self) -> list[TableId]:
        """The tables that existed when this was first asked."""
        return layout.tables_in(self.results) if self._loose is None else sorted(self._loose)

    @property
    def devices(self) -> list[DeviceKey]:
        return sorted({table.device for table in self.ids})

    def cards(self, device: DeviceKey) -> list[str]:
        """Returns the models of card that have a row in any table of the device."""
        tables = (table for table in self.ids if table.device == device)
        return sorted({row.card for table in tables for row in self.rows(table)} - {""})

    def file(self, table: TableId, *, history: bool = False) -> TableFile | None:
        """Returns the table's file or its history's. A file that cannot be read gives None."""
        path = table.history_path(self.results) if history else table.path(self.results)
        if path not in self._files:
            try:
                self._files[path] = TableFile(path, table.op, table.name, self._on_fault)
            except TuneError as error:
                self._files[path] = None
                self._on_fault(error)
        return self._files[path]

    def rows(self, table: TableId, *, history: bool = False) -> list[Row]:
        """Returns every row of a table or of its history, for all cards."""
        if self._loose is not None:
            rows = self._loose.get(table, ())
            return [row for row in rows if policy.can_stand(row) != history]
        file = self.file(table, history=history)
        return [row for row in file.rows() if row.device_key == table.device] if file else []

    def shape_rows(self, table: TableId, problem: Problem, *, history: bool = False) -> list[Row]:
        """Returns one shape's rows in a table or in its history, for all cards."""
        file = self.file(table, history=history)
        return [row for row in file.shape(table.device, problem) if not row[TAG]] if file else []

    def series(self, problem: Problem, device: Device, name: str = DISPATCH) -> Series:
        """Returns the rows that can serve the problem's series on a card.

        A consumer other than dispatch also gets dispatch's rows, as a fallback after its own.
        """
        table, card = TableId(device.key, problem.op, name), card_model(device.card)
        key = table, card, series_of(problem)
        if key not in self._series:
            rows = self._series_rows(table, problem, history=False)
            series = Series.of(rows, self._series_rows(table, problem, history=True), card)
            if name not in (DISPATCH, PREDICTED):
                series = series.with_fallback(self.series(problem, device), name)
            self._series[key] = series
        return self._series[key]

    def all_series(self, device: Device, name: str = DISPATCH) -> Iterator[Series]:
        """Yields each series that has rows for a consumer on a card, in the order of the tables."""
        for problem in self.examples(device.key, name):
            if (series := self.series(problem, device, name)).rows:
                yield series

    def examples(self, device: DeviceKey, name: str = DISPATCH) -> list[Problem]:
        """Returns one shape of each series that a consumer is offered, in the tables' order."""
        if (device, name) not in self._examples:
            names = (name,) if name == PREDICTED else (name, DISPATCH)
            found: dict[tuple[Any, ...], Problem] = {}
            for table in self.ids:
                if table.device == device and table.name in names:
                    found |= {(table.op, series_of(r.problem)): r.problem for r in self.rows(table)}
            self._examples[device, name] = [found[key] for key in sorted(found)]
        return self._examples[device, name]

    def has_series(self, table: TableId, problem: Problem) -> bool:
        """Returns whether the table, or dispatch's beside it, has a row of the problem's series."""
        tables = {table, table._replace(name=DISPATCH)}
        return any(self._series_rows(each, problem, history=False) for each in tables)

    def _series_rows(self, table: TableId, problem: Problem, *, history: bool) -> list[Row]:
        if self._loose is None:
            file = self.file(table, history=history)
            rows = file.series(problem) if file else []
        else:
            if (key := (table, history)) not in self._loose_series:
                held = self.rows(table, history=history)
                self._loose_series[key] = grouped(held, lambda row: series_of(row.problem))
            rows = self._loose_series[key].get(series_of(problem), [])
        return [row for row in rows if row.device_key == table.device and not row[TAG]]

    # Writing

    @contextlib.contextmanager
    def locked(self, tables: Iterable[TableId]) -> Iterator[None]:
        """Holds the locks of these tables, and reloads them to see what other writers have saved.

        Raises:
            TuneError: A table cannot be read, so a save would lose its rows.
        """
        with contextlib.ExitStack() as locks:
            for table in sorted(set(tables)):
                locks.enter_context(layout.locked(self.results, table))
                self.require_readable(table)
            yield

    def require_readable(self, table: TableId) -> None:
        """Reads a table and its history as they are now. Raises `TuneError` if that fails."""
        for path in (table.path(self.results), table.history_path(self.results)):
            if file := self._files.get(path):
                file.reload()
            else:
                self._files[path] = TableFile(path, table.op, table.name, self._on_fault)
        self._series.clear()

    def add(self, table: TableId, records: Sequence[Row]) -> None:
        """Adds records to a `locked` table. `policy.settle` decides which become rows."""
        problems = {record.problem for record in records}
        held = [
            row
            for problem in problems
            for history in (False, True)
            for row in self.shape_rows(table, problem, history=history)
        ]
        by_identity = grouped([*held, *records], _identity)
        identities = set(map(_identity, records))
        self.save(table, {each: policy.settle(by_identity[each]) for each in identities}, held)

    def save(
        self, table: TableId, settled: Mapping[Identity, policy.Settled], held: Sequence[Row]
    ) -> bool:
        """Writes settled records to a `locked` table and its history. Returns True on a change.

        Args:
            settled: The new records of some identities. Other identities stay as they are.
            held: The rows that the two files have now, at least for those identities.
        """
        file, history = self.file(table), self.file(table, history=True)
        assert file and history, "`locked` has read both"
        is_in_history = f"{history.path}:"
        held = [row for row in held if row.identity in settled]
        old_history = [row for row in held if row.place.startswith(is_in_history)]
        old_rows = [row for row in held if not row.place.startswith(is_in_history)]
        new_rows = [each.row for each in settled.values() if each.row]
        new_history = [record for each in settled.values() for record in each.history]

        # The process may be killed between two writes. Records of wrong results are written first,
        # so that none is ever lost. The rest of the history is written after the table, so that no
        # row is marked as replaced before its replacement is saved.
        unsaved = _without(new_history, old_history)
        if refutations := [record for record in unsaved if record.status is RowStatus.WRONG]:
            history.save([], refutations)
            history.reload()
            old_history = [row for row in history.rows() if row.identity in settled]
            new_history = [_twin_among(old_history, record) for record in new_history]
        has_changed = bool(refutations)
        removed, added = _without(old_rows, new_rows), _without(new_rows, old_rows)
        if removed or added:
            file.save(removed, added)
            has_changed = True
        # A shape's history is rewritten as a whole, so that its lines always have the same order.
        old_lines, new_lines = grouped(old_history, _identity), grouped(new_history, _identity)
        outdated = [
            identity
            for identity in {*old_lines, *new_lines}
            if _ids(old_lines.get(identity, ())) != _ids(new_lines.get(identity, ()))
        ]
        if outdated:
            history.save(
                [record for identity in outdated for record in old_lines.get(identity, ())],
                [record for identity in outdated for record in new_lines.get(identity, ())],
            )
            has_changed = True
        # Forget the files instead of reloading them, since a merge never reads them again.
        if has_changed:
            del self._files[file.path], self._files[history.path]
            self._series.clear()
        return has_changed


def _without(rows: Iterable[Row], others: Iterable[Row]) -> list[Row]:
    left_out = set(map(id, others))
    return [row for row in rows if id(row) not in left_out]


def _ids(rows: Iterable[Row]) -> list[int]:
    return list(map(id, rows))


def _twin_among(rows: Sequence[Row], record: Row) -> Row:
    return next((row for row in rows if policy.is_same(row, record)), record)
