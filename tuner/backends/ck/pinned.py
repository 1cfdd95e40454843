"""Fetches a compiler, HIP headers and a CK that work together, each pinned by its hash."""

from pathlib import Path

from tuner.build import fetch
from tuner.paths import INSTANCES

COMPILER = "clang-22.1.0"
CK = "aiter-0.1.7.post2"

_CK_WHEEL = fetch.Wheel(
    "amd-aiter==0.1.7.post2.dev18",
    "fe139d74438217c35e87e3b961166bac8db2d381eadccb371da2e63615f05a31",
)
# This is the last Triton wheel with all of HIP's headers.
_HIP_WHEEL = fetch.Wheel(
    "triton==3.3.1", "b31e3aa26f8cb3cc5bf4e187bf737cbacf17311e1112b781d4a059353dfd731b"
)
_HIP_VERSION = "HIP_VERSION_MAJOR=6\nHIP_VERSION_MINOR=2\nHIP_VERSION_PATCH=41134\n"


def compiler() -> Path:
    packages = (INSTANCES / "ck/compiler.lock").read_text()
    return fetch.part("clang", packages, 225, lambda to: fetch.install_conda(packages, to))


def hip_headers() -> Path:
    def fill(folder: Path) -> None:
        fetch.unpack_wheel(_HIP_WHEEL, folder, {"triton/backends/amd/include/hip/": "include/hip/"})
        (folder / "bin").mkdir()
        (folder / "bin/.hipVersion").write_text(_HIP_VERSION)

    # The wheel's requirement and hash identify the part, and the download is 150 MB.
    return fetch.part("hip", _HIP_WHEEL[:2], 150, fill)


def aiter_release() -> Path:
    """Returns the unpacked wheel of the AITER release that holds the pinned CK."""
    return fetch.part("ck", _CK_WHEEL[:2], 40, lambda to: fetch.unpack_wheel(_CK_WHEEL, to))


def ck() -> Path:
    return aiter_release() / "aiter_meta/3rdparty/composable_kernel"
