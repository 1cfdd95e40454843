"""What runs when no row serves a shape: dispatch's last tier, and the baseline of every race."""

from collections.abc import Iterator, Sequence
from typing import Any

from tuner.backends.candidate import Candidate
from tuner.backends.family import Family, Role
from tuner.backends.space import Space
from tuner.devices import Device
from tuner.ops.problem import Problem
from tuner.values import next_power_of_two

ALTERNATIVES = 3


def default_candidates(
    problem: Problem, device: Device, families: Sequence[Family[Any]], space: Space
) -> Iterator[Candidate]:
    """Valid candidates in order of preference: the vendor's, then the best by estimate.

    Ranking at a power of two lets one compiled kernel serve many sizes.
    """
    bucket = problem.resized(next_power_of_two(problem.size))
    for role in (Role.DEFAULT, Role.TUNED):
        for family in (family for family in families if family.role is role):
            entries = family.rank(bucket, device, space, ALTERNATIVES).entries
            for entry in entries or family.rank(problem, device, space, ALTERNATIVES).entries:
                if not family.objection(problem, device, entry.candidate):
                    yield entry.candidate
