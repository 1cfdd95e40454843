"""The recorder in a process with real torch, Triton and AITER."""

import pickle
from dataclasses import replace
from pathlib import Path

import pytest

from tests import cpu_aiter
from tests.record import compiled_model
from tests.record.support import record
from tuner.ops.gemm import Gemm
from tuner.ops.moe import Moe

pytestmark = pytest.mark.slow


def routes(recording):
    return {(call.problem, call.route, call.table, call.row) for call in recording.calls}


def test_every_gemm_of_a_compiled_model_in_a_child_process_is_recorded():
    compiled_model.assert_has_every_gemm(record(compiled_model.program("aot_eager")))


EAGER = """
import threading, triton, triton.language as tl
x, w = torch.randn(5, 64).bfloat16(), torch.randn(32, 64).bfloat16()
before = x @ w.T
triton.runtime.jit.JITFunction.run = lambda *_, **__: None  # there is no GPU to launch on
load_plugins("sglang.srt.plugins")
load_plugins("sglang.srt.plugins")

library = torch.library.Library("_rocm_C", "DEF")
library.define("wvSplitK(Tensor in_a, Tensor in_b, Tensor? in_bias, int CuCount) -> Tensor")
library.impl("wvSplitK", lambda w, x, *_: x @ w.T, "CPU")

@triton.jit
def _gemm_a16_w16_kernel(a_ptr, b_ptr, c_ptr, M, N, K, BLOCK: tl.constexpr):
    pass

@triton.jit
def _gemm_a16_w16_reduce_kernel(a_ptr, b_ptr, M, N):
    pass

assert torch.equal(x @ w.T, before)
with torch.inference_mode():
    assert torch.equal(torch.ops._rocm_C.wvSplitK(w, x[:2], None, 304), before[:2])
thread = threading.Thread(target=lambda: torch.addmm(before[:3], x[:3], w.T))
thread.start()
thread.join()
_gemm_a16_w16_kernel[(1,)](x[:4], w.T, before, 4, 32, 64, BLOCK=16)
_gemm_a16_w16_reduce_kernel[(1,)](x, w, 4, 32)
torch.mm(x[:1], w.T, out=torch.empty_like(before[:1]))  # as Inductor calls it
torch.baddbmm(before[None], x[None], w.T[None])
"""


def test_each_route_is_named_and_a_call_inside_another_is_not_counted_twice():
    recording = record(EAGER, SGLANG_PLUGINS="another")
    layer = Gemm(M=1, N=32, K=64, dtype="bf16")
    assert routes(recording) == {
        (layer.resized(5), "aten::mm", "tunableop", ""),
        (layer.resized(1), "aten::mm", "tunableop", ""),
        (layer.resized(2), "_rocm_C::wvSplitK", "", ""),
        (layer.resized(3), "aten::addmm", "tunableop", ""),
        (layer.resized(4), "triton::_gemm_a16_w16_kernel", "", ""),
    }
    assert recording.layers == {layer: 1}
    assert recording.shapeless_ops == ("aten::baddbmm",)


THROUGH_AITER = """
import pickle
from tests.cpu_aiter import hooks, serving

hooks.install()
load_plugins()
from aiter.ops import gemm_op_a8w8
gemm_op_a8w8.get_CKGEMM_config(999, 256, 512, "{table}")  # a search, as vLLM makes at load
for problem in pickle.load(open("problems.pickle", "rb")):
    serving.check(problem)
"""
BLOCK = Gemm(M=16, N=256, K=512, dtype="fp8", scale="block")
KERNEL = (
    "a8w8_blockscale_1x128x128_256x16x128x256_16x16_16x16_1x2_16x16x1_16x16x1_1x16x1x16_8_1x2"
    "_intrawave_v1"
)


def test_aiters_calls_have_the_key_of_its_lookup_and_the_row_that_answered():
    table = "a8w8_blockscale_tuned_gemm.csv"
    row = {"gfx": "gfx942", "cu_num": 304, "M": 16, "N": 256, "K": 512, "libtype": "ck"}
    row |= {"kernelId": 7, "splitK": 0, "us": 9.5, "kernelName": KERNEL}
    root = cpu_aiter.copy("aiter-copy", {table: [row]})
    layer = {"model_dim": 256, "inter_dim": 128, "experts": 4, "topk": 2, "preshuffle": True}
    expected = {
        BLOCK: KERNEL,
        BLOCK.resized(40): "",
        replace(BLOCK, N=128, out_dtype="fp16"): "",
        replace(BLOCK, scale="rowwise", preshuffle=True): "",
        Gemm(M=24, N=256, K=512, dtype="bf16", bias=True): "",
        Moe(tokens=20, **layer, dtype="bf16", activation="gelu"): "",
    }
    Path("problems.pickle").write_bytes(pickle.dumps(list(expected)))
    program = THROUGH_AITER.format(table=root / "aiter/configs" / table)
    recording = record(program, **cpu_aiter.environment(root, "."))
    assert {c.problem: c.row for c in recording.calls if c.table == "aiter"} == expected
