import itertools

import pytest

from tests import rig
from tuner.backends.vendor.gemm import VendorGemm
from tuner.gpu.device import CaptureError
from tuner.kernels.candidate import Candidate
from tuner.measure.bench import GpuBench
from tuner.measure.trial import Status, Trial
from tuner.ops.gemm import Gemm

TRIAL = Trial(Gemm(M=4, N=32, K=64, dtype="bf16"), Candidate("vendor", "torch"), ())


class UncapturableGpu(rig.CpuGpu):
    def timer(self, work):
        raise CaptureError("operation not permitted when stream is capturing\nadvice")


def bench(gpu=rig.CpuGpu):
    return GpuBench(gpu(0, with_hip=False))


def uncapturable_bench(index):
    return bench(UncapturableGpu)


@pytest.mark.parametrize("sound_launches", [3, 4, 9])
def test_kernel_that_goes_wrong_in_a_later_replay_is_rejected(monkeypatch, sound_launches):
    launches = itertools.count(1)

    def launch(empty, x, w, *rest):
        return x @ w.T * (1 if next(launches) <= sound_launches else 2)

    monkeypatch.setattr(VendorGemm, "load", lambda *_: launch)
    timing = bench()
    assert Status.WRONG in [timing.sample(TRIAL, 1).status for _ in range(8)]


def test_sound_kernel_passes_every_sample():
    timing = bench()
    assert all(len(timing.sample(TRIAL, 2).samples_us) == 2 for _ in range(8))


def test_python_error_in_a_family_is_no_crash_of_the_gpu(monkeypatch):
    monkeypatch.setattr(VendorGemm, "load", lambda *_: {}["tile"])
    verdict = bench().check(TRIAL)
    assert (verdict.status, verdict.detail) == (Status.REFUSED, "KeyError: 'tile'")


@pytest.mark.slow
def test_invalidated_capture_ends_the_worker():
    isolated = rig.IsolatedBench(0, uncapturable_bench)
    try:
        verdict = isolated.sample(TRIAL, 1)
        assert verdict.status is Status.NOT_CAPTURED
        assert verdict.detail == "operation not permitted when stream is capturing"
        assert not isolated.worker.is_running
    finally:
        isolated.worker.stop()
