"""Checks the space that a user has asked for, before anything is built."""

from collections.abc import Callable, Mapping
from typing import Any

from tuner.devices import Device
from tuner.errors import TuneError
from tuner.explore import names, spaces
from tuner.explore.reasons import broken_rule
from tuner.explore.spaces import Families
from tuner.kernels.family import Role
from tuner.kernels.space import Space
from tuner.ops.problem import Problem


def check_space(
    families: Mapping[Problem, Families], device: Device, space: Space, note: Callable[[str], None]
) -> None:
    """Refuses a space that leaves nothing to search, as the default would win unopposed.

    A file of kernels may be a whole table, so it may also hold names that suit none of the shapes.

    Args:
        families: For each shape of the run, the families that would search it.
        device: The GPU that the shapes are for.
        space: What the flags or the file ask for.
        note: Tells the user of names in a file that are passed over.

    Raises:
        TuneError: If an axis is unknown, a kernel that was named with `--kernel` can run none of
            the shapes, or the space has no candidate for any of them.
    """
    searched = [family for own in families.values() for family in own]
    spaces.require_known_axes(searched, space)
    # `--backend vendor` leaves no tuned family. The user then wants the library's default, so the
    # kernels in a `--space` file are not checked.
    wants_search = space.needs_every_kernel or any(f.role is Role.TUNED for f in searched)
    if not (space.is_narrowed and wants_search):
        return
    listed = space.kernels or ()
    if space.needs_every_kernel:
        unusable = [name for name in listed if not _runs_any(name, families, device)]
    else:
        unusable = [name for name in listed if not _is_known(name, families, device)]
    if unusable and (space.needs_every_kernel or len(unusable) == len(listed)):
        raise _why_unusable(unusable[0], families, device)
    if unusable:
        first = _why_unusable(unusable[0], families, device)
        note(f"Passing over {len(unusable):,} of the {len(listed):,} listed kernels. {first}")

    for problem, own in families.items():
        if spaces.has_candidates(own, problem, device, space):
            return
    problem, own = next(iter(families.items()))
    # Where the default space is empty too, the shape is at fault, and the run says how to pad it.
    if spaces.has_candidates(own, problem, device, Space(deterministic=space.deterministic)):
        if listed and not any(_runs_any(name, families, device) for name in listed):
            raise _why_unusable(listed[0], families, device)
        raise spaces.empty_space(own, problem, device, space)


def _is_known(name: str, families: Mapping[Problem, Families], device: Device) -> bool:
    one_of_each_kind = {problem.kind: problem for problem in families}.values()
    return any(
        _library_owns(name, problem, families[problem])
        or _searched_kernel(name, problem, families[problem], device)
        for problem in one_of_each_kind
    )


def _runs_any(name: str, families: Mapping[Problem, Families], device: Device) -> bool:
    for problem, own in families.items():
        if kernel := _searched_kernel(name, problem, own, device):
            if not broken_rule(kernel, device):
                return True
        elif _library_owns(name, problem, own):
            return True
    return False


def _library_owns(name: str, problem: Problem, families: Families) -> bool:
    return any(family.owns(problem, name) for family in families)


def _searched_kernel(name: str, problem: Problem, families: Families, device: Device) -> Any:
    """Returns the generated kernel of this name, if its backend takes part in the search."""
    backends = {family.backend for family in families}
    kernels = names.generated_kernels(problem, device, name)
    return next((kernel for kernel in kernels if kernel.candidate.backend in backends), None)


def _why_unusable(name: str, families: Mapping[Problem, Families], device: Device) -> TuneError:
    for problem in families:
        for kernel in names.generated_kernels(problem, device, name):
            if rule := broken_rule(kernel, device):
                return names.invalid_kernel(problem, device, kernel.candidate, str(rule))
            backend = kernel.candidate.backend
            return TuneError(f"this run leaves out the backend of {name}; pass --backend {backend}")
    return names.unknown_kernel(next(iter(families)), device, name)
