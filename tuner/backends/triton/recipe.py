"""Compiles Triton kernels ahead of time, so that no GPU is needed and no launch recompiles.

A recipe says what to compile, and the builder caches the resulting build. `AheadOfTime` is the base
for any Triton kernel, including the MoE kernels of vLLM and SGLang. `TritonRecipe` is for our own
kernels in `instances/triton`, whose builds can be launched without importing Triton.
"""

import functools
import importlib
import importlib.machinery
import importlib.metadata
import importlib.util
import re
import subprocess
import sys
import tempfile
from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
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
# Maps our name for each tuning parameter to the name of the option in Triton's compiler.
OPTIONS = {
    "warps": "num_warps",
    "stages": "num_stages",
    "nonkdim": "matrix_instr_nonkdim",
    "waves_per_eu": "waves_per_eu",
    "kpack": "kpack",
}
# Attributes of a pointer argument, which say what Triton's compiler may assume about the tensor.
ALIGNED = ["tt.divisibility", 16]
UNDER_2_GIB = ["tt.pointer_range", 32]


@functools.cache
def installed_version() -> str | None:
    """Reads Triton's version from its metadata, since importing it takes a quarter of a second."""
    for name in _DISTRIBUTIONS:
        for distribution in importlib.metadata.distributions(name=name):
            return distribution.version
    return None


def why_unavailable() -> str | None:
    """Returns why Triton cannot be used here, with the remedy, or None if it can."""
    remedy = f"install Triton {OLDEST_TRITON} or newer, such as the one that your torch asks for"
    version = installed_version()
    if not version:
        return f"Triton is not installed; {remedy}"
    if not is_at_least(version, OLDEST_TRITON):
        return f"Triton {version} is too old; {remedy}"
    return None


def is_supported(device: Device) -> bool:
    """Returns whether our Triton kernels can be tuned on this GPU. An AMD GPU must have MFMA."""
    return device.architecture.has_xdl or not device.is_amd


class NeedsTriton:
    """A mixin for families that need Triton to be tuned. Their cached builds run without Triton."""

    def why_unavailable(self, *, named: bool = False) -> str | None:
        return why_unavailable()


class AheadOfTime(Recipe):
    """A recipe that Triton compiles for a named GPU, which need not be in this machine."""

    gfx: str

    @abstractmethod
    def source(self) -> Any:
        """Returns the kernel and the types of its arguments, as Triton's `ASTSource`."""

    @abstractmethod
    def options(self) -> dict[str, object]:
        """Returns the options for Triton's compiler."""

    @abstractmethod
    def pack(self, kernel: Any) -> dict[str, object]:
        """Returns what the cache must keep of Triton's `CompiledKernel` to launch it later."""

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
            kernel = recipe.compiled()
        except Exception as error:  # each pass of the compiler raises its own exception type
            last_line = str(error).strip().split("\n")[-1]
            message = last_line or type(error).__name__
            is_machine_at_fault = isinstance(error, OSError | MemoryError | ImportError)
            return Failure(message[:500], lasting=not is_machine_at_fault)
        architecture = ARCHITECTURES[recipe.gfx]
        binary, lds_bytes = kernel.kernel, kernel.metadata.shared
        if lds_bytes > architecture.lds_bytes:
            return Failure(f"it needs {lds_bytes} bytes of LDS, over {architecture.lds_bytes}")
        if architecture.vendor == "amd":
            in_binary = kernel_resources(binary, recipe.gfx, kernel.metadata.name)
        else:
            in_binary = _cubin_resources(binary)
        # Triton allocates LDS at the launch, so the binary itself does not state the size.
        resources = Resources(in_binary.registers, in_binary.spills, lds_bytes)
        return Compiled(msgpack.packb(recipe.pack(kernel)), [resources])

    def compiled(self) -> Any:
        """Returns Triton's `CompiledKernel`, and leaves nothing in Triton's own cache."""
        import triton
        from triton.backends.compiler import GPUTarget

        if ARCHITECTURES[self.gfx].vendor == "amd":
            target = GPUTarget("hip", self.gfx, 64)
        else:
            target = GPUTarget("cuda", int(self.gfx.removeprefix("sm")), 32)
        # `enable_fp_fusion` is set explicitly, as Triton 3.9 warns that its default will change.
        options = {**self.options(), "enable_fp_fusion": True}
        with tempfile.TemporaryDirectory(prefix="tune-") as folder, triton.knobs.cache.scope():
            triton.knobs.cache.dir = folder
            return triton.compile(self.source(), target, options)


@dataclass(frozen=True)
class TritonRecipe(AheadOfTime):
    """Describes one build of a kernel in `instances/triton`.

    The kernel's parameters must be its pointers, then its integers, and then its constants.
    """

    runs_without_toolchain = True

    gfx: str
    module: str
    function: str
    pointers: tuple[str, ...]
    """The element type of each pointer. All pointers are aligned to 16 bytes."""
    constants: tuple[tuple[str, object], ...]
    warps: int = 4
    stages: int = 1
    amd_options: tuple[tuple[str, int | str], ...] = ()
    """The AMD options that are set. Unset ones are omitted, so a new option changes no digest."""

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
        """Returns the recipe for `kernel`, which is given as `module.function`.

        The constant `CHAINED`, which every kernel takes, is added here. It is true on Hopper, where
        a kernel may start while the kernel before it is still running.
        """
        module, function = kernel.split(".")
        constants["CHAINED"] = ARCHITECTURES[gfx].matrix_unit is MatrixUnit.WGMMA
        return cls(
            gfx,
            module,
            function,
            pointers=tuple(pointers),
            constants=tuple(constants.items()),
            warps=warps,
            stages=stages,
            amd_options=tuple((amd_options or {}).items()),
        )

    @functools.cached_property
    def digest(self) -> str:
        # The kernels import shared helpers from the module `tiles`, so its source is hashed too.
        return content_hash(self, _source_hash(self.module), _source_hash("tiles"))

    def bind(
        self, build: Build, gpu: "Gpu", grid: tuple[int, int, int], *integers: int
    ) -> Callable[..., None]:
        """Returns a function that launches the kernel on its tensors, without importing Triton."""
        import msgpack

        kernel_fields = msgpack.unpackb(build.file.read_bytes())  # as `pack` returned them
        return bind(Kernel(**kernel_fields), gpu, grid, integers)

    def jit_function(self) -> Any:
        return getattr(kernel_module(self.module), self.function)

    def compiled(self) -> Any:
        import triton

        with triton.knobs.amd.scope():
            if self._has_buffer_loads:
                triton.knobs.amd.use_buffer_ops = True  # the default is False in Triton 3.5.0
            return super().compiled()

    def source(self) -> Any:
        from triton.compiler import ASTSource

        function, constants = self.jit_function(), dict(self.constants)
        pointers = ["*" + element_type(dtype, self.gfx) for dtype in self.pointers]
        # Every parameter that is neither a pointer nor a constant is a 32-bit integer.
        integers = ["i32"] * (len(function.arg_names) - len(pointers) - len(constants))
        types = pointers + integers + ["constexpr"] * len(constants)
        signature = dict(zip(function.arg_names, types, strict=True))
        assumptions = [ALIGNED, UNDER_2_GIB] if self._has_buffer_loads else [ALIGNED]
        # The pointers are the first arguments. Triton's key for argument 0 is the tuple `(0,)`.
        attributes = {(index,): assumptions for index in range(len(pointers))}
        return ASTSource(function, signature, constants, attributes)

    def options(self) -> dict[str, object]:
        chosen = {"warps": self.warps, "stages": self.stages, **dict(self.amd_options)}
        return {option: chosen[axis] for axis, option in OPTIONS.items() if axis in chosen}

    def pack(self, kernel: Any) -> dict[str, object]:
        metadata = kernel.metadata
        threads = metadata.num_warps * ARCHITECTURES[self.gfx].wave_size
        is_chained = bool(dict(self.constants)["CHAINED"])
        return vars(Kernel(kernel.kernel, metadata.name, threads, metadata.shared, is_chained))

    @property
    def _has_buffer_loads(self) -> bool:
        return ("loads", "buffer") in self.amd_options


def element_type(dtype: str, gfx: str) -> str:
    """Returns Triton's name for one of our types. gfx942 has an fp8 encoding of its own."""
    if dtype == "fp8":
        return "fp8e4b8" if ARCHITECTURES[gfx].has_fnuz_fp8 else "fp8e4nv"
    return _TYPES[dtype]


def _cubin_resources(cubin: bytes) -> Resources:
    """Reads the registers, and the spilled words on the stack, with Triton's own `cuobjdump`."""
    import triton

    with tempfile.NamedTemporaryFile(prefix="tune-") as file:
        file.write(cubin)
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name]
        report = subprocess.run(command, capture_output=True, text=True).stdout
    usage = dict(re.findall(r"(REG|STACK):(\d+)", report))
    return Resources(registers=int(usage.get("REG", 0)), spills=int(usage.get("STACK", 0)) // 4)


def kernel_module(name: str) -> Any:
    """Imports the module `instances/triton/<name>.py`.

    That folder is not on `sys.path`, so it is first registered as a package named `_PACKAGE`.
    """
    if _PACKAGE not in sys.modules:
        spec = importlib.machinery.ModuleSpec(_PACKAGE, None, is_package=True)
        spec.submodule_search_locations = [str(KERNELS)]
        sys.modules[_PACKAGE] = importlib.util.module_from_spec(spec)
    return importlib.import_module(f"{_PACKAGE}.{name}")


@functools.cache
def _source_hash(module: str) -> str:
    return content_hash((KERNELS / f"{module}.py").read_text())
