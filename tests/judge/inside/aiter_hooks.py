"""Imports the real AITER with its kernels left out, and notes its calls and its table lookups.

`aiter.ops.triton` stays real, because vLLM chooses routes by its answers.
"""

import functools
import importlib.abc
import importlib.machinery
import inspect
import re
import sys
import tempfile
from types import SimpleNamespace

from tests.cpu_aiter import hooks, kernels
from tests.judge.inside import events
from tests.judge.inside.device import TARGET

_MOCKED = re.compile(r"flydsl|aiter\.ops\.flydsl\.kernels\.|csrc\.cpp_itfs\.")
_HOST_FUNCTIONS = ("get_padded_m", "moe_sorting_opus_get_workspace_size")
_TABLES = {
    "gemm_a8w8_CK": "GEMM_A8W8",
    "gemm_a8w8_bpreshuffle": "GEMM_A8W8_BPRESHUFFLE",
    "gemm_a8w8_blockscale": "GEMM_A8W8_BLOCKSCALE",
    "gemm_a8w8_blockscale_bpreshuffle": "GEMM_A8W8_BLOCKSCALE_BPRESHUFFLE",
    "gemm_a4w4": "GEMM_A4W4",
    "gemm_a16w16": "GEMM_BF16",
    "fused_moe": "FMOE",
}
_MOE_DETAILS = ("hidden_pad", "intermediate_pad", "moe_sorting_dispatch_policy", "gate_mode")
_running = [""]


class Finder(importlib.abc.MetaPathFinder):
    def find_spec(self, name, path, target=None):
        if _MOCKED.match(name):
            return importlib.machinery.ModuleSpec(name, hooks._Finder(TARGET), is_package=True)
        if name.partition(".")[0] not in ("aiter", "jit"):
            return None
        spec = importlib.machinery.PathFinder.find_spec(name, path)
        if spec and spec.origin:
            spec.loader = _Loader(name, spec.origin)
        return spec


class _Loader(importlib.machinery.SourceFileLoader):
    def exec_module(self, module):
        super().exec_module(module)
        if module.__name__.endswith("jit.core"):
            module.compile_ops = functools.partial(_compile_ops, module)
            _merge_in_own_folder(module.AITER_CONFIG.update_config_files)
        for name, wrap in _WRAPPERS.get(module.__name__, {}).items():
            setattr(module, name, wrap(getattr(module, name), name))


def _merge_in_own_folder(merge):
    """AITER merges its tables in one fixed folder, which parallel tests would share."""
    own = {"/tmp/aiter_configs/": f"{tempfile.gettempdir()}/aiter_configs/"}
    code = merge.__code__
    merge.__code__ = code.replace(co_consts=tuple(own.get(c, c) for c in code.co_consts))


def _named(function, args, kwargs):
    return inspect.signature(function).bind(*args, **kwargs).arguments


def _compile_ops(core, module, fc_name=None, gen_fake=None, **_):
    def decorate(function):
        if fc_name and fc_name[0].isupper():
            return hooks._enumeration(core, fc_name)

        @functools.wraps(function)
        def call(*args, **kwargs):
            named = _named(function, args, kwargs)
            if function.__name__ in _HOST_FUNCTIONS:
                return getattr(kernels, function.__name__)(SimpleNamespace(**named))
            for name in ("Out", "out", "Y"):
                if named.get(name) is not None and not function.__name__.startswith("mha_"):
                    return named[name]
            return gen_fake(*args, **kwargs) if gen_fake else None

        return call

    return decorate


def _gemm(real, name):
    @functools.wraps(real)
    def call(*args, **kwargs):
        x, weight, *rest = [*args, *kwargs.values()]
        bias = kwargs.get("bias", rest[0] if name == "gemm_a16w16" and rest else None)
        _running[0] = name
        with events.gemm(f"aiter.{name}", x, weight, bias):
            return real(*args, **kwargs)

    return call


def _moe(real, name):
    @functools.wraps(real)
    def call(*args, **kwargs):
        named = _named(real, args, kwargs)
        details = {detail: named.get(detail) for detail in _MOE_DETAILS}
        details["topk"] = named["topk_ids"].shape[1]
        details["masked"] = named.get("expert_mask") is not None
        details["bias"] = named.get("bias1") is not None
        with events.call(f"aiter.{name}", len(named["hidden_states"]), named["w1"], **details):
            return real(*args, **kwargs)

    return call


def _row_name(row):
    """Returns the kernel of a tuned row. AITER's made-up rows, for its defaults, have no time."""
    return str(row.get("kernelName", row.get("kernelName1"))) if row and "us" in row else ""


def _gemm_lookup(real, name):
    @functools.wraps(real)
    def call(*args, **kwargs):
        row = real(*args, **kwargs)
        named = _named(real, args, kwargs)
        key = [value for name, value in named.items() if name not in ("M", "tuned_file")]
        events.looked_up(_TABLES.get(_running[0]), key, _row_name(row))
        return row

    return call


def _moe_lookup(real, name):
    """The function returns neither its key nor its row, so they are read from its variables."""
    uncached = real.__wrapped__

    @functools.wraps(real)
    def call(*args, **kwargs):
        def on_event(frame, event, _):
            if event == "return" and frame.f_code is uncached.__code__:
                key, row = frame.f_locals["keys"], frame.f_locals["cfg"]
                events.looked_up("FMOE", key[3:], _row_name(row))

        sys.setprofile(on_event)
        try:
            return uncached(*args, **kwargs)
        finally:
            sys.setprofile(None)

    call.__wrapped__ = uncached
    return call


def _without_newer_arguments(real, name):
    """vLLM passes these functions an argument that AITER e4048607 does not have yet."""
    known = inspect.signature(real).parameters
    return lambda *args, **kwargs: real(*args, **{n: v for n, v in kwargs.items() if n in known})


def _left_out(real, name):
    """Replaces a step of attention, which writes into its arguments and multiplies no weights."""
    return lambda *_, **__: None


_WRAPPERS = {
    "aiter.ops.gemm_op_a8w8": {
        **{name: _gemm for name in _TABLES if name.startswith("gemm_a8w8")},
        "get_CKGEMM_config": _gemm_lookup,
        "get_GEMM_config_with_quant_type": _gemm_lookup,
    },
    "aiter.ops.gemm_op_a4w4": {"gemm_a4w4": _gemm, "get_GEMM_config": _gemm_lookup},
    "aiter.tuned_gemm": {"gemm_a16w16": _gemm, "get_GEMM_A16W16_config": _gemm_lookup},
    "aiter.fused_moe": {"fused_moe": _moe, "get_2stage_cfgs": _moe_lookup},
    "aiter.ops.topk": {"topk_gating": _without_newer_arguments},
    "aiter.ops.triton.moe.moe_op_gemm_a16w4": {"moe_gemm_a16w4": _without_newer_arguments},
    "aiter.ops.triton.gemm.basic.gemm_a8w8": {"gemm_a8w8": _without_newer_arguments},
    "aiter.mla": {"mla_decode_fwd": _left_out},
    "aiter.ops.attention": dict.fromkeys(
        ("get_ps_metadata_v1", "mla_prefill_ps_asm_fwd", "mla_reduce_v1"), _left_out
    ),
}
