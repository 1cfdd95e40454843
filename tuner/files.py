"""Reads text files in the common encodings, and replaces files atomically.

A failure raises `TuneError` with the file's name and a remedy, so callers need not catch `OSError`.
"""

import contextlib
import json
import math
import os
import shutil
import tempfile
import uuid
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from tuner.errors import TuneError

# This is over ten times the size of the largest real table that we know of.
MAX_TEXT_BYTES = 512 * 2**20
# If a file is valid in several of these encodings, the earliest in the list is used.
_ENCODINGS = ["utf_8", "utf_16", "cp1252"]


def read_text(path: Path, limit_bytes: int = MAX_TEXT_BYTES) -> str:
    """Reads a file in UTF-8, UTF-16 or Windows' cp1252, and normalises its line endings."""
    import charset_normalizer

    try:
        if path.stat().st_size > limit_bytes:
            raise TuneError(f"{path} is over the limit of {limit_bytes >> 20} MiB; split it")
        data = path.read_bytes()
    except OSError as error:
        raise TuneError(f"cannot read {path}: {error.strerror}; check the path") from None
    # `charset_normalizer` rejects text that does not look like prose, such as a table of numbers.
    # An infinite threshold turns that test off.
    matches = charset_normalizer.from_bytes(data, cp_isolation=_ENCODINGS, threshold=math.inf)
    by_encoding = {match.encoding: match for match in matches}
    if not by_encoding:
        raise TuneError(f"{path} is not text in UTF-8, UTF-16 or cp1252; save it as UTF-8")
    preferred_encoding = min(by_encoding, key=_ENCODINGS.index)
    text = str(by_encoding[preferred_encoding])
    return text.replace("\r\n", "\n").replace("\r", "\n") if "\r" in text else text


def read_json_object(path: Path, limit_bytes: int, remedy: str) -> dict[str, Any]:
    """Reads a file that holds one JSON object. If it does not, the error ends with `remedy`."""
    try:
        document = json.loads(read_text(path, limit_bytes))
    except (ValueError, RecursionError) as error:
        raise TuneError(f"{path} is not JSON ({error}); {remedy}") from None
    if not isinstance(document, dict):
        raise TuneError(f"{path} holds no JSON object; {remedy}")
    return document


def write_atomically(
    path: Path, content: str | bytes | Iterable[str], *, durable: bool = True
) -> None:
    """Replaces the file, so that a reader sees either all of the old content or all of the new.

    If `durable` is set, the content is synced to disk first, so that even a power cut leaves one
    whole version.
    """
    pieces = [content] if isinstance(content, str | bytes) else content
    data = (piece.encode() if isinstance(piece, str) else piece for piece in pieces)
    try:
        if path.is_char_device() or path.is_fifo():  # a rename would replace /dev/null itself
            path.write_bytes(b"".join(data))
            return
        path = path.resolve()
        temporary = path.with_name(f".{path.name}.{uuid.uuid4().hex}.tmp")
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with temporary.open("wb") as file:
                file.writelines(data)
                if durable:
                    file.flush()
                    os.fsync(file.fileno())
            with contextlib.suppress(OSError):  # a new file, or a file system without modes
                shutil.copymode(path, temporary)
            temporary.replace(path)
        finally:
            temporary.unlink(missing_ok=True)
    except OSError as error:
        raise unwritable(path, error) from None


def require_writable(folder: Path) -> None:
    """Raises `TuneError` if `folder` cannot be written, so that a job fails before its work.

    The folder need not exist, and is not created.
    """
    ancestors = (folder, *folder.absolute().parents)
    nearest_existing = next(path for path in ancestors if path.exists())
    try:
        tempfile.TemporaryFile(dir=nearest_existing).close()
    except OSError as error:
        raise unwritable(folder, error) from None


def unwritable(path: Path, error: OSError) -> TuneError:
    """Returns the error to raise when writing to `path` has failed."""
    return TuneError(
        f"cannot write to {path}: {error.strerror}; choose a writable folder with free space"
    )


def require_exported_folder(paths: Iterable[Path], landmark: Path, start: str) -> None:
    """Raises `TuneError` if an export to `paths` would overwrite a file that the user wrote.

    An export may overwrite files only in a folder that an earlier export wrote. Such a folder is
    recognised by its file `landmark`, a generated file whose text begins with `start`.
    """
    if landmark.is_file() and read_text(landmark).startswith(start):
        return
    for path in paths:
        if path.exists():
            raise TuneError(
                f"{path} is not from an export, and would be overwritten; give -o another folder"
            )
