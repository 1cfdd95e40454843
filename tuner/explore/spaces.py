"""Counts the candidates of a search space, and explains why a space is empty."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from tuner.devices import Device
from tuner.errors import TuneError
from tuner.kernels.family import Family, Role
from tuner.kernels.generated import GeneratedFamily, ValidPairs
from tuner.kernels.space import CK_AXES, TILE_AXES, Space, ck_name
from tuner.kernels.two_stage import TwoStageMoe
from tuner.ops.problem import Problem

Families = Sequence[Family[Any]]


class FamilySpace(NamedTuple):
    """What one generated family offers for a shape, or for one stage of it."""

    family: GeneratedFamily[Any]
    problem: Problem
    pairs: ValidPairs
    """Its `rejected` includes the kernels that do not fit the device."""


@dataclass
class SpaceSize:
    """Counts candidates, each of which is a kernel with a split."""

    valid: int = 0
    pruned: Counter[str] = field(default_factory=Counter)
    """How many candidates each rule pruned, in order. Each is counted under its first failure."""


def family_spaces(
    families: Families, problem: Any, device: Device, space: Space
) -> Iterator[FamilySpace]:
    """Yields the generated families' spaces. A MoE layer has one for each stage and `block_m`."""
    for family in families:
        if isinstance(family, GeneratedFamily):
            kernels, unfit = family.kernels(problem, device, space)
            pairs = family.valid_pairs(kernels, problem, device, space)
            yield FamilySpace(family, problem, _with_unfit(pairs, unfit))
        elif isinstance(family, TwoStageMoe):
            for number in (1, 2):
                kernels, unfit = family.stages.kernels(
                    problem.stage_problem(number, 1), device, space
                )
                for block_m in np.unique(kernels.block_m).tolist() or [1]:
                    stage = problem.stage_problem(number, block_m)
                    own = kernels[kernels.block_m == block_m]
                    pairs = family.stages.valid_pairs(own, stage, device, space)
                    yield FamilySpace(family.stages, stage, _with_unfit(pairs, unfit))
                    unfit = Counter()  # these count once for the stage


def _with_unfit(pairs: ValidPairs, unfit: Counter[str]) -> ValidPairs:
    """Adds the kernels that do not fit the device to `rejected`, once for each split."""
    as_pairs = Counter({rule: count * len(pairs.splits) for rule, count in unfit.items()})
    return pairs._replace(rejected=as_pairs + pairs.rejected)


def space_size(families: Families, problem: Problem, device: Device, space: Space) -> SpaceSize:
    """Counts the valid and the pruned candidates that the families have for a shape."""
    size = SpaceSize()
    for _, _, pairs in family_spaces(families, problem, device, space):
        size.valid += pairs.count_valid
        size.pruned += pairs.rejected
    return size


def known_axes(families: Families) -> set[str]:
    """Returns the axes that narrow or widen the search of at least one of the families."""
    known = {axis for family in families for axis in family.axis_names()}
    # A GEMM family takes every tile flag and `--splitK`, even if it derives or fixes those values.
    if "block_k" in known:
        known |= {*TILE_AXES.values(), CK_AXES["splitK"]}
    return known


def require_known_axes(families: Families, space: Space) -> None:
    """Raises `TuneError` if the space sets an axis that none of the families has."""
    known = known_axes(families)
    if unknown := [axis for axis in space.axes if axis not in known]:
        listed = ", ".join(sorted(map(ck_name, known)))
        raise TuneError(
            f"no family has the axis '{ck_name(unknown[0])}'",
            code="unknown axis",
            remedy=f"use {listed}",
        )


def has_candidates(families: Families, problem: Problem, device: Device, space: Space) -> bool:
    """Whether the space holds any kernel for the shape, apart from the library's default."""
    tuned = [family for family in families if family.role is Role.TUNED]
    if space.axes:  # a library's own kernels have no axes, and so are not what the user asked for
        tuned = [family for family in tuned if family.axis_names()]
    return any(family.rank(problem, device, space, 1).entries for family in tuned)


def empty_space(families: Families, problem: Problem, device: Device, space: Space) -> TuneError:
    """Returns the error for a narrowed space that is empty. It suggests the nearest candidate."""
    cause = _why_empty(families, problem, device, space)
    nearest = _nearest_candidate(families, problem, device, space) if space.axes else ""
    remedy = f"the nearest valid one is {nearest}" if nearest else "--list shows names that run it"
    return TuneError(
        f"the space has no valid candidate for {problem}: {cause}",
        code="empty space",
        remedy=remedy,
    )


def _why_empty(families: Families, problem: Problem, device: Device, space: Space) -> str:
    """Returns why the space is empty, which is usually the rule that pruned its last candidates.

    Unless the space names kernels, only the first backend that has axes is considered.
    """
    if not space.kernels:
        backend = next((family.backend for family in families if family.axis_names()), None)
        families = [family for family in families if family.backend == backend]
    offered = [each.pairs for each in family_spaces(families, problem, device, space)]
    if any(pairs.count_valid for pairs in offered):
        return "a layer needs a valid kernel for each stage, and both must have the same MPerBlock"
    last_rules = (next(reversed(pairs.rejected)) for pairs in offered if pairs.rejected)
    return next(last_rules, "no kernel has such a tile")


def _nearest_candidate(families: Families, problem: Problem, device: Device, space: Space) -> str:
    """Describes the valid candidate of the default space that is nearest to the user's axes."""
    offers = []
    usual = Space(kernels=space.kernels, deterministic=space.deterministic)
    for family, served, pairs in family_spaces(families, problem, device, usual):
        if not pairs.count_valid:
            continue
        k = pairs.as_grid()
        columns = k.columns | family.tile_axes(k, served)
        distances = np.broadcast_to(_distances(columns, space), len(k))
        places = np.flatnonzero(distances == distances.min())
        estimates = np.broadcast_to(family.estimate_us(k[places], served, device), len(places))
        place = places[estimates.argmin()]
        name = family.names(served).format(k[[place]].records()[0])
        sizes = [f"{ck_name(a)} {columns[a][place]}" for a in space.axes if a in columns]
        offers.append((distances[place], f"{name} ({', '.join(sizes)})" if sizes else name))
    return min(offers, key=lambda offer: offer[0])[1] if offers else ""


def _distances(columns: Mapping[str, Any], space: Space) -> Any:
    """Returns how far each kernel is from the space, summed over the axes.

    A factor of two in a size counts as 1, and so does any mismatch on another kind of axis.
    """
    total: Any = 0
    for axis, asked in space.axes.items():
        if axis not in columns:
            total = total + np.inf if axis in TILE_AXES.values() else total
        elif all(isinstance(value, int) and value for value in asked) and columns[axis].all():
            total = total + np.abs(np.log2(columns[axis][:, None] / np.array(asked))).min(axis=1)
        else:
            total = total + ~np.isin(columns[axis], asked)
    return total
