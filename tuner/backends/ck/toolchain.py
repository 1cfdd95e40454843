"""Finds a HIP compiler and CK: the user's own first, else the pinned ones in the cache."""

import functools
import hashlib
import importlib.util
import os
import re
import shlex
import shutil
import subprocess
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from tuner import values
from tuner.backends.ck import like_aiter, pinned, releases
from tuner.build.recipe import content_hash
from tuner.errors import TuneError
from tuner.paths import INSTANCES, aiter_sources

PINNED = "pinned"
_ROCM_WHEELS = ("_rocm_sdk_devel", "_rocm_sdk_core")


@dataclass(frozen=True, eq=False)
class Toolchain:
    """A compiler, a CK, and the flags that depend on what is installed."""

    clang: Path
    hip_flags: tuple[str, ...]
    """Where HIP's headers and the device libraries are."""
    includes: tuple[Path, ...]
    """CK's include folders. The first holds `ck/` and `ck_tile/`."""
    own_compiler: bool
    own_ck: bool
    extra_flags: tuple[str, ...]
    module_flags: Mapping[str, tuple[str, ...]]
    """The extra flags of each module of the installed AITER. It is empty without AITER."""

    @functools.cached_property
    def name(self) -> str:
        """A name that changes whenever the machine code might."""
        compiler = _compiler_version(self.clang) if self.own_compiler else pinned.COMPILER
        ck = _tree_hash(self.includes) if self.own_ck else pinned.CK
        extras = (*self.extra_flags, *self.module_flags.items())
        flags = f" flags-{content_hash(extras)[:8]}" if extras else ""
        return f"{compiler} ck-{ck}{flags}"

    @property
    def changes(self) -> tuple[releases.CkChange, ...]:
        return releases.changes_in(self.includes[0]) if self.own_ck else ()

    def describe(self) -> str:
        ck = f"the CK in {self.includes[0]}" if self.own_ck else "the pinned CK"
        return f"{ck} and {self.clang if self.own_compiler else 'the pinned compiler'}"


def locate() -> Toolchain:
    """Returns the user's compiler and CK. If either is missing, the pinned one is fetched."""
    return next(in_order())


def in_order() -> Iterator[Toolchain]:
    """Yields the user's toolchain, then the same with the pinned CK, then the pinned toolchain.

    A pinned part is fetched only when its turn comes.
    """
    rocm = find_rocm()
    for parts in dict.fromkeys([(rocm, find_ck()), (rocm, ()), (None, ())]):
        yield _assemble(*parts)


def own_changes() -> tuple[releases.CkChange, ...]:
    """Returns how the user's CK differs from the pinned one. This fetches nothing."""
    return releases.changes_in(includes[0]) if (includes := find_ck()) else ()


@functools.cache
def _assemble(rocm: Path | None, ck: tuple[Path, ...]) -> Toolchain:
    if rocm:
        clang, hip_flags = _clang_in(rocm), [f"--rocm-path={rocm}"]
        # ROCm from wheels keeps its device libraries where --rocm-path does not look.
        moved = rocm / "lib/llvm/amdgcn/bitcode"
        if moved.is_dir() and not os.environ.get("HIP_DEVICE_LIB_PATH"):
            hip_flags.append(f"--rocm-device-lib-path={moved}")
    else:
        prefix = pinned.compiler()
        clang = prefix / "bin/clang++"
        hip_flags = [
            f"--rocm-path={pinned.hip_headers()}",
            f"--rocm-device-lib-path={prefix / 'lib/amdgcn/bitcode'}",
            "-D__AMDGCN_WAVEFRONT_SIZE=64",  # HIP 6.2 reads this macro, which clang 22 dropped
        ]
    extra_flags = values.read(shlex.split, os.environ.get("TUNE_CK_FLAGS", ""), "TUNE_CK_FLAGS")
    aiter = like_aiter.installed()
    return Toolchain(
        clang=clang,
        hip_flags=(*hip_flags, "-D__HIP_PLATFORM_AMD__=1"),
        includes=(*(ck or _ck_includes(pinned.ck())), INSTANCES / "ck/defaults"),
        own_compiler=bool(rocm),
        own_ck=bool(ck),
        extra_flags=(*(like_aiter.general_flags(aiter, clang) if aiter else ()), *extra_flags),
        module_flags=like_aiter.module_flags(aiter, clang) if aiter else {},
    )


@functools.cache
def find_rocm() -> Path | None:
    """Returns the user's ROCm installation, or None if the pinned compiler is to be used."""
    if named := os.environ.get("TUNE_ROCM"):
        if named != PINNED and not _is_rocm(Path(named)):
            raise TuneError(
                f"TUNE_ROCM is '{named}', which has no llvm/bin/clang++ and HIP headers; "
                f"name a ROCm installation, or '{PINNED}'"
            )
        return None if named == PINNED else Path(named).absolute()
    hipcc = shutil.which("hipcc")
    wheels = filter(None, map(importlib.util.find_spec, _ROCM_WHEELS))
    usual = (
        *(os.environ.get("ROCM_PATH"), hipcc and Path(hipcc).resolve().parents[1]),
        *(folder for wheel in wheels for folder in wheel.submodule_search_locations or ()),
        "/opt/rocm",
    )
    return next((Path(root) for root in usual if root and _is_rocm(Path(root))), None)


@functools.cache
def find_ck() -> tuple[Path, ...]:
    """Returns the include folders of the user's CK, or nothing if the pinned CK is to be used.

    AITER's CK comes before ROCm's, because AITER runs the exported kernels.
    """
    if named := os.environ.get("TUNE_CK"):
        if named != PINNED and not _ck_includes(Path(named)):
            raise TuneError(
                f"TUNE_CK is '{named}', which has no include/ck/ck.hpp; "
                f"name a CK checkout or installation, or '{PINNED}'"
            )
        return () if named == PINNED else _ck_includes(Path(named).absolute())
    roots = [Path(named)] if (named := os.environ.get("CK_DIR")) else []
    if aiter := like_aiter.installed():
        roots.append(aiter_sources(aiter) / "3rdparty/composable_kernel")
    roots += [rocm] if (rocm := find_rocm()) else []
    return next(filter(None, map(_ck_includes, roots)), ())


def _clang_in(rocm: Path) -> Path:
    usual = rocm / "llvm/bin/clang++"
    return usual if usual.exists() else rocm / "lib/llvm/bin/clang++"


def _is_rocm(root: Path) -> bool:
    return _clang_in(root).exists() and (root / "include/hip/hip_runtime.h").exists()


def _ck_includes(root: Path) -> tuple[Path, ...]:
    if not (root / "include/ck/ck.hpp").exists():
        return ()
    # A checkout lacks the generated ck/config.h; AITER keeps one beside it, and a build has one.
    folders = ("include", "library/include", "../ck_helper", "build/include")
    return tuple((root / name).resolve() for name in folders if (root / name).is_dir())


def _compiler_version(clang: Path) -> str:
    try:
        banner = subprocess.run([clang, "--version"], capture_output=True, text=True, check=True)
    except (OSError, subprocess.CalledProcessError) as error:
        raise TuneError(f"{clang} does not run ({error}); set TUNE_ROCM={PINNED}") from None
    first_line = banner.stdout.partition("\n")[0]
    version = re.search(r"\d+\.\d+\.\d+", first_line)
    return f"clang-{version[0] if version else 'unknown'}-{content_hash(first_line)[:8]}"


def _tree_hash(includes: tuple[Path, ...]) -> str:
    digest = hashlib.sha256()
    for folder in includes:
        for header in sorted([*folder.glob("ck/**/*.h*"), *folder.glob("ck_tile/**/*.h*")]):
            digest.update(header.read_bytes())
    return digest.hexdigest()[:8]
