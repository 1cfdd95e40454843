"""Finds the toolchain for CK kernels, which is a HIP compiler (clang) and a copy of CK's headers.

The user's own ROCm and CK are preferred. `TUNE_ROCM` and `TUNE_CK` name them, and else the usual
places are searched. The fallback for either part is the pinned one, a fixed version that
`pinned.py` downloads into the user's cache.
"""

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
"""The value of `TUNE_ROCM` or `TUNE_CK` that asks for the pinned part."""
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
    """Whether the compiler is the user's, and not the pinned one. `own_ck` says the same of CK."""
    own_ck: bool
    extra_flags: tuple[str, ...]
    """The installed AITER's flags for all of its modules, followed by `TUNE_CK_FLAGS`."""
    module_flags: Mapping[str, tuple[str, ...]]
    """The extra flags of each module of the installed AITER. It is empty without AITER."""

    @functools.cached_property
    def name(self) -> str:
        """A name for the compiler, CK and flags, which changes whenever the machine code might."""
        compiler = _compiler_version(self.clang) if self.own_compiler else pinned.COMPILER
        ck = _headers_hash(self.includes) if self.own_ck else pinned.CK
        extras = (*self.extra_flags, *self.module_flags.items())
        flags = f" flags-{content_hash(extras)[:8]}" if extras else ""
        return f"{compiler} ck-{ck}{flags}"

    @property
    def changes(self) -> tuple[releases.CkChange, ...]:
        """The ways in which this CK differs from the pinned CK."""
        return releases.changes_in(self.includes[0]) if self.own_ck else ()

    def describe(self) -> str:
        ck = f"the CK in {self.includes[0]}" if self.own_ck else "the pinned CK"
        return f"{ck} and {self.clang if self.own_compiler else 'the pinned compiler'}"


def locate() -> Toolchain:
    """Returns the user's compiler and CK. If either is missing, the pinned one is fetched."""
    return next(in_order())


def in_order() -> Iterator[Toolchain]:
    """Yields the toolchains to try, with the most preferred first.

    The order is the user's compiler with the user's CK, then the user's compiler with the pinned
    CK, and then both pinned parts. A pinned part is fetched only when its turn comes.
    """
    own_rocm, own_ck = find_rocm(), find_ck()
    # None means the pinned compiler, and () the pinned CK. `fromkeys` drops repeated combinations.
    combinations = dict.fromkeys([(own_rocm, own_ck), (own_rocm, ()), (None, ())])
    for rocm, ck_includes in combinations:
        yield _assemble(rocm, ck_includes)


def own_changes() -> tuple[releases.CkChange, ...]:
    """Returns how the user's CK differs from the pinned one. This fetches nothing."""
    includes = find_ck()
    return releases.changes_in(includes[0]) if includes else ()


@functools.cache
def _assemble(rocm: Path | None, ck: tuple[Path, ...]) -> Toolchain:
    """Returns the toolchain of a ROCm installation and of CK's include folders.

    A `rocm` of None selects the pinned compiler, and an empty `ck` selects the pinned CK.
    """
    if rocm:
        clang, hip_flags = _clang_in(rocm), [f"--rocm-path={rocm}"]
        # ROCm from wheels keeps its device libraries where --rocm-path does not look.
        wheel_device_libs = rocm / "lib/llvm/amdgcn/bitcode"
        if wheel_device_libs.is_dir() and not os.environ.get("HIP_DEVICE_LIB_PATH"):
            hip_flags.append(f"--rocm-device-lib-path={wheel_device_libs}")
    else:
        prefix = pinned.compiler()
        clang = prefix / "bin/clang++"
        hip_flags = [
            f"--rocm-path={pinned.hip_headers()}",
            f"--rocm-device-lib-path={prefix / 'lib/amdgcn/bitcode'}",
            "-D__AMDGCN_WAVEFRONT_SIZE=64",  # HIP 6.2 reads this macro, which clang 22 dropped
        ]
    user_flags = values.read(shlex.split, os.environ.get("TUNE_CK_FLAGS", ""), "TUNE_CK_FLAGS")
    ck_includes = ck or _ck_includes(pinned.ck())
    aiter = like_aiter.installed()
    aiter_flags = like_aiter.general_flags(aiter, clang) if aiter else ()
    return Toolchain(
        clang=clang,
        hip_flags=(*hip_flags, "-D__HIP_PLATFORM_AMD__=1"),
        includes=(*ck_includes, INSTANCES / "ck/defaults"),
        own_compiler=bool(rocm),
        own_ck=bool(ck),
        extra_flags=(*aiter_flags, *user_flags),
        module_flags=like_aiter.module_flags(aiter, clang) if aiter else {},
    )


@functools.cache
def find_rocm() -> Path | None:
    """Returns the user's ROCm installation, or None if the pinned compiler is to be used."""
    named = os.environ.get("TUNE_ROCM")
    if named == PINNED:
        return None
    if named:
        if not _is_rocm(Path(named)):
            raise TuneError(
                f"TUNE_ROCM is '{named}', which has no llvm/bin/clang++ and HIP headers; "
                f"name a ROCm installation, or '{PINNED}'"
            )
        return Path(named).absolute()
    for root in _usual_rocm_roots():
        if _is_rocm(root):
            return root
    return None


def _usual_rocm_roots() -> list[Path]:
    """Returns the folders in which ROCm may be installed, with the most preferred first."""
    roots = []
    if rocm_path := os.environ.get("ROCM_PATH"):
        roots.append(Path(rocm_path))
    if hipcc := shutil.which("hipcc"):
        roots.append(Path(hipcc).resolve().parents[1])  # hipcc is in ROOT/bin
    for package in _ROCM_WHEELS:
        spec = importlib.util.find_spec(package)
        if spec and spec.submodule_search_locations:
            roots += [Path(folder) for folder in spec.submodule_search_locations]
    roots.append(Path("/opt/rocm"))
    return roots


@functools.cache
def find_ck() -> tuple[Path, ...]:
    """Returns the include folders of the user's CK, or nothing if the pinned CK is to be used.

    AITER's CK comes before ROCm's, because AITER runs the exported kernels.
    """
    named = os.environ.get("TUNE_CK")
    if named == PINNED:
        return ()
    if named:
        if not _ck_includes(Path(named)):
            raise TuneError(
                f"TUNE_CK is '{named}', which has no include/ck/ck.hpp; "
                f"name a CK checkout or installation, or '{PINNED}'"
            )
        return _ck_includes(Path(named).absolute())
    roots = []
    if ck_dir := os.environ.get("CK_DIR"):
        roots.append(Path(ck_dir))
    if aiter := like_aiter.installed():
        roots.append(aiter_sources(aiter) / "3rdparty/composable_kernel")
    if rocm := find_rocm():
        roots.append(rocm)
    for root in roots:
        includes = _ck_includes(root)
        if includes:
            return includes
    return ()


def _clang_in(rocm: Path) -> Path:
    usual = rocm / "llvm/bin/clang++"
    return usual if usual.exists() else rocm / "lib/llvm/bin/clang++"


def _is_rocm(root: Path) -> bool:
    return _clang_in(root).exists() and (root / "include/hip/hip_runtime.h").exists()


def _ck_includes(root: Path) -> tuple[Path, ...]:
    """Returns the include folders of the CK in `root`, or an empty tuple if there is no CK."""
    if not (root / "include/ck/ck.hpp").exists():
        return ()
    # A checkout lacks the generated header `ck/config.h`. AITER keeps a copy in `../ck_helper`, and
    # a CMake build writes a copy to `build/include`.
    folders = ("include", "library/include", "../ck_helper", "build/include")
    return tuple((root / name).resolve() for name in folders if (root / name).is_dir())


def _compiler_version(clang: Path) -> str:
    """Returns a label such as `clang-19.0.0-1a2b3c4d`, whose hash tells vendors' builds apart."""
    try:
        banner = subprocess.run([clang, "--version"], capture_output=True, text=True, check=True)
    except (OSError, subprocess.CalledProcessError) as error:
        raise TuneError(f"{clang} does not run ({error}); set TUNE_ROCM={PINNED}") from None
    first_line = banner.stdout.partition("\n")[0]
    version = re.search(r"\d+\.\d+\.\d+", first_line)
    return f"clang-{version[0] if version else 'unknown'}-{content_hash(first_line)[:8]}"


def _headers_hash(includes: tuple[Path, ...]) -> str:
    digest = hashlib.sha256()
    for folder in includes:
        for header in sorted([*folder.glob("ck/**/*.h*"), *folder.glob("ck_tile/**/*.h*")]):
            digest.update(header.read_bytes())
    return digest.hexdigest()[:8]
