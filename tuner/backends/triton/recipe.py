"""Compiles Triton kernels ahead of time, so that no GPU is needed and no launch specialises."""

import functools
import importlib
import importlib.machinery
import importlib.metadata
import importlib.util
import re
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from typing_extensions import Self

from tuner.build.recipe import Compiled, Failure, Recipe, Resources, content_hash
from tuner.devices import ARCHITECTURES
from tuner.errors import TuneError
from tuner.gpu.launcher import Kernel
from tuner.paths import INSTANCES

KERNELS = INSTANCES / "triton"
_PACKAGE = "tuner_triton_kernels"
OLDEST = (3, 4)  # for `triton.knobs`, and masks in histograms
_DISTRIBUTIONS = ("triton", "triton-rocm", "pytorch-triton-rocm", "pytorch-triton")
_TYPES = {"int8": "i8", "bf16": "bf16", "fp16": "fp16", "fp32": "fp32", "int32": "i32"}


@functools.cache
def installed_version() -> str | None:
    """From its distribution, which has several names; importing it takes a quarter of a second."""
    found = (d for name in _DISTRIBUTIONS for d in importlib.metadata.distributions(name=name))
    return next((distribution.version for distribution in found), None)


def is_installed() -> bool:
    numbers = re.findall(r"\d+", installed_version() or "")
    return tuple(map(int, numbers[:2])) >= OLDEST


@dataclass(frozen=True)
class TritonRecipe(Recipe):
    """A kernel's parameters are its pointers, then its integers, then its constants."""

    runs_without_toolchain = True

    gfx: str
    module: str
    function: str
    pointers: tuple[str, ...]
    """The element type of each; all are aligned to 16 bytes."""
    constants: tuple[tuple[str, object], ...]
    warps: int = 4
    stages: int = 1

    @classmethod
    def of(
        cls,
        gfx: str,
        kernel: str,
        pointers: Sequence[str],
        *,
        warps: int = 4,
        stages: int = 1,
        **constants: object,
    ) -> Self:
        """`kernel` is `module.function`. Each kernel takes the constant `CHAINED`."""
        module, function = kernel.split(".")
        constants["CHAINED"] = gfx == "sm90"
        return cls(gfx, module, function, tuple(pointers), tuple(constants.items()), warps, stages)

    @functools.cached_property
    def digest(self) -> str:
        return content_hash(self, _source_hash(self.module), _source_hash("tiles"))

    @staticmethod
    @functools.cache
    def toolchain() -> str:
        if not is_installed():
            raise TuneError("Triton 3.4 or newer is not installed; install it, or change --backend")
        return f"triton-{installed_version()}"

    @classmethod
    def compile(cls, batch: Sequence[Self]) -> Compiled | Failure:
        import msgpack
        import triton

        (recipe,) = batch
        with tempfile.TemporaryDirectory(prefix="tune-") as folder, triton.knobs.cache.scope():
            triton.knobs.cache.dir = folder
            try:
                kernel = triton.compile(recipe.source(), recipe._target(), recipe._options())
            except Exception as error:  # each pass of the compiler raises its own kind
                message = str(error).strip().rpartition("\n")[2] or type(error).__name__
                return Failure(message[:500], lasting=not isinstance(error, OSError | MemoryError))
        found, architecture = kernel.metadata, ARCHITECTURES[recipe.gfx]
        if found.shared > architecture.lds_bytes:
            return Failure(f"it needs {found.shared} bytes of LDS, over {architecture.lds_bytes}")
        threads = found.num_warps * architecture.wave_size
        loadable = Kernel(kernel.kernel, found.name, threads, found.shared, recipe.is_chained)
        return Compiled(msgpack.packb(vars(loadable)), [Resources(lds_bytes=found.shared)])

    @property
    def is_chained(self) -> bool:
        return bool(dict(self.constants)["CHAINED"])

    def jit_function(self) -> Any:
        return getattr(kernel_module(self.module), self.function)

    def source(self) -> Any:
        from triton.compiler import ASTSource

        function, constants = self.jit_function(), dict(self.constants)
        fp8 = "fp8e4b8" if self.gfx == "gfx942" else "fp8e4nv"
        pointers = ["*" + (_TYPES | {"fp8": fp8})[dtype] for dtype in self.pointers]
        integers = ["i32"] * (len(function.arg_names) - len(pointers) - len(constants))
        types = pointers + integers + ["constexpr"] * len(constants)
        aligned = {(index,): [["tt.divisibility", 16]] for index in range(len(pointers))}
        return ASTSource(
            function, dict(zip(function.arg_names, types, strict=True)), constants, aligned
        )

    def _target(self) -> Any:
        from triton.backends.compiler import GPUTarget

        if ARCHITECTURES[self.gfx].vendor == "amd":
            return GPUTarget("hip", self.gfx, 64)
        return GPUTarget("cuda", int(self.gfx.removeprefix("sm")), 32)

    def _options(self) -> dict[str, object]:
        return {"num_warps": self.warps, "num_stages": self.stages}


def kernel_module(name: str) -> Any:
    if _PACKAGE not in sys.modules:
        spec = importlib.machinery.ModuleSpec(_PACKAGE, None, is_package=True)
        spec.submodule_search_locations = [str(KERNELS)]
        sys.modules[_PACKAGE] = importlib.util.module_from_spec(spec)
    return importlib.import_module(f"{_PACKAGE}.{name}")


@functools.cache
def _source_hash(module: str) -> str:
    return content_hash((KERNELS / f"{module}.py").read_text())
