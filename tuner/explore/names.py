"""Finds the kernel that a user means by a name, or the valid kernel nearest to a wrong name.

It covers generated kernels: those that `tune` compiles from a template, whose names spell out their
parameters. A MoE layer runs two such kernels, one for each of its GEMMs (stages). The layer's name
is `FIRST+SECOND`, and `JOINT` is that plus sign.
"""

import dataclasses
import difflib
import heapq
import operator
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from tuner.build.recipe import Recipe
from tuner.devices import Device
from tuner.errors import TuneError
from tuner.explore.spaces import family_spaces
from tuner.kernels import registry
from tuner.kernels.candidate import JOINT, Candidate
from tuner.kernels.generated import GeneratedFamily
from tuner.kernels.space import Space, ck_name
from tuner.kernels.two_stage import TwoStageMoe
from tuner.ops.moe import MoeStage
from tuner.ops.problem import Problem

MAX_NAME_LENGTH = 500
# difflib takes a millisecond for a pair of names, so it compares only a shortlist this long.
SHORTLIST = 40
_WORDS_AND_NUMBERS = re.compile(r"[0-9]+|[a-z]+")


class GeneratedKernel(NamedTuple):
    """A kernel that `tune` generates, with the problem that it runs: a shape, or a MoE stage."""

    family: GeneratedFamily[Any]
    problem: Problem
    candidate: Candidate

    def recipe(self, device: Device) -> Recipe:
        """Returns the recipe of the GEMM kernel itself, without helpers such as a reduction."""
        return self.family.recipes(self.problem, device, self.candidate)[0]


def generated_kernels(
    problem: Problem, device: Device, name: str, split_k: int = 1
) -> list[GeneratedKernel]:
    """Returns the kernel that a name stands for, or both stages if it names a MoE layer.

    The kernels may be invalid for the shape. The list is empty if no generated family has the name.
    """
    kernels = []
    for part in name.split(JOINT):
        kernel = _generated_kernel(problem, device, part)
        if kernel is None:
            return []
        kernels.append(kernel)
    first, last = kernels[0].problem, kernels[-1].problem
    if isinstance(first, MoeStage) and isinstance(last, MoeStage):
        # One sort serves both stages, so stage 2 must run at the `block_m` of stage 1.
        kernels[-1] = kernels[-1]._replace(problem=dataclasses.replace(last, block_m=first.block_m))
    # In a MoE layer, `split_k` applies only to the first stage.
    split_candidate = kernels[0].candidate._replace(split_k=split_k)
    kernels[0] = kernels[0]._replace(candidate=split_candidate)
    return kernels


def tiles_of(problem: Problem, device: Device, name: str) -> list[dict[str, int]]:
    """Returns the tile of each kernel in `name`, keyed by CK's names such as `MPerBlock`."""
    tiles = []
    for family, kernel_problem, candidate in generated_kernels(problem, device, name):
        with np.errstate(divide="ignore"):  # a mistyped name may have a size of 0
            sizes = family.tile_axes(family.grid_of(kernel_problem, [candidate]), kernel_problem)
        tiles.append({ck_name(axis): int(size[0]) for axis, size in sizes.items()})
    return tiles


def unknown_kernel(problem: Problem, device: Device, name: str) -> TuneError:
    """Returns the error for a name that no family has. It suggests the nearest valid name."""
    nearest = nearest_valid_name(problem, device, name)
    remedy = (
        f"the nearest valid one is {nearest}" if nearest else "--list shows this shape's kernels"
    )
    message = f"'{name[:MAX_NAME_LENGTH]}' is not a kernel for {problem}"
    return TuneError(message, code="unknown kernel", remedy=remedy)


def invalid_kernel(problem: Problem, device: Device, candidate: Candidate, why: str) -> TuneError:
    """Returns the error for a kernel that breaks a rule. It suggests the nearest valid name."""
    nearest = nearest_valid_name(problem, device, candidate.kernel)
    if not nearest:
        remedy = "no generated kernel can run this shape"
    elif nearest != candidate.kernel:
        remedy = f"the nearest valid one is {nearest}"
    elif candidate.split_k > 1:  # the kernel itself is valid, so its split is at fault
        remedy = "it can with --splitK 1"
    else:  # a MoE stage that is valid alone does not fit the other stage
        remedy = "name two stages with the same MPerBlock"
    message = f"{candidate.kernel} cannot run {problem}, because {why}"
    return TuneError(message, code="invalid kernel", remedy=remedy)


def nearest_valid_name(problem: Problem, device: Device, name: str) -> str | None:
    """Returns the most similar name among the kernels of the default space that run the shape."""
    valid = list(_valid_names(problem, device))
    if not valid:
        return None
    parts = name[:MAX_NAME_LENGTH].lower().split(JOINT)[:2]  # a name has at most two stages
    return JOINT.join(_most_similar(part, valid) for part in parts)


def _generated_kernel(problem: Problem, device: Device, name: str) -> GeneratedKernel | None:
    """Returns the kernel that one name without `JOINT` stands for, or None if no family has it."""
    for family in registry.families_for(problem, device):
        candidate = Candidate(family.backend, name)
        if isinstance(family, GeneratedFamily) and family.owns(problem, name):
            return GeneratedKernel(family, problem, candidate)
        if isinstance(family, TwoStageMoe):
            stage_kernel = _stage_kernel(family, problem, candidate)
            if stage_kernel:
                return stage_kernel
    return None


def _stage_kernel(family: TwoStageMoe, layer: Any, candidate: Candidate) -> GeneratedKernel | None:
    """Returns the candidate as a kernel of the MoE layer's first or second stage, or else None."""
    stage_family = family.stages
    for stage_number in (1, 2):
        # A stage's problem includes the kernel's `block_m`, which is in the name. But parsing the
        # name takes a problem, so the name is first parsed with a placeholder `block_m` of 1.
        placeholder = layer.stage_problem(stage_number, 1)
        if stage_family.owns(placeholder, candidate.kernel):
            block_m = stage_family.parameters(placeholder, candidate).block_m
            stage = layer.stage_problem(stage_number, max(block_m, 1))
            return GeneratedKernel(stage_family, stage, candidate)
    return None


def _valid_names(problem: Problem, device: Device) -> Iterator[str]:
    """Yields the name of each generated kernel that runs the shape without splitting K."""
    # The default space omits valid kernels that are unlikely to win. A space that sets the values
    # of any parameter, as this one does for `split_k`, keeps those kernels.
    unsplit = Space(axes={"split_k": (1,)})
    families = registry.families_for(problem, device)
    for family, kernel_problem, valid in family_spaces(families, problem, device, unsplit):
        name_format = family.names(kernel_problem)
        for parameters in valid.as_grid().records():
            yield name_format.format(parameters)


def _most_similar(name: str, names: list[str]) -> str:
    """Returns the entry of `names` that is most like `name`.

    The names are first shortlisted by how many fields match. A field is a word or a number, so the
    fields of `ck_64x128` are ck, 64, x and 128.
    """
    wanted_fields = _WORDS_AND_NUMBERS.findall(name)

    def shared_fields(other: str) -> int:
        """Counts the matching fields from the left, plus those from the right.

        A missing or added field shifts all later fields, but they still match from the right.
        """
        fields = _WORDS_AND_NUMBERS.findall(other.lower())
        from_left = sum(map(operator.eq, wanted_fields, fields))
        return from_left + sum(map(operator.eq, reversed(wanted_fields), reversed(fields)))

    def similarity(other: str) -> float:
        return difflib.SequenceMatcher(None, name, other.lower()).ratio()

    shortlist = heapq.nlargest(SHORTLIST, names, key=shared_fields)
    return max(shortlist, key=similarity)
