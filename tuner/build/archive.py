"""Carries cache entries to another machine in one zip file."""

import io
import re
import zipfile
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from tuner.build.cache import Entry, KernelCache
from tuner.build.cleaning import BLOB_NAME, ENTRY_NAME, blobs_of
from tuner.errors import TuneError
from tuner.files import write_atomically

# A library of eight kernels has a few megabytes.
MAX_MEMBER_BYTES = 2**30
_MEMBER = re.compile(f"blobs/{BLOB_NAME}|entries/{ENTRY_NAME}")


@dataclass(frozen=True)
class Unpacked:
    """How many of an archive's entries were added, were already present, or were damaged."""

    added: int
    present: int
    damaged: int


def pack(cache: KernelCache, entries: Sequence[Entry], archive: Path) -> None:
    """Writes the entries, and the blobs that they name, to the zip file `archive`."""
    files = sorted(blobs_of(entries) | {entry.path for entry in entries})
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w", zipfile.ZIP_DEFLATED, strict_timestamps=False) as packed:
        for path in files:
            packed.write(path, path.relative_to(cache.root))
    write_atomically(archive, content.getvalue())


def unpack(cache: KernelCache, archive: Path) -> Unpacked:
    """Adds an archive's entries to the cache, and skips those that are present or damaged."""
    try:
        with zipfile.ZipFile(archive) as packed:
            members = sorted(packed.infolist(), key=lambda member: member.filename)  # blobs first
            for member in members:
                if not _MEMBER.fullmatch(member.filename) or member.file_size > MAX_MEMBER_BYTES:
                    raise zipfile.BadZipFile(f"it holds '{member.filename[:80]}'")
            outcomes = [_take(cache, packed, member) for member in members]
    except (OSError, zipfile.BadZipFile, RuntimeError) as error:
        raise TuneError(
            f"cannot unpack {archive}: {error}; name a file that `tune cache pack` wrote"
        ) from None
    return Unpacked(*map(outcomes.count, ("added", "present", "damaged")))


def _take(cache: KernelCache, packed: zipfile.ZipFile, member: zipfile.ZipInfo) -> str | None:
    """Copies one member into the cache, and returns what became of it if it is an entry.

    A damaged blob is skipped, so the entries that need it count as damaged.
    """
    folder, name = member.filename.split("/")
    try:
        content = packed.read(member)
    except (zipfile.BadZipFile, zlib.error, EOFError):
        content = b""
    if folder == "blobs":
        if content and not cache.holds_blob(name):
            cache.put_blob(content)  # it is stored under its true hash, whatever its name was
        return None
    if cache.read_entry(cache.root / member.filename):
        return "present"
    if not (entry := cache.parse_entry(name, content)):
        return "damaged"
    write_atomically(entry.path, content, durable=False)
    return "added"
