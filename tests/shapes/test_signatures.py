import pytest

from tuner.ops.gemm import Gemm
from tuner.ops.moe import Moe
from tuner.shapes.signatures import OPS, Argument, Arguments, problem_of

FP8 = "c10::Float8_e4m3fnuz"


def call(op, *tensors):
    return problem_of(OPS[op], Arguments(enumerate(Argument(*tensor) for tensor in tensors)))


@pytest.mark.parametrize(("dims", "scale"), [((56, 128), "block"), ((7168, 1), "rowwise")])
def test_gemm_with_as_many_blocks_as_rows_keeps_its_kind_of_scale(dims, scale):
    """This is DeepSeek-V3's attention output under DP attention."""
    x, w = ((8, 16384), FP8), ((7168, 16384), FP8)
    problem = call("aiter::gemm_a8w8", x, w, ((8, 1), "float"), (dims, "float"))
    assert problem == Gemm(M=8, N=7168, K=16384, dtype="fp8", scale=scale)


@pytest.mark.parametrize(("dims", "scale"), [((6, 64), "block64"), ((384, 1), "rowwise")])
def test_experts_with_as_many_blocks_as_rows_keep_their_kind_of_scale(dims, scale):
    """These are Qwen3-235B's experts at TP8, as vLLM loads them."""
    weights = ((128, 384, 4096), FP8), ((128, 4096, 192), FP8)
    routing = ((8, 8), "float"), ((8, 8), "int")
    x, w1_scale = ((8, 4096), "c10::BFloat16"), ((128, *dims), "float")
    problem = call("vllm::fused_experts", x, *weights, *routing, w1_scale)
    assert isinstance(problem, Moe)
    assert (problem.inter_dim, problem.scale) == (192, scale)
