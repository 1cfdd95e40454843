"""Finds a HIP compiler and CK: the user's own first, else the pinned ones in the cache."""

import functools
import hashlib
import os
import re
import shlex
import shutil
import subprocess
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from tuner import values
from tuner.backends.ck import like_aiter, pinned
from tuner.build.recipe import content_hash
from tuner.errors import TuneError
from tuner.paths import aiter_root, aiter_sources

PINNED = "pinned"


@dataclass(frozen=True)
class Toolchain:
    clang: Path
    hip_flags: tuple[str, ...]
    """Where HIP's headers and the device libraries are."""
    includes: tuple[Path, ...]
    """CK's."""
    own_compiler: bool
    own_ck: bool
    extra_flags: tuple[str, ...]
    module_flags: Mapping[str, tuple[str, ...]]
    """For each module of an AITER that we imitate."""

    @functools.cached_property
    def name(self) -> str:
        """Changes whenever the machine code might."""
        compiler = _compiler_version(self.clang) if self.own_compiler else pinned.COMPILER
        ck = _tree_hash(self.includes) if self.own_ck else pinned.CK
        extras = (*self.extra_flags, *self.module_flags.items())
        flags = f" flags-{content_hash(extras)[:8]}" if extras else ""
        return f"{compiler} ck-{ck}{flags}"


@functools.cache
def locate() -> Toolchain:
    """Fetches what the user does not have, unless TUNE_OFFLINE forbids it."""
    rocm, ck = find_rocm(), find_ck()
    if rocm:
        clang, hip_flags = _clang_in(rocm), [f"--rocm-path={rocm}"]
    else:
        prefix = pinned.compiler()
        clang = prefix / "bin/clang++"
        hip_flags = [
            f"--rocm-path={pinned.hip_headers()}",
            f"--rocm-device-lib-path={prefix / 'lib/amdgcn/bitcode'}",
            "-D__AMDGCN_WAVEFRONT_SIZE=64",  # HIP 6.2 reads this macro, which clang 22 dropped
        ]
    extra_flags = values.read(shlex.split, os.environ.get("TUNE_CK_FLAGS", ""), "TUNE_CK_FLAGS")
    aiter = imitated_aiter()
    return Toolchain(
        clang=clang,
        hip_flags=(*hip_flags, "-D__HIP_PLATFORM_AMD__=1"),
        includes=ck or _ck_includes(pinned.ck()),
        own_compiler=bool(rocm),
        own_ck=bool(ck),
        extra_flags=(*(like_aiter.general_flags(aiter, clang) if aiter else ()), *extra_flags),
        module_flags=like_aiter.module_flags(aiter, clang) if aiter else {},
    )


def find_rocm() -> Path | None:
    if named := os.environ.get("TUNE_ROCM"):
        if named != PINNED and not _is_rocm(Path(named)):
            raise TuneError(
                f"TUNE_ROCM is '{named}', which has no llvm/bin/clang++ and HIP headers; "
                f"name a ROCm installation, or '{PINNED}'"
            )
        return None if named == PINNED else Path(named).absolute()
    hipcc = shutil.which("hipcc")
    usual = (os.environ.get("ROCM_PATH"), hipcc and Path(hipcc).resolve().parents[1], "/opt/rocm")
    return next((Path(root) for root in usual if root and _is_rocm(Path(root))), None)


def find_ck() -> tuple[Path, ...]:
    """AITER's CK comes before ROCm's, since AITER is what will run an exported kernel."""
    if named := os.environ.get("TUNE_CK"):
        if named != PINNED and not _ck_includes(Path(named)):
            raise TuneError(
                f"TUNE_CK is '{named}', which has no include/ck/ck.hpp; "
                f"name a CK checkout or installation, or '{PINNED}'"
            )
        return () if named == PINNED else _ck_includes(Path(named).absolute())
    roots = [Path(named)] if (named := os.environ.get("CK_DIR")) else []
    roots += [_ck_of(aiter)] if (aiter := aiter_root()) else []
    roots += [rocm] if (rocm := find_rocm()) else []
    return next(filter(None, map(_ck_includes, roots)), ())


@functools.cache
def imitated_aiter() -> Path | None:
    """The installed AITER, if its CK is the one in use. We then build as it does."""
    aiter = aiter_root()
    includes = _ck_includes(_ck_of(aiter)) if aiter else ()
    return aiter if includes and find_ck() == includes else None


def _ck_of(aiter: Path) -> Path:
    return aiter_sources(aiter) / "3rdparty/composable_kernel"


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
