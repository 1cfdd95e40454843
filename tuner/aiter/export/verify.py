"""Checks and times exported rows through the AITER that has taken the export."""

import contextlib
import functools
import os
import statistics
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from unittest import mock

from tuner.aiter import deploy
from tuner.aiter.backend.base import RIVAL
from tuner.aiter.deploy.folders import MisfitError
from tuner.aiter.export.folder import Export
from tuner.aiter.export.plan import gain, margin
from tuner.aiter.install import installed
from tuner.errors import TuneError
from tuner.executors.isolated import IsolatedBench
from tuner.executors.local import LocalExecutor, has_gpu
from tuner.files import read_text
from tuner.kernels import registry
from tuner.measure.trial import Bench, Trial
from tuner.tables.row import Row
from tuner.values import StrEnum

SAMPLES = 15
# AITER compiles a whole module in its first call.
DEADLINE_S = 3600


class Status(StrEnum):
    FASTER = "faster than before"
    RIGHT = "right; not raced before"
    NO_GAIN = "no gain; was the module rebuilt?"
    SLOWER = "slower than before"
    FAILED = "failed"


@dataclass(frozen=True)
class Verified:
    row: Row
    status: Status
    time_us: float | None = None
    detail: str = ""

    @property
    def passed(self) -> bool:
        return self.status in (Status.FASTER, Status.RIGHT)


def open_executor() -> LocalExecutor:
    bench = functools.partial(IsolatedBench, deadline_s=DEADLINE_S)
    return LocalExecutor(1, bench if has_gpu() else None)


def verify(export: Export) -> list[Verified]:
    """The rows of this machine's GPU."""
    _require_current(export)
    with _applied(export), contextlib.closing(open_executor()) as executor:
        if not (benches := executor.benches()):
            raise TuneError("--verify needs a GPU; run it on the machine that serves")
        device = benches[0].card.device
        rows = [
            decision.row
            for decision in export.decisions
            if decision.is_exported and decision.row.device_key == device.key
            if registry.find_family(decision.row.problem, device, RIVAL)
        ]
        if not rows:
            raise TuneError(f"the export has no row that can be verified on {device.folder}")
        return [_verify(benches[0], row) for row in rows]


def _require_current(export: Export) -> None:
    found = installed()
    if found is None or found.root != export.install.root:
        where = f"imports it from {found.root}" if found else "cannot import it"
        raise TuneError(
            f"--verify runs the AITER in {export.install.root}, and this Python {where}; "
            "run tune in the server's environment"
        )
    for path, text in export.texts().items():
        if not path.is_file() or read_text(path) != text:
            raise TuneError(f"{path} is missing or out of date; export without --verify first")


@contextlib.contextmanager
def _applied(export: Export) -> Iterator[None]:
    """As `apply.sh` does it, for the workers, which are what imports AITER."""
    try:
        environment = deploy.applied(export.folder, os.environ)
    except MisfitError as error:
        raise TuneError(str(error)) from None
    paths = [*filter(None, environment.get("PYTHONPATH", "").split(os.pathsep)), *sys.path]
    with (
        mock.patch.dict(os.environ, environment, clear=True),
        mock.patch.object(sys, "path", paths),
    ):
        yield


def _verify(bench: Bench, row: Row) -> Verified:
    trial = Trial(row.problem, RIVAL, ())
    verdict = bench.check(trial)
    if verdict.passed:
        verdict = bench.sample(trial, SAMPLES)
    bench.release(row.problem)
    if not verdict.passed:
        return Verified(row, Status.FAILED, detail=f"{verdict.status}: {verdict.detail}")
    time_us, expected = statistics.median(verdict.samples_us), gain(row)
    if expected is None:
        return Verified(row, Status.RIGHT, time_us)
    reached = float(row["aiter_us"]) / time_us - 1
    if reached < -margin(row):
        return Verified(row, Status.SLOWER, time_us)
    is_missed = expected > margin(row) and reached < min(margin(row), expected / 2)
    return Verified(row, Status.NO_GAIN if is_missed else Status.FASTER, time_us)
