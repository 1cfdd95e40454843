"""Makes an overlay: a private folder from which AITER loads tables and compiled modules.

    overlays/<hash of AITER and GPU>-<hash of AITER's tables>-<hash of our additions>/
        jit/                  AITER_JIT_DIR: links to the built modules
        tuned_fmoe.csv, ...   AITER_CONFIG_*: AITER's tables with our rows merged in

A module is one of the `.so` files that AITER compiles. The server and `tune export --verify` run in
an export's overlay, while tuning runs in an overlay without our rows. No file of AITER's is
changed, so its folder may be read-only.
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
from tuner.export.deploy import DeployError, create_atomically, digest

_PLAIN_PATH = re.compile(r"[\w@+=,./-]+")


def home_folder() -> Path:
    """Returns the user's folder for overlays and modules.

    Tuning uses this folder, and so does an export whose own folder is not writable.
    """
    return Path("~/.aiter/tune").expanduser()


@dataclass(frozen=True)
class AiterSetup:
    """Describes an installed AITER, with the GPU and the environment that it runs with."""

    root: Path
    """The folder that holds the `aiter` package."""
    gpu: GpuModel
    environment: Mapping[str, str]

    @property
    def stock_modules(self) -> dict[str, Path]:
        """The modules that AITER has already built outside any overlay, by name.

        A module in the user's `AITER_JIT_DIR` takes precedence over one in AITER's own folder.
        """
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
    """Stock modules whose names have one of these prefixes are not linked into the overlay. The
    caller can first check that such a module is complete, and then use `link_module`."""

    def create(self, base_folders: Sequence[Path]) -> dict[str, str]:
        """Makes the overlay, and returns the environment variables that make AITER use it.

        Raises:
            DeployError: If none of `base_folders` can hold the overlay. They are tried in order.
        """
        sources_hash = _sources_hash(self.aiter)
        tables_hash = _tables_hash(self.aiter)[:8]
        additions_hash = digest(
            sorted(self.tables.items()), sorted(self.modules.items()), self.withheld
        )
        overlay_name = f"overlays/{sources_hash}-{tables_hash}-{additions_hash}"
        folder = self._make_folder(base_folders, overlay_name)
        # `_make_folder` has linked our own modules. They stay, as `link_module` replaces no link.
        for file in self._reusable_modules(base_folders, sources_hash, tables_hash):
            link_module(folder / "jit", file)

        variables = {variable: str(folder / name) for variable, (name, _) in self.tables.items()}
        return variables | {"AITER_JIT_DIR": str(folder / "jit")}

    def _reusable_modules(
        self, base_folders: Sequence[Path], sources_hash: str, tables_hash: str
    ) -> list[Path]:
        """Returns the modules that AITER need not compile again in this overlay.

        They are the stock modules, and those that AITER compiled from the same sources in other
        overlays. Some modules are generated from a table, and another overlay's copy of one of
        those is reused only if AITER's tables were the same too.
        """
        generated = _generated_from_tables(self.aiter.root)
        file_by_module = {}
        for file in _compiled_in_overlays(base_folders, sources_hash):
            other_overlay = file.parent.parent
            has_same_tables = f"-{tables_hash}-" in other_overlay.name
            if file.stem not in generated or has_same_tables:
                file_by_module[file.stem] = file
        for module, file in self.aiter.stock_modules.items():
            if not module.startswith(self.withheld):
                file_by_module[module] = file
        return list(file_by_module.values())

    def _make_folder(self, base_folders: Sequence[Path], name: str) -> Path:
        """Returns the folder `name` under the first usable base, with our tables and modules."""

        def fill(draft: Path) -> None:
            (draft / "jit/build").mkdir(parents=True)
            for file_name, text in self.tables.values():
                (draft / file_name).write_text(text, encoding="utf-8")

        for base in base_folders:
            if not _PLAIN_PATH.fullmatch(str(base)):  # AITER gives the path to a shell unquoted
                continue
            folder = base / name
            with contextlib.suppress(OSError):
                if not folder.is_dir():
                    create_atomically(folder, fill)  # fills a draft, and then renames it
                if os.access(folder / "jit", os.W_OK) and self._has_intact_tables(folder):
                    _remove_dead_links(folder / "jit")
                    for file in self.modules.values():
                        link_module(folder / "jit", file)
                    return folder
        tried = " or ".join(map(str, base_folders))
        raise DeployError(
            f"cannot make AITER's overlay in {tried}; one of them must be "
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


def _compiled_in_overlays(base_folders: Sequence[Path], sources_hash: str) -> Iterator[Path]:
    """Yields the modules that AITER compiled while it ran in any overlay with these sources."""
    for base in base_folders:
        files = sorted(base.glob(f"overlays/{sources_hash}-*/jit/*.so"))
        yield from (file for file in files if not file.is_symlink())


def _sources_hash(aiter: AiterSetup) -> str:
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
    """Returns the names of the modules whose C++ is written by a script that reads a table."""
    modules = json.loads((root / "aiter/jit/optCompilerConfig.json").read_bytes())
    return {name for name, entry in modules.items() if "AITER_CONFIG" in str(entry)}
