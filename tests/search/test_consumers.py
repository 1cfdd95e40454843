"""Races for several consumers, with scripted families in AITER's place and scripted GPUs."""

import json
import re
import shutil
import time
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import pytest

from tests.search.plugins import library
from tests.stand_in import Script, ScriptedBench, ThreadExecutor, installed, search_with
from tests.tables.access import choose
from tests.tables.samples import WIDE, ours, read, write
from tuner.aiter.consumer import Aiter, can_build
from tuner.all_consumers import CONSUMERS
from tuner.devices import DEFAULT_TARGET
from tuner.errors import Reason
from tuner.kernels import registry
from tuner.kernels.candidate import Candidate
from tuner.measure.trial import GpuLostError
from tuner.ops.gemm import Gemm
from tuner.search.race import Race
from tuner.tables.answer import Tier

SHAPE = Gemm(M=16, N=512, K=7168, dtype="int8")
GEMM = "gemm --M 16 --N 512 --K 7168 --dtype int8"
GPT_OSS = (
    "moe --tokens 16 --model-dim 3072 --inter-dim 512 --experts 128 --topk 4 --dtype bf16 "
    "--weight-dtype fp4 --activation swiglu --target mi355x"
)
MAIN, EXPORTABLE = (
    Path("results/gfx942_cu304/gemm.csv"),
    Path("results/gfx942_cu304/gemm.aiter.csv"),
)
TIMES_US = {"torch": 40, "public_op": 30, "asm_3": 20}

pytest_plugins = ["tests.own_cache"]
pytestmark = pytest.mark.usefixtures("own_cache")


@dataclass(frozen=True)
class Picky(Aiter):
    name = "picky"

    def why_refuses(self, family, problem, device, candidate):
        return Reason("picky", "it is odd") if candidate.kernel == "asm_3" else None


@pytest.fixture
def run(tune):
    """Runs a command, and gives its result with the kernels that were checked."""

    def run(command, bench=ScriptedBench, **script):
        Path("log").write_text("")
        script = Script(**{"log": "log", "times_us": TIMES_US} | script)
        with library.registered(), installed(ThreadExecutor([bench(script, 0)])):
            done = tune(command)
        done.checked = list(dict.fromkeys(kernel for *_, kernel in script.checks()))
        return done

    return run


def test_each_consumer_gets_its_own_winner_and_baseline_from_shared_timings(run):
    done = run(f"{GEMM} --backend vendor,aiter --json")
    (outcome,) = json.loads(done.stdout)
    ((main,), (export,)) = read(MAIN), read(EXPORTABLE)
    assert (main["kernelName"], main["baseline"]) == ("torch", "vendor torch")
    assert (export["kernelName"], export["baseline"]) == ("asm_3", "aiter public_op")
    assert outcome["others"]["aiter"]["gain"] == pytest.approx(1.5, rel=0.01)


def test_the_winners_of_each_table_are_shown_beside_their_default(run):
    shown = run(f"{GEMM} --backend vendor,aiter").stdout
    assert "on MI300X, for aiter" in shown
    assert re.search(r"asm_3 .* 30.0 +1.50x", shown)


class Unbuildable(ScriptedBench):
    def prepare(self, problem, backend, place):
        return "ninja: build stopped" if place == 0 else None


@pytest.mark.parametrize(
    ("options", "why"),
    [
        ({"bench": Unbuildable}, "ninja: build stopped"),
        ({"faults": {"public_op": "wrong"}}, "wrong result: planted"),
    ],
)
def test_a_default_that_did_not_run_is_named_with_the_reason(run, options, why):
    done = run(f"{GEMM} --for aiter --backend aiter", **options)
    assert f"The default did not run: {why}" in done.stdout
    assert not read(EXPORTABLE)[0]["baseline_us"]


def test_a_baseline_that_runs_out_of_memory_leaves_the_row_as_it_was(run):
    run(f"{GEMM} --for aiter --backend aiter")
    before = EXPORTABLE.read_bytes()
    done = run(f"{GEMM} --for aiter --backend aiter", faults={"public_op": "no memory"})
    assert "its baseline did not run" in done.stderr
    assert EXPORTABLE.read_bytes() == before


def test_a_kept_row_takes_its_baseline_from_the_last_race(run):
    for aiter_us, change in ((90, "added"), (91, "kept"), (30, "refreshed")):
        times_us = {"asm_3": 20, "public_op": aiter_us}
        assert change in run(f"{GEMM} --for aiter --backend aiter", times_us=times_us).stdout
    assert float(read(EXPORTABLE)[0]["baseline_us"]) == pytest.approx(30, rel=0.01)


def is_exportable(kernel):
    family = registry.find_family(SHAPE, DEFAULT_TARGET, Candidate("ck", kernel))
    return any(can_build(family, SHAPE, Candidate("ck", kernel, split)) for split in (1, 2))


def test_for_aiter_times_only_what_can_be_exported_and_writes_no_other_table(run):
    done = run(f"{GEMM} --for aiter")
    ck = [kernel for kernel in done.checked if kernel.startswith("a8w8")]
    assembly = [kernel for kernel in done.checked if kernel.startswith("asm_")]
    assert set(done.checked) == {*ck, *assembly, "public_op"}
    assert len(ck) >= 3
    assert all(map(is_exportable, ck))
    assert 8 <= len(assembly) <= len(done.checked) <= 36
    assert f"Table: {EXPORTABLE}" in done.stdout
    assert not MAIN.exists()


def test_a_new_consumer_needs_only_a_class_and_a_line_to_be_tuned_merged_and_diffed(run, tune):
    with mock.patch.dict(CONSUMERS, picky=Picky):
        done = run(f"{GEMM} --for picky --backend aiter")
        assert "asm_3" not in done.checked
        shutil.copytree("results", "earlier")
        run(f"{GEMM} --for picky --backend aiter", scale=2)
        assert tune("merge earlier -o results").exit_code == 0
        assert [path.name for path in MAIN.parent.glob("*.csv")] == ["gemm.picky.csv"]
        assert tune("diff earlier results --fail-on-regression 3%").exit_code == 1


def test_a_plain_run_refutes_a_build_in_the_table_of_a_consumer_that_it_does_not_tune(run):
    Path("space.csv").write_text(f"kernelName\n{WIDE}\n")
    run(f"{GEMM} --for aiter --backend ck --space space.csv")
    assert read(EXPORTABLE)[0]["kernelName"] == WIDE
    run(f"{GEMM} --backend ck --space space.csv", faults={WIDE: "wrong"})
    assert not EXPORTABLE.exists()


def test_a_layer_that_only_aiter_runs_is_tuned_by_stages_resumed_and_kept_current(run, monkeypatch):
    class LostAtTheSecond(ScriptedBench):
        def check(self, trial):
            if trial.problem.size > 16:
                raise GpuLostError("it fell off the bus")
            return super().check(trial)

    def run_after_the_first(race, run_race=Race.run):
        while race._problem.size > 16 and not table.exists():
            time.sleep(0.01)
        return run_race(race)

    monkeypatch.setattr(Race, "run", run_after_the_first)
    script = {"cards": ("mi355x",), "times_us": {"asm_1": 5, "asm_1+asm_1": 90}}
    table = Path("results/gfx950_cu256/moe.aiter.csv")
    command = f"{GPT_OSS} --backend aiter --tokens 16,32 --json"
    assert run(command, LostAtTheSecond, **script).exit_code == 1
    outcomes = json.loads(run(command, **script).stdout)
    assert [(o["change"], o["table"]) for o in outcomes] == [
        ("resumed", str(table)),
        ("added", str(table)),
    ]
    assert [row["kernelName"] for row in read(table)] == ["asm_1+asm_1"] * 2
    assert [path.name for path in table.parent.iterdir()] == [table.name]
    config = f'backends = ["aiter"]\n[[shapes]]\nfile = "{table}"'
    Path("nightly.toml").write_text(config)
    assert "2 current" in run("nightly nightly.toml", **script).stdout
    assert "nothing predicts" in run(f"{GPT_OSS} --backend aiter --mode predict").stderr


def test_an_imported_row_that_dispatch_cannot_run_stays_beside_our_own(run):
    write(MAIN, ours(backend="asm", kernelName="_ZN5aiter", us=15, kernelId=1, owner="ana"))
    assert "added" in run(f"{GEMM} --backend vendor").stdout
    assert "kept" in run(f"{GEMM} --backend vendor").stdout
    found = [(row["kernelName"], row["card"], row["owner"]) for row in read(MAIN)]
    assert found == [("_ZN5aiter", "", "ana"), ("torch", "MI300X", "")]
    assert choose(SHAPE).tier is Tier.EXACT


def test_an_exportable_row_of_aiters_stays_when_aiter_is_left_out(run):
    run(f"{GEMM} --backend aiter")
    before = EXPORTABLE.read_bytes()
    done = run(f"{GEMM} --backend ck")
    assert (EXPORTABLE.read_bytes(), "asm_3" in done.checked) == (before, False)


def test_a_kernel_that_aiter_discovers_races_too(run):
    class Discovering(ScriptedBench):
        def discover(self, problem, backend):
            return [Candidate("aiter", "asm_found")] * (backend == "aiter")

    run(f"{GEMM} --backend aiter", Discovering, times_us={"asm_found": 12})
    assert read(EXPORTABLE)[0]["kernelName"] == "asm_found"


def test_a_long_build_is_announced_and_the_budget_does_not_cut_it_short(run, monkeypatch):
    class Building(ScriptedBench):
        def prepare(self, problem, backend, place):
            time.sleep(2)
            Path("built").touch()

    search_with(monkeypatch, slow_preparation_s=0)
    done = run(f"{GEMM} --backend aiter --budget 1.5s", Building)
    assert "is building its modules" in done.stderr
    assert ("1 of 1 left" in done.stderr, Path("built").exists()) == (True, True)
