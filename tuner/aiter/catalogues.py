"""Reads the two kinds of catalogue in which AITER lists the kernels that it ships, without a GPU.

Assembly kernels are listed in manifests, which are CSV files under `hsa/`. The other kernels are
listed by Python code that computes their names, which `run_lists.py` runs in a subprocess.
`inventory.py` picks the kernels for a problem from both.
"""

import contextlib
import csv
import json
import logging
import subprocess
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from tuner.aiter.deploy.sources import in_aiter
from tuner.aiter.install import Install
from tuner.devices import ARCHITECTURES
from tuner.errors import TuneError
from tuner.export.deploy import digest
from tuner.files import read_text, write_atomically
from tuner.paths import toolchain_dir

logger = logging.getLogger("tuner")
_RUNNER = Path(__file__).with_name("run_lists.py")

ListRequest = Sequence[Any]
"""Names one Python list of kernels, as `(file, name, *arguments)`.

`file` is a path in an AITER checkout. `name` is a variable in that file, or a function that returns
the list when it is called with `arguments`.
"""


class Catalogues:
    """The catalogues of one AITER for one architecture."""

    def __init__(self, install: Install, gfx: str) -> None:
        self._install = install
        self._gfx = gfx
        self._lists_by_request: dict[str, list[dict[str, int]]] = {}

    def manifest(self, pattern: str) -> Iterator[tuple[str, dict[str, str]]]:
        """Yields each line of the manifests that match `pattern`, with the path of its file."""
        if not pattern:
            return
        for path in sorted((self._install.hsa / self._gfx).glob(pattern)):
            source = f"hsa/{path.relative_to(self._install.hsa)}"
            for entry in csv.DictReader(read_text(path).splitlines(), skipinitialspace=True):
                yield source, entry

    def lists(self, *requests: ListRequest) -> list[dict[str, int]]:
        """Returns `{kernel name: id}` for each request. A list that AITER lacks gives `{}`."""
        key = repr(requests)
        if key not in self._lists_by_request:
            self._lists_by_request[key] = self._run(requests)
        return self._lists_by_request[key]

    def _run(self, requests: Sequence[ListRequest]) -> list[dict[str, int]]:
        """Runs AITER's listing code in a subprocess, and returns the ids by name for each request.

        If no list fails, the result is cached on disk, because some lists take seconds to compute.
        """
        files = [in_aiter(self._install.root, file) for file, *_ in requests]
        sources = [path.read_bytes() for path in (_RUNNER, *files) if path.is_file()]
        cache_key = digest(self._gfx, requests, *sources)
        cache_file = toolchain_dir() / "aiter-lists" / f"{cache_key}.json"
        with contextlib.suppress(OSError, ValueError):  # a missing or damaged file is remade below
            return list(json.loads(cache_file.read_text()))

        with_full_paths = []
        for file, (_, name, *arguments) in zip(files, requests, strict=True):
            with_full_paths.append([str(file), name, *arguments])
        lds_bytes = ARCHITECTURES[self._gfx].lds_bytes
        # `-I` ignores the user's Python settings, and `-B` keeps `.pyc` files out of AITER.
        command = [sys.executable, "-IB", str(_RUNNER), self._gfx, str(lds_bytes)]
        process = subprocess.run(
            command, input=json.dumps(with_full_paths), capture_output=True, text=True
        )
        if process.returncode:
            raise TuneError(f"listing the kernels in {files[0]} failed: {process.stderr[-300:]}")

        # Each answer is a dict of ids by name, or a string with the exception that the list raised.
        answers = json.loads(process.stdout)
        errors = {}
        for file, answer in zip(files, answers, strict=True):
            if isinstance(answer, str):
                errors[file] = answer
        for file, error in errors.items():
            logger.warning(
                "The kernels in %s are not timed, because listing them raised %s.", file, error
            )
        if not errors:
            with contextlib.suppress(TuneError):  # the folder is read-only in some container images
                write_atomically(cache_file, process.stdout)
        return [{} if isinstance(answer, str) else answer for answer in answers]
