"""Starts SGLang's own model runner as the first rank: its loader, its graphs and one prefill."""

import argparse
import os
from types import SimpleNamespace
from unittest import mock

import torch
from sglang.benchmark import model_batch
from sglang.kernels.ops.gemm import smallm_fp8_blockscale_gfx950, smallm_fp8_gfx950
from sglang.srt.distributed import parallel_state
from sglang.srt.managers.scheduler_components import dp_attn
from sglang.srt.model_loader import loader
from sglang.srt.plugins import load_plugins
from sglang.srt.server_args import ServerArgs
from sglang.srt.utils import device

from tests.judge.deployments import PREFILL_TOKENS
from tests.judge.inside import events
from tests.judge.inside.device import TARGET

_FLAGS = (
    *("--load-format=dummy", "--skip-tokenizer-init", "--host=127.0.0.1"),
    *("--disable-custom-all-reduce", "--max-total-tokens=1048576"),
)


@torch.no_grad()
def serve(model, flags):
    _stay_in_this_process()
    _replace_hip_kernels(smallm_fp8_blockscale_gfx950)
    _replace_hip_kernels(smallm_fp8_gfx950)
    load_plugins()
    if os.environ["SGLANG_USE_AITER"] == "0":  # Its attention would still be AITER's.
        flags = [*flags, "--attention-backend=triton"]
    parser = argparse.ArgumentParser()
    ServerArgs.add_cli_args(parser)
    arguments = ServerArgs.from_cli_args(
        parser.parse_args(["--model-path", model, *_FLAGS, *flags])
    )
    arguments.resolve_once()
    loader.initialize_dummy_weights = lambda network, *_, **__: events.watch(network)
    ports = SimpleNamespace(nccl_port=1)
    runner = model_batch._load_rank_model(arguments, ports, 0, 0, False)[0].torch_runner
    runner.sample = lambda *_: None
    requests = model_batch.prepare_synthetic_inputs_for_latency_test(1, PREFILL_TOKENS)
    requests[0].rid = "prefill"  # DP attention takes a request's id for a string
    model_batch.extend(requests, runner)


def _stay_in_this_process():
    start = parallel_state.GroupCoordinator.__init__

    def start_without_fast_paths(self, *args, **kwargs):
        switches = [name for name in kwargs if name.startswith("use_")]
        off = {name: False for name in switches if name != "use_device_communicator"}
        start(self, *args, **kwargs | off)

    parallel_state.GroupCoordinator.__init__ = start_without_fast_paths
    parallel_state.in_the_same_node_as = lambda group, source_rank=0: [True] * group.size()
    # Every rank of DP attention has this rank's batch.
    dp_attn.exchange_sync_rows = lambda rows, own, **_: rows.view(-1, len(own)).copy_(own)
    device.get_amdgpu_memory_capacity = lambda: TARGET.memory_bytes // 2**20
    model_batch.bootstrap._prewarm_nccl = model_batch.get_tokenizer = lambda *_, **__: None


def _replace_hip_kernels(module):
    """SGLang compiles these GEMMs with hipcc as it starts. Their arguments tell M, N and K."""
    make_arguments = module.Args

    def noted_arguments(*values):
        arguments = make_arguments(*values)
        weight = torch.empty(arguments.N, arguments.lda, dtype=torch.float8_e4m3fn, device="meta")
        with events.call("smallm_fp8", arguments.M, weight):
            return arguments

    module.Args = noted_arguments
    for name in ("build_gfx950_module", "HipKernel", "hip_lib", "check_hip"):
        setattr(module, name, mock.MagicMock())
