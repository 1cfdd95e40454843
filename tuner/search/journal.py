"""Every verdict and sample, in SQLite. Runs resume and learn from it, and reports draw on it."""

import contextlib
import json
import sqlite3
import statistics
import time
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

from tuner.devices import Card, describe
from tuner.errors import TuneError
from tuner.kernels.candidate import Candidate
from tuner.measure.trial import Status, Verdict
from tuner.ops import OPS
from tuner.ops.problem import Problem
from tuner.search.request import Outcome
from tuner.tables.policy import Change
from tuner.tables.row import Row
from tuner.tables.store import Kind, state_dir

FORMAT = 1
# `exports` adds to a row of `shapes`. Older journals lack it, and gain it when they are written to.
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
CREATE TABLE IF NOT EXISTS exports (
    shape INTEGER PRIMARY KEY REFERENCES shapes,
    kind TEXT NOT NULL, exportable TEXT, rival_faults TEXT NOT NULL);
CREATE INDEX IF NOT EXISTS trials_of_shape ON trials (shape);
PRAGMA user_version = {FORMAT};
"""
_SAME_CARD = "gfx = ? AND cu_num = ? AND card = ? AND driver = ?"
_OUTCOME = "gfx, cu_num, card, op, problem, change, valid, row, previous, previous_us, rejected"
# The machine may have been at fault, and trying again is quick.
_TRIED_AGAIN = (Status.NOT_BUILT, Status.REFUSED)


class TrialRecord(NamedTuple):
    """One trial of one candidate."""

    phase: str
    """`discover`, `screen`, `final` or `unaligned`; for a stage, `stage` and its description."""
    candidate: Candidate
    verdict: Verdict


def journal_path(results: Path) -> Path:
    return results / ".tune" / "journal.sqlite"


def reusable(entries: Iterable[TrialRecord]) -> list[TrialRecord]:
    """The trials that another race for the same shape need not repeat. It holds its own finals."""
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

    def so_far(self, card: Card) -> tuple[dict[Problem, Outcome], dict[Problem, list[TrialRecord]]]:
        """The shapes that this run has finished, and the trials of those that it had to leave."""
        latest = f"SELECT max(id) FROM shapes WHERE run = ? AND {_SAME_CARD} GROUP BY op, problem"
        query = (
            f"SELECT id, kind, exportable, rival_faults, {_OUTCOME} FROM shapes "
            f"LEFT JOIN exports ON shape = id WHERE id IN ({latest})"
        )
        finished, left = {}, {}
        with self._transaction() as database:
            found = database.execute(query, [self._run, *_card(card)]).fetchall()
            for shape, kind, exportable, faults, *stored in found:
                outcome = _outcome(*stored)
                if outcome.change is Change.LEFT:
                    left[outcome.problem] = reusable(_entries(database, shape))
                elif outcome.row and outcome.change is not Change.UNTIMED:
                    finished[outcome.problem] = replace(
                        outcome,
                        device=card.device,
                        change=Change.RESUMED,
                        kind=Kind(kind or Kind.MEASURED),
                        exportable=_row(card.device.key, outcome.problem, exportable),
                        rival_faults=json.loads(faults or "{}"),
                    )
        return finished, left

    def timed_shapes(self, card: Card) -> dict[Problem, int]:
        """Each shape that this model of card has timed, with the number of its latest race."""
        query = f"SELECT max(id), op, problem FROM shapes WHERE {_SAME_CARD} GROUP BY op, problem"
        with self._transaction() as database:
            return {_problem(op, text): i for i, op, text in database.execute(query, _card(card))}

    def screened_times(self, race: int) -> dict[Candidate, float]:
        with self._transaction() as database:
            return _screened_times(database, race)

    def record(self, card: Card, races: Iterable[tuple[Outcome, Sequence[TrialRecord]]]) -> None:
        with self._transaction() as database:
            for outcome, entries in races:
                shape = (self._run, time.time(), *_card(card), *_shape_values(outcome))
                insert = f"INSERT INTO shapes VALUES (NULL{', ?' * len(shape)})"
                shape_id = database.execute(insert, shape).lastrowid
                export = outcome.kind.value, _json(outcome.exportable)
                values = (shape_id, *export, json.dumps(outcome.rival_faults))
                database.execute("INSERT INTO exports VALUES (?, ?, ?, ?)", values)
                trials = (
                    (shape_id, phase, *c, v.status.value, v.error, v.detail, _list(v.samples_us))
                    for phase, c, v in entries
                )
                database.executemany(f"INSERT INTO trials VALUES (?{', ?' * 8})", trials)

    def end_run(self) -> None:
        """After this, the same command starts afresh."""
        with self._transaction() as database:
            database.execute("UPDATE runs SET ended = ? WHERE id = ?", [time.time(), self._run])

    def close(self) -> None:
        self._database.close()

    @contextlib.contextmanager
    def _transaction(self) -> Iterator[sqlite3.Connection]:
        with _errors(self._path), self._database:
            yield self._database


@dataclass(frozen=True)
class Spread:
    """How one shape's candidates fared."""

    outcome: Outcome
    times_us: dict[Candidate, float]
    """Of the candidates that passed the check, as screened."""


@dataclass(frozen=True)
class History:
    """What a report shows of a journal."""

    last_started: float = 0
    last_run: list[Outcome] = field(default_factory=list)
    spreads: list[Spread] = field(default_factory=list)
    """The latest race of each shape, newest first."""


def read_history(results: Path, max_spreads: int) -> History:
    """Reads a folder's journal without writing to it. A folder without one has no history."""
    if not (path := journal_path(results)).exists():
        return History()
    address = f"{path.absolute().as_uri()}?mode=ro"
    with _errors(path), contextlib.closing(sqlite3.connect(address, 60, uri=True)) as database:
        latest = (
            "SELECT run, started FROM shapes JOIN runs ON run = runs.id ORDER BY shapes.id DESC"
        )
        run, started = database.execute(latest).fetchone() or (None, 0)
        each_shape = "SELECT max(id) FROM shapes WHERE {} GROUP BY gfx, cu_num, op, problem"
        query = f"SELECT id, {_OUTCOME} FROM shapes WHERE id IN ({each_shape})"
        last = database.execute(query.format("run = ?"), [run]).fetchall()
        newest = f"{query.format('row IS NOT NULL')} ORDER BY id DESC LIMIT ?"
        spreads = [
            Spread(_outcome(*stored), _screened_times(database, shape))
            for shape, *stored in database.execute(newest, [max_spreads]).fetchall()
        ]
        return History(float(started), [_outcome(*stored) for _, *stored in last], spreads)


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
    """JSON, with six digits: that is more than a GPU's timer has, and half the work of all 17."""
    return f"[{', '.join(map('{:g}'.format, samples_us))}]"


def _outcome(gfx: str, cu_num: int, card: str, op: str, *stored: Any) -> Outcome:
    """From the values of `_OUTCOME`."""
    text, change, valid, row, previous, previous_us, rejected = stored
    problem = _problem(op, text)
    return Outcome(
        problem,
        describe(gfx, cu_num, card),
        Change(change),
        row=_row((gfx, cu_num), problem, row),
        previous=_row((gfx, cu_num), problem, previous),
        previous_us=previous_us and float(previous_us),
        valid=int(valid),
        rejected=Counter(json.loads(rejected)),
    )


def _shape_values(outcome: Outcome) -> tuple[object, ...]:
    return (
        *(outcome.problem.op, json.dumps(outcome.problem.cells()), outcome.change.value),
        *(outcome.valid, _json(outcome.row), _json(outcome.previous), outcome.previous_us),
        json.dumps(outcome.rejected),
    )


def _json(row: Row | None) -> str | None:
    return json.dumps(row.cells) if row else None


def _row(device: tuple[str, int], problem: Problem, text: str | None) -> Row | None:
    if not text:
        return None
    return Row(*device, problem, {name: str(cell) for name, cell in json.loads(text).items()})


def _card(card: Card) -> tuple[str, int, str, str]:
    return *card.device.key, card.device.card, card.driver


def _problem(op: str, text: str) -> Problem:
    try:
        return OPS[op].from_cells(json.loads(text), "a shape")
    except TuneError as error:
        raise ValueError(str(error).partition(";")[0]) from None
