"""The families that race for a shape, checked before anything is built."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from tuner.devices import Device
from tuner.errors import TuneError
from tuner.kernels import registry
from tuner.kernels.family import Family, Role
from tuner.ops.problem import Problem
from tuner.search.request import Request

PREDICTING_BACKEND = "ck"


def racing_families(problem: Problem, device: Device, request: Request) -> list[Family[Any]]:
    serving = registry.families_for(problem, device)
    allowed = [
        f for f in serving if f.role is Role.RIVAL or f.backend in (request.backends or [f.backend])
    ]
    missing = {f: f.why_unavailable(named=bool(request.backends)) for f in allowed}
    allowed = [family for family in allowed if not missing[family]]
    is_empty = all(family.role is Role.RIVAL for family in allowed)
    for family, reason in missing.items():
        if reason and family.role is not Role.RIVAL and (request.backends or is_empty):
            raise TuneError(f"the {family.backend} backend cannot run here: {reason}")
    if is_empty:
        others = sorted({f.backend for f in serving if f.role is not Role.RIVAL})
        remedy = f"use --backend {','.join(others)}" if others else "the docs list what does"
        chosen = f" in {','.join(request.backends)}" if request.backends else ""
        raise TuneError(f"no kernel family{chosen} runs {problem} on {device.gfx}; {remedy}")
    return allowed


def predicting_families(problem: Problem, device: Device, request: Request) -> list[Family[Any]]:
    """Estimates of different backends do not compare, so one backend predicts: CK where it can."""
    space = request.space
    racing = [f for f in racing_families(problem, device, request) if f.role is not Role.RIVAL]
    tuned = [family for family in racing if family.role is Role.TUNED] or racing
    tuned = [
        f for f in tuned if any(f.owns(problem, name) for name in space.kernels or ())
    ] or tuned
    if space.deterministic:  # CK's MoE, for one, always adds atomically
        tuned = [f for f in tuned if f.rank(problem, device, space, 1).entries] or tuned
    return [family for family in tuned if family.backend == PREDICTING_BACKEND] or tuned[:1]


def require_known_names(request: Request, families: Iterable[Family[Any]]) -> None:
    known = sorted({name for family in families for name in family.axis_names()})
    if unknown := [name for name in request.space.axes if name not in known]:
        raise TuneError(f"--space: no family has the axis '{unknown[0]}'; use {', '.join(known)}")


def toolchains(problems: Sequence[Problem], device: Device, request: Request) -> set[str]:
    """Of every family that will race. A missing one is fetched, or refused, here."""
    examples = {f: p for p in reversed(problems) for f in racing_families(p, device, request)}
    return {
        recipe.toolchain()
        for family, problem in examples.items()
        for entry in family.rank(problem, device, request.space, 1).entries
        for recipe in family.recipes(problem, device, entry.candidate)
    }


def partition(
    problems: Iterable[Problem], device: Device, backends: tuple[str, ...] | None = None
) -> tuple[list[Problem], dict[Problem, str]]:
    """Those that can, and why each of the others cannot."""
    request = Request(problems=(), results=Path(), backends=backends)
    runnable, refused = [], {}
    for problem in problems:
        try:
            tuned = problem.as_tuned(device)
            tuned.require_fit(device)
            racing_families(tuned, device, request)
        except TuneError as error:
            refused[problem] = str(error)
        else:
            runnable.append(problem)
    return runnable, refused
