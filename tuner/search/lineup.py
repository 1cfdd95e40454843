"""Decides which kernel families and kernels are eligible for one consumer's table row.

During a race, each consumer has an `Entrant`, which asks its `Lineup` two things about a candidate:
whether it can be timed (`runnable`), and whether it may become the consumer's row (`competes`).
"""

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
    """The kernel families that one consumer searches for one shape.

    Some libraries, such as AITER, compile their modules at the first call. The constructor
    *prepares* each such family: it has the library compile those modules before anything is timed.

    Args:
        gpu: What all races on one GPU share. Its `bench` runs kernels in the worker process.
        search: The consumer, the shape, and the families and the space that the user asked for.
        refutations: The records of the kernels that gave a wrong result for this shape and card.
            These kernels are *refuted*, and are not eligible until their build changes.

    Raises:
        OutOfTimeError: The budget ended before the families were prepared.
    """

    def __init__(self, gpu: GpuContext, search: Search, refutations: Iterable[Row]) -> None:
        self.consumer, self.problem, self.space = search.consumer, search.problem, search.space
        self._gpu, self._device = gpu, gpu.bench.card.device
        self._refutations = list(refutations)
        self._faults: dict[Family[Any], str | None] = {}
        self.family_of = functools.cache(
            functools.partial(registry.find_family, self.problem, self._device)
        )
        """`family_of(candidate)` returns the candidate's family, or None if there is none here."""
        self.competes = functools.cache(self._competes)
        """`competes(candidate)` returns whether a valid candidate may become the row if it wins."""
        self.requested_families = search.families
        """The families that the request asks for."""
        self.families = [
            family for family in self.requested_families if not self.why_unusable(family)
        ]
        """The families of `requested_families` that can run on this machine."""

    def why_unusable(self, family: Family[Any]) -> str | None:
        """Returns why a family cannot run here, or None. The first call prepares the family."""
        if family not in self._faults:
            self._faults[family] = family.why_unavailable() or self._prepare(family)
        return self._faults[family]

    def rivals(self) -> list[Candidate]:
        """Returns the kernels that are timed only for comparison, and never become the row."""
        space = Space(deterministic=self.space.deterministic)
        backends = {family.backend for family in self.requested_families}
        rivals = []
        for family in registry.families_for(self.problem, self._device, sorted(backends)):
            if family.role is Role.RIVAL and not self.why_unusable(family):
                ranking = family.rank(self.problem, self._device, space, limit=1)
                rivals += [entry.candidate for entry in ranking.entries]
        return rivals

    def runnable(self, candidates: Iterable[Candidate]) -> list[Candidate]:
        """Returns the candidates that are not disqualified and whose family can run here.

        A candidate need not be of a requested family, so the kernel of an existing row is timed
        even if `--backend` leaves its family out.
        """
        runnable = []
        for candidate in candidates:
            if self.why_disqualified(candidate):
                continue
            family = self.family_of(candidate)
            if family and not self.why_unusable(family):
                runnable.append(candidate)
        return runnable

    def why_disqualified(self, candidate: Candidate) -> str | None:
        """Returns why a kernel cannot be written to the table however fast it is, or None."""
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
        # The kernel has been wrong, but perhaps only in an older build.
        build = current_build(self.consumer, self.problem, self._gpu.bench.card, candidate)
        row = Row.of(self._device, self.problem, candidate, build=build)
        return policy.refutation_of(row, self._refutations) is not None

    def discover(self, trial_log: list[TrialRecord]) -> list[Candidate]:
        """Returns the kernels that libraries such as hipBLASLt find by searching on the GPU.

        The kernels are also appended to `trial_log`, the race's list of trials. If the log already
        records a library's search, as in a resumed race, that library is not asked again.
        """
        already_searched = {
            entry.candidate.backend for entry in trial_log if entry.phase == "discover"
        }
        backends = dict.fromkeys(
            family.backend for family in self.families if self._should_discover(family)
        )
        for backend in backends:
            if backend in already_searched:
                continue
            # A candidate without a name marks the search as done, even if it finds nothing.
            marker = Candidate(backend, "")
            for candidate in [marker, *self._search_on_device(backend)]:
                trial_log.append(TrialRecord("discover", candidate, Verdict(Status.PASSED)))
        logged = (entry.candidate for entry in trial_log if entry.phase == "discover")
        without_markers = (candidate for candidate in logged if candidate.kernel)
        return self.runnable(found for found in without_markers if found.backend in backends)

    def _competes(self, candidate: Candidate) -> bool:
        if candidate.backend not in self.consumer.backends:
            return False
        family = self.family_of(candidate)
        if family is None or family.role is Role.RIVAL or self.is_refuted(candidate):
            return False
        return not self.consumer.why_refuses(family, self.problem, self._device, candidate)

    def _prepare(self, family: Family[Any]) -> str | None:
        """Lets the family's library build its modules, and returns the error if that fails."""
        if not isinstance(family, NeedsPreparing):
            return None
        gpu, problem = self._gpu, self.problem
        slow_s = gpu.request.settings.slow_preparation_s
        # The GPU's worker is another process, which finds the family by its index in this list.
        family_index = registry.families_for(problem, self._device, [family.backend]).index(family)
        note = f"{family.title} is building its modules, which can take many minutes."
        # The user sees the note only if preparing takes longer than `slow_s`.
        note_timer = threading.Timer(slow_s, gpu.tell, [note])
        with gpu.bench.reserved(), gpu.preparing:  # these locks make the GPU's other races wait
            if fault := gpu.failed_builds.get((family, problem.kind)):
                return fault
            started = time.monotonic()
            if started >= gpu.request.search_deadline:
                raise OutOfTimeError
            note_timer.start()
            try:
                fault = gpu.bench.prepare(problem, family.backend, family_index)
            finally:
                note_timer.cancel()
            # A slow failure is remembered, so that the next shape does not wait for it again.
            if fault and time.monotonic() - started > slow_s:
                gpu.failed_builds[family, problem.kind] = fault
        if fault:
            gpu.tell(f"{family.title} did not run: {fault}")
        return fault

    def _should_discover(self, family: Family[Any]) -> bool:
        """Returns whether to ask the family's library to search for kernels on the GPU."""
        is_limited_to_named_kernels = self.space.has_kernels_from_flag
        if not isinstance(family, Discovering) or is_limited_to_named_kernels:
            return False
        if family.role is not Role.DEFAULT:
            return True
        # This family ranks only the library's default kernel. If that kernel cannot run the shape,
        # the library's other kernels are of no use either.
        return family.rank(self.problem, self._device, self.space, limit=1).valid > 0

    def _search_on_device(self, backend: str) -> list[Candidate]:
        """Runs a library's own search, within both its time limit and the run's budget."""
        request = self._gpu.request
        budget_share_s = request.settings.discovery_budget_share * (request.budget_s or math.inf)
        own_limit_s = min(DISCOVERY_DEADLINE_S, budget_share_s)
        with self._gpu.bench.reserved():
            started = time.monotonic()
            budget_left_s = request.search_deadline - started
            if budget_left_s <= 0:
                raise OutOfTimeError
            timeout_s = min(own_limit_s, budget_left_s)
            candidates = self._gpu.bench.discover(self.problem, backend, timeout_s)
        has_timed_out = not candidates and time.monotonic() - started >= timeout_s
        if has_timed_out:
            if budget_left_s < own_limit_s:  # the timeout was the end of the run's budget
                raise OutOfTimeError
            self._gpu.tell(f"Stopped the {backend} library's own search after {own_limit_s:.0f} s.")
        return candidates
