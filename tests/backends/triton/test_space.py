import csv
from pathlib import Path

import pytest

from tuner.backends.triton import recipe
from tuner.build.recipe import recipes_id
from tuner.devices import CARDS
from tuner.kernels import registry
from tuner.kernels.candidate import Candidate
from tuner.kernels.space import Space
from tuner.ops import OPS
from tuner.ops.gemm import Gemm

MI300X, H100 = CARDS["mi300x"], CARDS["h100"]
DECODE = Gemm(M=16, N=1280, K=8192, dtype="bf16")
FLAGS = "gemm --M 16 --N 64 --K 256 --dtype int8 --target h100 --list 3"
RESULTS = Path(__file__).parents[3] / "results/sm90_cu132"


def kernels(problem, device):
    family = registry.families_for(problem, device, ["triton"])[0]
    return {entry.candidate.kernel for entry in family.rank(problem, device, Space(), None).entries}


def why_invalid(ending, problem=DECODE, device=MI300X):
    return registry.why_invalid(
        problem, device, Candidate("triton", f"triton_16x64x128_w4_s2{ending}")
    )


def test_amds_space_has_its_options_and_nvidias_has_none():
    amd = kernels(DECODE, MI300X)
    assert all(any(part in name for name in amd) for part in ("_w1_", "_w2_", "_e4_", "_p2_"))
    assert not any("_p2_" in name for name in kernels(DECODE, CARDS["mi355x"]))
    assert all(name.count("_") == 3 and "_w2_" not in name for name in kernels(DECODE, H100))
    assert why_invalid("_i16_e2_p1_buffer", device=H100) == "only AMD has nonkdim"


def test_leaders_on_amd_do_not_cap_their_occupancy_at_two_waves():
    family = registry.families_for(DECODE, MI300X, ["triton"])[0]
    shapes = [DECODE, DECODE.resized(256), Gemm(M=64, N=57344, K=8192, dtype="fp8")]
    for problem in shapes:
        leaders = [e.candidate.kernel for e in family.rank(problem, MI300X, Space(), 16).entries]
        assert "_e0_" in leaders[0]
        assert sum("_e2_" in name for name in leaders) <= 4


def test_name_without_options_is_valid_on_both_makes():
    assert why_invalid("") is None
    assert why_invalid("", device=H100) is None


def test_buffer_loads_stop_at_2_gib():
    large = DECODE.resized(2**17)
    assert why_invalid("_i16_e2_p1_buffer", DECODE.resized(2**17 - 1)) is None
    assert "2 GiB" in why_invalid("_i16_e2_p1_buffer", large)
    assert all(name.endswith("_global") for name in kernels(large, MI300X))


@pytest.mark.parametrize(
    ("version", "cause"), [("3.4.0+git1", "Triton 3.4.0+git1 is too old"), (None, "not installed")]
)
def test_without_a_recent_triton_it_does_not_race_and_its_rows_stay_valid(
    tune, monkeypatch, version, cause
):
    monkeypatch.setattr(recipe, "installed_version", lambda: version)
    listed = tune(FLAGS).output
    assert "torch" in listed
    assert "triton_" not in listed
    refused = tune(FLAGS, "--backend", "triton")
    assert refused.exit_code == 2
    assert cause in refused.output
    assert "install Triton 3.5 or newer" in refused.output
    assert why_invalid("") is None


@pytest.mark.parametrize("op", ["gemm", "moe", "attention", "norm"])
def test_committed_rows_name_the_builds_of_todays_sources(monkeypatch, op):
    rows = list(csv.DictReader((RESULTS / f"{op}.csv").read_text().splitlines()))
    rows = [row for row in rows if row["backend"] == "triton"]
    assert rows
    for row in rows:
        monkeypatch.setattr(recipe.TritonRecipe, "toolchain", lambda _, row=row: row["toolchain"])
        problem = OPS[op].from_cells(row, op)
        candidate = Candidate("triton", row["kernelName"], int(row["split_k"]))
        family = registry.family_of(problem, H100, candidate)
        assert recipes_id(family.recipes(problem, H100, candidate)) == row["build"]
