from dataclasses import replace

import pytest

from tests import rig
from tests.backends.ck.gemm_families import assert_holds_aiters_list, assert_right, best
from tuner.backends.ck.gemm_mx import MxGemm
from tuner.devices import CARDS, DEFAULT_TARGET
from tuner.errors import TuneError
from tuner.kernels.candidate import Candidate
from tuner.ops.gemm import Gemm

MI355X = CARDS["mi355x"]
PROBLEM = Gemm(M=37, N=96, K=1280, dtype="fp4", bias=True)
SMALL = "a4w4_blockscale_64x32x32x128_16x16_16x16_8x8x1_8x8x1_1x16x1x4_8_2x2_intrawave_v3"


@pytest.mark.slow
def test_kernel_matches_the_reference():
    (trial,) = rig.build_all([(PROBLEM, Candidate("ck", SMALL))], MI355X).values()
    assert_right(trial, MI355X)


def test_space_holds_all_of_aiters_kernels_and_ten_times_more():
    assert_holds_aiters_list(MxGemm(), PROBLEM, "a4w4_blockscale", MI355X)


def test_gfx942_is_refused_with_the_reason():
    with pytest.raises(TuneError, match="gfx942 has no fp4 matrix instructions"):
        PROBLEM.require_fit(DEFAULT_TARGET)


@pytest.mark.parametrize(
    ("shape", "reason"),
    [
        ({"N": 48}, "tiles of 32 x 256"),
        ({"K": 2880}, "tiles of 32 x 256"),
        ({"K": 512}, "K of 768 or more"),
        ({"B": 2}, "one product at a time"),
    ],
)
def test_sizes_that_no_kernel_runs_are_refused_at_once(shape, reason):
    problem = replace(PROBLEM, **shape)
    assert not (MxGemm().serves(problem, MI355X) and best(MxGemm(), problem, MI355X))
    with pytest.raises(TuneError, match=reason):
        problem.require_fit(MI355X)
