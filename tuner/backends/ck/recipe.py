"""Renders CK kernels from their templates and compiles a batch of them into one library."""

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

BASE_FLAGS = (
    *("-x", "hip", "-std=c++20", "-O3", "-w"),
    "-mcode-object-version=5",  # version 6 needs ROCm 6.3
    # These are AITER's flags, so that an exported kernel is the one that was timed.
    *("-fgpu-flush-denormals-to-zero", "-fno-offload-uniform-block"),
    *("-mllvm", "-enable-post-misched=0", "-mllvm", "--lsr-drop-solution=1"),
)
INLINE_FLAGS = ("-mllvm", "-amdgpu-early-inline-all=true", "-mllvm", "-amdgpu-function-calls=false")
"""AITER's inlining flags. Each family opts in, since they hang some CK Tile compiles."""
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
# A compile takes `KERNEL_S`, plus `ELEMENT_S` for each of `CkRecipe.elements`. Both are rounded
# from the CPU seconds in benchmarks/compiling.md.
KERNEL_S, ELEMENT_S = 4, 0.01
CPU_LIMIT_S = 600
"""The CPU time for one kernel. Each further kernel of a batch gets half as much."""
_EMPTY_KERNEL = """__global__ void empty() {}
int launch(tune::Call call) { return tune::launch(empty, 1, 1, call.stream()); }"""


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
    """Holds one kernel's source and flags, neither of which depends on the installed CK.

    A template has two macros: `prelude()` is rendered once for each file, and `kernel(...)` once
    for each recipe. `kernel` goes into its own namespace and defines `int launch(tune::Call)`.
    """

    runs_without_toolchain = True

    family: "type[CkFamily[Any]]"
    """The kernel's family, which chooses the toolchain."""
    gfx: str
    prelude: str
    body: str
    flags: tuple[str, ...]
    order: tuple[object, ...] = ()
    gigabytes: int = 3
    needs: tuple[CkChange, ...] = ()
    """The changes in CK that the kernel needs, and that the pinned CK lacks."""
    aiter_module: str = ""
    aiter_pads: bool = False
    """Whether AITER builds this kernel with padding for sizes that are not whole tiles."""
    elements: int = 0
    """How many values a thread moves in one K step. CK instantiates templates for each."""

    @classmethod
    def render(
        cls, family: "type[CkFamily[Any]]", template: str, gfx: str, arguments: dict[str, Any]
    ) -> Self:
        flags = (*BASE_FLAGS, f"--offload-arch={gfx}", *target_flags(gfx))
        return cls(family, gfx, _prelude(template), _macros(template).kernel(**arguments), flags)

    @functools.cached_property
    def digest(self) -> str:
        # The header edits in `shortcuts.py` are not hashed, because they only speed up the compile
        # and leave the machine code the same.
        return content_hash(self.flags, _frame_hash(self.prelude), self.body, *self.needs)

    @property
    def uses_classic_ck(self) -> bool:
        """Whether the kernel includes CK's `ck/` headers, as opposed to CK Tile's or none."""
        return '#include "ck/' in self.prelude

    def without_ck(self) -> Self:
        """Returns a recipe with the same flags for an empty kernel, which tests the compiler."""
        return replace(self, prelude=_read("glue.hpp"), body=_EMPTY_KERNEL)

    @property
    def built_body(self) -> str:
        """Returns the body, padded as the installed AITER would pad it.

        One build serves every M, and most values of M need the padding.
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
        """Returns the batch's source file for a CK with `changes`, by default the user's CK."""
        changes = toolchain.own_changes() if changes is None else changes
        kernels = [(symbol(recipe.digest), recipe.built_body) for recipe in batch]
        first = batch[0]
        return str(_macros("library.hip.j2").library(changes, first.needs, first.prelude, kernels))

    @classmethod
    def compile(cls, batch: Sequence[Self]) -> Compiled | Failure:
        first = batch[0]
        choice = first.family.choice(first.gfx)
        tools = choice.toolchain
        if missing := [change for change in first.needs if change not in tools.changes]:
            return Failure(lacking(missing[0]), lasting=False)
        with_shortcuts = choice.takes_shortcuts and first.uses_classic_ck
        outcome = build_library(tools, batch, with_shortcuts=with_shortcuts)
        # The builder retries each kernel of a failed batch alone, and caches only single failures.
        # So only a single kernel's failure needs the further checks below.
        if len(batch) > 1 or not _is_lasting_failure(outcome):
            return outcome
        if with_shortcuts:
            outcome = build_library(tools, batch)
        if isinstance(outcome, Failure) and outcome.lasting:
            # If even an empty kernel fails, the toolchain is at fault, so do not cache the failure.
            control = build_library(tools, [replace(first, body=_EMPTY_KERNEL)])
            return replace(outcome, lasting=isinstance(control, Compiled))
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
        # AITER's flags for a module concern only LLVM, so all modules share the headers.
        extra = headers.prepare(tools, (*first.flags, *LIBRARY_FLAGS), shortcuts.EDITS)
        if isinstance(extra, Failure):
            return extra
        flags += extra
    library = run_clang(tools, source, flags, CPU_LIMIT_S * (len(batch) + 1) // 2)
    if isinstance(library, Failure):
        return library
    names = [symbol(recipe.digest) for recipe in batch]
    return Compiled(library, kernel_resources(library, first.gfx, names))


def _is_lasting_failure(outcome: Compiled | Failure) -> bool:
    return isinstance(outcome, Failure) and outcome.lasting


@functools.cache
def _frame_hash(prelude: str) -> str:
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
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(INSTANCES / "ck"),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["cpp"] = CPP_TYPES.__getitem__
    return environment.get_template(template).module
