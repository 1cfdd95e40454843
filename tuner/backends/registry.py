"""Finds the families that can serve a problem."""

import contextlib
import functools
import importlib
import pkgutil
from collections.abc import Collection
from typing import Any

from tuner import backends
from tuner.backends.candidate import Candidate
from tuner.backends.family import Family
from tuner.devices import Device
from tuner.errors import TuneError
from tuner.ops.problem import Problem


@functools.cache
def backend_names() -> list[str]:
    return [module.name for module in pkgutil.iter_modules(backends.__path__) if module.ispkg]


def warm_up() -> None:
    """Runs each backend's `warm_up`, if it has one, in a process that is about to compile."""
    for name in backend_names():
        package = importlib.import_module(f"{backends.__name__}.{name}")
        # A broken compiler must fail its own candidates later, and not every backend's now.
        with contextlib.suppress(Exception):
            getattr(package, "warm_up", lambda: None)()


def parse_backends(text: str) -> tuple[str, ...]:
    names = tuple(dict.fromkeys(name.strip().lower() for name in text.split(",")))
    if unknown := [name for name in names if name not in backend_names()]:
        raise TuneError(f"unknown backend '{unknown[0]}'; use {', '.join(backend_names())}")
    return names


@functools.cache
def families_of(op: str, backend: str) -> list[Family[Any]]:
    if backend not in backend_names():
        return []
    package = importlib.import_module(f"{backends.__name__}.{backend}")
    return [
        family
        for module in pkgutil.iter_modules(package.__path__)
        if module.name.partition("_")[0] == op
        for family in getattr(
            importlib.import_module(f"{package.__name__}.{module.name}"), "FAMILIES", ()
        )
    ]


def families_for(
    problem: Problem, device: Device, allowed: Collection[str] | None = None
) -> list[Family[Any]]:
    if problem.dtype not in device.architecture.flops_per_clock:
        return []
    return [
        family
        for backend in (backend_names() if allowed is None else allowed)
        for family in families_of(problem.op, backend)
        if type(problem) is family.problem_type and family.serves(problem, device)
    ]


def find_family(problem: Problem, device: Device, candidate: Candidate) -> Family[Any] | None:
    """None for a kernel that we cannot build, such as AITER's assembly."""
    families = families_for(problem, device, [candidate.backend])
    return next((family for family in families if family.owns(problem, candidate.kernel)), None)


def family_of(problem: Problem, device: Device, candidate: Candidate) -> Family[Any]:
    """For a candidate that is known to be ours."""
    family = find_family(problem, device, candidate)
    if family is None:
        raise LookupError(f"no family owns {candidate} for {problem}")
    return family


def objection(problem: Problem, device: Device, candidate: Candidate) -> str | None:
    """Why a table's kernel cannot run this shape here, if it cannot."""
    family = find_family(problem, device, candidate)
    if family is None:
        return f"it is not a kernel that tune can build for {device.gfx}"
    return family.objection(problem, device, candidate)
