"""Holds the settings that a command's flags choose for the whole process.

The child processes that tune on each GPU (runners and workers) receive a copy of the settings.
"""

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
    """Holds the values of `--offline`, `--aiter`, `--bf16-only` and `--one-activation`."""

    offline: bool = False
    """If this is set, nothing is downloaded."""
    aiter: Path | None = None
    """If this is set, `import aiter` loads from this folder, and not the installed AITER."""
    bf16_only: bool = False
    """The user guarantees that no quantised layer of the server asks for an fp16 result."""
    one_activation: bool = False
    """The user guarantees that no two MoE layers of the server differ only in their activation."""


_current = Settings()


def current() -> Settings:
    return _current


def apply(settings: Settings) -> None:
    """Makes `settings` the current settings of this process."""
    global _current
    _current = settings
    if settings.aiter and _AITER_FINDER not in sys.meta_path:
        sys.meta_path.insert(0, _AITER_FINDER)


@contextlib.contextmanager
def changed(**changes: Any) -> Iterator[None]:
    """Changes the named settings for the length of a `with` block."""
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
    """Returns whether `--offline` or `TUNE_OFFLINE` forbids downloads."""
    return _current.offline or is_on("TUNE_OFFLINE")


class _AiterFinder:
    """Imports AITER's packages from the folder in `Settings.aiter`.

    Adding that folder to `sys.path` would be wrong: it may be another Python's `site-packages`,
    and then that Python's torch would be imported too.
    """

    def find_spec(self, name: str, *_: Any, **__: Any) -> ModuleSpec | None:
        if _current.aiter and name in ("aiter", "aiter_meta", "csrc"):
            return PathFinder.find_spec(name, [str(_current.aiter)])
        return None


_AITER_FINDER = _AiterFinder()
