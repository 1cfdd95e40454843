"""Counts what a kernel cache holds, and removes what it no longer needs."""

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
# Only files that the cache itself named are ever removed: TUNE_CACHE may point anywhere.
_OWN_FILE = re.compile(rf"\.?({ENTRY_NAME}|{BLOB_NAME})(\.[0-9a-f]{{32}}\.tmp)?")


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
    damaged: list[Path]

    def usage(self) -> list[ToolchainUsage]:
        usage = []
        for toolchain in sorted({entry.toolchain for entry in self.whole}):
            own = [entry for entry in self.whole if entry.toolchain == toolchain]
            kernels = sum(isinstance(entry.content, Build) for entry in own)
            size_bytes = sum(blob.stat().st_size for blob in blobs_of(own))
            usage.append(ToolchainUsage(toolchain, kernels, len(own) - kernels, size_bytes))
        return usage


@dataclass(frozen=True)
class Pruned:
    """Counts the entries and the bytes that `prune` removed."""

    entries: int
    freed_bytes: int


def survey(cache: KernelCache) -> CacheStatistics:
    """Verifies every entry against its blob."""
    paths = (path for path in _own_files(cache, "entries") if path.suffix == ".json")
    read = {path: cache.read_entry(path) for path in paths}
    return CacheStatistics(list(filter(None, read.values())), [p for p, e in read.items() if not e])


def blobs_of(entries: Iterable[Entry]) -> set[Path]:
    return {entry.content.file for entry in entries if isinstance(entry.content, Build)}


def prune(cache: KernelCache, unused_s: float | None, keep: Collection[Path] = ()) -> Pruned:
    """Removes damaged entries, entries unused for `unused_s`, and files that no entry needs.

    The entries whose paths are in `keep` stay however old they are.
    """
    found, now = survey(cache), time.time()
    try:
        old = {
            entry.path
            for entry in found.whole
            if unused_s is not None and now - entry.path.stat().st_mtime >= unused_s
        }.difference(keep)
        staying = [entry for entry in found.whole if entry.path not in old]
        needed = blobs_of(staying) | {entry.path for entry in staying}
        to_remove = {*old, *found.damaged, *(blobs_of(found.whole) - needed)}
        for path in (*_own_files(cache, "entries"), *_own_files(cache, "blobs")):
            if path not in needed and now - path.stat().st_mtime > GRACE_S:
                to_remove.add(path)
        idle = [f for f in _header_folders(cache) if now - f.stat().st_mtime > HEADERS_UNUSED_S]
        to_remove.update(path for folder in idle for path in folder.iterdir())
        freed_bytes = sum(path.stat().st_size for path in to_remove)
        for path in to_remove:
            path.unlink(missing_ok=True)
        for folder in idle:
            folder.rmdir()
    except OSError as error:
        raise unwritable(cache.root, error) from None
    return Pruned(len(old) + len(found.damaged), freed_bytes)


def _header_folders(cache: KernelCache) -> list[Path]:
    return list(cache.headers_path("").glob("[0-9a-f]" * 24))


def _own_files(cache: KernelCache, folder: str) -> list[Path]:
    return sorted(p for p in (cache.root / folder).glob("*") if _OWN_FILE.fullmatch(p.name))
