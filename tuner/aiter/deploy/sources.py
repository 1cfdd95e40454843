"""Finds an AITER's files, and hashes them and the versions of torch and hipBLASLt.

An export records these hashes, and `apply.sh` compares them to see whether the server runs the code
that our rows were timed with. Comments are stripped first, so a change of comments does not count.
"""

import functools
import hashlib
import importlib.util
import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path

from tuner.export.deploy import DeployError, digest

CK_HEADERS = "3rdparty/composable_kernel/include"

_STRING = r"\"(?:\\.|[^\"\\\n])*\"|'(?:\\.|[^'\\\n])*'"
# Each pattern matches a comment, or a string literal as group 1. Replacing each match by group 1
# removes the comments, and keeps a `#` or `//` that is inside a string.
_PYTHON_COMMENT = re.compile(rf"(\"\"\".*?\"\"\"|'''.*?'''|{_STRING})|#[^\n]*", re.DOTALL)
_CPP_COMMENT = re.compile(rf"({_STRING})|//[^\n]*|/\*.*?\*/", re.DOTALL)
_COMMENTS = {".py": _PYTHON_COMMENT} | dict.fromkeys((".cu", ".cuh", ".h", ".hpp"), _CPP_COMMENT)
# AITER's own tuners and notes lie beside its kernels, and no server runs them.
_UNUSED_BY_SERVERS = re.compile(r".*(_tune\.(py|cu)|\.md|\.pyc)")


def find_root(exported_for: Path) -> Path:
    """Returns the folder that holds this Python's `aiter` package.

    If this Python has none, it returns `exported_for`, the AITER that the export was made for.

    Raises:
        DeployError: If neither folder holds an AITER.
    """
    spec = importlib.util.find_spec("aiter")
    roots = [Path(spec.origin).resolve().parents[1]] if spec and spec.origin else []
    for root in (*roots, exported_for):
        if (root / "aiter/configs").is_dir():
            return root
    raise DeployError(f"{sys.executable} finds no AITER; set PYTHON to the server's Python")


def sources_of(root: Path) -> Path:
    """Returns the folder with `csrc`, `hsa` and `3rdparty`, which in a wheel is `aiter_meta`."""
    return root / "aiter_meta" if (root / "aiter_meta").is_dir() else root


def in_aiter(root: Path, file: str) -> Path:
    """Maps a path in a checkout, such as `csrc/include`, to its location in this AITER."""
    return (root if file.startswith("aiter/") else sources_of(root)) / file


def source_hash(root: Path, name: str) -> str:
    """Returns a hash of one file or folder of AITER's, which is the same on every machine."""
    top = in_aiter(root, name)
    files = []
    for path, status in walk(top):
        relative_path = path.removeprefix(str(top))
        if name == CK_HEADERS:
            # Hash only the sizes: reading thousands of headers would slow each server's start.
            files.append((relative_path, str(status.st_size)))
        elif not _UNUSED_BY_SERVERS.fullmatch(path):
            files.append((relative_path, _content_hash(path, status.st_size, status.st_mtime_ns)))
    return digest(files)


def walk(top: Path) -> Iterator[tuple[str, os.stat_result]]:
    """Yields the path and status of a file, or of each file below a folder, in a fixed order."""
    if top.is_file():
        yield str(top), top.stat()
    for folder, subfolders, names in os.walk(top, followlinks=True):
        subfolders[:] = sorted(set(subfolders) - {"__pycache__"})
        for path in (f"{folder}/{name}" for name in sorted(names)):
            if os.path.exists(path):  # noqa: PTH110 (making each `Path` would triple the time)
                yield path, os.stat(path)  # noqa: PTH116


def torch_folder() -> Path | None:
    """Returns the folder of this Python's torch, without importing it."""
    spec = importlib.util.find_spec("torch")
    return Path(spec.origin).parent if spec and spec.origin else None


def torch_version() -> str:
    """Returns a hash of torch's version file, which also names the ROCm that it was built for."""
    torch = torch_folder()
    return digest((torch / "version.py").read_bytes()) if torch else "none"


def hipblaslt_version() -> str:
    """Returns a hash that identifies the hipBLASLt that torch uses, without loading either.

    A solution's index is valid for only one version of hipBLASLt. The hash covers torch's version
    file and the size of the first `libhipblaslt.so` that is found.
    """
    torch = torch_folder()
    if not torch:
        return "none"
    rocm = Path(os.environ.get("ROCM_PATH", "/opt/rocm"))
    # The library is in torch's wheel, in a wheel of the ROCm SDK, or in the system's ROCm.
    folders = (torch / "lib", *sorted(torch.parent.glob("_rocm_sdk_libraries*/lib")), rocm / "lib")
    libraries = []
    for folder in folders:
        libraries += sorted(folder.glob("libhipblaslt.so*"))
    sizes = [libraries[0].stat().st_size] if libraries else []
    # This hash is part of the kernel names in stored rows, so its formula must never change.
    version = (torch / "version.py").read_bytes() + repr(sizes).encode()
    return hashlib.sha256(version).hexdigest()[:8]


@functools.cache
def _content_hash(file: str, _size: int, _changed_ns: int) -> str:
    """Hashes a file without its comments and blank lines. The other arguments key the cache."""
    path = Path(file)
    comment_pattern = _COMMENTS.get(path.suffix)
    if not comment_pattern:
        return digest(path.read_bytes())
    code = comment_pattern.sub(r"\1", path.read_text(encoding="utf-8", errors="replace"))
    lines = [line.rstrip() for line in code.splitlines()]
    return digest("\n".join(line for line in lines if line).encode())
