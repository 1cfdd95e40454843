"""The driver's side of a results folder: what a race starts from, and what its result changes."""

import contextlib
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import numpy as np

from tuner.devices import Card, Device
from tuner.grouping import grouped
from tuner.kernels.candidate import Candidate
from tuner.ops.problem import Problem
from tuner.search.journal import Journal
from tuner.search.race import RACED_KINDS, Job, Result
from tuner.search.request import Outcome, Request
from tuner.search.strategy import NEAREST_SHAPES, NearestShapes, Timings
from tuner.tables import policy, store
from tuner.tables.policy import Challenge, Change, Decision, Incumbents
from tuner.tables.row import TAG, Row
from tuner.tables.store import DeviceKey, Kind, TableFile

NEAREST_WINNERS = 2
MAX_WINNER_DISTANCE = 1.5  # as a log2 distance
# Of a large table, only the rows of so many weight shapes around each asked one are read.
NEAREST_WEIGHT_SHAPES = 8


class DeviceTables:
    """One device's tables, each read on first use and again whenever it is locked."""

    def __init__(self, results: Path, device: Device) -> None:
        self.results, self.device = results, device
        self._files: dict[tuple[DeviceKey, str, Kind], TableFile] = {}

    def file(self, op: str, kind: Kind, device: DeviceKey | None = None) -> TableFile:
        key = device or self.device.key, op, kind
        if key not in self._files:
            self._files[key] = TableFile(store.table_path(self.results, *key), op)
        return self._files[key]

    def rows(self, problem: Problem, kind: Kind) -> list[Row]:
        return self.file(problem.op, kind).shape(self.device.key, problem)

    def incumbents(self, problem: Problem, kind: Kind) -> Incumbents:
        return Incumbents.among(self.rows(problem, kind))

    def refusal(self, problem: Problem) -> str:
        """Why this card must leave the shape's rows alone. Empty if it need not."""
        for kind in RACED_KINDS:
            for row in self.incumbents(problem, kind):
                if row and policy.is_other_card(row, self.device):
                    return (
                        f"its row in {self.results / self.device.folder} was timed on "
                        f"{policy.card_of(row)}, and this is {policy.card_name(self.device.card)}; "
                        "give each of the two cards its own --results folder"
                    )
        return ""

    def lock(self, op: str, locks: contextlib.ExitStack) -> None:
        """Until `locks` closes, the op's raced tables are current and nobody else writes them."""
        for kind in RACED_KINDS:
            locks.enter_context(store.locked(self.results, self.device.key, op, kind))
            self.file(op, kind).reload()

    def apply(self, op: str, kind: Kind, decisions: Iterable[Decision]) -> None:
        if changes := [decision for decision in decisions if decision.removed or decision.added]:
            removed = [row for decision in changes for row in decision.removed]
            self.file(op, kind).save(removed, [row for d in changes for row in d.added])


class Recorder:
    """Writes one card's results to the journal and the tables, as the policy for rows decides."""

    def __init__(
        self, tables: DeviceTables, card: Card, journal: Journal, request: Request
    ) -> None:
        self._tables, self._card, self._journal = tables, card, journal
        self._is_for_export = request.space.exportable

    def resume(self, finished: Iterable[Outcome]) -> list[Outcome]:
        """Those of an interrupted run's winners that are still current. Missing rows are added."""
        current = [outcome for outcome in finished if not policy.need_of(outcome.row, self._card)]
        for (op, kind), outcomes in grouped(current, lambda o: (o.problem.op, o.kind)).items():
            with contextlib.ExitStack() as locks:
                self._tables.lock(op, locks)
                self._tables.apply(op, kind, filter(None, map(self._unwritten, outcomes)))
        return current

    def save(self, races: Sequence[tuple[Job, Result]]) -> tuple[list[Outcome], list[Result]]:
        """The outcomes, and the results that another writer's row has overtaken.

        Those shapes have to race again, against that row.
        """
        outcomes, overtaken = [], []
        for op, of_op in grouped(races, lambda race: race[0].problem.op).items():
            with contextlib.ExitStack() as locks:
                self._tables.lock(op, locks)
                decisions, records = defaultdict(list), []
                for job, result in of_op:
                    refusal = self._tables.refusal(job.problem)
                    decided = {} if refusal else self._decide(result)
                    if any(_is_overtaken(d, job.incumbents[k]) for k, d in decided.items()):
                        overtaken.append(result)
                        continue
                    for kind, decision in decided.items():
                        decisions[kind].append(decision)
                    records.append((self._outcome(result, decided, refusal), result.entries))
                # A resumed run takes from the journal the one row that was still to be written.
                self._tables.apply(op, Kind.EXPORTABLE, decisions[Kind.EXPORTABLE])
                self._journal.record(self._card, records)
                self._tables.apply(op, Kind.MEASURED, decisions[Kind.MEASURED])
                outcomes += [outcome for outcome, _ in records]
        return outcomes, overtaken

    def _decide(self, result: Result) -> dict[Kind, Decision]:
        return {
            kind: policy.decide(self._tables.rows(result.problem, kind), challenge)
            for kind, challenge in result.challenges.items()
        }

    def _outcome(self, result: Result, decided: Mapping[Kind, Decision], refusal: str) -> Outcome:
        problem, device = result.problem, self._card.device
        if not result.is_finished:
            return Outcome(problem, device, Change.LEFT)
        won = [kind for kind, decision in decided.items() if decision.row]
        kind = Kind.EXPORTABLE if self._is_for_export or won == [Kind.EXPORTABLE] else Kind.MEASURED
        decision = decided.get(kind, Decision(Change.FAILED))
        previous, export = decision.previous, result.challenges.get(Kind.EXPORTABLE)
        reason = "" if decision.row else refusal or result.reason
        if decision.change is Change.UNTIMED and previous:
            reason = f"{previous.candidate}: {result.faults.get(previous.candidate, 'not beaten')}"
        screened = (entry for entry in result.entries if entry.phase != "final")
        return Outcome(
            problem,
            device,
            decision.change,
            decision.row,
            previous,
            previous_us=result.incumbents_us.get(previous.candidate) if previous else None,
            valid=result.valid,
            timed=len({entry[:2] for entry in screened if entry.verdict.samples_us}),
            rejected=result.rejected,
            reason=reason,
            kind=kind,
            exportable=export.winner if export else None,
            rival_faults=result.rival_faults,
        )

    def _unwritten(self, outcome: Outcome) -> Decision | None:
        """None if the winner was written, or if its row has changed since the race."""
        assert outcome.row is not None
        rows = self._tables.rows(outcome.problem, outcome.kind)
        main, spare = Incumbents.among(rows)
        held, raced = spare if outcome.row.is_spare else main, outcome.previous
        if held and not (raced and all(held[n] == raced[n] for n in ("kernelName", "us", "date"))):
            return None
        challenge = Challenge(
            outcome.row.with_cells({TAG: ""}),
            displaced=frozenset([held.candidate] if held else []),
            foreign=frozenset([main.candidate] if main and outcome.row.is_spare else []),
        )
        return policy.decide(rows, challenge)


class Neighbours:
    """What the tables, the journal and this run's finished races know of nearby shapes."""

    def __init__(
        self, tables: DeviceTables, card: Card, journal: Journal, problems: Sequence[Problem]
    ) -> None:
        self._journal = journal
        self._past_races = journal.timed_shapes(card)
        self._timings: dict[Problem, Mapping[Problem, Timings]] = {}
        self._timed = NearestShapes(self._past_races)
        self._winners = grouped(_rows_near(tables, problems), lambda row: row.problem)
        self._won = NearestShapes(self._winners)

    def learn(self, result: Result) -> None:
        if result.problem not in self._timings and result.problem not in self._past_races:
            self._timed.add([result.problem])
        self._timings[result.problem] = result.timings

    def timings(self, problem: Problem, seen: set[Problem]) -> dict[Problem, Timings]:
        """Of the nearest shapes and their stages, but for those `seen`, which it adds to."""
        timings: dict[Problem, Timings] = {}
        for other in self._timed.nearest(problem, 1 + NEAREST_SHAPES):
            if other != problem and other not in seen:
                seen.add(other)
                if other not in self._timings:
                    race = self._past_races[other]
                    self._timings[other] = {other: self._journal.screened_times(race)}
                timings |= self._timings[other]
        return timings

    def winners(self, problem: Problem) -> list[Candidate]:
        near = self._won.nearest(problem, NEAREST_WINNERS, MAX_WINNER_DISTANCE)
        return [row.candidate for other in near for row in self._winners[other]][:NEAREST_WINNERS]


def _rows_near(tables: DeviceTables, problems: Sequence[Problem]) -> Iterable[Row]:
    """From every GPU model with this architecture, and from this model's predictions."""
    own = tables.device.key
    sources = [(key, Kind.MEASURED) for key in store.devices_in(tables.results) if key[0] == own[0]]
    for op, of_op in grouped(problems, lambda problem: problem.op).items():
        for device, kind in (*sources, (own, Kind.PREDICTED)):
            file = tables.file(op, kind, device)
            if not (held := file.sizes()):
                continue
            logs, wanted = np.log2(held), set()
            for sizes in set(map(file.sizes_of, of_op)):
                distances = np.linalg.norm(logs - np.log2(sizes), axis=1)
                nearest = np.argsort(distances)[:NEAREST_WEIGHT_SHAPES]
                wanted.update(nearest[distances[nearest] <= MAX_WINNER_DISTANCE].tolist())
            yield from (row for place in sorted(wanted) for row in file.rows_with(held[place]))


def _is_overtaken(decision: Decision, raced: Incumbents) -> bool:
    held = decision.previous
    is_new = held is not None and held.candidate not in raced.candidates
    return decision.change is Change.UNTIMED and is_new
