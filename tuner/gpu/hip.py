"""The HIP runtime library of this process."""

import ctypes
import functools
import os
from pathlib import Path

from tuner.errors import TuneError


@functools.cache
def hip_runtime() -> ctypes.CDLL:
    """The HIP runtime that torch has loaded, with its symbols opened to our libraries."""
    maps = Path("/proc/self/maps").read_text().splitlines()
    paths = [line.split(maxsplit=5)[5] for line in maps if "/libamdhip64" in line]
    if not paths:
        raise TuneError("no HIP runtime is loaded; CK kernels need a ROCm build of torch")
    return ctypes.CDLL(paths[0], mode=os.RTLD_NOLOAD | os.RTLD_GLOBAL)
