"""Finds the kernel families that can run a problem, and the family that a kernel belongs to.

A family is one backend's kernels for one kind of problem, such as CK's block-scale GEMM. The search
and runtime dispatch both look families up here. A backend is imported only when it is first needed.
"""

import functools
import importlib
import pkgutil
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any

from tuner.devices import Device
from tuner.errors import TuneError
from tuner.kernels.candidate import Candidate
from tuner.kernels.family import Family, Role
from tuner.kernels.space import Space
from tuner.ops.problem import Problem
from tuner.values import next_power_of_two

OWN_BACKENDS = ("ck", "flydsl", "triton", "vendor")
"""The packages of `tuner/backends`. Runtime dispatch imports only these backends."""
# A consumer of the tables may bring its own kernels, in a folder such as `tuner/aiter/backend`.
_CONSUMER_BACKENDS = [
    folder.parent.name for folder in sorted(Path(__file__).parents[1].glob("*/backend"))
]
BACKENDS = {
    **{name: f"tuner.{name}.backend" for name in _CONSUMER_BACKENDS},
    **{name: f"tuner.backends.{name}" for name in OWN_BACKENDS},
}
"""Maps each backend's name to its package.

A package's modules `<op>.py` and `<op>_*.py` list their families in `FAMILIES`, and are imported
only when that op is asked for."""
# `default_candidates` yields this many kernels of each family, in case the first does not build.
ALTERNATIVES = 3


def warm_up() -> None:
    """Runs each backend's `warm_up`, if it has one, in a process that is about to compile."""
    for package_name in BACKENDS.values():
        package = importlib.import_module(package_name)
        if hasattr(package, "warm_up"):
            package.warm_up()


def parse_backends(text: str) -> tuple[str, ...]:
    """Reads the value of `--backend`."""
    names = tuple(dict.fromkeys(name.strip().lower() for name in text.split(",")))
    if unknown := [name for name in names if name not in BACKENDS]:
        raise TuneError(f"unknown backend '{unknown[0]}'; use {', '.join(BACKENDS)}")
    return names


@functools.cache
def families_of(op: str, backend: str) -> list[Family[Any]]:
    """Returns a backend's families for one op, and imports their modules on first use."""
    if backend not in BACKENDS:
        return []
    package = importlib.import_module(BACKENDS[backend])
    families: list[Family[Any]] = []
    for module_info in pkgutil.iter_modules(package.__path__):
        if module_info.name == op or module_info.name.startswith(f"{op}_"):
            module = importlib.import_module(f"{package.__name__}.{module_info.name}")
            families += getattr(module, "FAMILIES", ())
    return families


def families_for(
    problem: Problem, device: Device, allowed: Collection[str] | None = None
) -> list[Family[Any]]:
    """Returns the families that handle the problem's types and layouts on the device.

    `allowed` names the backends to look in, and None means all backends.
    """
    if problem.dtype not in device.architecture.flops_per_clock:
        return []  # the device has no matrix instructions for this type
    backends = BACKENDS if allowed is None else allowed
    return [
        family
        for backend in backends
        for family in families_of(problem.op, backend)
        if type(problem) is family.problem_type and family.serves(problem, device)
    ]


def find_family(problem: Problem, device: Device, candidate: Candidate) -> Family[Any] | None:
    """Returns the candidate's family. An unknown kernel, such as imported assembly, gives None."""
    families = families_for(problem, device, [candidate.backend])
    return next((family for family in families if family.owns(problem, candidate.kernel)), None)


def family_of(problem: Problem, device: Device, candidate: Candidate) -> Family[Any]:
    """Returns the family of a candidate that is known to have one."""
    family = find_family(problem, device, candidate)
    if family is None:
        raise LookupError(f"no family owns {candidate} for {problem}")
    return family


def why_invalid(problem: Problem, device: Device, candidate: Candidate) -> str | None:
    """Returns why a table's kernel cannot run this shape on the device, or None if it can."""
    family = find_family(problem, device, candidate)
    if family is None:
        return f"it is not a kernel that tune can build for {device.gfx}"
    return family.why_invalid(problem, device, candidate)


def tile_columns(problem: Problem, device: Device, candidate: Candidate) -> dict[str, int]:
    """Returns the tile sizes that a table's row shows, or nothing for a kernel without a family."""
    family = find_family(problem, device, candidate)
    return family.tile_columns(problem, candidate) if family else {}


def default_candidates(
    problem: Problem, device: Device, families: Sequence[Family[Any]], space: Space
) -> Iterator[Candidate]:
    """Yields the kernels for an untuned shape: the vendor's library, then the best by estimate.

    M = 100 is ranked as M = 128, the next power of two, so that many sizes share one build.
    """
    bucket = problem.resized(next_power_of_two(problem.size))
    for role in (Role.DEFAULT, Role.TUNED):  # the vendor's library, and then our own kernels
        for family in families:
            if family.role is not role:
                continue
            entries = family.rank(bucket, device, space, ALTERNATIVES).entries
            if not entries:  # no kernel can run the rounded size
                entries = family.rank(problem, device, space, ALTERNATIVES).entries
            for entry in entries:
                if not family.why_invalid(problem, device, entry.candidate):
                    yield entry.candidate
