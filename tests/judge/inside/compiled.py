"""Stands in for compiled code: the servers' own ops, Triton's launches and absent packages."""

import importlib.abc
import importlib.machinery
import os
import re
import sys
import types
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime import autotuner, jit

from tests.judge.inside import aiter_hooks, events
from tests.judge.inside.device import GPU, GPUS, NAME, PYTHON_OPS, TARGET

_ABSENT = re.compile(
    r"(amdsmi|xgrammar|llguidance|torchvision|openai_harmony|mistral_common|IPython|sgl_kernel"
    r"|flash_attn|torch_memory_saver|vllm\._(rocm_|moe_)?C\w*|sglang\.srt\.entrypoints\.engine)(\.|$)"
)
_IS_SGLANG_WITHOUT_AITER = "sglang" in sys.argv and os.environ["SGLANG_USE_AITER"] == "0"
_COMPILED_NAMESPACES = re.compile(r"_C|_C_\w+|_rocm_C|_moe_C|sgl_kernel")
_TRITON_PRODUCTS = re.compile(r"gemm|matmul|_mm|bmm|fused_moe_kernel|router|linear")
_TRITON_HELPERS = re.compile(r"reduce|finalize|epilogue")


def install():
    sys.meta_path[:0] = [_AbsentPackages(), aiter_hooks.Finder()]
    _describe_gpus()
    _replace_ops()
    _replace_triton()


def _skinny_gemm(name, x, weight, bias=None):
    with events.gemm(name, x, weight, bias):
        return x.new_empty(*x.shape[:-1], len(weight))


_OPS_WITH_RESULTS = {
    "wvSplitK": lambda w, x, bias, *_: _skinny_gemm("wvSplitK", x, w, bias),
    "wvSplitKQ": lambda w, x, bias, *_: _skinny_gemm("wvSplitKQ", x, w, bias),
    "wvSplitKrc": lambda x, w, bias, *_: _skinny_gemm("wvSplitKrc", x, w, bias),
    "LLMM1": lambda w, x, *_: _skinny_gemm("LLMM1", x, w),
    "get_cuda_view_from_cpu_tensor": lambda x: x.cuda(),
    "flash_attn_varlen_func": lambda q, k, v, **_: q.new_empty(*q.shape[:-1], v.shape[-1]),
    "weak_ref_tensor": lambda x: x,
}


class _CompiledOp:
    def __init__(self, name):
        self.__name__, self.default = name, self

    def __call__(self, *args, **kwargs):
        run = _OPS_WITH_RESULTS.get(self.__name__)
        return run(*args, **kwargs) if run else None


def _replace_ops():
    library, namespace = torch.library.Library, torch._ops._OpNamespace
    register, find = library.impl, namespace.__getattr__

    def impl(self, name, function, dispatch_key="", **options):
        if isinstance(name, str) and dispatch_key == "CUDA":
            PYTHON_OPS[name if "::" in name else f"{self.ns}::{name}"] = function
        return register(self, name, function, dispatch_key, **options)

    def getattr_or_stand_in(self, name):
        try:
            return find(self, name)
        except AttributeError:
            if name.startswith("__") or not _COMPILED_NAMESPACES.fullmatch(self.name):
                raise
            return _CompiledOp(name)

    library.impl, namespace.__getattr__ = impl, getattr_or_stand_in
    torch.library.register_fake = lambda op, fake=None, **_: fake or (lambda fake: fake)


def _replace_triton():
    driver = mock.MagicMock()
    driver.get_current_target = lambda: GPUTarget("hip", TARGET.gfx, 64)
    driver.get_current_device = lambda: 0
    driver.get_active_torch_device = lambda: GPU
    driver.utils.get_device_properties = lambda *_: {
        "multiprocessor_count": TARGET.cu_num,
        "max_shared_mem": TARGET.architecture.lds_bytes,
        "warpSize": 64,
    }
    triton.runtime.driver.set_active(driver)
    triton.backends.backends["amd"].driver.is_active = staticmethod(lambda: True)
    triton.backends.backends["nvidia"].driver.is_active = staticmethod(lambda: False)
    jit.JITFunction.run = _launch
    for wrapper in (autotuner.Autotuner, autotuner.Heuristics):
        wrapper.run = lambda self, *args, **kwargs: self.fn.run(*args, **kwargs)


def _launch(kernel, *args, **kwargs):
    """Notes a Triton kernel that multiplies matrices. Its operands tell the size and the weight."""
    name = kernel.fn.__name__
    named = dict(zip(kernel.arg_names, args, strict=False)) | kwargs
    matrices = [value for value in named.values() if torch.is_tensor(value) and value.dim() > 1]
    if not _TRITON_PRODUCTS.search(name) or _TRITON_HELPERS.search(name) or len(matrices) < 2:
        return
    x, weight = matrices[:2]
    if "fused_moe_kernel" in name:
        tiles = "x".join(str(named[f"BLOCK_SIZE_{side}"]) for side in "MNK")
        size, details = len(x), {"topk": named["top_k"], "tile": tiles}
    elif "moe_gemm" in name:  # AITER's, whose result comes first
        size, weight, details = len(named["X"]), named["W"].mT, {}
    else:
        size, details = named.get("M", x.shape[-2]), {}
        weight = weight.mT if weight.stride(-2) == 1 else weight
    with events.call(f"triton.{name}", size, weight, **details):
        pass


def _describe_gpus():
    import amdsmi

    asic = {
        "target_graphics_version": TARGET.gfx,
        "device_id": {"gfx942": "0x74a1", "gfx950": "0x75a3"}[TARGET.gfx],
        "market_name": NAME,
        "num_compute_units": TARGET.cu_num,
    }
    last_cache = {"cache_level": 3, "cache_properties": ["DATA_CACHE"], "cache_size": 256 * 1024}
    amdsmi.amdsmi_get_processor_handles = lambda: list(range(GPUS))
    amdsmi.amdsmi_get_gpu_asic_info = lambda _: asic
    amdsmi.amdsmi_get_gpu_cache_info = lambda _: {"cache": [last_cache]}
    amdsmi.amdsmi_get_gpu_memory_total = lambda *_: TARGET.memory_bytes
    amdsmi.AmdSmiException = type("AmdSmiException", (Exception,), {})


class _Anything(type):
    """Makes the members of an absent package. They are classes, so that code can subclass them."""

    def __getattr__(cls, name):
        if name == "__get_pydantic_core_schema__":
            return lambda *_: {"type": "any"}
        if name.startswith("__"):
            raise AttributeError(name)
        return _Anything(name, (), {})

    def __call__(cls, *args, **kwargs):
        return _OPS_WITH_RESULTS.get(cls.__name__, mock.MagicMock())(*args, **kwargs)


class _AbsentModule(types.ModuleType):
    __path__, __all__, __version__ = (), (), "0.3.1"

    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        setattr(self, name, _Anything(name, (), {}))
        return getattr(self, name)


class _AbsentPackages(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def find_spec(self, name, path, target=None):
        # SGLang imports AITER on ROCm even when it is told not to use it.
        is_unused = name.partition(".")[0] == "aiter" and _IS_SGLANG_WITHOUT_AITER
        if is_unused or _ABSENT.match(name):
            return importlib.machinery.ModuleSpec(name, self, is_package=True)
        return None

    def create_module(self, spec):
        return _AbsentModule(spec.name)

    def exec_module(self, module):
        pass
