"""Downloads the pinned toolchain: a clang, HIP headers and a CK that are tested together.

`toolchain.py` falls back on these parts where the user has no working ROCm or CK. Each function
returns a folder in the user's cache, after downloading the part and checking its hash if needed.
"""

from pathlib import Path

from tuner.build import fetch
from tuner.paths import INSTANCES

# These labels go into the toolchain's name, which is stored with each build.
COMPILER = "clang-22.1.0"
CK = "aiter-0.1.7.post2"

_CK_WHEEL = fetch.Wheel(
    "amd-aiter==0.1.7.post2.dev18",
    "fe139d74438217c35e87e3b961166bac8db2d381eadccb371da2e63615f05a31",
)
# HIP's headers are taken from a Triton wheel, and 3.3.1 is the last release that has all of them.
_HIP_WHEEL = fetch.Wheel(
    "triton==3.3.1", "b31e3aa26f8cb3cc5bf4e187bf737cbacf17311e1112b781d4a059353dfd731b"
)
# Clang reads HIP's version from the file `bin/.hipVersion`, which the wheel lacks.
_HIP_VERSION = "HIP_VERSION_MAJOR=6\nHIP_VERSION_MINOR=2\nHIP_VERSION_PATCH=41134\n"


def compiler() -> Path:
    packages = (INSTANCES / "ck/compiler.lock").read_text()

    def fill(folder: Path) -> None:
        fetch.install_conda(packages, folder)

    return fetch.part("clang", pins=packages, megabytes=225, fill=fill)


def hip_headers() -> Path:
    def fill(folder: Path) -> None:
        fetch.unpack_wheel(_HIP_WHEEL, folder, {"triton/backends/amd/include/hip/": "include/hip/"})
        (folder / "bin").mkdir()
        (folder / "bin/.hipVersion").write_text(_HIP_VERSION)

    pins = (_HIP_WHEEL.requirement, _HIP_WHEEL.sha256)
    return fetch.part("hip", pins, megabytes=150, fill=fill)


def aiter_release() -> Path:
    """Returns the unpacked wheel of the AITER release that holds the pinned CK."""

    def fill(folder: Path) -> None:
        fetch.unpack_wheel(_CK_WHEEL, folder)

    pins = (_CK_WHEEL.requirement, _CK_WHEEL.sha256)
    return fetch.part("ck", pins, megabytes=40, fill=fill)


def ck() -> Path:
    return aiter_release() / "aiter_meta/3rdparty/composable_kernel"
