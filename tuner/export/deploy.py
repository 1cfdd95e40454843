"""Works out the environment variables with which a server uses an export's tuned tables.

An export is the folder that `tune export` writes. Its `apply.sh`, `undo.sh` and `build.sh` run a
copy of this module in the server's Python, so the module may import only the standard library.

An export has a *part* for each consumer of our tables, such as AITER. A part may have a *hook*: a
module whose `apply` and `build` functions are called from here. Hooks have the same import limit.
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
"""The folder that holds a subfolder for each distinct export, named by its content's hash."""
BUILT = "built"
"""The folder for what the hooks generate or compile, which all versions share."""
FOLDER_MARK = "{export}"
"""In the value of a part's variable, this stands for the folder that holds the part's files."""
BEFORE = "TUNE_BEFORE_EXPORT"
"""The variable that lets `undo.sh` work. It holds `{name: [earlier value, our value]}` as JSON."""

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
    """The JSON value that `tune export` stored for this hook in the manifest."""
    environment: Mapping[str, str]
    """The user's own environment, plus the variables that this export's earlier parts have set."""
    note: Note
    """Shows the user one line."""


def digest(*parts: object) -> str:
    """Returns a short hash of byte strings and of values whose `repr` is stable."""
    hasher = hashlib.sha256()
    for part in parts:
        data = part if isinstance(part, bytes) else repr(part).encode()
        # The length keeps the parts apart, so that ("ab", "c") and ("a", "bc") hash differently.
        hasher.update(b"%d:" % len(data) + data)
    return hasher.hexdigest()[:16]


def create_atomically(folder: Path, fill: Callable[[Path], None]) -> None:
    """Creates `folder` by filling a draft and renaming it, so that nobody sees it half made."""
    folder.parent.mkdir(parents=True, exist_ok=True)
    draft = Path(tempfile.mkdtemp(prefix=".draft-", dir=folder.parent))
    try:
        fill(draft)
        # `mkdtemp` makes a private folder. Copy the parent's permissions, but not world-write.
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
    path = folder / MANIFEST  # the file that is being checked, which an error then names
    try:
        manifest: dict[str, Any] = json.loads(path.read_bytes())
        stored_hash = manifest.pop("hash")
        if digest(manifest) != stored_hash:
            raise _damaged(path)
        for name, file_hash in manifest["files"].items():
            path = folder / name
            if digest(path.read_bytes()) != file_hash:
                raise _damaged(path)
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        raise _damaged(path) from None
    return manifest


def _damaged(path: Path) -> DeployError:
    return DeployError(
        f"{path} is damaged or missing; copy the whole export again, or export again"
    )


def applied(
    folder: Path, environment: Mapping[str, str], note: Note, *, builds: bool = False
) -> Environment:
    """Returns the environment in which a server uses this export, in place of any earlier export.

    A part that cannot be used on this machine is left out, and the cause goes to `note`.

    If `builds` is true, as for `build.sh`, each part first compiles what it needs. The parts are
    still applied, since a later part's hook sees their variables, but only the builds call `note`.

    Raises:
        DeployError: If the export is damaged, or a build fails.
    """
    before = without_export(environment)
    new_variables: Environment = {}
    # `top` is the export's outermost folder, and `folder` is usually `<top>/versions/<hash>`. If
    # the export was copied with its symlinks resolved, as by `cp -rL`, `folder` is `top` itself.
    top = folder.parents[1] if folder.parent.name == VERSIONS else folder
    for part in read_manifest(folder)["parts"]:
        context = HookContext(
            folder=folder,
            built=top / BUILT,
            settings=part["settings"],
            environment=before | new_variables,
            note=note,
        )
        if builds:
            if hasattr(hook := _hook_of(part), "build"):
                hook.build(context)
            context = replace(context, note=lambda _: None)
        try:
            hook = _hook_of(part)  # an earlier release's hook may no longer import
            hook_variables = hook.apply(context) if hook else {}
        except Exception as error:  # the server must still start, whatever a hook raises
            cause = error if isinstance(error, DeployError | OSError) else repr(error)
            context.note(f"left out {part['name']}: {cause}")
            continue
        for name, value in part["variables"].items():
            new_variables[name] = value.replace(FOLDER_MARK, str(folder))
        new_variables |= hook_variables
    if not new_variables:
        return before
    undo_record = {name: (before.get(name), value) for name, value in new_variables.items()}
    return before | new_variables | {BEFORE: json.dumps(undo_record)}


def _hook_of(part: Mapping[str, Any]) -> Any:
    """Imports the module that a part of the manifest names as its hook, or returns None."""
    return importlib.import_module(part["hook"]) if part["hook"] else None


def without_export(environment: Mapping[str, str]) -> Environment:
    """Returns the environment as it was before `apply.sh`. The user's later changes stay."""
    restored = dict(environment)
    undo_record = json.loads(restored.pop(BEFORE, "{}"))
    for name, (earlier_value, our_value) in undo_record.items():
        # The user may have added paths since, as in `a:OURS:b`, which must become `a:EARLIER:b`.
        # The outer colons let our value match at either end, and only as a whole entry.
        padded = f":{restored.get(name, '')}:"
        left, match, right = padded.partition(f":{our_value}:")
        if not match:  # the user has replaced or unset our value
            continue
        entries = [left.removeprefix(":"), earlier_value, right.removesuffix(":")]
        restored[name] = ":".join(entry for entry in entries if entry)
        if earlier_value is None and not restored[name]:
            del restored[name]
    return restored


def _print_changes(wanted: Environment) -> None:
    """Prints the shell commands that turn this process's environment into `wanted`."""
    for name in sorted(os.environ.keys() - wanted.keys()):
        print(f"unset {name}")
    for name, value in sorted(wanted.items() - os.environ.items()):
        print(f"export {name}={shlex.quote(value)}")


def main(folder: str, action: str) -> None:
    """Runs `action`, which is "apply", "undo" or "build". The first two print shell commands."""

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
