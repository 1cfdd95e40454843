"""The rival and the exportable table, with scripted families and scripted GPUs."""

import json
import time
from pathlib import Path

import pytest

from tests.search.plugins import library
from tests.stand_in import Script, ScriptedBench, ThreadExecutor, installed
from tests.tables.samples import ours, read, write
from tuner import paths
from tuner.devices import DEFAULT_TARGET
from tuner.kernels import registry
from tuner.kernels.candidate import Candidate
from tuner.measure.trial import GpuLostError
from tuner.ops.gemm import Gemm
from tuner.search import driver, plan, race
from tuner.tables.lookup import Tables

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


def test_aiters_own_kernel_wins_the_exportable_table_and_never_the_dispatched_one(run):
    (outcome,) = json.loads(run(f"{GEMM} --backend vendor,aiter --json").stdout)
    ((main,), (export,)) = read(MAIN), read(EXPORTABLE)
    assert (main["kernelName"], export["kernelName"]) == ("torch", "asm_3")
    assert main["aiter_us"] == export["aiter_us"] == outcome["exportable"]["aiter_us"]
    gains = outcome["aiter"]["gain"], outcome["aiter"]["exportable_gain"]
    assert gains == pytest.approx((0.75, 1.5), rel=0.01)


def test_the_winners_table_shows_aiters_time_and_both_gains(run):
    header, _, line = run(f"{GEMM} --backend vendor,aiter").stdout.splitlines()[1:4]
    assert "AITER us   vs AITER   export vs AITER" in header
    assert line.split()[-4:] == ["30.0", "0.75x", "1.50x", "added"]


class Unbuildable(ScriptedBench):
    def prepare(self, problem, backend, place):
        return "ninja: build stopped" if place == 0 else None


@pytest.mark.parametrize(
    ("flags", "options", "why"),
    [
        ("--backend vendor", {}, "--backend leaves it out"),
        ("--backend vendor,aiter --dtype fp16", {}, "it has no table for these types"),
        ("--backend vendor,aiter", {"bench": Unbuildable}, "ninja: build stopped"),
        ("--backend vendor,aiter", {"faults": {"public_op": "wrong"}}, "wrong result: planted"),
    ],
)
def test_an_aiter_that_did_not_run_is_named_with_the_reason(run, monkeypatch, flags, options, why):
    monkeypatch.setattr(paths, "aiter_root", Path)
    done = run(f"{GEMM} {flags}", **options)
    assert (done.exit_code, f"AITER did not run: {why}" in done.stdout) == (0, True)
    assert ("public_op" in done.checked) == ("faults" in options)


def test_an_aiter_that_is_not_installed_is_said_to_be(run, monkeypatch):
    monkeypatch.setattr(paths, "aiter_root", lambda: None)
    assert "AITER did not run: it is not installed" in run(f"{GEMM} --backend vendor").stdout
    assert "AITER" not in run(f"{GEMM} --backend vendor", cards=("h100",)).stdout


def test_a_kept_row_takes_aiters_time_from_the_last_race(run):
    for aiter_us, change in ((90, "added"), (91, "kept"), (30, "refreshed")):
        times_us = {"torch": 60, "public_op": aiter_us}
        assert change in run(f"{GEMM} --backend vendor,aiter", times_us=times_us).stdout
    assert float(read(MAIN)[0]["aiter_us"]) == pytest.approx(30, rel=0.01)


def is_exportable(kernel):
    family = registry.find_family(SHAPE, DEFAULT_TARGET, Candidate("ck", kernel))
    return bool(family) and any(
        family.is_exportable(SHAPE, Candidate("ck", kernel, split)) for split in (1, 2)
    )


def test_for_aiter_times_only_what_can_be_exported_and_a_few_dozen_at_most(run):
    done = run(f"{GEMM} --for aiter")
    ck = [kernel for kernel in done.checked if kernel.startswith("a8w8")]
    assembly = [kernel for kernel in done.checked if kernel.startswith("asm_")]
    assert set(done.checked) == {*ck, *assembly, "torch", "public_op"}
    assert len(ck) >= 3
    assert all(map(is_exportable, ck))
    assert 8 <= len(assembly) <= len(done.checked) <= 36
    assert f"Table: {EXPORTABLE}" in done.stdout
    assert not MAIN.exists()


def test_one_function_decides_what_is_exportable(run, monkeypatch):
    usual = plan.is_exportable
    monkeypatch.setattr(plan, "is_exportable", lambda *a: usual(*a) and a[-1].kernel != "asm_3")
    done = run(f"{GEMM} --backend aiter")
    assert (done.exit_code, "asm_3" in done.checked) == (0, False)


def test_a_layer_that_only_aiter_runs_is_tuned_by_stages_resumed_and_kept_current(run, monkeypatch):
    class LostAtTheSecond(ScriptedBench):
        def check(self, trial):
            if trial.problem.size > 16:
                raise GpuLostError("it fell off the bus")
            return super().check(trial)

    monkeypatch.setattr(driver, "RACES_PER_GPU", 1)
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


def imported(kernel, backend):
    return ours(backend=backend, kernelName=kernel, us=15, kernelId=1, owner="ana")


def dispatched():
    with library.registered():
        choice = Tables(Path("results"), DEFAULT_TARGET).choose(SHAPE)
    return choice.candidate.kernel, choice.tier.is_measured


@pytest.mark.parametrize("row", [imported("_ZN5aiter", "asm"), imported("asm_3", "aiter")])
def test_an_imported_row_that_we_did_not_beat_stays_and_dispatch_takes_our_spare(run, row):
    write(MAIN, row)
    assert "added" in run(f"{GEMM} --backend vendor,aiter").stdout
    assert "kept" in run(f"{GEMM} --backend vendor,aiter").stdout
    found = [(r["kernelName"], r["us"][:2], r["_tag"]) for r in read(MAIN)]
    assert found[0] == (row["kernelName"], "15", "")
    assert [(kernel, tag) for kernel, _, tag in found[1:]] == [("torch", "dispatch")]
    assert dispatched() == ("torch", True)


def test_an_imported_row_that_we_beat_in_the_same_rounds_is_replaced(run):
    write(MAIN, imported("asm_99", "aiter"))
    run(f"{GEMM} --backend vendor,aiter")
    assert [(row["kernelName"], row["owner"]) for row in read(MAIN)] == [("torch", "ana")]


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

    monkeypatch.setattr(race, "SLOW_PREPARATION_S", 0)
    done = run(f"{GEMM} --backend aiter --budget 1.5s", Building)
    assert "Rival is building its modules" in done.stderr
    assert ("1 of 1 left" in done.stderr, Path("built").exists()) == (True, True)
