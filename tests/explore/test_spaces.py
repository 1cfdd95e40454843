"""Choosing a space from the shell, in CK's words."""

import csv
import json
import re
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.stand_in import Script, in_threads, installed
from tuner.devices import DEFAULT_TARGET
from tuner.explore.spaces import space_size
from tuner.kernels import registry
from tuner.kernels.space import TILE_AXES, Space
from tuner.ops.gemm import Gemm

pytest_plugins = ["tests.own_cache"]
pytestmark = pytest.mark.usefixtures("own_cache")

GEMM = "gemm --M 128 --N 512 --K 2048 --dtype int8 --target mi300x"
MOE = "moe --tokens 16 --model-dim 512 --inter-dim 256 --experts 8 --topk 2 --dtype fp8"
SMALL = "a8w8_rowwise_64x16x16x128_16x16_1x1_8x8x1_8x8x1_1x16x1x4_4x4x1_1x1_intrawave_v1"
OTHER = SMALL.replace("intrawave", "interwave")


def listed(result):
    assert result.exit_code == 0, result.output
    return list(csv.DictReader(result.stdout.splitlines()))


@pytest.fixture
def gpu():
    with installed(in_threads(Script())):
        yield


@pytest.mark.parametrize("layout", ["", "--preshuffle", "--batch 2"])
def test_each_flag_holds_for_every_listed_kernel(tune, layout):
    asked = {"MPerBlock": "64", "NPerBlock": "128", "KPerBlock": "128", "MXdlPerWave": "4"}
    flags = " ".join(f"--{name} {value}" for name, value in asked.items())
    rows = listed(tune(f"{GEMM} {layout} {flags} --splitK 2,4 --list 500"))
    assert all(row.items() >= asked.items() for row in rows)
    assert {row["split_k"] for row in rows} == {"2", "4"}


def test_flags_narrow_both_stages_of_a_layer(tune):
    rows = listed(tune(f"{MOE} --target mi300x --MPerBlock 32 --NXdlPerWave 2 --splitK 1 --list 9"))
    sizes = {(r["MPerBlock1"], r["MPerBlock2"], r["NXdlPerWave1"], r["NXdlPerWave2"]) for r in rows}
    assert sizes == {("32", "32", "2", "2")}


@pytest.mark.parametrize(("name", "value"), [("MPerBlock", "320"), ("MXdlPerWave", "16")])
def test_flag_widens_the_space_past_its_default_values(tune, name, value):
    assert {row[name] for row in listed(tune(f"{GEMM} --{name} {value} --list 5"))} == {value}


def test_json_takes_the_names_of_the_flags_and_a_flag_replaces_its_axis(tune):
    Path("space.json").write_text(json.dumps({"MPerBlock": [32], "nxdlperwave": 2, "splitK": 7}))
    from_file = tune(f"{GEMM} --space space.json --splitK 2 --list 9")
    from_flags = tune(f"{GEMM} --MPerBlock 32 --NXdlPerWave 2 --splitK 2 --list 9")
    assert listed(from_file) == listed(from_flags)


def test_the_count_is_that_of_the_whole_list_and_names_the_rules(tune):
    result = tune(
        f"{GEMM} --MPerBlock 128 --NPerBlock 128 --KPerBlock 256,512 --splitK 1,2 --list 9999"
    )
    assert f"The space has {len(listed(result)):,} candidates." in result.stderr
    assert re.search(r"[\d,]+  LDS is over the device's limit", result.stderr)


@settings(max_examples=15)
@given(
    st.sampled_from(list(TILE_AXES.values())),
    st.sets(st.sampled_from([1, 2, 4, 32, 64, 128]), min_size=2),
)
def test_the_spaces_of_single_values_add_up_to_the_space_of_all(axis, values):
    problem = Gemm(M=40, N=256, K=512, dtype="int8", scale="block")
    families = registry.families_for(problem, DEFAULT_TARGET, ["ck"])

    def count(*sizes):
        size = space_size(families, problem, DEFAULT_TARGET, Space({axis: sizes}))
        return size.valid, size.pruned.total()

    singles = [count(value) for value in values]
    assert count(*values) == tuple(map(sum, zip(*singles, strict=True)))


@pytest.mark.parametrize(
    ("flags", "cause", "nearest"),
    [
        (f"{GEMM} --MPerBlock 30", "no kernel has such a tile", "(MPerBlock 32)"),
        (
            f"{GEMM} --MPerBlock 256 --NPerBlock 256 --KPerBlock 512",
            "LDS is over",
            "KPerBlock 128)",
        ),
        (f"{GEMM} --kernel {SMALL} --splitK 99", "split_k is over 64", f"{SMALL} (splitK 16)"),
        (f"{GEMM} --kernel {SMALL[:-1]}9", "must be 1 or 2 or 3 or 4 or 5", SMALL[:-1]),
        (f"{GEMM} --kernel {SMALL} --kernel x{OTHER}", "is not a kernel", OTHER),
        (f"{MOE} --splitK 2", "does not split K", "(splitK 1)"),
    ],
)
def test_mistake_exits_2_with_its_cause_and_the_nearest_valid_kernel(
    tune, gpu, flags, cause, nearest
):
    result = tune(flags)
    assert result.exit_code == 2
    assert cause in result.stderr
    assert nearest in result.stderr.partition("the nearest valid one is")[2]
    assert not list(Path().glob("results/*/*.csv"))


def test_file_of_only_mistyped_kernels_exits_2_and_one_with_a_few_names_them(tune, gpu):
    Path("kernels.csv").write_text(f"kernelName\nx{SMALL}\n")
    result = tune(f"{GEMM} --space kernels.csv")
    assert result.exit_code == 2
    assert result.stderr.split()[-1] == SMALL

    Path("kernels.csv").write_text(f"kernelName\nx{SMALL}\n{OTHER}\n")
    result = tune(f"{GEMM} --space kernels.csv")
    assert result.exit_code == 0
    assert f"Passing over 1 of the 2 listed kernels. 'x{SMALL}'" in result.stderr


def test_split_k_column_of_a_file_holds_for_its_own_kernel(tune):
    Path("kernels.csv").write_text(f"kernelName,split_k\n{SMALL},2\n{SMALL},32\n{OTHER},\n")
    rows = listed(tune(f"{GEMM} --space kernels.csv --list 99"))
    splits = {
        name: {int(r["split_k"]) for r in rows if r["kernelName"] == name}
        for name in (SMALL, OTHER)
    }
    assert splits[SMALL] == {2, 32}
    assert {1, 2, 16} <= splits[OTHER]
    assert 32 not in splits[OTHER]


def test_narrow_search_is_recorded_as_narrow_for_every_backend(tune, gpu):
    (shape,) = json.loads(tune(f"{GEMM} --MPerBlock 64 --json").stdout)
    assert {"ck", "triton"}.isdisjoint(shape["row"]["scope"].split())


def test_exhaustive_run_forecasts_its_candidates_and_knows_what_is_compiled(tune, gpu):
    command = f"{GEMM} --backend ck --kernel {SMALL} --kernel {OTHER} --mode exhaustive --json"
    cold, warm = tune(command), tune(command)
    pattern = r"times (\d+) candidates, and compiles about (\d+) builds.* likely to take about"
    (shape,) = json.loads(cold.stdout)
    candidates, builds = map(int, re.search(pattern, cold.stderr).groups())
    assert candidates == shape["candidates"] > 2
    assert 2 <= builds < candidates
    assert re.search(pattern, warm.stderr)[2] == "0"
