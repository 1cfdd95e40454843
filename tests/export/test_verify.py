import json
from types import SimpleNamespace

import pytest

from tests.backends.aiter import stand_in
from tests.tables.samples import SMALL, UNLISTED, ours, write
from tuner.aiter.export import verify

pytestmark = pytest.mark.slow  # needs the release's sources


@pytest.fixture
def exported(tune, tmp_path, monkeypatch):
    def export(kernel=SMALL):
        row = ours(N=64, K=2048, kernelName=kernel, us=10, aiter_us=stand_in.UNTUNED_US)
        write("results/gfx942_cu304/gemm.csv", row)
        assert tune("export --to aiter").exit_code == 0

    stand_in.install(tmp_path / "site", monkeypatch, with_lists=True)
    executor = SimpleNamespace(benches=lambda: [stand_in.RanBench()], close=lambda: None)
    monkeypatch.setattr(verify, "open_executor", lambda: executor)
    yield export
    stand_in.forget()


@pytest.mark.parametrize(
    ("behaviour", "status", "exit_code"),
    [
        ("10.2", "faster than before", 0),
        ("20", "no gain; was the module rebuilt?", 1),
        ("25", "slower than before", 1),
        ("wrong", "failed", 1),
    ],
)
def test_each_row_is_checked_and_timed_through_aiter(
    tune, exported, monkeypatch, behaviour, status, exit_code
):
    exported()
    monkeypatch.setenv("AITER_STAND_IN", behaviour)
    result = tune("export --to aiter --verify --json")
    (row,) = json.loads(result.stdout)
    assert (row["status"], result.exit_code) == (status, exit_code)


def test_an_export_that_was_not_applied_is_refused(tune, exported):
    exported(UNLISTED)
    result = tune("export --to aiter --verify")
    assert (result.exit_code, "apply.sh` first" in result.stderr) == (2, True)


def test_an_export_older_than_the_results_is_refused(tune, exported):
    exported()
    write("results/gfx942_cu304/gemm.csv", ours())
    assert "out of date" in tune("export --to aiter --verify").stderr
