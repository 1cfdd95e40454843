"""What a server runs for a call: the choice of AITER's real lookup and of the module that it built.

The tensors have the call's real sizes, and hold nothing.
"""

import contextlib
import functools
import importlib
import inspect
import re
from unittest import mock

import torch

from tests.cpu_aiter import kernels
from tuner import dtypes
from tuner.aiter import formats
from tuner.aiter.backend.base import RIVAL
from tuner.kernels import registry

_FROM_A_MODULE = re.compile(r"_ck$|cktile$|^gemm_a4w4_blockscale$|^batched_gemm")


def gemm(problem, gpu):
    """The kernel's name, or a solution's number, and the row's splitK. None if no row serves."""
    format, rows = formats.format_of(problem), []
    module = importlib.import_module(format.op.module)
    lookups = {name: getattr(module, name) for name in format.op.lookups if hasattr(module, name)}

    def spy(real, *arguments, **named):
        rows.append(real(*arguments, **named))
        if not format.modules:
            raise RuntimeError("the row says it all")
        return rows[-1]

    kernels.CALLS.clear()
    launch = registry.family_of(problem, gpu.device, RIVAL).load(problem, gpu, RIVAL, ())
    spies = {name: functools.partial(spy, real) for name, real in lookups.items()}
    with (
        torch.device("meta"),
        mock.patch.dict(vars(module), spies),
        mock.patch.object(kernels, "WITHOUT_VALUES", True),
        contextlib.suppress(RuntimeError),
    ):
        launch(torch.empty, *_empty_inputs(problem, gpu.device.gfx))
    if given := next((op for name, op in kernels.CALLS if _FROM_A_MODULE.search(name)), None):
        return _in_module(given, problem, format, gpu.device)
    assert rows, f"AITER raised before its lookup, for {problem}"
    if not (rows[0] and "us" in rows[0]):
        return None
    column = "solidx" if rows[0].get("libtype") == "hipblaslt" else "kernelName"
    return str(rows[0][column]), int(rows[0]["splitK"])


def layer(problem, gpu):
    """The names of the stages, and block_m. None if no row serves."""
    aiter, module = map(importlib.import_module, ("aiter", formats.MOE.op.module))
    p, cells = problem, formats.MOE.cells(problem, gpu.device.gfx)
    types = [getattr(torch, cells[name][6:]) for name in ("dtype", "q_dtype_a", "q_dtype_w")]
    scale, activation = (
        functools.reduce(getattr, cells[name].split("."), aiter) for name in ("q_type", "act_type")
    )
    sizes = (module.get_padded_M(p.tokens), p.model_dim, p.inter_dim, p.local_experts, p.topk)
    arguments = [*sizes, *types, scale, p.gated, activation, p.weight_first, 0, 0]
    parameters = inspect.signature(module.get_2stage_cfgs).parameters.values()
    required = sum(parameter.default is parameter.empty for parameter in parameters)
    found = module.get_2stage_cfgs(*arguments, *[None] * (required - len(arguments)))
    names = [_stage_name(stage) for stage in (found.stage1, found.stage2) if stage]
    return ("+".join(names), int(found.block_m)) if any(names) else None


def _stage_name(stage):
    """CK Tile's stages take no name."""
    names = (text for word, text in stage.keywords.items() if word.startswith("kernelName"))
    return "cktile" if "cktile" in stage.func.__name__ else next(names, "")


def _empty_inputs(p, gfx):
    batch, depth = (p.B,) * p.batched, p.K // (2 if p.dtype == "fp4" else 1)
    dtype = dtypes.to_torch(p.dtype, gfx)
    x, w = (torch.empty(*batch, rows, depth, dtype=dtype) for rows in (p.M, p.N))
    scales = [None, None] if p.scale == "none" else map(torch.empty, p.scale_shapes)
    return x, w, *scales, torch.empty(p.N, dtype=torch.bfloat16) if p.bias else None, None


def _in_module(given, p, format, device):
    built, split = given.built(), int(getattr(given, "splitK", 0))
    if name := getattr(given, "kernelName", ""):
        assert f'"{name}"' in built, f"{name} is not compiled in"
        return name, split
    for size in formats.sizes_tried(format.order, p.M, p.N):
        shape = ", ".join(map(str, [*(p.B,) * p.batched, size, p.N, p.K]))
        key = rf'\{{(?:"{device.gfx}", {device.cu_num}, )?{shape}\}}'
        if found := re.findall(rf"{key},[\s\\]*(\w+)", built):
            return found[-1], split
    return None
