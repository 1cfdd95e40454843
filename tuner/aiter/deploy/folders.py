"""Where things are: AITER's files, and the folders that applying an export makes."""

import contextlib
import hashlib
import os
import re
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path

MANIFEST, ROWS, BUILT = "export.json", "rows", "built"


class MisfitError(Exception):
    """The export cannot be applied here. The message has the cause and the remedy."""


def digest(*parts: object) -> str:
    hasher = hashlib.sha256()
    for part in parts:
        hasher.update(part if isinstance(part, bytes) else repr(part).encode())
    return hasher.hexdigest()[:16]


def sources_of(root: Path) -> Path:
    return root / "aiter_meta" if (root / "aiter_meta").is_dir() else root


def in_aiter(root: Path, file: str) -> Path:
    """`file` is spelt as in a checkout."""
    return (root if file.startswith("aiter/") else sources_of(root)) / file


def places(export: Path) -> list[Path]:
    """Where `made_once` may work. AITER hands these paths to a shell unquoted."""
    wanted = (export / BUILT, Path("~/.aiter/tune").expanduser())
    return [place for place in wanted if not re.search(r"[^\w@+=,./-]", str(place))]


def made_once(export: Path, name: str, fill: Callable[[Path], None]) -> Path:
    """A folder that appears whole or not at all: in the export if it can, else in the home."""
    for place in places(export):
        if not (place / name).is_dir():
            try:
                place.mkdir(parents=True, exist_ok=True)
                draft = Path(tempfile.mkdtemp(prefix=".draft-", dir=place))
            except OSError:
                continue
            try:
                fill(draft)
                draft.chmod(place.stat().st_mode)
                with contextlib.suppress(OSError):  # another replica was quicker
                    draft.rename(place / name)
            finally:
                shutil.rmtree(draft, ignore_errors=True)
        if os.access(place / name, os.W_OK):
            return place / name
    for place in places(export):
        if (place / name).is_dir():  # a read-only image, which has all that it needs
            return place / name
    raise MisfitError(f"cannot write to {export / BUILT} or ~/.aiter; make one of them writable")
