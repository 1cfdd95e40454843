"""Stores every verdict and sample in SQLite, for resuming runs, guiding searches and reports."""

import contextlib
import functools
import json
import sqlite3
import statistics
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from tuner.devices import Card, describe
from tuner.errors import TuneError
from tuner.kernels.candidate import Candidate
from tuner.measure.trial import Status, Verdict
from tuner.ops import OPS
from tuner.ops.problem import Problem
from tuner.search.outcome import Change, Outcome, TrialRecord
from tuner.tables import migration
from tuner.tables.layout import STATE_FOLDER, state_dir
from tuner.tables.row import Row

FORMAT = 2
# A race has an entry in `shapes` for each consumer. Its trials belong to the first entry, and the
# other entries name that one in `race`.
_SCHEMA = f"""
CREATE TABLE IF NOT EXISTS runs (
    id INTEGER PRIMARY KEY, signature TEXT NOT NULL, started REAL NOT NULL, ended REAL);
CREATE TABLE IF NOT EXISTS shapes (
    id INTEGER PRIMARY KEY, run INTEGER NOT NULL REFERENCES runs, ended REAL NOT NULL,
    gfx TEXT NOT NULL, cu_num INTEGER NOT NULL, card TEXT NOT NULL, driver TEXT NOT NULL,
    op TEXT NOT NULL, problem TEXT NOT NULL, change TEXT NOT NULL, valid INTEGER NOT NULL,
    row TEXT, previous TEXT, previous_us REAL, rejected TEXT NOT NULL,
    consumer TEXT NOT NULL, race INTEGER);
CREATE TABLE IF NOT EXISTS trials (
    shape INTEGER NOT NULL REFERENCES shapes, phase TEXT NOT NULL,
    backend TEXT NOT NULL, kernel TEXT NOT NULL, split_k INTEGER NOT NULL,
    status TEXT NOT NULL, error REAL, detail TEXT NOT NULL, samples_us TEXT NOT NULL);
CREATE INDEX IF NOT EXISTS trials_of_shape ON trials (shape);
PRAGMA user_version = {FORMAT};
"""
_SAME_CARD = "gfx = ? AND cu_num = ? AND card = ? AND driver = ?"
_OUTCOME = (
    "gfx, cu_num, card, op, problem, change, valid, row, previous, previous_us, rejected, consumer"
)
# Trials with these statuses are repeated: the machine may have been at fault, and a retry is quick.
_TRIED_AGAIN = (Status.NOT_BUILT, Status.REFUSED, Status.CRASHED)


def journal_path(results: Path) -> Path:
    return results / STATE_FOLDER / "journal.sqlite"


def reusable(entries: Iterable[TrialRecord]) -> list[TrialRecord]:
    """Returns the trials whose results a later race of the same shape can reuse."""
    early = (entry for entry in entries if entry.phase not in ("final", "unaligned"))
    return [entry for entry in early if entry.verdict.status not in _TRIED_AGAIN]


class Journal:
    """Opens the unfinished run with this signature, or starts one. One thread uses it.

    Its methods raise `TuneError` if the file is damaged or the disk is full.
    """

    def __init__(self, results: Path, signature: str) -> None:
        self._path = state_dir(results) / journal_path(results).name
        with _errors(self._path):
            self._database = sqlite3.connect(self._path, timeout=60)
        with self._transaction() as database:
            _upgrade(database, self._path)
            database.executescript(_SCHEMA)
            query = "SELECT id FROM runs WHERE signature = ? AND ended IS NULL"
            unfinished = database.execute(query, [signature]).fetchone()
            start = "INSERT INTO runs VALUES (NULL, ?, ?, NULL)"
            self._run = (
                unfinished[0]
                if unfinished
                else database.execute(start, [signature, time.time()]).lastrowid
            )

    def so_far(
        self, card: Card
    ) -> tuple[dict[Problem, list[Outcome]], dict[Problem, list[TrialRecord]]]:
        """Returns this run's outcomes for finished shapes, and its trials for unfinished shapes."""
        latest = (
            f"SELECT max(id) FROM shapes WHERE run = ? AND {_SAME_CARD} "
            "GROUP BY op, problem, consumer"
        )
        query = f"SELECT id, {_OUTCOME} FROM shapes WHERE id IN ({latest}) ORDER BY id"
        finished, left = defaultdict(list), {}
        with self._transaction() as database:
            for shape, *stored in database.execute(query, [self._run, *_card(card)]).fetchall():
                trials = _entries(database, shape)
                outcome = replace(_outcome(*stored), device=card.device, trials=trials)
                if outcome.change is Change.LEFT:
                    left[outcome.problem] = reusable(trials)
                else:
                    finished[outcome.problem].append(outcome)
        return finished, left

    def past_timings(self, card: Card) -> dict[Problem, Callable[[], dict[Candidate, float]]]:
        """Maps each shape of this card to a function that reads its latest screening times."""
        query = (
            f"SELECT max(id), op, problem FROM shapes WHERE race IS NULL AND {_SAME_CARD} "
            "GROUP BY op, problem"
        )

        def read(race: int) -> dict[Candidate, float]:
            with self._transaction() as database:
                return _screened_times(database, race)

        with self._transaction() as database:
            races = database.execute(query, _card(card))
            return {_problem(op, text): functools.partial(read, race) for race, op, text in races}

    def record(
        self, card: Card, races: Iterable[tuple[Sequence[Outcome], Sequence[TrialRecord]]]
    ) -> None:
        """Stores each race's outcomes and trials."""
        with self._transaction() as database:
            for outcomes, entries in races:
                race = None
                for outcome in outcomes:
                    values = (self._run, time.time(), *_card(card), *_shape_values(outcome), race)
                    insert = f"INSERT INTO shapes VALUES (NULL{', ?' * len(values)})"
                    entry = database.execute(insert, values).lastrowid
                    race = race or entry
                trials = (
                    (race, phase, *c, v.status.value, v.error, v.detail, _list(v.samples_us))
                    for phase, c, v in entries
                )
                database.executemany(f"INSERT INTO trials VALUES (?{', ?' * 8})", trials)

    def end_run(self) -> None:
        """Marks the run as complete, so that the same command starts afresh."""
        with self._transaction() as database:
            database.execute("UPDATE runs SET ended = ? WHERE id = ?", [time.time(), self._run])

    def close(self) -> None:
        self._database.close()

    @contextlib.contextmanager
    def _transaction(self) -> Iterator[sqlite3.Connection]:
        with _errors(self._path), self._database:
            yield self._database


@dataclass(frozen=True)
class RunLog:
    """Holds the parts of a journal that a report shows."""

    last_started: float = 0
    last_run: list[Outcome] = field(default_factory=list)
    races: list[Outcome] = field(default_factory=list)
    """The latest race of each shape with its trials, newest first."""


def read_run_log(results: Path, max_races: int) -> RunLog:
    """Reads a folder's journal without writing to it. A folder without one has no history."""
    if not (path := journal_path(results)).exists():
        return RunLog()
    address = f"{path.absolute().as_uri()}?mode=ro"
    with _errors(path), contextlib.closing(sqlite3.connect(address, 60, uri=True)) as database:
        if _format(database) != FORMAT:
            # Reading must not write, so an older journal is converted in a temporary copy.
            on_disk, database = database, sqlite3.connect("")
            on_disk.backup(database)
            _upgrade(database, path)
        latest = (
            "SELECT run, started FROM shapes JOIN runs ON run = runs.id ORDER BY shapes.id DESC"
        )
        run, started = database.execute(latest).fetchone() or (None, 0)
        each_shape = "SELECT max(id) FROM shapes WHERE {} GROUP BY gfx, cu_num, card, op, problem{}"
        query = f"SELECT id, {_OUTCOME} FROM shapes WHERE id IN ({each_shape})"
        last = database.execute(query.format("run = ?", ", consumer"), [run]).fetchall()
        newest = query.format("row IS NOT NULL AND race IS NULL", "") + " ORDER BY id DESC LIMIT ?"
        races = [
            replace(_outcome(*stored), trials=_entries(database, shape))
            for shape, *stored in database.execute(newest, [max_races]).fetchall()
        ]
        return RunLog(float(started), [_outcome(*stored) for _, *stored in last], races)


def _format(database: sqlite3.Connection) -> int:
    return int(database.execute("PRAGMA user_version").fetchone()[0])


def _upgrade(database: sqlite3.Connection, path: Path) -> None:
    """Converts an older journal in one transaction, so that a kill leaves it as it was."""
    database.execute("BEGIN IMMEDIATE")
    if (found := _format(database)) > FORMAT:
        raise TuneError(f"{path} has format {found}, from a newer tune", remedy="upgrade tune")
    if found == 1:
        migration.upgrade_journal(database)
        database.execute(f"PRAGMA user_version = {FORMAT}")
    database.commit()


@contextlib.contextmanager
def _errors(path: Path) -> Iterator[None]:
    try:
        yield
    except sqlite3.OperationalError as error:
        raise TuneError(
            f"cannot use the journal {path}: {error}; free some disk space, or move the "
            "file away if it is damaged. The tables are whole"
        ) from None
    except (sqlite3.Error, ValueError, LookupError, TypeError, AttributeError) as error:
        raise TuneError(
            f"the journal {path} is damaged ({error}); move the file away. The tables are whole"
        ) from None


def _entries(database: sqlite3.Connection, shape: int) -> list[TrialRecord]:
    columns = "phase, backend, kernel, split_k, status, error, detail, samples_us"
    found = database.execute(f"SELECT {columns} FROM trials WHERE shape = ?", [shape])
    return [
        TrialRecord(
            phase, Candidate(*name), Verdict(Status(status), error, detail, _samples(samples))
        )
        for phase, *name, status, error, detail, samples in found
    ]


def _screened_times(database: sqlite3.Connection, shape: int) -> dict[Candidate, float]:
    screened = (entry for entry in _entries(database, shape) if entry.phase == "screen")
    return {c: statistics.median(v.samples_us) for _, c, v in screened if v.passed}


def _samples(text: str) -> tuple[float, ...]:
    samples_us = tuple(map(float, json.loads(text)))
    if not all(sample > 0 for sample in samples_us):
        raise ValueError(f"{text[:80]} are no times")
    return samples_us


def _list(samples_us: Sequence[float]) -> str:
    """Returns the samples as JSON. Six digits exceed the timer's precision, and write quickly."""
    return f"[{', '.join(map('{:g}'.format, samples_us))}]"


def _outcome(gfx: str, cu_num: int, card: str, op: str, *stored: Any) -> Outcome:
    """Makes an outcome from the values of the columns `_OUTCOME`."""
    text, change, valid, row, previous, previous_us, rejected, consumer = stored
    problem = _problem(op, text)
    return Outcome(
        problem,
        describe(gfx, cu_num, card),
        Change(change),
        row=_row((gfx, cu_num), problem, row, consumer),
        previous=_row((gfx, cu_num), problem, previous, consumer),
        previous_us=previous_us and float(previous_us),
        valid=int(valid),
        rejected=Counter(json.loads(rejected)),
        table=consumer,
    )


def _shape_values(outcome: Outcome) -> tuple[object, ...]:
    return (
        *(outcome.problem.op, json.dumps(outcome.problem.cells()), outcome.change.value),
        *(outcome.valid, _json(outcome.row), _json(outcome.previous), outcome.previous_us),
        *(json.dumps(outcome.rejected), outcome.table),
    )


def _json(row: Row | None) -> str | None:
    return json.dumps(row.cells) if row else None


def _row(device: tuple[str, int], problem: Problem, text: str | None, table: str) -> Row | None:
    if not text:
        return None
    cells = {name: str(cell) for name, cell in json.loads(text).items()}
    migration.upgrade_cells(cells, table)
    return Row(*device, problem, cells)


def _card(card: Card) -> tuple[str, int, str, str]:
    return *card.device.key, card.device.card, card.driver


def _problem(op: str, text: str) -> Problem:
    try:
        return OPS[op].from_cells(json.loads(text), "a shape")
    except TuneError as error:
        raise ValueError(error.reason.text) from None
