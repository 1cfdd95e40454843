"""Compares two devices. Their times are not comparable, so nothing here is a regression."""

import re
import statistics
from collections.abc import Iterable
from dataclasses import dataclass

from tuner.devices import ARCHITECTURES, describe
from tuner.tables.policy import best_rows, trusted_us
from tuner.tables.row import Row

# Threads, then M, N and K in CK's classic names; M, N and K elsewhere. A block-scale name
# starts with the size of its scale blocks, which is no tile.
_TILE = re.compile(r"(?<![0-9x])(?!1x128x128_)(?:\d+x)?(\d+x\d+x\d+)(?![0-9x])")


@dataclass(frozen=True, slots=True)
class Side:
    row: Row
    tile: str
    """M x N x K of each stage; the backend, where the kernel's name does not say."""
    roofline_share: float | None


@dataclass(frozen=True)
class Across:
    pairs: list[tuple[Side | None, Side | None]]
    """One for every shape that either device has."""

    @property
    def shared(self) -> list[tuple[Side, Side]]:
        return [(first, second) for first, second in self.pairs if first and second]

    def only(self, side: int) -> int:
        return sum(pair[1 - side] is None for pair in self.pairs)

    @property
    def same_tiles(self) -> int:
        return sum(first.tile == second.tile for first, second in self.shared)

    def median_share(self, side: int) -> float | None:
        """Over the shapes that both have."""
        shares = [share for pair in self.shared if (share := pair[side].roofline_share)]
        return statistics.median(shares) if shares else None


def across(first: Iterable[Row], second: Iterable[Row]) -> Across:
    """Each argument holds the rows of one device."""
    tiles: dict[str, str] = {}
    left, right = (
        {identity[2:]: _side(row, tiles) for identity, row in best_rows(rows).items()}
        for rows in (first, second)
    )
    return Across([(left.get(shape), right.get(shape)) for shape in sorted(left | right)])


def roofline_share(row: Row) -> float | None:
    """The least time at datasheet rates over the row's time. None for a GPU that we do not know."""
    known = row.gfx in ARCHITECTURES and row.problem.dtype in ARCHITECTURES[row.gfx].flops_per_clock
    time_us = trusted_us(row)
    if not (known and time_us):
        return None
    return row.problem.roofline_us(describe(row.gfx, row.cu_num, row["card"])) / time_us


def _side(row: Row, tiles: dict[str, str]) -> Side:
    kernel = row["kernelName"]
    if kernel not in tiles:
        found = (_TILE.search(stage) for stage in kernel.split("+"))
        tiles[kernel] = "+".join(match[1] for match in found if match)
    return Side(row, tiles[kernel] or row["backend"], roofline_share(row))
