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
    tuned = Moe(**SIZES, experts=experts, topk=topk, ep=ep).as_tuned(DEFAULT_TARGET)
    called = runtime._describe("gfx942", *inputs(tuned.workload()), "silu", False)
    assert called.as_tuned(DEFAULT_TARGET) == tuned
    assert tuned.local_experts == -(-experts // ep)


def test_block_scaled_int8_is_refused_with_the_reason():
    problem = Moe(**SIZES | {"dtype": "int8"}, scale="block", experts=4, topk=2)
    with pytest.raises(TuneError, match=r"do not compile for int8.* --scale rowwise"):
        problem.require_fit(DEFAULT_TARGET)
