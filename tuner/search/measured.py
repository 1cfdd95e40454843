"""Races shapes on every GPU of one model. Its threads write nothing: the run saves results."""

import threading
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

from tuner.build.builder import Builder
from tuner.kernels.candidate import Candidate
from tuner.kernels.family import explain_rejections
from tuner.measure.trial import Bench, GpuLostError, NoRoomError, SharedGpuError, Status
from tuner.ops.problem import Problem
from tuner.search import field, record
from tuner.search.experience import Experience
from tuner.search.journal import Entry, Journal
from tuner.search.race import Race, Result
from tuner.search.request import Change, Mode, Outcome, Request
from tuner.search.schedule import RACES_PER_GPU, Job, Schedule, Slot, WatchedBench
from tuner.search.screening import OutOfTimeError, Track
from tuner.search.staleness import need_of
from tuner.tables.lookup import Tables
from tuner.tables.row import Row
from tuner.tables.store import Kind, devices_in, read_table, table_path


class Raced(NamedTuple):
    """A shape's result, before it is saved."""

    outcome: Outcome
    entries: Sequence[Entry] = ()
    exportable: Row | None = None


Event = Raced | Outcome | str | BaseException
"""A result to save, a shape that needs no saving, a note for the user, or the end of the run."""


class Fleet:
    """The GPUs of one model. A shape's whole race stays on one of them."""

    def __init__(
        self,
        benches: Sequence[Bench],
        problems: Sequence[Problem],
        request: Request,
        journal: Journal,
        tell: Callable[[Event], None],
    ) -> None:
        self.has_abandoned_shapes = False
        self._card = benches[0].card
        self._device = self._card.device
        self._request = request
        self._journal = journal
        self._tell = tell
        self._tables = Tables(request.results, self._device)
        self._problems = self._resume(problems)
        self._schedule = Schedule(benches, self._problems, tell, self._abandon)

    def start(self, builder: Builder, deadline: float) -> None:
        experience = Experience(self._device, self._journal.past(self._card), self._winners())
        exhaustive = self._request.mode is Mode.EXHAUSTIVE
        slots = self._schedule.slots
        watched = (WatchedBench(self._schedule, slot) for slot in slots)
        tracks = [Track(bench, builder, experience, exhaustive, deadline) for bench in watched]
        for lane in list(zip(slots, tracks, strict=True)) * RACES_PER_GPU:
            threading.Thread(target=self._serve, args=lane, daemon=True).start()

    def stop(self) -> None:
        self._schedule.stop()

    def save(self, raced: Sequence[Raced]) -> None:
        """The journal goes before the table, so that a resumed run can supply a missing row."""
        results, held = self._request.results, self._tables.row
        exports = ((r.exportable, held(r.outcome.problem, Kind.EXPORTABLE)) for r in raced)
        record.write_changed(results, Kind.EXPORTABLE, exports)
        self._journal.record(self._card, [(r.outcome, r.entries) for r in raced])
        winners = ((r.outcome.row, r.outcome.previous) for r in raced)
        record.write_changed(results, Kind.MEASURED, winners)

    def _resume(self, problems: Sequence[Problem]) -> list[Problem]:
        """Reports the shapes that an interrupted run has finished, and returns the others."""
        finished = self._journal.finished(self._card)
        resumed = {
            p: finished[p]
            for p in problems
            if p in finished and not need_of(finished[p].row, self._card)
        }
        unwritten = (
            (outcome.row, held)
            for problem, outcome in resumed.items()
            if (held := self._tables.row(problem)) is None
            or (outcome.previous and _is_same_timing(held, outcome.previous))
        )
        record.write_changed(self._request.results, Kind.MEASURED, unwritten)
        for outcome in resumed.values():
            self._tell(outcome)
        return [problem for problem in problems if problem not in resumed]

    def _serve(self, slot: Slot, track: Track) -> None:
        try:
            while job := self._schedule.take(slot):
                if raced := self._attempt(slot, track, job):
                    self._schedule.finish(slot, job, has_winner=bool(raced.outcome.row))
                    self._tell(raced.outcome if raced.outcome.change is Change.LEFT else raced)
                else:
                    self._schedule.put_back(slot, job)
        except BaseException as error:  # the main thread raises it
            self._tell(error)

    def _attempt(self, slot: Slot, track: Track, job: Job) -> Raced | None:
        """None where the GPU may be at fault, so that the shape has to race again."""
        upsets = slot.upsets
        try:
            raced = self._race(track, job)
        except (GpuLostError, SharedGpuError):
            return None
        if slot.upsets != upsets:
            return None
        rejected = raced.outcome.rejected
        has_crashed = not raced.outcome.row and (rejected[Status.CRASHED] or rejected[Status.HUNG])
        return None if has_crashed and self._schedule.grants_second_opinion(slot, job) else raced

    def _race(self, track: Track, job: Job) -> Raced:
        problem = job.problem
        left = Raced(Outcome(problem, self._device, Change.LEFT))
        if time.monotonic() >= track.deadline:
            return left
        holders = [self._tables.row(problem, kind) for kind in (Kind.MEASURED, Kind.EXPORTABLE)]
        families = field.racing_families(problem, self._device, self._request)
        race = Race(track, problem, families, self._request.space, priority=job.place)
        try:
            result = race.run([row.candidate if row else None for row in holders])
        except OutOfTimeError:
            return left
        except NoRoomError as refusal:
            return Raced(Outcome(problem, self._device, Change.FAILED, reason=str(refusal)))
        return self._conclude(problem, race, result, previous=holders[0])

    def _conclude(
        self, problem: Problem, race: Race, result: Result, previous: Row | None
    ) -> Raced:
        winner, exportable = (
            record.measured_row(self._card, finish, result) if finish else None
            for finish in (result.winner, result.exportable)
        )
        outcome = Outcome(
            problem,
            self._device,
            record.change_for(winner, previous) if winner else Change.FAILED,
            winner,
            previous,
            previous_us=result.incumbent.time_us if result.incumbent else None,
            valid=race.valid,
            timed=sum(e.phase != "final" and bool(e.verdict.samples_us) for e in race.entries),
            rejected=race.rejected,
            reason="" if winner else explain_rejections(race.rejected) + race.first_fault(),
        )
        return Raced(outcome, race.entries, exportable)

    def _abandon(self, problem: Problem, reason: str) -> None:
        self.has_abandoned_shapes = True
        self._tell(Outcome(problem, self._device, Change.FAILED, reason=reason))

    def _winners(self) -> list[tuple[Problem, Candidate]]:
        """Of every GPU model with this architecture, and this model's predictions."""
        results, gfx = self._request.results, self._device.gfx
        tables = [(key, Kind.MEASURED) for key in devices_in(results) if key[0] == gfx]
        return [
            (row.problem, row.candidate)
            for op in {problem.op for problem in self._problems}
            for key, kind in (*tables, (self._device.key, Kind.PREDICTED))
            for row in read_table(table_path(results, key, op, kind), op)
        ]


def _is_same_timing(one: Row, other: Row) -> bool:
    return all(one[name] == other[name] for name in ("kernelName", "us", "date"))
