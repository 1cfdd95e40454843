"""Makes an overlay: a private folder that gives AITER other tables and modules than its own.

    overlays/<AITER and GPU>-<AITER's tables>-<our additions>/
        jit/                  AITER_JIT_DIR: links to the built modules
        tuned_fmoe.csv, ...   AITER_CONFIG_*: each table that has rows of ours, merged

The server and `--verify` run in an export's overlay. Tuning and every baseline run in an overlay
without our rows. No file of AITER's is changed, so its folder may be read-only.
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
    """Returns where overlays and modules go during tuning, or if an export is not writable."""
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
        """The modules that are built already, by name. The user's `AITER_JIT_DIR` comes first."""
        folders = filter(None, [self.root / "aiter/jit", self.environment.get("AITER_JIT_DIR")])
        files = (file for folder in folders for file in Path(folder).absolute().glob("*.so"))
        return {file.stem: file for file in files if file.exists()}


@dataclass(frozen=True)
class Overlay:
    """What one overlay adds to an AITER."""

    aiter: AiterSetup
    tables: Mapping[str, tuple[str, str]] = field(default_factory=dict)
    """The file name and the text of each merged table, by AITER's variable for it."""
    modules: Mapping[str, Path] = field(default_factory=dict)
    """The files of the modules that replace AITER's own, by name."""
    withheld: tuple[str, ...] = ()
    """The name prefixes of prebuilt modules that `create` skips. The caller may link them later."""

    def create(self, places: Sequence[Path]) -> dict[str, str]:
        """Makes the overlay in the first writable place, and returns the variables that select it.

        Raises:
            DeployError: If no place is writable.
        """
        build, shipped = _build_hash(self.aiter), _tables_hash(self.aiter)
        ours = digest(sorted(self.tables.items()), sorted(self.modules.items()), self.withheld)
        folder = self._make(places, f"overlays/{build}-{shipped[:8]}-{ours}")
        generated = _generated_from_tables(self.aiter.root)
        # Reuse the modules that AITER compiled from the same sources in other overlays. A module
        # that is generated from a table is reused only if AITER's tables were the same too.
        compiled = {
            file.stem: file
            for file in _compiled_files(places, build)
            if file.stem not in generated or f"-{shipped[:8]}-" in file.parents[1].name
        }
        stock = {
            name: file
            for name, file in self.aiter.stock_modules.items()
            if not name.startswith(self.withheld)
        }
        for file in (compiled | stock).values():
            link_module(folder / "jit", file)
        variables = {variable: str(folder / name) for variable, (name, _) in self.tables.items()}
        return variables | {"AITER_JIT_DIR": str(folder / "jit")}

    def _make(self, places: Sequence[Path], name: str) -> Path:
        def fill(draft: Path) -> None:
            (draft / "jit/build").mkdir(parents=True)
            for file_name, text in self.tables.values():
                (draft / file_name).write_text(text, encoding="utf-8")

        # AITER hands these paths to a shell without quotes.
        for folder in (place / name for place in places if _PLAIN_PATH.fullmatch(str(place))):
            with contextlib.suppress(OSError):
                if not folder.is_dir():
                    make_whole(folder, fill)
                if os.access(folder / "jit", os.W_OK) and self._holds_tables(folder):
                    _remove_dead_links(folder / "jit")
                    for file in self.modules.values():
                        link_module(folder / "jit", file)
                    return folder
        raise DeployError(
            f"cannot make AITER's overlay in {' or '.join(map(str, places))}; one of them must be "
            "writable, have free space, and have no space or quote in its path"
        )

    def _holds_tables(self, folder: Path) -> bool:
        """Returns whether the tables are intact. A power cut or a partial copy can spoil one."""
        tables = self.tables.values()
        return all((folder / name).read_bytes() == text.encode() for name, text in tables)


def link_module(jit: Path, file: Path) -> None:
    """Links a built module into an overlay that does not have it yet."""
    with contextlib.suppress(FileExistsError):
        (jit / file.name).symlink_to(file)


def _remove_dead_links(jit: Path) -> None:
    """Removes links whose target is gone.

    AITER would write its next build through such a link, into the folder that it names.
    """
    for link in jit.iterdir():
        if link.is_symlink() and not link.exists():
            link.unlink(missing_ok=True)


def _compiled_files(places: Sequence[Path], build: str) -> Iterator[Path]:
    for place in places:
        files = sorted(place.glob(f"overlays/{build}-*/jit/*.so"))
        yield from (file for file in files if not file.is_symlink())


def _build_hash(aiter: AiterSetup) -> str:
    """Returns a hash of what AITER compiles a module from, apart from its tables."""
    parts = ("csrc", "aiter/jit/core.py", "aiter/jit/optCompilerConfig.json", sources.CK_HEADERS)
    files = [
        (path, status.st_size, status.st_mtime_ns)
        for part in parts
        for path, status in sources.walk(sources.in_aiter(aiter.root, part))
    ]
    chosen = [aiter.environment.get(name) for name in ("AITER_JIT_DIR", "CK_DIR")]
    return digest(aiter.root, aiter.gpu, sources.torch_version(), chosen, files)


def _tables_hash(aiter: AiterSetup) -> str:
    """Returns a hash of all the tables that AITER loads without an export."""
    named = (paths for name, paths in aiter.environment.items() if name.startswith("AITER_CONFIG_"))
    own = sorted(Path(path) for paths in named for path in paths.split(os.pathsep))
    files = [*sorted((aiter.root / "aiter/configs").rglob("*.csv")), *own]
    return digest(*(file.read_bytes() for file in files if file.is_file()))


def _generated_from_tables(root: Path) -> set[str]:
    """Returns the names of the modules whose generators read a table."""
    modules = json.loads((root / "aiter/jit/optCompilerConfig.json").read_bytes())
    return {name for name, entry in modules.items() if "AITER_CONFIG" in str(entry)}
