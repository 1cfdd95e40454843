"""Stores builds and failed compiles by content. A damaged entry reads as absent."""

import contextlib
import hashlib
import json
import os
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import NamedTuple

from tuner.build.recipe import Build, Compiled, Failure, Recipe, Resources, content_hash
from tuner.files import write_atomically
from tuner.paths import cache_dir


class Entry(NamedTuple):
    """What the cache knows about one recipe with one toolchain."""

    path: Path
    toolchain: str
    content: Build | Failure


class KernelCache:
    """The folder of compiled kernels, which several processes may use at once.

    A file `entries/<key>.json` describes one recipe's build. It names a library `blobs/<sha256>`,
    which all recipes of a batch share.
    """

    def __init__(self, root: Path | None = None) -> None:
        self.root = root or cache_dir()
        self._verified: set[str] = set()

    def get(self, digest: str, toolchain: str) -> Build | Failure | None:
        """Returns the cached build or failure of a recipe, or None, and marks the entry as used."""
        if not (entry := self.read_entry(self.entry_path(digest, toolchain))):
            return None
        with contextlib.suppress(OSError):  # a serving image may be read-only
            os.utime(entry.path)  # pruning goes by the last use
        return entry.content

    def put(
        self, batch: Sequence[Recipe], toolchain: str, outcome: Compiled | Failure
    ) -> list[Build | Failure]:
        """Stores a batch's outcome, and returns the result for each of its recipes.

        A failure is stored only if it is `lasting`.
        """
        if isinstance(outcome, Failure):
            for recipe in batch if outcome.lasting else ():
                self._write(recipe.digest, toolchain, failure=outcome.message)
            return [outcome] * len(batch)
        file = self.put_blob(outcome.blob)
        builds: list[Build | Failure] = []
        for recipe, resources in zip(batch, outcome.resources, strict=True):
            self._write(recipe.digest, toolchain, blob=file.name, resources=asdict(resources))
            builds.append(Build(recipe.digest, toolchain, file, resources))
        return builds

    def read_entry(self, path: Path) -> Entry | None:
        """Returns the entry in a file, or None if the file is absent or damaged."""
        try:
            return self.parse_entry(path.name, path.read_bytes())
        except OSError:
            return None

    def parse_entry(self, name: str, text: bytes) -> Entry | None:
        """Returns the entry, or None if `text` does not belong under `name` or lacks its blob."""
        try:
            fields = json.loads(text)
            digest, toolchain = fields["digest"], fields["toolchain"]
            path = self.entry_path(digest, toolchain)
            if path.name != name:
                return None
            if "failure" in fields:
                return Entry(path, toolchain, Failure(str(fields["failure"])))
            if not self.holds_blob(fields["blob"]):
                return None
            resources = Resources(**{n: int(count) for n, count in fields["resources"].items()})
            build = Build(digest, toolchain, self.blob_path(fields["blob"]), resources)
            return Entry(path, toolchain, build)
        except (OSError, ValueError, KeyError, TypeError, AttributeError):
            return None

    def put_blob(self, blob: bytes) -> Path:
        path = self.blob_path(hashlib.sha256(blob).hexdigest())
        write_atomically(path, blob, durable=False)
        return path

    def holds_blob(self, name: str) -> bool:
        """Returns whether the blob exists and its content has the SHA-256 that is its name."""
        path = self.blob_path(name)
        if not path.is_file():
            return False
        if name not in self._verified and hashlib.sha256(path.read_bytes()).hexdigest() == name:
            self._verified.add(name)
        return name in self._verified

    def blob_path(self, name: str) -> Path:
        return self.root / "blobs" / name

    def headers_path(self, name: str) -> Path:
        """Returns the folder for one set of precompiled headers, which can always be made again."""
        return self.root / "headers" / name

    def entry_path(self, digest: str, toolchain: str) -> Path:
        return self.root / "entries" / f"{content_hash(digest, toolchain)}.json"

    def _write(self, digest: str, toolchain: str, **details: object) -> None:
        entry = json.dumps({"digest": digest, "toolchain": toolchain, **details})
        write_atomically(self.entry_path(digest, toolchain), entry, durable=False)
