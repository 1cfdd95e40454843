"""Reads a journal for reports, without writing to it. A folder without one has no history."""

import contextlib
import sqlite3
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from tuner.kernels.candidate import Candidate
from tuner.search.journal import (
    OUTCOME_COLUMNS,
    journal_errors,
    journal_path,
    screened_times,
    stored_outcome,
)
from tuner.search.request import Outcome


@dataclass(frozen=True)
class Spread:
    outcome: Outcome
    times_us: dict[Candidate, float]
    """Of the candidates that passed the check, as screened."""


@dataclass(frozen=True)
class History:
    last_started: float = 0
    last_run: list[Outcome] = field(default_factory=list)
    spreads: list[Spread] = field(default_factory=list)
    """The latest race of each shape, newest first."""


def read_history(results: Path, max_spreads: int) -> History:
    if not journal_path(results).exists():
        return History()
    with _reading(journal_path(results)) as database:
        latest = (
            "SELECT run, started FROM shapes JOIN runs ON run = runs.id ORDER BY shapes.id DESC"
        )
        run, started = database.execute(latest).fetchone() or (None, 0)
        each_shape = "SELECT max(id) FROM shapes WHERE {} GROUP BY gfx, cu_num, op, problem"
        query = f"SELECT id, {OUTCOME_COLUMNS} FROM shapes WHERE id IN ({each_shape})"
        last = database.execute(query.format("run = ?"), [run]).fetchall()
        newest = f"{query.format('row IS NOT NULL')} ORDER BY id DESC LIMIT ?"
        spreads = [
            Spread(stored_outcome(*stored), screened_times(database, shape))
            for shape, *stored in database.execute(newest, [max_spreads]).fetchall()
        ]
        return History(started, [stored_outcome(*stored) for _, *stored in last], spreads)


@contextlib.contextmanager
def _reading(path: Path) -> Iterator[sqlite3.Connection]:
    address = f"{path.absolute().as_uri()}?mode=ro"
    with journal_errors(path), contextlib.closing(sqlite3.connect(address, 60, uri=True)) as opened:
        yield opened
