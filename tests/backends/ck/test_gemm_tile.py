import re
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests import rig
from tests.backends.ck.gemm_families import assert_right
from tuner.backends.ck.gemm_tile import FlatGemm, GroupedGemm
from tuner.devices import CARDS, DEFAULT_TARGET
from tuner.kernels import registry
from tuner.kernels.candidate import Candidate
from tuner.kernels.space import Space
from tuner.measure.trial import Status
from tuner.ops.gemm import Gemm
from tuner.ops.workload import Random

FLAT, GROUPED = FlatGemm(), GroupedGemm()
TABLES = Path(__file__).parents[4] / "shared/data/aiter-tables"
PRESHUFFLED = Gemm(M=16, N=512, K=7168, dtype="fp8", preshuffle=True)
GROUPS = Gemm(M=64, N=512, K=7168, dtype="fp8", grouped=True, B=8)


def flat(tile, waves, split_k=1, **shape):
    kernel = f"a8w8_bpreshuffle_cktile_0x0x8x4x1x0x0x0x0x1_{tile}_1x{waves}x1_16x16x64_default"
    return Gemm(preshuffle=True, **shape), Candidate("ck", kernel, split_k)


def grouped(kernel, **shape):
    return Gemm(grouped=True, B=4, **shape), Candidate("ck", f"deepgemm_{kernel}", 1)


CASES = {
    "int8, ragged in M, N and K": flat("16x32x64", 1, M=85, N=80, K=288, dtype="int8", bias=True),
    "fp8 in splits, on 48 rows": flat("48x16x64", 1, 3, M=53, N=32, K=384, dtype="fp8", bias=True),
    "a batch in splits, with one scale": flat(
        "16x16x64", 1, 2, M=5, N=32, K=160, B=3, dtype="fp8", scale="tensor", out_dtype="fp16"
    ),
    "preshuffled fp8 groups": grouped(
        "128x32x32x64_16x16x64_1x2", M=70, N=64, K=256, dtype="fp8", preshuffle=True, bias=True
    ),
    "plain bf16 groups": grouped("64x16x16x64_16x16x32_1x1", M=21, N=36, K=72, dtype="bf16"),
}


def names(family, problem, device=DEFAULT_TARGET):
    kernels, _ = family.kernels(problem, device, Space())
    return [family.names(problem).format(kernel) for kernel in kernels.records()]


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_kernel_matches_the_reference(built, name):
    assert_right(built[CASES[name]])


@pytest.mark.slow
def test_gfx950_kernel_with_the_wide_product_matches_the_reference():
    device = CARDS["mi355x"]
    problem, narrow = flat("16x32x128", 2, 2, M=21, N=48, K=768, dtype="fp8")
    wide = Candidate("ck", narrow.kernel.replace("16x16x64_default", "16x16x128_default"), 2)
    (trial,) = rig.build_all([(problem, wide)], device).values()
    assert rig.check(trial, device).status is Status.PASSED


@pytest.mark.slow
def test_resources_are_those_of_the_kernel_itself(built):
    assert built[CASES["preshuffled fp8 groups"]].builds[0].resources.lds_bytes == 2 * 32 * 64


@pytest.mark.slow
def test_a_build_for_another_tail_is_refused_instead_of_run(built):
    trial = built[CASES["int8, ragged in M, N and K"]]
    with pytest.raises(RuntimeError, match="another variant"):
        rig.check(replace(trial, problem=replace(trial.problem, K=352)))


@pytest.mark.slow
def test_only_a_groups_own_rows_are_written_whatever_the_counts(built):
    problem, candidate = case = CASES["plain bf16 groups"]
    gpu = rig.open_gpu()
    *inputs, _ = problem.workload().inputs(Random(gpu.device, gpu.where))
    launch = GROUPED.load(problem, gpu, candidate, built[case].builds)
    counts = torch.tensor([1000, 0, -3, 17], dtype=torch.int32, device=gpu.where)
    out = launch(
        lambda shape, dtype: torch.full(shape, torch.nan, dtype=dtype, device=gpu.where),
        *inputs,
        counts,
    )
    assert out.isfinite().sum((1, 2)).tolist() == [21 * 36, 0, 0, 17 * 36]


@pytest.mark.skipif(not TABLES.exists(), reason="needs AITER's tables")
@pytest.mark.parametrize(("card", "warp_k"), [("mi300x", 64), ("mi355x", 128)])
def test_space_holds_the_kernels_of_aiters_tables(card, warp_k):
    text = "".join(path.read_text() for path in TABLES.rglob("*a8w8_bpreshuffle_tuned*.csv"))
    theirs = set(re.findall(rf"a8w8_bpreshuffle_cktile_\w+x{warp_k}_default", text))
    ours = names(FLAT, PRESHUFFLED, CARDS[card])
    assert len(theirs) > 10
    assert theirs - set(ours) == set()
    assert len(set(ours)) == len(ours) >= 10 * len(theirs)


@pytest.mark.parametrize(("dtype", "warp_k"), [("fp8", 64), ("bf16", 32)])
def test_grouped_space_holds_aiters_kernels_and_ten_times_more(dtype, warp_k):
    ours = names(GROUPED, replace(GROUPS, dtype=dtype, scale=""))
    tiles = ("128x128x128", "32x64x256")
    assert {f"deepgemm_256x{tile}_16x16x{warp_k}_1x4" for tile in tiles} <= set(ours)
    assert len(set(ours)) == len(ours) >= 40


@pytest.mark.parametrize(("family", "problem"), [(FLAT, PRESHUFFLED), (GROUPED, GROUPS)])
def test_one_build_serves_every_m(family, problem):
    (best,) = family.rank(problem, DEFAULT_TARGET, Space(), 1).entries
    assert type(registry.family_of(problem, DEFAULT_TARGET, best.candidate)) is type(family)
    recipes = [
        family.recipes(replace(problem, M=M), DEFAULT_TARGET, best.candidate) for M in (1, 64, 777)
    ]
    assert recipes[0] == recipes[1] == recipes[2]


def test_groups_may_pass_2_gib_together_but_not_alone():
    experts = replace(GROUPS, B=256, N=4096)
    assert GROUPED.rank(experts, DEFAULT_TARGET, Space(), 1).entries
    ranking = GROUPED.rank(replace(GROUPS, N=2**19), DEFAULT_TARGET, Space(), 1)
    assert ranking.entries == []
    assert ranking.rejected["a tensor is 2 GiB or more"] > 0


@given(st.lists(st.integers(0, 600), min_size=8, max_size=8), st.booleans())
def test_any_name_of_the_grammar_is_judged_without_an_exception(numbers, is_grouped):
    family, problem = (GROUPED, GROUPS) if is_grouped else (FLAT, PRESHUFFLED)
    parameters = dict(zip(family.names(problem).fields, numbers, strict=False))
    kernel = family.names(problem).format(parameters | {"block_m": numbers[0] | 1})
    assert family.why_invalid(problem, DEFAULT_TARGET, Candidate("ck", kernel, 1))
