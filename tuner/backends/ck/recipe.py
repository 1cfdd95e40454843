"""Renders CK kernels from their templates and compiles a batch of them into one library."""

import functools
import re
import subprocess
import tempfile
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jinja2
from typing_extensions import Self

from tuner.backends.ck import draft, like_aiter, toolchain
from tuner.backends.ck.code_object import kernel_resources
from tuner.backends.ck.releases import Change
from tuner.backends.ck.toolchain import Toolchain
from tuner.build.cache import KernelCache
from tuner.build.fetch import DISK_FULL
from tuner.build.recipe import Build, Compiled, Failure, Recipe, content_hash
from tuner.devices import ARCHITECTURES
from tuner.errors import TuneError
from tuner.paths import INSTANCES

if TYPE_CHECKING:
    from tuner.backends.ck.family import CkFamily

BASE_FLAGS = (
    *("-x", "hip", "-std=c++20", "-O3", "-w"),
    "-mcode-object-version=5",  # version 6 needs ROCm 6.3
    # As AITER builds, so that an exported kernel is the one that was timed.
    *("-fgpu-flush-denormals-to-zero", "-fno-offload-uniform-block"),
    *("-mllvm", "-enable-post-misched=0", "-mllvm", "--lsr-drop-solution=1"),
)
INLINE_FLAGS = ("-mllvm", "-amdgpu-early-inline-all=true", "-mllvm", "-amdgpu-function-calls=false")
"""AITER's too, and a family's choice: they make some CK Tile kernels compile without end."""
_HIP_IMPORTS = (
    *("__hipRegisterFatBinary", "__hipRegisterFunction", "__hipRegisterVar", "hipLaunchKernel"),
    *("__hipUnregisterFatBinary", "__hipPopCallConfiguration"),
)
LIBRARY_FLAGS = (
    # The library links to no HIP runtime: `bind.hpp` forwards to the one that torch uses.
    *("-shared", "-fPIC", "-no-hip-rt", "-ldl", *(f"-Wl,--wrap={name}" for name in _HIP_IMPORTS)),
    # The compiler's libstdc++ may be newer than the serving machine's.
    *("-static-libstdc++", "-static-libgcc", "-fvisibility=hidden", "-Wl,--exclude-libs,ALL"),
    *("-Wl,--gc-sections", "-Wl,--strip-all"),
)
CPP_TYPES = {
    "int8": "int8_t",
    "fp8": "ck::f8_t",
    "bf16": "ck::bhalf_t",
    "fp16": "ck::half_t",
    "fp32": "float",
}
CPU_LIMIT_S = 600
"""For one kernel. Each further kernel of a batch gets half as much."""
_PASSING_FAULT = re.compile(
    rf"{DISK_FULL.pattern}|out of memory|bad_alloc|allocate memory|Killed|Terminated|Bus error"
)


def target_flags(gfx: str) -> tuple[str, ...]:
    """Returns the macros with which CK's own build describes this GPU."""
    architecture = ARCHITECTURES[gfx]
    flags = ["-DCK_USE_OCP_FP8", "-DCK_TILE_USE_OCP_FP8"]
    if architecture.has_fnuz_fp8:
        flags = ["-DCK_USE_FNUZ_FP8"]
    if architecture.has_microscaling:
        flags.append("-DCK_USE_NATIVE_MX_SUPPORT")
    return tuple(flags)


@dataclass(frozen=True)
class CkRecipe(Recipe):
    """One kernel's source and flags. Neither depends on which CK is installed.

    A template has two macros: `prelude()`, once a file, and `kernel(...)`, once a recipe. `kernel`
    goes into a namespace of its own and defines `int launch(tune::Call)`.
    """

    runs_without_toolchain = True

    family: "type[CkFamily[Any]]"
    """Chooses the toolchain."""
    gfx: str
    prelude: str
    body: str
    flags: tuple[str, ...]
    order: tuple[object, ...] = ()
    gigabytes: int = 3
    needs: tuple[Change, ...] = ()
    """What the kernel needs of CK beyond the pinned one."""
    aiter_module: str = ""
    aiter_pads: bool = False
    """Whether AITER builds this kernel with padding for sizes that are not whole tiles."""
    is_draft: bool = False

    @classmethod
    def render(
        cls, family: "type[CkFamily[Any]]", template: str, gfx: str, arguments: dict[str, Any]
    ) -> Self:
        flags = (*BASE_FLAGS, f"--offload-arch={gfx}", *target_flags(gfx))
        return cls(family, gfx, _prelude(template), _macros(template).kernel(**arguments), flags)

    @functools.cached_property
    def digest(self) -> str:
        edits = [draft.version()] if self.is_draft else []
        return content_hash(self.flags, _frame_hash(self.prelude), self.body, *self.needs, *edits)

    def draft(self) -> Self:
        return self.as_draft() if self.family.can_draft(self.gfx) else self

    def as_draft(self) -> Self:
        # Inlining everything before anything is simplified doubles the compile of a large tile.
        flags = tuple(flag.replace("inline-all=true", "inline-all=false") for flag in self.flags)
        return replace(self, flags=flags, is_draft=True)

    @property
    def built_body(self) -> str:
        """One build serves every M, and nearly every M makes AITER pad."""
        if self.aiter_pads and like_aiter.installed():
            return like_aiter.padded(self.body)
        return self.body

    @property
    def batch_key(self) -> Hashable:
        return self.family, self.flags, self.prelude, self.needs, self.is_draft

    @property
    def batch_order(self) -> tuple[object, ...]:
        return self.order

    @property
    def batch_limit(self) -> int:
        # Past this the saving is small, and memory and the wait for a result grow.
        return 16 if self.is_draft else 8

    @property
    def deadline_s(self) -> float:
        return 4 * CPU_LIMIT_S

    @property
    def memory_bytes(self) -> int:
        return self.gigabytes * 2**30

    def toolchain(self) -> str:
        return self.family.choice(self.gfx).toolchain.name

    @classmethod
    def source(cls, batch: Sequence[Self], changes: Sequence[Change] | None = None) -> str:
        """One file for a CK with these changes: by default, the user's own or else the pinned."""
        changes = toolchain.own_changes() if changes is None else changes
        kernels = [(symbol(recipe.digest), recipe.built_body) for recipe in batch]
        first = batch[0]
        return str(_macros("library.hip.j2").library(changes, first.needs, first.prelude, kernels))

    @classmethod
    def compile(cls, batch: Sequence[Self]) -> Compiled | Failure:
        first = batch[0]
        tools = first.family.choice(first.gfx).toolchain
        if missing := [change for change in first.needs if change not in tools.changes]:
            return Failure(lacking(missing[0]), lasting=False)
        outcome = _build(tools, batch)
        # The builder tries each kernel of a failed batch alone, and caches only that failure.
        if isinstance(outcome, Failure) and outcome.lasting and len(batch) == 1:
            control = _build(tools, [replace(first, body=_EMPTY_KERNEL)])
            return replace(outcome, lasting=isinstance(control, Compiled))
        return outcome


_EMPTY_KERNEL = """__global__ void empty() {}
int launch(tune::Call call) { return tune::launch(empty, 1, 1, call.stream()); }"""


def symbol(digest: str) -> str:
    return f"tune_{digest}"


def lacking(change: Change) -> str:
    return f"it needs a CK that {change.meaning}; name a newer one in TUNE_CK"


def probe(tools: Toolchain, batch: Sequence[CkRecipe]) -> str:
    """Why a toolchain cannot build these kernels; empty if it can. The answer is cached.

    Raises:
        TuneError: If the machine stopped the compiler, which says nothing of the toolchain.
    """
    cache, first = KernelCache(), batch[0]
    if not (known := cache.get(first.digest, tools.name)):
        without_ck = replace(first, prelude=_read("glue.hpp"), body=_EMPTY_KERNEL)
        # A ROCm can be repaired without a change of its name, so this answer is not kept.
        if error := _error_of(_build(tools, [without_ck])):
            return f"{tools.clang} builds no kernel: {error}"
        known = cache.put(batch, tools.name, _build(tools, batch))[0]
    error = _error_of(known)
    return error and f"the CK in {tools.includes[0]} does not compile it: {error}"


def _error_of(outcome: Compiled | Build | Failure) -> str:
    if not isinstance(outcome, Failure):
        return ""
    if not outcome.lasting:
        raise TuneError(f"a trial compile was stopped ({outcome.message}); free memory and disk")
    return outcome.message


def _build(tools: Toolchain, batch: Sequence[CkRecipe]) -> Compiled | Failure:
    first = batch[0]
    source = CkRecipe.source(batch, tools.changes) + _read("bind.hpp")
    flags = (*first.flags, *tools.module_flags.get(first.aiter_module, ()), *LIBRARY_FLAGS)
    cpu_limit_s = CPU_LIMIT_S * (len(batch) + 1) // 2
    library = run_clang(tools, source, flags, cpu_limit_s, is_draft=first.is_draft)
    if isinstance(library, Failure):
        return library
    names = [symbol(recipe.digest) for recipe in batch]
    return Compiled(library, kernel_resources(library, first.gfx, names))


def run_clang(
    tools: Toolchain, source: str, flags: Sequence[str], cpu_limit_s: int, *, is_draft: bool = False
) -> bytes | Failure:
    """The compiler's output. A failure is not `lasting` if the machine stopped the compiler."""
    includes = [f"-I{include}" for include in tools.includes]
    command = [str(tools.clang), *flags, *tools.extra_flags, *tools.hip_flags, *includes]
    # Unlike the clock, CPU time does not depend on the machine's load.
    limited = ["sh", "-c", f'ulimit -c 0; ulimit -S -t {cpu_limit_s}; exec "$@"', "sh", *command]
    try:
        with tempfile.TemporaryDirectory(prefix="tune-") as folder:
            Path(folder, "kernels.hip").write_text(source)
            edits = draft.write_headers(tools.includes[0], Path(folder)) if is_draft else []
            done = subprocess.run(
                [*limited, *edits, "kernels.hip", "-o", "kernels.so"],
                cwd=folder,
                capture_output=True,
                text=True,
                errors="replace",
            )
            if not done.returncode:
                return Path(folder, "kernels.so").read_bytes()
    except OSError as error:
        return Failure(f"cannot compile in {tempfile.gettempdir()}: {error.strerror}", False)
    if "CPU time limit" in done.stderr:
        return Failure(f"the compile took over {cpu_limit_s} CPU seconds")
    errors = [line for line in done.stderr.splitlines() if "error" in line.lower()]
    lasting = bool(errors) and done.returncode > 0 and not _PASSING_FAULT.search(done.stderr)
    message = errors[0] if errors else f"clang exited with {done.returncode}"
    return Failure(re.sub(r"^\S*/", "", message)[:500], lasting)


@functools.cache
def _frame_hash(prelude: str) -> str:
    """Of all that goes into a library beside its kernels."""
    return content_hash(prelude, LIBRARY_FLAGS, _read("library.hip.j2"), _read("bind.hpp"))


@functools.cache
def _read(name: str) -> str:
    return (INSTANCES / "ck" / name).read_text()


@functools.cache
def _prelude(template: str) -> str:
    return _read("glue.hpp") + str(_macros(template).prelude())


@functools.cache
def _macros(template: str) -> Any:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(INSTANCES / "ck"),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["cpp"] = CPP_TYPES.__getitem__
    return environment.get_template(template).module
