"""Checks a search space that the user has narrowed, before anything is built.

The space is the set of kernels that a search may try. A user narrows it by giving values for an
axis (`--MPerBlock 64`), or by naming kernels with `--kernel` or in a `--space` file. A family is
one backend's kernels for one kind of problem.
"""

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
    """Refuses a space with nothing to search, where the library's default would win unopposed.

    Every kernel of `--kernel` must run one of the shapes. A `--space` file may be a whole table, so
    its names that suit none of the shapes are only skipped, with a note.

    Args:
        families: For each shape of the run, the families that would search it.
        device: The GPU that the shapes are for.
        space: What the flags or the file ask for.
        note: Tells the user of names in a file that are passed over.

    Raises:
        TuneError: If an axis is unknown, a kernel that was named with `--kernel` can run none of
            the shapes, or the space has no candidate for any of them.
    """
    searched = [family for of_shape in families.values() for family in of_shape]
    spaces.require_known_axes(searched, space)
    # `--backend vendor` leaves no tuned family. The user then wants the library's default, so the
    # kernels in a `--space` file are not checked. The kernels of `--kernel`, which sets
    # `needs_every_kernel`, are always checked.
    has_tuned_family = any(family.role is Role.TUNED for family in searched)
    wants_search = space.needs_every_kernel or has_tuned_family
    if space.is_narrowed and wants_search:
        _check_named_kernels(families, device, space, note)
        _require_a_candidate(families, device, space)


def _check_named_kernels(
    families: Mapping[Problem, Families], device: Device, space: Space, note: Callable[[str], None]
) -> None:
    """Raises if a kernel of `--kernel` is unusable, or if all those of a `--space` file are."""
    listed = space.kernels or ()
    if space.needs_every_kernel:  # the names come from `--kernel`
        unusable = [name for name in listed if not _runs_any_shape(name, families, device)]
    else:
        unusable = [name for name in listed if not _is_known(name, families, device)]
    if not unusable:
        return
    first_error = _why_unusable(unusable[0], families, device)
    if space.needs_every_kernel or len(unusable) == len(listed):
        raise first_error
    note(f"Passing over {len(unusable):,} of the {len(listed):,} listed kernels. {first_error}")


def _require_a_candidate(
    families: Mapping[Problem, Families], device: Device, space: Space
) -> None:
    """Raises if no shape has a candidate, and the user's narrowing is the cause."""
    for problem, of_shape in families.items():
        if spaces.has_candidates(of_shape, problem, device, space):
            return
    first_problem, first_families = next(iter(families.items()))
    default_space = Space(deterministic=space.deterministic)
    if not spaces.has_candidates(first_families, first_problem, device, default_space):
        return  # the shape itself is at fault, and the run will say how to pad it
    listed = space.kernels or ()
    if listed and not any(_runs_any_shape(name, families, device) for name in listed):
        raise _why_unusable(listed[0], families, device)
    raise spaces.empty_space(first_families, first_problem, device, space)


def _is_known(name: str, families: Mapping[Problem, Families], device: Device) -> bool:
    """Returns whether a searched family has a kernel of this name, valid for the sizes or not."""
    # A name is matched by the op, types and layouts (`kind`), so one shape of each kind is enough.
    one_of_each_kind = {problem.kind: problem for problem in families}.values()
    return any(
        _any_family_owns(name, problem, families[problem])
        or _searched_kernel(name, problem, families[problem], device)
        for problem in one_of_each_kind
    )


def _runs_any_shape(name: str, families: Mapping[Problem, Families], device: Device) -> bool:
    """Returns whether the kernel is valid for at least one of the shapes."""
    for problem, of_shape in families.items():
        if kernel := _searched_kernel(name, problem, of_shape, device):
            if not broken_rule(kernel, device):
                return True
        elif _any_family_owns(name, problem, of_shape):  # a library's kernel has no rules to check
            return True
    return False


def _any_family_owns(name: str, problem: Problem, families: Families) -> bool:
    return any(family.owns(problem, name) for family in families)


def _searched_kernel(name: str, problem: Problem, families: Families, device: Device) -> Any:
    """Returns the generated kernel of this name, if its backend takes part in the search."""
    backends = {family.backend for family in families}
    kernels = names.generated_kernels(problem, device, name)
    return next((kernel for kernel in kernels if kernel.candidate.backend in backends), None)


def _why_unusable(name: str, families: Mapping[Problem, Families], device: Device) -> TuneError:
    """Returns the error for a name: it breaks a rule, its backend is left out, or it is unknown."""
    # The error is about the first generated kernel that the name stands for.
    for problem in families:
        for kernel in names.generated_kernels(problem, device, name):
            if rule := broken_rule(kernel, device):
                return names.invalid_kernel(problem, device, kernel.candidate, str(rule))
            backend = kernel.candidate.backend
            return TuneError(f"this run leaves out the backend of {name}; pass --backend {backend}")
    return names.unknown_kernel(next(iter(families)), device, name)
