"""Loads a bare code object and launches it through the GPU's driver.

A serving process then needs neither the compiler's package nor a C compiler for its stubs.
"""

import ctypes
import functools
import struct
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from tuner.gpu.hip import hip_runtime

if TYPE_CHECKING:
    from tuner.gpu.device import Gpu

# Compilers may add pointers of their own after the arguments; they are null.
SPARE_ARGUMENTS = 2
_CUDA_MAX_DYNAMIC_SHARED = 8
_CUDA_NO_CONTEXT = 201
# A CUlaunchAttribute that lets a kernel start while the one before it ends.
_CUDA_CHAINED = ctypes.create_string_buffer(struct.pack("I4xi60x", 6, 1))


@dataclass(frozen=True)
class Kernel:
    image: bytes
    name: str
    threads: int
    dynamic_lds_bytes: int = 0
    chained: bool = False


def bind(
    kernel: Kernel, gpu: "Gpu", grid: Sequence[int], integers: Sequence[int]
) -> Callable[..., None]:
    """A function of the tensors (or None), which come before `integers` among the arguments."""
    is_amd = gpu.device.architecture.vendor == "amd"
    function = _load(kernel, gpu, is_amd)
    dimensions = (*grid, kernel.threads, 1, 1, kernel.dynamic_lds_bytes)
    # One buffer holds a CUlaunchConfig and then a slot of 8 bytes for each argument.
    slots = 32
    memory = (ctypes.c_int64 * (7 + slots))()
    struct.pack_into("7I", memory, 0, *dimensions)
    arguments = (ctypes.c_void_p * slots)(
        *(ctypes.addressof(memory) + 8 * (7 + i) for i in range(slots))
    )
    attributes = (ctypes.addressof(_CUDA_CHAINED), int(kernel.chained))
    tail = (*integers, *[0] * SPARE_ARGUMENTS)
    stream, lock = gpu.stream, threading.Lock()

    def on_amd() -> Any:
        queue = ctypes.c_void_p(memory[4])
        return hip_runtime().hipModuleLaunchKernel(function, *dimensions, queue, arguments, None)

    start = (
        on_amd
        if is_amd
        else functools.partial(_cuda().cuLaunchKernelEx, memory, function, arguments, None)
    )

    def call(*tensors: Any) -> None:
        addresses = [0 if tensor is None else tensor.data_ptr() for tensor in tensors]
        with lock:
            _packer(len(addresses) + len(tail))(
                memory, 32, stream(), *attributes, *addresses, *tail
            )
            status = start()
            if status == _CUDA_NO_CONTEXT and not is_amd:
                gpu.attach_thread()
                status = start()
        if status:
            raise RuntimeError(f"launch of {kernel.name} failed with driver error {status}")

    return call


@functools.cache
def _packer(arguments: int) -> Callable[..., None]:
    return struct.Struct(f"{3 + arguments}q").pack_into


@functools.cache
def _cuda() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


@functools.cache
def _load(kernel: Kernel, gpu: "Gpu", is_amd: bool) -> ctypes.c_void_p:
    """A loaded module belongs to one device."""
    if not is_amd and _cuda().cuCtxGetDevice(ctypes.byref(ctypes.c_int())) == _CUDA_NO_CONTEXT:
        gpu.attach_thread()
    driver, prefix = (hip_runtime(), "hip") if is_amd else (_cuda(), "cu")
    module, function = ctypes.c_void_p(), ctypes.c_void_p()
    steps: list[tuple[Any, ...]] = [
        ("ModuleLoadData", ctypes.byref(module), kernel.image),
        ("ModuleGetFunction", ctypes.byref(function), module, kernel.name.encode()),
    ]
    if not is_amd:
        steps.append(
            ("FuncSetAttribute", function, _CUDA_MAX_DYNAMIC_SHARED, kernel.dynamic_lds_bytes)
        )
    for name, *arguments in steps:
        if status := getattr(driver, prefix + name)(*arguments):
            raise RuntimeError(f"{prefix}{name} failed for {kernel.name} with error {status}")
    return function
