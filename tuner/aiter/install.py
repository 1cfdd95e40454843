"""A checkout or an install of AITER on disk. It is only ever read, and never imported."""

import functools
import re
from dataclasses import dataclass
from pathlib import Path

from tuner.aiter.formats import A4W4, BF16, FORMATS, ROWWISE, Format, Split
from tuner.aiter.rows import read_table
from tuner.errors import TuneError
from tuner.files import read_text
from tuner.paths import aiter_root, aiter_sources
from tuner.tables.row import Row

_LANDMARKS = ("configs", "jit/core.py")
_LATER_COLUMNS = ("gfx", "libtype", "q_dtype_w", "xbf16", "flat", "_tag")
_OLD_BF16_KEY = ("M", "N", "K", "bias", "dtype", "outdtype", "scaleAB", "cu_num")


@dataclass(frozen=True)
class Install:
    root: Path
    """Holds the `aiter` package: a checkout, or a `site-packages` folder."""

    @classmethod
    def at(cls, folder: Path) -> "Install":
        """From the folder that holds the package, or from the package itself."""
        for root in (folder.resolve(), folder.resolve().parent):
            if folder.is_dir() and any((root / "aiter" / part).exists() for part in _LANDMARKS):
                return cls(root)
        raise TuneError(
            f"{folder} holds no AITER (no aiter/configs or aiter/jit); give --aiter a checkout, "
            "or the folder that `pip show amd-aiter` names"
        )

    @property
    def package(self) -> Path:
        return self.root / "aiter"

    @property
    def csrc(self) -> Path:
        return aiter_sources(self.root) / "csrc"

    @functools.cached_property
    def is_current(self) -> bool:
        """Whether tables are keyed by gfx as well as cu_num. Releases up to 0.1.7 are not."""
        headers = [_header(path) for format in FORMATS for path in self.table_files(format)]
        if headers:
            return any("gfx" in header for header in headers)
        core = self.package / "jit/core.py"
        return not core.is_file() or bool(re.search("[\"']gfx[\"']", read_text(core)))

    def columns(self, format: Format) -> list[str]:
        """Those of the shipped tables, since layouts changed one family at a time."""
        names = dict.fromkeys(name for path in self.table_files(format) for name in _header(path))
        if names:
            return list({"gfx": None} | names if self.is_current else names)
        if self.is_current:
            return list(format.columns)
        if format is BF16:
            return [*_OLD_BF16_KEY, *format.result_columns]
        kept = {*format.shape_columns} if format is not ROWWISE else set()
        return [name for name in format.columns if name not in _LATER_COLUMNS or name in kept]

    def honours_split(self, format: Format) -> bool:
        """Whether a CK kernel of this family gets its row's split."""
        if format.split is Split.IGNORED:
            return False
        entries = self.csrc.glob(f"{format.source_folder}/*.cu")
        sources = [read_text(path) for path in entries if not path.stem.endswith("_tune")]
        if not sources:
            return self.is_current or format in (ROWWISE, A4W4)
        return any("splitk" in source.lower() for source in sources)

    def table_files(self, format: Format) -> list[Path]:
        """What AITER loads when the family's variable is not set, the main file first."""
        configs = self.package / "configs"
        models = sorted((configs / "model_configs").glob(f"*{format.stem}*.csv"))
        files = [configs / format.file_name, *(p for p in models if "untuned" not in p.name)]
        return [path for path in files if path.is_file()]

    def shipped_rows(self, format: Format) -> list[Row]:
        """In the order of the files and their lines, duplicates included."""
        return [row for path in self.table_files(format) for row in read_table(path, format)]


def installed() -> Install | None:
    """The AITER that `import aiter` would load."""
    return Install(root) if (root := aiter_root()) else None


def _header(path: Path) -> list[str]:
    line = read_text(path).partition("\n")[0]
    return [name.strip() for name in line.split(",") if name.strip()]
