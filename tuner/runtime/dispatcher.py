"""Finds, loads and checks the kernel for a problem on one GPU."""

import contextlib
import logging
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from tuner.build.cache import KernelCache
from tuner.build.recipe import Build, Failure, Recipe, build_id, content_hash
from tuner.consumers.dispatch import Dispatch
from tuner.devices import folder_names
from tuner.errors import NoKernelError, TuneError
from tuner.files import write_atomically
from tuner.gpu.device import Gpu
from tuner.kernels import registry
from tuner.kernels.candidate import Candidate
from tuner.kernels.family import Family, Launch, Role, explain_rejections, merged
from tuner.kernels.space import Space
from tuner.measure.check import Checker
from tuner.measure.trial import Verdict
from tuner.ops.log_lines import miss_line
from tuner.ops.problem import Problem
from tuner.ops.workload import Random
from tuner.tables.answer import Answer, Tier
from tuner.tables.row import Row
from tuner.tables.store import Tables
from tuner.tables.trust import row_error
from tuner.values import next_power_of_two

# Kernels are checked at no more than this size. It spans several tiles and ends in a partial one,
# yet its reference needs far less memory than that of a long prompt.
CHECKED_SIZE = 259

logger = logging.getLogger("tuner")


class Dispatcher:
    """Chooses, builds and checks kernels for one GPU. Several threads may use it at once."""

    def __init__(self, gpu: Gpu, results: Path, miss_log: Path | None) -> None:
        self.gpu = gpu
        self._tables = Tables(results, self._warn_of_fault)
        self._miss_log = miss_log
        self._missed: set[Problem] = set()
        self._cache = KernelCache()
        self._checking = threading.Lock()  # each check takes memory that a server is short of
        self._warned: set[str] = set()
        if gpu.device.key not in (others := self._tables.devices):
            held = f"; it has {', '.join(folder_names(others))}" if others else ""
            self._warn(
                f"{results} has no tables for {gpu.device.folder}{held}. Calls run untuned: "
                "name the folder with TUNE_RESULTS or tuner.configure"
            )

    def launch_for(self, problem: Problem, deterministic: bool) -> tuple[Launch, bool]:
        """Returns the launch of the first usable kernel, and whether that choice may be cached.

        It may not be cached if a better kernel was skipped only because its check cannot run during
        a graph capture.
        """
        problem = problem.as_run(self.gpu.device)
        problem.require_fit(self.gpu.device)
        passed_over, is_final = [], True
        for choice in Dispatch(deterministic).choices(self._tables, problem, self.gpu.device):
            try:
                if choice.reason:
                    raise _UnusableError(str(choice.reason))
                launch = self._load(problem, choice)
            except _UnusableError as error:
                is_final &= not isinstance(error, _CapturingError)
                passed_over.append(f"{choice.candidate}: {error}")
                logger.info("%s: passed over %s", problem, passed_over[-1])
                has_failed = not (choice.reason or isinstance(error, _CapturingError))
                if choice.row and (has_failed or self._is_damaged(choice.row, choice)):
                    self._warn(f"{choice.row.place} is not used: {passed_over[-1]}")
                continue
            logger.debug("%s: %s (%s)", problem, choice.candidate, choice.tier)
            if not choice.tier.is_measured:
                self._log_miss(problem)
            return launch, is_final
        reasons = "; ".join(passed_over) or self._why_no_candidate(problem, deterministic)
        raise NoKernelError(f"nothing can run {problem} on {self.gpu.device.card}: {reasons}")

    def _why_no_candidate(self, problem: Problem, deterministic: bool) -> str:
        device, space = self.gpu.device, Space(deterministic=deterministic)
        families = Dispatch().families(problem, device)
        if not families:
            return "no kernel family takes these types and layouts; the docs list those that do"
        rankings = [family.rank(problem, device, space, 1) for family in families]
        return explain_rejections(merged(rankings).rejected)

    def _load(self, problem: Problem, choice: Answer) -> Launch:
        """Builds and loads a kernel, and checks it first unless a race has already done so."""
        family = registry.family_of(problem, self.gpu.device, choice.candidate)
        recipes = family.recipes(problem, self.gpu.device, choice.candidate)
        timed_with = choice.row["toolchain"] if choice.row else ""
        builds = [self._build(recipe, timed_with) for recipe in recipes]
        row = None if choice.tier is Tier.PREDICTED else choice.row
        # A race at a small size tested too little of the tile, so a larger size is checked again.
        was_timed = (
            row
            and row.problem.size >= min(problem.size, CHECKED_SIZE)
            and (not builds or row["build"] == build_id(builds))
        )
        try:
            with self.gpu.selected():
                if not was_timed:
                    self._require_check(problem, family, choice, builds)
                return family.load(problem, self.gpu, choice.candidate, builds)
        except (RuntimeError, ValueError, OSError) as error:
            raise _UnusableError(str(error)) from None

    def _build(self, recipe: Recipe, timed_with: str) -> Build:
        """Returns the build that was timed if the cache has it, or else this toolchain's build."""
        if recipe.runs_without_toolchain and isinstance(
            carried := self._cache.get(recipe.digest, timed_with), Build
        ):
            return carried
        try:
            toolchain = recipe.toolchain()
            with _compiling.setdefault(recipe.digest, threading.Lock()):
                cached = self._cache.get(recipe.digest, toolchain)
                found = cached or self._compile(recipe, toolchain)
        except TuneError as error:  # no compiler, or a cache that cannot be written
            raise _UnusableError(str(error)) from None
        if isinstance(found, Failure):
            raise _UnusableError(f"it does not compile: {found.message}")
        return found

    def _compile(self, recipe: Recipe, toolchain: str) -> Build | Failure:
        logger.warning("compiling a kernel that is not in %s", self._cache.root)
        # Compile in a worker process, because the compiler loads an LLVM or a FlyDSL that may clash
        # with the server's.
        from tuner.executors.isolated import IsolatedCompiler

        compiler = IsolatedCompiler()
        try:
            return self._cache.put([recipe], toolchain, compiler([recipe]))[0]
        finally:
            compiler.worker.stop()

    def _require_check(
        self, problem: Problem, family: Family[Any], choice: Answer, builds: Sequence[Build]
    ) -> None:
        """Checks a kernel unless this build has passed for this series, size and driver."""
        card, candidate = self.gpu.card, choice.candidate
        series = problem.as_tuned(card.device).series
        # Each size bucket is checked separately, because a pass at M = 1 exercises too little of a
        # tile to vouch for larger sizes.
        size = next_power_of_two(min(problem.size, CHECKED_SIZE)) if builds else None
        identity = (card.device.key, card.driver, problem.op, series, size, candidate)
        stamp = self._cache.root / "checked" / content_hash(identity, build_id(builds))
        if stamp in _passed or stamp.exists():
            return
        if self.gpu.is_capturing():
            if family.role is Role.DEFAULT:
                return
            raise _CapturingError("it needs a check first; make the call once before capturing")
        try:
            with self._checking:
                verdict = self._check(problem, family, candidate, builds)
        except torch.OutOfMemoryError:  # a server gives nearly all memory to its KV cache
            if family.role is Role.DEFAULT:
                return
            logger.warning("no memory is free to check %s for %s", candidate, problem)
            raise
        if not verdict.passed:
            logger.warning("%s fails its check for %s: %s", candidate, problem, verdict.detail)
            raise _UnusableError(f"{verdict.status}: {verdict.detail}")
        _passed.add(stamp)
        with contextlib.suppress(TuneError):  # a server's disk may be read-only, or full
            write_atomically(stamp, "", durable=False)

    def _check(
        self, problem: Problem, family: Family[Any], candidate: Candidate, builds: Sequence[Build]
    ) -> Verdict:
        small = problem.shrunk(CHECKED_SIZE)
        small = problem if family.objection(small, self.gpu.device, candidate) else small
        workload = small.workload()
        checker = Checker(workload, workload.inputs(Random(self.gpu.device, self.gpu.where)))
        launch = family.load(small, self.gpu, candidate, builds)
        return checker.check(launch, family.roundings(small, candidate))

    def _is_damaged(self, row: Row, choice: Answer) -> bool:
        """Returns whether a row is faulty, and not merely imported or unsuited to this call."""
        if choice.tier is not Tier.PREDICTED and row_error(row):
            return True
        device = self.gpu.device
        return not (row.is_imported or registry.find_family(row.problem, device, row.candidate))

    def _warn_of_fault(self, fault: TuneError) -> None:
        self._warn(f"{fault}. Until then, calls run without the rows that cannot be read")

    def _warn(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            logger.warning(message)

    def _log_miss(self, problem: Problem) -> None:
        """Logs a shape that has no measured row, once for each bucket."""
        if (bucket := problem.as_tuned(self.gpu.device)) in self._missed:
            return
        self._missed.add(bucket)
        line = miss_line(problem)
        logger.info(line)
        if self._miss_log:
            try:
                with self._miss_log.open("a") as log:
                    log.write(line + "\n")
            except OSError as error:  # a full disk must not stop a server
                logger.warning("cannot write to %s: %s", self._miss_log, error.strerror)


_passed: set[Path] = set()
_compiling: dict[str, threading.Lock] = {}
"""A lock for each kernel, so that only the threads that need it wait for its compile."""


class _UnusableError(Exception):
    """A kernel cannot serve the call, so dispatch goes on to the next one."""


class _CapturingError(_UnusableError):
    """A kernel needs a check, which cannot run while a graph is being captured."""
