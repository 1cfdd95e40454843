import pytest

from tests.backends.ck.gemm_families import assert_holds_aiters_list, assert_right, best
from tests.tables.access import FOR_AITER
from tuner.backends.ck.gemm_batched import BatchedGemm
from tuner.kernels.candidate import Candidate
from tuner.ops.gemm import Gemm

FAMILY = BatchedGemm()
SMALL = "{}_64x16x16x{}_16x16_1x1_4x16x1_4x16x1_1x16x1x4_4x4x1_1x1_intrawave_v1"


def gemm(**shape):
    return Gemm(**{"B": 3, "M": 21, "N": 40, "K": 250, "dtype": "int8"} | shape)


CASES = {
    "int8 in splits with bias": (
        gemm(bias=True),
        Candidate("ck", SMALL.format("a8w8_batched_rowwise", 64), 2),
    ),
    "bf16": (gemm(dtype="bf16", K=96), Candidate("ck", SMALL.format("bf16_batched", 32))),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_kernel_matches_the_reference(built, name):
    assert_right(built[CASES[name]])


@pytest.mark.parametrize(
    ("dtype", "listed_as"), [("int8", "a8w8_batched"), ("bf16", "bf16_batched")]
)
def test_space_holds_all_of_aiters_kernels_and_ten_times_more(dtype, listed_as):
    assert_holds_aiters_list(FAMILY, gemm(dtype=dtype), listed_as)


def test_splits_are_searched_but_not_exported():
    problem = gemm(B=2, M=16, N=128, K=8192)
    assert max(candidate.split_k for candidate in best(FAMILY, problem)) > 1
    assert {
        candidate.split_k
        for candidate in best(FAMILY, problem, consumer_rule=FOR_AITER.consumer_rule)
    } == {1}
