"""Prints, as JSON, the kernel lists that AITER defines in Python files. `catalogues.py` runs this.

Usage: python -I run_lists.py GFX LDS_BYTES, with `[[file, name, *arguments], ...]` on stdin. `name`
is a global of `file`: either a list of kernels, or a function that makes one from `arguments`.

AITER's files compute the kernels' names, so the files have to be run. Their imports of `aiter`,
torch and FlyDSL get mocks, because the real packages would initialise a GPU. This script runs in a
separate process, so that the mocks affect nothing else.
"""

import contextlib
import functools
import importlib.abc
import importlib.machinery
import json
import runpy
import sys
from pathlib import Path
from typing import Any
from unittest.mock import MagicMock

_LDS_QUERIES = ("get_shared_memory_per_block", "addressable_lds_bytes_for_gfx")


class _Mocks(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """An import hook whose mock modules give real answers for the GPU's name and its LDS size."""

    def __init__(self, gfx: str, lds_bytes: int) -> None:
        # Every mock module gets these attributes. The functions are lambdas, because the lists call
        # them a million times, and a `MagicMock` would record each call.
        self._members: dict[str, Any] = {
            **dict.fromkeys(("get_gfx", "get_rocm_arch"), lambda *_, **__: gfx),
            **dict.fromkeys(_LDS_QUERIES, lambda *_, **__: lds_bytes),
            "lds_bytes": lambda *_, **__: 0,
            "BLOCK_K": 128,  # FlyDSL's eight-wave kernels have this constant in their names
            "SMEM_CAPACITY_MAP": {gfx: lds_bytes},
        }

    def find_spec(self, name: str, *_: Any) -> importlib.machinery.ModuleSpec | None:
        is_mocked = name.partition(".")[0] in ("aiter", "chip_info", "flydsl", "torch")
        return importlib.machinery.ModuleSpec(name, self, is_package=True) if is_mocked else None

    def create_module(self, spec: importlib.machinery.ModuleSpec) -> Any:
        return MagicMock(**self._members)

    def exec_module(self, module: Any) -> None:
        module.__path__ = []


@functools.cache
def _globals_of(file: str) -> dict[str, Any]:
    return runpy.run_path(file, run_name="aiter.ops.flydsl.listed")


def _kernels(file: str, name: str, *arguments: object) -> dict[str, int]:
    """Returns one list's kernel ids by kernel name, or {} if this release has no such list."""
    if not Path(file).is_file():
        return {}
    listed = _globals_of(file).get(name, {})
    if callable(listed):
        try:
            listed = listed(*arguments)
        except (ValueError, KeyError):  # AITER's way to say that it has no kernels for these types
            return {}
    if isinstance(listed, tuple):  # CK's MoE lists come as (tag, kernels)
        _, listed = listed
    # A list is either a collection of names, which have no ids, or a dict of kernel objects by id.
    if all(isinstance(key, str) for key in listed):
        return dict.fromkeys(listed, 0)
    return {kernel.name: kernel_id for kernel_id, kernel in listed.items()}


def _answer(request: list[Any]) -> dict[str, int] | str:
    """Returns one list's kernels, or the text of the exception that it raised."""
    try:
        with contextlib.redirect_stdout(sys.stderr):
            kernels = _kernels(*request)
    except Exception as error:  # AITER's code may raise anything
        return f"{type(error).__name__}: {error}"
    # A name that was computed from a mock contains `<MagicMock ...>`, and names no real kernel.
    return {name: kernel_id for name, kernel_id in kernels.items() if name.isidentifier()}


if __name__ == "__main__":
    sys.meta_path.insert(0, _Mocks(gfx=sys.argv[1], lds_bytes=int(sys.argv[2])))
    json.dump([_answer(request) for request in json.load(sys.stdin)], sys.stdout)
