"""Counts the contents of the kernel cache and removes unneeded files, for `tune cache`.

The cache has three kinds of file. An entry is a JSON file that describes one kernel's build or
failed compile. A blob is a compiled file, which several entries may name. Precompiled headers only
speed up CK's compiles.
"""

import re
import time
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from pathlib import Path

from tuner.build.cache import Entry, KernelCache
from tuner.build.recipe import Build
from tuner.files import unwritable

# A compile writes its blob before its entries, so a recent blob with no entry may still be needed.
GRACE_S = 600
# Precompiled headers take 60 MB but only five seconds to make again, so they are removed early.
HEADERS_UNUSED_S = 3600

ENTRY_NAME = r"[0-9a-f]{24}\.json"
BLOB_NAME = r"[0-9a-f]{64}"
# Matches an entry, a blob, or the temporary file of an interrupted write of either. No other file
# in their folders is removed, because TUNE_CACHE may point to a folder with the user's own files.
_CACHE_FILE = re.compile(rf"\.?({ENTRY_NAME}|{BLOB_NAME})(\.[0-9a-f]{{32}}\.tmp)?")


@dataclass(frozen=True)
class ToolchainUsage:
    """The part of the cache that one toolchain built."""

    toolchain: str
    kernels: int
    failures: int
    size_bytes: int


@dataclass(frozen=True)
class CacheStatistics:
    """The entries that passed verification, and the paths of those that did not."""

    whole: list[Entry]
    """The entries that are intact."""
    damaged: list[Path]

    def usage(self) -> list[ToolchainUsage]:
        usage = []
        for toolchain in sorted({entry.toolchain for entry in self.whole}):
            entries = [entry for entry in self.whole if entry.toolchain == toolchain]
            builds = [entry for entry in entries if isinstance(entry.content, Build)]
            failures = len(entries) - len(builds)
            size_bytes = sum(blob.stat().st_size for blob in blobs_of(builds))
            usage.append(ToolchainUsage(toolchain, len(builds), failures, size_bytes))
        return usage


@dataclass(frozen=True)
class Pruned:
    """Counts the entries and the bytes that `prune` removed."""

    entries: int
    freed_bytes: int


def survey(cache: KernelCache) -> CacheStatistics:
    """Reads every entry, checks the hash of the entry's blob, and sorts out the damaged entries."""
    intact, damaged = [], []
    for path in _cache_files(cache, "entries"):
        if path.suffix != ".json":
            continue  # a temporary file
        entry = cache.read_entry(path)
        if entry:
            intact.append(entry)
        else:
            damaged.append(path)
    return CacheStatistics(intact, damaged)


def blobs_of(entries: Iterable[Entry]) -> set[Path]:
    return {entry.content.file for entry in entries if isinstance(entry.content, Build)}


def prune(cache: KernelCache, unused_s: float | None, keep: Collection[Path] = ()) -> Pruned:
    """Removes damaged entries, entries unused for `unused_s`, and files that no entry needs.

    An entry never expires if its path is in `keep`, or if `unused_s` is None. Precompiled headers
    are removed once they are unused for `HEADERS_UNUSED_S`.
    """
    statistics, now = survey(cache), time.time()

    def age_s(path: Path) -> float:
        return now - path.stat().st_mtime

    try:
        expired: set[Path] = set()
        if unused_s is not None:
            expired = {entry.path for entry in statistics.whole if age_s(entry.path) >= unused_s}
            expired.difference_update(keep)
        kept_entries = [entry for entry in statistics.whole if entry.path not in expired]
        needed = blobs_of(kept_entries) | {entry.path for entry in kept_entries}
        blobs_of_expired = blobs_of(statistics.whole) - needed
        to_remove = expired | blobs_of_expired | set(statistics.damaged)
        # Blobs that no entry names, and temporary files, may belong to a compile that is running.
        # So they are removed only once they are older than `GRACE_S`.
        for path in _cache_files(cache, "entries") + _cache_files(cache, "blobs"):
            if path not in needed and age_s(path) > GRACE_S:
                to_remove.add(path)
        unused_header_folders = [
            folder for folder in _header_folders(cache) if age_s(folder) > HEADERS_UNUSED_S
        ]
        for folder in unused_header_folders:
            to_remove.update(folder.iterdir())
        freed_bytes = sum(path.stat().st_size for path in to_remove)
        for path in to_remove:
            path.unlink(missing_ok=True)
        for folder in unused_header_folders:
            folder.rmdir()
    except OSError as error:
        raise unwritable(cache.root, error) from None
    return Pruned(len(expired) + len(statistics.damaged), freed_bytes)


def _header_folders(cache: KernelCache) -> list[Path]:
    """Returns the folders of precompiled headers, whose names are hashes of 24 hex digits."""
    return list(cache.headers_path("").glob("[0-9a-f]" * 24))


def _cache_files(cache: KernelCache, folder: str) -> list[Path]:
    paths = (cache.root / folder).glob("*")
    return sorted(path for path in paths if _CACHE_FILE.fullmatch(path.name))
