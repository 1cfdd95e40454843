"""`tune record` around a program that runs on the GPU as a server does."""

import pytest
import torch

from tests.record import compiled_model
from tests.record.support import record
from tuner.ops.gemm import Gemm

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"),
]


def test_every_gemm_of_a_compiled_and_captured_model_in_a_child_process_is_recorded():
    recording = record(compiled_model.program("inductor"))
    compiled_model.assert_has_every_gemm(recording)
    (gpu,) = recording.gpus
    assert gpu.cu_num == torch.cuda.get_device_properties(0).multi_processor_count


TUNED_AND_TRITON = """
import triton, triton.language as tl
load_plugins()

@triton.jit
def matmul_kernel(a_ptr, b_ptr, c_ptr, M: tl.constexpr, N: tl.constexpr, K: tl.constexpr):
    m, n, k = tl.arange(0, M), tl.arange(0, N), tl.arange(0, K)
    a, b = tl.load(a_ptr + m[:, None] * K + k), tl.load(b_ptr + n * K + k[:, None])
    tl.store(c_ptr + m[:, None] * N + n, tl.dot(a, b).to(tl.bfloat16))

wide, w = (torch.randn(32, k, device="cuda").bfloat16() for k in (128, 64))
x = wide[:, :64].contiguous()
torch.cuda.tunable.enable()
x[:8] @ w.T
torch.cuda.tunable.tuning_enable(False)
wide[:8, :64] @ w.T
expected = x[:16] @ w.T
out = torch.empty_like(expected)
matmul_kernel[(1,)](x[:16], w, out, 16, 32, 64)
torch.testing.assert_close(out, expected, atol=0.1, rtol=0.05)
"""


def test_a_row_of_tunable_op_and_a_triton_launch_are_recorded():
    calls = record(TUNED_AND_TRITON).calls
    layer = Gemm(M=1, N=32, K=64, dtype="bf16")
    assert [(call.problem, call.route, bool(call.row)) for call in calls] == [
        (layer.resized(8), "aten::mm", True),
        (layer.resized(8), "aten::mm", False),  # its input has another stride
        (layer.resized(16), "aten::mm", False),
        (layer.resized(16), "triton::matmul_kernel", False),
    ]
