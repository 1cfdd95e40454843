"""Writes the folder of `tune export`, so that a server never sees a mix of two exports.

    export/
        versions/1f0c.../     one whole export, which is never changed
        current               a link to one of the versions
        apply.sh, rows, ...   links to the entries of `current`
        built/                what the parts compile and generate

Each consumer of our tables, such as AITER, contributes a `Part`. `compose` joins the parts into a
`Version`, which is then staged (written), built, and published. Publishing replaces the link
`current` in one atomic step. Earlier versions stay, because a running server may still read them.
"""

import contextlib
import json
import os
import shlex
import shutil
import uuid
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from types import ModuleType
from typing import Any

from tuner.errors import TuneError
from tuner.export import deploy, scripts
from tuner.export.deploy import MANIFEST, VERSIONS, DeployError, NoCompilerError, Note, digest
from tuner.files import unwritable, write_atomically

CURRENT = "current"


@dataclass(frozen=True)
class Part:
    """What one consumer contributes to an export. A part with no content is not written."""

    name: str
    files: Mapping[str, str] = field(default_factory=dict)
    """The text of each file, by its path in the export."""
    variables: Mapping[str, str] = field(default_factory=dict)
    """The variables that `apply.sh` sets. `{export}` stands for the folder of the files."""
    hook: ModuleType | None = None
    """A module or package that is copied into the export, and runs in the server's Python.

    Its `apply(context)` returns more variables, or raises `DeployError` to have the part left out.
    It may have a `build(context)` too. See `deploy.HookContext`.
    """
    settings: Any = None
    """Data for the hook. It must be serialisable as JSON."""

    @property
    def is_empty(self) -> bool:
        return not (self.files or self.variables or self.hook)


@dataclass(frozen=True)
class Version:
    """Holds one whole export in memory. The hash of its content names its folder on disk."""

    top: Path
    """The folder that the user named."""
    texts: Mapping[str, str]
    """The text of each file, by its path in the version's folder."""
    has_parts: bool

    @property
    def folder(self) -> Path:
        return self.top / VERSIONS / digest(self.texts[MANIFEST])

    @property
    def is_published(self) -> bool:
        """Whether `apply.sh` applies this very version."""
        script = (self.top / scripts.APPLY).resolve()
        return script.parent == self.folder and _is_intact(self.folder)

    def stage(self) -> None:
        """Writes the version's own folder, which no server sees until `publish`."""
        _refuse_to_overwrite_users_files(self)
        if _is_intact(self.folder):
            return

        def fill(draft: Path) -> None:
            for name, text in self.texts.items():
                write_atomically(draft / name, text)
            (draft / scripts.BUILD).chmod(0o755)

        with _as_tune_error(self.top):
            shutil.rmtree(self.folder, ignore_errors=True)  # if it exists, it is damaged
            deploy.create_atomically(self.folder, fill)

    def build(self, note: Note) -> str:
        """Compiles what the staged parts need. Returns "", or why this machine has no compiler."""
        with _as_tune_error(self.top):
            try:
                deploy.applied(self.folder, os.environ, note, builds=True)
            except NoCompilerError as error:
                return str(error)
        return ""

    def publish(self) -> None:
        """Makes the staged version the one that `apply.sh` applies."""
        names = _top_names(self.texts)
        with _as_tune_error(self.top):
            _link_atomically(self.top / CURRENT, self.folder.relative_to(self.top))
            for name in names:
                _link_atomically(self.top / name, Path(CURRENT, name))
            # Remove the links to entries that only earlier versions had.
            for path in self.top.iterdir():
                if path.name not in (CURRENT, *names) and _is_export_link(path):
                    path.unlink()


def compose(top: Path, parts: Sequence[Part], *, keeps_others: bool = False) -> Version:
    """Returns the version that holds the parts, which are applied in this order. Writes nothing.

    With `keeps_others`, the published export's parts stay, unless a new part has the same name.
    The version also gets a manifest: a JSON file with an entry for each part and each file's hash.
    """
    top = top.resolve()
    entries, texts = _published_parts(top) if keeps_others else ({}, {})
    for part in parts:
        files = dict(part.files)
        if part.hook:
            files |= _code_of(part.hook)
        texts |= files
        entries[part.name] = {
            "name": part.name,
            "files": sorted(files),
            "variables": dict(part.variables),
            "hook": part.hook.__name__ if part.hook else None,
            "settings": part.settings,
        }
    written = [entry for entry in entries.values() if entry["files"] or entry["variables"]]
    # Drop the files that only a replaced part had.
    texts = {name: texts[name] for entry in written for name in entry["files"]}
    texts = scripts.TEXTS | texts | _code_of(deploy)
    hashes = {name: digest(text.encode()) for name, text in sorted(texts.items())}
    # `apply.sh` hashes what it reads from JSON, where tuples have become lists. The round trip here
    # makes both hashes agree.
    manifest = json.loads(json.dumps({"parts": written, "files": hashes}))
    texts[MANIFEST] = json.dumps(manifest | {"hash": digest(manifest)}, indent=1) + "\n"
    return Version(top, texts, has_parts=bool(written))


def write(
    top: Path, parts: Sequence[Part], note: Note, *, builds: bool = True, keeps_others: bool = False
) -> str:
    """Replaces the export in `top`, and returns instructions for the user.

    An export without content still replaces an earlier one, but it creates no new folder.

    Raises:
        TuneError: If writing or building fails. The earlier export then stays in use.
    """
    version = compose(top, parts, keeps_others=keeps_others)
    if not version.has_parts and not (version.top / scripts.APPLY).exists():
        return ""
    version.stage()
    why_unbuilt = ""
    if any(hasattr(part.hook, "build") for part in parts):
        why_unbuilt = version.build(note) if builds else "--no-build was given"
    version.publish()
    return instructions(version.top, why_unbuilt)


def instructions(top: Path, why_unbuilt: str = "") -> str:
    """Returns the commands that put the export in `top` to use."""

    def quoted(script: str) -> str:
        return shlex.quote(str(top / script))

    lines = []
    if why_unbuilt:
        lines.append(f"Nothing was compiled, because {why_unbuilt}.")
        lines.append(f"First, in the server's environment:  bash {quoted(scripts.BUILD)}")
    lines.append(f"In the shell that starts the server: source {quoted(scripts.APPLY)}")
    lines.append(f"To undo it:                          source {quoted(scripts.UNDO)}")
    return "\n".join(lines)


def _published_parts(top: Path) -> tuple[dict[str, dict[str, Any]], dict[str, str]]:
    """Returns the published export's parts by name, and the text of their files by path."""
    folder = (top / CURRENT).resolve()
    try:
        parts = deploy.read_manifest(folder)["parts"]
    except DeployError:  # there is no export, or it is damaged and applies nothing
        return {}, {}
    names = (name for part in parts for name in part["files"])
    texts = {name: (folder / name).read_bytes().decode() for name in names}
    return {part["name"]: part for part in parts}, texts


def _code_of(module: ModuleType) -> dict[str, str]:
    """Returns the text, by path in the export, of the files that make `module` importable there.

    For `tuner.export.deploy`, they are `deploy/tuner/export/deploy.py` and an empty `__init__.py`
    in each of `deploy/tuner/export` and `deploy/tuner`. A package is copied with all its modules.
    """
    file = Path(str(module.__file__))
    if file.name == "__init__.py":
        package, sources = module.__name__, sorted(file.parent.glob("*.py"))
    else:
        package, _, _ = module.__name__.rpartition(".")
        sources = [file]
    code_folder = Path(scripts.CODE)
    package_folder = code_folder.joinpath(*package.split("."))
    texts = {}
    for folder in (package_folder, *package_folder.parents):
        if folder == code_folder:
            break
        texts[str(folder / "__init__.py")] = ""
    for source in sources:
        texts[str(package_folder / source.name)] = source.read_text(encoding="utf-8")
    return texts


def _is_intact(folder: Path) -> bool:
    try:
        deploy.read_manifest(folder)
    except DeployError:
        return False
    return True


def _top_names(texts: Mapping[str, str]) -> list[str]:
    """Returns the entries at the top of an export. The scripts come first."""
    return list(dict.fromkeys(Path(name).parts[0] for name in texts))


def _is_export_link(path: Path) -> bool:
    """Returns whether `path` is a link that `publish` made, into `current` or `versions`."""
    if not path.is_symlink():
        return False
    target_parts = path.readlink().parts
    return bool(target_parts) and target_parts[0] in (CURRENT, VERSIONS)


def _refuse_to_overwrite_users_files(version: Version) -> None:
    """Raises if publishing would replace a file or folder that no export wrote.

    The entries at the top of an export are usually links. But in an export that was copied with its
    links resolved, they are plain files and folders. These may be replaced in two cases:

    - A folder, a script or the manifest, if our `undo.sh` lies beside it.
    - Any other file, if its first line is a comment that equals the first line of its replacement.
    """
    has_our_undo_script = _first_line(version.top / scripts.UNDO) == scripts.FIRST_LINE
    for name in (CURRENT, *_top_names(version.texts)):
        path = version.top / name
        if _is_export_link(path) or not os.path.lexists(path):
            continue
        if path.is_dir() or name in (*scripts.TEXTS, MANIFEST):
            is_from_export = has_our_undo_script
        else:
            first_line = version.texts.get(name, "").partition("\n")[0]
            is_from_export = first_line.startswith("#") and _first_line(path) == first_line
        if not is_from_export:
            raise TuneError(
                f"{path} is not from an export, and would be overwritten; give -o another folder"
            )


def _first_line(path: Path) -> str:
    if not path.is_file():
        return ""
    with path.open(errors="replace") as file:
        return file.readline(1000).rstrip("\n")


def _link_atomically(path: Path, target: Path) -> None:
    """Makes `path` a link in one step. A real folder at `path` is first moved into `versions/`."""
    if path.is_symlink() and path.readlink() == target:
        return
    aside = path.parent / VERSIONS / f"{path.name}-{uuid.uuid4().hex[:8]}"
    if path.is_dir() and not path.is_symlink():  # a rename cannot replace a folder with a link
        path.rename(aside)
    draft = aside.with_name(f".link-{aside.name}")
    draft.symlink_to(target)
    draft.replace(path)


@contextlib.contextmanager
def _as_tune_error(top: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise unwritable(top, error) from None
    except DeployError as error:
        raise TuneError(f"{error}\nThe export in {top} is unchanged.") from None
