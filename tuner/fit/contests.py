"""Measured rows as contests: for one shape, which kernels ran, and what is known of their times."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from tuner.devices import ARCHITECTURES, Device, describe
from tuner.kernels import registry
from tuner.kernels.candidate import Candidate
from tuner.kernels.generated import GeneratedFamily
from tuner.ops.problem import Problem
from tuner.tables.row import Row


@dataclass(frozen=True)
class Contest:
    family: GeneratedFamily[Any]
    problem: Problem
    device: Device
    times_us: dict[Candidate, float]
    """One for a table's winner; many where the rows hold a whole sweep."""

    @property
    def winner(self) -> Candidate:
        return min(self.times_us, key=self.times_us.__getitem__)


def contests_of(rows: Iterable[Row]) -> list[Contest]:
    found: dict[tuple[GeneratedFamily[Any], Problem, Device], dict[Candidate, float]]
    found = defaultdict(dict)
    for row in rows:
        if row.time_us is None or row.gfx not in ARCHITECTURES:
            continue
        device = describe(row.gfx, row.cu_num)
        family = registry.find_family(row.problem, device, row.candidate)
        if isinstance(family, GeneratedFamily):
            found[family, row.problem, device][row.candidate] = row.time_us
    return [Contest(*key, times_us) for key, times_us in found.items()]
