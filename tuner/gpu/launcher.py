"""Loads a compiled kernel (an hsaco or cubin) and launches it through the HIP or CUDA driver API.

The Triton and FlyDSL backends launch their cached kernels through `bind`. A server can therefore
run those kernels without the two packages, and without a C compiler.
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

# A compiler may add pointer parameters of its own after the kernel's. They are passed as null.
SPARE_ARGUMENTS = 2
# Each bound kernel has one buffer of 8-byte words, which starts with a `CUlaunchConfig`:
#   words 0 to 3   seven 32-bit values: the grid's x, y, z, the block's x, y, z, and shared memory
#   word 4         the stream
#   words 5 and 6  a pointer to the launch attributes, and their count
#   from word 7    the kernel's arguments, one in each word
# HIP takes no config, so a launch on AMD reads only the stream and the arguments from the buffer.
_STREAM_WORD = 4
_STREAM_OFFSET = 8 * _STREAM_WORD
_CONFIG_WORDS = 7
_MAX_ARGUMENTS = 32
_CUDA_MAX_DYNAMIC_SHARED = 8  # CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
_CUDA_NO_CONTEXT = 201  # CUDA_ERROR_INVALID_CONTEXT
# This CUlaunchAttribute sets PROGRAMMATIC_STREAM_SERIALIZATION (id 6) to 1, which lets a kernel
# start before the previous one has ended.
_CUDA_CHAINED = ctypes.create_string_buffer(struct.pack("I4xi60x", 6, 1))


@dataclass(frozen=True)
class Kernel:
    """Names one kernel in a compiled code object, and says how to launch it."""

    image: bytes
    """The contents of the code object."""
    name: str
    threads: int
    """The threads in a block."""
    dynamic_lds_bytes: int = 0
    chained: bool = False
    """Whether the kernel may start before the previous one ends. Only NVIDIA supports this."""


def bind(
    kernel: Kernel, gpu: "Gpu", grid: Sequence[int], integers: Sequence[int]
) -> Callable[..., None]:
    """Loads the kernel, and returns a function that launches it on torch's current stream.

    `grid` counts the blocks along x, y and z. The returned function takes tensors, with None for a
    null pointer. The kernel receives their addresses, followed by `integers`.
    """
    is_amd = gpu.device.architecture.vendor == "amd"
    function = _load(kernel, gpu, is_amd)
    launch_sizes = (*grid, kernel.threads, 1, 1, kernel.dynamic_lds_bytes)
    buffer = (ctypes.c_int64 * (_CONFIG_WORDS + _MAX_ARGUMENTS))()
    struct.pack_into("7I", buffer, 0, *launch_sizes)
    # The driver takes an array of pointers, one to each argument's word.
    first_argument = ctypes.addressof(buffer) + 8 * _CONFIG_WORDS
    pointers = [first_argument + 8 * index for index in range(_MAX_ARGUMENTS)]
    arguments = (ctypes.c_void_p * _MAX_ARGUMENTS)(*pointers)
    attribute_count = 1 if kernel.chained else 0
    attributes = (ctypes.addressof(_CUDA_CHAINED), attribute_count)
    trailing_arguments = tuple(integers) + (0,) * SPARE_ARGUMENTS
    stream = gpu.stream
    lock = threading.Lock()  # every thread's launch writes to the same buffer

    def launch_on_amd() -> Any:
        queue = ctypes.c_void_p(buffer[_STREAM_WORD])
        return hip_runtime().hipModuleLaunchKernel(function, *launch_sizes, queue, arguments, None)

    start: Callable[[], Any]
    if is_amd:
        start = launch_on_amd
    else:
        start = functools.partial(_cuda().cuLaunchKernelEx, buffer, function, arguments, None)

    def call(*tensors: Any) -> None:
        addresses = [0 if tensor is None else tensor.data_ptr() for tensor in tensors]
        with lock:
            pack = _packer(len(addresses) + len(trailing_arguments))
            pack(buffer, _STREAM_OFFSET, stream(), *attributes, *addresses, *trailing_arguments)
            status = start()
            if status == _CUDA_NO_CONTEXT and not is_amd:
                gpu.attach_thread()  # a new thread has no CUDA context yet
                status = start()
        if status:
            raise RuntimeError(f"launch of {kernel.name} failed with driver error {status}")

    return call


@functools.cache
def _packer(arguments: int) -> Callable[..., None]:
    """Returns a function that writes the stream, the attributes and the kernel's arguments."""
    words = _CONFIG_WORDS - _STREAM_WORD + arguments
    return struct.Struct(f"{words}q").pack_into


@functools.cache
def _cuda() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


@functools.cache
def _load(kernel: Kernel, gpu: "Gpu", is_amd: bool) -> ctypes.c_void_p:
    """Loads the kernel and returns its handle. Each GPU needs its own copy of the module."""
    if not is_amd and _cuda().cuCtxGetDevice(ctypes.byref(ctypes.c_int())) == _CUDA_NO_CONTEXT:
        gpu.attach_thread()
    driver, prefix = (hip_runtime(), "hip") if is_amd else (_cuda(), "cu")
    module, function = ctypes.c_void_p(), ctypes.c_void_p()

    def call_driver(name: str, *arguments: Any) -> None:
        status = getattr(driver, prefix + name)(*arguments)
        if status:
            raise RuntimeError(f"{prefix}{name} failed for {kernel.name} with error {status}")

    call_driver("ModuleLoadData", ctypes.byref(module), kernel.image)
    call_driver("ModuleGetFunction", ctypes.byref(function), module, kernel.name.encode())
    if not is_amd:
        call_driver(
            "FuncSetAttribute", function, _CUDA_MAX_DYNAMIC_SHARED, kernel.dynamic_lds_bytes
        )
    return function
