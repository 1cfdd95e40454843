"""When tuning changes a row, and when it must not. GPUs and compilers are scripted."""

import json
import time
from dataclasses import replace
from pathlib import Path

import pytest

from tests.stand_in import Script, ScriptedBench, ThreadExecutor, installed, pretend_to_compile
from tests.tables.access import choose, put_rows, read_table
from tests.tables.samples import SMALL, WIDE, ours, read, write
from tuner.backends.ck.recipe import CkRecipe
from tuner.build.recipe import Failure
from tuner.devices import CARDS, DEFAULT_TARGET
from tuner.kernels import registry
from tuner.kernels.candidate import Candidate
from tuner.kernels.space import Space
from tuner.measure.trial import Status, Verdict
from tuner.ops.gemm import Gemm

SHAPE = Gemm(M=16, N=512, K=7168, dtype="int8")
TABLE = Path("results/gfx942_cu304/gemm.csv")
TIMES_US = {WIDE: 74, SMALL: 85, "torch": 95}
CARD = {"card": "MI300X"}

pytest_plugins = ["tests.own_cache"]
pytestmark = pytest.mark.usefixtures("own_cache")


@pytest.fixture
def run(tune):
    def run(flags="", bench=ScriptedBench, compiler=pretend_to_compile, **script):
        Path("space.csv").write_text(f"kernelName\n{WIDE}\n{SMALL}\n")
        Path("log").write_text("")
        script = Script(**{"log": "log", "times_us": TIMES_US} | script)
        executor = ThreadExecutor([bench(script, 0)])
        executor.compilers = [compiler]
        with installed(executor):
            shape = "gemm --M 16 --N 512 --K 7168 --dtype int8"
            done = tune(
                f"{shape} --backend ck,vendor --mode exhaustive --space space.csv --json {flags}"
            )
        done.checked = [kernel for *_, kernel in script.checks()]
        done.outcome = json.loads(done.stdout)[0] if done.stdout else None
        return done

    return run


def kernels():
    return [row["kernelName"] for row in read(TABLE)]


def served():
    choice = choose(SHAPE)
    return choice.row and choice.candidate.kernel


def failing_on(kernel, failure):
    candidate = Candidate("ck", kernel)
    family = registry.family_of(SHAPE, DEFAULT_TARGET, candidate)
    ranking = family.rank(SHAPE, DEFAULT_TARGET, Space(kernels=(kernel,)), None)
    splits = (entry.candidate for entry in ranking.entries)
    recipes = [r for c in splits for r in family.recipes(SHAPE, DEFAULT_TARGET, c)]
    doomed = {recipe.digest for recipe in recipes}
    return lambda batch: (
        failure if doomed & {r.digest for r in batch} else pretend_to_compile(batch)
    )


@pytest.mark.parametrize(
    "fault",
    [
        lambda: {"compiler": failing_on(WIDE, Failure("the compiler was killed", lasting=False))},
        lambda: {"compiler": lambda _: Failure("ck/ck.hpp: file not found")},
        lambda: {"faults": {WIDE: "no memory"}},
    ],
    ids=["killed compiler", "broken toolchain", "no memory"],
)
def test_a_row_whose_kernel_could_not_be_timed_stays(run, monkeypatch, fault):
    run()
    before = TABLE.read_bytes()
    monkeypatch.setenv("TUNE_CACHE", "empty")
    done = run(**fault())
    assert (done.outcome["change"], TABLE.read_bytes()) == ("not timed", before)
    assert f"its row is kept, since a time is missing: ck {WIDE}" in done.stderr


@pytest.mark.parametrize(
    "fault",
    [
        lambda: {"faults": {WIDE: "wrong"}},
        lambda: {"compiler": failing_on(WIDE, Failure("error: static assertion failed"))},
    ],
    ids=["wrong result", "does not compile where others do"],
)
def test_a_row_whose_kernel_is_shown_to_be_bad_is_replaced(run, monkeypatch, fault):
    run()
    monkeypatch.setenv("TUNE_CACHE", "empty")
    assert (run(**fault()).outcome["change"], kernels()) == ("replaced", [SMALL])


def test_a_rows_kernel_that_crashes_once_gets_a_second_chance(run):
    class Flaky(ScriptedBench):
        has_failed = False

        def check(self, trial):
            if trial.candidate == Candidate("ck", WIDE) and not self.has_failed:
                self.has_failed = True
                return Verdict(Status.CRASHED)
            return super().check(trial)

    run()
    assert (run(bench=Flaky).outcome["change"], kernels()) == ("kept", [WIDE])


def test_where_no_kernel_at_all_works_the_row_stays(run):
    run()
    assert (run(faults={"GPU 0": "wrong"}).exit_code, kernels()) == (1, [WIDE])


def test_a_row_of_a_backend_that_is_not_installed_stays(run, monkeypatch):
    (family, *_) = registry.families_for(SHAPE, DEFAULT_TARGET, ["triton"])
    (leader,) = family.rank(SHAPE, DEFAULT_TARGET, Space(), 1).entries
    write(TABLE, ours(backend="triton", kernelName=leader.candidate.kernel, card="MI300X"))
    monkeypatch.setattr("tuner.backends.triton.recipe.why_unavailable", lambda: "not installed")
    assert run().outcome["change"] == "not timed"
    assert kernels() == [leader.candidate.kernel]


def test_two_cards_keep_their_own_rows_and_a_card_without_one_borrows_its_siblings(run):
    run()
    assert choose(SHAPE, device=CARDS["mi325x"]).row.card == "MI300X"
    assert run(cards=("mi325x",), times_us={WIDE: 50, SMALL: 40}).exit_code == 0
    assert [(row["card"], row["kernelName"]) for row in read(TABLE)] == [
        ("MI300X", WIDE),
        ("MI325X", SMALL),
    ]
    assert choose(SHAPE, device=CARDS["mi325x"]).candidate.kernel == SMALL
    assert served() == WIDE


def test_a_wrong_kernel_is_named_and_never_races_again_until_its_build_changes(run, monkeypatch):
    done = run(faults={WIDE: "wrong"})
    assert f"ck {WIDE} is refuted: wrong result" in done.stderr
    assert WIDE not in run().checked
    assert kernels() == [SMALL]
    monkeypatch.setattr(CkRecipe, "toolchain", lambda *_: "mended")
    run()
    assert kernels() == [WIDE]


def test_a_larger_row_does_not_bring_a_refuted_kernel_back_to_a_shape(run):
    run("--M 13", faults={WIDE: "wrong"})
    TABLE.unlink()
    run()
    assert choose(SHAPE.resized(14)).candidate.kernel == WIDE
    assert choose(SHAPE.resized(13)).candidate.kernel == "torch"


def test_a_worker_that_is_killed_once_costs_no_candidate(run):
    class KilledOnce(ScriptedBench):
        has_failed = False

        def check(self, trial):
            if trial.candidate == Candidate("ck", WIDE) and not self.has_failed:
                self.has_failed = True
                return Verdict(Status.CRASHED, detail="killed", lasting=False)
            return super().check(trial)

    outcome = run(bench=KilledOnce).outcome
    assert outcome["row"]["split_k"] == "1"
    assert kernels() == [WIDE]
    assert not outcome["row"]["cut_short"]


def test_a_search_that_a_fault_cut_short_says_so_until_it_is_whole(run):
    done = run(faults={WIDE: "no memory"})
    assert done.exit_code == 1
    assert "out of memory" in read(TABLE)[0]["cut_short"]
    assert run().exit_code == 0
    assert "cut_short" not in read(TABLE)[0]


def test_the_baseline_is_what_runs_without_a_row_whatever_the_backend(run):
    row = run("--backend ck", times_us={WIDE: 111, SMALL: 115, "torch": 95}).outcome["row"]
    assert (row["kernelName"], row["baseline"]) == ("torch", "vendor torch")


@pytest.mark.parametrize(("their_us", "winner"), [(20, WIDE), (120, "torch")])
def test_a_row_that_is_written_during_the_race_is_raced_before_it_can_go(run, their_us, winner):
    (theirs,) = read_table(write("theirs.csv", ours(us=20, card="MI300X")), "gemm")

    class Overtaken(ScriptedBench):
        def discover(self, problem, backend):
            put_rows(Path("results"), theirs)
            return []

    run("--backend vendor", Overtaken, times_us={WIDE: their_us, "torch": 100})
    assert kernels() == [winner]


@pytest.mark.parametrize("damage", [{"us": "0.006"}, {"error": "0.9"}, {"kernelName": "a8w8_x"}])
def test_tuning_again_repairs_a_row_that_lookup_refuses(run, damage):
    run()
    write(TABLE, read(TABLE)[0] | damage)
    assert served() is None
    run()
    assert (served(), kernels()) == (WIDE, [WIDE])


def test_of_two_rows_for_a_shape_lookup_takes_the_one_that_merge_keeps(run, tune):
    write(TABLE, ours(kernelName=SMALL, us=90, **CARD), ours(us=80, date="2026-08-25", **CARD))
    tune("merge results -o merged")
    assert served() == read("merged/gfx942_cu304/gemm.csv")[0]["kernelName"] == WIDE
    run()
    assert kernels() == [WIDE]


def test_a_shape_that_is_longer_than_the_budget_ends_after_a_few_runs(run, monkeypatch):
    checked, spent_s, clock = [], [], time.monotonic

    class Slow(ScriptedBench):
        def check(self, trial):
            spent_s.append(0 if trial.candidate in checked else 100)
            checked.append(trial.candidate)
            return super().check(trial)

    monkeypatch.setattr(time, "monotonic", lambda: clock() + sum(spent_s))
    exit_codes = []
    while 0 not in exit_codes and len(exit_codes) < 20:
        spent_s.clear()
        exit_codes.append(run("--budget 590s", Slow).exit_code)
    assert (exit_codes[0], exit_codes[-1], kernels()) == (1, 0, [WIDE])
    # Only the finalists, and the kernel at which each budget ended, are checked again.
    assert len(checked) <= len(set(checked)) + len(exit_codes) + 4


def test_a_save_leaves_comments_tickets_and_unnamed_columns_as_they_were(run):
    TABLE.parent.mkdir(parents=True)
    lines = [
        "Tuned for the March release",
        "ticket,gfx,cu_num,M,N,K,dtype,backend,kernelName,split_k,us,,prod_us,card",
        "# decode shapes first",
        f"#412,gfx942,304,1,512,7168,int8,ck,{SMALL},1,12,see Ana,13,MI300X",
        f'#413,gfx942,304,16,512,7168,int8,ck,{SMALL},1,85,"two\nlines",88,MI300X',
        "# the end",
    ]
    TABLE.write_text("\n".join(lines) + "\n")
    assert run().outcome["change"] == "replaced"
    saved = TABLE.read_text().splitlines()
    assert all(new.startswith(old) for old, new in zip(lines[:4], saved, strict=False))
    assert saved[-1] == lines[-1]
    found = [(r["ticket"], r["column 12"], r["prod_us"]) for r in read_table(TABLE, "gemm")]
    assert found == [("#412", "see Ana", "13"), ("#413", "two\nlines", "")]


def test_a_column_of_the_users_does_not_make_a_row_an_imported_one(run):
    run()
    (row,) = read_table(write(TABLE, read(TABLE)[0] | {"block_m": 16, "kernelId": 7}), "gemm")
    assert not row.is_imported
    assert not replace(row, cells={**row.cells, "_origin": ""}).is_imported
