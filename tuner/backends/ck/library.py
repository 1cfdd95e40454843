"""Loads a compiled library and calls its entry points."""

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

_REFUSALS = {-1: "CK rejects these sizes", -2: "K needs another variant than the one built"}


def entry_point(build: Build, stream: Callable[[], int], *sizes: int) -> Callable[..., None]:
    """Returns a function that takes tensors (or None) and launches on the current stream.

    The C++ entry point gets one array, as `tune::Call` reads it: the stream, `sizes`, then the
    addresses.
    """
    function = getattr(_library(build.file), f"{symbol(build.digest)}_launch")
    function.argtypes = [ctypes.c_char_p]
    head = (len(sizes), *sizes)

    def call(*tensors: Any) -> None:
        addresses = [0 if tensor is None else tensor.data_ptr() for tensor in tensors]
        packed = struct.pack(f"{1 + len(head) + len(addresses)}q", stream(), *head, *addresses)
        if status := function(packed):
            raise RuntimeError(f"launch failed: {_REFUSALS.get(status) or _hip_error(status)}")

    return call


def gemm_launcher(
    problem: Gemm, gpu: "Gpu", splits: int, build: Build, *, has_groups: bool
) -> Launch:
    """Returns a GEMM's launch.

    The kernel gets x, w, x_scale, w_scale, bias, row_counts (only if `has_groups`) and the result.
    """
    call = entry_point(build, gpu.stream, problem.M, problem.N, problem.K, splits, problem.B)
    shape, dtype = problem.out_shape, dtypes.to_torch(problem.out_dtype, gpu.device.gfx)
    # The last input is `row_counts`, which only kernels with groups take.
    taken = slice(None if has_groups else -1)

    def launch(empty: Any, *inputs: Any) -> Any:
        out = empty(shape, dtype=dtype)
        call(*inputs[taken], out)
        return out

    return launch


def _hip_error(status: int) -> str:
    describe = hip_runtime().hipGetErrorString
    describe.restype = ctypes.c_char_p
    return f"HIP error {status}, {describe(status).decode()}"


@functools.cache
def _library(file: Path) -> ctypes.CDLL:
    library = ctypes.CDLL(str(file))
    library.tune_bind(ctypes.c_void_p(hip_runtime()._handle))
    return library
