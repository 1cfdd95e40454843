"""A night that ends at the server: scripted GPUs tune, and AITER's own Python verifies."""

import json
from pathlib import Path
from unittest import mock

import pytest

from tests import cpu_aiter
from tests.aiter.support import ROWWISE, builds, exported, shell, snapshot, source
from tests.cpu_aiter import serving
from tests.stand_in import Script, in_threads, installed
from tests.tables.samples import UNLISTED, read, theirs, write
from tuner.aiter.backend.base import RIVAL
from tuner.aiter.export import verify
from tuner.ops.gemm import Gemm
from tuner.search.journal import Journal

REAL_OPENER = verify.gpu_opener
CONFIG = """
results = "results"
export = "export"
space = "space.csv"
{keys}
[[shapes]]
file = "list.csv"
"""

pytest_plugins = ["tests.own_cache"]
pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("own_cache")]  # needs AITER's sources


@pytest.fixture
def night(tune, monkeypatch):
    """`verified_us` is what each size takes through the AITER that has the export."""
    for name, value in shell(cpu_aiter.copy("site")).items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(verify, "gpu_opener", lambda: serving.TimedBench)
    Path("space.csv").write_text(f"kernelName\n{UNLISTED}\n")
    Path("list.csv").write_text("M,N,K,dtype\n" + "".join(f"{m},64,2048,int8\n" for m in (16, 64)))

    def run(flags="", keys='aiter = "site"\nfor = "aiter"', verified_us=None):
        Path("nightly.toml").write_text(CONFIG.format(keys=keys))
        monkeypatch.setenv("TUNE_TEST_TIMES", json.dumps({UNLISTED: verified_us}))
        script = Script(times_us={UNLISTED: 10, RIVAL.kernel: 20})
        with installed(in_threads(script)):
            done = tune(f"nightly nightly.toml --json {flags}")
        done.sections = json.loads(done.stdout or "[]")
        return done

    return run


def ship(**shape):
    """Gives AITER a row for M = 16."""
    write(f"site/aiter/configs/{ROWWISE}", cpu_aiter.as_shipped(theirs(K=2048, **shape)))


def sizes():
    return sorted(int(row["M"]) for row in exported())


def test_a_night_ends_in_an_export_that_aiter_serves_and_the_next_changes_nothing(night):
    done = night(verified_us={16: 10, 64: 10})
    assert (done.exit_code, done.sections[-1]["verified"], sizes()) == (0, 2, [16, 64])
    before = snapshot("export")
    again = night()
    assert (again.exit_code, again.sections[0]["current"], snapshot("export")) == (0, 2, before)
    assert "Verifying" not in again.stderr
    with cpu_aiter.server(source("export/apply.sh", shell(Path("site").resolve()))) as call:
        assert call("served", Gemm(M=16, N=64, K=2048, dtype="int8")) == (UNLISTED, 0)


@pytest.mark.parametrize(("time_us", "verdict"), [(None, "failed"), (30, "slower than before")])
def test_a_row_that_verification_refutes_never_reaches_the_export(night, time_us, verdict):
    done = night(verified_us={16: 10, 64: time_us})
    assert (done.exit_code, sizes()) == (1, [16])
    assert [(row["verdict"], row["shape"].split()[1]) for row in done.sections[-1]["rows"]] == [
        (verdict, "M=64")
    ]


def test_rows_from_before_aiter_was_there_are_raced_against_it(night):
    keys = 'aiter = "site"\nverify = false'
    assert night(keys=keys).exit_code == 0
    for table in Path("results").glob("*/gemm.aiter.csv"):
        unraced = dict.fromkeys(("baseline", "baseline_us", "baseline_version"), "")
        write(table, *(row | unraced for row in read(table)))
    assert "2 to time" in night(keys=keys).stderr
    assert sizes() == [16, 64]


def test_after_aiter_changes_a_row_goes_out_only_once_it_has_beaten_the_new_one(night):
    keys = 'aiter = "site"\nfor = "aiter"\nverify = false'
    night(keys=keys)
    ship(N=1024)
    assert "2 current" in night(keys=keys).stderr
    assert sizes() == [16, 64]
    ship(N=64)
    assert "1 current, 1 to time" in night("--budget 0.001s", keys).stderr
    assert sizes() == [64]
    assert night(keys=keys).sections[0]["refreshed"] == 1
    assert sizes() == [16, 64]


def test_a_night_builds_again_after_an_upgrade_that_leaves_its_rows_current(night):
    keys = 'aiter = "site"\nfor = "aiter"\nverify = false'
    night(keys=keys)
    cpu_aiter.edit(Path("site").resolve(), "csrc/include/aiter_enum.h", lambda t: f"{t}int more;\n")
    assert "2 current" in night(keys=keys).stderr
    assert builds() == ["module_gemm_a8w8"] * 2


def test_a_night_that_was_cut_short_is_not_resumed_under_another_aiter(night):
    keys = 'aiter = "site"\nfor = "aiter"\nverify = false'
    with mock.patch.object(Journal, "end_run"):
        night(keys=keys)
    ship(N=64)
    assert night(keys=keys).sections[0]["refreshed"] == 1
    assert sizes() == [16, 64]


def test_an_export_that_cannot_be_verified_leaves_the_folder_and_keeps_the_summary(
    night, monkeypatch
):
    monkeypatch.setattr(verify, "gpu_opener", REAL_OPENER)
    monkeypatch.setattr(verify, "has_gpu", lambda: False)
    done = night()
    assert (done.exit_code, done.sections[0]["added"], Path("export").exists()) == (1, 2, False)
    assert "needs a GPU" in done.sections[-1]["fault"]


@pytest.mark.parametrize(
    ("keys", "flags", "message"),
    [
        ("", "", "export needs AITER"),
        ('aiter = "."', "", "nightly.toml: aiter: . holds no AITER"),
        ("aiter = true", "", "give a path in quotes"),
        ('aiter = "site"\nbackends = "ck"', "", 'add "aiter" to backends'),
        ('aiter = "."', "--aiter site --export site/aiter/out", "is inside AITER"),
    ],
)
def test_what_would_fail_at_the_end_stops_the_night_at_its_start(night, keys, flags, message):
    done = night(flags, keys)
    assert (done.exit_code, Path("results").exists()) == (2, False)
    assert message in done.stderr
