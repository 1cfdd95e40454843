"""Makes an overlay: a private folder from which AITER loads tables and compiled modules.

    overlays/<hash of AITER and GPU>-<hash of AITER's tables>-<hash of our additions>/
        jit/                  AITER_JIT_DIR: links to the built modules
        tuned_fmoe.csv, ...   AITER_CONFIG_*: AITER's tables with our rows merged in

The server and `tune export --verify` run in an export's overlay. Tuning and baseline timing run in
an overlay without our rows. No file of AITER's is changed, so its folder may be read-only.
"""

import contextlib
import json
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from tuner.aiter.deploy import sources
from tuner.aiter.deploy.gpu import GpuModel
from tuner.export.deploy import DeployError, digest, make_whole

_PLAIN_PATH = re.compile(r"[\w@+=,./-]+")


def home_folder() -> Path:
    """Returns the user's folder for overlays and modules.

    Tuning uses this folder, and so does an export whose own folder is not writable.
    """
    return Path("~/.aiter/tune").expanduser()


@dataclass(frozen=True)
class AiterSetup:
    """One AITER, as a process with this environment sees it on this GPU."""

    root: Path
    """The folder that holds the `aiter` package."""
    gpu: GpuModel
    environment: Mapping[str, str]

    @property
    def stock_modules(self) -> dict[str, Path]:
        """The modules that AITER has already built, by name. A file in `AITER_JIT_DIR` wins."""
        folders = [self.root / "aiter/jit"]
        if users_folder := self.environment.get("AITER_JIT_DIR"):
            folders.append(Path(users_folder))
        modules = {}
        for folder in folders:
            for file in folder.absolute().glob("*.so"):
                if file.exists():  # it may be a dead link
                    modules[file.stem] = file
        return modules


@dataclass(frozen=True)
class Overlay:
    """What one overlay adds to an AITER."""

    aiter: AiterSetup
    tables: Mapping[str, tuple[str, str]] = field(default_factory=dict)
    """The file name and the text of each merged table, by AITER's variable for it."""
    modules: Mapping[str, Path] = field(default_factory=dict)
    """The files of the modules that we built to replace AITER's, by module name."""
    withheld: tuple[str, ...] = ()
    """The name prefixes of prebuilt modules that `create` skips. The caller may link them later."""

    def create(self, places: Sequence[Path]) -> dict[str, str]:
        """Makes the overlay in the first writable place, and returns the variables that select it.

        Raises:
            DeployError: If no place is writable.
        """
        build_hash = _build_hash(self.aiter)
        tables_hash = _tables_hash(self.aiter)[:8]
        additions_hash = digest(
            sorted(self.tables.items()), sorted(self.modules.items()), self.withheld
        )
        folder = self._make_folder(places, f"overlays/{build_hash}-{tables_hash}-{additions_hash}")

        # Reuse the modules that AITER compiled from the same sources in other overlays. A module
        # that is generated from a table is reused only if AITER's tables were the same too.
        generated = _generated_from_tables(self.aiter.root)
        reused = {}
        for file in _compiled_in_overlays(places, build_hash):
            other_overlay = file.parent.parent
            has_same_tables = f"-{tables_hash}-" in other_overlay.name
            if file.stem not in generated or has_same_tables:
                reused[file.stem] = file
        for name, file in self.aiter.stock_modules.items():
            if not name.startswith(self.withheld):
                reused[name] = file
        # Our own modules are linked already, and `link_module` does not replace a link.
        for file in reused.values():
            link_module(folder / "jit", file)

        variables = {variable: str(folder / name) for variable, (name, _) in self.tables.items()}
        return variables | {"AITER_JIT_DIR": str(folder / "jit")}

    def _make_folder(self, places: Sequence[Path], name: str) -> Path:
        """Returns the overlay `name` in the first usable place, with our tables and modules."""

        def fill(draft: Path) -> None:
            (draft / "jit/build").mkdir(parents=True)
            for file_name, text in self.tables.values():
                (draft / file_name).write_text(text, encoding="utf-8")

        for place in places:
            if not _PLAIN_PATH.fullmatch(str(place)):  # AITER gives the path to a shell unquoted
                continue
            folder = place / name
            with contextlib.suppress(OSError):
                if not folder.is_dir():
                    make_whole(folder, fill)
                if os.access(folder / "jit", os.W_OK) and self._has_intact_tables(folder):
                    _remove_dead_links(folder / "jit")
                    for file in self.modules.values():
                        link_module(folder / "jit", file)
                    return folder
        raise DeployError(
            f"cannot make AITER's overlay in {' or '.join(map(str, places))}; one of them must be "
            "writable, have free space, and have no space or quote in its path"
        )

    def _has_intact_tables(self, folder: Path) -> bool:
        """Returns whether the tables are intact. A power cut or a partial copy can spoil one."""
        tables = self.tables.values()
        return all((folder / name).read_bytes() == text.encode() for name, text in tables)


def link_module(jit: Path, file: Path) -> None:
    """Links a built module into an overlay's `jit` folder, unless the folder has that module."""
    with contextlib.suppress(FileExistsError):
        (jit / file.name).symlink_to(file)


def _remove_dead_links(jit: Path) -> None:
    """Removes links whose target is gone.

    AITER would rebuild such a module and write it through the link, outside the overlay.
    """
    for link in jit.iterdir():
        if link.is_symlink() and not link.exists():
            link.unlink(missing_ok=True)


def _compiled_in_overlays(places: Sequence[Path], build_hash: str) -> Iterator[Path]:
    """Yields the modules that AITER compiled while it ran in any overlay with this build hash."""
    for place in places:
        files = sorted(place.glob(f"overlays/{build_hash}-*/jit/*.so"))
        yield from (file for file in files if not file.is_symlink())


def _build_hash(aiter: AiterSetup) -> str:
    """Returns a hash of what AITER compiles a module from, apart from its tables."""
    parts = ("csrc", "aiter/jit/core.py", "aiter/jit/optCompilerConfig.json", sources.CK_HEADERS)
    files = []
    for part in parts:
        for path, status in sources.walk(sources.in_aiter(aiter.root, part)):
            files.append((path, status.st_size, status.st_mtime_ns))
    users_folders = [aiter.environment.get(name) for name in ("AITER_JIT_DIR", "CK_DIR")]
    return digest(aiter.root, aiter.gpu, sources.torch_version(), users_folders, files)


def _tables_hash(aiter: AiterSetup) -> str:
    """Returns a hash of all the tables that AITER loads without an export."""
    shipped_files = sorted((aiter.root / "aiter/configs").rglob("*.csv"))
    users_files = []
    for variable, paths in aiter.environment.items():
        if variable.startswith("AITER_CONFIG_"):
            users_files += [Path(path) for path in paths.split(os.pathsep)]
    files = shipped_files + sorted(users_files)
    return digest(*(file.read_bytes() for file in files if file.is_file()))


def _generated_from_tables(root: Path) -> set[str]:
    """Returns the names of the modules whose generators read a table."""
    modules = json.loads((root / "aiter/jit/optCompilerConfig.json").read_bytes())
    return {name for name, entry in modules.items() if "AITER_CONFIG" in str(entry)}
