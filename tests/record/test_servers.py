"""`tune record` around the real vLLM and SGLang, which load the recorder as one of their plugins.

The judge watches the same run by other means, so the two must list the same calls.
"""

import subprocess
import sys

import pytest

from tests import judge
from tuner.aiter import formats
from tuner.ops.moe import Moe
from tuner.shapes.recordings import read_recording

pytestmark = pytest.mark.slow

# The judge answers these ops itself, before they reach torch's dispatcher.
ANSWERED_BY_THE_JUDGE = ("wvSplitK", "LLMM1", "torch._scaled_mm")


def record(server, deployment, folder, *, aiter):
    path, served = folder / "calls.jsonl", judge.DEPLOYMENTS[deployment]
    command = [sys.executable, "-m", "tuner", "record", "-o", path, "--"]
    command += judge.command(server, [served], folder, sizes=(1, 16))
    environment = judge.environment(server, "mi300x", folder, aiter=aiter)
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-5000:]
    assert "could not record" not in done.stderr + done.stdout
    return read_recording(path, [].append), judge.read_calls(folder, served)


def weight_of(problem):
    """Returns the shape that the judge gives a call's weights."""
    if isinstance(problem, Moe):
        return problem.local_experts, 2 * problem.inter_dim, problem.model_dim
    return (problem.B, problem.N, problem.K) if problem.batched else (problem.N, problem.K)


@pytest.mark.parametrize("server", judge.SERVERS)
def test_without_aiter_each_layer_is_recorded_at_each_size(server, tmp_path):
    recording, judged = record(server, "mixtral", tmp_path, aiter=False)
    recorded = {(weight_of(call.problem), call.problem.size) for call in recording.calls}
    visible = [call for call in judged if not call.op.startswith(ANSWERED_BY_THE_JUDGE)]
    # The judge lists both launches of the Triton MoE kernel. The second has one expert a row.
    visible = [call for call in visible if "topk=1" not in call.details.split()]
    assert {(call.shape, size) for call in visible for size in call.sizes} <= recorded
    assert {call.table for call in recording.calls} == {"tunableop", "triton-moe"}
    assert [gpu.gfx for gpu in recording.gpus] == ["gfx942"]


@pytest.mark.parametrize("server", judge.SERVERS)
def test_with_aiter_the_keys_and_rows_are_those_of_its_lookups(server, tmp_path):
    recording, judged = record(server, "deepseek-ep8", tmp_path, aiter=True)
    through_aiter = [call for call in recording.calls if call.table == "aiter"]
    recorded = {
        (formats.format_of(c.problem).variable, weight_of(c.problem), c.problem.size, bool(c.row))
        for c in through_aiter
    }
    assert recorded == {
        (f"AITER_CONFIG_{call.table}", call.shape, size, bool(call.row))
        for call in judged
        for size in call.sizes
        if call.table
    }
    strides = {(*call.shape, call.stride) for call in judged if call.table and call.stride}
    gemms = [call.problem for call in through_aiter if call.problem.op == "gemm"]
    assert {(gemm.N, gemm.K, gemm.w_stride) for gemm in gemms if gemm.row_pad} == strides
    (layer,) = {call.problem.resized(1) for call in through_aiter if call.problem.op == "moe"}
    (key,) = {call.key for call in judged if call.table == "FMOE"}
    cells = formats.MOE.cells(layer, "gfx942")
    assert key.split()[:4] == [cells[n] for n in ("model_dim", "inter_dim", "expert", "topk")]
