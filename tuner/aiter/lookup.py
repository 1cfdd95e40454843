"""AITER's own lookup, over the rows that it ships and ours as an export would add them."""

import functools
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

from tuner.aiter import formats
from tuner.aiter.formats import Format
from tuner.aiter.install import Install
from tuner.aiter.rows import format_of_kernel
from tuner.devices import folder_names
from tuner.kernels import registry
from tuner.ops.problem import Problem
from tuner.tables.lookup import Tables
from tuner.tables.policy import trusted_us
from tuner.tables.row import TAG, Row
from tuner.tables.store import DeviceKey, Kind
from tuner.values import StrEnum, next_power_of_two

# Their C++ chooses the kernel, in an order of its own and without a look at the type.
_CHOSEN_IN_CPP = (formats.ROWWISE, formats.BATCHED, formats.BF16_BATCHED)
_LARGEST_IN_CPP = 20480

Key = tuple[str, ...]


class AiterTier(StrEnum):
    OURS = "ours"
    SHIPPED = "shipped"
    SHADOWED = "shadowed"
    """A shipped row, which lookup reaches before one of ours."""
    DEFAULT = "default"
    NO_TABLE = "no table"


@dataclass(frozen=True)
class Probe:
    size: int
    row: Row | None
    is_ours: bool


@dataclass(frozen=True)
class Answer:
    format: Format | None
    probes: list[Probe]
    """In AITER's order. It stops at the first that has a row."""

    @property
    def row(self) -> Row | None:
        return next((probe.row for probe in self.probes if probe.row), None)

    @property
    def shadowed(self) -> Row | None:
        """The row of ours that would serve if the shipped one were not there."""
        own = next((probe.row for probe in self.probes if probe.is_ours), None)
        return None if own is self.row else own

    @property
    def tier(self) -> AiterTier:
        if not self.row:
            return AiterTier.DEFAULT if self.format else AiterTier.NO_TABLE
        if self.shadowed:
            return AiterTier.SHADOWED
        return AiterTier.OURS if any(p.is_ours for p in self.probes) else AiterTier.SHIPPED


def tried_sizes(format: Format, size: int, n: int, *, is_current: bool) -> list[int]:
    """The values of M, or of the token count, under which AITER looks for a kernel, in order."""
    power = next_power_of_two(size)
    if format is formats.MOE:
        if not is_current:
            return [min(max(power, 16), 1024)]
        return [131072, 32768] if size >= 131072 else [min(power, 32768)]
    if format not in _CHOSEN_IN_CPP:
        return sizes_in_python(size, n)
    padded = 16 if 1 < size <= 16 else power if size <= 16384 else max(size, _LARGEST_IN_CPP)
    return list(dict.fromkeys([size, padded]))


def sizes_in_python(size: int, n: int) -> list[int]:
    """The exact M of a GEMM, then a fine bucket and a coarse one."""
    step = 16 if size <= 256 else 32 if size <= 1024 else 64 if size <= 4096 else 128
    coarse = 8192 if size > 8192 and n > 4096 else next_power_of_two(size)
    return list(dict.fromkeys([size, -(-size // step) * step, coarse]))


class AiterTables:
    def __init__(self, install: Install, ours: Tables) -> None:
        self.install = install
        self.ours = ours
        self.device = ours.device
        self._shipped_by_device = functools.cache(self._read_install)
        self._shipped = functools.cache(self._read_shipped)
        self._own = functools.cache(self._read_own)

    def look_up(self, problem: Problem) -> Answer:
        format = formats.format_of(problem)
        if format is None:
            return Answer(None, [])
        key = self._key(format, problem)
        own, shipped = (
            rows(format, self.device.key).get(key, {}) for rows in (self._own, self._shipped)
        )
        sizes = self._tried(format, problem, problem.size)
        return Answer(format, [Probe(s, own.get(s) or shipped.get(s), s in own) for s in sizes])

    def buckets(self, problem: Problem, sizes: Iterable[int]) -> dict[int, int | None]:
        """Where a new row must stand to serve each size: not behind a row that exists.

        None for a size beyond the largest bucket.
        """
        format = formats.format_of(problem)
        if format is None:
            return {size: next_power_of_two(size) for size in sizes}
        key = self._key(format, problem)
        device = self.device.key
        taken = {
            *self._own(format, device).get(key, ()),
            *self._shipped(format, device).get(key, ()),
        }
        return {s: _bucket(s, self._tried(format, problem, s), taken, format) for s in sizes}

    def reachable(self, problem: Problem) -> Problem:
        """The problem, or its bucket if AITER never asks for this size."""
        format = formats.format_of(problem)
        tried = self._tried(format, problem, problem.size) if format else [problem.size]
        return problem if problem.size in tried else problem.resized(tried[0])

    def elsewhere(self, problem: Problem) -> list[str]:
        """Other devices that have rows of this series, if this one has none."""
        format = formats.format_of(problem)
        if format is None:
            return []
        key = self._key(format, problem)
        devices = {*self.ours.devices, *self._shipped_by_device(format)}
        found = [
            d for d in devices if key in self._shipped(format, d) or key in self._own(format, d)
        ]
        return [] if self.device.key in found else folder_names(found)

    def _tried(self, format: Format, problem: Problem, size: int) -> list[int]:
        n = getattr(problem, "N", 0)
        return tried_sizes(format, size, n, is_current=self.install.is_current)

    def _key(self, format: Format, problem: Problem) -> Key:
        ignored = [format.axis]
        if format in _CHOSEN_IN_CPP:
            ignored.append("q_dtype_w")
        if format is formats.MOE and self.install.is_current:
            ignored.append("act_type")  # its first try, with the activation, never matches
        cells = format.cells(problem, self.device.gfx)
        return tuple(text for name, text in cells.items() if name not in ignored)

    def _read_install(self, format: Format) -> dict[DeviceKey, list[Row]]:
        found = defaultdict(list)
        for row in self.install.shipped_rows(format):
            found[row.device_key].append(row)
        return dict(found)

    def _read_shipped(self, format: Format, device: DeviceKey) -> dict[Key, dict[int, Row]]:
        return self._index(format, self._shipped_by_device(format).get(device, []))

    def _read_own(self, format: Format, device: DeviceKey) -> dict[Key, dict[int, Row]]:
        rows = (
            row
            for kind in (Kind.MEASURED, Kind.EXPORTABLE)
            for row in self.ours.rows(format.problem_type.op, kind, device)
            if formats.format_of(row.problem) is format and trusted_us(row) and _runs(row, format)
        )
        return self._index(format, {row.identity: row for row in rows}.values())

    def _index(self, format: Format, rows: Iterable[Row]) -> dict[Key, dict[int, Row]]:
        """Of rows with one key, MoE takes the first and a C++ map the last."""
        index: dict[Key, dict[int, Row]] = defaultdict(dict)
        for row in reversed([*rows]) if format is formats.MOE else rows:
            is_foreign = row["aiter_fp8"] and format not in _CHOSEN_IN_CPP
            if row[TAG] != "flydsl_fallback" and not is_foreign:
                index[self._key(format, row.problem)][row.problem.size] = row
        return dict(index)


def _bucket(size: int, tried: list[int], taken: set[int], format: Format) -> int | None:
    if size == next_power_of_two(size) and size in tried:
        return size
    if format in _CHOSEN_IN_CPP and size > _LARGEST_IN_CPP and size not in taken:
        return None
    # A small size meets 16 before its own power of two.
    widest = 16 if 16 in tried else tried[-1]
    return next(s for s in tried if s in taken or s == widest)


def _runs(row: Row, format: Format) -> bool:
    """Whether AITER could run the kernel: one of its own, or a CK kernel of this family."""
    is_imported = bool(row["kernelId"]) or row["backend"] not in registry.BACKENDS
    return is_imported or format_of_kernel(row["kernelName"]) is format
