"""Reads the two kinds of catalogue in which AITER lists its own kernels, without a GPU.

Assembly kernels are listed in CSV manifests under `hsa/`. The other kernels are listed by Python
code that computes their names, which `run_lists.py` runs in a process of its own.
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
"""Names one list: a file's path in an AITER checkout, a name in that file, and any arguments."""


class Catalogues:
    """The catalogues of one AITER for one architecture."""

    def __init__(self, install: Install, gfx: str) -> None:
        self._install = install
        self._gfx = gfx
        self._answers: dict[str, list[dict[str, int]]] = {}

    def manifest(self, pattern: str) -> Iterator[tuple[str, dict[str, str]]]:
        """Yields each line of the manifests that match `pattern`, with the path of its file."""
        for path in sorted((self._install.hsa / self._gfx).glob(pattern)) if pattern else ():
            source = f"hsa/{path.relative_to(self._install.hsa)}"
            for entry in csv.DictReader(read_text(path).splitlines(), skipinitialspace=True):
                yield source, entry

    def lists(self, *requests: ListRequest) -> list[dict[str, int]]:
        """Returns the kernel ids by name for each request. A list that AITER lacks is empty."""
        key = repr(requests)
        if key not in self._answers:
            self._answers[key] = self._run(requests)
        return self._answers[key]

    def _run(self, requests: Sequence[ListRequest]) -> list[dict[str, int]]:
        """Runs AITER's listing code in a subprocess, and returns the ids by name for each request.

        A complete answer is cached on disk, because some lists take seconds to compute.
        """
        files = [in_aiter(self._install.root, file) for file, *_ in requests]
        texts = (path.read_bytes() for path in (_RUNNER, *files) if path.is_file())
        kept = toolchain_dir() / "aiter-lists" / f"{digest(self._gfx, requests, *texts)}.json"
        with contextlib.suppress(OSError, ValueError):
            return list(json.loads(kept.read_text()))

        located = [[str(file), *rest] for file, (_, *rest) in zip(files, requests, strict=True)]
        lds_bytes = ARCHITECTURES[self._gfx].lds_bytes
        command = [sys.executable, "-IB", str(_RUNNER), self._gfx, str(lds_bytes)]
        done = subprocess.run(command, input=json.dumps(located), capture_output=True, text=True)
        if done.returncode:
            raise TuneError(f"listing the kernels in {files[0]} failed: {done.stderr[-300:]}")
        answers = json.loads(done.stdout)
        failures = {f: a for f, a in zip(files, answers, strict=True) if isinstance(a, str)}
        for file, failure in failures.items():
            logger.warning("The kernels in %s do not race, because it raised %s.", file, failure)
        if not failures:
            with contextlib.suppress(TuneError):  # the folder is read-only in some images
                write_atomically(kept, done.stdout)
        return [{} if isinstance(answer, str) else answer for answer in answers]
