import csv
from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests import rig
from tests.backends.ck.gemm_families import assert_right
from tests.tables.access import FOR_AITER
from tuner.backends.ck.gemm_rowwise import RowwiseGemm
from tuner.backends.ck.xdl_gemm import XdlGemm
from tuner.devices import CARDS, DEFAULT_TARGET
from tuner.kernels.candidate import Candidate
from tuner.kernels.space import Space
from tuner.measure.trial import Status
from tuner.ops.gemm import Gemm

FAMILY = RowwiseGemm()
KERNEL_LISTS = Path(__file__).parents[4] / "shared/data/aiter-kernel-lists.csv"
SMALL = "a8w8_rowwise_64x16x16x64_16x16_1x1_4x16x1_4x16x1_1x16x1x4_4x4x1_1x1"
SMALL_16 = "a16w16_64x16x16x32_16x16_1x1_4x16x1_4x16x1_1x16x1x4_4x4x1_1x1"
SMALL_BLOCK = "a8w8_blockscale_1x128x128_64x16x16x128_16x16_16x16_1x1_8x8x1_8x8x1_1x16x1x4_4_1x1"
XDL_32 = "a8w8_rowwise_64x32x32x64_32x32_1x1_4x16x1_4x16x1_1x16x1x4_8x8x1_1x1"


def case(kernel, split_k=1, **shape):
    return Gemm(**{"M": 21, "N": 40, "dtype": "int8"} | shape), Candidate("ck", kernel, split_k)


CASES = {
    "v1 without a main loop": case(f"{SMALL}_intrawave_v1", K=64),
    "v1": case(f"{SMALL}_intrawave_v1", K=192),
    "v1 interwave": case(f"{SMALL}_interwave_v1", K=192),
    # This tile prefetches four steps, so v2 has four tails.
    **{f"v2 with {n} loops": case(f"{SMALL}_intrawave_v2", K=64 * n) for n in (5, 6, 7, 12)},
    "v2 interwave": case(f"{SMALL}_interwave_v2", K=64 * 10),
    "v3": case(f"{SMALL}_intrawave_v3", K=64 * 7),
    **{
        f"v{version} with {n} loops": case(f"{XDL_32}_intrawave_v{version}", K=64 * n)
        for version in (4, 5)
        for n in (6, 7)
    },
    "three splits with bias": case(f"{SMALL}_intrawave_v3", 3, K=64 * 9, bias=True),
    "ragged K in splits": case(f"{SMALL}_intrawave_v3", 3, K=64 * 9 - 48),
    "odd N and K": case(f"{SMALL}_intrawave_v1", N=37, K=131, bias=True),
    "fp32 result": case(f"{SMALL}_intrawave_v1", 2, K=256, out_dtype="fp32"),
    "fp8": case(f"{SMALL}_intrawave_v3", K=448, dtype="fp8", out_dtype="fp16"),
    "fp8 in splits": case(f"{SMALL}_intrawave_v3", 5, K=1000, dtype="fp8", bias=True),
    "bf16": case(f"{SMALL_16}_intrawave_v3", K=224, dtype="bf16"),
    "bf16 in splits": case(f"{SMALL_16}_intrawave_v3", 2, K=200, dtype="bf16", bias=True),
    "fp16 in splits": case(f"{SMALL_16}_intrawave_v3", 4, K=512, dtype="fp16", bias=True),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_kernel_matches_the_reference(built, name):
    assert_right(built[CASES[name]])


@pytest.mark.slow
def test_resources_come_from_the_code_object(built):
    resources = built[CASES["v3"]].builds[0].resources
    assert resources.lds_bytes == (16 + 16) * 64
    assert 16 < resources.registers < 128
    assert resources.spills == 0
    assert resources.occupancy >= 4


@pytest.mark.slow
def test_a_build_for_another_tail_is_refused_instead_of_run(built):
    trial = replace(built[CASES["v2 with 5 loops"]], problem=CASES["v2 with 6 loops"][0])
    with pytest.raises(RuntimeError, match="another variant"):
        rig.check(trial)


@pytest.mark.slow
def test_gfx950_kernel_matches_the_reference():
    device = CARDS["mi355x"]
    (trial,) = rig.build_all([CASES["fp8 in splits"]], device).values()
    assert rig.check(trial, device).status is Status.PASSED


@pytest.mark.skipif(not KERNEL_LISTS.exists(), reason="needs AITER's kernel lists")
def test_space_holds_all_of_aiters_kernels_and_ten_times_more():
    problem = Gemm(M=1, N=1, K=1, dtype="int8")
    rows = csv.DictReader(KERNEL_LISTS.read_text().splitlines())
    theirs = {row["kernelName"] for row in rows if row["family"] == "a8w8_rowwise"}
    kernels, _ = FAMILY.kernels(problem, DEFAULT_TARGET, Space())
    ours = [FAMILY.names(problem).format(kernel) for kernel in kernels.records()]
    assert theirs - set(ours) == set()
    assert len(set(ours)) == len(ours) >= 10 * len(theirs)


def test_split_k_is_searched_by_default_and_not_only_in_powers_of_two():
    problem = Gemm(M=16, N=512, K=7168, dtype="int8")
    splits = {
        e.candidate.split_k for e in FAMILY.rank(problem, DEFAULT_TARGET, Space(), 50).entries
    }
    assert min(splits) > 1
    assert any(split & (split - 1) for split in splits)


def test_deterministic_space_has_no_unordered_sums():
    problem = Gemm(M=16, N=512, K=7168, dtype="int8")
    ranking = FAMILY.rank(problem, DEFAULT_TARGET, Space(deterministic=True), 200)
    assert max(entry.candidate.split_k for entry in ranking.entries) <= 2
    assert ranking.rejected["not deterministic"] > 0


def test_weights_of_2_gib_have_no_candidate():
    ranking = FAMILY.rank(Gemm(M=1, N=2**17, K=2**14, dtype="fp8"), DEFAULT_TARGET, Space(), 5)
    assert ranking.entries == []
    assert ranking.rejected["a tensor is 2 GiB or more"] > 0


def test_result_of_2_gib_is_tuned_but_never_exported():
    problem = Gemm(M=31001, N=34816, K=512, dtype="fp8")
    assert FAMILY.rank(problem, DEFAULT_TARGET, Space(), 5).entries
    assert not FAMILY.rank(problem, DEFAULT_TARGET, FOR_AITER, 5).entries


@pytest.mark.slow
@pytest.mark.parametrize(
    ("scale", "kernel"),
    [("rowwise", f"{SMALL}_intrawave_v1"), ("block", f"{SMALL_BLOCK}_intrawave_v1")],
)
def test_tall_matrices_are_right_in_slabs(monkeypatch, scale, kernel):
    """With a buffer of 150 KiB in place of 2 GiB, 600 rows take three launches."""
    recipes = XdlGemm.recipes

    def with_small_buffers(*arguments):
        (recipe,) = recipes(*arguments)
        assert "int64_t{1} << 31" in recipe.prelude
        return [replace(recipe, prelude=recipe.prelude.replace("int64_t{1} << 31", "600 * 256"))]

    monkeypatch.setattr(XdlGemm, "recipes", with_small_buffers)
    (trial,) = rig.build_all([case(kernel, M=600, K=256, dtype="fp8", scale=scale)]).values()
    assert rig.check(trial).status is Status.PASSED


@given(st.lists(st.integers(0, 600), min_size=19, max_size=19), st.integers(1, 70))
def test_any_name_of_the_grammar_is_judged_without_an_exception(numbers, split_k):
    problem = Gemm(M=3, N=50, K=700, dtype="int8")
    names = FAMILY.names(problem)
    parameters = dict(zip(names.fields, numbers, strict=False)) | {"scheduler": "intrawave"}
    candidate = Candidate("ck", names.format(parameters), split_k)
    assert FAMILY.why_invalid(problem, DEFAULT_TARGET, candidate)


@pytest.mark.parametrize(("card", "is_searched"), [("mi300x", False), ("mi355x", True)])
def test_a_tile_that_spills_in_its_loop_is_valid_but_searched_only_where_it_wins(card, is_searched):
    tile = "256x256x256x128_32x32_4x4_8x32x1_8x32x1_1x32x1x8_8x8x1_1x1"
    candidate = Candidate("ck", f"a8w8_rowwise_{tile}_intrawave_v3")
    problem = Gemm(M=8192, N=8192, K=8192, dtype="fp8")
    entries = FAMILY.rank(problem, CARDS[card], Space(), 16).entries
    assert (candidate in [entry.candidate for entry in entries]) == is_searched
    assert FAMILY.why_invalid(problem, CARDS[card], candidate) is None
