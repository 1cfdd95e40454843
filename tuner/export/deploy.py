"""Applies an export to a shell's environment. `apply.sh`, `undo.sh` and `build.sh` run this module.

Each export carries a copy of it, which runs in the server's Python. It may therefore import only
the standard library. An export has a *part* for each consumer, and a part may have a *hook*: a
module whose `apply` and `build` functions are called from here. Hooks have the same limit.
"""

import contextlib
import hashlib
import importlib
import json
import os
import shlex
import shutil
import sys
import tempfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

MANIFEST = "export.json"
VERSIONS = "versions"
"""The folder that holds one subfolder for each export that was written."""
BUILT = "built"
FOLDER_MARK = "{export}"
"""In the value of a part's variable, this stands for the folder that holds the part's files."""
BEFORE = "TUNE_BEFORE_EXPORT"
"""The variable that records the earlier and the new value of each variable that we set."""

Environment = dict[str, str]
Note = Callable[[str], None]


class DeployError(Exception):
    """An export, or one part of it, cannot be used here. The message says why and what to do."""


class NoCompilerError(DeployError):
    """A part has something to compile, and this machine lacks the compiler."""


@dataclass(frozen=True)
class HookContext:
    """The argument of a hook's `apply` and `build` functions."""

    folder: Path
    """The folder that holds this export's files. A later export never changes it."""
    built: Path
    """The folder for what the hook generates. It may be missing or read-only."""
    settings: Any
    """The `settings` of the hook's part."""
    environment: Mapping[str, str]
    """The environment without any earlier export, and with the parts before this one applied."""
    note: Note
    """Shows the user one line."""


def digest(*parts: object) -> str:
    """Returns a short hash of byte strings and of values whose `repr` is stable."""
    hasher = hashlib.sha256()
    for part in parts:
        data = part if isinstance(part, bytes) else repr(part).encode()
        hasher.update(b"%d:" % len(data) + data)
    return hasher.hexdigest()[:16]


def make_whole(folder: Path, fill: Callable[[Path], None]) -> None:
    """Creates `folder` by filling a draft and renaming it, so that nobody sees it half made."""
    folder.parent.mkdir(parents=True, exist_ok=True)
    draft = Path(tempfile.mkdtemp(prefix=".draft-", dir=folder.parent))
    try:
        fill(draft)
        draft.chmod(folder.parent.stat().st_mode & 0o2775)
        try:
            draft.rename(folder)
        except OSError:
            if not folder.is_dir():  # otherwise another process made the same folder first
                raise
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def read_manifest(folder: Path) -> dict[str, Any]:
    """Returns the manifest, after checking it and every file that it lists against their hashes.

    Raises:
        DeployError: If a file is missing, cut short or edited.
    """
    path = folder / MANIFEST
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError, AttributeError):
        manifest: dict[str, Any] = json.loads(path.read_bytes())
        if manifest.pop("hash") == digest(manifest):
            for name, expected in manifest["files"].items():
                path = folder / name
                if digest(path.read_bytes()) != expected:
                    break
            else:
                return manifest
    raise DeployError(f"{path} is damaged or missing; copy the whole export again, or export again")


def applied(
    folder: Path, environment: Mapping[str, str], note: Note, *, builds: bool = False
) -> Environment:
    """Returns the environment in which a server uses this export, in place of any earlier one.

    A part that does not fit this machine is left out, and the cause goes to `note`. With `builds`,
    each part first compiles what it needs, and the notes from applying it are dropped.

    Raises:
        DeployError: If the export is damaged, or a build fails.
    """
    before = without_export(environment)
    ours: Environment = {}
    # If the export was copied with its links resolved, its files are in the top folder.
    top = folder.parents[1] if folder.parent.name == VERSIONS else folder
    for part in read_manifest(folder)["parts"]:
        hook = importlib.import_module(part["hook"]) if part["hook"] else None
        context = HookContext(folder, top / BUILT, part["settings"], before | ours, note)
        if builds:
            if hook and hasattr(hook, "build"):
                hook.build(context)
            context = replace(context, note=lambda _: None)
        try:
            from_hook = hook.apply(context) if hook else {}
        except Exception as error:  # whatever a hook meets, the server must still start
            cause = error if isinstance(error, DeployError | OSError) else repr(error)
            context.note(f"left out {part['name']}: {cause}")
            continue
        for name, value in part["variables"].items():
            ours[name] = value.replace(FOLDER_MARK, str(folder))
        ours |= from_hook
    if not ours:
        return before
    record = {name: (before.get(name), value) for name, value in ours.items()}
    return before | ours | {BEFORE: json.dumps(record)}


def without_export(environment: Mapping[str, str]) -> Environment:
    """Returns the environment as it was before `apply.sh`. The user's later changes stay."""
    restored = dict(environment)
    for name, (earlier, ours) in json.loads(restored.pop(BEFORE, "{}")).items():
        # The user may have put more paths around ours, as in `ours:mine`.
        head, found, tail = f":{restored.get(name, '')}:".partition(f":{ours}:")
        if not found:
            continue
        restored[name] = ":".join(filter(None, [head[1:], earlier, tail[:-1]]))
        if earlier is None and not restored[name]:
            del restored[name]
    return restored


def _print_changes(wanted: Environment) -> None:
    """Prints the shell commands that turn this process's environment into `wanted`."""
    for name in sorted(os.environ.keys() - wanted.keys()):
        print(f"unset {name}")
    for name, value in sorted(wanted.items() - os.environ.items()):
        print(f"export {name}={shlex.quote(value)}")


def main(folder: str, action: str) -> None:
    """Runs the action of one of the three scripts."""

    def note(text: str) -> None:
        print(f"tune: {text}", file=sys.stderr)

    try:
        if action == "build":
            applied(Path(folder), os.environ, note, builds=True)
        elif action == "undo":
            _print_changes(without_export(os.environ))
        else:
            # The shell runs what we print, so a hook's own output must not get there.
            with contextlib.redirect_stdout(sys.stderr):
                wanted = applied(Path(folder), os.environ, note)
            _print_changes(wanted)
    except (DeployError, OSError) as error:
        sys.exit(f"error: {error}")
