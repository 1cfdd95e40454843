import pytest
import torch

from tuner.devices import CARDS
from tuner.measure.check import Checker
from tuner.ops.attention import Attention
from tuner.ops.gemm import Gemm
from tuner.ops.moe import Moe
from tuner.ops.norm import Norm
from tuner.ops.workload import Random

DEVICE = CARDS["mi355x"]
MOE = {"tokens": 3, "model_dim": 256, "inter_dim": 256, "experts": 2, "topk": 2}
ATTENTION = {"batch": 2, "heads": 2, "seq": 9, "head_dim": 64, "dtype": "fp16", "causal": True}
PROBLEMS = [
    Gemm(M=5, N=32, K=256, dtype="int8", bias=True, B=3, grouped=True),
    Gemm(M=5, N=32, K=256, dtype="fp8", scale="block"),
    Gemm(M=5, N=32, K=256, dtype="fp4"),
    *(Moe(**MOE, dtype=dtype) for dtype in ("fp8", "fp16", "fp4")),
    Norm(M=5, N=64, dtype="fp16", norm="layer", residual=True),
    *(Attention(**ATTENTION, **form) for form in ({}, {"backward": True}, {"page_size": 1})),
]


@pytest.mark.parametrize("problem", PROBLEMS, ids=str)
def test_check_inside_a_server_does_not_depend_on_its_default_dtype_or_random_state(problem):
    def tensors():
        workload = problem.with_device_defaults(DEVICE).workload()
        inputs = workload.inputs(Random(DEVICE, torch.device("cpu")))
        references = workload.reference(*inputs)
        assert Checker(workload, inputs).judge(references, 1).passed
        found = (tensor for tensor in (*inputs, *references) if isinstance(tensor, torch.Tensor))
        return [(t.dtype, bytes(t.contiguous().view(torch.uint8).numpy())) for t in found]

    state, usual = torch.get_rng_state(), tensors()
    torch.set_default_dtype(torch.bfloat16)
    try:
        assert [a == b for a, b in zip(tensors(), usual, strict=True)] == [True] * len(usual)
    finally:
        torch.set_default_dtype(torch.float32)
    assert torch.equal(torch.get_rng_state(), state)
