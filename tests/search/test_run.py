"""Whole runs on stand-in GPUs in this process. Nothing is compiled or launched."""

import errno
import sqlite3
import threading
import time
from collections import Counter
from dataclasses import replace
from pathlib import Path
from unittest import mock

import pytest

from tests.stand_in import Notes, Script, ScriptedBench, ThreadExecutor, in_threads, search_with
from tests.tables.access import read_table, table_path
from tuner.devices import CARDS, DEFAULT_TARGET
from tuner.errors import TuneError
from tuner.files import unwritable, write_atomically
from tuner.kernels import registry
from tuner.kernels.candidate import Candidate
from tuner.kernels.space import Space
from tuner.measure.trial import GpuLostError, SharedGpuError, Status, Verdict
from tuner.ops.gemm import Gemm
from tuner.ops.moe import Moe
from tuner.search import run
from tuner.search.journal import journal_path
from tuner.search.outcome import Change
from tuner.search.request import Mode, Request
from tuner.search.settings import DEFAULTS
from tuner.tables import file, layout

RESULTS = Path("results")
TILE = "a8w8_rowwise_64x16x16x64_16x16_1x1_4x16x1_4x16x1_1x16x1x4_4x4x1_1x1"
KERNELS = [f"{TILE}_{v}" for v in ("intrawave_v1", "intrawave_v2", "interwave_v1", "interwave_v2")]
KERNELS.append(f"{TILE}_intrawave_v3")

pytest_plugins = ["tests.own_cache"]
pytestmark = pytest.mark.usefixtures("own_cache")


def shapes(count):
    return [Gemm(M=2 * n + 1, N=64, K=448, dtype="int8") for n in range(count)]


def tune(executor, count=6, notes=None, **settings):
    request = Request(shapes(count), RESULTS, **{"backends": ("vendor",)} | settings)
    return run.tune(request, executor, notes or Notes())


def rows(card="mi300x"):
    return read_table(table_path(RESULTS, CARDS[card].key, "gemm"), "gemm")


def changes(outcomes):
    return Counter(outcome.change for outcome in outcomes)


class Interrupting(Notes):
    def __init__(self, after):
        super().__init__()
        self.after = after

    def finished(self, outcome):
        super().finished(outcome)
        if len(self.outcomes) == self.after:
            raise KeyboardInterrupt


def interrupt(script, after=3, **settings):
    """Ctrl-C in the race that follows the first `after` shapes, which are taken one at a time."""
    settings["settings"] = replace(DEFAULTS, races_per_gpu=1)
    notes, executor = Interrupting(after), in_threads(replace(script, stalls_above=2 * after))
    with pytest.raises(KeyboardInterrupt):
        tune(executor, 2 * after, notes, **settings)
    return {outcome.problem.M for outcome in notes.outcomes if outcome.row}


def test_a_candidate_that_does_not_compile_costs_only_itself():
    (problem,) = shapes(1)
    family = registry.family_of(problem, DEFAULT_TARGET, Candidate("ck", KERNELS[2]))
    splits = family.rank(problem, DEFAULT_TARGET, Space(kernels=(KERNELS[2],)), None).entries
    recipes = [r for e in splits for r in family.recipes(problem, DEFAULT_TARGET, e.candidate)]
    broken = [recipe.digest for recipe in recipes]
    script = Script(log="log", times_us={KERNELS[2]: 1})
    space = Space(kernels=tuple(KERNELS))
    (outcome,) = tune(
        in_threads(script, broken), 1, backends=("ck",), space=space, mode=Mode.EXHAUSTIVE
    )
    assert {kernel for *_, kernel in script.checks()} == {*KERNELS, "torch"} - {KERNELS[2]}
    assert outcome.rejected[Status.NOT_BUILT] == len(splits)
    assert outcome.row["kernelName"] != KERNELS[2]
    logged = sqlite3.connect(journal_path(RESULTS)).execute(
        "SELECT DISTINCT kernel, detail FROM trials WHERE status = 'did not compile'"
    )
    assert logged.fetchall() == [(KERNELS[2], "error: planted")]


def test_stopped_after_three_of_six_shapes_the_rerun_measures_the_other_three():
    finished = interrupt(Script())
    assert {row.problem.M for row in rows()} == finished
    outcomes = tune(in_threads(script := Script(log="log")))
    assert {size for _, size, _ in script.checks()} == {p.M for p in shapes(6)} - finished
    assert changes(outcomes) == {Change.RESUMED: 3, Change.ADDED: 3}


def test_after_a_complete_run_the_same_command_times_afresh_and_changes_no_row():
    tune(in_threads(Script()))
    before = table_path(RESULTS, DEFAULT_TARGET.key, "gemm").read_bytes()
    assert changes(tune(in_threads(Script(scale=1.01)))) == {Change.KEPT: 6}
    assert table_path(RESULTS, DEFAULT_TARGET.key, "gemm").read_bytes() == before


def test_tuning_under_another_routing_refreshes_the_row_of_the_same_kernel():
    layer = Moe(tokens=4, model_dim=64, inter_dim=64, experts=4, topk=2, dtype="bf16")
    for routing in ("skewed", "uniform"):
        request = Request([replace(layer, routing=routing)], RESULTS, backends=("vendor",))
        (outcome,) = run.tune(request, in_threads(Script(cards=("h100",))), Notes())
    (row,) = read_table(table_path(RESULTS, CARDS["h100"].key, "moe"), "moe")
    assert (outcome.change, row.problem.routing) == (Change.REFRESHED, "uniform")


def test_shapes_finished_under_another_driver_are_timed_again():
    interrupt(Script())
    outcomes = tune(in_threads(Script(driver="stand-in 2")))
    assert changes(outcomes) == {Change.REFRESHED: 3, Change.ADDED: 3}


def test_shapes_finished_with_another_toolchain_are_timed_again(monkeypatch):
    settings = {"backends": ("ck",), "space": Space(kernels=(KERNELS[0],))}
    interrupt(Script(), 1, **settings)
    monkeypatch.setattr("tuner.backends.ck.recipe.CkRecipe.toolchain", lambda *_: "newer")
    outcomes = tune(in_threads(Script()), 2, **settings)
    assert changes(outcomes) == {Change.REFRESHED: 1, Change.ADDED: 1}


def test_a_shape_whose_row_met_a_full_disk_is_timed_again(monkeypatch):
    def full_disk(path, _):
        raise unwritable(path, OSError(errno.ENOSPC, "No space left on device"))

    layout.state_dir(RESULTS)
    with monkeypatch.context() as patch:
        patch.setattr(file, "write_atomically", full_disk)
        with pytest.raises(TuneError, match="No space left"):
            tune(in_threads(Script()))
    assert rows() == []
    assert changes(tune(in_threads(Script()))) == {Change.ADDED: 6}
    assert len(rows()) == 6


def test_shapes_that_finish_soon_after_a_save_share_the_next_one(monkeypatch):
    saves = mock.Mock(wraps=write_atomically)
    layout.state_dir(RESULTS)
    monkeypatch.setattr(file, "write_atomically", saves)
    search_with(monkeypatch, save_interval_s=3600)
    tune(in_threads(Script()), 40)
    assert (len(rows()), saves.call_count) == (40, 2)


def test_the_temporary_file_of_a_killed_writer_is_removed_and_other_files_stay():
    tune(in_threads(Script()), 1)
    folder = RESULTS / DEFAULT_TARGET.folder
    for name in (f".gemm.csv.{'0' * 32}.tmp", ".gemm.csv.mine.tmp"):
        (folder / name).write_text("half")
    tune(in_threads(Script()), 1)
    assert {path.name for path in folder.iterdir()} == {"gemm.csv", ".gemm.csv.mine.tmp"}


def test_a_damaged_journal_is_named_and_the_tables_stay():
    tune(in_threads(Script()))
    journal_path(RESULTS).write_text("not a database" * 100)
    with pytest.raises(TuneError, match=r"journal.*move the file away"):
        tune(in_threads(Script()))
    assert len(rows()) == 6


@pytest.mark.parametrize(
    "damage",
    [
        "UPDATE shapes SET problem = '{\"M\": '",
        "UPDATE shapes SET op = 'gem'",
        "UPDATE shapes SET row = '[1]'",
        "UPDATE shapes SET change = 'x'",
        "UPDATE trials SET samples_us = '[\"x\"]'",
        "UPDATE trials SET samples_us = '[]'",
    ],
)
def test_a_damaged_cell_of_the_journal_is_named_too(damage):
    interrupt(Script())
    with sqlite3.connect(journal_path(RESULTS)) as database:
        database.execute(damage)
    with pytest.raises(TuneError, match=r"journal .* is damaged.*move the file away"):
        tune(in_threads(Script()))


def test_partitions_of_one_card_never_time_at_once():
    script = Script(cards=("gfx942:38",) * 4, log="log")
    benches = [ScriptedBench(script, index) for index in range(4)]
    for index, bench in enumerate(benches):
        bench.card = replace(bench.card, package=f"card {index // 2}")
    tune(ThreadExecutor(benches), 8, notes := Notes())
    assert {gpu for gpu, *_ in script.checks()} == {"GPU 0", "GPU 2"}
    assert "Timing on 2 of 4 partitions" in notes.text


def test_the_budget_does_not_wait_for_a_kernel_and_the_next_run_goes_on():
    outcomes = tune(in_threads(Script(stalls_above=0)), budget_s=0.3)
    assert changes(outcomes) == {Change.LEFT: 6}
    assert changes(tune(in_threads(Script()))) == {Change.ADDED: 6}


def test_every_gpu_takes_shapes_and_a_shape_stays_on_one():
    all_busy = threading.Barrier(4, timeout=30)

    class Waiting(ScriptedBench):
        has_met = False

        def check(self, trial):
            if not self.has_met:
                self.has_met = all_busy.wait() >= 0
            return super().check(trial)

    script = Script(cards=("mi300x",) * 4, log="log")
    space = Space(kernels=tuple(KERNELS))
    tune(ThreadExecutor([Waiting(script, i) for i in range(4)]), 4, backends=("ck",), space=space)
    assert len({(gpu, size) for gpu, size, _ in script.checks()}) == len(rows()) == 4


def test_each_model_of_gpu_fills_its_own_rows():
    script = Script(cards=("mi325x", "mi300x", "mi355x", "mi300x"))
    tune(in_threads(script))
    assert [row["card"] for row in rows()] == ["MI300X", "MI325X"] * 6
    assert [row["card"] for row in rows("mi355x")] == ["MI355X"] * 6


def test_only_the_named_one_of_two_sibling_cards_is_tuned():
    tune(in_threads(Script(cards=("mi300x", "mi300x", "mi325x"))), targets=[CARDS["mi325x"]])
    assert {row["card"] for row in rows()} == {"MI325X"}


class Dying(ScriptedBench):
    def sample(self, trial, count):
        raise GpuLostError("it fell off the bus")


class Crashing(ScriptedBench):
    def sample(self, trial, count):
        return Verdict(Status.CRASHED, detail="memory fault")


@pytest.mark.parametrize("bad", [Dying, Crashing])
def test_a_gpu_that_keeps_failing_is_dropped_and_its_work_moves(bad):
    script = Script(cards=("mi300x",) * 2, check_s=0.005)
    executor = ThreadExecutor([bad(script, 0), ScriptedBench(script, 1)])
    assert changes(tune(executor, 16, notes := Notes())) == {Change.ADDED: 16}
    assert notes.text.count("Dropped GPU 0") == 1


def test_a_shape_that_crashes_everywhere_fails_without_costing_a_gpu():
    script = Script(cards=("mi300x",) * 3)
    outcomes = tune(ThreadExecutor([Crashing(script, i) for i in range(3)]), 6, notes := Notes())
    assert changes(outcomes) == {Change.FAILED: 6}
    assert "Dropped" not in notes.text


def test_losing_the_last_gpu_fails_the_rest_and_keeps_the_run_open():
    finished = interrupt(Script())
    outcomes = tune(ThreadExecutor([Dying(Script(), 0)]))
    assert {o.reason for o in outcomes if o.problem.M not in finished} == {
        "no GPU is left: it fell off the bus"
    }
    assert changes(tune(in_threads(Script()))) == {Change.RESUMED: 3, Change.ADDED: 3}


def test_gpus_that_do_not_start_are_an_error_and_never_a_prediction():
    class Dead:
        @property
        def card(self):
            raise GpuLostError("its worker does not start")

    with pytest.raises(TuneError, match="found no working GPU"):
        tune(ThreadExecutor([Dead()]))
    assert not RESULTS.exists()


def test_races_that_overlap_another_process_are_run_again(monkeypatch):
    search_with(monkeypatch, shared_pause_s=0.01)

    class Disturbed(ScriptedBench):
        """Slow for its first samples, and only the last of them notices."""

        samples = 0

        def sample(self, trial, count):
            self.samples += 1
            time.sleep(0.001)
            if self.samples == 6:
                raise SharedGpuError("another process uses it")
            verdict = super().sample(trial, count)
            slow = tuple(10 * time_us for time_us in verdict.samples_us)
            return replace(verdict, samples_us=slow) if self.samples < 6 else verdict

    tune(ThreadExecutor([Disturbed(Script(times_us={"torch": 20}), 0)]), 6, notes := Notes())
    assert "Discarded timings on GPU 0" in notes.text
    assert len(rows()) == 6
    samples = sqlite3.connect(journal_path(RESULTS)).execute(
        "SELECT max(value) FROM trials, json_each(samples_us)"
    )
    assert samples.fetchone()[0] < 21


def test_a_gpu_that_stays_shared_writes_no_row(monkeypatch):
    search_with(monkeypatch, shared_pause_s=0.001)
    outcomes = tune(in_threads(Script(faults={"GPU 0": "shared"})))
    assert {o.reason for o in outcomes} == {"no GPU is left: another process uses it"}
    assert rows() == []
