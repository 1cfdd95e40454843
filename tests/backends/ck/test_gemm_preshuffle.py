import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.backends.ck.gemm_families import assert_holds_aiters_list, assert_right, best
from tests.tables.access import FOR_AITER
from tuner.backends.ck.gemm_preshuffle import PreshuffledRowwiseGemm
from tuner.devices import DEFAULT_TARGET
from tuner.kernels.candidate import Candidate
from tuner.kernels.space import Space
from tuner.ops.gemm import Gemm

FAMILY = PreshuffledRowwiseGemm()
SMALL = "a8w8_bpreshuffle_64x16x32x64_16x16_16x16_4x16x1_4x16x1_1x16x1x4_4x4x1_1x1"


def gemm(**shape):
    return Gemm(**{"M": 21, "N": 48, "K": 640, "dtype": "fp8", "preshuffle": True} | shape)


CASES = {
    "int8 in splits with bias": (
        gemm(dtype="int8", bias=True),
        Candidate("ck", f"{SMALL}_intrawave_v2", 2),
    ),
    "fp8 per tensor": (
        gemm(K=192, scale="tensor"),
        Candidate("ck", f"{SMALL}_intrawave_v1"),
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_kernel_matches_the_reference(built, name):
    assert_right(built[CASES[name]])


def test_space_holds_all_of_aiters_kernels_and_ten_times_more():
    assert_holds_aiters_list(FAMILY, gemm(), "a8w8_bpreshuffle")


@pytest.mark.parametrize(
    ("output", "repeats"), [("1x32x1x8_8x8x1_2x1", (8, 2)), ("1x32x1x8_8x8x1_1x2", (4, 4))]
)
def test_waves_lie_along_n_as_far_as_the_shuffle_allows(output, repeats):
    name = f"a8w8_bpreshuffle_256x128x128x256_16x16_16x16_16x16x1_16x16x1_{output}_intrawave_v3"
    k = FAMILY.parameters(gemm(), Candidate("ck", name))
    assert (k.m_repeat, k.n_repeat) == repeats


@pytest.mark.parametrize(("K", "cause"), [(224, "K is not a multiple"), (128, "K is too short")])
def test_k_that_no_kernel_runs_has_no_candidate_and_a_reason(K, cause):
    ranking = FAMILY.rank(gemm(K=K), DEFAULT_TARGET, Space(), 5)
    assert ranking.entries == []
    assert any(reason.startswith(cause) for reason in ranking.rejected)


def test_only_what_aiter_can_run_is_exportable():
    exported = best(FAMILY, gemm(M=16, N=512, K=7168), consumer_rule=FOR_AITER.consumer_rule)
    assert {2, 4} & {c.split_k for c in exported} and {c.split_k for c in exported} <= {
        1,
        2,
        4,
        8,
        16,
    }
    assert not best(FAMILY, gemm(dtype="int8"), consumer_rule=FOR_AITER.consumer_rule)


@given(st.lists(st.integers(0, 600), min_size=21, max_size=21), st.integers(1, 70))
def test_any_name_of_the_grammar_is_judged_without_an_exception(numbers, split_k):
    names = FAMILY.names(gemm())
    parameters = dict(zip(names.fields, numbers, strict=False)) | {"scheduler": "intrawave"}
    candidate = Candidate("ck", names.format(parameters), split_k)
    assert FAMILY.why_invalid(gemm(), DEFAULT_TARGET, candidate)
