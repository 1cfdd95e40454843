"""Defines the recipe (what to compile) for a kernel in `instances/flydsl`, and compiles it.

The kernel's source is a Python file, which FlyDSL traces with one set of constants, such as the
tile's sizes. The result is a code object: an ELF file for the GPU, with no host code.
"""

import functools
import runpy
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

from typing_extensions import Self

from tuner.backends.ck import toolchain
from tuner.backends.ck.code_object import kernel_resources
from tuner.backends.flydsl import pinned
from tuner.build.recipe import Compiled, Failure, Recipe, content_hash
from tuner.paths import INSTANCES

KERNELS = INSTANCES / "flydsl"


@dataclass(frozen=True)
class FlyRecipe(Recipe):
    """Says which FlyDSL source file to compile, and with which constants.

    The file must define `launcher(constants)`, which returns a jit function and the arguments to
    trace it with.
    """

    runs_without_toolchain = True

    gfx: str
    file: str
    kernel: str
    """The name of the kernel whose registers and LDS are recorded with the build."""
    constants: tuple[tuple[str, object], ...]

    @functools.cached_property
    def digest(self) -> str:
        return content_hash(self, _source_hash(self.file))

    @property
    def memory_bytes(self) -> int:
        return 2**30

    @staticmethod
    def toolchain() -> str:
        # These two calls download FlyDSL, and CK's toolchain for its linker, if either is missing.
        # The main process calls `toolchain` before any compile, so no compile worker downloads.
        pinned.folder()
        toolchain.locate()
        return f"flydsl-{pinned.VERSION}"

    @classmethod
    def compile(cls, batch: Sequence[Self]) -> Compiled | Failure:
        # Put our pinned FlyDSL first on the import path. This affects only the compile worker, so
        # other processes still import the installed FlyDSL, which AITER uses.
        flydsl_folder = str(pinned.folder())
        if flydsl_folder not in sys.path:
            sys.path.insert(0, flydsl_folder)
        from tuner.backends.flydsl import lowering

        (recipe,) = batch
        make_launcher = runpy.run_path(str(KERNELS / recipe.file))["launcher"]
        with tempfile.TemporaryDirectory(prefix="tune-") as folder:
            # FlyDSL expects the linker at `toolkit/llvm/bin/ld.lld`, so `llvm` links to our LLVM.
            toolkit = Path(folder)
            llvm_root = toolchain.locate().clang.parents[1]
            (toolkit / "llvm").symlink_to(llvm_root)
            try:
                launcher, arguments = make_launcher(SimpleNamespace(**dict(recipe.constants)))
                code = lowering.code_object(launcher, arguments, recipe.gfx, toolkit)
            except Exception as error:  # tracing and the passes raise many kinds of exception
                # `lasting=False` keeps the failure out of the cache, because the cause may be a
                # full disk and a retry is cheap.
                message = " ".join(str(error).split()) or type(error).__name__
                return Failure(message[:500], lasting=False)
        return Compiled(code, [kernel_resources(code, recipe.gfx, recipe.kernel)])


@functools.cache
def _source_hash(file: str) -> str:
    """Hashes the kernel's source and `lowering.py`, since both determine the code object."""
    lowering = Path(__file__).with_name("lowering.py")
    return content_hash((KERNELS / file).read_text(), lowering.read_text())
