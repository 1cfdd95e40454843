"""Where the shipped data and the user's cache and tables live."""

import importlib.util
import os
from pathlib import Path

from tuner.errors import TuneError

_PACKAGE = Path(__file__).parent
# A wheel holds the data inside the package; a checkout holds it at the top.
_DATA = _PACKAGE.parent if (_PACKAGE.parent / "instances").is_dir() else _PACKAGE / "data"
INSTANCES = _DATA / "instances"
SHAPES = _DATA / "shapes"


def expanded(path: str | os.PathLike[str]) -> Path:
    """With `~` as the home folder, which no shell has seen to in a file, or after `--flag=`."""
    return Path(os.path.expanduser(path))  # noqa: PTH111 (never raises)


def cache_dir() -> Path:
    """The kernel cache."""
    return expanded(os.environ.get("TUNE_CACHE") or _user_cache() / "kernels").absolute()


def toolchain_dir() -> Path:
    """Where the pinned toolchain is fetched to."""
    return expanded(os.environ.get("TUNE_TOOLCHAIN") or _user_cache() / "toolchain").absolute()


def results_dir(named: str | os.PathLike[str] | None = None, *, must_exist: bool = False) -> Path:
    """The tables' folder: the argument, else TUNE_RESULTS, else ./results."""
    chosen = named or os.environ.get("TUNE_RESULTS")
    if chosen and must_exist and not expanded(chosen).is_dir():
        origin = "the results folder" if named else "TUNE_RESULTS"
        raise TuneError(f"{origin} '{chosen}' is not a folder; name one that `tune` wrote to")
    return expanded(chosen or "results")


def aiter_root() -> Path | None:
    """The folder that `import aiter` would load from. Importing it would start the GPU."""
    spec = importlib.util.find_spec("aiter")
    root = Path(spec.origin).resolve().parents[1] if spec and spec.origin else None
    # An unrelated package on PyPI has the same name.
    return root if root and (root / "aiter/jit/core.py").is_file() else None


def aiter_sources(root: Path) -> Path:
    """The folder with AITER's `csrc`, `hsa` and `3rdparty`: a wheel has a package for them."""
    return root / "aiter_meta" if (root / "aiter_meta").is_dir() else root


def _user_cache() -> Path:
    import platformdirs

    return platformdirs.user_cache_path("tune")
