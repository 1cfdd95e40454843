"""Lists or tunes the shapes of any tuning command, and prints the result."""

import contextlib
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import click

from tuner import paths
from tuner.all_consumers import consumers_for
from tuner.cli import leaders, outcomes, tuning
from tuner.cli.leaders import Board
from tuner.cli.progress import open_progress
from tuner.cli.space_flags import space_of
from tuner.cli.winners import print_winners
from tuner.consumers.base import Consumer
from tuner.devices import Device
from tuner.errors import TuneError
from tuner.executors import Executor
from tuner.explore.spaces import space_size
from tuner.files import require_writable
from tuner.ops.problem import Problem
from tuner.search import plan, run
from tuner.search.leaderboard import best_splits, standings, with_resources
from tuner.search.outcome import Outcome
from tuner.search.request import Mode, Progress, Request
from tuner.shapes.shape import Shape
from tuner.tables.layout import PREDICTED


class FinishedRun(NamedTuple):
    """Holds a tuning command's exit code and the outcomes of its shapes."""

    exit_code: int
    outcomes: Sequence[Outcome] = ()
    saved_in: Path | None = None
    """The results folder, if the run saved its rows there."""


def tune_shapes(
    problems: Sequence[Problem],
    *,
    target: Device | None,
    backend: tuple[str, ...] | None,
    consumer: str | None,
    mode: str | None,
    listed: int | None,
    top: int | None,
    trials: Path | None,
    no_save: bool,
    jobs: int | None,
    budget: float | None,
    ray: str | None,
    results: Path | None,
    as_json: bool,
    lenient: bool = False,
    routes: Mapping[Problem, Sequence[Consumer]] | None = None,
    layers: Sequence[Shape] = (),
    **space_flags: Any,
) -> FinishedRun:
    """Tunes or lists the shapes as the flags ask. `layers` gives their names in a model."""
    request = Request(
        problems=problems,
        results=paths.results_dir(results),
        targets=[target] if target else [],
        mode=Mode(mode.lower()) if mode else None,
        backends=backend,
        space=space_of(**space_flags),
        consumers=consumers_for(consumer, backend),
        routes=routes or {},
        budget_s=budget,
        lenient=lenient,
    )
    if listed:
        if top or trials:
            raise TuneError("--list builds nothing, so it has no --top or --trials; leave it out")
        return FinishedRun(_list(request, tuning.default_device(target, ray), listed, as_json))
    if trials:
        _require_trials_file(trials, request.results)
    # A prediction keeps only `max_compiled` estimates, so a longer leaderboard raises that limit.
    most = max(request.settings.max_compiled, top or len(request.space.kernels or ()))
    has_boards = bool(top) or request.space.needs_every_kernel
    if has_boards:
        request = replace(request, settings=replace(request.settings, max_compiled=most))

    with _folder(request.results, no_save) as folder, tuning.working(jobs, ray) as working:
        finished = run.tune(replace(request, results=folder), *working)
        # A race has an outcome for each consumer, and they all share its trials.
        races = [of_shape[0] for of_shape in outcomes.by_shape(finished).values()]
        boards = _boards(races, request, top, working) if has_boards else []
    saved_in = None if no_save else request.results
    if trials:
        complete = boards if top else [Board(race, standings(race), 0) for race in races]
        count = leaders.write_trials(trials, complete)
        click.echo(f"Wrote {count:,} candidates to {trials}.", err=True)
    if as_json:
        outcomes.print_documents(finished, saved_in, boards)
    else:
        if top or request.space.is_narrowed:
            is_predicted = finished[0].table == PREDICTED
            action = plan.Action.PREDICT if is_predicted else plan.Action.TUNE
            _print_space(request, finished[0].device, action)
            click.echo()
        for board in boards:
            leaders.print_leaderboard(board)
        print_winners(finished, layers, saved_in)
    return FinishedRun(outcomes.print_faults(finished), finished, saved_in)


def _list(request: Request, device: Device, count: int, as_json: bool) -> int:
    rankings = run.rank(request, device, open_progress(), count)
    if request.space.is_narrowed:
        _print_space(request, device, plan.Action.LIST)
    return outcomes.print_rankings(rankings, device, as_json)


def _print_space(request: Request, device: Device, action: plan.Action) -> None:
    """Prints the size of the first shape's space. With `--list`, it prints to standard error."""
    for given in request.problems:
        with contextlib.suppress(TuneError):  # `tune run` goes on past a shape without a family
            _, problem, families, space = plan.searches_for(given, device, request, action)[0]
            size = space_size(families, problem, device, space)
            which = "" if len(request.problems) == 1 else f" for {problem}"
            leaders.print_space(size, which, err=action is plan.Action.LIST)
            return


def _require_trials_file(path: Path, results: Path) -> None:
    """Raises before the run if the file cannot be written, or could be mistaken for a table."""
    if path.suffix.lower() != ".csv" or path.is_dir():
        raise TuneError(f"--trials is '{path}'; name a file that ends in .csv")
    if path.resolve().is_relative_to(results.resolve()) and results.resolve() != Path.cwd():
        raise TuneError(f"--trials is '{path}', among the tables; name a file outside {results}")
    require_writable(path.parent)


@contextlib.contextmanager
def _folder(results: Path, no_save: bool) -> Iterator[Path]:
    """Yields the folder that the run works in. With `--no-save` it is an empty, temporary one."""
    if no_save:
        with tempfile.TemporaryDirectory(prefix="tune-") as folder:
            yield Path(folder)
    else:
        yield results


def _boards(
    races: Sequence[Outcome], request: Request, top: int | None, working: tuple[Executor, Progress]
) -> list[Board]:
    """Returns each race's leaderboard: the first `top`, or else each kernel of `--kernel`."""
    boards = []
    for race in races:
        ordered = standings(race) if top else best_splits(standings(race))
        count = top or len(ordered)
        ranked = with_resources(race, ordered, count, *working, request.settings)
        boards.append(Board(race, ranked, count))
    return boards
