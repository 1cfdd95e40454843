"""Lets the real `aiter` be imported without ROCm, with `kernels` in place of what it compiles."""

import enum
import functools
import importlib.abc
import importlib.machinery
import inspect
import os
import re
import runpy
import shlex
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import torch

from tests.cpu_aiter import kernels, rocm
from tuner.devices import parse_target

# Kernels in FlyDSL and Triton, their compilers, and the attention ops that build themselves.
_MOCKED = re.compile(r"flydsl|aiter\.ops\.flydsl\.kernels\.|aiter\.ops\.triton\.|csrc\.cpp_itfs\.")
_ENUM_HEADERS = ("aiter_enum.h", "mx_quant_utils.h")


def install():
    device = parse_target(os.environ["TUNE_TEST_TARGET"])
    found = SimpleNamespace(
        gcnArchName=device.gfx,
        multi_processor_count=device.cu_num,
        shared_memory_per_block=device.architecture.lds_bytes,
    )
    torch.cuda.get_device_properties = lambda *_, **__: found
    torch.cuda.current_device = lambda: 0
    torch.cuda.current_stream = lambda *_, **__: SimpleNamespace(cuda_stream=0)
    torch.cuda.is_current_stream_capturing = lambda: False
    for name in ("empty", "zeros", "ones"):
        setattr(torch, name, functools.partial(_on_cpu, getattr(torch, name)))
    torch.version.hip = "7.2.0"
    sys.meta_path.insert(0, _Finder(device))


def _on_cpu(make, *arguments, **options):
    is_gpu = "cuda" in str(options.get("device"))
    return make(*arguments, **options | ({"device": "cpu"} if is_gpu else {}))


class _Finder(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def __init__(self, device):
        self._device = device

    def find_spec(self, name, path, target=None):
        if _MOCKED.match(name):
            return importlib.machinery.ModuleSpec(name, self, is_package=True)
        if name.partition(".")[0] != "aiter":
            return None
        spec = importlib.machinery.PathFinder.find_spec(name, path)
        if spec and spec.origin:
            spec.loader = _Replacing(name, spec.origin)
        return spec

    def create_module(self, spec):
        gfx, lds_bytes = self._device.gfx, self._device.architecture.lds_bytes
        module = mock.MagicMock(__version__="0.3.1", __all__=[], SMEM_CAPACITY_MAP={gfx: lds_bytes})
        module.get_rocm_arch, module.lds_bytes = lambda: gfx, lambda *_, **__: 0
        for name, kernel in kernels.TRITON.items():
            setattr(module, name, kernel)
        return module

    def exec_module(self, module):
        module.__path__ = []


class _Replacing(importlib.machinery.SourceFileLoader):
    def exec_module(self, module):
        super().exec_module(module)
        if module.__name__.endswith("jit.core"):
            module.compile_ops = functools.partial(_compile_ops, module)
            module.build_module = functools.wraps(module.build_module)(
                functools.partial(_build, module)
            )
        for name in kernels.LAUNCHERS.keys() & vars(module).keys():
            if getattr(module, name).__module__ == module.__name__:
                setattr(module, name, _bound(getattr(module, name), kernels.LAUNCHERS[name]))


def _bound(real, kernel, before=lambda *_: {}):
    """Takes what the real signature takes, and hands the kernel its arguments by name."""

    @functools.wraps(real)
    def call(*arguments, **named):
        bound = inspect.signature(real).bind(*arguments, **named)
        bound.apply_defaults()
        given = SimpleNamespace(**bound.arguments, **before(arguments, named))
        kernels.CALLS.append((real.__name__, given))
        if kernels.WITHOUT_VALUES and any(map(torch.is_tensor, bound.arguments.values())):
            raise RuntimeError("only the choice of a kernel was asked for")
        return kernel(given)

    return call


def _compile_ops(core, module, fc_name=None, gen_func=None, **_):
    def decorate(function):
        name = function.__name__.lstrip("_")
        if fc_name and fc_name[0].isupper():
            return _enumeration(core, fc_name)

        def before(arguments, named):
            special = gen_func(*arguments, **named) if gen_func else {}
            if module == "module_moe_ck2stages" and "AITER_JIT_DIR" in os.environ:
                _built(core, module, special)  # a race looks for its kernels in the file
            return {"built": functools.partial(_built, core, module, special)}

        return _bound(
            function, getattr(kernels, name, functools.partial(kernels.missing, name)), before
        )

    return decorate


def _enumeration(core, name):
    headers = (Path(core.AITER_CSRC_DIR, "include", name) for name in _ENUM_HEADERS)
    header = "".join(path.read_text() for path in headers if path.exists())
    body = re.sub("//.*", "", re.search(rf"enum class {name}\b[^{{]*{{([^}}]*)", header)[1])
    members, number = {}, -1
    for member, stated in re.findall(r"(\w+)(?: *= *(-?\d+))?", body):
        members[member] = number = int(stated) if stated else number + 1
    made = enum.Enum(name, members)
    made.__int__ = made.__index__ = lambda self: self.value
    return made


def _built(core, module, special):
    """The text of a module as the real generator makes it. Like AITER, it builds a missing one."""
    file = Path(core.get_user_jit_dir(), f"{special.get('md_name', module)}.so")
    if not file.exists():
        core.build_module(**core.get_args_of_build(module) | {"md_name": module} | special)
    return file.read_text(errors="replace")


def _build(core, md_name, blob_gen_cmd, **_):
    """Runs the generator. The C++ that picks a kernel stands in for the library."""
    with Path("~/builds").expanduser().open("a") as builds:
        print(md_name, file=builds)
    if error := os.environ.get(rocm.COMPILER_ERROR):
        raise RuntimeError(f"Error building extension:\nkernel.cuh:7:1: error: {error}")
    with tempfile.TemporaryDirectory() as folder:
        for command in [blob_gen_cmd] if isinstance(blob_gen_cmd, str) else blob_gen_cmd:
            script, *arguments = shlex.split(command.format(folder))
            path = [str(Path(script).resolve().parent), *sys.path]  # as `python SCRIPT` has it
            with (
                mock.patch.multiple(sys, argv=[script, *arguments], path=path),
                mock.patch.dict(sys.modules),
                mock.patch("torch.cuda.is_available", lambda: True),  # as on a server
            ):
                runpy.run_path(script, run_name="__main__")
        text = "".join(path.read_text() for path in Path(folder).glob("*lookup*.h"))
    Path(core.get_user_jit_dir(), f"{md_name}.so").write_text(text)
