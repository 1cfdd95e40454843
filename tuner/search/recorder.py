"""Reads a shape's existing rows before its race (its tuning), and saves the race's results.

Results go to the table of each consumer, such as dispatch or AITER, and to the journal, from which
an interrupted run resumes. Only the driver, which is the command's main process, uses a `Recorder`.
A record is one kernel's result for a shape, and the row is the record that the table has chosen.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from tuner.devices import Card
from tuner.search.freshness import why_stale
from tuner.search.journal import Journal
from tuner.search.outcome import Change, Outcome
from tuner.search.race import Job, RaceResult
from tuner.search.request import Task
from tuner.search.ruling import Held
from tuner.tables.layout import PREDICTED, TableId
from tuner.tables.row import Row
from tuner.tables.store import Tables


class Recorder:
    """Writes one GPU model's results to the tables and the journal."""

    def __init__(self, tables: Tables, card: Card, journal: Journal) -> None:
        self._tables, self._card, self._journal = tables, card, journal

    def held(self, task: Task) -> dict[str, Held]:
        """Returns the shape's rows and records in each consumer's table, by consumer name."""
        problem, device = task.problem, self._card.device
        return {
            consumer.name: Held.read(self._tables, consumer.table(problem, device), problem, device)
            for consumer in task.consumers
        }

    def resumed(self, task: Task, finished: Sequence[Outcome]) -> list[Outcome]:
        """Returns `finished`, an interrupted run's outcomes for a shape, marked as resumed.

        There is one outcome for each consumer. The result is empty, so that the shape is tuned
        again, unless every outcome has a timed winner that is still its table's row and not stale.
        """
        consumers = {consumer.name: consumer for consumer in task.consumers}
        held = self.held(task) if finished else {}
        for outcome in finished:
            table_row = held[outcome.table].own if outcome.table in held else None
            if not table_row or not outcome.row or outcome.change is Change.UNTIMED:
                return []
            if table_row.candidate != outcome.row.candidate:
                return []
            if why_stale(table_row, consumers[outcome.table], self._card):
                return []
        return [replace(outcome, change=Change.RESUMED) for outcome in finished]

    def save(
        self, races: Sequence[tuple[Job, RaceResult]]
    ) -> tuple[list[RaceResult], list[RaceResult]]:
        """Saves the results, and returns a list of the saved results and a list of outdated ones.

        A result is outdated, and is not saved, if another writer changed the shape's rows during
        the race. That shape has to race again, against the new rows.
        """
        device = self._card.device
        tuned_tables: set[TableId] = set()
        wrong_records: list[Row] = []
        for job, result in races:
            tuned_tables.update(c.table(job.task.problem, device) for c in job.task.consumers)
            for outcome in result.outcomes:
                wrong_records += outcome.refutations
        # A kernel that gave a wrong result must also be ruled out in the tables that this run does
        # not tune. In that case, all of the device's measured tables are locked and searched.
        device_tables = [
            table
            for table in self._tables.ids
            if table.device == device.key and table.name != PREDICTED
        ]
        to_lock = [*tuned_tables, *device_tables] if wrong_records else tuned_tables

        saved, outdated = [], []
        records: dict[TableId, list[Row]] = defaultdict(list)
        with self._tables.locked(to_lock):
            for job, result in races:
                if self._have_rows_changed(job) and result.has_winner:
                    outdated.append(result)
                    continue
                saved.append(result)
                for outcome in result.outcomes:
                    records[outcome.table_id] += outcome.records
            for wrong in wrong_records:
                for table in device_tables:
                    if self._has_same_kernel(table, wrong):
                        records[table].append(wrong)
            for table, new_records in records.items():
                if new_records:
                    self._tables.add(table, new_records)
        self._journal.record(self._card, [(result.outcomes, result.entries) for result in saved])
        return saved, outdated

    def _have_rows_changed(self, job: Job) -> bool:
        """Returns whether the shape's rows differ from those that the job started with."""
        current = self.held(job.task)
        return not all(job.held[name].equals(held) for name, held in current.items())

    def _has_same_kernel(self, table: TableId, record: Row) -> bool:
        """Returns whether the table has a row with the record's shape and kernel."""
        if table.op != record.problem.op:
            return False
        rows = self._tables.shape_rows(table, record.problem)
        return any(row.candidate == record.candidate for row in rows)
