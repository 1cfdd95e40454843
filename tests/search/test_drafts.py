"""A search screens drafts, but rows come from real builds. GPUs and compilers are scripted."""

from dataclasses import replace
from pathlib import Path

import pytest

from tests.stand_in import Script, ScriptedBench, ThreadExecutor, installed, pretend_to_compile
from tests.tables.samples import SMALL, WIDE, read
from tuner.build.recipe import Failure, recipes_id
from tuner.devices import DEFAULT_TARGET
from tuner.kernels import registry
from tuner.kernels.candidate import Candidate
from tuner.measure.trial import Status, Verdict
from tuner.ops.gemm import Gemm

SHAPE = Gemm(M=16, N=512, K=7168, dtype="int8")

pytest_plugins = ["tests.own_cache"]
pytestmark = pytest.mark.usefixtures("own_cache")


def recipes(kernel):
    candidate = Candidate("ck", kernel)
    family = registry.family_of(SHAPE, DEFAULT_TARGET, candidate)
    return family.recipes(SHAPE, DEFAULT_TARGET, candidate)


class Bench(ScriptedBench):
    """Each of `real` says what a kernel's real build does: it is wrong, or takes another time."""

    def __init__(self, real, drafts_are_wrong):
        super().__init__(Script(times_us={WIDE: 70, SMALL: 80}), 0)
        self._real = {recipes(kernel)[0].digest: real.get(kernel) for kernel in (WIDE, SMALL)}
        self._drafts_are_wrong = drafts_are_wrong

    def check(self, trial):
        draft = "wrong" if self._drafts_are_wrong else None
        if self._real.get(trial.builds[0].digest, draft) == "wrong":
            return Verdict(Status.WRONG, error=1)
        return super().check(trial)

    def sample(self, trial, count):
        verdict, time_us = super().sample(trial, count), self._real.get(trial.builds[0].digest)
        return replace(verdict, samples_us=(time_us,) * count) if time_us else verdict


@pytest.fixture
def run(tune, monkeypatch):
    """Returns the row, and the kernels whose real builds were compiled."""
    monkeypatch.setattr("tuner.backends.ck.family.MIN_DRAFTED_TILE", 0)

    def run(real=None, drafts=""):
        compiled = []

        def compiler(batch):
            compiled.extend(recipe.digest for recipe in batch)
            is_broken = drafts == "do not compile" and batch[0].is_draft
            return Failure("error: planted") if is_broken else pretend_to_compile(batch)

        Path("space.csv").write_text(f"kernelName\n{WIDE}\n{SMALL}\n")
        executor = ThreadExecutor([Bench(real or {}, drafts == "are wrong")])
        executor.compilers = [compiler]
        with installed(executor):
            flags = "--backend ck --mode exhaustive --space space.csv --deterministic"
            done = tune(f"gemm --M 16 --N 512 --K 7168 --dtype int8 {flags}")
        assert done.exit_code == 0, done.output
        (row,) = read(Path("results/gfx942_cu304/gemm.csv"))
        assert row["build"] == recipes_id(recipes(row["kernelName"]))
        return row, {kernel for kernel in (WIDE, SMALL) if recipes(kernel)[0].digest in compiled}

    return run


def test_only_the_winner_is_really_built_and_its_row_has_that_builds_time(run):
    row, built = run({WIDE: 73})
    assert (row["kernelName"], float(row["us"]), built) == (WIDE, 73, {WIDE})


@pytest.mark.parametrize("real", ["wrong", 90])
def test_a_winner_whose_real_build_is_wrong_or_slower_loses(run, real):
    row, built = run({WIDE: real})
    assert (row["kernelName"], built) == (SMALL, {WIDE, SMALL})


@pytest.mark.parametrize("fault", ["do not compile", "are wrong"])
def test_faulty_drafts_cost_no_candidate(run, fault):
    row, _ = run(drafts=fault)
    assert row["kernelName"] == WIDE
