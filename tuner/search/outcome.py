"""Defines `Outcome`, which a run reports for each shape and table, and the types inside it.

The CLI, the nightly summary and the HTML report print outcomes, and the journal stores them. A race
is the tuning of one shape, and a trial is one check or timing of one candidate in a race.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from tuner.devices import Device
from tuner.kernels.candidate import Candidate
from tuner.measure.trial import Verdict
from tuner.ops.problem import Problem
from tuner.tables.layout import DISPATCH, TableId
from tuner.tables.row import Row, RowStatus
from tuner.values import StrEnum


class Change(StrEnum):
    """What a run did about a shape's row."""

    ADDED = "added"
    REPLACED = "replaced"
    REFRESHED = "refreshed"
    """The same kernel won, and the row has new figures."""
    KEPT = "kept"
    """The row stays as it was."""
    UNTIMED = "not timed"
    """The row's kernel or its baseline could not be timed, so the row stays."""
    PREDICTED = "predicted"
    RESUMED = "resumed"
    """An earlier, interrupted run of the same command had already finished the shape."""
    FAILED = "failed"
    LEFT = "left"
    """The time budget ran out before the shape was tuned."""


class TrialRecord(NamedTuple):
    """One trial of one candidate."""

    phase: str
    """The part of the race that made the trial.

    - `discover`: a library's own search found the kernel.
    - `screen`: the first, brief timing.
    - `final`: the finalists' long timing.
    - `unaligned`: the winner's check at an odd size.
    - `stage`, followed by a MoE stage's problem: the brief timing of that stage alone.
    """
    candidate: Candidate
    verdict: Verdict


@dataclass(frozen=True)
class Outcome:
    """Describes the result of tuning one shape for one table."""

    problem: Problem
    device: Device
    change: Change
    row: Row | None = None
    """The winner's row with this run's figures, even if the table keeps the older figures."""
    previous: Row | None = None
    """The row that the table had for this card before the run."""
    previous_us: float | None = None
    """The time of the previous row's kernel in this run."""
    valid: int = 0
    """How many candidates passed the pruning rules."""
    timed: int = 0
    """How many candidates were timed."""
    rejected: Counter[str] = field(default_factory=Counter)
    """How many candidates were pruned or failed, by cause."""
    reason: str = ""
    """Why there is no row, or why the table's row could not be timed."""
    table: str = DISPATCH
    """The name of the table's consumer (the program that reads the table), or `PREDICTED`."""
    baseline_fault: str = ""
    """Why the baseline, the kernel that the consumer runs without a row, has no time."""
    records: Sequence[Row] = ()
    """What the race adds to the table and its history."""
    trials: Sequence[TrialRecord] = field(default=(), repr=False, compare=False)
    """Every trial of the shape's race, which all its consumers share."""
    estimates: Mapping[Candidate, float] = field(default_factory=dict, repr=False, compare=False)
    """The estimated microseconds of the leading candidates, if the shape was only predicted."""

    @property
    def table_id(self) -> TableId:
        return TableId(self.device.key, self.problem.op, self.table)

    @property
    def refutations(self) -> list[Row]:
        """The records of the kernels that gave a wrong result in this race."""
        return [record for record in self.records if record.status is RowStatus.WRONG]

    @property
    def is_cut_short(self) -> bool:
        """Whether a fault, such as a broken compiler, kept some candidates from being timed."""
        return bool(self.row and self.row["cut_short"])
