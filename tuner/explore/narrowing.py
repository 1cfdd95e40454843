"""Checks a search space that the user has narrowed, before anything is built.

The space is the set of kernels that a search may try. A user narrows it by giving values for a
kernel parameter (an axis), as in `--MPerBlock 64`, or by naming kernels with `--kernel` or in a
`--space` file. A named kernel may be one that `tune` generates from a template, or a library's.
"""

from collections.abc import Callable, Mapping, Sequence

from tuner.devices import Device
from tuner.errors import TuneError
from tuner.explore import names, spaces
from tuner.explore.names import GeneratedKernel
from tuner.explore.reasons import broken_rule
from tuner.explore.spaces import Families
from tuner.kernels.family import Role
from tuner.kernels.space import Space
from tuner.ops.problem import Problem


def check_space(
    families_by_shape: Mapping[Problem, Families],
    device: Device,
    space: Space,
    note: Callable[[str], None],
) -> None:
    """Refuses a space with nothing to search. Otherwise the default would win unopposed.

    Every kernel of `--kernel` must run one of the shapes. A `--space` file may be a whole table,
    with kernels for other ops and types, so an unknown name in the file only causes a note.

    Args:
        families_by_shape: For each shape of the run, the families that would search it.
        device: The GPU that the shapes are for.
        space: What the flags or the file ask for.
        note: Shows the user a message.

    Raises:
        TuneError: If an axis is unknown, a kernel that was named with `--kernel` can run none of
            the shapes, or the space has no candidate for any of them.
    """
    searched = [
        family for shape_families in families_by_shape.values() for family in shape_families
    ]
    spaces.require_known_axes(searched, space)
    if not space.is_narrowed:
        return
    listed = space.kernels or ()  # these come from `--kernel` or from a file
    has_tunable_family = any(family.role is Role.TUNED for family in searched)
    if space.has_kernels_from_flag:
        _require_each_kernel_to_run(listed, families_by_shape, device)
    elif has_tunable_family:
        _check_names_in_file(listed, families_by_shape, device, note)
    else:
        # No family has kernels to search, as with `--backend vendor`. The user then wants the
        # library's default, so an empty space is no fault.
        return
    _require_a_candidate(families_by_shape, device, space)


def _require_each_kernel_to_run(
    listed: Sequence[str], families_by_shape: Mapping[Problem, Families], device: Device
) -> None:
    """Raises if one of the `listed` kernels can run none of the shapes."""
    for name in listed:
        if not _runs_any_shape(name, families_by_shape, device):
            raise _why_unusable(name, families_by_shape, device)


def _check_names_in_file(
    listed: Sequence[str],
    families_by_shape: Mapping[Problem, Families],
    device: Device,
    note: Callable[[str], None],
) -> None:
    """Raises if all the names in a `--space` file are unknown, and makes a note if some are."""
    unknown = [name for name in listed if not _is_known(name, families_by_shape, device)]
    if not unknown:
        return
    first_error = _why_unusable(unknown[0], families_by_shape, device)
    if len(unknown) == len(listed):
        raise first_error
    note(f"Passing over {len(unknown):,} of the {len(listed):,} listed kernels. {first_error}")


def _require_a_candidate(
    families_by_shape: Mapping[Problem, Families], device: Device, space: Space
) -> None:
    """Raises if no shape has a candidate, and the user's narrowing is the cause."""
    for problem, shape_families in families_by_shape.items():
        if spaces.has_candidates(shape_families, problem, device, space):
            return
    first_problem, first_families = next(iter(families_by_shape.items()))
    default_space = Space(deterministic=space.deterministic)
    if not spaces.has_candidates(first_families, first_problem, device, default_space):
        return  # the shape itself is at fault, and the run will say how to pad it
    listed = space.kernels or ()
    if listed and not any(_runs_any_shape(name, families_by_shape, device) for name in listed):
        raise _why_unusable(listed[0], families_by_shape, device)
    raise spaces.empty_space(first_families, first_problem, device, space)


def _is_known(name: str, families_by_shape: Mapping[Problem, Families], device: Device) -> bool:
    """Returns whether a searched family has a kernel of this name, valid for the sizes or not."""
    # Which names exist depends only on a shape's `kind`, which is its op, types and layouts.
    one_of_each_kind = {problem.kind: problem for problem in families_by_shape}.values()
    return any(
        _any_family_has_name(name, problem, families_by_shape[problem])
        or _generated_kernels(name, problem, families_by_shape[problem], device)
        for problem in one_of_each_kind
    )


def _runs_any_shape(
    name: str, families_by_shape: Mapping[Problem, Families], device: Device
) -> bool:
    """Returns whether the kernel is valid for at least one of the shapes."""
    for problem, shape_families in families_by_shape.items():
        if kernels := _generated_kernels(name, problem, shape_families, device):
            if not any(broken_rule(kernel, device) for kernel in kernels):
                return True
        elif _any_family_has_name(name, problem, shape_families):
            return True  # a library's kernel has no rules to check
    return False


def _any_family_has_name(name: str, problem: Problem, families: Families) -> bool:
    return any(family.owns(problem, name) for family in families)


def _generated_kernels(
    name: str, problem: Problem, families: Families, device: Device
) -> list[GeneratedKernel]:
    """Returns the searched backends' kernel of this name, or both stages of a MoE layer."""
    backends = {family.backend for family in families}
    kernels = names.generated_kernels(problem, device, name)
    return [kernel for kernel in kernels if kernel.candidate.backend in backends]


def _why_unusable(
    name: str, families_by_shape: Mapping[Problem, Families], device: Device
) -> TuneError:
    """Returns the error for a name that the caller has found to run none of the shapes."""
    for problem in families_by_shape:
        kernels = names.generated_kernels(problem, device, name)
        for kernel in kernels:
            if rule := broken_rule(kernel, device):
                return names.invalid_kernel(problem, device, kernel.candidate, str(rule))
        if kernels:  # the name is valid, so it can only belong to a backend that is not searched
            backend = kernels[0].candidate.backend
            return TuneError(f"this run leaves out the backend of {name}; pass --backend {backend}")
    return names.unknown_kernel(next(iter(families_by_shape)), device, name)
