"""Queues the compiles that a run will need, before each shape's search (its race) asks for them.

A race's first batch of candidates, its opening, does not depend on any timing, and a model's shapes
share most of those candidates. When all openings are queued together, related kernels compile in
one source file and no core waits for a race to start. Planning changes only the time at which a
kernel is compiled, and never which kernels are timed. The driver runs `queue_builds` in a thread.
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
    """The recipes of the candidates that rank next, which later batches often choose."""


class _FamilySearch(NamedTuple):
    """One family's search of a shape, or of one stage of a MoE layer."""

    family: Family[Any]
    problem: Problem
    surely_timed: int
    """How many of the opening's candidates are sure to be timed."""
    max_timed: int
    """The most candidates that the search may time."""


def queue_builds(builder: Builder, tasks: Sequence[Task], device: Device, request: Request) -> None:
    """Queues each task's builds, with earlier tasks first, until the builder is closed."""
    for priority, task in enumerate(tasks):
        if builder.is_closed:
            return
        # An error can be ignored here, because the shape's race raises it again and reports it.
        with contextlib.suppress(TuneError):
            expected = expected_builds(task, device, request)
            builder.submit(expected.opening, priority)
            builder.submit(expected.guesses, priority, is_guess=True)


def expected_builds(task: Task, device: Device, request: Request) -> ExpectedBuilds:
    """Returns the builds that the race of a task, which is one shape, is expected to ask for.

    A family whose ranking marks no candidate for the opening (`entry.is_in_opening`) is left out.
    """
    expected = ExpectedBuilds([], [])
    for search in plan.searches_of(task, device, request):
        if search.consumer.name in task.retimed:
            continue  # only the existing row and the default are timed, so nothing is searched
        for family, problem, surely_timed, max_timed in _family_searches(search, device, request):
            entries = family.rank(problem, device, search.space, max_timed).entries
            if not any(entry.is_in_opening for entry in entries):
                continue
            for place, entry in enumerate(entries):
                if search.consumer.why_refuses(family, problem, device, entry.candidate):
                    continue
                recipes = family.recipes(problem, device, entry.candidate)
                if entry.is_in_opening and place < surely_timed:
                    expected.opening.extend(recipes)
                else:
                    expected.guesses.extend(recipes)
    return expected


def _family_searches(
    search: plan.Search, device: Device, request: Request
) -> Iterator[_FamilySearch]:
    """Yields a search for each family that tune compiles, or for each stage of a staged family.

    A staged family searches a MoE layer's two GEMMs separately. A stage plan is one way to cut the
    layer into stages, such as both GEMMs at one `block_m`. A race first times `timed_at_a_glance`
    candidates for each stage of the best-ranked plans. Only the fastest plan gets more timings.
    """
    settings = request.settings
    for family in search.families:
        is_compiled_by_library = isinstance(family, NeedsPreparing)
        if family.role is not Role.TUNED or is_compiled_by_library or family.why_unavailable():
            continue
        if not isinstance(family, Staged):
            yield _FamilySearch(family, search.problem, settings.max_timed, settings.max_timed)
            continue
        stage_plans = family.stage_plans(search.problem, device, search.space)
        for stages in stage_plans[: settings.stage_plans]:
            for stage in stages:
                for stage_family in registry.families_for(stage, device, [family.backend]):
                    yield _FamilySearch(
                        stage_family, stage, settings.timed_at_a_glance, settings.timed_in_a_stage
                    )
