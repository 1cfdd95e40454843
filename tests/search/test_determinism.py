"""The same timings give the same table, however the races overlap."""

import random
import time

import pytest

from tests.stand_in import Notes, Script, ScriptedBench, ThreadExecutor, pretend_to_compile
from tuner.ops.gemm import Gemm
from tuner.search import run
from tuner.search.request import Request

SHAPES = [Gemm(M=2**power, N=N, K=2048, dtype="int8") for N in (512, 1024) for power in range(6)]

pytest_plugins = ["tests.own_cache"]
pytestmark = pytest.mark.usefixtures("own_cache")


def tuned(folder, seed, gpus):
    """Tunes with compiles and checks that take random times, and returns what each race found."""
    delays = random.Random(seed)

    class Jittery(ScriptedBench):
        def check(self, trial):
            time.sleep(delays.choice([0, 0, 0.004]))
            return super().check(trial)

    def compiler(batch):
        time.sleep(delays.choice([0, 0.02]))
        return pretend_to_compile(batch)

    executor = ThreadExecutor([Jittery(Script(cards=("mi300x",) * gpus), i) for i in range(gpus)])
    executor.compilers = [compiler] * 3
    outcomes = run.tune(Request(SHAPES, folder, backends=("ck",)), executor, Notes())
    return [(outcome.row.candidate, outcome.timed) for outcome in outcomes]


@pytest.mark.parametrize("gpus", [1, 2])
def test_overlapping_races_time_the_same_kernels_and_pick_the_same_winners(tmp_path, gpus):
    with_an_empty_cache = tuned(tmp_path / "first", 1, gpus)
    assert tuned(tmp_path / "second", 2, gpus) == with_an_empty_cache
