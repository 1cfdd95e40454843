"""Stores compiled kernels and failed compiles on disk, so that no kernel is compiled twice.

The builder writes this cache, and tuning and dispatch read it. An entry is a small JSON file for
one recipe (what to compile) and one toolchain. A blob is a compiled file, named by its SHA-256.
An entry that is damaged, or whose blob is, reads as absent, so the kernel is compiled again.
"""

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

    The entry `entries/<key>.json` describes one recipe's build, and names the blob
    `blobs/<sha256>`. Recipes that were compiled together, as one batch, share one blob.
    """

    def __init__(self, root: Path | None = None) -> None:
        self.root = root or cache_dir()
        self._verified_blobs: set[str] = set()

    def get(self, digest: str, toolchain: str) -> Build | Failure | None:
        """Returns the cached build or failure of a recipe, or None, and marks the entry as used."""
        entry = self.read_entry(self.entry_path(digest, toolchain))
        if not entry:
            return None
        with contextlib.suppress(OSError):  # the cache may be in a read-only container image
            os.utime(entry.path)  # `cleaning.prune` takes the modification time as the last use
        return entry.content

    def put(
        self, batch: Sequence[Recipe], toolchain: str, outcome: Compiled | Failure
    ) -> list[Build | Failure]:
        """Stores a batch's outcome, and returns the result for each of its recipes.

        A failure is stored only if it is `lasting`, which means that a retry would fail too.
        """
        if isinstance(outcome, Failure):
            if outcome.lasting:
                for recipe in batch:
                    self._write_entry(recipe.digest, toolchain, failure=outcome.message)
            return [outcome] * len(batch)
        file = self.put_blob(outcome.blob)
        builds: list[Build | Failure] = []
        for recipe, resources in zip(batch, outcome.resources, strict=True):
            self._write_entry(recipe.digest, toolchain, blob=file.name, resources=asdict(resources))
            builds.append(Build(recipe.digest, toolchain, file, resources))
        return builds

    def read_entry(self, path: Path) -> Entry | None:
        """Returns the entry in a file, or None if the file is absent or damaged."""
        try:
            return self.parse_entry(path.name, path.read_bytes())
        except OSError:
            return None

    def parse_entry(self, name: str, text: bytes) -> Entry | None:
        """Returns the entry whose file is called `name` and contains `text`, or None if damaged.

        An entry is damaged if its JSON is malformed, if `name` is not the hash of the digest and
        toolchain in `text`, or if the entry's blob is missing or corrupt.
        """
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
            counts = {resource: int(count) for resource, count in fields["resources"].items()}
            resources = Resources(**counts)
            build = Build(digest, toolchain, self.blob_path(fields["blob"]), resources)
            return Entry(path, toolchain, build)
        except (OSError, ValueError, KeyError, TypeError, AttributeError):
            return None

    def put_blob(self, blob: bytes) -> Path:
        path = self.blob_path(hashlib.sha256(blob).hexdigest())
        write_atomically(path, blob, durable=False)
        return path

    def holds_blob(self, name: str) -> bool:
        """Returns whether the blob exists, and the SHA-256 of its content equals `name`."""
        path = self.blob_path(name)
        if not path.is_file():
            return False
        if name not in self._verified_blobs:
            content_sha256 = hashlib.sha256(path.read_bytes()).hexdigest()
            if content_sha256 == name:
                self._verified_blobs.add(name)
        return name in self._verified_blobs

    def blob_path(self, name: str) -> Path:
        return self.root / "blobs" / name

    def headers_path(self, name: str) -> Path:
        """Returns the folder for one set of precompiled headers, which can always be made again."""
        return self.root / "headers" / name

    def entry_path(self, digest: str, toolchain: str) -> Path:
        return self.root / "entries" / f"{content_hash(digest, toolchain)}.json"

    def _write_entry(self, digest: str, toolchain: str, **details: object) -> None:
        entry = json.dumps({"digest": digest, "toolchain": toolchain, **details})
        write_atomically(self.entry_path(digest, toolchain), entry, durable=False)
