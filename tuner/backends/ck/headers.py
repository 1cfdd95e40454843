"""Speeds up compiles by giving clang edited copies of CK's headers, and precompiled headers.

This concerns only classic CK, which is the `ck/` headers as opposed to CK Tile. `shortcuts.py`
lists the edits, and `recipe.py` calls `prepare` before a compile. CK's own files are never changed.
The copies lie in the kernel cache, and an overlay (clang's `-ivfsoverlay` file) makes clang read
each copy in place of the original.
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
# Clang compiles a HIP source twice, and each pass needs a precompiled header of its own.
_PASSES = ("device", "host")
# The overlay makes the precompiled headers appear in this folder. Their real path may contain a
# comma, at which clang would split the `-Wp,` option that names them.
_VIRTUAL_FOLDER = "/tune-precompiled"
_CPU_LIMIT_S = 120
# `-emit-pch` makes clang emit a precompiled header. TUNE_CK_FLAGS may have named another frontend
# action already, and clang accepts a second action only if `-main-file-name` separates the two.
# `-fno-pch-timestamp` keeps the header valid after it is copied into a container image.
_EMIT_HEADER = ("-main-file-name", "kernels.hip", "-emit-pch", "-fno-pch-timestamp")


class Edit(NamedTuple):
    """A regex substitution in some of CK's headers. A header that lacks `pattern` is unchanged."""

    headers: str
    """A glob under `include/ck`."""
    pattern: str
    replacement: str

    def apply(self, source: str) -> str:
        return re.sub(self.pattern, self.replacement, source, flags=re.DOTALL)


Edits = tuple[Edit, ...]


def insert_before(headers: str, pattern: str, text: str) -> Edit:
    """Returns an edit that inserts the literal `text` before each match of `pattern`."""
    escaped_text = text.replace("\\", r"\\")  # `re.sub` interprets backslashes in a replacement
    return Edit(headers, f"(?={pattern})", escaped_text)


def replace_body(headers: str, signature: str, body: str) -> Edit:
    """Returns an edit that replaces the body of the member function that matches `signature`."""
    # CK puts a member function's braces on lines of their own, indented by four spaces.
    opening = rf"({signature}\n    \{{\n)"
    before_closing = r"(?=\n    \}\n)"
    # The match is the opening and the old body. `\1` puts the opening back before the new body.
    return Edit(headers, f"{opening}.*?{before_closing}", rf"\1{body}")


@functools.cache
def version(edits: Edits) -> str:
    """Returns a hash of the edits and of the header that is precompiled."""
    return content_hash(edits, _PRECOMPILED.read_text())


def prepare(tools: Toolchain, flags: Sequence[str], edits: Edits) -> list[str] | Failure:
    """Returns the extra arguments that make a compile with `flags` read the edited headers.

    The first call writes the edited and the precompiled headers into the kernel cache.
    """
    import filelock

    cache = KernelCache()
    # A precompiled header holds the absolute paths of its sources, so the paths are hashed too.
    paths = (cache.root, tools.clang, tools.hip_flags, tools.includes)
    folder = cache.headers_path(content_hash(version(edits), tools.name, flags, paths))
    arguments = ["-ivfsoverlay", str(folder / "overlay.json")]
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(folder / "lock"):
            folder.touch()  # `tune cache prune` takes the modification time as the last use
            if not (folder / "overlay.json").exists():
                _write_overlay(tools.includes[0], edits, folder)
            for clang_pass in _PASSES:
                header = folder / f"{clang_pass}.pch"
                if not header.exists():
                    content = _precompile(tools, [*flags, *arguments], clang_pass)
                    if isinstance(content, Failure):
                        return content
                    write_atomically(header, content)
    except OSError as error:
        raise unwritable(folder, error) from None
    for clang_pass in _PASSES:
        virtual_header = f"{_VIRTUAL_FOLDER}/{clang_pass}.pch"
        arguments += [f"-Xarch_{clang_pass}", f"-Wp,-include-pch,{virtual_header}"]
    return arguments


def _write_overlay(include: Path, edits: Edits, folder: Path) -> None:
    """Writes the edited headers, and the file that tells clang to read them in place of CK's."""
    edited: dict[Path, str] = {}
    for edit in edits:
        for header in sorted(include.glob(f"ck/{edit.headers}")):
            # Several edits may apply to one header.
            text_so_far = edited.get(header) or header.read_text(encoding="utf-8")
            edited[header] = edit.apply(text_so_far)
    for header, text in edited.items():
        write_atomically(folder / header.name, text, durable=False)
    precompiled = [Path(_VIRTUAL_FOLDER, f"{clang_pass}.pch") for clang_pass in _PASSES]
    # When clang opens `name`, it gets the content of the file `external-contents`.
    files = [
        {"type": "file", "name": str(path), "external-contents": str(folder / path.name)}
        for path in [*edited, *precompiled]
    ]
    overlay = {"version": 0, "use-external-names": False, "roots": files}
    write_atomically(folder / "overlay.json", json.dumps(overlay, ensure_ascii=False))


def _precompile(tools: Toolchain, flags: Sequence[str], clang_pass: str) -> bytes | Failure:
    """Returns the precompiled header for the device pass or for the host pass."""
    flags = [*flags, f"--offload-{clang_pass}-only", "-S", "-fpch-instantiate-templates"]
    emit_flags = []
    for option in _EMIT_HEADER:
        emit_flags += ["-Xclang", option]
    return run_clang(tools, _PRECOMPILED, flags, _CPU_LIMIT_S, last_flags=emit_flags)
