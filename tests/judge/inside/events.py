"""Notes each GEMM and MoE call, with the module of the model that makes it."""

import contextlib
import re

import torch

EVENTS = []
"""The fields of a `Call`, with one `size` each."""

_modules = []
_open = []
_TYPES = {"bfloat16": "bf16", "float16": "fp16", "float32": "fp32", "uint8": "fp4"}
_TYPES |= {"float8_e4m3fn": "fp8", "float8_e4m3fnuz": "fp8", "float4_e2m1fn_x2": "fp4"}


def watch(model):
    """From now on, calls inside the model's modules are noted."""

    def enter(name):
        return lambda *_: _modules.append(re.sub(r"^model\.layers\.\d+\.?", "", name))

    def leave(*_):
        _modules.pop()

    for name, module in model.named_modules():
        module.register_forward_pre_hook(enter(name))
        module.register_forward_hook(leave, always_call=True)


@contextlib.contextmanager
def call(op, size, weight, **details):
    """Notes a call, but not those that it makes in turn. `weight` is [..., N, K]."""
    if _open or not _modules:
        yield
        return
    dtype = str(weight.dtype).removeprefix("torch.")
    given = {name: value for name, value in details.items() if value}
    event = {
        "module": _modules[-1],
        "op": op,
        "size": int(size),
        "weight": "x".join(map(str, weight.shape)),
        "dtype": _TYPES.get(dtype, dtype),
        "stride": weight.stride(-2) if weight.stride(-2) > weight.shape[-1] else 0,
        "details": " ".join(n if value is True else f"{n}={value}" for n, value in given.items()),
    }
    EVENTS.append(event)
    _open.append(event)
    try:
        yield
    finally:
        _open.pop()


def gemm(op, x, weight, bias=None, **details):
    """Returns `call` for the product of x[..., K] and weight[..., N, K]."""
    rows = x.shape[-2] if weight.dim() > 2 else x.numel() // x.shape[-1]
    return call(op, rows, weight, bias=torch.is_tensor(bias), **details)


def looked_up(table, key, row):
    """Adds AITER's lookup to the call that is running."""
    for event in _open:
        event.update(table=table, key=" ".join(map(str, key)), row=row)
