"""A run's opening builds are queued before its races ask for them."""

import threading

import pytest

from tests.stand_in import Notes, Script, ScriptedBench, ThreadExecutor, pretend_to_compile
from tuner.devices import DEFAULT_TARGET
from tuner.ops.gemm import Gemm
from tuner.ops.moe import Moe
from tuner.search import plan, planning, run
from tuner.search.request import Request

EXPERTS = Moe(tokens=64, model_dim=2048, inter_dim=256, experts=8, topk=2, dtype="bf16")

pytest_plugins = ["tests.own_cache"]
pytestmark = pytest.mark.usefixtures("own_cache")


def planned_for(request):
    """Returns the digests of each shape's opening builds."""
    tasks, _ = plan.validate(request, DEFAULT_TARGET, Notes(), plan.Action.TUNE)
    openings = (planning.expected_builds(task, DEFAULT_TARGET, request).opening for task in tasks)
    return [{recipe.digest for recipe in opening} for opening in openings]


@pytest.mark.parametrize("shape", [Gemm(M=2048, N=4096, K=2048, dtype="fp8"), EXPERTS], ids=str)
def test_every_planned_build_is_one_that_the_race_times(tmp_path, shape):
    checked = set()

    class Bench(ScriptedBench):
        def check(self, trial):
            checked.update(build.digest for build in trial.builds)
            return super().check(trial)

    request = Request([shape], tmp_path, backends=("ck",))
    run.tune(request, ThreadExecutor([Bench(Script(), 0)]), Notes())
    (planned,) = planned_for(request)
    assert len(planned) >= 4
    assert planned <= checked


def test_the_last_shapes_opening_is_compiled_while_the_gpu_is_busy_with_the_first(tmp_path):
    shapes = [Gemm(M=M, N=1024, K=2048, dtype="int8") for M in (1024, 512, 256, 128, 1)]
    request = Request(shapes, tmp_path, backends=("ck",))
    awaited, all_compiled, waits = set().union(*planned_for(request)), threading.Event(), []

    def compiler(batch):
        awaited.difference_update(recipe.digest for recipe in batch)
        if not awaited:
            all_compiled.set()
        return pretend_to_compile(batch)

    class Bench(ScriptedBench):
        def check(self, trial):
            if trial.builds and not waits:
                waits.append(all_compiled.wait(60))
            return super().check(trial)

    executor = ThreadExecutor([Bench(Script(), 0)])
    executor.compilers = [compiler]
    run.tune(request, executor, Notes())
    assert waits == [True]
