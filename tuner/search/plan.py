"""Checks a run's shapes before anything is built, and gives each its consumers."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from tuner.consumers.base import Consumer
from tuner.devices import Device
from tuner.errors import TuneError
from tuner.explore.forecast import Forecast, forecast
from tuner.explore.narrowing import check_space
from tuner.kernels.family import Family
from tuner.kernels.registry import OWN_BACKENDS
from tuner.kernels.space import Space
from tuner.ops.problem import Problem
from tuner.search.families import estimating_families, searched_families
from tuner.search.request import Progress, Request, Task
from tuner.values import StrEnum


class Action(StrEnum):
    """What a command does with its shapes. Each value starts the line that announces it."""

    TUNE = "Tuning"
    PREDICT = "Predicting"
    LIST = "Ranking"
    COMPILE = "Compiling the leaders of"


class Search(NamedTuple):
    """Names the families and the space to search for one consumer and one shape."""

    consumer: Consumer
    problem: Problem
    """The shape as the consumer's table holds it."""
    families: list[Family[Any]]
    space: Space


def searches_for(
    given: Problem, device: Device, request: Request, action: Action = Action.TUNE
) -> list[Search]:
    """Returns a search for each of the shape's consumers that has families for it.

    Raises:
        TuneError: No consumer has any.
    """
    searches, refusals = [], []
    for consumer in request.consumers_of(given):
        try:
            searches.append(search_for(consumer, given, device, request, action))
        except TuneError as error:
            if error.reason.code == "backend unavailable" and request.backends:
                raise
            refusals.append(error)
    if not searches:
        # Prefer a "no estimate" error, which tells the user that a GPU could tune the shape.
        # Otherwise raise the first consumer's error.
        raise min(refusals, key=lambda error: error.reason.code != "no estimate")
    # A list and a prediction have room for only one consumer's candidates.
    return searches if action in (Action.TUNE, Action.COMPILE) else searches[:1]


def search_for(
    consumer: Consumer, given: Problem, device: Device, request: Request, action: Action
) -> Search:
    """Returns what an action searches for one consumer. Raises `TuneError` if there is nothing."""
    problem, space = consumer.as_tuned(given, device), consumer.narrowed(request.space)
    problem.require_fit(device)
    families = searched_families(consumer, problem, device, request)
    if action in (Action.PREDICT, Action.LIST):
        theirs = [family for family in families if family.backend not in OWN_BACKENDS]
        families = estimating_families(families, problem, device, space)
        if action is Action.LIST:
            families += theirs
        elif not families:
            raise TuneError(
                f"only {theirs[0].title} runs {problem}, and nothing predicts its kernels",
                code="no estimate",
                remedy=f"tune it on {device.card}",
            )
    return Search(consumer, problem, families, space)


def validate(
    request: Request, device: Device, progress: Progress, action: Action = Action.TUNE
) -> tuple[list[Task], dict[Problem, str]]:
    """Returns a task for each distinct shape, and announces them.

    Returns:
        The tasks and, for a lenient request, the other shapes with the reason for each.

    Raises:
        TuneError: A shape does not fit the device or has no family, or the space is faulty.
    """
    by_shape: dict[tuple[str, ...], list[Search]] = {}
    refusals = {}
    for given in request.problems:
        try:
            searches = searches_for(given, device, request, action)
        except TuneError as error:
            if not request.lenient:
                raise
            refusals[given] = error
            continue
        if searches[0].problem != given.as_run(device):
            progress.note(f"Moved {given} to its bucket, {searches[0].problem}.")
        for search in searches:
            by_shape.setdefault((search.problem.op, *search.problem.key), []).append(search)
    if refusals and not by_shape:
        raise next(iter(refusals.values()))
    announce(list(by_shape.values()), device, request, progress, action)
    return list(map(task_of, by_shape.values())), {p: str(why) for p, why in refusals.items()}


def task_of(searches: Sequence[Search], retimed: Iterable[str] = ()) -> Task:
    """Returns the task for one shape's searches, with the first consumer of each name."""
    consumers: dict[str, Consumer] = {}
    for search in searches:
        consumers.setdefault(search.consumer.name, search.consumer)
    return Task(searches[0].problem, tuple(consumers.values()), frozenset(retimed))


def searches_of(
    task: Task, device: Device, request: Request, action: Action = Action.TUNE
) -> list[Search]:
    """Returns the searches of a task that has been validated."""
    return [search_for(c, task.problem, device, request, action) for c in task.consumers]


def announce(
    shapes: Sequence[Sequence[Search]],
    device: Device,
    request: Request,
    progress: Progress,
    action: Action = Action.TUNE,
) -> None:
    """Tells the user what will be searched. Raises `TuneError` if the space is faulty."""
    check_space(_families_by_shape(shapes), device, request.space, progress.note)
    families = dict.fromkeys(f for searches in shapes for s in searches for f in s.families)
    titles = ", ".join(dict.fromkeys(family.title for family in families))
    count = "1 shape" if len(shapes) == 1 else f"{len(shapes)} shapes"
    progress.note(f"{action} {count} for {device.card} ({device.folder}): {titles}.")


def forecast_of(tasks: Sequence[Task], device: Device, request: Request) -> Forecast:
    """Returns the work of timing every candidate of validated tasks."""
    shapes = [searches_of(task, device, request) for task in tasks]
    # If the only consumer runs few of the kernels, its rule narrows the space.
    return forecast(_families_by_shape(shapes), device, shapes[0][0].space)


def _families_by_shape(shapes: Sequence[Sequence[Search]]) -> dict[Problem, list[Family[Any]]]:
    return {
        searches[0].problem: list(dict.fromkeys(f for s in searches for f in s.families))
        for searches in shapes
    }


def toolchains(tasks: Sequence[Task], device: Device, request: Request) -> set[str]:
    """Returns the toolchain of every family that will race. A missing one is fetched here."""
    one_of_each_kind = {(task.problem.kind, task.consumers): task for task in reversed(tasks)}
    examples = {
        family: search.problem
        for task in one_of_each_kind.values()
        for search in searches_of(task, device, request)
        for family in search.families
        if family.backend in OWN_BACKENDS
    }
    return {
        recipe.toolchain()
        for family, problem in examples.items()
        for entry in family.rank(problem, device, request.space, 1).entries
        for recipe in family.recipes(problem, device, entry.candidate)
    }
