"""Carries compiled kernels to another machine in one zip file, for `tune cache pack` and `unpack`.

The zip file has the layout of the kernel cache. An entry, `entries/<key>.json`, describes one
kernel's build, and names the blob, `blobs/<sha256>`, that is the compiled file.
"""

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

# A larger file in an archive is refused. A real library of eight kernels has a few megabytes.
MAX_MEMBER_BYTES = 2**30
_MEMBER = re.compile(f"blobs/{BLOB_NAME}|entries/{ENTRY_NAME}")


@dataclass(frozen=True)
class Unpacked:
    """How many of an archive's entries were added, were already present, or were damaged."""

    added: int
    present: int
    damaged: int


def pack(cache: KernelCache, entries: Sequence[Entry], archive: Path) -> None:
    """Writes the entries, and the blobs that the entries name, to the zip file `archive`."""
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
            # An entry is valid only once its blob is in the cache, so the blobs are unpacked first.
            # Sorting by name does that, since `blobs/` sorts before `entries/`.
            members = sorted(packed.infolist(), key=lambda member: member.filename)
            for member in members:
                if not _MEMBER.fullmatch(member.filename) or member.file_size > MAX_MEMBER_BYTES:
                    raise zipfile.BadZipFile(f"it holds '{member.filename[:80]}'")
            outcomes = [_unpack_member(cache, packed, member) for member in members]
    except (OSError, zipfile.BadZipFile, RuntimeError) as error:
        raise TuneError(
            f"cannot unpack {archive}: {error}; name a file that `tune cache pack` wrote"
        ) from None
    return Unpacked(
        added=outcomes.count("added"),
        present=outcomes.count("present"),
        damaged=outcomes.count("damaged"),
    )


def _unpack_member(
    cache: KernelCache, packed: zipfile.ZipFile, member: zipfile.ZipInfo
) -> str | None:
    """Copies one file of the archive into the cache.

    Returns "added", "present" or "damaged" for an entry, and None for a blob. A damaged blob is
    skipped, so the entries that name that blob count as damaged.
    """
    folder, name = member.filename.split("/")
    try:
        content = packed.read(member)
    except (zipfile.BadZipFile, zlib.error, EOFError):
        content = b""
    if folder == "blobs":
        if content and not cache.holds_blob(name):
            # `put_blob` hashes the content, so a corrupt blob never gets the name that it claims.
            cache.put_blob(content)
        return None
    if cache.read_entry(cache.root / member.filename):
        return "present"
    entry = cache.parse_entry(name, content)
    if not entry:
        return "damaged"
    write_atomically(entry.path, content, durable=False)
    return "added"
