"""Finds the HIP runtime library that this process has loaded, for calls through `ctypes`."""

import contextlib
import ctypes
import functools
import os
from pathlib import Path

from tuner.errors import TuneError


@functools.cache
def hip_runtime() -> ctypes.CDLL:
    """Returns a handle to the functions of the HIP runtime that torch uses.

    A process may have two copies of `libamdhip64` loaded, such as torch's and the system's, and a
    stream works only with the copy that made it. So the handle is that of torch's `libc10_hip.so`:
    a function that is looked up there resolves to the copy that torch is linked to. `RTLD_NOLOAD`
    only opens a library that is already loaded, and makes none of its symbols global.

    Raises:
        TuneError: If no runtime is loaded.
    """
    with contextlib.suppress(OSError):
        return ctypes.CDLL("libc10_hip.so", mode=os.RTLD_NOLOAD)
    # torch's library is not loaded, so take the first runtime that is mapped into the process.
    for line in Path("/proc/self/maps").read_text().splitlines():
        if "/libamdhip64" in line:
            path = line.split(maxsplit=5)[-1]  # the path follows five other fields
            return ctypes.CDLL(path, mode=os.RTLD_NOLOAD)
    raise TuneError("no HIP runtime is loaded; CK kernels need a ROCm build of torch")
