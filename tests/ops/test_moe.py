import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tuner.devices import DEFAULT_TARGET
from tuner.errors import TuneError
from tuner.measure.check import Checker
from tuner.ops.moe import Moe
from tuner.ops.workload import Random
from tuner.runtime import moe as runtime

SIZES = {"tokens": 1, "model_dim": 32, "inter_dim": 32, "dtype": "bf16", "preshuffle": False}


def inputs(workload):
    return workload.inputs(Random(DEFAULT_TARGET, torch.device("cpu")))


@pytest.mark.parametrize(("experts", "topk", "ep"), [(128, 1, 8), (160, 6, 8)])
def test_one_token_on_many_gpus_still_gives_the_measured_gpu_work(experts, topk, ep):
    problem = Moe(**SIZES, experts=experts, topk=topk, ep=ep)
    workload = problem.workload()
    assert problem.flops > 0
    assert not Checker(workload, inputs(workload)).judge(torch.zeros(1, 32), 1).passed


@given(st.integers(4, 40), st.integers(1, 3), st.integers(1, 4))
def test_dispatch_looks_a_layer_up_where_it_was_tuned(experts, topk, ep):
    tuned = Moe(**SIZES, experts=experts, topk=topk, ep=ep).lookup_shape(DEFAULT_TARGET)
    called = runtime._describe("gfx942", *inputs(tuned.workload()), "silu", False)
    assert called.lookup_shape(DEFAULT_TARGET) == tuned
    assert tuned.local_experts == -(-experts // ep)


def test_block_scaled_int8_is_refused_with_the_reason():
    problem = Moe(**SIZES | {"dtype": "int8"}, scale="block", experts=4, topk=2)
    with pytest.raises(TuneError, match=r"do not compile for int8.* --scale rowwise"):
        problem.require_fit(DEFAULT_TARGET)


def test_kernel_that_skips_a_servers_padding_computes_the_same_layer():
    shape = SIZES | {"tokens": 5, "experts": 4, "topk": 2, "bias": True, "activation": "swiglu"}
    padded = Moe(**shape, model_pad=8, inter_pad=16).workload()
    x, w1, w2, *routes, bias1, bias2 = given = inputs(padded)
    rows = [*range(16), *range(32, 48)]
    trimmed = Moe(**shape | {"model_dim": 24, "inter_dim": 16}).workload()
    inputs(trimmed)
    parts = x[:, :24], w1[:, rows, :24], w2[:, :24, :16], *routes, bias1[:, rows], bias2[:, :24]
    skipping = torch.nn.functional.pad(trimmed.reference(*parts)[0], (0, 8), value=float("nan"))
    torch.testing.assert_close(padded.mask_undefined(skipping, given), padded.reference(*given)[0])
