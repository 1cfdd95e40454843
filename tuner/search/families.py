"""Chooses the families that are searched for a shape, and explains why a shape has no kernel."""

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
    serving = consumer.families(problem, device)
    allowed = [f for f in serving if request.backends is None or f.backend in request.backends]
    is_named = bool(request.backends)
    missing = {f: why for f in allowed if (why := f.why_unavailable(named=is_named))}
    working = {family.backend for family in allowed if family not in missing}
    for family, why in missing.items():
        if not working or (is_named and family.backend not in working):
            message = f"the {family.backend} backend cannot run here: {why}"
            raise TuneError(message, code="backend unavailable")
    if not working:
        others = sorted({family.backend for family in serving})
        remedy = "the docs list what does, and a library that --for names may have a kernel"
        chosen = f" in {','.join(request.backends)}" if request.backends else ""
        raise TuneError(
            f"no kernel family{chosen} runs {problem} on {device.gfx}",
            code="no family",
            remedy=f"use --backend {','.join(others)}" if others else remedy,
        )
    return [family for family in allowed if family not in missing]


def estimating_families(
    searched: Sequence[Family[Any]], problem: Problem, device: Device, space: Space
) -> list[Family[Any]]:
    """Returns the families that a prediction comes from.

    Estimates of different backends are not comparable, so only the first backend is used.
    """
    ours = [family for family in searched if family.backend in OWN_BACKENDS]
    tuned = [family for family in ours if family.role is Role.TUNED] or ours
    named = [f for f in tuned if any(f.owns(problem, name) for name in space.kernels or ())]
    tuned = named or tuned
    if space.deterministic:  # a family that always adds atomically has nothing to offer
        tuned = [f for f in tuned if f.rank(problem, device, space, 1).entries] or tuned
    return [family for family in tuned if family.backend == tuned[0].backend]


def scope_of(
    consumer: Consumer, problem: Problem, searched: Sequence[Family[Any]], request: Request
) -> set[str]:
    """Returns the words for this search in a row's `scope`, such as `ck` or `ck:space-1a2b3c`.

    A plain word stands for a guided search of that backend's default space.
    """
    space, words = request.space, consumer.extra_scope(problem)
    for family in searched:
        word = family.backend
        if family.role is Role.TUNED:
            # One narrowed family makes the search of its whole backend a narrow one.
            known = known_axes([other for other in searched if other.backend == family.backend])
            axes = sorted(axis for axis in space.axes.items() if axis[0] in known)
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
    """Explains why these families cannot run a shape, with the padding that would cure it."""

    def ranking(shape: Problem) -> Ranking:
        serving = (family for family in families if family.serves(shape, device))
        return merged([family.rank(shape, device, space, 1) for family in serving])

    rejected = ranking(problem).rejected
    required = (c.name for c in problem.columns() if c.required and c.parse is values.size)
    sizes = [name for name in required if name != problem.axis] if rejected else []
    for multiple, name in itertools.product(PADDINGS, sizes):
        size = getattr(problem, name)
        change: dict[str, Any] = {name: values.round_up(size, multiple)}
        with contextlib.suppress(TuneError):
            if size < change[name] < 2 * size and ranking(replace(problem, **change)).entries:
                # Tensor parallelism cuts this size, and expert parallelism leaves it whole.
                other = ", or use --ep" if name == "inter_dim" else ""
                remedy = f"pad it to {change[name]}{other}"
                return f"no kernel takes {name}={size} ({next(reversed(rejected))}); {remedy}"
    if space.consumer_rule and has_candidate(
        families, problem, device, replace(space, consumer_rule=None)
    ):
        return "none of its kernels can be exported; tune it without --for"
    return explain_rejections(rejected)
