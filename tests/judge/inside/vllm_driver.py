"""Starts vLLM's own worker as the first rank: its loader, its profile run and its graph capture."""

import contextlib

import torch
from vllm.config import CompilationMode, CUDAGraphMode
from vllm.distributed import parallel_state
from vllm.distributed.device_communicators.all2all import AgRsAll2AllManager
from vllm.distributed.device_communicators.base_device_communicator import DeviceCommunicatorBase
from vllm.distributed.device_communicators.shm_broadcast import MessageQueue
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.kernels.linear.fp8.pytorch import TorchFp8LinearKernel
from vllm.model_executor.model_loader.dummy_loader import DummyModelLoader
from vllm.model_executor.models import registry
from vllm.platforms import current_platform
from vllm.usage.usage_lib import UsageContext
from vllm.utils.argparse_utils import FlexibleArgumentParser
from vllm.v1.attention.backends.mla.rocm_aiter_mla import AiterMLAHelper
from vllm.v1.engine.core import EngineCore
from vllm.v1.executor.uniproc_executor import UniProcExecutor
from vllm.v1.worker import gpu_worker
from vllm.v1.worker.gpu import dp_utils

from tests.judge.inside import events

_FLAGS = ("--load-format=dummy", "--skip-tokenizer-init", "--distributed-executor-backend=mp")


class LoneCommunicator(DeviceCommunicatorBase):
    """Gives each collective's result the size that it would have with the other ranks there."""

    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.all2all_manager = AgRsAll2AllManager(self.cpu_group) if self.use_all2all else None

    def all_gatherv(self, x, dim=0, sizes=None):
        if isinstance(x, list):
            return [self.all_gatherv(part) for part in x]
        return torch.cat([x] * self.world_size)

    def reduce_scatterv(self, x, dim=0, sizes=None):
        return x[: len(x) // self.world_size]

    def dispatch(self, *args, **kwargs):
        return self.all2all_manager.dispatch(*args, **kwargs)

    def combine(self, *args, **kwargs):
        return self.all2all_manager.combine(*args, **kwargs)


def serve(model, flags):
    _stay_in_this_process()
    # For more than 16 heads, vLLM asks a function that AITER e4048607 does not have yet.
    AiterMLAHelper.resolve_padded_mla_num_heads = lambda heads, *_, **__: heads
    parser = EngineArgs.add_cli_args(FlexibleArgumentParser())
    arguments = EngineArgs.from_cli_args(parser.parse_args(["--model", model, *_FLAGS, *flags]))
    config = arguments.create_engine_config(UsageContext.OPENAI_API_SERVER)
    _run_eagerly(config.compilation_config)
    DummyModelLoader.load_weights = lambda self, network, _: events.watch(network)
    core = EngineCore.__new__(EngineCore)
    core.model_executor, core.vllm_config = UniProcExecutor(config), config
    core.available_gpu_memory_for_kv_cache = -1
    core._initialize_kv_caches(config)


def _run_eagerly(compilation):
    """Turns `torch.compile` off, after vLLM has chosen the defaults that go with it."""
    compilation.mode = CompilationMode.NONE
    compilation.cudagraph_mode = CUDAGraphMode.FULL_DECODE_ONLY
    TorchFp8LinearKernel.get_output_padding = lambda self: None  # as in a compiled model


def _stay_in_this_process():
    registry._run_in_subprocess = lambda function: function()
    parallel_state.in_the_same_node_as = lambda group, source_rank=0: [True] * group.size()
    parallel_state.GroupCoordinator.graph_capture = lambda self, context=None: (
        contextlib.nullcontext(context)
    )
    MessageQueue.create_from_process_group = lambda *_, **__: None
    communicator = f"{__name__}.{LoneCommunicator.__name__}"
    type(current_platform).get_device_communicator_cls = classmethod(lambda _: communicator)
    gpu_worker.kernel_warmup = lambda *_, **__: None
    dp_utils.should_skip_dp_coordination = lambda: True  # every rank has this rank's batch
