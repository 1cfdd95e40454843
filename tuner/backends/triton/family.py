"""What every Triton family shares."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from tuner.backends.triton import amd, recipe
from tuner.devices import Device
from tuner.kernels.candidate import Candidate
from tuner.kernels.family import P, Ranked, Ranking
from tuner.kernels.generated import GeneratedFamily
from tuner.kernels.grid import Grid
from tuner.kernels.space import Axes, Space


class NeedsTriton:
    """Without Triton a family cannot race, though its rows stay valid and their builds run."""

    def why_unavailable(self, *, named: bool = False) -> str | None:
        return recipe.why_unavailable()


class MatrixFamily(NeedsTriton, GeneratedFamily[P]):
    """A family whose kernels use the matrix instructions, and so take AMD's options."""

    backend = "triton"

    def generate(self, axes: Axes, problem: P, device: Device) -> Grid:
        return amd.generate(axes, device)

    def estimate_us(self, k: Grid, problem: P, device: Device) -> Any:
        return super().estimate_us(k, problem, device) * amd.handicap(k, device)

    def rank(self, problem: P, device: Device, space: Space, limit: int | None) -> Ranking:
        ranking = super().rank(problem, device, space, limit)
        return replace(ranking, entries=_own_details(ranking.entries, device))

    def describe(self, problem: P, device: Device, candidates: Sequence[Candidate]) -> list[Ranked]:
        return _own_details(super().describe(problem, device, candidates), device)


def _own_details(entries: list[Ranked], device: Device) -> list[Ranked]:
    """On NVIDIA, AMD's options are all the same, and would make every two kernels look alike."""
    if device.is_amd:
        return entries
    return [entry._replace(details=entry.details[: -len(amd.UNSET)]) for entry in entries]
