"""Renders CK kernels from their templates and compiles a batch of them into one library."""

import functools
import re
import subprocess
import tempfile
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jinja2
from typing_extensions import Self

from tuner.backends.ck import like_aiter, toolchain
from tuner.backends.ck.code_object import kernel_resources
from tuner.build.cache import KernelCache
from tuner.build.recipe import Compiled, Failure, Recipe, content_hash
from tuner.errors import TuneError
from tuner.files import write_atomically
from tuner.paths import INSTANCES

BASE_FLAGS = (
    *("-x", "hip", "-std=c++20", "-O3", "-w"),
    "-mcode-object-version=5",  # version 6 needs ROCm 6.3
    # As AITER builds, so that an exported kernel is the one that was timed.
    *("-fgpu-flush-denormals-to-zero", "-fno-offload-uniform-block"),
    *("-mllvm", "-enable-post-misched=0", "-mllvm", "--lsr-drop-solution=1"),
)
INLINE_FLAGS = ("-mllvm", "-amdgpu-early-inline-all=true", "-mllvm", "-amdgpu-function-calls=false")
"""AITER's too, and a family's choice: they make some CK Tile kernels compile without end."""
TARGET_FLAGS = {
    "gfx942": ("-DCK_USE_FNUZ_FP8",),
    "gfx950": ("-DCK_USE_OCP_FP8", "-DCK_TILE_USE_OCP_FP8", "-DCK_USE_NATIVE_MX_SUPPORT"),
}
LIBRARY_FLAGS = (
    # HIP's symbols bind to the runtime that torch has loaded; a second copy must never load.
    *("-shared", "-fPIC", "-no-hip-rt"),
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
_MACHINE_FAULT = re.compile(
    r"No space left|out of memory|Killed|quota exceeded|Terminated|unable to find '[^']*' in path"
)


@dataclass(frozen=True)
class CkRecipe(Recipe):
    """A template has two macros: `prelude()`, once a file, and `kernel(...)`, once a recipe.

    `kernel` goes into a namespace of its own and defines `int launch(tune::Call)`.
    """

    runs_without_toolchain = True

    gfx: str
    prelude: str
    body: str
    flags: tuple[str, ...]
    order: tuple[object, ...]
    cpu_limit_s: int
    gigabytes: int
    aiter_module: str = ""
    aiter_pads: bool = False
    """Whether AITER builds this kernel with padding for sizes that are not whole tiles."""

    @classmethod
    def render(
        cls,
        template: str,
        gfx: str,
        arguments: dict[str, Any],
        *,
        flags: tuple[str, ...] = INLINE_FLAGS,
        order: tuple[object, ...] = (),
        cpu_limit_s: int = 600,
        gigabytes: int = 3,
    ) -> Self:
        flags = (*BASE_FLAGS, f"--offload-arch={gfx}", *TARGET_FLAGS[gfx], *flags)
        module = like_aiter.MODULES.get(template, like_aiter.Module(""))
        pads = arguments.get("dtype") in module.padded
        prelude, body = _prelude(template), _macros(template).kernel(**arguments)
        return cls(gfx, prelude, body, flags, order, cpu_limit_s, gigabytes, module.name, pads)

    @functools.cached_property
    def digest(self) -> str:
        return content_hash(self.flags, LIBRARY_FLAGS, self.prelude, self.body)

    @property
    def built_body(self) -> str:
        """One build serves every M, and nearly every M makes AITER pad."""
        if self.aiter_pads and toolchain.imitated_aiter():
            return like_aiter.padded(self.body)
        return self.body

    @property
    def batch_key(self) -> Hashable:
        return self.flags, self.prelude, self.aiter_module

    @property
    def batch_order(self) -> tuple[object, ...]:
        return self.order

    @property
    def batch_limit(self) -> int:
        return 8  # past this the saving is small, and memory and the wait for a result grow

    @property
    def deadline_s(self) -> float:
        return 4 * self.cpu_limit_s

    @property
    def memory_bytes(self) -> int:
        return self.gigabytes * 2**30

    @staticmethod
    @functools.cache
    def toolchain() -> str:
        found = toolchain.locate()
        if found.own_ck or found.own_compiler:
            _require_fit(found)
        return found.name

    @classmethod
    def source(cls, batch: Sequence[Self]) -> str:
        kernels = [(symbol(recipe.digest), recipe.built_body) for recipe in batch]
        return str(_macros("library.hip.j2").library(batch[0].prelude, kernels))

    @classmethod
    def compile(cls, batch: Sequence[Self]) -> Compiled | Failure:
        with tempfile.TemporaryDirectory(prefix="tune-") as folder:
            found = toolchain.locate()
            flags = (*batch[0].flags, *found.module_flags.get(batch[0].aiter_module, ()))
            flags += (*LIBRARY_FLAGS, *found.extra_flags, "-o", "kernels.so")
            limit_s = batch[0].cpu_limit_s * (len(batch) + 1) // 2
            if failure := run_clang(cls.source(batch), flags, Path(folder), limit_s):
                return failure
            library = Path(folder, "kernels.so").read_bytes()
        names = [symbol(recipe.digest) for recipe in batch]
        return Compiled(library, kernel_resources(library, batch[0].gfx, names))


def symbol(digest: str) -> str:
    return f"tune_{digest}"


def run_clang(source: str, flags: Sequence[str], folder: Path, cpu_limit_s: int) -> Failure | None:
    found = toolchain.locate()
    (folder / "kernels.hip").write_text(source)
    includes = [f"-I{include}" for include in found.includes]
    command = [str(found.clang), *flags, *found.hip_flags, *includes, "kernels.hip"]
    # Unlike the clock, CPU time does not depend on the machine's load.
    limited = ["sh", "-c", f'ulimit -c 0; ulimit -S -t {cpu_limit_s}; exec "$@"', "sh", *command]
    done = subprocess.run(limited, cwd=folder, capture_output=True, text=True, errors="replace")
    if not done.returncode:
        return None
    if "CPU time limit" in done.stderr:
        return Failure(f"the compile took over {cpu_limit_s} CPU seconds")
    errors = [line for line in done.stderr.splitlines() if "error" in line]
    lasting = bool(errors) and not _MACHINE_FAULT.search(done.stderr)
    message = errors[0] if errors else f"clang exited with {done.returncode}"
    return Failure(re.sub(r"^\S*/", "", message)[:500], lasting)


def _require_fit(found: toolchain.Toolchain) -> None:
    """CK's templates differ between releases: one clear error beats a failure for each kernel."""
    source = (INSTANCES / "ck/glue.hpp").read_text() + (INSTANCES / "ck/probe.hip").read_text()
    stamp = KernelCache().root / "probes" / content_hash(found.name, source)
    if stamp.exists():
        return
    with tempfile.TemporaryDirectory(prefix="tune-") as folder:
        flags = (*BASE_FLAGS, "--offload-arch=gfx942", "--offload-host-only", "-fsyntax-only")
        if failure := run_clang(source, flags, Path(folder), cpu_limit_s=120):
            raise TuneError(
                f"CK in {found.includes[0]} and {found.clang} do not fit our templates: "
                f"{failure.message}; set TUNE_CK=pinned or TUNE_ROCM=pinned to use tested ones"
            )
    write_atomically(stamp, found.name, durable=False)


@functools.cache
def _prelude(template: str) -> str:
    return (INSTANCES / "ck/glue.hpp").read_text() + str(_macros(template).prelude())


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
