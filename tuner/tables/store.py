"""Defines `Tables`, which reads and writes a results folder. Reading never writes.

The folder has a table for each device, op and consumer, which a `TableId` names. A device is a
`gfx` with a CU count, so the cards MI300X and MI325X share their tables. Each table is two CSV
files: one with the row of each shape and card, and a history with the other records.

To write, enter `Tables.locked` and call `Tables.add`. Each file is replaced atomically.
"""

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
    logging.getLogger("tuner").warning("skipped %s", fault)


def noting(note: Callable[[str], None]) -> OnFault:
    """Returns an `on_fault` that gives `note` a warning about each skipped line or file."""
    return lambda fault: note(f"warning: skipped {fault}")


class Tables:
    """The tables of one results folder. Each file is read when it is first needed.

    Args:
        results: The folder.
        on_fault: Is called for each line or file that cannot be read, which is then skipped.
        loose: Rows to use in place of the folder's files, such as those of a lone CSV file that the
            user named. Each table's list holds its history too. `{}` gives empty tables.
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
        # The rest are caches.
        self._files: dict[Path, TableFile | None] = {}
        self._series: dict[object, Series] = {}
        self._examples: dict[tuple[DeviceKey, str], list[Problem]] = {}
        self._loose_series: dict[object, dict[tuple[Any, ...], list[Row]]] = {}

    # Reading

    @functools.cached_property
    def ids(self) -> list[TableId]:
        """The folder's tables. The list is made on first use, and is never refreshed."""
        return layout.tables_in(self.results) if self._loose is None else sorted(self._loose)

    @property
    def devices(self) -> list[DeviceKey]:
        return sorted({table.device for table in self.ids})

    def cards(self, device: DeviceKey) -> list[str]:
        """Returns the models of card that have a row in any table of the device."""
        cards: set[str] = set()
        for table in self.ids:
            if table.device == device:
                cards.update(row.card for row in self.rows(table))
        return sorted(cards - {""})

    def file(self, table: TableId, *, history: bool = False) -> TableFile | None:
        """Returns the file of the table or of its history, or None if the file cannot be read."""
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
            # `may_be_row` is false for replaced and wrong records, which make up the history.
            if history:
                return [row for row in rows if not policy.may_be_row(row)]
            return [row for row in rows if policy.may_be_row(row)]
        file = self.file(table, history=history)
        return [row for row in file.rows() if row.device_key == table.device] if file else []

    def shape_rows(self, table: TableId, problem: Problem, *, history: bool = False) -> list[Row]:
        """Returns one shape's rows in a table or in its history, for all cards.

        Rows with a value in AITER's `_tag` column are left out, because lookups ignore them.
        """
        file = self.file(table, history=history)
        return [row for row in file.shape(table.device, problem) if not row[TAG]] if file else []

    def series(self, problem: Problem, device: Device, name: str = DISPATCH) -> Series:
        """Returns the rows for the problem at every size, such as every M, on the device's card.

        `name` is a consumer's name, or `PREDICTED` for the table of predictions. A consumer other
        than dispatch also gets dispatch's rows, as a fallback after its own rows.
        """
        table, card = TableId(device.key, problem.op, name), card_model(device.card)
        key = table, card, series_of(problem)
        if key not in self._series:
            rows = self._series_rows(table, problem, history=False)
            history = self._series_rows(table, problem, history=True)
            series = Series.of(rows, history, card)
            if name not in (DISPATCH, PREDICTED):
                series = series.with_fallback(self.series(problem, device), name)
            self._series[key] = series
        return self._series[key]

    def all_series(self, device: Device, name: str = DISPATCH) -> Iterator[Series]:
        """Yields each series that has rows for a consumer on a card, in the order of the tables."""
        for problem in self.examples(device.key, name):
            series = self.series(problem, device, name)
            if series.rows:
                yield series

    def examples(self, device: DeviceKey, name: str = DISPATCH) -> list[Problem]:
        """Returns one shape from each series that has a row, sorted as the tables are.

        As in `series`, a consumer's tables include dispatch's.
        """
        if (device, name) not in self._examples:
            names = (name,) if name == PREDICTED else (name, DISPATCH)
            by_series: dict[tuple[Any, ...], Problem] = {}
            for table in self.ids:
                if table.device == device and table.name in names:
                    for row in self.rows(table):
                        by_series[table.op, series_of(row.problem)] = row.problem
            self._examples[device, name] = [by_series[key] for key in sorted(by_series)]
        return self._examples[device, name]

    def has_series(self, table: TableId, problem: Problem) -> bool:
        """Returns whether `table` or dispatch's table has a row of the problem's series."""
        tables = {table, table._replace(name=DISPATCH)}
        return any(self._series_rows(each, problem, history=False) for each in tables)

    def _series_rows(self, table: TableId, problem: Problem, *, history: bool) -> list[Row]:
        """Returns the untagged rows of the problem's series in one file, for all cards."""
        if self._loose is None:
            file = self.file(table, history=history)
            rows = file.series(problem) if file else []
        else:
            key = table, history
            if key not in self._loose_series:
                all_rows = self.rows(table, history=history)
                self._loose_series[key] = grouped(all_rows, lambda row: series_of(row.problem))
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
        """Reloads a table and its history from disk. Raises `TuneError` if that fails."""
        for path in (table.path(self.results), table.history_path(self.results)):
            if file := self._files.get(path):
                file.reload()
            else:
                self._files[path] = TableFile(path, table.op, table.name, self._on_fault)
        self._series.clear()

    def add(self, table: TableId, records: Sequence[Row]) -> None:
        """Adds records to a `locked` table.

        For each identity (shape and card), `policy.settle` picks the row from the stored and the
        new records together, and says which of the others the history keeps.
        """
        stored: list[Row] = []
        for problem in {record.problem for record in records}:
            stored += self.shape_rows(table, problem)
            stored += self.shape_rows(table, problem, history=True)
        by_identity = grouped([*stored, *records], _identity)
        identities = set(map(_identity, records))
        settled = {identity: policy.settle(by_identity[identity]) for identity in identities}
        self.save(table, settled, stored)

    def save(
        self, table: TableId, settled: Mapping[Identity, policy.Settled], stored: Sequence[Row]
    ) -> bool:
        """Writes new rows and histories to a `locked` table. Returns whether a file changed.

        Args:
            settled: The new row and history of each identity to be written. A record that stays is
                the same object as in `stored`. Other identities are left alone.
            stored: The records that the two files hold, at least for the identities in `settled`.
        """
        file, history = self.file(table), self.file(table, history=True)
        assert file and history, "`locked` has read both"
        # A record's `place` is `PATH:LINE`, which tells which of the two files holds the record.
        history_prefix = f"{history.path}:"
        stored = [row for row in stored if row.identity in settled]
        old_history = [row for row in stored if row.place.startswith(history_prefix)]
        old_rows = [row for row in stored if not row.place.startswith(history_prefix)]
        new_rows = [each.row for each in settled.values() if each.row]
        new_history = [record for each in settled.values() for record in each.history]

        # The process may be killed between two writes, so the order of the three steps matters.
        # Step 1: write the refutations, which are the new records of kernels that gave wrong
        # results. They go first, because a lost refutation would let a wrong kernel run.
        unsaved = _without(new_history, old_history)
        refutations = [record for record in unsaved if record.status is RowStatus.WRONG]
        if refutations:
            history.save(removed=[], added=refutations)
            # Step 3 compares `Row` objects by `id`, and the reload makes new objects. So replace
            # the records in both lists with the reloaded ones.
            history.reload()
            old_history = [row for row in history.rows() if row.identity in settled]
            new_history = [_stored_copy(record, old_history) for record in new_history]
        has_changed = bool(refutations)

        # Step 2: write the table.
        removed, added = _without(old_rows, new_rows), _without(new_rows, old_rows)
        if removed or added:
            file.save(removed, added)
            has_changed = True

        # Step 3: write the remaining history. It goes last, so that no row is marked as replaced
        # before its replacement is saved.
        has_changed |= _rewrite_history(history, old_history, new_history)

        # Forget the files instead of reloading them, since a merge never reads them again.
        if has_changed:
            del self._files[file.path], self._files[history.path]
            self._series.clear()
        return has_changed


def _rewrite_history(history: TableFile, old: Sequence[Row], new: Sequence[Row]) -> bool:
    """Replaces the `old` records of a history file with `new`. Returns whether the file changed.

    If any record of an identity differs, all of that identity's records are written again, so that
    their lines always have the same order.
    """
    old_records, new_records = grouped(old, _identity), grouped(new, _identity)
    removed: list[Row] = []
    added: list[Row] = []
    for identity in {*old_records, *new_records}:
        before, after = old_records.get(identity, []), new_records.get(identity, [])
        if _object_ids(before) != _object_ids(after):
            removed += before
            added += after
    if not (removed or added):
        return False
    history.save(removed, added)
    return True


def _without(rows: Iterable[Row], others: Iterable[Row]) -> list[Row]:
    """Returns the `rows` that are not in `others`, comparing objects and not their contents."""
    left_out = set(map(id, others))
    return [row for row in rows if id(row) not in left_out]


def _object_ids(rows: Iterable[Row]) -> list[int]:
    return list(map(id, rows))


def _stored_copy(record: Row, stored: Sequence[Row]) -> Row:
    """Returns the row of `stored` that has the record's contents, or else the record itself."""
    for row in stored:
        if policy.is_same(row, record):
            return row
    return record
