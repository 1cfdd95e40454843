"""Everything that could refuse a shape, tried before anything is built."""

from collections.abc import Iterable
from typing import Any

from tuner.devices import Device
from tuner.kernels.family import Family
from tuner.ops.problem import Problem
from tuner.search import field
from tuner.search.request import Progress, Request
from tuner.tables.lookup import Tables
from tuner.tables.store import Kind
from tuner.values import StrEnum


class Action(StrEnum):
    TUNE = "Tuning"
    PREDICT = "Predicting"
    COMPILE = "Compiling the leaders of"


def admit(
    asked: Iterable[Problem],
    device: Device,
    request: Request,
    progress: Progress,
    action: Action = Action.TUNE,
) -> list[Problem]:
    """The distinct shapes, as they will be tuned."""
    problems: dict[tuple[str, ...], Problem] = {}
    families: dict[Family[Any], None] = {}
    tables = Tables(request.results, device)
    choose = field.predicting_families if action is Action.PREDICT else field.racing_families
    for given in asked:
        problem = given.as_tuned(device)
        problem.require_fit(device)
        if problem != given.as_run(device):
            progress.note(f"Moved {given} to its bucket, {problem}.")
        problems.setdefault((problem.op, *problem.key), problem)
        families |= dict.fromkeys(choose(problem, device, request))
        for kind in Kind:
            tables.series(problem, kind)  # a broken table stops the run before it starts
    field.require_known_names(request, families)
    titles = ", ".join(family.title for family in families)
    shapes = f"{len(problems)} shape{'s' * (len(problems) != 1)}"
    progress.note(f"{action} {shapes} for {device.card} ({device.folder}): {titles}.")
    return list(problems.values())
