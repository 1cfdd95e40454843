"""Renders CK kernels from the Jinja templates in `instances/ck`, and compiles them.

A `CkRecipe` is one kernel's C++ source and flags, which the builder compiles and caches. A batch is
a few recipes that are compiled into one shared library, so that CK's headers are parsed only once.
The pinned CK is the release that our templates target, which is downloaded if the user has no CK.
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
# These two terms estimate a compile's CPU seconds. Both are rounded from benchmarks/compiling.md.
COMPILE_BASE_S = 4
COMPILE_S_PER_ELEMENT = 0.01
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

    runs_without_toolchain = True  # a machine with no compiler and no CK can load the build

    family: "type[CkFamily[Any]]"
    """The kernel's family, which chooses the toolchain."""
    gfx: str
    prelude: str
    """The includes and helpers at the top of the file, which a batch shares."""
    body: str
    """The kernel's own source."""
    flags: tuple[str, ...]
    order: tuple[object, ...] = ()
    """A sort key that puts similar kernels next to each other, to be compiled in one batch."""
    gigabytes: int = 3
    """The memory to set aside for the compile."""
    needs: tuple[CkChange, ...] = ()
    """The features of newer CK releases that the kernel needs, and that the pinned CK lacks."""
    aiter_module: str = ""
    """The module in which AITER builds such kernels. The compile copies that module's flags."""
    aiter_pads: bool = False
    """Whether AITER builds this kernel with padding for sizes that are not whole tiles."""
    threads: int = 0
    """The threads in a block of classic CK, whose launch bound is always 256. Otherwise 0."""
    elements: int = 0
    """How many values a thread handles in one K step. Each value adds to the compile time."""

    @classmethod
    def render(
        cls, family: "type[CkFamily[Any]]", template: str, gfx: str, arguments: dict[str, Any]
    ) -> Self:
        """Returns the recipe of the kernel that `template` gives for `arguments`."""
        flags = (*BASE_FLAGS, f"--offload-arch={gfx}", *target_flags(gfx))
        body = _macros(template).kernel(**arguments)
        return cls(family, gfx, _prelude(template), body, flags)

    @functools.cached_property
    def digest(self) -> str:
        """A hash of the source and the flags, under which the build is cached.

        The shortcuts are not hashed. They are our edits to CK's headers (`shortcuts.py`), which
        only speed up the compile and leave the machine code the same.
        """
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
        """The `body` to compile, with CK's `MNKPadding` if the installed AITER uses it.

        AITER runs a padded variant of the kernel whenever M is not a multiple of the tile, which is
        true of most M. One build of ours serves every M, so we build the padded variant, to time
        the code that AITER usually runs.
        """
        if self.aiter_pads and like_aiter.installed():
            return like_aiter.padded(self.body)
        return self.body

    @property
    def batch_key(self) -> Hashable:
        """Returns what the recipes of one batch must have in common."""
        return self.family, self.flags, self.prelude, self.needs

    @property
    def batch_order(self) -> tuple[object, ...]:
        return self.order

    @property
    def batch_limit(self) -> int:
        """The most kernels in a batch. More would save little, and cost memory and waiting."""
        return 8

    @property
    def compile_s(self) -> float:
        return COMPILE_BASE_S + self.elements * COMPILE_S_PER_ELEMENT

    @property
    def deadline_s(self) -> float:
        """The wall time after which the compile counts as hung."""
        return 4 * CPU_LIMIT_S

    @property
    def memory_bytes(self) -> int:
        return self.gigabytes * 2**30

    def toolchain(self) -> str:
        """Returns the name of the compiler and the CK that build the family on this machine."""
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
        """Compiles a batch with the family's toolchain.

        A failure that is `lasting` is cached and never retried. So before a single kernel's failure
        is returned as lasting, the shortcuts and the toolchain are ruled out as its cause.
        """
        first = batch[0]
        choice = first.family.choice(first.gfx)
        tools = choice.toolchain
        missing = [change for change in first.needs if change not in tools.changes]
        if missing:
            return Failure(lacking(missing[0]), lasting=False)
        with_shortcuts = choice.takes_shortcuts and first.uses_classic_ck
        outcome = build_library(tools, batch, with_shortcuts=with_shortcuts)
        # If a batch of several kernels fails, the builder calls this again for each kernel alone.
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
        # Precompile the edited headers. The AITER module's flags are LLVM options, which do not
        # affect parsing, so they are left out to let all modules share the precompiled headers.
        header_flags = headers.prepare(tools, (*first.flags, *LIBRARY_FLAGS), shortcuts.EDITS)
        if isinstance(header_flags, Failure):
            return header_flags
        flags += header_flags
    cpu_limit_s = CPU_LIMIT_S + (len(batch) - 1) * CPU_LIMIT_S // 2
    library = run_clang(tools, source, flags, cpu_limit_s)
    if isinstance(library, Failure):
        return library
    resources = [
        kernel_resources(library, first.gfx, symbol(recipe.digest), recipe.threads)
        for recipe in batch
    ]
    return Compiled(library, resources)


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
