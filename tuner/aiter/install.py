"""A checkout or an install of AITER on disk. It is only ever read, and never imported."""

import functools
from dataclasses import dataclass
from pathlib import Path

from tuner.aiter.formats import Format
from tuner.errors import TuneError
from tuner.files import read_text
from tuner.tables import sources
from tuner.tables.row import Row


@dataclass(frozen=True)
class Install:
    root: Path
    """Holds the `aiter` package: a checkout, or a `site-packages` folder."""

    @classmethod
    def at(cls, folder: Path) -> "Install":
        """From the folder that holds the package, or from the package itself."""
        for root in (folder.resolve(), folder.resolve().parent):
            if folder.is_dir() and (root / "aiter/jit/core.py").is_file():
                return cls(root)
        raise TuneError(
            f"{folder} holds no AITER (there is no aiter/jit/core.py); give --aiter a checkout, "
            "or the folder that `pip show amd-aiter` names"
        )

    @property
    def package(self) -> Path:
        return self.root / "aiter"

    @property
    def csrc(self) -> Path:
        """A wheel keeps its C++ sources in a package of their own."""
        installed = self.root / "aiter_meta/csrc"
        return installed if installed.is_dir() else self.root / "csrc"

    @functools.cached_property
    def is_current(self) -> bool:
        """Whether tables are keyed by gfx as well as cu_num. Releases up to 0.1.7 are not."""
        core = read_text(self.package / "jit/core.py")
        return '"gfx"' in core or "'gfx'" in core

    def table_files(self, format: Format) -> list[Path]:
        """What AITER loads when the family's variable is not set, the main file first."""
        configs = self.package / "configs"
        models = sorted((configs / "model_configs").glob(f"*{format.stem}*.csv"))
        files = [configs / format.file_name, *(p for p in models if "untuned" not in p.name)]
        return [path for path in files if path.is_file()]

    def shipped_rows(self, format: Format) -> list[Row]:
        """In the order of the files and their lines, duplicates included."""
        tables = (sources.read_file(path, format=format) for path in self.table_files(format))
        return [row for table in tables for row in table.rows]
