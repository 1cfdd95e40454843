"""Who may take part in one shape's race, and which table each candidate competes for."""

import functools
import math
import threading
import time
from collections.abc import Iterable
from typing import Any

from tuner.executors.isolated import DISCOVERY_DEADLINE_S
from tuner.kernels import registry
from tuner.kernels.candidate import Candidate
from tuner.kernels.family import Family, Role
from tuner.kernels.space import Space
from tuner.measure.trial import Status, Verdict
from tuner.ops.problem import Problem
from tuner.search import plan
from tuner.search.journal import Entry
from tuner.search.screening import GpuContext, OutOfTimeError
from tuner.tables.policy import DISPATCHED
from tuner.tables.row import Row
from tuner.tables.store import Kind

# A library that takes longer than this to prepare is compiling.
SLOW_PREPARATION_S = 15
# A library's own search for one shape may take this much of a budget.
DISCOVERY_BUDGET_SHARE = 0.25


class Entrants:
    """The families of one race. Making this prepares those that need it, on the GPU.

    Raises:
        OutOfTimeError: The budget ended before they were prepared.
    """

    def __init__(self, gpu: GpuContext, problem: Problem) -> None:
        self._gpu, self._problem, self._device = gpu, problem, gpu.bench.card.device
        self._space = gpu.request.space
        self.owner = functools.cache(functools.partial(registry.find_family, problem, self._device))
        """A candidate's family, or None if it has none on this machine."""
        racing = plan.racing_families(problem, self._device, gpu.request)
        self.faults = {family: fault for family in racing if (fault := self._prepare(family))}
        """Why a family does not run."""
        self.families = [family for family in racing if family not in self.faults]
        for family, fault in self.faults.items():
            gpu.tell(f"{family.title} did not run: {fault}")

    def with_role(self, *roles: Role) -> list[Family[Any]]:
        return [family for family in self.families if family.role in roles]

    def rivals(self) -> list[Candidate]:
        """Each rival's own choice."""
        rivals, space = [], Space(deterministic=self._space.deterministic)
        for family in self.with_role(Role.RIVAL):
            ranking = family.rank(self._problem, self._device, space, 1)
            rivals += [entry.candidate for entry in ranking.entries]
            if not ranking.entries:
                self.faults[family] = next(iter(ranking.rejected), "it has no kernel")
        return rivals

    def discover(self, entries: list[Entry]) -> list[Candidate]:
        """What libraries find by their own search on the device, unless `entries` has it."""
        done = {entry.candidate.backend for entry in entries if entry.phase == "discover"}
        for backend in dict.fromkeys(f.backend for f in self.families if self._discovers(f)):
            if backend not in done:
                # The nameless entry marks the search as done, even if it found nothing.
                found = [Candidate(backend, ""), *self._search_on_device(backend)]
                entries += (Entry("discover", each, Verdict(Status.PASSED)) for each in found)
        discovered = (entry.candidate for entry in entries if entry.phase == "discover")
        return self.admitted(candidate for candidate in discovered if candidate.kernel)

    def admitted(
        self, candidates: Iterable[Candidate], *, from_table: bool = False
    ) -> list[Candidate]:
        """Those that may race, of kernels that no ranking has listed.

        A table's own kernel may race even if the request leaves its backend out, unless it is
        another product's, which would have to be prepared.
        """
        return [
            candidate
            for candidate in candidates
            if (family := self.owner(candidate)) and family not in self.faults
            if family in self.families
            or (from_table and family.role in DISPATCHED and not family.why_unavailable())
            if not family.objection(self._problem, self._device, candidate)
            if self._is_deterministic_enough(family, candidate)
        ]

    def competes(self, candidate: Candidate, kind: Kind) -> bool:
        """Whether the candidate could be that table's row."""
        if (family := self.owner(candidate)) is None:
            return False
        if kind is Kind.MEASURED:
            return family.role in DISPATCHED
        return plan.is_exportable(family, self._problem, self._device, candidate)

    def is_disqualified(self, row: Row, kind: Kind) -> bool:
        """Whether the row's kernel is known not to suit its table, without a timing."""
        candidate, family = row.candidate, self.owner(row.candidate)
        if family is None:
            # If its backend is not installed here, the kernel may well be sound.
            is_installed = registry.families_for(self._problem, self._device, [candidate.backend])
            return bool(is_installed) and not row.is_imported
        if family.objection(self._problem, self._device, candidate):
            return not row.is_imported
        if not self.competes(candidate, kind):
            return kind is Kind.EXPORTABLE
        return not self._is_deterministic_enough(family, candidate)

    def _is_deterministic_enough(self, family: Family[Any], candidate: Candidate) -> bool:
        return not self._space.deterministic or family.is_deterministic(self._problem, candidate)

    def _prepare(self, family: Family[Any]) -> str | None:
        if family.role is Role.RIVAL and (fault := family.why_unavailable()):
            return fault
        if type(family).prepare is Family.prepare:
            return None
        gpu, problem = self._gpu, self._problem
        place = registry.families_for(problem, self._device, [family.backend]).index(family)
        note = f"{family.title} is building its modules, which can take many minutes."
        timer = threading.Timer(SLOW_PREPARATION_S, gpu.tell, [note])
        with gpu.locked() as bench, gpu.preparing:
            if fault := gpu.failed_builds.get((family, problem.kind)):
                return fault
            if (started := time.monotonic()) >= gpu.request.search_deadline:
                raise OutOfTimeError
            timer.start()
            try:
                fault = bench.prepare(problem, family.backend, place)
            finally:
                timer.cancel()
            if fault and time.monotonic() - started > SLOW_PREPARATION_S:
                gpu.failed_builds[family, problem.kind] = fault
        return fault

    def _discovers(self, family: Family[Any]) -> bool:
        if not family.discovers or family.role is not Role.DEFAULT:
            return family.discovers
        # A library's other solutions are of no use where its first cannot run, or cannot win.
        space = self._space
        return not space.exportable and bool(
            family.rank(self._problem, self._device, space, 1).valid
        )

    def _search_on_device(self, backend: str) -> list[Candidate]:
        request = self._gpu.request
        limit_s = min(DISCOVERY_DEADLINE_S, DISCOVERY_BUDGET_SHARE * (request.budget_s or math.inf))
        with self._gpu.locked() as bench:
            started = time.monotonic()
            if (left_s := request.search_deadline - started) <= 0:
                raise OutOfTimeError
            found = bench.discover(self._problem, backend, min(limit_s, left_s))
        if not found and time.monotonic() - started >= min(limit_s, left_s):
            if left_s < limit_s:
                raise OutOfTimeError
            self._gpu.tell(f"Stopped the {backend} library's own search after {limit_s:.0f} s.")
        return found
