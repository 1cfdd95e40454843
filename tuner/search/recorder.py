"""Reads the rows that a race starts from, and saves the race's results. Only the driver does so."""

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
    """Writes one card's results to the tables and the journal."""

    def __init__(self, tables: Tables, card: Card, journal: Journal) -> None:
        self._tables, self._card, self._journal = tables, card, journal

    def held(self, task: Task) -> dict[str, Held]:
        """Returns what each consumer's table now holds for the shape, by the consumer's name."""
        problem, device = task.problem, self._card.device
        return {
            consumer.name: Held.read(self._tables, consumer.table(problem, device), problem, device)
            for consumer in task.consumers
        }

    def resumed(self, task: Task, finished: Sequence[Outcome]) -> list[Outcome]:
        """Returns an interrupted run's outcomes for a shape, if they all still stand."""
        consumers = {consumer.name: consumer for consumer in task.consumers}
        held = self.held(task) if finished else {}
        for outcome in finished:
            own = held[outcome.table].own if outcome.table in held else None
            if not (own and outcome.row) or outcome.change is Change.UNTIMED:
                return []
            is_same = own.candidate == outcome.row.candidate
            if not is_same or why_stale(own, consumers[outcome.table], self._card):
                return []
        return [replace(outcome, change=Change.RESUMED) for outcome in finished]

    def save(
        self, races: Sequence[tuple[Job, RaceResult]]
    ) -> tuple[list[RaceResult], list[RaceResult]]:
        """Saves the results, and returns those that were saved and those that were overtaken.

        A result is overtaken if another writer changed the shape's rows during the race. That shape
        has to race again, against those rows.
        """
        device, saved, overtaken = self._card.device, [], []
        raced = {c.table(job.task.problem, device) for job, _ in races for c in job.task.consumers}
        # A wrong result also rules the kernel out in the tables that this run does not tune.
        refutations = [r for _, result in races for o in result.outcomes for r in o.refutations]
        others = [t for t in self._tables.ids if t.device == device.key and t.name != PREDICTED]
        records: dict[TableId, list[Row]] = defaultdict(list)
        with self._tables.locked([*raced, *others] if refutations else raced):
            for job, result in races:
                held = self.held(job.task)
                if result.has_winner and not all(job.held[n].equals(held[n]) for n in held):
                    overtaken.append(result)
                    continue
                saved.append(result)
                for outcome in result.outcomes:
                    records[outcome.table_id] += outcome.records
            for wrong in refutations:
                for table in (table for table in others if table.op == wrong.problem.op):
                    rows = self._tables.shape_rows(table, wrong.problem)
                    if any(row.candidate == wrong.candidate for row in rows):
                        records[table].append(wrong)
            for table, new in records.items():
                if new:
                    self._tables.add(table, new)
        self._journal.record(self._card, [(result.outcomes, result.entries) for result in saved])
        return saved, overtaken
