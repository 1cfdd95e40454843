"""Chooses, builds, checks and loads the kernel for a call of `tuner.gemm` or another dispatched op.

`plans.py` comes here on the first call with new shapes, and caches the returned launch. The lookup
gives a list of kernels to try: those of the tables' rows, best first, and then the default kernels.
The first kernel that builds and is known to be right is used. Unless tuning has already checked
the same build at a large enough size, the kernel is checked here against a reference result.
"""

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

# A check cuts the problem down to this size, such as M = 259. That size spans several tiles and
# ends in a partial tile, yet its reference result needs far less memory than a long prompt's.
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
        self._check_lock = threading.Lock()  # one check at a time, as a server has little memory
        self._warned: set[str] = set()
        tuned_devices = self._tables.devices
        if gpu.device.key not in tuned_devices:
            others = f"; it has {', '.join(folder_names(tuned_devices))}" if tuned_devices else ""
            self._warn(
                f"{results} has no tables for {gpu.device.folder}{others}. Calls run untuned: "
                "name the folder with TUNE_RESULTS or tuner.configure"
            )

    def launch_for(self, problem: Problem, deterministic: bool) -> tuple[Launch, bool]:
        """Returns the launch of the first usable kernel, and whether that choice may be cached.

        A check cannot run while a graph is being captured. If a better kernel was skipped only for
        that reason, the choice must not be cached, so that a later call can try the kernel again.
        """
        problem = problem.with_device_defaults(self.gpu.device)  # fills in the device's defaults
        problem.require_fit(self.gpu.device)
        passed_over = []
        may_cache = True
        for choice in Dispatch(deterministic).choices(self._tables, problem, self.gpu.device):
            try:
                if choice.reason:  # the lookup itself has ruled this kernel out
                    raise _UnusableError(str(choice.reason))
                launch = self._load(problem, choice)
            except _UnusableError as error:
                awaits_check = isinstance(error, _CapturingError)
                if awaits_check:
                    may_cache = False
                passed_over.append(f"{choice.candidate}: {error}")
                logger.info("%s: skipped %s", problem, passed_over[-1])
                # Warn about a faulty row, but not about one that is merely unfit for this call.
                failed_to_load = not choice.reason and not awaits_check
                if choice.row and (failed_to_load or self._is_damaged(choice.row, choice)):
                    self._warn(f"{choice.row.place} is not used: {passed_over[-1]}")
                continue
            logger.debug("%s: %s (%s)", problem, choice.candidate, choice.tier)
            if not choice.tier.is_measured:
                self._log_miss(problem)
            return launch, may_cache
        reasons = "; ".join(passed_over) or self._why_no_candidate(problem, deterministic)
        raise NoKernelError(f"nothing can run {problem} on {self.gpu.device.card}: {reasons}")

    def _why_no_candidate(self, problem: Problem, deterministic: bool) -> str:
        """Explains why the lookup had no kernel at all to try."""
        device, space = self.gpu.device, Space(deterministic=deterministic)
        families = Dispatch().families(problem, device)
        if not families:
            return "no kernel family takes these types and layouts; the docs list those that do"
        rankings = [family.rank(problem, device, space, limit=1) for family in families]
        return explain_rejections(merged(rankings).rejected)

    def _load(self, problem: Problem, choice: Answer) -> Launch:
        """Builds and loads a kernel, and checks it first unless tuning has already checked it."""
        family = registry.family_of(problem, self.gpu.device, choice.candidate)
        recipes = family.recipes(problem, self.gpu.device, choice.candidate)
        tuned_toolchain = choice.row["toolchain"] if choice.row else ""
        builds = [self._build(recipe, tuned_toolchain) for recipe in recipes]
        was_checked = _was_checked_in_tuning(problem, choice, builds)
        try:
            with self.gpu.selected():
                if not was_checked:
                    self._require_check(problem, family, choice, builds)
                return family.load(problem, self.gpu, choice.candidate, builds)
        except (RuntimeError, ValueError, OSError) as error:
            raise _UnusableError(str(error)) from None

    def _build(self, recipe: Recipe, tuned_toolchain: str) -> Build:
        """Returns the very build that was tuned, or else a build by this machine's toolchain.

        The tuned build must be in the cache, and be loadable without the toolchain that made it.
        """
        if recipe.runs_without_toolchain:
            tuned_build = self._cache.get(recipe.digest, tuned_toolchain)
            if isinstance(tuned_build, Build):
                return tuned_build
        try:
            toolchain = recipe.toolchain()
            with _compile_locks.setdefault(recipe.digest, threading.Lock()):
                cached = self._cache.get(recipe.digest, toolchain)
                outcome = cached or self._compile(recipe, toolchain)
        except TuneError as error:  # no compiler, or a cache that cannot be written
            raise _UnusableError(str(error)) from None
        if isinstance(outcome, Failure):
            raise _UnusableError(f"it does not compile: {outcome.message}")
        return outcome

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
        """Checks a kernel against the reference, and raises `_UnusableError` if it is wrong.

        A passed check leaves an empty stamp file in the kernel cache, so that no process repeats
        the check for the same build, GPU driver and shape. If no check is possible, because a graph
        is being captured or memory is short, only the default kernel may run unchecked.
        """
        card, candidate = self.gpu.card, choice.candidate
        series = problem.lookup_shape(card.device).series
        # A kernel that we compile is checked once for each power of two of M, because a pass at
        # M = 1 exercises too little of a tile to cover larger sizes. A library's kernel, which has
        # no builds, is checked once for the whole series.
        size_bucket = next_power_of_two(min(problem.size, CHECKED_SIZE)) if builds else None
        identity = (card.device.key, card.driver, problem.op, series, size_bucket, candidate)
        stamp = self._cache.root / "checked" / content_hash(identity, build_id(builds))
        if stamp in _passed_stamps or stamp.exists():
            return
        if self.gpu.is_capturing():
            if family.role is Role.DEFAULT:
                return
            raise _CapturingError("it needs a check first; make the call once before capturing")
        try:
            with self._check_lock:
                verdict = self._check(problem, family, candidate, builds)
        except torch.OutOfMemoryError:  # a server gives nearly all memory to its KV cache
            if family.role is Role.DEFAULT:
                return
            logger.warning("no memory is free to check %s for %s", candidate, problem)
            raise
        if not verdict.passed:
            logger.warning("%s fails its check for %s: %s", candidate, problem, verdict.detail)
            raise _UnusableError(f"{verdict.status}: {verdict.detail}")
        _passed_stamps.add(stamp)
        with contextlib.suppress(TuneError):  # a server's disk may be read-only, or full
            write_atomically(stamp, "", durable=False)

    def _check(
        self, problem: Problem, family: Family[Any], candidate: Candidate, builds: Sequence[Build]
    ) -> Verdict:
        """Runs the kernel on random inputs, and compares its result with the reference."""
        small = problem.shrunk(CHECKED_SIZE)
        if family.why_invalid(small, self.gpu.device, candidate):
            small = problem  # the kernel cannot run the smaller size
        workload = small.workload()
        checker = Checker(workload, workload.inputs(Random(self.gpu.device, self.gpu.where)))
        launch = family.load(small, self.gpu, candidate, builds)
        return checker.check(launch, family.roundings(small, candidate))

    def _is_damaged(self, row: Row, choice: Answer) -> bool:
        """Returns whether a row has an implausible time, a large error or an unknown kernel."""
        if choice.tier is not Tier.PREDICTED and row_error(row):
            return True
        if row.is_imported:  # another product's table may rightly name kernels that we lack
            return False
        return not registry.find_family(row.problem, self.gpu.device, row.candidate)

    def _warn_of_fault(self, fault: TuneError) -> None:
        self._warn(f"{fault}. Until that is fixed, calls run without the rows that cannot be read")

    def _warn(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            logger.warning(message)

    def _log_miss(self, problem: Problem) -> None:
        """Logs a shape that has no measured row. Shapes that would share a row are logged once."""
        shape_to_tune = problem.lookup_shape(self.gpu.device)
        if shape_to_tune in self._missed:
            return
        self._missed.add(shape_to_tune)
        line = miss_line(problem)
        logger.info(line)
        if self._miss_log:
            try:
                with self._miss_log.open("a") as log:
                    log.write(line + "\n")
            except OSError as error:  # a full disk must not stop a server
                logger.warning("cannot write to %s: %s", self._miss_log, error.strerror)


def _was_checked_in_tuning(problem: Problem, choice: Answer, builds: Sequence[Build]) -> bool:
    """Returns whether the check that tuning made for the chosen row also covers this call."""
    if not choice.row or choice.tier is Tier.PREDICTED:
        return False
    # A check at M = 1 exercises too little of the tile to show that M = 64 is right.
    if choice.row.problem.size < min(problem.size, CHECKED_SIZE):
        return False
    is_library_kernel = not builds  # we compile nothing for a kernel such as hipBLASLt's
    return is_library_kernel or choice.row["build"] == build_id(builds)


_passed_stamps: set[Path] = set()
"""The stamps of the checks that passed in this process, in case their files cannot be written."""
_compile_locks: dict[str, threading.Lock] = {}
"""A lock for each kernel, so that only the threads that need it wait for its compile."""


class _UnusableError(Exception):
    """A kernel cannot run this call, so dispatch tries the next kernel."""


class _CapturingError(_UnusableError):
    """A kernel needs a check, which cannot run while a graph is being captured."""
