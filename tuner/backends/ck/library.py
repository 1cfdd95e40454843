"""Loads the shared library of a CK build with ctypes, and launches the kernels in it.

A library exports one C function, an entry point, for each of its kernels. The CK families wrap an
entry point in a `Launch`, a function `launch(empty, *inputs)` that allocates the result by calling
`empty`, queues the kernel and returns the result.
"""

import ctypes
import functools
import struct
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tuner import dtypes
from tuner.backends.ck.recipe import symbol
from tuner.build.recipe import Build
from tuner.gpu.hip import hip_runtime
from tuner.kernels.family import Launch
from tuner.ops.gemm import Gemm

if TYPE_CHECKING:
    from tuner.gpu.device import Gpu

# An entry point returns 0, a positive HIP error, or one of these codes from `glue.hpp`. CK has
# several variants of a kernel, for different counts of K steps, and a build has only one of them.
_REFUSALS = {-1: "CK rejects these sizes", -2: "K needs another variant than the one built"}


def entry_point(build: Build, stream: Callable[[], int], *sizes: int) -> Callable[..., None]:
    """Returns a function that takes tensors (or None) and launches on the current stream.

    The entry point takes one array of 64-bit integers, which `tune::Call` in `glue.hpp` reads: the
    stream, the count of `sizes`, the `sizes`, and then each tensor's address (0 for None).
    """
    function = getattr(_library(build.file), f"{symbol(build.digest)}_launch")
    function.argtypes = [ctypes.c_char_p]
    counted_sizes = (len(sizes), *sizes)

    def call(*tensors: Any) -> None:
        addresses = [0 if tensor is None else tensor.data_ptr() for tensor in tensors]
        words = (stream(), *counted_sizes, *addresses)
        status = function(struct.pack(f"{len(words)}q", *words))
        if status:
            raise RuntimeError(f"launch failed: {_REFUSALS.get(status) or _hip_error(status)}")

    return call


def gemm_launcher(
    problem: Gemm, gpu: "Gpu", splits: int, build: Build, *, has_groups: bool
) -> Launch:
    """Returns a GEMM's launch.

    The launch's inputs are x, w, x_scale, w_scale, bias and row_counts. Only a kernel that
    `has_groups` is passed row_counts, which is the number of rows in each GEMM of a grouped GEMM.
    """
    call = entry_point(build, gpu.stream, problem.M, problem.N, problem.K, splits, problem.B)
    shape, dtype = problem.out_shape, dtypes.to_torch(problem.out_dtype, gpu.device.gfx)

    def launch(empty: Any, *inputs: Any) -> Any:
        out = empty(shape, dtype=dtype)
        kernel_inputs = inputs if has_groups else inputs[:-1]  # without row_counts
        call(*kernel_inputs, out)
        return out

    return launch


def _hip_error(status: int) -> str:
    describe = hip_runtime().hipGetErrorString
    describe.restype = ctypes.c_char_p
    return f"HIP error {status}, {describe(status).decode()}"


@functools.cache
def _library(file: Path) -> ctypes.CDLL:
    """Loads a library and hands it torch's HIP runtime, since it is not linked to any runtime."""
    library = ctypes.CDLL(str(file))
    library.tune_bind(ctypes.c_void_p(hip_runtime()._handle))
    return library
