"""Makes torch claim eight AMD GPUs. A tensor on one of them is a meta tensor: it has no values."""

import collections
import contextlib
import os
import re
from types import SimpleNamespace
from unittest import mock

import torch
import torch._dynamo
import torch.distributed
import transformers.modeling_utils  # noqa: F401  It would probe the GPU if it were imported later.
from torch.overrides import TorchFunctionMode
from torch.testing._internal.distributed.fake_pg import FakeStore

from tests.judge.inside import events
from tuner.devices import parse_target

TARGET = parse_target(os.environ["TUNE_TEST_TARGET"])
NAME = f"AMD Instinct {TARGET.card}"
GPUS = 8
GPU, META = torch.device("cuda", 0), torch.device("meta")

PYTHON_OPS = {}
"""The Python bodies that custom ops registered for the GPU, by the ops' qualified names."""

_ATTRIBUTES = {
    torch.Tensor.device.__get__: GPU,
    torch.Tensor.is_cuda.__get__: True,
    torch.Tensor.is_meta.__get__: False,
    torch.Tensor.get_device: 0,
    torch.Tensor.data_ptr: 2**20,
    torch.Tensor.record_stream: None,
}
# Code that reads a value from the GPU finds that every element is 1.
_READS = {"item": 1, "__int__": 1, "__index__": 1, "__float__": 1.0}
_READS |= dict.fromkeys(("__bool__", "is_nonzero", "equal", "allclose"), True)


def install():
    _claim_gpus()
    _pretend_ranks()
    torch.compile = lambda function=None, **_: function or (lambda function: function)
    _MetaAsGpu().__enter__()


class _MetaAsGpu(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), getattr(function, "__name__", "")
        if isinstance(function, torch._ops.OpOverload | torch._ops.OpOverloadPacket):
            packet = getattr(function, "overloadpacket", function)
            if body := PYTHON_OPS.get(packet._qualified_op_name):
                with self:
                    return body(*args, **kwargs)
        elif args and _is_on_gpu(args[0]):
            if function in _ATTRIBUTES:
                return _ATTRIBUTES[function]
            if name in _READS:
                return _READS[name]
            if name in ("cpu", "tolist") or (name == "to" and _names_cpu(args, kwargs)):
                ones = torch.ones(args[0].shape, dtype=args[0].dtype, device="cpu")
                return ones.tolist() if name == "tolist" else ones
        elif name == "pin_memory" or (name == "copy_" and _is_on_gpu(args[1])):
            return args[0]
        if name == "cuda":
            return args[0].to(META)
        kwargs.pop("pin_memory", None)
        if function is not torch.device:
            args = [META if _names_gpu(argument) else argument for argument in args]
            if _names_gpu(kwargs.get("device")) or isinstance(kwargs.get("device"), int):
                kwargs["device"] = META
        with _noted(name, args, kwargs):
            if name == "_scaled_mm":  # Its meta kernel applies NVIDIA's rules.
                shape = len(args[0]), args[1].shape[1]
                return torch.empty(shape, dtype=kwargs.get("out_dtype"), device=META)
            return function(*args, **kwargs)


def _noted(name, args, kwargs):
    """Returns the context that notes a call of torch, if it is a matrix product."""
    if name == "linear":
        return events.gemm("torch.linear", *args, **kwargs)
    if name == "addmm":
        return events.gemm("torch.linear", args[1], args[2].mT, args[0])
    if name in ("matmul", "__matmul__", "mm", "bmm") and args[1].dim() > 1:
        op = "torch.bmm" if args[1].dim() > 2 else "torch.linear"
        return events.gemm(op, args[0], args[1].mT, out=kwargs.get("out_dtype"))
    if name == "_scaled_mm":
        scale = args[3] if len(args) > 3 else kwargs["scale_b"]
        details = {"bias": kwargs.get("bias"), "rowwise": scale.numel() > 1}
        return events.gemm("torch._scaled_mm", args[0], args[1].mT, **details)
    return contextlib.nullcontext()


def _is_on_gpu(value):
    with torch._C.DisableTorchFunction():
        return isinstance(value, torch.Tensor) and value.is_meta


def _names_gpu(value):
    return isinstance(value, str | torch.device) and re.fullmatch(r"cuda(:\d+)?", str(value))


def _names_cpu(args, kwargs):
    place = args[1] if len(args) > 1 else kwargs.get("device")
    return isinstance(place, str | torch.device) and str(place) == "cpu"


class _Idle:
    """Stands in for a stream, an event or a graph. Every method does nothing."""

    cuda_stream, device, device_index = 0, GPU, 0

    def __init__(self, *_, **__):
        pass

    def __enter__(self):
        return self

    def __exit__(self, *_):
        pass

    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        return lambda *_, **__: None


def _claim_gpus():
    capability, memory = (9, int(TARGET.gfx[4])), TARGET.memory_bytes
    properties = SimpleNamespace(
        name=NAME,
        gcnArchName=f"{TARGET.gfx}:sramecc+:xnack-",
        multi_processor_count=TARGET.cu_num,
        major=capability[0],
        minor=capability[1],
        total_memory=memory,
        shared_memory_per_block=TARGET.architecture.lds_bytes,
        max_threads_per_multi_processor=2048,
        warp_size=64,
        L2_cache_size=4 * 2**20,
        is_integrated=False,
        uuid="0",
        **dict.fromkeys(("pci_domain_id", "pci_bus_id", "pci_device_id"), 0),
    )
    answers = {
        **dict.fromkeys(("is_available", "_is_compiled", "is_bf16_supported"), True),
        **dict.fromkeys(("device_count", "_device_count_amdsmi"), GPUS),
        **dict.fromkeys(("current_device", "current_device_index"), 0),
        **dict.fromkeys(("memory_allocated", "max_memory_allocated", "memory_reserved"), 0),
        **dict.fromkeys(("mem_get_info", "get_memory_info"), (memory, memory)),
        **dict.fromkeys(("current_stream", "default_stream", "stream"), _Idle()),
        **dict.fromkeys(("set_device", "set_device_index", "set_stream", "synchronize")),
        **dict.fromkeys(("init", "_lazy_init", "manual_seed", "manual_seed_all")),
        **dict.fromkeys(("empty_cache", "reset_peak_memory_stats")),
        "current_accelerator": GPU,
        "get_device_properties": properties,
        "get_device_name": NAME,
        "get_device_capability": capability,
        "is_current_stream_capturing": False,
        "memory_stats": collections.defaultdict(int),
    }
    for module in (torch.cuda, torch.accelerator):
        for name in answers.keys() & vars(module).keys():
            setattr(module, name, _answering(answers[name]))
    for name in ("CUDAGraph", "graph_pool_handle", "Stream", "Event", "device"):
        setattr(torch.cuda, name, _Idle)
    torch.Event = torch.Stream = torch.accelerator.device_index = _Idle
    torch.cuda.graph = _capturing
    torch.version.hip = "7.2.26015"
    torch.get_device_module = _answering(torch.cuda)
    torch._C._cuda_getCurrentRawStream = _answering(0)
    torch._C._cuda_getAllocatorBackend = _answering("none")
    context = torch.utils._device.DeviceContext
    start = context.__init__
    context.__init__ = lambda self, place: start(self, META if _names_gpu(place) else place)


def _answering(answer):
    return lambda *_, **__: answer


def _capturing(*_, **__):
    return mock.patch.object(torch.cuda, "is_current_stream_capturing", _answering(True))


def _pretend_ranks():
    """Makes this process the first rank of a group whose other ranks do not exist."""
    distributed = torch.distributed
    start, new_group = distributed.init_process_group, distributed.new_group

    def init_process_group(*_, world_size, rank, **__):
        start("fake", store=FakeStore(), world_size=world_size, rank=rank)

    distributed.init_process_group = init_process_group
    distributed.new_group = lambda ranks=None, *_, **__: new_group(ranks, backend="fake")
    for name in ("barrier", "monitored_barrier", "broadcast", "all_reduce"):
        setattr(distributed, name, _answering(None))
    distributed.all_gather_into_tensor = distributed.reduce_scatter_tensor = _answering(None)
