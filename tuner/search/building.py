"""From candidates to trials, in the order in which their builds finish."""

import time
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import dataclass

from tuner.build.builder import Builder
from tuner.build.recipe import Build, Failure
from tuner.devices import Device
from tuner.kernels import registry
from tuner.kernels.candidate import Candidate
from tuner.measure.trial import Trial
from tuner.ops.problem import Problem


@dataclass(frozen=True)
class Order:
    problem: Problem
    candidate: Candidate
    builds: Sequence[Future[Build | Failure]]


def order_builds(
    builder: Builder, device: Device, wanted: Iterable[tuple[Problem, Candidate]], priority: float
) -> list[Order]:
    listed = [
        (
            problem,
            candidate,
            registry.family_of(problem, device, candidate).recipes(problem, device, candidate),
        )
        for problem, candidate in wanted
    ]
    futures = iter(builder.submit((r for *_, recipes in listed for r in recipes), priority))
    return [Order(p, c, [next(futures) for _ in recipes]) for p, c, recipes in listed]


def as_built(orders: Sequence[Order], deadline: float) -> Iterator[tuple[Order, Trial | Failure]]:
    """Ends early at the deadline, on the monotonic clock."""
    waiting = list(orders)
    while waiting and time.monotonic() < deadline:
        unfinished = {future for order in waiting for future in order.builds if not future.done()}
        ready = next((order for order in waiting if unfinished.isdisjoint(order.builds)), None)
        if ready is None:
            wait(unfinished, min(1, deadline - time.monotonic()), FIRST_COMPLETED)
            continue
        waiting.remove(ready)
        results = [future.result() for future in ready.builds]
        failure = next((result for result in results if isinstance(result, Failure)), None)
        builds = tuple(result for result in results if isinstance(result, Build))
        yield ready, failure or Trial(ready.problem, ready.candidate, builds)
