"""`tune run` and `tune export` for both servers, on scripted timings."""

import csv
import json
from pathlib import Path

import pytest

from tests import stand_in
from tuner.all_consumers import CONSUMERS
from tuner.devices import CARDS
from tuner.ops.moe import Moe
from tuner.tables.answer import first_usable
from tuner.tables.store import Tables
from tuner.triton_moe import configs, consumer, servers

MI300X = CARDS["mi300x"]
NAMES = pytest.mark.parametrize("name", ["vllm-moe", "sglang-moe"])
FLAGS = "--inter-dim 192 --experts 128 --topk 8 --dtype bf16"
QWEN = Moe(
    tokens=48, model_dim=4096, inter_dim=192, experts=128, topk=8, dtype="bf16", preshuffle=False
)


def today(name, problem=QWEN):
    return next(CONSUMERS[name]().defaults(problem, MI300X)).kernel


@pytest.fixture
def race(tune):
    def run(name, *flags, today_us=500, model_dim=4096, tokens=50, faults=None):
        script = stand_in.Script(times_us={today(name): today_us}, faults=faults or {})
        with stand_in.installed(stand_in.in_threads(script)):
            words = f"moe --tokens {tokens} --model-dim {model_dim} {FLAGS} --for {name}"
            done = tune(words, *flags)
        assert done.exit_code == 0, done.output
        table = Path(f"results/gfx942_cu304/moe.{name}.csv")
        return list(csv.DictReader(table.read_text().splitlines()))

    return run


def exported(name, stage=1):
    file_name = CONSUMERS[name].server.file_name(QWEN, MI300X, stage)
    (file,) = Path("export", name).resolve().rglob(file_name)
    return json.loads(file.read_text())


@NAMES
def test_winner_is_exported_for_the_sizes_nearest_to_it(tune, race, name):
    (row,) = race(name)
    assert row["tokens"] == "48"
    assert row["baseline"] == f"triton_moe {today(name)}"
    assert not Path("results/gfx942_cu304/moe.csv").exists()
    done = tune(f"export --to {name}")
    assert done.exit_code == 0, done.output
    server = CONSUMERS[name].server
    ours = configs.configs_of(server, row["kernelName"])
    for stage, config in zip(server.tuned_stages, ours, strict=True):
        keys = [key for key, value in exported(name, stage).items() if value == config]
        assert keys == ["41", "48", "56"]


@NAMES
def test_todays_config_stays_where_it_wins(tune, race, name):
    (row,) = race(name, today_us=120)
    assert row["kernelName"] == today(name)
    done = tune(f"export --to {name}")
    assert "the server's own config is as fast" in done.output
    assert not Path("export").exists()


@NAMES
def test_todays_config_is_the_baseline_of_a_narrowed_search(race, name):
    Path("space.json").write_text('{"block_m": 64, "block_n": 128}')
    (row,) = race(name, "--space", "space.json")
    assert "_64x128x" in row["kernelName"]
    assert row["baseline"] == f"triton_moe {today(name)}"


@NAMES
def test_two_layers_that_share_a_file_are_refused(tune, race, name):
    race(name)
    race(name, model_dim=2048)
    done = tune(f"export --to {name}")
    assert done.exit_code == 1
    assert "two layers would share E=128,N=192" in done.output
    assert "model_dim=2048" in done.output
    assert not Path("export").exists()


def test_row_is_held_back_once_the_servers_kernel_changes(tune, race, monkeypatch):
    race("vllm-moe")
    monkeypatch.setattr(consumer, "kernel_hash", lambda _: "another release")
    done = tune("export --to vllm-moe")
    assert done.exit_code == 1
    assert "has changed since" in done.output


def test_lookup_serves_only_the_nearest_sizes(race):
    race("vllm-moe")
    tables, vllm = Tables(Path("results")), CONSUMERS["vllm-moe"]()
    answers = {size: vllm.lookup(tables, QWEN.resized(size), MI300X) for size in range(1, 100)}
    served = [size for size, found in answers.items() if first_usable(found)[0]]
    assert served == list(range(41, 57))


def test_plain_run_does_not_race_the_servers_kernels(tune):
    script = stand_in.Script(log="checks.log")
    with stand_in.installed(stand_in.in_threads(script)):
        tune(f"moe --tokens 16 --model-dim 4096 {FLAGS} --no-preshuffle")
    assert {kernel.partition("_")[0] for _, _, kernel in script.checks()} == {"triton"}


def test_missing_server_is_named(tune, monkeypatch):
    monkeypatch.setattr(servers, "find_package", lambda _: None)
    with stand_in.installed(stand_in.in_threads(stand_in.Script())):
        done = tune(f"moe --tokens 16 --model-dim 4096 {FLAGS} --for vllm-moe")
    assert done.exit_code == 2
    assert "vLLM is not installed" in done.output


def test_size_whose_shipped_config_uses_tma_is_left_alone():
    layer = Moe(
        tokens=4096, model_dim=7168, inter_dim=256, experts=257, topk=9, dtype="fp8", scale="block"
    )
    reason = CONSUMERS["sglang-moe"]().why_no_table(layer, CARDS["h200"])
    assert "sets USE_TMA" in reason.text
