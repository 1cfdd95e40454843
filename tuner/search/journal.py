"""Stores every verdict and timing sample in the journal, a SQLite file in the results folder.

An interrupted run resumes from the journal, later searches learn from its timings, and the HTML
report shows it. The journal has three SQL tables, whose rows are called lines here, because a row
is a row of a tuned table. `runs` has a line for each run. A race, which is the tuning of one shape,
adds a line to `trials` for each check or timing. It also adds a line to `shapes` for each consumer,
which is a reader of the tuned tables, such as AITER.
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
# A race is identified by its first line in `shapes`. Suppose that a race for two consumers adds the
# lines 7 and 8. Then `shapes.race` is NULL in line 7 and is 7 in line 8, and all of the race's
# trials have `trials.shape` = 7. So `race IS NULL` selects one line for each race.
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
_OUTCOME_COLUMNS = (
    "gfx, cu_num, card, op, problem, change, valid, row, previous, previous_us, rejected, consumer"
)
# Trials with these statuses are repeated: the machine may have been at fault, and a retry is quick.
_TRIED_AGAIN = (Status.NOT_BUILT, Status.REFUSED, Status.CRASHED)


def journal_path(results: Path) -> Path:
    return results / STATE_FOLDER / "journal.sqlite"


def reusable(entries: Iterable[TrialRecord]) -> list[TrialRecord]:
    """Returns the trials whose results a later race of the same shape can reuse.

    Two phases are always repeated: `final`, which times the finalists, and `unaligned`, which
    checks the winner at an odd size.
    """
    early = (entry for entry in entries if entry.phase not in ("final", "unaligned"))
    return [entry for entry in early if entry.verdict.status not in _TRIED_AGAIN]


class Journal:
    """Opens the unfinished run that has this `signature`, a hash of the request, or starts a run.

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

    def so_far(
        self, card: Card
    ) -> tuple[dict[Problem, list[Outcome]], dict[Problem, list[TrialRecord]]]:
        """Returns this run's outcomes for finished shapes, and its trials for unfinished shapes."""
        # A resumed shape has several lines for a consumer, and only the latest line counts.
        latest = (
            f"SELECT max(id) FROM shapes WHERE run = ? AND {_SAME_CARD} "
            "GROUP BY op, problem, consumer"
        )
        query = f"SELECT id, {_OUTCOME_COLUMNS} FROM shapes WHERE id IN ({latest}) ORDER BY id"
        finished, unfinished = defaultdict(list), {}
        with self._transaction() as database:
            lines = database.execute(query, [self._run_id, *_card_values(card)]).fetchall()
            for shape_id, *stored in lines:
                trials = _read_trials(database, shape_id)
                outcome = replace(_parse_outcome(*stored), device=card.device, trials=trials)
                if outcome.change is Change.LEFT:  # the shape was left unfinished
                    unfinished[outcome.problem] = reusable(trials)
                else:
                    finished[outcome.problem].append(outcome)
        return finished, unfinished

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
            races = database.execute(query, _card_values(card))
            return {
                _parse_problem(op, text): functools.partial(read, race) for race, op, text in races
            }

    def record(
        self, card: Card, races: Iterable[tuple[Sequence[Outcome], Sequence[TrialRecord]]]
    ) -> None:
        """Stores each race's outcomes and trials."""
        with self._transaction() as database:
            for outcomes, trials in races:
                race_id = None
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
        contextlib.closing(sqlite3.connect(address, 60, uri=True)) as database,
    ):
        if _format_version(database) != FORMAT:
            # Reading must not write, so an older journal is converted in a temporary copy.
            on_disk, database = database, sqlite3.connect("")
            on_disk.backup(database)
            _upgrade(database, path)
        latest_run = (
            "SELECT run, started FROM shapes JOIN runs ON run = runs.id ORDER BY shapes.id DESC"
        )
        run, started = database.execute(latest_run).fetchone() or (None, 0)

        select = f"SELECT id, {_OUTCOME_COLUMNS} FROM shapes"
        by_shape = "GROUP BY gfx, cu_num, card, op, problem"
        # The last run's latest outcome for each shape and consumer.
        run_ids = f"SELECT max(id) FROM shapes WHERE run = ? {by_shape}, consumer"
        run_lines = database.execute(f"{select} WHERE id IN ({run_ids})", [run]).fetchall()
        last_run = [_parse_outcome(*stored) for _, *stored in run_lines]

        # Each shape's latest race that ended in a row, from any run.
        race_ids = f"SELECT max(id) FROM shapes WHERE row IS NOT NULL AND race IS NULL {by_shape}"
        newest_races = f"{select} WHERE id IN ({race_ids}) ORDER BY id DESC LIMIT ?"
        races = [
            replace(_parse_outcome(*stored), trials=_read_trials(database, shape_id))
            for shape_id, *stored in database.execute(newest_races, [max_races]).fetchall()
        ]
        return RunLog(float(started), last_run, races)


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


def _read_trials(database: sqlite3.Connection, shape_id: int) -> list[TrialRecord]:
    columns = "phase, backend, kernel, split_k, status, error, detail, samples_us"
    lines = database.execute(f"SELECT {columns} FROM trials WHERE shape = ?", [shape_id])
    trials = []
    for phase, backend, kernel, split_k, status, error, detail, samples in lines:
        verdict = Verdict(Status(status), error, detail, _parse_samples(samples))
        trials.append(TrialRecord(phase, Candidate(backend, kernel, split_k), verdict))
    return trials


def _screened_times(database: sqlite3.Connection, shape_id: int) -> dict[Candidate, float]:
    """Returns the median time of each candidate that passed a race's first, brief timing."""
    return {
        trial.candidate: statistics.median(trial.verdict.samples_us)
        for trial in _read_trials(database, shape_id)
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
    text, change, valid, row, previous, previous_us, rejected, consumer = stored
    problem = _parse_problem(op, text)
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
    except TuneError as error:
        raise ValueError(error.reason.text) from None
