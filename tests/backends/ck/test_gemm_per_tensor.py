import pytest

from tests import rig
from tests.backends.ck.gemm_families import assert_right, best
from tests.tables.access import FOR_AITER
from tuner.backends.ck.gemm_rowwise import RowwiseGemm
from tuner.kernels.candidate import Candidate
from tuner.ops.gemm import Gemm

SMALL = "64x16x16x64_16x16_1x1_4x16x1_4x16x1_1x16x1x4_4x4x1_1x1_intrawave_v1"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("prefix", "shape"),
    [("a8w8_rowwise", {"dtype": "int8"}), ("a8w8_batched_rowwise", {"dtype": "fp8", "B": 2})],
)
def test_kernel_in_splits_with_bias_matches_the_reference(prefix, shape):
    problem = Gemm(M=21, N=40, K=256, scale="tensor", bias=True, **shape)
    (trial,) = rig.build_all([(problem, Candidate("ck", f"{prefix}_{SMALL}", 2))]).values()
    assert_right(trial)


def test_aiter_has_no_table_for_per_tensor_scales():
    problem = Gemm(M=16, N=512, K=1024, dtype="fp8", scale="tensor")
    assert best(RowwiseGemm(), problem)
    assert not best(RowwiseGemm(), problem, consumer_rule=FOR_AITER.consumer_rule)
