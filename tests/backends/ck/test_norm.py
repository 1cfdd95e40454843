from dataclasses import replace

import pytest

from tests import rig
from tuner.backends.ck.norm import FAMILIES
from tuner.devices import DEFAULT_TARGET
from tuner.kernels.candidate import Candidate
from tuner.kernels.space import Space
from tuner.measure.trial import Status
from tuner.ops.norm import Norm

(FAMILY,) = FAMILIES


def case(block, **shape):
    return Norm(**{"M": 5, "dtype": "bf16"} | shape), Candidate("ck", f"norm_cktile_{block}")


CASES = {
    "RMSNorm with a residual, a wave for each row": case("2x64_2x8", N=1000, residual=True),
    "RMSNorm of odd rows in two passes": case("1x128_3x1", N=1001, dtype="fp16"),
    "LayerNorm with idle lanes": case("2x128_1x8", N=600, norm="layer", residual=True),
    "LayerNorm in two passes": case("3x64_2x4", N=1100, norm="layer", residual=True, dtype="fp16"),
}


@pytest.mark.slow
@pytest.mark.parametrize("change", [{}, {"M": 1}, {"M": 70, "eps": 0.25}], ids=str)
@pytest.mark.parametrize("name", CASES)
def test_one_build_matches_the_reference_at_any_height_and_eps(built, name, change):
    trial = built[CASES[name]]
    verdict = rig.check(replace(trial, problem=replace(trial.problem, **change)))
    assert verdict.status is Status.PASSED, verdict


@pytest.mark.parametrize("N", [4096, 5120, 7168, 16384])
def test_leader_reads_a_models_rows_once_with_the_widest_loads(N):
    problem = Norm(M=4096, N=N, dtype="bf16", residual=True)
    (leader,) = FAMILY.rank(problem, DEFAULT_TARGET, Space(), 1).entries
    block = FAMILY.block(FAMILY.parameters(problem, leader.candidate), problem, DEFAULT_TARGET)
    assert (block.vector, block.columns >= N) == (8, True)


@pytest.mark.parametrize(
    ("shape", "cause"), [({"N": 1004}, "does not divide N"), ({"N": 8192, "M": 2**17}, "2 GiB")]
)
def test_kernel_is_refused_where_it_would_go_wrong(shape, cause):
    problem, candidate = case("1x256_4x8", **shape)
    assert cause in FAMILY.why_invalid(problem, DEFAULT_TARGET, candidate)
