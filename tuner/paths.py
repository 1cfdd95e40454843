"""Locates the data that ships with `tune`, the user's caches and tables, and AITER's install."""

import importlib.util
import os
from pathlib import Path

from tuner.errors import TuneError

_PACKAGE = Path(__file__).parent
# `instances/` and `shapes/` are beside `tuner/` in a checkout, and in `tuner/data/` in a wheel.
_DATA = _PACKAGE.parent if (_PACKAGE.parent / "instances").is_dir() else _PACKAGE / "data"
INSTANCES = _DATA / "instances"
SHAPES = _DATA / "shapes"


def expanded(path: str | os.PathLike[str]) -> Path:
    """Expands `~`, which the shell leaves alone in a config file and after `--flag=`."""
    return Path(os.path.expanduser(path))  # noqa: PTH111 (Path.expanduser can raise)


def cache_dir() -> Path:
    """Returns the folder of the kernel cache."""
    return expanded(os.environ.get("TUNE_CACHE") or _user_cache() / "kernels").absolute()


def toolchain_dir() -> Path:
    """Returns the folder for the compiler and the CK that `tune` downloads if the user has none."""
    return expanded(os.environ.get("TUNE_TOOLCHAIN") or _user_cache() / "toolchain").absolute()


def results_dir(named: str | os.PathLike[str] | None = None, *, must_exist: bool = False) -> Path:
    """Returns the tables' folder: `named`, else `TUNE_RESULTS`, else `./results`."""
    chosen = named or os.environ.get("TUNE_RESULTS")
    if chosen and must_exist and not expanded(chosen).is_dir():
        origin = "the results folder" if named else "TUNE_RESULTS"
        raise TuneError(f"{origin} '{chosen}' is not a folder; name one that `tune` wrote to")
    return expanded(chosen or "results")


def aiter_root() -> Path | None:
    """Returns the folder that holds the installed `aiter` package, or None if there is none.

    AITER is not imported, because importing it would initialise the GPU.
    """
    spec = importlib.util.find_spec("aiter")
    if not (spec and spec.origin):
        return None
    root = Path(spec.origin).resolve().parents[1]
    # An unrelated package on PyPI has the same name.
    return root if (root / "aiter/jit/core.py").is_file() else None


def aiter_sources(root: Path) -> Path:
    """Returns the folder with AITER's `csrc`, `hsa` and `3rdparty`, in a wheel or a checkout."""
    return root / "aiter_meta" if (root / "aiter_meta").is_dir() else root


def _user_cache() -> Path:
    import platformdirs

    return platformdirs.user_cache_path("tune")
