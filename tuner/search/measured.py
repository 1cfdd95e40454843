"""Races shapes on every GPU of one model, and writes each winner as soon as it is known."""

import collections
import queue
import threading
import time
from collections.abc import Callable, Sequence

from tuner.backends.candidate import Candidate
from tuner.build.builder import Builder
from tuner.measure.trial import Bench, GpuLostError, NoRoomError
from tuner.ops.problem import Problem
from tuner.search import field, record
from tuner.search.experience import Experience
from tuner.search.journal import Journal
from tuner.search.race import OutOfTimeError, Race, Track
from tuner.search.request import Change, Mode, Outcome, Request
from tuner.tables.lookup import Tables
from tuner.tables.store import Kind, devices_in, read_table, table_path

# While one race waits for its compiles, the others keep the GPU busy.
RACES_PER_GPU = 4

Event = Outcome | str | BaseException
"""A finished shape, a note for the user, or the end of the run."""


class Fleet:
    """The GPUs of one model. Each takes the next shape when it has room, and finishes it."""

    def __init__(
        self,
        benches: Sequence[Bench],
        problems: Sequence[Problem],
        request: Request,
        builder: Builder,
        journal: Journal,
        deadline: float,
    ) -> None:
        self._card = benches[0].card
        self._device = self._card.device
        self._request = request
        self._journal = journal
        self._deadline = deadline
        self._tables = Tables(request.results, self._device)
        self._waiting = collections.deque(enumerate(problems))
        self._running = 0
        self._changed = threading.Condition()
        self._finished = journal.finished(self._card)
        experience = Experience(self._device, journal.past(self._card), self._winners(problems))
        exhaustive = request.mode is Mode.EXHAUSTIVE
        self._tracks = [
            Track(bench, builder, experience, exhaustive, deadline) for bench in benches
        ]

    def start(self, events: queue.SimpleQueue[Event]) -> None:
        # Lane by lane, so that a short list spreads over the GPUs before any GPU gets two shapes.
        for lane in range(RACES_PER_GPU):
            for track in self._tracks:
                arguments = (track, lane, events.put)
                threading.Thread(target=self._serve, args=arguments, daemon=True).start()

    def _serve(self, track: Track, lane: int, tell: Callable[[Event], None]) -> None:
        while job := self._take(track, lane):
            try:
                tell(self._tune(track, *job))
            except GpuLostError as loss:
                self._drop(track, job, loss, tell)
            except BaseException as error:  # the main thread raises it
                tell(error)
                return
            finally:
                with self._changed:
                    self._running -= 1
                    self._changed.notify_all()

    def _take(self, track: Track, lane: int) -> tuple[int, Problem] | None:
        with self._changed:
            while track in self._tracks and (self._waiting or self._running):
                # The last shapes go to GPUs that are free, not to the spare lanes of busy ones.
                if self._waiting and (lane == 0 or len(self._waiting) >= len(self._tracks)):
                    self._running += 1
                    return self._waiting.popleft()
                self._changed.wait()
        return None

    def _drop(
        self, track: Track, job: tuple[int, Problem], loss: Exception, tell: Callable[[Event], None]
    ) -> None:
        with self._changed:
            self._waiting.appendleft(job)
            if track in self._tracks:
                self._tracks.remove(track)
                tell(f"Dropped {track.bench.card.label}: {loss}")
            while self._waiting and not self._tracks:
                _, problem = self._waiting.popleft()
                tell(
                    Outcome(problem, self._device, Change.FAILED, reason=f"no GPU is left: {loss}")
                )

    def _tune(self, track: Track, place: int, problem: Problem) -> Outcome:
        previous = self._tables.row(problem)
        if previous and problem in self._finished:
            return Outcome(problem, self._device, Change.RESUMED, previous)
        if time.monotonic() >= self._deadline:
            return Outcome(problem, self._device, Change.LEFT)
        exported = self._tables.row(problem, Kind.EXPORTABLE)
        families = field.racing_families(problem, self._device, self._request)
        race = Race(track, problem, families, self._request.space, priority=place)
        try:
            result = race.run([row.candidate if row else None for row in (previous, exported)])
        except OutOfTimeError:
            return Outcome(problem, self._device, Change.LEFT)
        except NoRoomError as refusal:
            return Outcome(problem, self._device, Change.FAILED, reason=str(refusal))

        results, card = self._request.results, track.bench.card
        if result.exportable:
            row = record.measured_row(card, result.exportable, result)
            record.write_if_changed(results, Kind.EXPORTABLE, row, exported)
        winner = record.measured_row(card, result.winner, result) if result.winner else None
        outcome = Outcome(
            problem,
            self._device,
            record.write_if_changed(results, Kind.MEASURED, winner, previous)
            if winner
            else Change.FAILED,
            winner,
            previous,
            previous_us=result.incumbent.time_us if result.incumbent else None,
            valid=race.valid,
            timed=sum(
                entry.phase != "final" and bool(entry.verdict.samples_us) for entry in race.entries
            ),
            rejected=race.rejected,
            reason="" if winner else field.explain_rejections(race.rejected) + race.first_fault(),
        )
        self._journal.record(card, outcome, race.entries)
        return outcome

    def _winners(self, problems: Sequence[Problem]) -> list[tuple[Problem, Candidate]]:
        """Of every GPU model with this architecture, and this model's predictions."""
        results, gfx = self._request.results, self._device.gfx
        tables = [(key, Kind.MEASURED) for key in devices_in(results) if key[0] == gfx]
        return [
            (row.problem, row.candidate)
            for op in {problem.op for problem in problems}
            for key, kind in (*tables, (self._device.key, Kind.PREDICTED))
            for row in read_table(table_path(results, key, op, kind), op)
        ]
