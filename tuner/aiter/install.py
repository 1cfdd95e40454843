"""A checkout or an install of AITER on disk. It is only ever read, and never imported."""

import functools
import re
import sys
import zlib
from dataclasses import dataclass
from pathlib import Path

from tuner import settings
from tuner.aiter import formats
from tuner.aiter.deploy.folders import digest
from tuner.aiter.deploy.tables import shipped_files
from tuner.aiter.formats import Format, Order, Split
from tuner.aiter.rows import read_table
from tuner.devices import Device
from tuner.errors import TuneError
from tuner.files import read_text
from tuner.ops.gemm import Gemm
from tuner.ops.moe import ACTIVATIONS, Moe
from tuner.ops.problem import Problem
from tuner.paths import aiter_root, aiter_sources
from tuner.tables.row import Row

_LANDMARKS = ("configs", "jit/core.py")


@dataclass(frozen=True, kw_only=True)
class Capabilities:
    """What differs between AITER's releases. The defaults describe that of August 2026."""

    keys_by_gfx: bool = True
    """Tables are keyed by gfx as well as cu_num."""
    has_token_tiers: bool = True
    """MoE has rows under 16 tokens and over 1,024."""
    ignores_activation: bool = True
    """MoE takes a layer's first row, whatever its activation."""
    drops_masked_slot: bool = True
    """With expert parallelism, MoE takes the last of the topk for a masked expert."""
    mixes_types: bool = True
    """MoE multiplies 16-bit and fp8 activations with weights that have a scale for each 32."""
    weights_first_in_one_stage: bool = True
    """One-stage MoE can apply the routing weights before the activation."""
    sorts_by_16_for_assembly: bool = True
    """Before a first stage in assembly, MoE takes a `block_m` of 16. Otherwise it makes that 32."""
    overrides_ck_on_mx: bool = True
    """Microscaled MoE runs FlyDSL's default where a row names two CK stages."""
    fp4_allocates: bool = True
    """The fp4 GEMM makes its own result."""
    activations: tuple[str, ...] = ("silu", "gelu", "swiglu", "situv2")


_SIGNS = {
    "has_token_tiers": ("fused_moe.py", "_PADDED_M_TIERS"),
    "ignores_activation": ("fused_moe.py", "_ACT_TYPE_DISABLED_KEY"),
    "drops_masked_slot": ("fused_moe.py", "int(is_ep)"),
    "mixes_types": ("fused_moe.py", "gate_mode"),
    "weights_first_in_one_stage": ("fused_moe.py", "fmoe_g1u1_tkw1"),
    "sorts_by_16_for_assembly": ("fused_moe.py", "tmpList = [16,"),
    "overrides_ck_on_mx": ("fused_moe.py", '"AITER_FLYDSL_FORCE", "1"'),
    "fp4_allocates": ("ops/gemm_op_a4w4.py", "out = torch.empty("),
}
"""The file and the text that show each capability."""


@dataclass(frozen=True)
class Install:
    """One AITER."""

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

    @property
    def hsa(self) -> Path:
        return aiter_sources(self.root) / "hsa"

    @property
    def version(self) -> str:
        found = re.search(r"version_* = ['\"]([^'\"]+)", self.source("_version.py"))
        return found[1] if found else "a checkout"

    @property
    def fingerprint(self) -> str:
        """The release and a hash of its tables, which decide what it runs."""
        files = (path for format in formats.FORMATS for path in self.table_files(format))
        tables = digest([zlib.crc32(path.read_bytes()) for path in files])
        return f"{self.version.removeprefix('a ')} {tables[:8]}"

    @functools.cached_property
    def can(self) -> Capabilities:
        """Where the sources are missing, the tables' headers tell old from new."""
        headers = [_header(path) for f in formats.FORMATS for path in self.table_files(f)]
        is_new = any("gfx" in header for header in headers) or not headers
        shown = {
            name: sign in text if (text := self.source(file)) else is_new
            for name, (file, sign) in _SIGNS.items()
        }
        header = self.csrc / "include/aiter_enum.h"
        members = read_text(header).lower() if header.is_file() else ""
        known = tuple(a for a in ACTIVATIONS if re.search(rf"\b{a.replace('_', '')} *=", members))
        return Capabilities(
            keys_by_gfx=is_new, activations=known or Capabilities.activations, **shown
        )

    def source(self, file: str) -> str:
        """The text of a file in the package, or nothing."""
        return _text(self.package / file)

    def sizes_tried(self, format: Format, size: int, n: int) -> list[int]:
        return formats.sizes_tried(format.order, size, n, has_token_tiers=self.can.has_token_tiers)

    def unmatched_column(self, format: Format) -> str:
        is_matched = format.order is Order.TOKENS and not self.can.ignores_activation
        return "" if is_matched else format.unmatched_column

    def columns(self, format: Format) -> list[str]:
        """Those of the shipped tables, since layouts changed one table at a time."""
        names = [name for path in self.table_files(format) for name in _header(path)]
        names = names or list(format.columns[1:])
        return list(dict.fromkeys(["gfx", *names] if self.can.keys_by_gfx else names))

    def honours_split(self, format: Format) -> bool:
        """Whether a CK kernel of this table gets its row's split."""
        if format.split is Split.IGNORED:
            return False
        texts = _entry_points(self, format)
        return any("splitk" in text for text in texts) if texts else self.can.keys_by_gfx

    def why_ignores_ck(self, problem: Problem, split_k: int = 1) -> str | None:
        """Why a row that names CK's kernels would run something else, if it would."""
        if isinstance(problem, Moe):
            if problem.is_microscaled and not problem.weight_first and self.can.overrides_ck_on_mx:
                return "this AITER runs FlyDSL in place of two CK stages on microscaled weights"
        elif split_k > 1 and not ((f := formats.format_of(problem)) and self.honours_split(f)):
            return "this AITER would run its kernel without the split"
        return None

    def picks_by_name(self, format: Format) -> bool:
        """Whether a module takes its kernel's name at each call, or has the rows built in."""
        return any("kernelname" in text for text in _entry_points(self, format))

    def table_files(self, format: Format) -> list[Path]:
        """What AITER loads when the table's variable is not set, the main file first."""
        return shipped_files(self.root, format.stem)

    def shipped_rows(self, format: Format) -> list[Row]:
        """In the order of the files and their lines, duplicates included."""
        tables = (_rows(path, format, path.stat().st_mtime_ns) for path in self.table_files(format))
        return [row for table in tables for row in table]


def why_not_exportable(
    problem: Problem, device: Device, install: Install | None = None
) -> str | None:
    """Why no row can change how AITER runs this shape, if none can.

    Without `install`, the answer is for any release.
    """
    format = formats.format_of(problem.as_run(device))
    if device.architecture.vendor != "amd":
        return "AITER runs on AMD GPUs only"
    if format is None:
        return "AITER has no table for this op, type or layout"
    if isinstance(problem, Moe):
        return _why_not_layer(problem, install.can if install else None)
    assert isinstance(problem, Gemm)
    if problem.bias and not (format.takes_bias or (problem.preshuffle and problem.dtype == "int8")):
        return "AITER's op takes no bias, which a server adds afterwards; tune the shape without it"
    if problem.out_dtype == "fp32" and "outdtype" not in format.shape_columns:
        return "AITER's op gives bf16 or fp16"
    if (
        problem.preshuffle
        and problem.scale == "none"
        and install
        and "bpreshuffle" not in install.columns(format)
    ):
        return "this AITER has no table for preshuffled 16-bit weights; upgrade it"
    return None


def _why_not_layer(p: Moe, can: Capabilities | None) -> str | None:
    if p.bias and not p.scheme.has_mxfp4_weights:
        return "AITER adds the experts' biases only on MXFP4 weights"
    if can and p.activation not in can.activations:
        return f"this AITER has no {p.activation}; upgrade it"
    is_mixed = not p.scheme.has_mxfp4_activations
    if can and p.is_microscaled and (is_mixed or p.bias) and not can.mixes_types:
        return f"this AITER has no table for {p.dtype} on {p.weight_dtype} weights; upgrade it"
    return None


def installed() -> Install | None:
    """The AITER that `import aiter` would load."""
    return _installed(settings.current().aiter, tuple(sys.path))


@functools.cache
def _installed(*_: object) -> Install | None:
    """Takes what the answer depends on, since a race asks for each candidate."""
    return Install(root) if (root := aiter_root()) else None


@functools.lru_cache(maxsize=256)
def _rows(path: Path, format: Format, _changed_ns: int) -> list[Row]:
    """The lookup and the ranking both read every table."""
    return read_table(path, format)


@functools.lru_cache(maxsize=64)
def _entry_points(install: Install, format: Format) -> list[str]:
    """The C++ that takes a call of a table's CK module, in lower case."""
    sources = (install.csrc / format.ck_folder).glob("*.cu") if format.ck_folder else ()
    return [_text(path).lower() for path in sources if not path.stem.endswith("_tune")]


def _text(path: Path) -> str:
    return read_text(path) if path.is_file() else ""


def _header(path: Path) -> list[str]:
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        return [name.strip() for name in file.readline().split(",") if name.strip()]
