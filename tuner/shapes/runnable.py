"""The shapes of a list that can be tuned on a device. A log holds others too."""

from collections.abc import Iterable
from pathlib import Path

from tuner.devices import Device
from tuner.errors import TuneError
from tuner.ops.problem import Problem
from tuner.search import field
from tuner.search.request import Request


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
            field.racing_families(tuned, device, request)
        except TuneError as error:
            refused[problem] = str(error)
        else:
            runnable.append(problem)
    return runnable, refused
