"""Checks and times exported rows through AITER, with the export and without it."""

import contextlib
import functools
import importlib
import os
import statistics
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from tuner.aiter.backend.base import RIVAL
from tuner.aiter.export.folder import PART, Export
from tuner.aiter.export.plan import gain, margin
from tuner.aiter.install import installed
from tuner.devices import Device
from tuner.errors import TuneError
from tuner.executors import isolated
from tuner.executors.isolated import IsolatedBench
from tuner.executors.local import has_gpu
from tuner.export import deploy
from tuner.export.folder import Version
from tuner.kernels import registry
from tuner.kernels.candidate import Candidate
from tuner.measure.trial import Bench, GpuLostError, Status, Trial
from tuner.tables.row import Row, RowStatus
from tuner.tables.store import Tables
from tuner.tables.verification import Verification, record_verification
from tuner.values import StrEnum

ROUNDS = 5
SAMPLES_PER_ROUND = 3
# An AITER that is not prebuilt compiles its other modules in the first call.
DEADLINE_S = 3600

Opener = Callable[[int], object]


class VerifyStatus(StrEnum):
    FASTER = "faster than before"
    RIGHT = "right; not raced before"
    NO_GAIN = "no gain"
    SLOWER = "slower than before"
    FAILED = "failed"
    NOT_RUN = "not run"
    """The machine was at fault, as when memory ran out, so the row's status is not changed."""


_ROW_STATUSES = {
    VerifyStatus.FASTER: RowStatus.VERIFIED,
    VerifyStatus.RIGHT: RowStatus.VERIFIED,
    VerifyStatus.SLOWER: RowStatus.SLOW,
    VerifyStatus.FAILED: RowStatus.WRONG,
}


@dataclass(frozen=True)
class Verified:
    """What became of one exported row."""

    row: Row
    device: Device
    status: VerifyStatus
    time_us: float | None = None
    detail: str = ""
    before_us: float | None = None
    """The time without the export, from the same GPU and the same rounds."""

    @property
    def passed(self) -> bool:
        return self.status in (VerifyStatus.FASTER, VerifyStatus.RIGHT)


def gpu_opener() -> Opener:
    """Returns the function with which a worker opens a GPU."""
    if not has_gpu():
        raise TuneError("--verify needs a GPU; run it on the machine that serves")
    return isolated.open_bench


def verify(export: Export, version: Version) -> list[Verified]:
    """Verifies AITER's rows for this machine's GPU. `version` must be the published export."""
    if not version.is_published:
        raise TuneError(f"{export.folder} is missing or out of date; export without --verify first")
    _require_importable(export)
    return _verify_rows(export, version.folder, gpu_opener())


def verify_unpublished(export: Export, version: Version, note: deploy.Note) -> list[Verified]:
    """Stages and builds the export, and verifies it before any server can see it."""
    _require_importable(export)
    opener = gpu_opener()
    version.stage()
    if why_unbuilt := version.build(note):
        raise TuneError(f"cannot verify the export, because {why_unbuilt}")
    return _verify_rows(export, version.folder, opener)


def record(tables: Tables, verified: Sequence[Verified]) -> None:
    """Stores the findings in our tables for AITER. A failure bars that kernel from its shape."""
    found = [
        Verification(each.row, _ROW_STATUSES[each.status], each.detail)
        for each in verified
        if each.status in _ROW_STATUSES
    ]
    if found:
        record_verification(tables, PART, verified[0].device, found)


def _verify_rows(export: Export, folder: Path, opener: Opener) -> list[Verified]:
    with_export = functools.partial(_open_with_export, opener, _applied(folder))
    with (
        contextlib.closing(IsolatedBench(0, opener, DEADLINE_S)) as before,
        contextlib.closing(IsolatedBench(0, with_export, DEADLINE_S)) as after,
    ):
        try:
            device = after.card.device
            rows = [
                decision.row
                for decision in export.decisions
                if decision.is_exported and decision.row.device_key == device.key
                if registry.find_family(decision.row.problem, device, RIVAL)
            ]
            if not rows:
                raise TuneError(f"the export has no row that can be verified on {device.folder}")
            return [_verify(before, after, row) for row in rows]
        except GpuLostError as error:
            raise TuneError(f"cannot verify the export: {error}") from None


def _require_importable(export: Export) -> None:
    if not installed():
        raise TuneError(
            f"--verify runs the AITER in {export.install.root}, and this Python cannot import it; "
            "run tune in the server's environment"
        )


def _applied(folder: Path) -> dict[str, str]:
    """Returns the variables that `apply.sh` sets, and raises if it would leave anything out."""
    notes: list[str] = []
    before = deploy.without_export(os.environ)
    try:
        environment = deploy.applied(folder, before, notes.append)
    except deploy.DeployError as error:
        raise TuneError(str(error)) from None
    if left_out := [note for note in notes if note.startswith("left out")]:
        raise TuneError(f"cannot verify the export, since apply.sh {left_out[0]}")
    return dict(environment.items() - before.items())


def _open_with_export(opener: Opener, variables: Mapping[str, str], index: int) -> object:
    """Runs in a worker, and starts AITER as a server would after `source apply.sh`."""
    os.environ.update(variables)
    bench = opener(index)
    importlib.import_module("aiter")
    return bench


def _verify(before: Bench, after: Bench, row: Row) -> Verified:
    """Times the two workers in turn, so that a drift of the GPU's clock affects both alike."""
    trial, device = Trial(row.problem, RIVAL, ()), after.card.device
    baseline = Trial(row.problem, _baseline_of(row), ())
    old_us: list[float] = []
    new_us: list[float] = []
    verdict, has_baseline = after.check(trial), before.check(baseline).passed
    for _ in range(ROUNDS):
        if verdict.passed:
            verdict = after.sample(trial, SAMPLES_PER_ROUND)
            new_us += verdict.samples_us
        if verdict.passed and has_baseline:
            old_us += before.sample(baseline, SAMPLES_PER_ROUND).samples_us
    before.release(row.problem)
    after.release(row.problem)
    if not verdict.passed:
        # If the call also fails without the export, the failure is not our row's fault.
        is_ours = verdict.lasting and (has_baseline or verdict.status is Status.WRONG)
        failure = VerifyStatus.FAILED if is_ours else VerifyStatus.NOT_RUN
        return Verified(row, device, failure, detail=f"{verdict.status}: {verdict.detail}")
    time_us = statistics.median(new_us)
    if not old_us:
        return Verified(row, device, VerifyStatus.RIGHT, time_us, "its baseline fails")
    before_us = statistics.median(old_us)
    return Verified(
        row, device, _status(row, before_us / time_us - 1), time_us, before_us=before_us
    )


def _baseline_of(row: Row) -> Candidate:
    """Returns what runs without the row. That is torch for a layer that the row moves to AITER."""
    backend, _, kernel = row["baseline"].partition(" ")
    return Candidate(backend, kernel) if backend == "vendor" else RIVAL


def _status(row: Row, reached_gain: float) -> VerifyStatus:
    if reached_gain < -margin(row):
        return VerifyStatus.SLOWER
    if (expected_gain := gain(row)) is None:
        return VerifyStatus.RIGHT
    is_missed = reached_gain < min(margin(row), expected_gain / 2)
    return VerifyStatus.NO_GAIN if is_missed else VerifyStatus.FASTER
