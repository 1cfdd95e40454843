"""Decides which families and kernels may race for one consumer's row."""

import functools
import math
import threading
import time
from collections.abc import Iterable
from typing import Any

from tuner.executors.isolated import DISCOVERY_DEADLINE_S
from tuner.kernels import registry
from tuner.kernels.candidate import Candidate
from tuner.kernels.family import Discovering, Family, NeedsPreparing, Role
from tuner.kernels.space import Space
from tuner.measure.trial import Status, Verdict
from tuner.search.freshness import current_build
from tuner.search.outcome import TrialRecord
from tuner.search.plan import Search
from tuner.search.screening import GpuContext, OutOfTimeError
from tuner.tables import policy
from tuner.tables.row import Row


class Lineup:
    """The families of one consumer's search, prepared on the GPU where they need it.

    Args:
        refutations: The records of the kernels that gave a wrong result for this shape and card.

    Raises:
        OutOfTimeError: The budget ended before the families were prepared.
    """

    def __init__(self, gpu: GpuContext, search: Search, refutations: Iterable[Row]) -> None:
        self.consumer, self.problem, self.space = search.consumer, search.problem, search.space
        self._gpu, self._device = gpu, gpu.bench.card.device
        self._refutations = list(refutations)
        self._faults: dict[Family[Any], str | None] = {}
        self.owner = functools.cache(
            functools.partial(registry.find_family, self.problem, self._device)
        )
        """Returns a candidate's family, or None if it has none on this machine."""
        self.competes = functools.cache(self._competes)
        """Returns whether a valid candidate could be the consumer's row."""
        self.asked = search.families
        """The families that the request asks for."""
        self.families = [family for family in self.asked if not self.fault(family)]
        """The asked families that can run."""

    def fault(self, family: Family[Any]) -> str | None:
        """Prepares a family if it needs that, and returns why it cannot run here."""
        if family not in self._faults:
            self._faults[family] = family.why_unavailable() or self._prepare(family)
        return self._faults[family]

    def rivals(self) -> list[Candidate]:
        """Returns the kernels that are timed only for comparison with the winner."""
        space = Space(deterministic=self.space.deterministic)
        backends = {family.backend for family in self.asked}
        return [
            entry.candidate
            for family in registry.families_for(self.problem, self._device, sorted(backends))
            if family.role is Role.RIVAL and not self.fault(family)
            for entry in family.rank(self.problem, self._device, space, 1).entries
        ]

    def runnable(self, candidates: Iterable[Candidate]) -> list[Candidate]:
        """Filters kernels from tables or from discovery down to those that can race here.

        A row's kernel races even if `--backend` leaves its backend out.
        """
        return [
            candidate
            for candidate in candidates
            if not self.why_disqualified(candidate)
            if (family := self.owner(candidate)) and not self.fault(family)
        ]

    def why_disqualified(self, candidate: Candidate) -> str | None:
        """Returns why a kernel cannot be the row, whatever its time."""
        if reason := self.consumer.why_cannot_run(self.problem, self._device, candidate):
            return reason.text
        family = registry.family_of(self.problem, self._device, candidate)
        if self.space.deterministic and not family.is_deterministic(self.problem, candidate):
            return "it is not deterministic"
        return "it gave a wrong result before" if self.is_refuted(candidate) else None

    def is_refuted(self, candidate: Candidate) -> bool:
        """Returns whether this build of the kernel has given a wrong result for the shape."""
        if all(wrong.candidate != candidate for wrong in self._refutations):
            return False
        build = current_build(self.consumer, self.problem, self._gpu.bench.card, candidate)
        row = Row.of(self._device, self.problem, candidate, build=build)
        return policy.refutation_of(row, self._refutations) is not None

    def discover(self, entries: list[TrialRecord]) -> list[Candidate]:
        """Returns what libraries find by their own search on the device, and logs it in `entries`.

        If `entries` already records a library's search, that library is not asked again.
        """
        done = {entry.candidate.backend for entry in entries if entry.phase == "discover"}
        backends = dict.fromkeys(f.backend for f in self.families if self._discovers(f))
        for backend in backends:
            if backend not in done:
                # The nameless entry marks the search as done, even if it found nothing.
                found = [Candidate(backend, ""), *self._search_on_device(backend)]
                entries += (TrialRecord("discover", each, Verdict(Status.PASSED)) for each in found)
        discovered = (entry.candidate for entry in entries if entry.phase == "discover")
        return self.runnable(c for c in discovered if c.kernel and c.backend in backends)

    def _competes(self, candidate: Candidate) -> bool:
        family = self.owner(candidate) if candidate.backend in self.consumer.backends else None
        if family is None or family.role is Role.RIVAL or self.is_refuted(candidate):
            return False
        return not self.consumer.why_refuses(family, self.problem, self._device, candidate)

    def _prepare(self, family: Family[Any]) -> str | None:
        if not isinstance(family, NeedsPreparing):
            return None
        gpu, problem = self._gpu, self.problem
        slow_s = gpu.request.settings.slow_preparation_s
        place = registry.families_for(problem, self._device, [family.backend]).index(family)
        note = f"{family.title} is building its modules, which can take many minutes."
        timer = threading.Timer(slow_s, gpu.tell, [note])
        with gpu.bench.reserved(), gpu.preparing:
            if fault := gpu.failed_builds.get((family, problem.kind)):
                return fault
            if (started := time.monotonic()) >= gpu.request.search_deadline:
                raise OutOfTimeError
            timer.start()
            try:
                fault = gpu.bench.prepare(problem, family.backend, place)
            finally:
                timer.cancel()
            if fault and time.monotonic() - started > slow_s:
                gpu.failed_builds[family, problem.kind] = fault
        if fault:
            gpu.tell(f"{family.title} did not run: {fault}")
        return fault

    def _discovers(self, family: Family[Any]) -> bool:
        if not isinstance(family, Discovering) or self.space.needs_every_kernel:
            return False
        # A library's other solutions are of no use where its first one cannot run.
        is_library = family.role is Role.DEFAULT
        return not is_library or family.rank(self.problem, self._device, self.space, 1).valid > 0

    def _search_on_device(self, backend: str) -> list[Candidate]:
        request = self._gpu.request
        budget_share_s = request.settings.discovery_budget_share * (request.budget_s or math.inf)
        limit_s = min(DISCOVERY_DEADLINE_S, budget_share_s)
        with self._gpu.bench.reserved():
            started = time.monotonic()
            if (left_s := request.search_deadline - started) <= 0:
                raise OutOfTimeError
            found = self._gpu.bench.discover(self.problem, backend, min(limit_s, left_s))
        if not found and time.monotonic() - started >= min(limit_s, left_s):
            if left_s < limit_s:
                raise OutOfTimeError
            self._gpu.tell(f"Stopped the {backend} library's own search after {limit_s:.0f} s.")
        return found
