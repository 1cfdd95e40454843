"""Compiles Triton kernels ahead of time, so that no GPU is needed and no launch specialises."""

import functools
import importlib
import importlib.machinery
import importlib.metadata
import importlib.util
import sys
import tempfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

from typing_extensions import Self

from tuner.backends.ck.code_object import kernel_resources
from tuner.build.recipe import Build, Compiled, Failure, Recipe, Resources, content_hash
from tuner.devices import ARCHITECTURES, Device, MatrixUnit
from tuner.errors import TuneError
from tuner.gpu.launcher import Kernel, bind
from tuner.gpu.releases import OLDEST_TRITON, is_at_least
from tuner.paths import INSTANCES

if TYPE_CHECKING:
    from tuner.gpu.device import Gpu

KERNELS = INSTANCES / "triton"
_PACKAGE = "tuner_triton_kernels"
_DISTRIBUTIONS = ("triton", "triton-rocm", "pytorch-triton-rocm", "pytorch-triton")
_TYPES = {"int8": "i8", "bf16": "bf16", "fp16": "fp16", "fp32": "fp32", "int32": "i32"}
# Our axes, and what Triton's compiler calls them.
_OPTIONS = {
    "warps": "num_warps",
    "stages": "num_stages",
    "nonkdim": "matrix_instr_nonkdim",
    "waves_per_eu": "waves_per_eu",
    "kpack": "kpack",
}


@functools.cache
def installed_version() -> str | None:
    """From its distribution, which has several names; importing it takes a quarter of a second."""
    found = (d for name in _DISTRIBUTIONS for d in importlib.metadata.distributions(name=name))
    return next((distribution.version for distribution in found), None)


def why_unavailable() -> str | None:
    remedy = f"install Triton {OLDEST_TRITON} or newer, such as the one that your torch asks for"
    if not (version := installed_version()):
        return f"Triton is not installed; {remedy}"
    return None if is_at_least(version, OLDEST_TRITON) else f"Triton {version} is too old; {remedy}"


def is_supported(device: Device) -> bool:
    """Whether the rules of our Triton kernels cover this GPU. On AMD they assume MFMA."""
    return device.architecture.has_xdl or not device.is_amd


class NeedsTriton:
    """Without Triton a family cannot race, though its rows stay valid and their builds run."""

    def why_unavailable(self, *, named: bool = False) -> str | None:
        return why_unavailable()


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
    amd_options: tuple[tuple[str, int | str], ...] = field(default=(), repr=False)
    """Those that are set. A kernel's digest names only these, so a new option changes no other."""

    @classmethod
    def of(
        cls,
        gfx: str,
        kernel: str,
        pointers: Sequence[str],
        *,
        warps: int = 4,
        stages: int = 1,
        amd_options: Mapping[str, int | str] | None = None,
        **constants: object,
    ) -> Self:
        """`kernel` is `module.function`. Each kernel takes the constant `CHAINED`."""
        module, function = kernel.split(".")
        constants["CHAINED"] = ARCHITECTURES[gfx].matrix_unit is MatrixUnit.WGMMA
        options = warps, stages, tuple((amd_options or {}).items())
        return cls(gfx, module, function, tuple(pointers), tuple(constants.items()), *options)

    @functools.cached_property
    def digest(self) -> str:
        return content_hash(
            self, _source_hash(self.module), _source_hash("tiles"), *self.amd_options
        )

    @staticmethod
    @functools.cache
    def toolchain() -> str:
        if reason := why_unavailable():
            raise TuneError(reason)
        return f"triton-{installed_version()}"

    @classmethod
    def compile(cls, batch: Sequence[Self]) -> Compiled | Failure:
        import msgpack

        (recipe,) = batch
        try:
            kernel = recipe._compiled()
        except Exception as error:  # each pass of the compiler raises its own kind
            message = str(error).strip().rpartition("\n")[2] or type(error).__name__
            is_machines = isinstance(error, OSError | MemoryError | ImportError)
            return Failure(message[:500], lasting=not is_machines)
        found, architecture = kernel.metadata, ARCHITECTURES[recipe.gfx]
        if found.shared > architecture.lds_bytes:
            return Failure(f"it needs {found.shared} bytes of LDS, over {architecture.lds_bytes}")
        threads = found.num_warps * architecture.wave_size
        loadable = Kernel(kernel.kernel, found.name, threads, found.shared, recipe.is_chained)
        resources = Resources(lds_bytes=found.shared)
        if architecture.vendor == "amd":
            (noted,) = kernel_resources(kernel.kernel, recipe.gfx, [found.name])
            resources = replace(resources, registers=noted.registers, spills=noted.spills)
        return Compiled(msgpack.packb(vars(loadable)), [resources])

    def bind(
        self, build: Build, gpu: "Gpu", grid: tuple[int, int, int], *integers: int
    ) -> Callable[..., None]:
        """A function of the kernel's tensors (or None) that launches it, without Triton."""
        import msgpack

        return bind(Kernel(**msgpack.unpackb(build.file.read_bytes())), gpu, grid, integers)

    @property
    def is_chained(self) -> bool:
        return bool(dict(self.constants)["CHAINED"])

    def jit_function(self) -> Any:
        return getattr(kernel_module(self.module), self.function)

    def _compiled(self) -> Any:
        import triton

        cache, amd = triton.knobs.cache, triton.knobs.amd
        with tempfile.TemporaryDirectory(prefix="tune-") as folder, cache.scope(), amd.scope():
            cache.dir = folder
            if ("loads", "buffer") in self.amd_options:
                amd.use_buffer_ops = True  # off by default in Triton 3.5.0
            return triton.compile(self._source(), self._target(), self._options())

    def _source(self) -> Any:
        from triton.compiler import ASTSource

        function, constants = self.jit_function(), dict(self.constants)
        fp8 = "fp8e4b8" if ARCHITECTURES[self.gfx].has_fnuz_fp8 else "fp8e4nv"
        pointers = ["*" + (_TYPES | {"fp8": fp8})[dtype] for dtype in self.pointers]
        integers = ["i32"] * (len(function.arg_names) - len(pointers) - len(constants))
        types = pointers + integers + ["constexpr"] * len(constants)
        facts = [["tt.divisibility", 16]]
        if ("loads", "buffer") in self.amd_options:
            facts.append(["tt.pointer_range", 32])
        signature = dict(zip(function.arg_names, types, strict=True))
        return ASTSource(
            function, signature, constants, {(i,): facts for i in range(len(pointers))}
        )

    def _target(self) -> Any:
        from triton.backends.compiler import GPUTarget

        if ARCHITECTURES[self.gfx].vendor == "amd":
            return GPUTarget("hip", self.gfx, 64)
        return GPUTarget("cuda", int(self.gfx.removeprefix("sm")), 32)

    def _options(self) -> dict[str, object]:
        chosen = {"warps": self.warps, "stages": self.stages, **dict(self.amd_options)}
        options = {option: chosen[name] for name, option in _OPTIONS.items() if name in chosen}
        return {**options, "enable_fp_fusion": True}  # Triton 3.9 warns that the default will go


def kernel_module(name: str) -> Any:
    if _PACKAGE not in sys.modules:
        spec = importlib.machinery.ModuleSpec(_PACKAGE, None, is_package=True)
        spec.submodule_search_locations = [str(KERNELS)]
        sys.modules[_PACKAGE] = importlib.util.module_from_spec(spec)
    return importlib.import_module(f"{_PACKAGE}.{name}")


@functools.cache
def _source_hash(module: str) -> str:
    return content_hash((KERNELS / f"{module}.py").read_text())
