"""Checks a run's shapes before anything is built, and works out what to search for each shape.

Commands call `validate`, which turns their `Request` into a `Task` for each shape. A shape may be
tuned for several consumers at once, such as dispatch and AITER. Each consumer can run different
kernels, so a task has a `Search` for each of its consumers.
"""

import itertools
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
    COMPILE = "Compiling the top candidates of"


class Search(NamedTuple):
    """Names the families and the space to search for one consumer and one shape."""

    consumer: Consumer
    problem: Problem
    """The shape under which the consumer's table stores the row, with any size rounded up."""
    families: list[Family[Any]]
    space: Space


def searches_for(
    given: Problem, device: Device, request: Request, action: Action = Action.TUNE
) -> list[Search]:
    """Returns a search for each consumer that has a kernel family for the shape.

    `given` is the shape as the user gave it, before any consumer rounds its sizes.

    Raises:
        TuneError: No consumer has a family for the shape, or a named backend cannot run here.
    """
    searches, refusals = [], []
    for consumer in request.consumers_of(given):
        try:
            searches.append(search_for(consumer, given, device, request, action))
        except TuneError as error:
            if error.reason.code == "backend unavailable" and request.backends:  # from `--backend`
                raise
            refusals.append(error)
    if not searches:
        # Prefer a "no estimate" error, which tells the user that a GPU could tune the shape.
        # Otherwise raise the first consumer's error.
        no_estimate = [error for error in refusals if error.reason.code == "no estimate"]
        raise (no_estimate or refusals)[0]
    # `--list` and a prediction show only the first consumer's candidates.
    return searches if action in (Action.TUNE, Action.COMPILE) else searches[:1]


def search_for(
    consumer: Consumer, given: Problem, device: Device, request: Request, action: Action
) -> Search:
    """Returns what an action searches for one consumer. Raises `TuneError` if it has no family."""
    problem = consumer.lookup_shape(given, device)  # rounded as the consumer's lookup rounds it
    space = consumer.narrowed(request.space)  # without the kernels that the consumer cannot run
    problem.require_fit(device)
    families = searched_families(consumer, problem, device, request)
    if action in (Action.PREDICT, Action.LIST):
        # These actions time nothing, so they need a cost model, which only `tune`'s own backends
        # have. `--list` shows a consumer's kernels, such as AITER's, after ours, and a prediction
        # leaves them out.
        consumer_families = [family for family in families if family.backend not in OWN_BACKENDS]
        families = estimating_families(families, problem, device, space)
        if action is Action.LIST:
            families += consumer_families
        elif not families:
            raise TuneError(
                f"only {consumer_families[0].title} runs {problem}, "
                "and nothing predicts its kernels",
                code="no estimate",
                remedy=f"tune it on {device.card}",
            )
    return Search(consumer, problem, families, space)


def validate(
    request: Request, device: Device, progress: Progress, action: Action = Action.TUNE
) -> tuple[list[Task], dict[Problem, str]]:
    """Makes a task for each distinct shape, and tells the user what will be searched.

    Returns:
        The tasks, and the reason for each shape that cannot be tuned. Such a shape raises instead,
        unless `request.lenient` is set and another shape can be tuned.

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
        was_rounded = searches[0].problem != given.with_device_defaults(
            device
        )  # `with_device_defaults` only adds defaults
        if was_rounded:
            progress.note(f"Moved {given} to its bucket, {searches[0].problem}.")
        # Two given shapes may round to the same shape, and then share a task.
        for search in searches:
            shape_key = (search.problem.op, *search.problem.key)
            by_shape.setdefault(shape_key, []).append(search)
    if refusals and not by_shape:
        raise next(iter(refusals.values()))
    announce(list(by_shape.values()), device, request, progress, action)
    tasks = [task_of(searches) for searches in by_shape.values()]
    return tasks, {problem: str(error) for problem, error in refusals.items()}


def task_of(searches: Sequence[Search], retimed: Iterable[str] = ()) -> Task:
    """Returns the task for one shape's searches. A consumer that occurs twice is kept once.

    `retimed` names the consumers whose existing row is only timed again, without a search.
    """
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
    """Checks the space that the user asked for, and tells the user what will be searched.

    `shapes` has the searches of each shape.

    Raises:
        TuneError: The space has an unknown axis or kernel, or has no candidate.
    """
    check_space(_families_by_shape(shapes), device, request.space, progress.note)
    families = _distinct_families(itertools.chain.from_iterable(shapes))
    titles = ", ".join(dict.fromkeys(family.title for family in families))
    count = "1 shape" if len(shapes) == 1 else f"{len(shapes)} shapes"
    progress.note(f"{action} {count} for {device.card} ({device.folder}): {titles}.")


def forecast_of(tasks: Sequence[Task], device: Device, request: Request) -> Forecast:
    """Estimates the work of an exhaustive search of validated tasks."""
    shapes = [searches_of(task, device, request) for task in tasks]
    # A search's space, unlike `request.space`, leaves out the kernels that its consumer cannot run.
    first_search = shapes[0][0]
    return forecast(_families_by_shape(shapes), device, first_search.space)


def _families_by_shape(shapes: Sequence[Sequence[Search]]) -> dict[Problem, list[Family[Any]]]:
    return {searches[0].problem: _distinct_families(searches) for searches in shapes}


def _distinct_families(searches: Iterable[Search]) -> list[Family[Any]]:
    return list(dict.fromkeys(family for search in searches for family in search.families))


def toolchains(tasks: Sequence[Task], device: Device, request: Request) -> set[str]:
    """Returns the names of the toolchains that will compile the tasks' kernels.

    A missing toolchain is fetched. A consumer's own kernels, such as AITER's, are left out.
    """
    # Shapes of one `kind` (op, types and layouts) have the same families, so one task is enough for
    # each kind. `reversed` makes the dictionary keep the first such task.
    example_tasks = {(task.problem.kind, task.consumers): task for task in reversed(tasks)}
    example_problems = {}
    for task in example_tasks.values():
        for search in searches_of(task, device, request):
            for family in search.families:
                if family.backend in OWN_BACKENDS:
                    example_problems[family] = search.problem
    # Only a build recipe knows its toolchain, so ask the recipes of each family's top candidate.
    names = set()
    for family, problem in example_problems.items():
        for entry in family.rank(problem, device, request.space, 1).entries:
            for recipe in family.recipes(problem, device, entry.candidate):
                names.add(recipe.toolchain())
    return names
