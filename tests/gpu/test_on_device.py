"""What only a real GPU, of either make, can show. Skipped without one."""

import json
import subprocess
import sys

import pytest
import torch

import tuner
from tests import rig
from tuner.gpu.device import Gpu
from tuner.kernels.candidate import Candidate
from tuner.measure.bench import Setup
from tuner.measure.check import Checker
from tuner.ops.gemm import Gemm
from tuner.ops.moe import Moe
from tuner.ops.workload import Random

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"),
]


def call_gemm(problem, x, w, x_scale, w_scale, bias, row_counts):
    return tuner.gemm(
        x, w, x_scale, w_scale, bias, row_counts=row_counts, preshuffled=problem.preshuffle
    )


def call_moe(problem, *inputs):
    return tuner.moe(*inputs[:-1], expert_map=inputs[-1], preshuffled=problem.preshuffle)


MOE = {"tokens": 32, "model_dim": 1024, "inter_dim": 256, "experts": 17, "topk": 3}
CASES = [
    (call_gemm, Gemm(M=32, N=1008, K=4112, dtype="int8", bias=True)),
    (call_gemm, Gemm(M=32, N=1001, K=333, dtype="fp16")),
    (call_gemm, Gemm(M=32, N=512, K=2048, dtype="fp8", scale="tensor")),
    (call_gemm, Gemm(M=32, N=512, K=2048, dtype="fp8", preshuffle=True)),
    (call_gemm, Gemm(M=32, N=512, K=512, dtype="bf16", B=4)),
    (call_gemm, Gemm(M=32, N=512, K=512, dtype="fp8", B=4, grouped=True)),
    (call_moe, Moe(**MOE, dtype="fp8")),
    (call_moe, Moe(**MOE, dtype="bf16", ep=2)),
]


@pytest.mark.parametrize(("call", "problem"), CASES, ids=[str(problem) for _, problem in CASES])
def test_tuned_winner_is_dispatched_eagerly_compiled_and_in_a_graph(tune, tmp_path, call, problem):
    gpu = Gpu(0)
    problem = problem.with_device_defaults(gpu.device)
    cells = problem.cells()
    (tmp_path / "shapes.csv").write_text(f"{','.join(cells)}\n{','.join(cells.values())}\n")
    done = tune(f"{problem.op} --shapes shapes.csv --json")
    assert done.exit_code == 0, done.output
    (outcome,) = json.loads(done.stdout)
    assert outcome["measured"]
    assert not {"wrong result", "crashed", "failed to launch"} & set(outcome["rejected"])

    tuner.configure("results", miss_log="misses")
    served = problem.resized(27)
    workload = served.workload()
    inputs = workload.inputs(Random(gpu.device, gpu.where))
    checker = Checker(workload, inputs)
    assert checker.judge(call(served, *inputs), 16).passed

    compiled = torch.compile(lambda *tensors: call(served, *tensors), fullgraph=True)
    assert checker.judge(compiled(*inputs), 16).passed
    torch.compiler.reset()

    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = call(served, *inputs)
    captured.fill_(float("nan"))
    graph.replay()
    assert checker.judge(captured, 16).passed
    assert not (tmp_path / "misses").exists()


@pytest.mark.parametrize("dtype", ["bf16", "fp8", "int8"])
def test_matrix_vector_kernel_matches_the_reference(dtype):
    gpu, problem = Gpu(0), Gemm(M=1, N=1001, K=5000, dtype=dtype, bias=True)
    candidate = Candidate("triton", "triton_gemv_4x2048_w2")
    (trial,) = rig.build_all([(problem, candidate)], gpu.device).values()
    verdict = Setup(problem, gpu).check(trial)
    assert verdict.passed, verdict


def test_copy_to_the_host_in_a_capture_is_told_from_other_errors():
    script = """if True:
        import torch
        from tuner.gpu.device import CaptureError, Gpu
        gpu = Gpu(0)
        gpu.activate()
        x = torch.ones(1, device=gpu.where)
        try:
            gpu.timer(x.item)
        except CaptureError as error:
            print("invalidated:", error)
    """
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.stdout.startswith("invalidated:"), done.stderr
