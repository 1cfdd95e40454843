"""Every verdict and sample, in SQLite. It gives resume, experience and reports."""

import contextlib
import functools
import json
import sqlite3
import statistics
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from tuner.devices import Card, describe
from tuner.errors import TuneError
from tuner.kernels.candidate import Candidate
from tuner.measure.trial import Verdict
from tuner.ops import OPS
from tuner.ops.problem import Problem
from tuner.search.request import Change, Outcome
from tuner.tables.row import Row
from tuner.tables.store import state_dir

FORMAT = 1
_SCHEMA = f"""
CREATE TABLE IF NOT EXISTS runs (
    id INTEGER PRIMARY KEY, signature TEXT NOT NULL, started REAL NOT NULL, ended REAL);
CREATE TABLE IF NOT EXISTS shapes (
    id INTEGER PRIMARY KEY, run INTEGER NOT NULL REFERENCES runs, ended REAL NOT NULL,
    gfx TEXT NOT NULL, cu_num INTEGER NOT NULL, card TEXT NOT NULL, driver TEXT NOT NULL,
    op TEXT NOT NULL, problem TEXT NOT NULL, change TEXT NOT NULL, valid INTEGER NOT NULL,
    row TEXT, previous TEXT, previous_us REAL, rejected TEXT NOT NULL);
CREATE TABLE IF NOT EXISTS trials (
    shape INTEGER NOT NULL REFERENCES shapes, phase TEXT NOT NULL,
    backend TEXT NOT NULL, kernel TEXT NOT NULL, split_k INTEGER NOT NULL,
    status TEXT NOT NULL, error REAL, detail TEXT NOT NULL, samples_us TEXT NOT NULL);
CREATE INDEX IF NOT EXISTS trials_of_shape ON trials (shape);
PRAGMA user_version = {FORMAT};
"""
_SAME_CARD = "gfx = ? AND cu_num = ? AND card = ? AND driver = ?"
OUTCOME_COLUMNS = (
    "gfx, cu_num, card, op, problem, change, valid, row, previous, previous_us, rejected"
)


class Entry(NamedTuple):
    phase: str
    """`screen` or `final`; for a stage of the problem, `stage` and its description."""
    candidate: Candidate
    verdict: Verdict


def journal_path(results: Path) -> Path:
    return results / ".tune" / "journal.sqlite"


class Journal:
    """Opens the unfinished run with this signature, or starts one."""

    def __init__(self, results: Path, signature: str) -> None:
        self._path = state_dir(results) / journal_path(results).name
        self._lock = threading.Lock()
        with journal_errors(self._path):
            self._connection = sqlite3.connect(self._path, timeout=60, check_same_thread=False)
        with self._transaction() as database:
            if (found := database.execute("PRAGMA user_version").fetchone()[0]) > FORMAT:
                raise TuneError(f"{self._path} has format {found}, from a newer tune; upgrade")
            database.executescript(_SCHEMA)
            query = "SELECT id FROM runs WHERE signature = ? AND ended IS NULL"
            unfinished = database.execute(query, [signature]).fetchone()
            start = "INSERT INTO runs VALUES (NULL, ?, ?, NULL)"
            self._run = (
                unfinished[0]
                if unfinished
                else database.execute(start, [signature, time.time()]).lastrowid
            )

    def finished(self, card: Card) -> dict[Problem, Outcome]:
        """The shapes for which this run already has a winner."""
        query = f"SELECT {OUTCOME_COLUMNS} FROM shapes WHERE run = ? AND {_SAME_CARD} ORDER BY id"
        outcomes = (
            stored_outcome(*found) for found in self._select(query, self._run, *_card(card))
        )
        return {
            o.problem: replace(o, device=card.device, change=Change.RESUMED)
            for o in outcomes
            if o.row
        }

    def past(self, card: Card) -> dict[Problem, Callable[[], dict[Candidate, float]]]:
        """For each shape that this model of card has timed, a reader of its latest times."""
        query = f"SELECT max(id), op, problem FROM shapes WHERE {_SAME_CARD} GROUP BY op, problem"
        found = self._select(query, *_card(card))
        return {_problem(op, text): functools.partial(self._times, i) for i, op, text in found}

    def record(self, card: Card, races: Iterable[tuple[Outcome, Sequence[Entry]]]) -> None:
        with self._transaction() as database:
            for outcome, entries in races:
                shape = (self._run, time.time(), *_card(card), *_shape_values(outcome))
                insert = f"INSERT INTO shapes VALUES (NULL{', ?' * len(shape)})"
                shape_id = database.execute(insert, shape).lastrowid
                trials = ((shape_id, *_trial_values(entry)) for entry in entries)
                database.executemany(f"INSERT INTO trials VALUES (?{', ?' * 8})", trials)

    def end_run(self) -> None:
        """After this, the same command starts afresh."""
        self._select("UPDATE runs SET ended = ? WHERE id = ?", time.time(), self._run)

    def close(self) -> None:
        with self._lock:
            self._connection.close()

    def _times(self, shape: int) -> dict[Candidate, float]:
        with self._transaction() as database:
            return screened_times(database, shape)

    def _select(self, query: str, *arguments: object) -> list[Any]:
        with self._transaction() as database:
            return database.execute(query, arguments).fetchall()

    @contextlib.contextmanager
    def _transaction(self) -> Iterator[sqlite3.Connection]:
        with self._lock, journal_errors(self._path), self._connection:
            yield self._connection


@contextlib.contextmanager
def journal_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except sqlite3.Error as error:
        raise TuneError(
            f"cannot use the journal {path}: {error}; free some disk space, or move the "
            "file away if it is damaged. The tables are whole"
        ) from None


def screened_times(database: sqlite3.Connection, shape: int) -> dict[Candidate, float]:
    found = database.execute(
        "SELECT backend, kernel, split_k, samples_us FROM trials "
        "WHERE shape = ? AND phase = 'screen' AND status = 'passed'",
        [shape],
    )
    return {Candidate(*name): statistics.median(json.loads(text)) for *name, text in found}


def stored_outcome(gfx: str, cu_num: int, card: str, op: str, *stored: Any) -> Outcome:
    """From the values of `OUTCOME_COLUMNS`."""
    text, change, valid, *cells, previous_us, rejected = stored
    problem, device = _problem(op, text), describe(gfx, cu_num, card)
    row, previous = (Row(gfx, cu_num, problem, json.loads(c)) if c else None for c in cells)
    causes = Counter(json.loads(rejected))
    return Outcome(
        problem, device, Change(change), row, previous, previous_us, valid, rejected=causes
    )


def _shape_values(outcome: Outcome) -> tuple[object, ...]:
    rows = (json.dumps(dict(r.cells)) if r else None for r in (outcome.row, outcome.previous))
    return (
        *(outcome.problem.op, json.dumps(outcome.problem.cells()), outcome.change, outcome.valid),
        *(*rows, outcome.previous_us, json.dumps(outcome.rejected)),
    )


def _trial_values(entry: Entry) -> tuple[object, ...]:
    phase, candidate, v = entry
    return phase, *candidate, v.status, v.error, v.detail, json.dumps(v.samples_us)


def _card(card: Card) -> tuple[str, int, str, str]:
    return *card.device.key, card.device.card, card.driver


def _problem(op: str, text: str) -> Problem:
    return OPS[op].from_cells(json.loads(text), "the journal")
