"""Reads a checkout or an install of AITER on disk, without importing or changing it.

An `Install` tells the tuner and the export about one AITER: the tables that it loads, what its
release can do, and whether a row of ours could change its choice of kernel. A `Format` argument
says which of AITER's tuned tables is meant. `chosen()` and `installed()` find the user's AITER.
"""

import functools
import os
import re
import sys
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

from tuner import settings
from tuner.aiter import formats, probe
from tuner.aiter.capabilities import Capabilities, read_capabilities
from tuner.aiter.deploy.sources import source_hash
from tuner.aiter.deploy.tables import (
    KERNEL_CHOICE_COLUMNS,
    Key,
    Record,
    header_of,
    key_of,
    loaded_files,
    read_records,
    shipped_files,
)
from tuner.aiter.formats import Format, Order, Split
from tuner.aiter.rows import read_table
from tuner.devices import Device
from tuner.errors import TuneError
from tuner.export.deploy import DeployError, digest, without_export
from tuner.files import read_text
from tuner.ops.gemm import Gemm
from tuner.ops.moe import Moe
from tuner.ops.problem import Problem
from tuner.paths import aiter_root, aiter_sources
from tuner.tables.row import TAG, Row

_PACKAGE_MARKERS = ("configs", "jit/core.py")
_TESTED_RELEASES = ("34af2b3aa16e1ae1", "7d35e4d19aa54eb5")
"""The `Install.ops_hash` of 0.1.7 and of commit e4048607, on which the tests run."""


@dataclass(frozen=True)
class Install:
    """Gives the tables, sources and capabilities of one AITER on disk."""

    root: Path
    """The folder that holds the `aiter` package: a checkout, or `site-packages`."""

    @classmethod
    def at(cls, folder: Path) -> "Install":
        """Returns the AITER in a folder, which is the package itself or the folder above it."""
        for root in (folder.resolve(), folder.resolve().parent):
            has_package = any((root / "aiter" / part).exists() for part in _PACKAGE_MARKERS)
            if folder.is_dir() and has_package:
                return cls(root)
        raise TuneError(
            f"{folder} holds no AITER (no aiter/configs or aiter/jit); give --aiter a checkout, "
            "or the folder that `pip show amd-aiter` names"
        )

    def __reduce__(self) -> tuple[object, ...]:
        """Pickles only `root`, so that a process unpickles one object and fills its caches once."""
        return _shared_install, (self.root,)

    @property
    def package(self) -> Path:
        return self.root / "aiter"

    @property
    def csrc(self) -> Path:
        """The folder of AITER's C++ sources."""
        return aiter_sources(self.root) / "csrc"

    @property
    def hsa(self) -> Path:
        """The folder of AITER's assembly kernels."""
        return aiter_sources(self.root) / "hsa"

    @property
    def version(self) -> str:
        # The pattern matches `version = "0.1.7"` and `__version__ = "0.1.7"`.
        match = re.search(r"version_* = ['\"]([^'\"]+)", self.source("_version.py"))
        return match[1] if match else "a checkout"

    @functools.cached_property
    def capabilities(self) -> Capabilities:
        """What this AITER supports, as its sources and the headers of its tables show."""
        headers = []
        for format in formats.FORMATS:
            headers += [header_of(path) for path in self.table_files(format)]
        # Only new releases have a `gfx` column. An AITER without any table is assumed to be new.
        keys_by_gfx = not headers or any("gfx" in header for header in headers)
        enums = _text_or_empty(self.csrc / "include/aiter_enum.h")
        return read_capabilities(self.source, enums, keys_by_gfx=keys_by_gfx)

    @functools.cached_property
    def ops_hash(self) -> str:
        """A hash of AITER's Python modules that read the tables. It identifies a release."""
        return digest([source_hash(self.root, format.op.file) for format in formats.FORMATS])

    @property
    def is_tested(self) -> bool:
        return self.ops_hash in _TESTED_RELEASES

    @property
    def _needs_loader_probe(self) -> bool:
        """Whether to check that AITER's own loader can read our tables, before we rely on it.

        Only an untested release needs that check. A folder that holds only tables has no loader.
        """
        return not self.is_tested and bool(self.source("jit/core.py"))

    def notes(self) -> list[str]:
        """Returns a warning for the user if tune was not tested with this AITER."""
        if not self._needs_loader_probe:
            return []
        return [
            f"The AITER in {self.root} ({self.version}) is not one that tune was tested with, so "
            "each table is first tried on AITER's own loader."
        ]

    def why_table_is_unusable(self, format: Format) -> str | None:
        """Returns why this AITER would ignore or misread our rows of a table, or None."""
        if format not in self._table_faults:
            self._table_faults[format] = self._find_table_fault(format)
        return self._table_faults[format]

    @functools.cached_property
    def _table_faults(self) -> dict[Format, str | None]:
        """The cache of `why_table_is_unusable`."""
        return {}

    def _find_table_fault(self, format: Format) -> str | None:
        for path in self.table_files(format):
            if unknown := format.unknown_key_columns(header_of(path)):
                return (
                    f"the key of AITER's {path.name} has a column that we do not know, {unknown[0]}"
                )
        if not self._needs_loader_probe:
            return None
        return probe.why_loader_fails(
            self.root, format, self.columns(format), self.key_columns(format)
        )

    def key_columns(self, format: Format) -> list[str]:
        """Returns the names of the columns that tell one row of a table from another."""
        columns = self.columns(format)
        return [name for name in ("gfx", "cu_num", *format.shape_columns, TAG) if name in columns]

    def series_columns(self, format: Format) -> list[str]:
        """Returns the names of the columns that must match a call exactly, such as `N` and `K`.

        M or the token count is not among them, because the lookup also tries padded sizes.
        """
        unmatched = (format.axis, self.unmatched_column(format), TAG)
        return [name for name in self.key_columns(format) if name not in unmatched]

    def loaded_records(self, format: Format) -> dict[Key, Record]:
        """Returns the rows that AITER would load here if none of our exports were applied.

        The user's own `AITER_CONFIG_*` variables count. Each row is a dict of AITER's columns.
        """
        files = loaded_files(self.root, format.stem, format.variable, without_export(os.environ))
        try:
            return read_records(files, self.key_columns(format))
        except DeployError as error:
            raise TuneError(str(error)) from None

    def source_hashes(self, format: Format, gfx: str) -> dict[str, str]:
        """Returns the hash of each file or folder that decides how a table's rows run on a GPU."""
        return {name: source_hash(self.root, name) for name in format.sources(gfx)}

    def baseline_version(self, problem: Problem, device: Device) -> str:
        """Returns a hash that changes whenever AITER's default kernel for the shape may change.

        Our row stores the hash, so that we can tell when its baseline time is out of date. The hash
        covers the op's sources, without their comments, and the rows that AITER's lookup finds for
        the shape. A change to any other row or file does not affect it.
        """
        problem = problem.with_device_defaults(device)
        format = formats.format_of(problem)
        if not format:
            return ""
        key = (format, device.gfx)
        if key not in self._baseline_hashers:
            self._baseline_hashers[key] = _BaselineHasher(self, format, device.gfx)
        return self._baseline_hashers[key].version(problem, device)

    @functools.cached_property
    def _baseline_hashers(self) -> "dict[tuple[Format, str], _BaselineHasher]":
        """The cache of `baseline_version`, by table and `gfx`."""
        return {}

    def source(self, file: str) -> str:
        """Returns the text of a file in the package, or an empty text if there is no such file."""
        return _text_or_empty(self.package / file)

    def sizes_tried(self, format: Format, size: int, n: int) -> list[int]:
        """Returns the sizes at which AITER looks for a call's row, such as 70, 80 and 128.

        `size` is the call's M or token count, and `n` is a GEMM's N.
        """
        return formats.sizes_tried(
            format.order,
            size,
            n,
            looks_up_large_token_counts=self.capabilities.looks_up_large_token_counts,
        )

    def unmatched_column(self, format: Format) -> str:
        """Returns the key column that this AITER's lookup ignores, or an empty string.

        The rowwise GEMM's lookup ignores `q_dtype_w`. In some releases, MoE's ignores `act_type`.
        """
        if format is formats.MOE and not self.capabilities.ignores_activation:
            return ""
        return format.unmatched_column

    def columns(self, format: Format) -> list[str]:
        """Returns a table's columns as this AITER has them.

        They are read from the shipped files, because a table's columns differ between releases.
        """
        names = ["gfx"] if self.capabilities.keys_by_gfx else []
        shipped = [name for path in self.table_files(format) for name in header_of(path)]
        names += shipped or [name for name in format.columns if name != "gfx"]
        return list(dict.fromkeys(names))

    def honours_split(self, format: Format) -> bool:
        """Returns whether AITER passes a row's split-K count on to a CK kernel of this table."""
        if format.split is Split.IGNORED:
            return False
        sources = _entry_point_sources(self, format)
        if not sources:
            # Without the C++ to read, assume that only new releases pass the count on.
            is_new_release = self.capabilities.keys_by_gfx
            return is_new_release
        return any("splitk" in text for text in sources)

    def why_ignores_ck(self, problem: Problem, split_k: int = 1) -> str | None:
        """Returns why AITER would not run a row's CK kernels as the row says, or None."""
        if isinstance(problem, Moe):
            if (
                problem.is_microscaled
                and not problem.weight_first
                and self.capabilities.overrides_ck_on_mx
            ):
                return "this AITER runs FlyDSL in place of two CK stages on microscaled weights"
        elif split_k > 1:
            format = formats.format_of(problem)
            if not (format and self.honours_split(format)):
                return "this AITER would run its kernel without the split"
        return None

    def picks_by_name(self, format: Format) -> bool:
        """Returns whether AITER's Python passes the kernel's name to the CK module at each call.

        Otherwise the table's rows are compiled into the module, and the C++ chooses the kernel.
        """
        return any("kernelname" in text for text in _entry_point_sources(self, format))

    def table_files(self, format: Format) -> list[Path]:
        """Returns the table's shipped files, which AITER loads unless a variable names others."""
        return shipped_files(self.root, format.stem)

    def shipped_rows(self, format: Format) -> list[Row]:
        """Returns the shipped rows in the order of their files and lines, with any duplicates."""
        rows = []
        for path in self.table_files(format):
            rows += _cached_rows(path, format, path.stat().st_mtime_ns)
        return rows


class _BaselineHasher:
    """Computes `baseline_version` for one table and architecture, and reads the table only once."""

    def __init__(self, install: Install, format: Format, gfx: str) -> None:
        self._install, self._format = install, format
        self._series_columns = install.series_columns(format)
        self._sources_hash = digest(install.source_hashes(format, gfx))
        # Maps a series and a size, such as (GPU, N, K) and M, to the rows that AITER has for them.
        # Only a row's `KERNEL_CHOICE_COLUMNS` cells are kept, which are the cells that choose its
        # kernel.
        self._rows: dict[tuple[Key, str], list[Key]] = defaultdict(list)
        for record in install.loaded_records(format).values():
            series, size = key_of(record, self._series_columns), record.get(format.axis, "")
            self._rows[series, size].append(key_of(record, KERNEL_CHOICE_COLUMNS))

    def version(self, problem: Problem, device: Device) -> str:
        """Returns a hash of the op's sources and of the rows that AITER may use for the problem."""
        cells = self._format.cells(problem, device.gfx)
        device_cells = {"gfx": device.gfx, "cu_num": str(device.cu_num)}
        series = key_of(cells | device_cells, self._series_columns)
        sizes = self._install.sizes_tried(self._format, problem.size, getattr(problem, "N", 0))
        keys = [(series, str(size)) for size in sizes]
        hits = [self._rows[key] for key in keys if key in self._rows]
        # AITER looks most tables up in Python, which stops at its first hit. The tables that are
        # compiled into a module are looked up in C++, which may take the kernel from a later hit.
        used = hits if self._format.order is Order.CPP else hits[:1]
        return digest(self._sources_hash, used)[:12]


def why_not_exportable(
    problem: Problem, device: Device, install: Install | None = None
) -> str | None:
    """Returns why no exported row can change how AITER runs this shape, or None if a row can.

    Without `install`, only the causes that apply to every release are checked.
    """
    format = formats.format_of(problem.with_device_defaults(device))
    if device.architecture.vendor != "amd":
        return "AITER runs on AMD GPUs only"
    if format is None:
        return "AITER has no table for this op, type or layout"
    if install and (cause := install.why_table_is_unusable(format)):
        return f"{cause}; upgrade tune"
    if isinstance(problem, Moe):
        return _why_moe_not_exportable(problem, install.capabilities if install else None)
    assert isinstance(problem, Gemm)
    # Preshuffled int8 runs AITER's assembly kernels, which always add a bias.
    is_int8_assembly = problem.preshuffle and problem.dtype == "int8"
    if problem.bias and not (format.takes_bias or is_int8_assembly):
        return "AITER's op takes no bias, which a server adds afterwards; tune the shape without it"
    keys_by_result_type = "outdtype" in format.shape_columns
    if problem.out_dtype == "fp32" and not keys_by_result_type:
        return "AITER's op gives bf16 or fp16"
    is_preshuffled_16_bit = problem.preshuffle and problem.scale == "none"
    if is_preshuffled_16_bit and install and "bpreshuffle" not in install.columns(format):
        return "this AITER has no table for preshuffled 16-bit weights; upgrade it"
    return None


def _why_moe_not_exportable(p: Moe, can: Capabilities | None) -> str | None:
    if p.bias and not p.scheme.has_mxfp4_weights:
        return "AITER adds the experts' biases only on MXFP4 weights"
    if can and p.activation not in can.activations:
        return f"this AITER has no {p.activation}; upgrade it"
    # An AITER without `takes_mixed_mx_types` runs only one kind of microscaled layer: MXFP4
    # activations on MXFP4 weights, with no bias.
    is_plain_mxfp4 = p.scheme.has_mxfp4_activations and not p.bias
    if can and p.is_microscaled and not is_plain_mxfp4 and not can.takes_mixed_mx_types:
        return f"this AITER has no table for {p.dtype} on {p.weight_dtype} weights; upgrade it"
    return None


@functools.cache
def _shared_install(root: Path) -> Install:
    return Install(root)


def chosen() -> Install | None:
    """Returns a new `Install` for reading tables: that of `--aiter`, or else the installed AITER.

    Unlike `installed`, it accepts an `--aiter` folder that has AITER's tables but none of its code.
    """
    root = settings.current().aiter or aiter_root()
    return Install(root) if root else None


def installed() -> Install | None:
    """Returns the AITER that `import aiter` would load. `--aiter` redirects that import."""
    return _installed(settings.current().aiter, tuple(sys.path))


@functools.cache
def _installed(*_cache_key: object) -> Install | None:
    """Finds the installed AITER. Tuning asks often, so it searches only when the key changes."""
    root = aiter_root()
    return Install(root) if root else None


@functools.lru_cache(maxsize=256)
def _cached_rows(path: Path, format: Format, _changed_ns: int) -> list[Row]:
    """Reads a shipped table, for both the lookup and the ranking. `_changed_ns` keys the cache."""
    return read_table(path, format)


@functools.lru_cache(maxsize=64)
def _entry_point_sources(install: Install, format: Format) -> list[str]:
    """Returns the lower-cased text of the `.cu` files through which the op calls its CK module."""
    if not format.ck_folder:
        return []
    paths = (install.csrc / format.ck_folder).glob("*.cu")
    return [_text_or_empty(path).lower() for path in paths if not path.stem.endswith("_tune")]


def _text_or_empty(path: Path) -> str:
    return read_text(path) if path.is_file() else ""
