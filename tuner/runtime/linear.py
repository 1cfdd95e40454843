"""Implements `tuner.patch`, which makes a torch model's linear layers run the tuned GEMM kernels.

A patched layer calls `tuner.gemm`, which looks the kernel up in the tuning tables. That lookup and
launch is called dispatch.
"""

from typing import TypeVar

import torch
from torch import Tensor, nn

from tuner.errors import TuneError
from tuner.runtime.gemm import gemm

Model = TypeVar("Model", bound=nn.Module)

GPU_DEVICE_TYPE = "cuda"  # ROCm builds of torch use this name too
_DISPATCHED_DTYPES = (torch.bfloat16, torch.float16)
_PLAIN_TENSORS = (Tensor, nn.Parameter)


def patch(model: Model) -> Model:
    """Makes every `torch.nn.Linear` of a model call `tuner.gemm`, and returns the same model.

    The weights, the state dict and the hooks stay as they are. A layer still calls torch when its
    tensors are on the CPU or the meta device, are not bf16 or fp16, or need a gradient, so run the
    model under `torch.no_grad()`. Subclasses of `Linear` are left alone, because they may compute
    something else.

    Raises:
        TuneError: If `model` is not a `torch.nn.Module`.
    """
    if not isinstance(model, nn.Module):
        raise TuneError(f"tuner.patch: model is a {type(model).__name__}; give a torch.nn.Module")
    for module in model.modules():
        if type(module) is nn.Linear:
            module.__class__ = TunedLinear
    return model


class TunedLinear(nn.Linear):
    """A linear layer that calls `tuner.gemm` where that is safe, and torch otherwise."""

    def forward(self, input: Tensor) -> Tensor:
        weight, bias = self.weight, self.bias
        if _suits_dispatch(input, weight, bias):
            return gemm(input, weight, bias=bias)
        return nn.functional.linear(input, weight, bias)


def _suits_dispatch(x: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    """Returns whether `tuner.gemm` would give torch's result, without copying the weights."""
    dtype = weight.dtype
    if dtype not in _DISPATCHED_DTYPES or weight.device.type != GPU_DEVICE_TYPE:
        return False
    needs_gradients = torch.is_grad_enabled()
    tensors = (x, weight) if bias is None else (x, weight, bias)
    for tensor in tensors:
        # A subclass, such as a quantised or a distributed tensor, implements `linear` itself.
        is_plain = type(tensor) in _PLAIN_TENSORS and tensor.layout is torch.strided
        if not is_plain or tensor.dtype != dtype or (needs_gradients and tensor.requires_grad):
            return False
    is_autocast = torch.is_autocast_enabled(GPU_DEVICE_TYPE)
    if is_autocast and torch.get_autocast_dtype(GPU_DEVICE_TYPE) != dtype:
        return False
    return weight.is_contiguous() and weight.numel() > 0 and not x.is_nested
