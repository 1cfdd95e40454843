"""Finds the kernel that a user means by a name, or the valid kernel nearest to a wrong name."""

import difflib
import heapq
import operator
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from tuner.devices import Device
from tuner.errors import TuneError
from tuner.kernels import registry
from tuner.kernels.candidate import Candidate
from tuner.kernels.generated import GeneratedFamily
from tuner.kernels.grid import apply_rules
from tuner.kernels.space import Space
from tuner.kernels.two_stage import JOINT, TwoStageMoe
from tuner.ops.problem import Problem

MAX_NAME_LENGTH = 500
# difflib takes a millisecond for a pair of names, so a rough measure picks this many for it.
SHORTLIST = 40
_WORDS_AND_NUMBERS = re.compile(r"[0-9]+|[a-z]+")


class GeneratedKernel(NamedTuple):
    """A kernel that `tune` generates, with the problem that it runs: a shape, or a MoE stage."""

    family: GeneratedFamily[Any]
    problem: Problem
    candidate: Candidate


def generated_kernels(problem: Problem, device: Device, name: str) -> list[GeneratedKernel]:
    """Returns the kernels that a name spells: one, or both stages of a MoE layer.

    The kernels may be invalid for the shape. The list is empty if no generated family has the name.
    """
    found = [_generated_kernel(problem, device, part) for part in name.split(JOINT)]
    kernels = [kernel for kernel in found if kernel]
    return kernels if len(kernels) == len(found) else []


def unknown_kernel(problem: Problem, device: Device, name: str, place: str = "") -> TuneError:
    """Returns the error for a name that no family has, which offers the nearest valid name."""
    nearest = nearest_valid_name(problem, device, name)
    remedy = f"the nearest valid one is {nearest}" if nearest else "--list names those that run it"
    message = f"'{name[:MAX_NAME_LENGTH]}' is not a kernel for {problem}; {remedy}"
    return TuneError(f"{place}: {message}" if place else message)


def invalid_kernel(problem: Problem, device: Device, candidate: Candidate, why: str) -> TuneError:
    """Returns the error for a kernel that breaks a rule, which offers the nearest valid name."""
    nearest = nearest_valid_name(problem, device, candidate.kernel)
    remedy = f"the nearest valid one is {nearest}" if nearest else "no generated kernel can"
    if nearest == candidate.kernel:
        remedy = "it can with --splitK 1"
    return TuneError(f"{candidate.kernel} cannot run {problem}, because {why}; {remedy}")


def nearest_valid_name(problem: Problem, device: Device, name: str) -> str | None:
    """Returns the most similar name among the kernels of the default space that run the shape."""
    valid = list(_valid_names(problem, device))
    if not valid:
        return None
    parts = name[:MAX_NAME_LENGTH].lower().split(JOINT)[:2]
    return JOINT.join(_most_similar(part, valid) for part in parts)


def _generated_kernel(problem: Problem, device: Device, name: str) -> GeneratedKernel | None:
    for family in registry.families_for(problem, device):
        candidate = Candidate(family.backend, name)
        if isinstance(family, GeneratedFamily) and family.owns(problem, name):
            return GeneratedKernel(family, problem, candidate)
        if isinstance(family, TwoStageMoe):
            layer: Any = problem
            for number in (1, 2):
                any_height = layer.stage_problem(number, 1)
                if family.stages.owns(any_height, name):
                    block_m = family.stages.parameters(any_height, candidate).block_m
                    stage = layer.stage_problem(number, max(block_m, 1))
                    return GeneratedKernel(family.stages, stage, candidate)
    return None


def generated_spaces(problem: Problem, device: Device) -> Iterator[tuple[Any, Problem]]:
    """Yields each generated family that serves the shape, or one of its stages, with that."""
    for family in registry.families_for(problem, device):
        if isinstance(family, GeneratedFamily):
            yield family, problem
        elif isinstance(family, TwoStageMoe):
            for plan in family.stage_plans(problem, device, Space()):  # type: ignore[arg-type]
                yield from ((family.stages, stage) for stage in plan)


def _valid_names(problem: Problem, device: Device) -> Iterator[str]:
    for family, served in generated_spaces(problem, device):
        kernels = family.kernels(served, device, Space())[0].assign(split_k=1)
        is_valid, _ = apply_rules(family.size_rules(kernels, served, device), (len(kernels),))
        yield from map(family.names(served).format, kernels[is_valid].records())


def _most_similar(name: str, names: list[str]) -> str:
    wanted = _WORDS_AND_NUMBERS.findall(name)

    def shared_fields(other: str) -> int:
        """Counts from both ends, so that a missing or an added field spoils only one count."""
        fields = _WORDS_AND_NUMBERS.findall(other.lower())
        from_left = sum(map(operator.eq, wanted, fields))
        return from_left + sum(map(operator.eq, reversed(wanted), reversed(fields)))

    def similarity(other: str) -> float:
        return difflib.SequenceMatcher(None, name, other.lower()).ratio()

    return max(heapq.nlargest(SHORTLIST, names, key=shared_fields), key=similarity)
