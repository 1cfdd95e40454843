"""Downloads a private copy of the FlyDSL compiler, at a pinned version, for `recipe.py`.

The wheel is unpacked into the user's cache. It is never installed with pip, because AITER needs
other releases of FlyDSL in the same environment.
"""

import functools
import importlib.util
import sys
from pathlib import Path

from tuner.build import fetch
from tuner.errors import TuneError

# The version must match exactly, because `lowering.py` uses the compiler's private interface.
VERSION = "0.5.0"

_PYTHON = f"{sys.version_info.major}.{sys.version_info.minor}"
_WHEEL_HASHES = {
    "3.10": "674cf6100b3cf61ffcc0281f2af3b8c929a6aac0cf76fd1687a133a195b236f4",
    "3.11": "e8152bff6d02269236a2d7522592d97d856f7712e8a3c6b91136df4bc4221e22",
    "3.12": "32725cab43e62929e61c034389fb44e97f036cd989bd0c105c69cdcb14d211b1",
    "3.13": "f9ec4dccf222d788fec77fb9a172152a17f1ccbff891acd6c7e3112b393a21f8",
}


def folder() -> Path:
    """Returns the folder to import FlyDSL from, after fetching FlyDSL if the folder is missing.

    Raises:
        TuneError: If FlyDSL cannot run here, or cannot be fetched.
    """
    if reason := why_unavailable(may_fetch=True):
        raise TuneError(reason)
    wheel = _wheel()
    fill = functools.partial(fetch.unpack_wheel, wheel)
    return fetch.part("flydsl", pins=wheel, megabytes=80, fill=fill)


def why_unavailable(*, may_fetch: bool) -> str | None:
    """Returns the reason why FlyDSL cannot compile here, or None if it can.

    If `may_fetch` is true, a missing copy is no obstacle, because the caller will download it.
    """
    if _PYTHON not in _WHEEL_HASHES:
        return f"FlyDSL is pinned for Python {', '.join(_WHEEL_HASHES)}, and this is {_PYTHON}"
    if not importlib.util.find_spec("torch"):
        return "FlyDSL's compiler imports torch, which is not installed; install any torch build"
    if not (may_fetch or fetch.is_fetched("flydsl", _wheel())):
        return "FlyDSL has not been fetched; run `tune setup`, or pass --backend flydsl"
    return None


def _wheel() -> fetch.Wheel:
    return fetch.Wheel(f"flydsl=={VERSION}", _WHEEL_HASHES[_PYTHON], _PYTHON)
