"""Renders CK kernels from the Jinja templates in `instances/ck`, and compiles them.

A `CkRecipe` is one kernel's C++ source and flags, which the builder compiles and caches. A batch is
a few recipes that are compiled into one shared library, so that CK's headers are parsed only once.
Shortcuts are our edits to those headers, which shorten a compile and leave the machine code the
same (see `shortcuts.py`). The pinned CK is the release that is downloaded if the user has none.
"""

import functools
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import jinja2
from typing_extensions import Self

from tuner.backends.ck import headers, like_aiter, shortcuts, toolchain
from tuner.backends.ck.clang import run_clang
from tuner.backends.ck.code_object import kernel_resources
from tuner.backends.ck.releases import CkChange
from tuner.backends.ck.toolchain import Toolchain
from tuner.build.recipe import Compiled, Failure, Recipe, content_hash
from tuner.devices import ARCHITECTURES
from tuner.paths import INSTANCES

if TYPE_CHECKING:
    from tuner.backends.ck.family import CkFamily

# In the tuples of flags, `*(...)` only keeps related flags together on one line.
BASE_FLAGS = (
    *("-x", "hip", "-std=c++20", "-O3", "-w"),
    "-mcode-object-version=5",  # version 6 needs ROCm 6.3
    # These are AITER's flags, so that an exported kernel is the one that was timed.
    *("-fgpu-flush-denormals-to-zero", "-fno-offload-uniform-block"),
    *("-mllvm", "-enable-post-misched=0", "-mllvm", "--lsr-drop-solution=1"),
)
INLINE_FLAGS = ("-mllvm", "-amdgpu-early-inline-all=true", "-mllvm", "-amdgpu-function-calls=false")
"""AITER's inlining flags. Each family opts in, because the flags hang some CK Tile compiles."""
_HIP_IMPORTS = (
    "__hipRegisterFatBinary",
    "__hipRegisterFunction",
    "__hipRegisterVar",
    "hipLaunchKernel",
    "__hipUnregisterFatBinary",
    "__hipPopCallConfiguration",
)
_WRAP_HIP_IMPORTS = [f"-Wl,--wrap={name}" for name in _HIP_IMPORTS]
LIBRARY_FLAGS = (
    # The library links to no HIP runtime. The linker sends its HIP calls to `bind.hpp`, which
    # forwards them to the runtime that torch uses.
    *("-shared", "-fPIC", "-no-hip-rt", "-ldl"),
    *_WRAP_HIP_IMPORTS,
    # libstdc++ is linked in and hidden, since the compiler's may be newer than the server's.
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
# A compile takes `KERNEL_S`, plus `ELEMENT_S` for each of `CkRecipe.elements`. Both are rounded
# from the CPU seconds in benchmarks/compiling.md.
KERNEL_S, ELEMENT_S = 4, 0.01
CPU_LIMIT_S = 600
"""The most CPU time for compiling one kernel. Each further kernel of a batch adds half as much."""
_EMPTY_KERNEL = """__global__ void empty() {}
int launch(tune::Call call) { return tune::launch(empty, 1, 1, call.stream()); }"""


def target_flags(gfx: str) -> tuple[str, ...]:
    """Returns the macros with which CK's own build describes this GPU."""
    architecture = ARCHITECTURES[gfx]
    if architecture.has_fnuz_fp8:
        flags = ["-DCK_USE_FNUZ_FP8"]
    else:
        flags = ["-DCK_USE_OCP_FP8", "-DCK_TILE_USE_OCP_FP8"]
    if architecture.has_microscaling:
        flags.append("-DCK_USE_NATIVE_MX_SUPPORT")
    return tuple(flags)


@dataclass(frozen=True)
class CkRecipe(Recipe):
    """Holds one kernel's source and flags, neither of which depends on the installed CK.

    A template has two macros: `prelude()` is rendered once for each file, and `kernel(...)` once
    for each recipe. `kernel` goes into its own namespace and defines `int launch(tune::Call)`.
    """

    runs_without_toolchain = True

    family: "type[CkFamily[Any]]"
    """The kernel's family, which chooses the toolchain."""
    gfx: str
    prelude: str
    """The includes and helpers at the top of the file, which a batch shares."""
    body: str
    """The kernel's own source."""
    flags: tuple[str, ...]
    order: tuple[object, ...] = ()
    """The value of `batch_order`, by which similar kernels are compiled together."""
    gigabytes: int = 3
    """The memory to set aside for the compile."""
    needs: tuple[CkChange, ...] = ()
    """The features of newer CK releases that the kernel needs, and that the pinned CK lacks."""
    aiter_module: str = ""
    """The module in which AITER builds such kernels. The compile copies that module's flags."""
    aiter_pads: bool = False
    """Whether AITER builds this kernel with padding for sizes that are not whole tiles."""
    elements: int = 0
    """How many values a thread handles in one K step. Each value adds to the compile time."""

    @classmethod
    def render(
        cls, family: "type[CkFamily[Any]]", template: str, gfx: str, arguments: dict[str, Any]
    ) -> Self:
        flags = (*BASE_FLAGS, f"--offload-arch={gfx}", *target_flags(gfx))
        body = _macros(template).kernel(**arguments)
        return cls(family, gfx, _prelude(template), body, flags)

    @functools.cached_property
    def digest(self) -> str:
        # The header edits in `shortcuts.py` are not hashed, because they only speed up the compile
        # and leave the machine code the same.
        return content_hash(self.flags, _shared_source_hash(self.prelude), self.body, *self.needs)

    @property
    def uses_classic_ck(self) -> bool:
        """Whether the kernel includes CK's `ck/` headers, as opposed to CK Tile's or none."""
        return '#include "ck/' in self.prelude

    def without_ck(self) -> Self:
        """Returns a recipe with the same flags for an empty kernel, which tests the compiler."""
        return replace(self, prelude=_read("glue.hpp"), body=_EMPTY_KERNEL)

    @property
    def built_body(self) -> str:
        """Returns the source to compile, with CK's `MNKPadding` if the installed AITER uses it.

        AITER runs a padded variant whenever M is not a multiple of the tile, which is true of most
        M. We compile one variant for every M, so we take the padded one.
        """
        if self.aiter_pads and like_aiter.installed():
            return like_aiter.padded(self.body)
        return self.body

    @property
    def batch_key(self) -> Hashable:
        return self.family, self.flags, self.prelude, self.needs

    @property
    def batch_order(self) -> tuple[object, ...]:
        return self.order

    @property
    def batch_limit(self) -> int:
        # Past eight kernels the saving is small, while memory and the wait for a result grow.
        return 8

    @property
    def compile_s(self) -> float:
        return KERNEL_S + self.elements * ELEMENT_S

    @property
    def deadline_s(self) -> float:
        return 4 * CPU_LIMIT_S

    @property
    def memory_bytes(self) -> int:
        return self.gigabytes * 2**30

    def toolchain(self) -> str:
        return self.family.choice(self.gfx).toolchain.name

    @classmethod
    def source(cls, batch: Sequence[Self], changes: Sequence[CkChange] | None = None) -> str:
        """Returns the text of the batch's source file.

        `changes` says how the CK to compile against differs from the pinned CK. The default is the
        changes of the user's CK.
        """
        changes = toolchain.own_changes() if changes is None else changes
        kernels = [(symbol(recipe.digest), recipe.built_body) for recipe in batch]
        first = batch[0]
        return str(_macros("library.hip.j2").library(changes, first.needs, first.prelude, kernels))

    @classmethod
    def compile(cls, batch: Sequence[Self]) -> Compiled | Failure:
        first = batch[0]
        choice = first.family.choice(first.gfx)
        tools = choice.toolchain
        missing = [change for change in first.needs if change not in tools.changes]
        if missing:
            return Failure(lacking(missing[0]), lasting=False)
        with_shortcuts = choice.takes_shortcuts and first.uses_classic_ck
        outcome = build_library(tools, batch, with_shortcuts=with_shortcuts)
        # A `lasting` failure is cached and never retried, so the checks below make sure that the
        # kernel is at fault. A failed batch of several kernels needs no checks, because the builder
        # retries each kernel alone.
        if len(batch) > 1 or not _is_lasting_failure(outcome):
            return outcome
        if with_shortcuts:  # the shortcuts may be at fault, so retry with CK's own headers
            outcome = build_library(tools, batch, with_shortcuts=False)
        if isinstance(outcome, Failure) and outcome.lasting:
            # If even an empty kernel fails, the toolchain is at fault, so do not cache the failure.
            empty_outcome = build_library(tools, [replace(first, body=_EMPTY_KERNEL)])
            return replace(outcome, lasting=isinstance(empty_outcome, Compiled))
        return outcome


def symbol(digest: str) -> str:
    """Returns the name under which a library exports the kernel with this digest."""
    return f"tune_{digest}"


def lacking(change: CkChange) -> str:
    """Returns the message for a kernel that needs a change which the CK in use lacks."""
    return f"it needs a CK that {change.meaning}; name a newer one in TUNE_CK"


def build_library(
    tools: Toolchain, batch: Sequence[CkRecipe], *, with_shortcuts: bool = False
) -> Compiled | Failure:
    """Compiles the batch into one shared library, in one call of the compiler."""
    first = batch[0]
    source = CkRecipe.source(batch, tools.changes) + _read("bind.hpp")
    flags = [*first.flags, *tools.module_flags.get(first.aiter_module, ()), *LIBRARY_FLAGS]
    if with_shortcuts:
        # The AITER module's flags are left out here, so that all modules share one set of
        # precompiled headers. Those flags are LLVM options, which do not affect parsing.
        header_flags = headers.prepare(tools, (*first.flags, *LIBRARY_FLAGS), shortcuts.EDITS)
        if isinstance(header_flags, Failure):
            return header_flags
        flags += header_flags
    cpu_limit_s = CPU_LIMIT_S + (len(batch) - 1) * CPU_LIMIT_S // 2
    library = run_clang(tools, source, flags, cpu_limit_s)
    if isinstance(library, Failure):
        return library
    names = [symbol(recipe.digest) for recipe in batch]
    return Compiled(library, kernel_resources(library, first.gfx, names))


def _is_lasting_failure(outcome: Compiled | Failure) -> bool:
    return isinstance(outcome, Failure) and outcome.lasting


@functools.cache
def _shared_source_hash(prelude: str) -> str:
    """Returns a hash of all that goes into a library beside its kernels."""
    return content_hash(prelude, LIBRARY_FLAGS, _read("library.hip.j2"), _read("bind.hpp"))


@functools.cache
def _read(name: str) -> str:
    return (INSTANCES / "ck" / name).read_text()


@functools.cache
def _prelude(template: str) -> str:
    return _read("glue.hpp") + str(_macros(template).prelude())


@functools.cache
def _macros(template: str) -> Any:
    """Returns an object whose attributes are the template's macros, as Python functions."""
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(INSTANCES / "ck"),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["cpp"] = CPP_TYPES.__getitem__
    return environment.get_template(template).module
