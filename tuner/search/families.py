"""Chooses the kernel families to search for a shape, and explains why a shape has no kernel.

A family is one backend's kernels for one kind of problem, such as CK's block-scale GEMM. A consumer
of the tables, such as dispatch or AITER, can run only some families, and `--backend` narrows them
further. Within a family, the `Space` is the set of kernels that the user's other flags allow.
"""

import contextlib
import itertools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from tuner import values
from tuner.build.recipe import content_hash
from tuner.consumers.base import Consumer
from tuner.devices import Device
from tuner.errors import TuneError
from tuner.explore.spaces import known_axes
from tuner.kernels.family import Family, Ranking, Role, explain_rejections, merged
from tuner.kernels.registry import OWN_BACKENDS
from tuner.kernels.space import Space
from tuner.ops.problem import Problem
from tuner.search.request import Mode, Request

# If a shape has no kernel, its N or K is rounded up to each of these multiples, to find a padding.
PADDINGS = (8, 16, 32, 64, 128, 256)


def searched_families(
    consumer: Consumer, problem: Problem, device: Device, request: Request
) -> list[Family[Any]]:
    """Returns the consumer's families that `--backend` allows and this machine can compile.

    Raises:
        TuneError: There is no such family, or a backend that the user named cannot run here.
    """
    if reason := consumer.why_no_table(problem, device):
        raise TuneError(f"{problem} cannot be exported: {reason}", code=reason.code)
    supported = consumer.families(problem, device)
    allowed = [f for f in supported if request.backends is None or f.backend in request.backends]
    user_named_backends = bool(request.backends)
    unavailable = {}
    for family in allowed:
        if why := family.why_unavailable(named=user_named_backends):
            unavailable[family] = why
    working_backends = {family.backend for family in allowed if family not in unavailable}
    # An unavailable family is skipped silently. It is an error only if no family works at all, or
    # if `--backend` names a backend of which no family works.
    for family, why in unavailable.items():
        named_backend_has_no_family = user_named_backends and family.backend not in working_backends
        if not working_backends or named_backend_has_no_family:
            message = f"the {family.backend} backend cannot run here: {why}"
            raise TuneError(message, code="backend unavailable")
    if not allowed:
        raise _no_family_error(supported, problem, device, request)
    return [family for family in allowed if family not in unavailable]


def _no_family_error(
    supported: Sequence[Family[Any]], problem: Problem, device: Device, request: Request
) -> TuneError:
    """Returns the error for a shape that no allowed family runs, with the backends that would."""
    others = sorted({family.backend for family in supported})
    if others:
        remedy = f"use --backend {','.join(others)}"
    else:
        remedy = "see the docs for the supported types, or try a library's kernels with --for"
    chosen = f" in {','.join(request.backends)}" if request.backends else ""
    return TuneError(
        f"no kernel family{chosen} runs {problem} on {device.gfx}", code="no family", remedy=remedy
    )


def estimating_families(
    searched: Sequence[Family[Any]], problem: Problem, device: Device, space: Space
) -> list[Family[Any]]:
    """Returns the families whose estimates choose a kernel when there is no GPU to time on.

    Estimates of different backends are not comparable, so only the first backend is used.
    """
    # Leave out the backends that a consumer brings with it, such as AITER's shipped kernels.
    families = [family for family in searched if family.backend in OWN_BACKENDS]
    # Three preferences follow, and each is ignored if it would leave no family. First, prefer the
    # families with kernels to search (`Role.TUNED`) to a library's own choice of kernel.
    tuned = [family for family in families if family.role is Role.TUNED]
    families = tuned or families
    # Second, prefer the families of the kernels that the user named.
    named_kernels = space.kernels or ()
    with_named_kernel = []
    for family in families:
        if any(family.owns(problem, name) for name in named_kernels):
            with_named_kernel.append(family)
    families = with_named_kernel or families
    # Third, for a deterministic search, drop a family whose kernels all add atomically.
    if space.deterministic:
        with_kernel = [f for f in families if has_candidate([f], problem, device, space)]
        families = with_kernel or families
    return [family for family in families if family.backend == families[0].backend]


def scope_of(
    consumer: Consumer, problem: Problem, searched: Sequence[Family[Any]], request: Request
) -> set[str]:
    """Returns words that say how wide this search is, such as `ck` or `ck:space-1a2b3c`.

    The winner's row stores them as its `scope`, so that `tune nightly` can tell whether a later
    search would try more kernels.

    `ck` means a guided search of CK's default space. `:space-HASH` marks a space that the user
    narrowed, and `:deterministic` and `:exhaustive` mark those options.
    """
    space, words = request.space, consumer.extra_scope(problem)
    for family in searched:
        word = family.backend
        if family.role is Role.TUNED:
            word += _narrowed_suffix(family.backend, searched, space)
        if space.deterministic:
            word += ":deterministic"
        words.add(word)
        if request.mode is Mode.EXHAUSTIVE and family.role is Role.TUNED:
            words.add(f"{word}:exhaustive")
    return words


def _narrowed_suffix(backend: str, searched: Sequence[Family[Any]], space: Space) -> str:
    """Returns `:space-HASH` if the user narrowed the backend's search, and otherwise "".

    The user narrows it by naming kernels, or by limiting an axis (a kernel parameter, such as
    `block_m`) that any of the backend's families has.
    """
    known = known_axes([family for family in searched if family.backend == backend])
    axes = sorted((name, choices) for name, choices in space.axes.items() if name in known)
    if not axes and space.kernels is None:
        return ""
    return f":space-{content_hash(axes, sorted(space.kernels or ()))[:6]}"


def has_candidate(
    families: Sequence[Family[Any]], problem: Problem, device: Device, space: Space
) -> bool:
    """Returns whether any of the families has a valid kernel for the shape."""
    return any(family.rank(problem, device, space, limit=1).entries for family in families)


def why_no_kernel(
    families: Sequence[Family[Any]], problem: Problem, device: Device, space: Space
) -> str:
    """Explains why these families cannot run a shape, and suggests a padding if one would help."""

    def ranking(shape: Problem) -> Ranking:
        applicable = (family for family in families if family.serves(shape, device))
        return merged([family.rank(shape, device, space, limit=1) for family in applicable])

    rejected = ranking(problem).rejected  # a count of kernels by cause, in the order of the rules
    if rejected:
        last_cause = list(rejected)[-1]  # the rule that rejected the last remaining kernels
        for multiple, name in itertools.product(PADDINGS, _paddable_sizes(problem)):
            size = getattr(problem, name)
            padded = values.round_up(size, multiple)
            change: dict[str, Any] = {name: padded}
            with contextlib.suppress(TuneError):  # the padded shape may itself be invalid
                if size < padded < 2 * size and ranking(replace(problem, **change)).entries:
                    remedy = f"pad it to {padded}"
                    if name == "inter_dim":
                        # Tensor parallelism divides `inter_dim`, and expert parallelism does not.
                        remedy += ", or use --ep"
                    return f"no kernel takes {name}={size} ({last_cause}); {remedy}"
    # The shape may have kernels that only this consumer cannot run, which `consumer_rule` removes.
    if space.consumer_rule:
        unrestricted = replace(space, consumer_rule=None)
        if has_candidate(families, problem, device, unrestricted):
            return "none of its kernels can be exported; tune it without --for"
    return explain_rejections(rejected)


def _paddable_sizes(problem: Problem) -> list[str]:
    """Returns the names of the sizes that the model fixes, such as N and K, but not M."""
    return [
        column.name
        for column in problem.columns()
        if column.required and column.parse is values.size and column.name != problem.axis
    ]
