"""Norms and attention on a real GPU, of either make. Skipped without one."""

import json

import pytest
import torch

import tuner
from tuner.gpu.device import Gpu
from tuner.kernels import registry
from tuner.kernels.candidate import Candidate
from tuner.measure.bench import Setup
from tuner.measure.check import Checker
from tuner.measure.trial import Trial
from tuner.ops.attention import Attention
from tuner.ops.norm import Norm
from tuner.ops.workload import Random
from tuner.shapes import lists
from tuner.shapes.shape import Shape

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"),
]


def attention(**shape):
    sizes = {"batch": 2, "heads": 8, "kv_heads": 2, "seq": 200, "head_dim": 64, "dtype": "bf16"}
    return Attention(**sizes | {"causal": True} | shape)


CALLS = {
    Norm(M=27, N=1000, dtype="bf16", residual=True): lambda x, w, _, r: tuner.rms_norm(
        x, w, residual=r
    ),
    Norm(M=27, N=4096, dtype="fp16", norm="layer"): lambda x, w, b, _: tuner.layer_norm(
        x, w, b, 1e-6
    ),
    attention(kv_seq=700): lambda q, k, v: tuner.attention(q, k, v, causal=True),
    attention(page_size=1): lambda *tensors: tuner.paged_attention(*tensors, 200, 200),
}


def inputs_and_checker(problem):
    gpu, workload = Gpu(0), problem.workload()
    inputs = workload.inputs(Random(gpu.device, gpu.where))
    return inputs, Checker(workload, inputs)


@pytest.mark.parametrize("problem", CALLS, ids=str)
def test_tuned_winner_is_right_eagerly_and_in_a_graph(tune, tmp_path, problem):
    (tmp_path / "shapes.csv").write_text(lists.render([Shape(problem)]))
    done = tune(f"{problem.op} --shapes shapes.csv --json")
    (outcome,) = json.loads(done.stdout)
    assert not {"wrong result", "crashed", "failed to launch"} & set(outcome["rejected"])

    tuner.configure("results")
    inputs, checker = inputs_and_checker(problem)
    assert checker.judge(CALLS[problem](*inputs), 1).passed
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = CALLS[problem](*inputs)
    graph.replay()
    assert checker.judge(captured, 1).passed


@pytest.mark.parametrize("kv_seq", [None, 333])
@pytest.mark.parametrize("which", [{"lse": True}, {"backward": True}], ids=str)
def test_torchs_flash_kernels_match_the_reference(which, kv_seq):
    problem = attention(**which, kv_seq=kv_seq)
    gpu, candidate = Gpu(0), Candidate("vendor", "torch")
    if objection := registry.why_invalid(problem, gpu.device, candidate):
        pytest.skip(objection)
    verdict = Setup(problem, gpu).check(Trial(problem, candidate, ()))
    assert verdict.passed, verdict
