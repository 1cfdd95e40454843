"""Measured rows as contests: for one shape, which kernels ran, and what is known of their times."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from tuner.backends import registry
from tuner.backends.candidate import Candidate
from tuner.backends.generated import GeneratedFamily
from tuner.devices import ARCHITECTURES, Device, describe
from tuner.ops.problem import Problem
from tuner.tables.row import Row


@dataclass(frozen=True)
class Contest:
    problem: Problem
    device: Device
    times_us: dict[Candidate, float]
    """One for a table's winner; many where the rows hold a whole sweep."""


def contests_by_family(rows: Iterable[Row]) -> dict[GeneratedFamily[Any], list[Contest]]:
    found: dict[GeneratedFamily[Any], dict[object, Contest]] = defaultdict(dict)
    for row in rows:
        if row.time_us is None or row.gfx not in ARCHITECTURES:
            continue
        device = describe(row.gfx, row.cu_num)
        family = registry.find_family(row.problem, device, row.candidate)
        if isinstance(family, GeneratedFamily):
            contest = Contest(row.problem, device, {})
            found[family].setdefault((device, row.problem), contest).times_us[row.candidate] = (
                row.time_us
            )
    return {family: list(contests.values()) for family, contests in found.items()}
