import json
from dataclasses import replace
from pathlib import Path

import pytest

from tests.stand_in import Script, in_threads, installed
from tests.tables.access import put_rows, read_table, table_path
from tests.tables.samples import contents, ours, write
from tuner.devices import CARDS
from tuner.nightly.config import read_config
from tuner.shapes.sources import load_shapes
from tuner.tables.layout import DISPATCH
from tuner.tables.row import RowStatus
from tuner.tables.store import Tables
from tuner.tables.verification import Verification, record_verification

TILE = "a8w8_rowwise_64x16x16x64_16x16_1x1_4x16x1_4x16x1_1x16x1x4_4x4x1_1x1"
FIRST, SECOND = f"{TILE}_intrawave_v1", f"{TILE}_interwave_v1"
CONFIG = 'results = "tables"\nbackends = ["vendor"]\n[[shapes]]\nfile = "list.csv"\n'
CK_CONFIG = CONFIG.replace('["vendor"]', '["ck"]\nspace = "space.csv"\nmode = "exhaustive"')
TABLE = table_path(Path("team/tables"), CARDS["mi300x"].key, "gemm")

pytest_plugins = ["tests.own_cache"]
pytestmark = pytest.mark.usefixtures("own_cache")


@pytest.fixture
def night(tune):
    """Runs a config in a folder of its own, on a list of sizes and their calls."""
    Path("team").mkdir()
    Path("team/space.csv").write_text(f"kernelName\n{FIRST}\n{SECOND}\n")

    def run(*flags, calls=((1, 1), (3, 1)), config=CONFIG, **script):
        lines = (f"{size},64,16,int8,{count}\n" for size, count in calls)
        Path("team/list.csv").write_text("M,N,K,dtype,calls\n" + "".join(lines))
        Path("team/nightly.toml").write_text(config)
        with installed(in_threads(Script(**{"times_us": {"torch": 200}} | script))):
            return tune("nightly team/nightly.toml", *flags)

    return run


def summary(done):
    (section,) = json.loads(done.stdout)
    return section


def test_a_second_night_times_nothing_and_changes_nothing(night):
    assert "2 added" in night().stdout
    before = TABLE.read_bytes()
    done = night(log="log")
    assert (done.exit_code, done.stdout) == (0, "MI300X (gfx942_cu304): 2 current.\n")
    assert (Script(log="log").checks(), TABLE.read_bytes()) == ([], before)


def test_missing_shapes_go_first_by_their_cost_and_then_stale_rows(night):
    night(calls=[(1, 500), (3, 900)])
    calls = [(1, 500), (3, 900), (5, 1), (7, 60), (9, 3)]
    left = summary(night("--json", "--budget", "0.001s", calls=calls, driver="newer"))["rows"]
    assert [row["shape"].split()[1] for row in left] == ["M=7", "M=9", "M=5", "M=3", "M=1"]
    night(calls=calls, driver="newer")
    assert {row["driver"] for row in read_table(TABLE, "gemm")} == {"newer"}


def test_a_new_compiler_has_its_rows_timed_again(night, monkeypatch):
    night(config=CK_CONFIG)
    assert "2 current" in night(config=CK_CONFIG).stdout
    monkeypatch.setattr("tuner.backends.ck.recipe.CkRecipe.toolchain", lambda *_: "newer")
    done = night(config=CK_CONFIG)
    assert "the compiler or CK changed: 2" in done.stderr
    assert {row["toolchain"] for row in read_table(TABLE, "gemm")} == {"newer"}


@pytest.mark.parametrize(("second_us", "winner"), [(99, FIRST), (90, SECOND)])
def test_a_row_is_replaced_only_for_a_gain_above_noise(night, second_us, winner):
    night(config=CK_CONFIG, times_us={FIRST: 100, SECOND: 120, "torch": 200})
    night("--all", config=CK_CONFIG, times_us={FIRST: 100, SECOND: second_us, "torch": 200})
    assert {row["kernelName"] for row in read_table(TABLE, "gemm")} == {winner}


def test_a_night_redoes_the_rows_of_a_narrower_search_and_no_others(night):
    night()
    assert "its search was narrower: 2" in night(config=CK_CONFIG).stderr
    assert {row["backend"] for row in read_table(TABLE, "gemm")} == {"ck"}
    assert "2 current" in night(config=CK_CONFIG).stdout
    assert "2 current" in night().stdout


def test_a_night_for_another_consumer_leaves_dispatchs_rows_missing(night):
    night(config='for = "aiter"\n' + CK_CONFIG)
    assert "no usable row: 2" in night(config=CK_CONFIG).stderr


def test_a_night_that_was_cut_short_fails_and_the_next_redoes_its_rows(night):
    assert night(config=CK_CONFIG, faults={FIRST: "no memory"}).exit_code == 1
    done = night(config=CK_CONFIG)
    assert done.exit_code == 0
    assert "a fault cut its search short: 2" in done.stderr


def test_a_row_that_verification_found_slow_meets_its_baseline_again_without_a_search(night):
    night(config=CK_CONFIG)
    row = read_table(TABLE, "gemm")[0]
    slow = Verification(row, RowStatus.SLOW)
    record_verification(Tables(Path("team/tables")), DISPATCH, CARDS["mi300x"], [slow])
    night(config=CK_CONFIG, log="log")
    assert {kernel for *_, kernel in Script(log="log").checks()} == {row["kernelName"], "torch"}
    assert "2 current" in night(config=CK_CONFIG).stdout


def test_two_cards_share_a_folder_and_each_night_times_its_own_rows(night):
    night()
    done = night(cards=("mi325x",))
    assert done.exit_code == 0
    assert "never timed on this card: 2" in done.stderr
    plans = json.loads(night("--dry-run", "--json").stdout)
    assert [(plan["title"].split()[0], plan["current"]) for plan in plans] == [
        ("MI300X", 2),
        ("MI325X", 2),
    ]


def test_a_dry_run_passes_over_the_tables_of_a_gpu_that_we_do_not_know(night):
    write("team/tables/gfx1250_cu256/gemm.csv", ours(gfx="gfx1250", cu_num=256))
    assert night("--dry-run").exit_code == 0


def test_a_deterministic_night_does_not_take_other_rows_as_current(night):
    night()
    row = read_table(TABLE, "gemm")[0]
    put_rows(Path("team/tables"), replace(row, cells=row.cells | {"deterministic": "0"}))
    assert "1 to time" in night(config="deterministic = true\n" + CONFIG).stderr


def test_a_row_that_got_slower_is_reported(night):
    night()
    done = night("--json", "--summary", "summary.md", driver="newer", scale=1.2)
    assert (done.exit_code, summary(done)["slower"]) == (1, 2)
    assert summary(done)["rows"][0]["change"] == pytest.approx(0.2, abs=0.01)
    assert "| slower | gemm M=" in Path("summary.md").read_text()


def test_no_gpu_is_a_failure_and_nothing_is_predicted(night):
    for done in (night(cards=()), night("--target", "mi355x")):
        assert done.exit_code == 2
        assert "timing kernels needs" in done.stderr
    assert not Path("team/tables").exists()


def test_what_the_budget_leaves_is_listed(night):
    done = night("--json", "--budget", "0.2s", stalls_above=0)
    assert (done.exit_code, summary(done)["left"]) == (0, 2)
    assert [row["shape"].split()[1] for row in summary(done)["rows"]] == ["M=3", "M=1"]


def test_a_shape_that_a_gpu_cannot_run_fails_alone_unless_its_targets_exclude_it(night):
    Path("team/fp4.csv").write_text("M,N,K,dtype\n1,256,256,fp4\n")
    config = CONFIG + '[[shapes]]\nfile = "fp4.csv"\n'
    done = night("--json", config=config)
    assert (done.exit_code, summary(done)["added"], summary(done)["failed"]) == (1, 2, 1)
    assert night(config=config + 'targets = "mi355x"').exit_code == 0


def test_a_dry_run_lists_the_work_in_order_without_a_gpu_and_changes_nothing(night):
    night(calls=[(1, 1)])
    before = contents(Path("team/tables"))
    done = night("--dry-run", "--json", calls=[(1, 1), (3, 1), (5, 9)], cards=(), log="log")
    assert (done.exit_code, summary(done)["current"]) == (0, 1)
    assert [row["shape"].split()[1] for row in summary(done)["rows"]] == ["M=5", "M=3"]
    assert (Script(log="log").checks(), contents(Path("team/tables"))) == ([], before)


def test_a_list_of_tp_plans_the_shapes_of_each(night):
    def planned(tp):
        config = f'[[models]]\nname = "llama-8b"\ntokens = 16\ntp = {tp}'
        return {
            row["shape"] for row in summary(night("--dry-run", "--json", config=config))["rows"]
        }

    assert planned([4, 8]) == planned(4) | planned(8) != planned(8)


def test_a_night_for_aiter_leaves_out_what_aiter_has_no_table_for(night):
    Path("team/norm.csv").write_text("op,M,N,dtype\nnorm,1,64,bf16\n")
    config = 'for = "aiter"\n' + CK_CONFIG + '[[shapes]]\nfile = "norm.csv"\n'
    done = night("--json", config=config)
    assert (done.exit_code, summary(done)["added"]) == (0, 2)
    assert "Left out 1: AITER has no table for this op" in done.stderr


def test_the_example_names_all_of_deepseek_v3():
    (source,) = read_config(Path(__file__).parents[2] / "examples/nightly.toml").sources
    problems = [shape.problem for shape in load_shapes([source.location], source.options)]
    assert {problem.op for problem in problems} == {"gemm", "moe"}
    assert (2112, 7168) in {(p.N, p.K) for p in problems if p.op == "gemm"}


def test_a_checkpoint_beside_the_config_comes_before_the_built_in_model_of_its_name():
    Path("team/llama-8b").mkdir(parents=True)
    Path("team/llama-8b/config.json").touch()
    Path("team/nightly.toml").write_text('models = ["llama-8b", "llama-70b"]')
    locations = [source.location for source in read_config(Path("team/nightly.toml")).sources]
    assert locations == [str(Path("team/llama-8b").absolute()), "llama-70b"]


def test_short_and_long_spellings_of_a_config_agree():
    Path("a.toml").write_text('\ufeffBudget = 90\ntargets = "MI300X"\nmodels = ["llama-8b"]')
    Path("b.toml").write_text('budget="1m30s"\ntargets=["mi300x"]\n[[models]]\nname="llama-8b"')
    short, long = read_config(Path("a.toml")), read_config(Path("b.toml"))
    assert (short.budget, short.targets) == (long.budget, long.targets) == (90, (CARDS["mi300x"],))
    assert short.sources[0].location == long.sources[0].location


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ("budget = 4h", "not valid TOML"),
        ('budget = "4h"', "names no shapes"),
        ('buget = "4h"', "unknown key 'buget'; use budget"),
        ('budget = "soon"\n' + CONFIG, "budget is 'soon'; use a time"),
        ('mode = "predict"\n' + CONFIG, "use one of guided, exhaustive"),
        ('targets = ["mi300"]\n' + CONFIG, "nightly.toml: unknown target 'mi300'"),
        (CONFIG + 'budget = "4h"', "move it to the file's top"),
        (CONFIG + "tp = 0", "[[shapes]] number 1: tp is '0'"),
        (CONFIG + "tp = 4\nTP = 8", "'TP' sets tp a second time"),
        ("[[models]]\ntp = 8", "has no name"),
        ("models = [1]", "write each as a [[models]] table"),
        ('models = ["lama"]', "[[models]] number 1: cannot read"),
    ],
)
def test_a_faulty_config_is_refused_with_its_place(night, config, message):
    done = night(config=config)
    assert done.exit_code == 2
    assert message in done.stderr


@pytest.mark.slow
@pytest.mark.parametrize("card", ["mi300x", "mi355x"])
def test_every_op_of_a_model_is_tuned_and_then_passes_check_and_coverage(night, tune, card):
    model = (
        'name = "mixtral-8x7b"\ntp = 8\ntokens = [16]\nops = ["gemm", "moe", "norm", "attention"]'
    )
    config = (
        f'results = "tables"\nbackends = ["ck", "triton"]\n[[models]]\n{model}\ndtype = "fp8"\n'
    )
    done = night(config=config, cards=(card,))
    assert done.exit_code == 0, done.output
    folder = Path("team/tables", CARDS[card].folder)
    written = {path.name for path in folder.iterdir()}
    assert written >= {f"{op}.csv" for op in ("gemm", "moe", "norm", "attention")}
    assert "current" in night(config=config, cards=(card,)).stdout
    assert tune("check team/tables").exit_code == 0
    flags = f"--tp 8 --tokens 16 --dtype fp8 --ops gemm,moe,norm,attention --target {card}"
    assert tune(f"coverage mixtral-8x7b {flags} --results team/tables").exit_code == 0
