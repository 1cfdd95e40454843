"""Reads a shape's existing rows before its race (its tuning), and saves the race's results.

Results go to the table of each consumer, such as dispatch or AITER, and to the journal, from which
an interrupted run resumes. Only the driver, which is the command's main process, uses a `Recorder`.
A record is one kernel's result for a shape, and the row is the record that the table has chosen.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from tuner.devices import Card
from tuner.search.freshness import why_stale
from tuner.search.journal import Journal
from tuner.search.outcome import Change, Outcome
from tuner.search.race import Job, RaceResult
from tuner.search.request import Task
from tuner.search.ruling import ExistingRows
from tuner.tables.layout import PREDICTED, TableId
from tuner.tables.row import Row
from tuner.tables.store import Tables


class SaveResult(NamedTuple):
    """Says which races' results were saved."""

    saved: list[RaceResult]
    outdated: list[RaceResult]
    """The results that were not saved, because another process changed the shape's rows during the
    race. These shapes have to race again, against the new rows."""


class Recorder:
    """Writes one GPU model's results to the tables and the journal."""

    def __init__(self, tables: Tables, card: Card, journal: Journal) -> None:
        self._tables, self._card, self._journal = tables, card, journal

    def existing_rows(self, task: Task) -> dict[str, ExistingRows]:
        """Returns what each consumer's table already holds for the task's shape, by consumer name.

        A task is one shape with the consumers that it is tuned for.
        """
        problem, device = task.problem, self._card.device
        return {
            consumer.name: ExistingRows.read(
                self._tables, consumer.table(problem, device), problem, device
            )
            for consumer in task.consumers
        }

    def resumed(self, task: Task, finished: Sequence[Outcome]) -> list[Outcome]:
        """Returns an interrupted run's outcomes for a shape, or [] if it must be tuned again.

        `finished` comes from the journal, and has an outcome for each consumer. The outcomes are
        reused only if each one's winner is still the row in its consumer's table, and is current.
        """
        if not finished:
            return []
        consumers = {consumer.name: consumer for consumer in task.consumers}
        card_rows = {
            name: existing_rows.own for name, existing_rows in self.existing_rows(task).items()
        }
        for outcome in finished:
            consumer_name, winner = outcome.table, outcome.row
            if not winner or outcome.change is Change.UNTIMED:
                return []
            table_row = card_rows.get(consumer_name)
            if not table_row or table_row.candidate != winner.candidate:
                return []
            if why_stale(table_row, consumers[consumer_name], self._card):
                return []  # the row is out of date, as after an upgrade of AITER
        return [replace(outcome, change=Change.RESUMED) for outcome in finished]

    def save(self, races: Sequence[tuple[Job, RaceResult]]) -> SaveResult:
        """Adds the races' records to the tables and the journal.

        Each race comes with its `Job`, which has the rows that the shape had when the race began.
        """
        device = self._card.device
        tuned_tables: set[TableId] = set()
        wrong_result_records: list[Row] = []
        for job, result in races:
            for consumer in job.task.consumers:
                tuned_tables.add(consumer.table(job.task.problem, device))
            for outcome in result.outcomes:
                wrong_result_records += outcome.refutations
        # A kernel that gave a wrong result may also be the row of a consumer that this run does not
        # tune. So its record goes to each of the device's measured tables that has the kernel.
        device_tables = [
            table
            for table in self._tables.ids
            if table.device == device.key and table.name != PREDICTED
        ]
        to_lock = [*tuned_tables, *device_tables] if wrong_result_records else tuned_tables

        saved, outdated = [], []
        records_by_table: dict[TableId, list[Row]] = defaultdict(list)
        with self._tables.locked(to_lock):
            for job, result in races:
                if self._have_rows_changed(job) and result.has_winner:
                    outdated.append(result)
                    continue
                saved.append(result)
                for outcome in result.outcomes:
                    records_by_table[outcome.table_id] += outcome.records
            for record in wrong_result_records:
                for table in device_tables:
                    if self._has_same_kernel(table, record):
                        records_by_table[table].append(record)
            for table, new_records in records_by_table.items():
                if new_records:
                    self._tables.add(table, new_records)
        outcomes_and_trials = [(result.outcomes, result.entries) for result in saved]
        self._journal.record(self._card, outcomes_and_trials)
        return SaveResult(saved, outdated)

    def _have_rows_changed(self, job: Job) -> bool:
        """Returns whether the shape's rows differ from those that the job started with."""
        current = self.existing_rows(job.task)
        return not all(
            job.existing_rows[name].equals(existing_rows) for name, existing_rows in current.items()
        )

    def _has_same_kernel(self, table: TableId, record: Row) -> bool:
        """Returns whether the table has a row with the record's shape and kernel."""
        if table.op != record.problem.op:
            return False
        rows = self._tables.shape_rows(table, record.problem)
        return any(row.candidate == record.candidate for row in rows)
