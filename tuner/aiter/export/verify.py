"""Implements `tune export --verify`: it checks and times each exported row through AITER's op.

Two worker processes share one GPU. The `before` worker runs AITER without the export. The `after`
worker has the environment that `apply.sh` sets, as a server would. Both run the candidate `RIVAL`,
which means "call AITER's public op, and let AITER choose the kernel from its tables".
"""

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
# A worker's call gets this long, because an AITER that is not prebuilt compiles in its first call.
DEADLINE_S = 3600

Opener = Callable[[int], object]
"""A function that runs in a worker, and opens the GPU with this index for checking and timing."""


class VerifyStatus(StrEnum):
    FASTER = "faster than before"
    RIGHT = "right; not raced before"
    """The result is correct, but the row has no baseline time to be compared with."""
    NO_GAIN = "no gain"
    SLOWER = "slower than before"
    FAILED = "failed"
    NOT_RUN = "not run"
    """The machine was at fault, as when memory ran out, so the row's status is not changed."""


# This is the status that our tables store for each outcome. Other outcomes store nothing.
_ROW_STATUSES = {
    VerifyStatus.FASTER: RowStatus.VERIFIED,
    VerifyStatus.RIGHT: RowStatus.VERIFIED,
    VerifyStatus.SLOWER: RowStatus.SLOW,
    VerifyStatus.FAILED: RowStatus.WRONG,
}


@dataclass(frozen=True)
class Verified:
    """The outcome of verifying one exported row."""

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
    """Verifies the exported rows for this machine's GPU. `version` must be the export in use."""
    if not version.is_published:
        raise TuneError(f"{export.folder} is missing or out of date; export without --verify first")
    _require_importable(export)
    return _verify_rows(export, version.folder, gpu_opener())


def verify_unpublished(export: Export, version: Version, note: deploy.Note) -> list[Verified]:
    """Writes and builds the export, and verifies it before `apply.sh` points to it."""
    _require_importable(export)
    opener = gpu_opener()
    version.stage()
    if why_unbuilt := version.build(note):
        raise TuneError(f"cannot verify the export, because {why_unbuilt}")
    return _verify_rows(export, version.folder, opener)


def store_results(tables: Tables, verified: Sequence[Verified]) -> None:
    """Stores the outcomes in our result tables. A kernel that failed is barred from its shape."""
    verifications = [
        Verification(outcome.row, _ROW_STATUSES[outcome.status], outcome.detail)
        for outcome in verified
        if outcome.status in _ROW_STATUSES
    ]
    if verifications:
        record_verification(tables, PART, verified[0].device, verifications)


def _verify_rows(export: Export, folder: Path, opener: Opener) -> list[Verified]:
    with_export = functools.partial(_open_with_export, opener, _variables_of_apply(folder))
    with (
        contextlib.closing(IsolatedBench(0, opener, DEADLINE_S)) as before,
        contextlib.closing(IsolatedBench(0, with_export, DEADLINE_S)) as after,
    ):
        try:
            device = after.card.device
            exported = [decision.row for decision in export.decisions if decision.is_exported]
            for_this_gpu = [row for row in exported if row.device_key == device.key]
            # A row can be verified only if we know how to call AITER's op for its problem.
            rows = [row for row in for_this_gpu if registry.find_family(row.problem, device, RIVAL)]
            if not rows:
                raise TuneError(f"the export has no row that can be verified on {device.folder}")
            return [_verify_row(before, after, row) for row in rows]
        except GpuLostError as error:
            raise TuneError(f"cannot verify the export: {error}") from None


def _require_importable(export: Export) -> None:
    if not installed():
        raise TuneError(
            f"--verify runs the AITER in {export.install.root}, and this Python cannot import it; "
            "run tune in the server's environment"
        )


def _variables_of_apply(folder: Path) -> dict[str, str]:
    """Returns the variables that `apply.sh` sets, and raises if it would leave anything out."""
    notes: list[str] = []
    before = deploy.without_export(os.environ)
    try:
        environment = deploy.applied(folder, before, notes.append)
    except deploy.DeployError as error:
        raise TuneError(str(error)) from None
    if left_out := [note for note in notes if note.startswith("left out")]:
        raise TuneError(f"cannot verify the export, since apply.sh {left_out[0]}")
    return {name: value for name, value in environment.items() if before.get(name) != value}


def _open_with_export(opener: Opener, variables: Mapping[str, str], index: int) -> object:
    """Runs in a worker, and starts AITER as a server would after `source apply.sh`."""
    os.environ.update(variables)
    bench = opener(index)
    importlib.import_module("aiter")
    return bench


def _verify_row(before: Bench, after: Bench, row: Row) -> Verified:
    """Checks and times one row. The workers take turns, so that clock drift affects both alike."""
    trial, device = Trial(row.problem, RIVAL, ()), after.card.device
    baseline = Trial(row.problem, _baseline_of(row), ())
    old_us: list[float] = []
    new_us: list[float] = []
    verdict = after.check(trial)
    has_baseline = before.check(baseline).passed
    for _ in range(ROUNDS):
        if verdict.passed:
            verdict = after.sample(trial, SAMPLES_PER_ROUND)
            new_us += verdict.samples_us
        if verdict.passed and has_baseline:
            old_us += before.sample(baseline, SAMPLES_PER_ROUND).samples_us
    before.release(row.problem)
    after.release(row.problem)
    if not verdict.passed:
        # The row is at fault if its result is wrong, or if the call fails only with the export.
        # A verdict that is not `lasting`, such as running out of memory, is the machine's fault.
        is_rows_fault = verdict.lasting and (has_baseline or verdict.status is Status.WRONG)
        failure = VerifyStatus.FAILED if is_rows_fault else VerifyStatus.NOT_RUN
        return Verified(row, device, failure, detail=f"{verdict.status}: {verdict.detail}")
    time_us = statistics.median(new_us)
    if not old_us:
        return Verified(row, device, VerifyStatus.RIGHT, time_us, "its baseline fails")
    before_us = statistics.median(old_us)
    status = _speed_status(row, reached_gain=before_us / time_us - 1)
    return Verified(row, device, status, time_us, before_us=before_us)


def _baseline_of(row: Row) -> Candidate:
    """Returns what the server runs without the row.

    That is usually AITER's op. But an export can switch a layer from torch to AITER, and the row of
    such a layer names torch's kernel, from the backend `vendor`, as its baseline.
    """
    backend, _, kernel = row["baseline"].partition(" ")
    return Candidate(backend, kernel) if backend == "vendor" else RIVAL


def _speed_status(row: Row, reached_gain: float) -> VerifyStatus:
    """Compares the measured gain (0.1 is 10% faster) with the gain that the row had in tuning.

    The row counts as faster if it reaches the noise margin, or half of its tuned gain. With a
    margin of 3% and a tuned gain of 4%, for example, a measured gain of 2% is enough.
    """
    noise_margin, tuned_gain = margin(row), gain(row)
    if reached_gain < -noise_margin:
        return VerifyStatus.SLOWER
    if tuned_gain is None:
        return VerifyStatus.RIGHT
    if reached_gain < min(noise_margin, tuned_gain / 2):
        return VerifyStatus.NO_GAIN
    return VerifyStatus.FASTER
