import json
from pathlib import Path

import pytest

from tests import cpu_aiter
from tests.aiter.support import RESULTS, export, shell, solution
from tests.cpu_aiter import serving
from tests.tables.samples import SMALL, UNLISTED, ours, write
from tuner.aiter.export import verify

pytestmark = pytest.mark.slow  # needs the release's sources
ROW = ours(N=64, K=2048, kernelName=UNLISTED, us=10, aiter_us=20)


@pytest.fixture
def site(tune, monkeypatch):
    """A machine whose AITER is real, and whose clock gives each kernel the time that is set."""
    root = cpu_aiter.copy("site")
    for name, value in shell(root).items():
        monkeypatch.setenv(name, value)
    monkeypatch.syspath_prepend(root)
    monkeypatch.setattr(verify, "gpu_opener", lambda: serving.TimedBench)
    return root


def test_each_row_is_checked_and_timed_through_an_aiter_that_has_the_export(
    tune, site, monkeypatch
):
    times_us = {16: 10.2, 32: 20, 64: 25, 128: None}
    export(tune, site, *(ROW | {"M": m} for m in times_us))
    monkeypatch.setenv("TUNE_TEST_TIMES", json.dumps({UNLISTED: times_us}))
    result = tune("export --to aiter --verify --json")
    statuses = {row["shape"].split()[1]: row["status"] for row in json.loads(result.stdout)}
    assert result.exit_code == 1
    assert statuses == {
        "M=16": "faster than before",
        "M=32": "no gain",
        "M=64": "slower than before",
        "M=128": "failed",
    }


def test_an_export_older_than_the_results_is_refused(tune, site):
    export(tune, site, ROW)
    write(f"{RESULTS}/gemm.aiter.csv", ROW | {"kernelName": SMALL})
    assert "out of date" in tune("export --to aiter --verify").stderr


def test_an_aiter_that_this_python_cannot_import_is_refused(tune, site):
    other = cpu_aiter.copy(Path("other"))
    (other / "aiter/__init__.py").unlink()
    export(tune, other, solution(7))
    assert "run tune in the server's" in tune("export --to aiter --verify --aiter", other).stderr
