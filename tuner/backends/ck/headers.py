"""Gives clang edited copies of classic CK's headers, with the common ones precompiled.

CK's own files are never changed. The copies lie in the kernel cache, and a file-system overlay
shows them to clang in place of the originals. `shortcuts.py` holds the edits.
"""

import functools
import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from tuner.backends.ck.clang import run_clang
from tuner.backends.ck.toolchain import Toolchain
from tuner.build.cache import KernelCache
from tuner.build.recipe import Failure, content_hash
from tuner.files import unwritable, write_atomically
from tuner.paths import INSTANCES

_PRECOMPILED = INSTANCES / "ck/precompiled.hpp"
_PASSES = ("device", "host")
# The overlay shows the precompiled headers here, since `-Wp,` would split a path at a comma.
_VIRTUAL_FOLDER = "/tune-precompiled"
_CPU_LIMIT_S = 120
# These options make clang emit a precompiled header. Clang allows a second frontend action, such as
# one from TUNE_CK_FLAGS, only if `-main-file-name` stands between the two. Without timestamps, the
# header stays valid after it is copied into an image.
_EMIT_HEADER = ("-main-file-name", "kernels.hip", "-emit-pch", "-fno-pch-timestamp")


class Edit(NamedTuple):
    """A substitution in some of CK's headers. It does nothing in a release that lacks `pattern`."""

    headers: str
    """A glob under `include/ck`."""
    pattern: str
    replacement: str

    def apply(self, source: str) -> str:
        return re.sub(self.pattern, self.replacement, source, flags=re.DOTALL)


Edits = tuple[Edit, ...]


def insert_before(headers: str, pattern: str, text: str) -> Edit:
    return Edit(headers, f"(?={pattern})", text.replace("\\", r"\\"))


def replace_body(headers: str, signature: str, body: str) -> Edit:
    """Replaces the body of a member function, whose braces CK indents by four spaces."""
    return Edit(headers, rf"({signature}\n    \{{\n).*?(?=\n    \}}\n)", rf"\1{body}")


@functools.cache
def version(edits: Edits) -> str:
    """Returns a hash of the edits and of the header that is precompiled."""
    return content_hash(edits, _PRECOMPILED.read_text())


def prepare(tools: Toolchain, flags: Sequence[str], edits: Edits) -> list[str] | Failure:
    """Returns what to add to a compile with `flags`, so that it reads the edited headers.

    The first call writes the edited and the precompiled headers into the kernel cache.
    """
    import filelock

    cache = KernelCache()
    # A precompiled header holds the absolute paths of its sources.
    places = (cache.root, tools.clang, tools.hip_flags, tools.includes)
    folder = cache.headers_path(content_hash(version(edits), tools.name, flags, places))
    arguments = ["-ivfsoverlay", str(folder / "overlay.json")]
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(folder / "lock"):
            folder.touch()  # pruning goes by the last use
            if not (folder / "overlay.json").exists():
                _write_overlay(tools.includes[0], edits, folder)
            for side in _PASSES:
                if not (header := folder / f"{side}.pch").exists():
                    content = _precompile(tools, [*flags, *arguments], side)
                    if isinstance(content, Failure):
                        return content
                    write_atomically(header, content)
    except OSError as error:
        raise unwritable(folder, error) from None
    for side in _PASSES:
        arguments += [f"-Xarch_{side}", f"-Wp,-include-pch,{_VIRTUAL_FOLDER}/{side}.pch"]
    return arguments


def _write_overlay(include: Path, edits: Edits, folder: Path) -> None:
    """Writes the edited headers, and the file that tells clang to read them in place of CK's."""
    edited: dict[Path, str] = {}
    for edit in edits:
        for header in sorted(include.glob(f"ck/{edit.headers}")):
            edited[header] = edit.apply(edited.get(header) or header.read_text(encoding="utf-8"))
    for header, text in edited.items():
        write_atomically(folder / header.name, text, durable=False)
    shown = [*edited, *(Path(_VIRTUAL_FOLDER, f"{side}.pch") for side in _PASSES)]
    files = [
        {"type": "file", "name": str(path), "external-contents": str(folder / path.name)}
        for path in shown
    ]
    overlay = {"version": 0, "use-external-names": False, "roots": files}
    write_atomically(folder / "overlay.json", json.dumps(overlay, ensure_ascii=False))


def _precompile(tools: Toolchain, flags: Sequence[str], side: str) -> bytes | Failure:
    """Returns the precompiled header for the device pass or for the host pass."""
    flags = [*flags, f"--offload-{side}-only", "-S", "-fpch-instantiate-templates"]
    emit = [word for option in _EMIT_HEADER for word in ("-Xclang", option)]
    return run_clang(tools, _PRECOMPILED, flags, _CPU_LIMIT_S, emit)
