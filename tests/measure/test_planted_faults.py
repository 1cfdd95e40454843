"""Real CK kernels with faults planted in them, through a whole run."""

import contextlib
import sqlite3

import pytest

from tests import rig
from tests.tables.access import read_table
from tuner.cli.progress import PlainProgress
from tuner.consumers.dispatch import Dispatch
from tuner.executors.isolated import IsolatedBench
from tuner.executors.local import LocalExecutor
from tuner.kernels import registry
from tuner.ops.gemm import Gemm
from tuner.search import run
from tuner.search.journal import journal_path
from tuner.search.request import Mode, Request

pytestmark = pytest.mark.slow

PLANTED = "tests.measure.plugins.planted"


def open_bench(index):
    registry.BACKENDS["planted"] = PLANTED
    return rig.open_bench(index)


def open_in_runner(index):
    registry.BACKENDS["planted"] = PLANTED
    Dispatch.backends = ("planted",)
    return IsolatedBench(index, open_bench, deadline_s=25)


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    folder = tmp_path_factory.mktemp("results")
    problem = Gemm(M=64, N=48, K=2048, dtype="int8")
    request = Request([problem], folder, mode=Mode.EXHAUSTIVE, backends=("planted",))
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(registry.BACKENDS, "planted", PLANTED)
        patch.setattr(Dispatch, "backends", ("planted",))
        with contextlib.closing(LocalExecutor(1, open_in_runner)) as executor:
            run.tune(request, executor, PlainProgress())
    return folder


@pytest.mark.parametrize(
    ("kernel", "status"),
    [
        ("drops_a_k_tile", "wrong result"),
        ("zeroes_a_row", "wrong result"),
        ("writes_a_nan", "wrong result"),
        ("does_nothing", "wrong result"),
        ("fails_on_ragged_m", "wrong result"),
        ("writes_out_of_bounds", "wrote out of bounds"),
        ("aborts", "crashed"),
        ("hangs", "hung"),
        ("does_not_compile", "did not compile"),
    ],
)
def test_fault_is_rejected_for_its_own_cause(results, kernel, status):
    with contextlib.closing(sqlite3.connect(journal_path(results))) as journal:
        query = "SELECT status FROM trials WHERE kernel = ? AND status != 'passed'"
        assert journal.execute(query, [kernel]).fetchall() == [(status,)]


def test_run_goes_on_and_the_slow_sound_kernel_wins(results):
    (table,) = results.glob("*/gemm.csv")
    (row,) = read_table(table, "gemm")
    assert row["kernelName"] == "is_sound_but_slow"
    assert row.time_us > 0
