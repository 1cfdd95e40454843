"""Chooses the kernel families to search for a shape, and explains why a shape has no kernel.

A family is one backend's kernels for one kind of problem, such as CK's block-scale GEMM. A consumer
is a reader of the tuned table, such as dispatch or AITER, and can run only some families. A family
with `Role.TUNED` has kernels to search, while the others are a library's own choice of kernel. The
`Space` is the set of kernels that the user's flags allow. A row's `scope` column records which
searches its kernel has won.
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

# A size without a kernel is tried again at these multiples, to suggest a padding.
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
    # An unavailable family is skipped, unless no family works or the user would lose a backend.
    for family, why in unavailable.items():
        is_named_backend_lost = user_named_backends and family.backend not in working_backends
        if not working_backends or is_named_backend_lost:
            message = f"the {family.backend} backend cannot run here: {why}"
            raise TuneError(message, code="backend unavailable")
    if not allowed:
        others = sorted({family.backend for family in supported})
        if others:
            remedy = f"use --backend {','.join(others)}"
        else:
            remedy = "see the docs for the supported types, or try a library's kernels with --for"
        chosen = f" in {','.join(request.backends)}" if request.backends else ""
        raise TuneError(
            f"no kernel family{chosen} runs {problem} on {device.gfx}",
            code="no family",
            remedy=remedy,
        )
    return [family for family in allowed if family not in unavailable]


def estimating_families(
    searched: Sequence[Family[Any]], problem: Problem, device: Device, space: Space
) -> list[Family[Any]]:
    """Returns the families whose estimates choose a kernel when there is no GPU to time on.

    Estimates of different backends are not comparable, so only the first backend is used.
    """
    families = [family for family in searched if family.backend in OWN_BACKENDS]
    # Each of the next filters is skipped if it would leave no family.
    tuned = [family for family in families if family.role is Role.TUNED]
    families = tuned or families
    listed_kernels = space.kernels or ()  # the kernels that the user named
    with_listed = []
    for family in families:
        if any(family.owns(problem, name) for name in listed_kernels):
            with_listed.append(family)
    families = with_listed or families
    if space.deterministic:  # a family that always adds atomically has no deterministic kernel
        with_kernel = [f for f in families if f.rank(problem, device, space, 1).entries]
        families = with_kernel or families
    return [family for family in families if family.backend == families[0].backend]


def scope_of(
    consumer: Consumer, problem: Problem, searched: Sequence[Family[Any]], request: Request
) -> set[str]:
    """Returns the words for this search in a row's `scope`, such as `ck` or `ck:space-1a2b3c`.

    `ck` means a guided search of CK's default space. `:space-HASH` marks a space that the user
    narrowed, and `:deterministic` and `:exhaustive` mark those options.
    """
    space, words = request.space, consumer.extra_scope(problem)
    for family in searched:
        word = family.backend
        if family.role is Role.TUNED:
            # An axis is a kernel parameter, such as `block_m`, whose values the user can limit. If
            # any family of a backend has such a limited axis, the whole backend counts as narrowed.
            same_backend = [other for other in searched if other.backend == family.backend]
            known = known_axes(same_backend)
            axes = sorted((name, choices) for name, choices in space.axes.items() if name in known)
            if axes or space.kernels is not None:
                word += f":space-{content_hash(axes, sorted(space.kernels or ()))[:6]}"
        if space.deterministic:
            word += ":deterministic"
        words.add(word)
        if request.mode is Mode.EXHAUSTIVE and family.role is Role.TUNED:
            words.add(f"{word}:exhaustive")
    return words


def has_candidate(
    families: Sequence[Family[Any]], problem: Problem, device: Device, space: Space
) -> bool:
    """Returns whether any of the families has a valid kernel for the shape."""
    return any(family.rank(problem, device, space, 1).entries for family in families)


def why_no_kernel(
    families: Sequence[Family[Any]], problem: Problem, device: Device, space: Space
) -> str:
    """Explains why these families cannot run a shape, and suggests a padding if one would help."""

    def ranking(shape: Problem) -> Ranking:
        applicable = (family for family in families if family.serves(shape, device))
        return merged([family.rank(shape, device, space, 1) for family in applicable])

    rejected = ranking(problem).rejected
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
    if space.consumer_rule:  # this rule keeps only the kernels that the consumer can run
        unrestricted = replace(space, consumer_rule=None)
        if has_candidate(families, problem, device, unrestricted):
            return "none of its kernels can be exported; tune it without --for"
    return explain_rejections(rejected)


def _paddable_sizes(problem: Problem) -> list[str]:
    """Returns the names of the required sizes that are fixed by the model, such as N and K."""
    return [
        column.name
        for column in problem.columns()
        if column.required and column.parse is values.size and column.name != problem.axis
    ]
