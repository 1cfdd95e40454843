"""Compile the runtime and translated kernels for the host, cached by content."""

import fcntl
import functools
import hashlib
import subprocess
from collections.abc import Callable
from pathlib import Path

from .ir import Module
from .translate import translate

RUNTIME_SOURCES = Path(__file__).parent / "runtime"
HOST_FLAGS = (
    *("--driver-mode=g++", "-shared", "-fPIC", "-fuse-ld=lld", "-march=x86-64-v3"),
    # The compiler's own libraries may be newer than those that the process has loaded.
    *("-static-libgcc", "-static-libstdc++", "-Wl,--exclude-libs,ALL,--no-undefined"),
)
RUNTIME_FLAGS = ("-std=c++20", "-O2", "-fno-exceptions", "-Wl,-soname,libamdhip64.so")
# The IR is optimised already, and a kernel runs only a few times.
KERNEL_FLAGS = ("-O0", "-w", "-x", "ir")
DISASSEMBLE_FLAGS = (
    *("--target=amdgcn-amd-amdhsa", "-nogpulib", "-S", "-emit-llvm"),
    *("-Xclang", "-disable-llvm-passes", "-x", "ir"),
)


class Builder:
    def __init__(self, clang: Path, cache: Path):
        self._clang = clang
        self._cache = cache

    @functools.cached_property
    def runtime(self) -> Path:
        files = sorted(RUNTIME_SOURCES.iterdir())
        sources = [str(file) for file in files if file.suffix == ".cpp"]
        arguments = (*HOST_FLAGS, *RUNTIME_FLAGS, *sources)
        return self._compile("libamdhip64.so", arguments, b"".join(map(Path.read_bytes, files)))

    def kernel(self, bitcode: bytes, name: str, is_defined: Callable[[str], bool]) -> Path:
        device_ir = self._compile("device.ll", (*DISASSEMBLE_FLAGS, "-"), bitcode)
        host_ir = translate(Module.parse(device_ir.read_text()), name, is_defined)
        arguments = (*HOST_FLAGS, str(self.runtime), *KERNEL_FLAGS, "-")
        return self._compile("kernel.so", arguments, host_ir.encode())

    def _compile(self, name, arguments, source):
        """Run clang unless its output exists. `source` is its input and part of the key."""
        command = [str(self._clang), *arguments]
        folder = self._cache / hashlib.sha256(repr(command).encode() + source).hexdigest()[:24]
        folder.mkdir(parents=True, exist_ok=True)
        output, partial = folder / name, folder / "partial"
        with (folder / "lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not output.exists():
                done = subprocess.run([*command, "-o", partial], input=source, capture_output=True)
                if done.returncode:
                    raise RuntimeError(f"cannot build {name}:\n{done.stderr.decode()[:3000]}")
                partial.rename(output)
        return output
