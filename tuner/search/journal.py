"""Stores every verdict and timing sample in the journal, a SQLite file in the results folder.

An interrupted run resumes from the journal, later searches learn from its timings, and the HTML
report shows it. The journal has three SQL tables:

- `runs` has a line for each run of a command.
- `shapes` has a line for each `Outcome`, which is what a race did for one consumer's table.
- `trials` has a line for each check or timing of a candidate in a race.

A SQL row is called a line here, because a row is a row of a tuned table.
"""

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
# A race's id is the id of its first line in `shapes`. Suppose that a race for two consumers adds
# the lines 7 and 8. Then `shapes.race` is NULL in line 7 and is 7 in line 8, and all of the race's
# trials have `trials.shape` = 7.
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
_IS_FIRST_OF_RACE = "race IS NULL"
_RACE_ID = "coalesce(race, id)"
# The column `driver` has the versions of torch and the GPU runtime.
_SAME_CARD = "gfx = ? AND cu_num = ? AND card = ? AND driver = ?"
_CARD_AND_SHAPE = "gfx, cu_num, card, op, problem"
_OUTCOME_COLUMNS = (
    "gfx, cu_num, card, op, problem, change, valid, row, previous, previous_us, rejected, consumer"
)
# Trials with these statuses are repeated: the machine may have been at fault, and a retry is quick.
_RETRIED_STATUSES = (Status.NOT_BUILT, Status.REFUSED, Status.CRASHED)


def journal_path(results: Path) -> Path:
    return results / STATE_FOLDER / "journal.sqlite"


def reusable(trials: Iterable[TrialRecord]) -> list[TrialRecord]:
    """Returns the trials whose results a later race of the same shape can reuse.

    Two phases are always repeated: `final`, which times the finalists, and `unaligned`, which
    checks the winner at an odd size.
    """
    early = (trial for trial in trials if trial.phase not in ("final", "unaligned"))
    return [trial for trial in early if trial.verdict.status not in _RETRIED_STATUSES]


class Journal:
    """The journal of a results folder, opened for one run.

    `signature` is a hash of the request and the software's versions. If an unfinished run has the
    same signature, that run is continued. Otherwise a new run starts.

    Only one thread may use a `Journal`. The methods raise `TuneError` if the file is damaged or the
    disk is full.
    """

    def __init__(self, results: Path, signature: str) -> None:
        self._path = state_dir(results) / journal_path(results).name
        with _as_tune_errors(self._path):
            self._database = sqlite3.connect(self._path, timeout=60)
        with self._transaction() as database:
            _upgrade(database, self._path)
            database.executescript(_SCHEMA)
            query = "SELECT id FROM runs WHERE signature = ? AND ended IS NULL"
            unfinished = database.execute(query, [signature]).fetchone()
            if unfinished:
                self._run_id = unfinished[0]
            else:
                insert = "INSERT INTO runs VALUES (NULL, ?, ?, NULL)"
                self._run_id = database.execute(insert, [signature, time.time()]).lastrowid

    def resume_state(
        self, card: Card
    ) -> tuple[dict[Problem, list[Outcome]], dict[Problem, list[TrialRecord]]]:
        """Returns what this run had done on a card before it was interrupted.

        Returns:
            The outcomes of each finished shape, and the reusable trials of each unfinished shape.
        """
        # A resumed shape has several lines for a consumer, and only the latest line counts.
        latest_ids = (
            f"SELECT max(id) FROM shapes WHERE run = ? AND {_SAME_CARD} "
            "GROUP BY op, problem, consumer"
        )
        query = (
            f"SELECT {_RACE_ID}, {_OUTCOME_COLUMNS} FROM shapes WHERE id IN ({latest_ids}) "
            "ORDER BY id"
        )
        finished, unfinished = defaultdict(list), {}
        with self._transaction() as database:
            lines = database.execute(query, [self._run_id, *_card_values(card)]).fetchall()
            for race_id, *stored in lines:
                trials = _read_trials(database, race_id)
                outcome = replace(_parse_outcome(*stored), device=card.device, trials=trials)
                if outcome.change is Change.LEFT:  # the shape was left unfinished
                    unfinished[outcome.problem] = reusable(trials)
                else:
                    finished[outcome.problem].append(outcome)
        return finished, unfinished

    def past_timings(self, card: Card) -> dict[Problem, Callable[[], dict[Candidate, float]]]:
        """Maps each shape that any run has raced on this card to a function that reads its times.

        The function returns each candidate's screening time in the shape's latest race. A race that
        the budget ended before its first trial does not count.
        """
        query = (
            f"SELECT max(id), op, problem FROM shapes WHERE {_IS_FIRST_OF_RACE} AND {_SAME_CARD} "
            "AND EXISTS (SELECT 1 FROM trials WHERE shape = shapes.id) "
            "GROUP BY op, problem"
        )

        def read_times(race_id: int) -> dict[Candidate, float]:
            with self._transaction() as database:
                return _screened_times(database, race_id)

        with self._transaction() as database:
            return {
                _parse_problem(op, problem_json): functools.partial(read_times, race_id)
                for race_id, op, problem_json in database.execute(query, _card_values(card))
            }

    def record(
        self, card: Card, races: Iterable[tuple[Sequence[Outcome], Sequence[TrialRecord]]]
    ) -> None:
        """Stores each race's outcomes and trials."""
        with self._transaction() as database:
            for outcomes, trials in races:
                race_id = None  # until the race's first line has been inserted
                for outcome in outcomes:
                    values = (
                        self._run_id,
                        time.time(),
                        *_card_values(card),
                        *_shape_values(outcome),
                        race_id,
                    )
                    insert = f"INSERT INTO shapes VALUES (NULL{', ?' * len(values)})"
                    shape_id = database.execute(insert, values).lastrowid
                    race_id = race_id or shape_id
                database.executemany(
                    "INSERT INTO trials VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?)",
                    ((race_id, *_trial_values(trial)) for trial in trials),
                )

    def end_run(self) -> None:
        """Marks the run as complete, so that the same command starts afresh."""
        with self._transaction() as database:
            database.execute("UPDATE runs SET ended = ? WHERE id = ?", [time.time(), self._run_id])

    def close(self) -> None:
        self._database.close()

    @contextlib.contextmanager
    def _transaction(self) -> Iterator[sqlite3.Connection]:
        with _as_tune_errors(self._path), self._database:
            yield self._database


@dataclass(frozen=True)
class RunLog:
    """Holds the parts of a journal that a report shows."""

    last_started: float = 0
    """The Unix time at which the last run started."""
    last_run: list[Outcome] = field(default_factory=list)
    """The last run's outcome for each shape and consumer, without the trials."""
    races: list[Outcome] = field(default_factory=list)
    """The latest race of each shape with its trials, newest first."""


def read_run_log(results: Path, max_races: int) -> RunLog:
    """Reads a folder's journal without writing to it. Without a journal, the log is empty."""
    path = journal_path(results)
    if not path.exists():
        return RunLog()
    address = f"{path.absolute().as_uri()}?mode=ro"
    with (
        _as_tune_errors(path),
        contextlib.closing(sqlite3.connect(address, timeout=60, uri=True)) as database,
    ):
        if _format_version(database) != FORMAT:
            # Reading must not write, so an older journal is converted in a temporary copy.
            on_disk, database = database, sqlite3.connect("")
            on_disk.backup(database)
            _upgrade(database, path)
        last_run_query = (
            "SELECT run, started FROM shapes JOIN runs ON run = runs.id ORDER BY shapes.id DESC"
        )
        run_id, started = database.execute(last_run_query).fetchone() or (None, 0)
        last_run = _outcomes_of_run(database, run_id)
        return RunLog(float(started), last_run, _latest_races(database, max_races))


def _outcomes_of_run(database: sqlite3.Connection, run_id: int | None) -> list[Outcome]:
    """Returns a run's latest outcome for each shape and consumer."""
    latest_ids = f"SELECT max(id) FROM shapes WHERE run = ? GROUP BY {_CARD_AND_SHAPE}, consumer"
    query = f"SELECT {_OUTCOME_COLUMNS} FROM shapes WHERE id IN ({latest_ids})"
    return [_parse_outcome(*stored) for stored in database.execute(query, [run_id]).fetchall()]


def _latest_races(database: sqlite3.Connection, max_races: int) -> list[Outcome]:
    """Returns each shape's latest race that ended in a row, with its trials, newest first."""
    # A race is represented by the first of its consumers that got a row.
    first_with_row = f"SELECT min(id) FROM shapes WHERE row IS NOT NULL GROUP BY {_RACE_ID}"
    latest = f"SELECT max(id) FROM shapes WHERE id IN ({first_with_row}) GROUP BY {_CARD_AND_SHAPE}"
    query = (
        f"SELECT {_RACE_ID}, {_OUTCOME_COLUMNS} FROM shapes WHERE id IN ({latest}) "
        "ORDER BY id DESC LIMIT ?"
    )
    return [
        replace(_parse_outcome(*stored), trials=_read_trials(database, race_id))
        for race_id, *stored in database.execute(query, [max_races]).fetchall()
    ]


def _format_version(database: sqlite3.Connection) -> int:
    return int(database.execute("PRAGMA user_version").fetchone()[0])


def _upgrade(database: sqlite3.Connection, path: Path) -> None:
    """Converts an older journal in one transaction, so that a kill leaves it as it was."""
    database.execute("BEGIN IMMEDIATE")
    version = _format_version(database)
    if version > FORMAT:
        raise TuneError(f"{path} has format {version}, from a newer tune", remedy="upgrade tune")
    if version == 1:
        migration.upgrade_journal(database)
        database.execute(f"PRAGMA user_version = {FORMAT}")
    database.commit()


@contextlib.contextmanager
def _as_tune_errors(path: Path) -> Iterator[None]:
    """Turns SQLite's errors, and errors from parsing the stored values, into `TuneError`."""
    try:
        yield
    except sqlite3.OperationalError as error:
        raise TuneError(
            f"cannot use the journal {path}: {error}; free some disk space, or move the "
            "file away if it is damaged. The tables are intact"
        ) from None
    except (sqlite3.Error, ValueError, LookupError, TypeError, AttributeError) as error:
        raise TuneError(
            f"the journal {path} is damaged ({error}); move the file away. The tables are intact"
        ) from None


def _read_trials(database: sqlite3.Connection, race_id: int) -> list[TrialRecord]:
    columns = "phase, backend, kernel, split_k, status, error, detail, samples_us"
    lines = database.execute(f"SELECT {columns} FROM trials WHERE shape = ?", [race_id])
    trials = []
    for phase, backend, kernel, split_k, status, error, detail, samples in lines:
        verdict = Verdict(Status(status), error, detail, _parse_samples(samples))
        trials.append(TrialRecord(phase, Candidate(backend, kernel, split_k), verdict))
    return trials


def _screened_times(database: sqlite3.Connection, race_id: int) -> dict[Candidate, float]:
    """Returns the median time of each candidate that passed a race's first, brief timing."""
    return {
        trial.candidate: statistics.median(trial.verdict.samples_us)
        for trial in _read_trials(database, race_id)
        if trial.phase == "screen" and trial.verdict.passed
    }


def _parse_samples(text: str) -> tuple[float, ...]:
    samples_us = tuple(map(float, json.loads(text)))
    if not all(sample > 0 for sample in samples_us):
        raise ValueError(f"the times {text[:80]} are not all positive")
    return samples_us


def _samples_json(samples_us: Sequence[float]) -> str:
    """Returns the samples as JSON. Six digits exceed the timer's precision, and write quickly."""
    return f"[{', '.join(map('{:g}'.format, samples_us))}]"


def _parse_outcome(gfx: str, cu_num: int, card: str, op: str, *stored: Any) -> Outcome:
    """Makes an outcome from the values of the columns `_OUTCOME_COLUMNS`."""
    problem_json, change, valid, row, previous, previous_us, rejected, consumer = stored
    problem = _parse_problem(op, problem_json)
    return Outcome(
        problem,
        describe(gfx, cu_num, card),
        Change(change),
        row=_parse_row((gfx, cu_num), problem, row, consumer),
        previous=_parse_row((gfx, cu_num), problem, previous, consumer),
        previous_us=previous_us and float(previous_us),  # None stays None
        valid=int(valid),
        rejected=Counter(json.loads(rejected)),
        table=consumer,
    )


def _shape_values(outcome: Outcome) -> tuple[object, ...]:
    """Returns the values of the columns of `shapes` from `op` to `consumer`."""
    return (
        outcome.problem.op,
        json.dumps(outcome.problem.cells()),
        outcome.change.value,
        outcome.valid,
        _row_json(outcome.row),
        _row_json(outcome.previous),
        outcome.previous_us,
        json.dumps(outcome.rejected),
        outcome.table,
    )


def _trial_values(trial: TrialRecord) -> tuple[object, ...]:
    """Returns the values of the columns of `trials` after `shape`."""
    candidate, verdict = trial.candidate, trial.verdict
    return (
        trial.phase,
        candidate.backend,
        candidate.kernel,
        candidate.split_k,
        verdict.status.value,
        verdict.error,
        verdict.detail,
        _samples_json(verdict.samples_us),
    )


def _row_json(row: Row | None) -> str | None:
    return json.dumps(row.cells) if row else None


def _parse_row(
    device: tuple[str, int], problem: Problem, text: str | None, table: str
) -> Row | None:
    if not text:
        return None
    cells = {name: str(cell) for name, cell in json.loads(text).items()}
    migration.upgrade_cells(cells, table)
    return Row(*device, problem, cells)


def _card_values(card: Card) -> tuple[str, int, str, str]:
    """Returns the values of the columns `gfx`, `cu_num`, `card` and `driver`."""
    gfx, cu_num = card.device.key
    return gfx, cu_num, card.device.card, card.driver


def _parse_problem(op: str, text: str) -> Problem:
    try:
        return OPS[op].from_cells(json.loads(text), "a shape")
    except TuneError as error:  # `_as_tune_errors` reports a `ValueError` as a damaged journal
        raise ValueError(error.reason.text) from None
