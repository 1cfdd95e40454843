"""Finds an AITER's files, and hashes them so that a change of comments alone does not count."""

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
# Each pattern matches strings in its first group, so that a comment sign inside one is kept.
_PYTHON_COMMENT = re.compile(rf"(\"\"\".*?\"\"\"|'''.*?'''|{_STRING})|#[^\n]*", re.DOTALL)
_CPP_COMMENT = re.compile(rf"({_STRING})|//[^\n]*|/\*.*?\*/", re.DOTALL)
_COMMENTS = {".py": _PYTHON_COMMENT} | dict.fromkeys((".cu", ".cuh", ".h", ".hpp"), _CPP_COMMENT)
# AITER's own tuners and notes lie beside its kernels, and no server runs them.
_NOT_SERVED = re.compile(r".*(_tune\.(py|cu)|\.md|\.pyc)")


def find_root(exported_for: Path) -> Path:
    """Returns the folder that holds this Python's `aiter`, or else `exported_for`.

    Raises:
        DeployError: If there is neither.
    """
    spec = importlib.util.find_spec("aiter")
    roots = [Path(spec.origin).resolve().parents[1]] if spec and spec.origin else []
    for root in (*roots, exported_for):
        if (root / "aiter/configs").is_dir():
            return root
    raise DeployError(f"{sys.executable} finds no AITER; set PYTHON to the server's Python")


def sources_of(root: Path) -> Path:
    """Returns the folder with `csrc`, `hsa` and `3rdparty`. A wheel has a package for them."""
    return root / "aiter_meta" if (root / "aiter_meta").is_dir() else root


def in_aiter(root: Path, file: str) -> Path:
    """Maps a path in a checkout, such as `csrc/include`, to its location in this AITER."""
    return (root if file.startswith("aiter/") else sources_of(root)) / file


def source_hash(root: Path, name: str) -> str:
    """Returns a hash of one file or folder of AITER's, which is the same on every machine."""
    top = in_aiter(root, name)
    files = []
    for path, status in walk(top):
        if name == CK_HEADERS:  # reading these thousands of files would slow each server's start
            files.append((path[len(str(top)) :], str(status.st_size)))
        elif not _NOT_SERVED.fullmatch(path):
            content = _content_hash(path, status.st_size, status.st_mtime_ns)
            files.append((path[len(str(top)) :], content))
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
    """Returns a hash of torch's version file and of the library's size. Neither is loaded."""
    if not (torch := torch_folder()):
        return "none"
    rocm = Path(os.environ.get("ROCM_PATH", "/opt/rocm"))
    folders = (torch / "lib", *sorted(torch.parent.glob("_rocm_sdk_libraries*/lib")), rocm / "lib")
    files = [file for folder in folders for file in sorted(folder.glob("libhipblaslt.so*"))]
    sizes = [file.stat().st_size for file in files[:1]]
    # Stored rows name their solutions with this hash, so its formula must never change.
    version = (torch / "version.py").read_bytes() + repr(sizes).encode()
    return hashlib.sha256(version).hexdigest()[:8]


@functools.cache
def _content_hash(file: str, _size: int, _changed_ns: int) -> str:
    path = Path(file)
    if not (comment := _COMMENTS.get(path.suffix)):
        return digest(path.read_bytes())
    code = comment.sub(r"\1", path.read_text(encoding="utf-8", errors="replace"))
    return digest("\n".join(filter(None, map(str.rstrip, code.splitlines()))).encode())
