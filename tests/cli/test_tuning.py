import csv
import functools
import importlib
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tuner import paths, settings
from tuner.executors import local
from tuner.executors.process import Worker

SHAPE = "gemm --M 16 --N 64 --K 256 --dtype int8"
SMALL = {"threads": 64, "block_m": 16, "block_n": 16, "block_k": 64, "pipeline": 1, "split_k": 1}


@pytest.fixture(autouse=True)
def _no_gpu(monkeypatch):
    monkeypatch.setattr(local, "has_gpu", lambda: False)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--M 0", "--M is '0'; use a whole number"),
        ("--N -4", "--N is '-4'"),
        ("--K 4294967296", "--K is '4294967296'"),
        ("--M 1,,2", "--M is ''"),
        ("--dtype int3", "--dtype is 'int3'; use one of int8"),
        ("--dtype bf16 --scale block", "bf16 cannot take scale 'block'"),
        ("--dtype fp4", "gfx942 has no fp4"),
        ("--dtype fp8 --scale block --K 200", "pad it to 256"),
        ("--target mi9000", "unknown target 'mi9000'"),
        ("--backend cutlass", "unknown backend 'cutlass'"),
        ("--budget soon", "use a time such as"),
        ("--M 1000000 --N 1000000", "MI300X has 192 GiB"),
        ("--results /proc/results", "cannot write to /proc/results"),
        ("--mode guided", "--mode predict"),
        ("--space missing.json", "cannot read missing.json"),
    ],
)
def test_bad_input_is_named_and_changes_nothing(tune, flags, message):
    done = tune(f"{SHAPE} {flags}")
    assert done.exit_code == 2
    assert message in done.stderr
    assert list(Path().iterdir()) == []


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"block_m": [16', "is not JSON"),
        ('{"block_m": [-16]}', "block_m is [-16]"),
        ('{"block_m": true}', "block_m is true"),
        ('{"blok_m": [16]}', "no family has the axis 'blok_m'"),
        ('{"scheduler": "x>; evil"}', "use one of intrawave, interwave"),
        (json.dumps({n: list(range(1, 999)) for n in ("block_m", "block_n", "xdl")}), "the limit"),
    ],
    ids=lambda text: text[:20],
)
def test_bad_space_is_named(tune, text, message):
    Path("space.json").write_text(text)
    done = tune(f"{SHAPE} --space space.json")
    assert (done.exit_code, message in done.stderr) == (2, True), done.stderr


def test_a_space_may_spell_its_numbers_and_words_loosely(tune):
    Path("plain.json").write_text('{"block_m": [16, 32], "scheduler": "interwave"}')
    Path("loose.json").write_text('{"block_m": [16.0, "32"], "scheduler": " Interwave"}')
    command = "gemm --M 16 --N 512 --K 1024 --dtype int8 --list 3 --space"
    plain, loose = (tune(command, name).stdout for name in ("plain.json", "loose.json"))
    assert (loose, plain.count("interwave")) == (plain, 3)


def test_a_path_that_the_locale_cannot_spell_is_an_error_without_a_traceback():
    Path("nightly.toml").write_text('shapes = ["Zoë.csv"]')
    ascii_only = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONPATH": str(Path(__file__).parents[2])}
    command = [sys.executable, "-m", "tuner", "nightly", "nightly.toml", "--dry-run"]
    done = subprocess.run(command, env=os.environ | ascii_only, capture_output=True, text=True)
    assert (done.returncode, done.stderr.endswith("set LC_ALL=C.UTF-8\n")) == (2, True)


def test_empty_space_exits_2_with_the_cause(tune):
    Path("space.json").write_text(json.dumps(SMALL | {"pipeline": 3}))
    done = tune(f"{SHAPE} --K 64 --space space.json")
    assert done.exit_code == 2
    assert "K is too short for the pipeline's prefetch; the nearest valid one is" in done.stderr
    assert list(Path().glob("results/*/*.csv")) == []


def test_a_head_without_a_kernel_is_told_the_next_size_that_has_one(tune):
    done = tune("attention --batch 2 --heads 16 --seq 2048 --head-dim 100 --dtype bf16 --list 1")
    assert re.search(r"takes head_dim=100 \(head_dim is not .*; pad it to 128", done.stderr)


def test_compiler_flags_with_an_open_quote_are_named():
    command = [sys.executable, "-m", "tuner", *SHAPE.split(), "--mode=predict"]
    environment = os.environ | {"TUNE_CK_FLAGS": "-DNAME='x"}
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert (done.returncode, "error: TUNE_CK_FLAGS is" in done.stderr) == (2, True)


def test_list_ranks_each_shape_and_builds_nothing(tune, monkeypatch):
    monkeypatch.setenv("TUNE_CACHE", "cache")
    done = tune("gemm --M 1,4096 --N 4096 --K 8192 --dtype torch.int8 --list 3")
    rows = list(csv.DictReader(done.stdout.splitlines()))
    assert [(row["M"], row["rank"]) for row in rows] == [
        (m, r) for m in ("1", "4096") for r in "123"
    ]
    heights = [int(row["kernelName"].split("x")[1]) for row in rows]
    assert max(heights[:3]) <= 32
    assert min(heights[3:]) >= 128
    assert list(Path().iterdir()) == []


def test_offline_run_without_a_toolchain_says_how_to_get_one():
    environment = {"TUNE_TOOLCHAIN": "empty", "TUNE_ROCM": "pinned", "TUNE_CK": "pinned"}
    command = [sys.executable, "-m", "tuner", *SHAPE.split(), "--offline", "--mode=predict"]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 2
    assert "run `tune setup`" in done.stderr


def test_help_imports_nothing_heavy():
    command = [sys.executable, "-X", "importtime", "-m", "tuner", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "click" in imported
    assert not imported & {"torch", "numpy", "pandas", "rich", "jinja2"}


@pytest.mark.slow
def test_prediction_is_compiled_labelled_and_stable(tune):
    Path("space.json").write_text(json.dumps(SMALL))
    done = tune(f"{SHAPE} --space space.json")
    assert done.exit_code == 0, done.output
    assert "nothing was timed" in done.stdout
    (table,) = Path().glob("results/*/*.csv")
    assert table == Path("results/gfx942_cu304/gemm.predicted.csv")
    written = table.read_text()
    (row,) = csv.DictReader(written.splitlines())
    assert row["us"] == ""
    assert int(row["registers"]) > 0
    assert tune(f"{SHAPE} --space space.json").exit_code == 0
    assert table.read_text() == written
    assert "tier: predicted" in tune(f"lookup {SHAPE}").stdout


MOE = "moe --tokens 5 --model-dim 512 --inter-dim 128 --experts 8 --topk 4 --list 1"


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--dtype int8 --scale block", "use fp8"),
    ],
)
def test_layer_that_the_target_cannot_run_is_refused_with_the_reason(tune, flags, message):
    done = tune(f"{MOE} {flags}")
    assert (done.exit_code, message in done.stderr) == (2, True), done.stderr


def test_deterministic_prediction_turns_to_a_backend_without_atomics(tune):
    assert "moe_ck2stages" in tune(f"{MOE} --dtype fp8").stdout
    assert "triton_moe1" in tune(f"{MOE} --dtype fp8 --deterministic").stdout


def test_mxfp4_experts_that_are_not_whole_tiles_are_told_to_pad(tune):
    shape = "--tokens 8 --model-dim 512 --inter-dim 384 --experts 8 --topk 2 --dtype fp4"
    result = tune(f"moe {shape} --target mi355x --list 1")
    assert result.exit_code == 1
    assert "multiples of 256" in result.stderr


@pytest.mark.parametrize(
    ("text", "sizes"),
    [
        ("4,096", [4096]),
        ("128,256", [128, 256]),
        ("16, 384", [16, 384]),
        ("64,192,320", [64, 192, 320]),
    ],
)
def test_a_comma_separates_sizes_unless_it_can_only_mark_thousands(tune, text, sizes):
    rows = json.loads(tune(f"{SHAPE} --backend ck --list 1 --json --N", text).stdout)
    assert sorted({int(row["N"]) for row in rows}) == sizes


@pytest.mark.parametrize("text", ["7,168", "16,384", "4,096,8,192"])
def test_a_comma_that_reads_two_ways_is_refused(tune, text):
    done = tune(f"{SHAPE} --list 1 --N", text)
    assert (done.exit_code, f"--N is '{text}'; " in done.stderr) == (2, True)


def test_a_layer_without_a_kernel_is_told_what_to_pad(tune):
    done = tune(f"{MOE} --dtype bf16 --inter-dim 176 --backend ck")
    assert re.search(r"no kernel takes inter_dim=176 .*; pad it to 192, or use --ep$", done.stderr)


def test_a_full_disk_under_standard_output_is_an_error_without_a_traceback():
    with Path("/dev/full").open("w") as full:
        command = [sys.executable, "-m", "tuner", "shapes", "llama-8b"]
        done = subprocess.run(command, stdout=full, stderr=subprocess.PIPE, text=True)
    assert (done.returncode, "Traceback" in done.stderr) == (2, False)
    assert "error: cannot write the output: No space left" in done.stderr


def test_an_empty_path_is_refused_and_a_tilde_is_the_home_folder(tune, monkeypatch):
    assert "it is empty" in tune(f"{SHAPE} --results", "").stderr
    monkeypatch.setenv("HOME", str(Path("home").absolute()))
    Path("home/tables").mkdir(parents=True)
    assert tune("coverage llama-8b --results=~/tables").exit_code == 1


def test_workers_find_the_aiter_that_the_flag_names_and_nothing_else_of_its_folder():
    for package in ("aiter", "json"):
        Path("site", package, "jit").mkdir(parents=True)
        Path("site", package, "jit/core.py").touch()
        Path("site", package, "__init__.py").write_text("def dumps(_): return 'theirs'")
    with settings.changed(aiter=Path("site").absolute()):
        assert paths.aiter_root() == Path("site").resolve()
        for package, answer in (("aiter", "theirs"), ("json", "1")):
            worker = Worker(functools.partial(importlib.import_module, package))
            try:
                assert worker.call("dumps", 1, deadline_s=60) == answer
            finally:
                worker.stop()
    assert paths.aiter_root() != Path("site").resolve()
