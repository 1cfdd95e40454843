"""`--top`, `--trials` and `--no-save`, on a scripted GPU and without any."""

import csv
import json
import re
from pathlib import Path

import pytest

from tests.stand_in import Script, in_threads, installed
from tuner.devices import DEFAULT_TARGET
from tuner.explore.names import generated_kernels
from tuner.ops.gemm import Gemm

pytest_plugins = ["tests.own_cache"]
pytestmark = pytest.mark.usefixtures("own_cache")

GEMM = "gemm --M 16 --N 512 --K 2048 --dtype int8"
MOE = "moe --tokens 16 --model-dim 512 --inter-dim 256 --experts 8 --topk 2 --dtype fp8"
FAST, CLOSE, SLOW, WRONG = (
    f"a8w8_rowwise_64x16x16x128_16x16_1x1_8x8x1_8x8x1_1x16x1x4_4x4x1_1x1_{schedule}"
    for schedule in ("intrawave_v1", "intrawave_v2", "interwave_v1", "interwave_v2")
)
FOUR = f"{GEMM} --splitK 1 " + " ".join(f"--kernel {name}" for name in (SLOW, WRONG, CLOSE, FAST))
SCRIPT = Script(times_us={FAST: 10, CLOSE: 10.4, SLOW: 20, "torch": 30}, faults={WRONG: "wrong"})


@pytest.fixture
def run(tune):
    def on_scripted_gpu(command, script=SCRIPT, broken=()):
        with installed(in_threads(script, broken)):
            result = tune(command)
        assert result.exit_code == 0, result.output
        return result

    return on_scripted_gpu


def trials():
    return list(csv.DictReader(Path("trials.csv").read_text().splitlines()))


def test_named_kernels_are_ranked_with_their_gaps_and_the_source_of_each_time(run):
    (shape,) = json.loads(run(f"{FOUR} --top 3 --json").stdout)
    top = shape["top"]
    assert [each["kernelName"] for each in top] == [FAST, CLOSE, SLOW]
    assert [each["timed_in"] for each in top] == ["run-off", "run-off", "screening"]
    assert [each["gap"] for each in top] == pytest.approx([0, 0.04, 1], abs=0.02)
    assert top[0]["us"] == float(shape["row"]["us"])


@pytest.mark.parametrize("script", [SCRIPT, Script(cards=())], ids=["timed", "estimated"])
def test_comparison_shows_each_named_kernel_once_at_its_best_split(run, script):
    command = f"{GEMM} --kernel {FAST} --kernel {SLOW} --json --trials trials.csv"
    (shape,) = json.loads(run(command, script).stdout)
    shown = [each["kernelName"] for each in shape["top"] if each["backend"] == "ck"]
    assert sorted(shown) == sorted([FAST, SLOW])
    assert len(trials()) > 10


def test_trials_give_every_candidate_a_time_or_a_cause(run):
    run(f"{FOUR} --trials trials.csv")
    verdicts = {
        row["kernelName"]: (row["verdict"], bool(row["us"]), row["cause"]) for row in trials()
    }
    assert verdicts == {
        FAST: ("winner", True, ""),
        CLOSE: ("lost", True, ""),
        SLOW: ("lost", True, ""),
        "torch": ("lost", True, ""),
        WRONG: ("wrong result", False, "planted"),
    }


@pytest.mark.parametrize("flags", ["", "--no-save", "--json"])
def test_wrong_kernel_is_always_named(run, flags):
    assert re.search(f"{WRONG}.*wrong result", run(f"{FOUR} {flags}").stderr)


def test_stages_of_a_layer_have_their_own_boards_and_a_wrong_one_is_named(run):
    command = f"{MOE} --backend ck --MPerBlock 32 --no-save --trials trials.csv --top 2"
    assert "for stage 2 alone" in run(command).stdout
    winners = {row["stage"]: row["kernelName"] for row in trials() if row["verdict"] == "winner"}
    assert winners.keys() == {"", "1", "2"}
    faulty = Script(faults={winners["2"]: "wrong"})
    assert re.search(f"{winners['2']}.*wrong result", run(command, faulty).stderr)


def test_no_save_changes_no_file_although_its_winner_is_faster(run):
    run(f"{GEMM} --kernel {SLOW}")
    before = {path: path.read_bytes() for path in Path("results").rglob("*") if path.is_file()}
    assert FAST in run(f"{FOUR} --no-save").stdout
    after = {path: path.read_bytes() for path in Path("results").rglob("*") if path.is_file()}
    assert after == before


def test_without_a_gpu_times_are_estimates_and_a_failed_build_has_its_cause(run):
    problem = Gemm(M=16, N=512, K=2048, dtype="int8")
    (kernel,) = generated_kernels(problem, DEFAULT_TARGET, SLOW)
    broken = [kernel.recipe(DEFAULT_TARGET).digest]
    result = run(f"{FOUR} --top 4 --trials trials.csv", Script(cards=()), broken)
    assert "The best 3 by estimate" in result.stdout
    assert "est. us" in result.stdout
    *estimated, failed = trials()
    assert [(row["verdict"], row["us"]) for row in estimated] == [("estimated", "")] * 3
    assert (failed["kernelName"], failed["cause"]) == (SLOW, "error: planted")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--trials results/gfx942_cu304/gemm.csv", "among the tables"),
        ("--trials trials.txt", "ends in .csv"),
        ("--list 3 --top 3", "--list builds nothing"),
        ("--MPerBlock 64,,128", "--MPerBlock is '64,,128'"),
    ],
)
def test_bad_flag_is_refused_before_anything_is_written(tune, flags, message):
    result = tune(f"{GEMM} {flags}")
    assert result.exit_code == 2
    assert message in result.stderr
    assert not Path("results").exists()


@pytest.mark.parametrize("command", [f"{FOUR} --top 4", "run llama-8b --tp 8 --tokens 1,1024"])
def test_output_fits_80_columns_but_for_names_that_are_wider(run, monkeypatch, command):
    monkeypatch.setenv("COLUMNS", "80")
    lines = run(command).stdout.splitlines()
    assert [line for line in lines if len(line) > 80 and len(line.split()) > 1] == []


def test_run_names_the_layers_and_ends_with_totals_the_saving_and_the_next_command(run):
    lines = run("run llama-8b --tp 8 --tokens 1,64 --results tables").stdout.splitlines()
    layers = [line.partition(":")[0] for line in lines if ": gemm " in line]
    assert layers == ["qkv", "o", "gate_up", "down", "lm_head"]
    totals, saving, next_step = lines[-3:]
    assert re.fullmatch(r"10 shapes in \d+ s\. Rows: 10 added\.", totals)
    assert re.match(r"Saving for llama-8b tp8 on MI300X.*: [\d.]+% in decoding", saving)
    assert next_step == "Next: tune report -o report.html --results tables"


def test_run_whose_default_did_not_run_says_to_mend_that_first(tune):
    script = Script(faults={"torch": "no memory"})
    with installed(in_threads(script)):
        result = tune("run llama-8b --tp 8 --tokens 1")
    assert "Next: fix the error that kept the default kernel from running" in result.stdout


def test_predicted_run_claims_no_saving(run):
    output = run("run llama-8b --tp 8 --tokens 1", Script(cards=())).stdout
    assert "Saving" not in output
    assert "which times the kernels" in output
