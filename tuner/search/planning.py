"""Queues the builds that a run's races will ask for, before they ask.

A race's first batch, its opening, does not depend on any timing, and a model's shapes share most of
those candidates. When all openings are queued together, related kernels share a file and no core
waits for a race to start. Planning changes only the time at which a kernel is compiled, and never
which kernels are timed.
"""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from tuner.build.builder import Builder
from tuner.build.recipe import Recipe
from tuner.devices import Device
from tuner.errors import TuneError
from tuner.kernels import registry
from tuner.kernels.family import Family, NeedsPreparing, Role, Staged
from tuner.ops.problem import Problem
from tuner.search import plan
from tuner.search.request import Request, Task


class ExpectedBuilds(NamedTuple):
    """What one shape's race is expected to ask for."""

    opening: list[Recipe]
    """The recipes of the candidates that the race times whatever the timings are."""
    guesses: list[Recipe]
    """The recipes of the candidates that rank next, among which its later steps often choose."""


def queue_builds(builder: Builder, tasks: Sequence[Task], device: Device, request: Request) -> None:
    """Queues each task's builds, with earlier tasks first, until the builder is closed."""
    for priority, task in enumerate(tasks):
        if builder.is_closed:
            return
        # The shape's own race meets the same error, and reports it.
        with contextlib.suppress(TuneError):
            expected = expected_builds(task, device, request)
            builder.submit(expected.opening, priority)
            builder.submit(expected.guesses, priority, is_guess=True)


def expected_builds(task: Task, device: Device, request: Request) -> ExpectedBuilds:
    """Returns what the task's race is expected to ask for, in the families with an opening."""
    expected = ExpectedBuilds([], [])
    for search in plan.searches_of(task, device, request):
        if search.consumer.name in task.retimed:
            continue
        for family, problem, certain, most in _searched(search, device, request):
            entries = family.rank(problem, device, search.space, most).entries
            if not any(entry.opens for entry in entries):
                continue
            for place, entry in enumerate(entries):
                if not search.consumer.why_refuses(family, problem, device, entry.candidate):
                    is_certain = entry.opens and place < certain
                    recipes = expected.opening if is_certain else expected.guesses
                    recipes += family.recipes(problem, device, entry.candidate)
    return expected


def _searched(
    search: plan.Search, device: Device, request: Request
) -> Iterator[tuple[Family[Any], Problem, int, int]]:
    """Yields each family with the shape or stage that it searches, and two counts.

    The first count is how many of the opening's candidates are sure to be timed. The second is the
    most candidates that the race may time.
    """
    settings = request.settings
    for family in search.families:
        if (
            family.role is not Role.TUNED
            or isinstance(family, NeedsPreparing)
            or family.why_unavailable()
        ):
            continue
        if not isinstance(family, Staged):
            yield family, search.problem, settings.max_timed, settings.max_timed
            continue
        plans = family.stage_plans(search.problem, device, search.space)[: settings.stage_plans]
        for stage in (stage for stages in plans for stage in stages):
            for owner in registry.families_for(stage, device, [family.backend]):
                yield owner, stage, settings.timed_at_a_glance, settings.timed_in_a_stage
