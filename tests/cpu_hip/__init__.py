"""A stand-in `libamdhip64.so` that runs each kernel's optimised LLVM IR on the CPU.

See docs/contributing/cpu-runtime.md.
"""

import ctypes
import functools
from pathlib import Path

from .build import Builder
from .code_object import bitcode_for

# Stop the one ordinary compile at optimised bitcode, and let the device linker generate the machine
# code and keep its input in a `.llvmbc` section. The first flag reaches the host side too, which
# therefore needs lld.
COMPILE_FLAGS = [
    *("-Xclang", "-emit-llvm-bc", "-fuse-ld=lld"),
    *("-Xoffload-linker", "--lto-O0"),
    *("-Xoffload-linker", "--lto-partitions=1"),
    *("-Xoffload-linker", "-mllvm=-lto-embed-bitcode=optimized"),
]

# (image, gfx, kernel name) -> the address of its `Kernel` record, or null
_Loader = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_char_p)
_runtime = None


def install(clang: Path, cache: Path) -> None:
    """Load the stand-in into this process, as an MI300X. Later calls do nothing."""
    global _runtime
    if _runtime is not None:
        return
    builder = Builder(Path(clang), Path(cache))
    runtime = ctypes.CDLL(str(builder.runtime))  # local, as torch may load the real one
    runtime.loader = _Loader(functools.partial(_load_kernel, builder, runtime))
    runtime.cpu_hip_set_loader(runtime.loader)
    _runtime = runtime


def library() -> ctypes.CDLL:
    """The installed stand-in, for calling HIP entry points directly."""
    if _runtime is None:
        raise RuntimeError("call cpu_hip.install() first")
    return _runtime


def set_device(gfx: str, cu_num: int) -> None:
    """Choose what the device reports. Only code compiled for `gfx` will launch."""
    library().cpu_hip_set_device(gfx.encode(), cu_num)


def set_reverse_order(reverse: bool) -> None:
    """Run blocks, waves and lanes from last to first, which exposes a missing barrier."""
    library().cpu_hip_set_reverse_order(reverse)


def _load_kernel(builder, runtime, image, gfx, name):
    try:
        bitcode = bitcode_for(image, gfx.decode())
        path = builder.kernel(bitcode, name.decode(), lambda symbol: hasattr(runtime, symbol))
        return ctypes.addressof(ctypes.c_char.in_dll(ctypes.CDLL(str(path)), "cpu_hip_kernel"))
    except Exception as error:  # an exception cannot cross the C frames above this one
        runtime.cpu_hip_report(f"cpu_hip: {error} (in kernel {name.decode()[:100]})".encode())
        return None
