"""What a command's flags choose for its whole process. Runners and workers are sent a copy."""

import contextlib
import os
import sys
from collections.abc import Iterator
from dataclasses import dataclass, replace
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from typing import Any

from tuner import values


@dataclass(frozen=True)
class Settings:
    offline: bool = False
    """Nothing is fetched."""
    aiter: Path | None = None
    """The folder from which `import aiter` loads, whichever one is installed."""


_current = Settings()


def current() -> Settings:
    return _current


def apply(settings: Settings) -> None:
    global _current
    _current = settings
    if settings.aiter and _AITER_FINDER not in sys.meta_path:
        sys.meta_path.insert(0, _AITER_FINDER)


@contextlib.contextmanager
def changed(**changes: Any) -> Iterator[None]:
    """A context in which some settings have other values."""
    before = _current
    apply(replace(before, **changes))
    try:
        yield
    finally:
        apply(before)


def is_on(variable: str) -> bool:
    """Reads a switch from the environment, where unset, empty, 0, false and no all mean off."""
    return values.read(values.boolean, os.environ.get(variable) or "0", variable)


def is_offline() -> bool:
    return _current.offline or is_on("TUNE_OFFLINE")


class _AiterFinder:
    """Finds only AITER's packages in its folder, which may also hold another Python's torch."""

    def find_spec(self, name: str, *_: Any, **__: Any) -> ModuleSpec | None:
        if _current.aiter and name in ("aiter", "aiter_meta", "csrc"):
            return PathFinder.find_spec(name, [str(_current.aiter)])
        return None


_AITER_FINDER = _AiterFinder()
