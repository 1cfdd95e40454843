"""Counts the candidates of a search space, and explains why a space is empty.

A space is the set of kernels that a search may try. The user narrows it by giving values for an
axis, which here means a kernel parameter such as `block_m` (`--MPerBlock`).

Only a generated family, which compiles its kernels from a template, has a space to count. Its rules
prune the space in two steps. First they drop the kernels that do not fit the device. Then each
kernel is paired with each count of K splits, and they drop the pairs that cannot run the shape.
"""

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
    """One generated family's candidates for a shape, or for one stage (GEMM) of a MoE layer."""

    family: GeneratedFamily[Any]
    problem: Problem
    pairs: ValidPairs
    """The candidates, as pairs of a kernel and a split. `pairs.rejected` counts both steps of
    pruning."""


@dataclass
class SpaceSize:
    """Counts candidates, each of which is a kernel with a split."""

    valid: int = 0
    pruned: Counter[str] = field(default_factory=Counter)
    """How many candidates each rule pruned. A candidate counts under the first rule it fails."""


class _Suggestion(NamedTuple):
    distance: float
    text: str


def family_spaces(
    families: Families, problem: Any, device: Device, space: Space
) -> Iterator[FamilySpace]:
    """Yields the generated families' spaces. A MoE layer has one for each stage and `block_m`."""
    for family in families:
        if isinstance(family, GeneratedFamily):
            kernels, device_rejections = family.kernels(problem, device, space)
            pairs = family.valid_pairs(kernels, problem, device, space)
            yield FamilySpace(family, problem, _add_rejections(pairs, device_rejections))
        elif isinstance(family, TwoStageMoe):
            for stage_number in (1, 2):
                yield from _stage_spaces(family.stages, problem, stage_number, device, space)


def _stage_spaces(
    family: GeneratedFamily[Any], layer: Any, stage_number: int, device: Device, space: Space
) -> Iterator[FamilySpace]:
    """Yields the spaces of one MoE stage, with a separate space for each `block_m`.

    The tokens are sorted into blocks of `block_m` rows before the stage runs. So `block_m` is part
    of a stage's problem, and each value needs a problem of its own.
    """
    # Listing the kernels does not read the problem's `block_m`, so any value will do.
    placeholder = layer.stage_problem(stage_number, block_m=1)
    kernels, device_rejections = family.kernels(placeholder, device, space)
    # A stage without kernels still yields one space, so that its rejections are counted.
    for block_m in np.unique(kernels.block_m).tolist() or [1]:
        stage = layer.stage_problem(stage_number, block_m)
        pairs = family.valid_pairs(kernels[kernels.block_m == block_m], stage, device, space)
        yield FamilySpace(family, stage, _add_rejections(pairs, device_rejections))
        device_rejections = Counter()  # report these counts once, and not for each `block_m`


def _add_rejections(pairs: ValidPairs, device_rejections: Counter[str]) -> ValidPairs:
    """Adds each rule's count of the kernels that do not fit the device to `pairs.rejected`."""
    # `rejected` counts pairs, so each kernel counts once for every split.
    splits = len(pairs.splits)
    as_pairs = Counter({rule: count * splits for rule, count in device_rejections.items()})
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
    # A `block_k` axis marks a GEMM family. Such a family takes every tile flag and `--splitK`, even
    # if it derives or fixes those values.
    if "block_k" in known:
        known |= {*TILE_AXES.values(), CK_AXES["splitK"]}
    return known


def require_known_axes(families: Families, space: Space) -> None:
    """Raises `TuneError` if the space sets an axis that none of the families has."""
    known = known_axes(families)
    unknown = [axis for axis in space.axes if axis not in known]
    if unknown:
        listed = ", ".join(sorted(map(ck_name, known)))
        raise TuneError(
            f"no family has the axis '{ck_name(unknown[0])}'",
            code="unknown axis",
            remedy=f"use {listed}",
        )


def has_candidates(families: Families, problem: Problem, device: Device, space: Space) -> bool:
    """Whether the space holds any kernel for the shape, apart from the library's default."""
    tuned = [family for family in families if family.role is Role.TUNED]  # those that are searched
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
    all_pairs = [pairs for _, _, pairs in family_spaces(families, problem, device, space)]
    # If there are valid kernels and yet no candidate, they are MoE stages that cannot be paired.
    if any(pairs.count_valid for pairs in all_pairs):
        return "a layer needs a valid kernel for each stage, and both must have the same MPerBlock"
    for pairs in all_pairs:
        if pairs.rejected:
            return list(pairs.rejected)[-1]  # the rules are in the order in which they pruned
    return "no kernel has such a tile"


def _nearest_candidate(families: Families, problem: Problem, device: Device, space: Space) -> str:
    """Describes the valid candidate of the default space that is nearest to the user's axes.

    The text is the kernel's name with its values on those axes, as in `NAME (MPerBlock 64)`. It is
    empty if the default space has no valid candidate either.
    """
    without_axes = Space(kernels=space.kernels, deterministic=space.deterministic)
    suggestions = [
        _nearest_in(family_space, device, space)
        for family_space in family_spaces(families, problem, device, without_axes)
        if family_space.pairs.count_valid
    ]
    if not suggestions:
        return ""
    return min(suggestions, key=lambda suggestion: suggestion.distance).text


def _nearest_in(family_space: FamilySpace, device: Device, asked: Space) -> _Suggestion:
    """Returns the one family's candidate that is nearest to the axes of `asked`."""
    family, problem, pairs = family_space
    candidates = pairs.as_grid()  # this has a numpy column for each parameter
    # `tile_axes` adds the tile sizes that the family derives from its other parameters.
    columns = candidates.columns | family.tile_axes(candidates, problem)
    # `_distances` and `estimate_us` may return a single number that applies to every candidate.
    distances = np.broadcast_to(_distances(columns, asked), len(candidates))
    # Of the candidates that are equally near, take the one with the best estimated time.
    nearest = np.flatnonzero(distances == distances.min())
    estimates_us = family.estimate_us(candidates[nearest], problem, device)
    best = nearest[np.broadcast_to(estimates_us, len(nearest)).argmin()]
    (parameters,) = candidates[[best]].records()
    name = family.names(problem).format(parameters)
    sizes = [f"{ck_name(axis)} {columns[axis][best]}" for axis in asked.axes if axis in columns]
    return _Suggestion(distances[best], f"{name} ({', '.join(sizes)})" if sizes else name)


def _distances(columns: Mapping[str, Any], space: Space) -> Any:
    """Returns how far each kernel is from the values that the user asked for, summed over the axes.

    On an axis of sizes, each factor of two counts as 1: a `block_m` of 256 is 2 away from
    `--MPerBlock 32,64`. On any other axis, a value that was not asked for counts as 1.
    """
    total: Any = 0
    for axis, asked in space.axes.items():
        if axis not in columns:
            if axis in TILE_AXES.values():  # these kernels cannot have the tile that was asked for
                total = total + np.inf
            continue
        column = columns[axis]
        # Only non-zero integers can be compared by their ratio.
        asks_for_sizes = all(isinstance(value, int) and value != 0 for value in asked)
        if asks_for_sizes and column.all():
            ratios = column[:, None] / np.array(asked)  # a row for each kernel
            total = total + np.abs(np.log2(ratios)).min(axis=1)
        else:
            total = total + np.where(np.isin(column, asked), 0, 1)
    return total
