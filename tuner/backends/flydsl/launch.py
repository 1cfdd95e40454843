"""Loads a code object into the HIP runtime that torch has mapped, and launches its kernels."""

import ctypes
import functools
import struct
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tuner.backends.ck.library import _hip_error, hip_runtime
from tuner.build.recipe import Build

if TYPE_CHECKING:
    from tuner.measure.gpu import Gpu

# HIP's markers in the list that hands over a packed argument block.
_BUFFER, _SIZE, _END = 1, 2, 3
_Extra: Any = ctypes.c_char_p * 5


def kernel(
    build: Build, gpu: "Gpu", name: str, grid: tuple[int, int, int], threads: int, size: int
) -> Callable[..., None]:
    """A function of tensors (or None) that launches on the current stream.

    The kernel's parameters are their addresses, then `size` in 32 bits.
    """
    function = ctypes.c_void_p()
    with gpu.selected():
        module, _ = _module(build.file, gpu.index)
        _require(hip_runtime().hipModuleGetFunction(ctypes.byref(function), module, name.encode()))
    launch, stream = hip_runtime().hipModuleLaunchKernel, gpu.stream
    geometry = (*grid, threads, 1, 1, 0)

    def call(*tensors: Any) -> None:
        addresses = [0 if tensor is None else tensor.data_ptr() for tensor in tensors]
        block = struct.pack(f"{len(addresses)}Qi", *addresses, size)
        extra = _Extra(_BUFFER, block, _SIZE, struct.pack("N", len(block)), _END)
        _require(launch(function, *geometry, ctypes.c_void_p(stream()), None, extra))

    return call


@functools.cache
def _module(file: Path, gpu_index: int) -> tuple[ctypes.c_void_p, bytes]:
    """A module belongs to one GPU. The image is kept too, as HIP may read it at a later launch."""
    module, image = ctypes.c_void_p(), file.read_bytes()
    _require(hip_runtime().hipModuleLoadData(ctypes.byref(module), image))
    return module, image


def _require(status: int) -> None:
    if status:
        raise RuntimeError(f"launch failed: {_hip_error(status)}")
