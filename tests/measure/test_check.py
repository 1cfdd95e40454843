import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tuner.devices import DEFAULT_TARGET
from tuner.measure.check import Checker, error_bound
from tuner.measure.trial import Status
from tuner.ops.gemm import Gemm
from tuner.ops.workload import Random


def setting(seed=0, **shape):
    workload = Gemm(**{"M": 64, "N": 96, "K": 512, "dtype": "int8"} | shape).workload()
    inputs = workload.inputs(Random(DEFAULT_TARGET, torch.device("cpu"), seed))
    return Checker(workload, inputs), inputs


def in_splits(inputs, splits, lost=0):
    """As an atomic split-K does it: each partial sum is added in bf16."""
    x, w, x_scale, w_scale, *_ = inputs
    total = torch.zeros(len(x), len(w), dtype=torch.bfloat16)
    for ks in torch.arange(x.shape[1] - lost).chunk(splits):
        total += (x[:, ks].float() @ w[:, ks].float().T * x_scale * w_scale.T).bfloat16()
    return total


@given(st.integers(1, 40), st.integers(1, 70), st.integers(1, 16), st.integers(0, 999))
def test_right_result_passes_at_any_shape_and_split(M, N, splits, seed):
    checker, inputs = setting(seed, M=M, N=N)
    assert checker.judge(in_splits(inputs, splits), splits).passed


@given(st.integers(0, 63), st.integers(0, 95))
def test_one_ruined_element_fails(row, column):
    checker, inputs = setting()
    result = in_splits(inputs, 1)
    result[row, column] += 2 * result.float().std()
    assert not checker.judge(result, 1).passed


def test_64_lost_terms_of_16384_fail_even_at_the_loosest_bound():
    checker, inputs = setting(M=16, K=16384)
    verdict = checker.judge(in_splits(inputs, 16, lost=64), 64)
    assert verdict.status is Status.WRONG
    assert verdict.error > 0.05


def test_bound_grows_with_the_splits_up_to_a_cap():
    bounds = [error_bound("bf16", splits, 0) for splits in (1, 4, 16, 64, 1024)]
    assert bounds[0] < bounds[1] < bounds[2] < bounds[3] == bounds[4] == pytest.approx(0.02)


def test_kernel_that_adds_into_its_result_without_zeroing_it_fails():
    checker, _ = setting()

    def launch(empty, *inputs):
        return empty((64, 96), dtype=torch.bfloat16).add_(in_splits(inputs, 1))

    assert checker.check(launch, 1).status is Status.WRONG


def test_kernel_that_is_right_only_once_fails():
    checker, _ = setting()
    factors = iter((1, 2))
    assert not checker.check(lambda _, *given: in_splits(given, 1) * next(factors), 1).passed
