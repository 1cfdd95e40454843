"""Finds the HIP runtime library that this process has loaded."""

import contextlib
import ctypes
import functools
import os
from pathlib import Path

from tuner.errors import TuneError


@functools.cache
def hip_runtime() -> ctypes.CDLL:
    """Returns a handle to the functions of the HIP runtime that torch uses.

    A process may have two runtimes mapped, and a stream works only with the one that made it. A
    look-up through torch's own library ends in the right one. No symbol becomes global.

    Raises:
        TuneError: If no runtime is loaded.
    """
    with contextlib.suppress(OSError):
        return ctypes.CDLL("libc10_hip.so", mode=os.RTLD_NOLOAD)
    maps = Path("/proc/self/maps").read_text().splitlines()
    paths = [line.split(maxsplit=5)[5] for line in maps if "/libamdhip64" in line]
    if not paths:
        raise TuneError("no HIP runtime is loaded; CK kernels need a ROCm build of torch")
    return ctypes.CDLL(paths[0], mode=os.RTLD_NOLOAD)
