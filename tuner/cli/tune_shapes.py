"""The body of every tuning command, such as `tune gemm` and `tune run`.

`tune_shapes` turns the flags into a `Request`, runs the search, and prints the result. With
`--top` or `--kernel`, it also prints a `Board` for each shape, which is the shape's leaderboard.
"""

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
from tuner.values import counted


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
    """Tunes the shapes, or with `--list` only ranks their candidates, and prints the result.

    Most arguments are the flags of `tuning.search_options`, and `listed` is the N of `--list N`.

    Args:
        lenient: Whether to go on past a shape that no kernel can run, instead of raising.
        routes: The consumers to tune each shape for, if they differ between shapes.
        layers: A model's shapes, which are used only to label the output with layer names.
        space_flags: The flags that `space_of` takes.
    """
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
        return FinishedRun(
            _list_candidates(request, tuning.default_device(target, ray), listed, as_json)
        )
    if trials:
        _require_trials_file(trials, request.results)
    has_boards = bool(top) or request.space.has_kernels_from_flag
    if has_boards:
        # Without a GPU, a run predicts the winner and keeps only its `max_compiled` best
        # candidates. Increase that limit if the board needs more.
        board_length = top or len(request.space.kernels or ())
        max_compiled = max(request.settings.max_compiled, board_length)
        request = replace(request, settings=replace(request.settings, max_compiled=max_compiled))

    with (
        _working_folder(request.results, no_save) as folder,
        tuning.working(jobs, ray) as (executor, progress),
    ):
        finished = run.tune(replace(request, results=folder), executor, progress)
        # A shape has one outcome for each consumer. Each has all the trials, so the first will do.
        per_shape = [of_shape[0] for of_shape in outcomes.by_shape(finished).values()]
        boards = _leaderboards(per_shape, request, top, executor, progress) if has_boards else []
    saved_in = None if no_save else request.results
    if trials:
        _write_trials(trials, per_shape, boards if top else None)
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


def _write_trials(file: Path, per_shape: Sequence[Outcome], top_boards: list[Board] | None) -> None:
    """Writes every candidate that was tried into the file of `--trials`.

    A board of `--top` prints only its leaders, but holds all candidates, and the leaders' registers
    and spills. So those boards are written where they exist.
    """
    boards = top_boards or [Board(outcome, standings(outcome), shown=0) for outcome in per_shape]
    count = leaders.write_trials(file, boards)
    click.echo(f"Wrote {counted(count, 'candidate')} to {file}.", err=True)


def _list_candidates(request: Request, device: Device, count: int, as_json: bool) -> int:
    """Prints each shape's `count` best-ranked candidates, and returns the exit code."""
    rankings = run.rank(request, device, open_progress(), count)
    if request.space.is_narrowed:
        _print_space(request, device, plan.Action.LIST)
    return outcomes.print_rankings(rankings, device, as_json)


def _print_space(request: Request, device: Device, action: plan.Action) -> None:
    """Prints the count of candidates for the first shape that some kernel can run.

    With `--list`, standard output is a CSV file, so the count goes to standard error.
    """
    for given in request.problems:
        with contextlib.suppress(TuneError):
            _, problem, families, space = plan.searches_for(given, device, request, action)[0]
            size = space_size(families, problem, device, space)
            for_shape = "" if len(request.problems) == 1 else f" for {problem}"
            leaders.print_space(size, for_shape, err=action is plan.Action.LIST)
            return


def _require_trials_file(path: Path, results: Path) -> None:
    """Raises before the run if the file cannot be written, or could be mistaken for a table."""
    if path.suffix.lower() != ".csv" or path.is_dir():
        raise TuneError(f"--trials is '{path}'; name a file that ends in .csv")
    is_among_tables = path.resolve().is_relative_to(results.resolve())
    # With `--results .`, every plain file name lies among the tables, and has to be allowed.
    if is_among_tables and results.resolve() != Path.cwd():
        raise TuneError(f"--trials is '{path}', among the tables; name a file outside {results}")
    require_writable(path.parent)


@contextlib.contextmanager
def _working_folder(results: Path, no_save: bool) -> Iterator[Path]:
    """Yields the folder that the run works in. With `--no-save` it is an empty, temporary one."""
    if no_save:
        with tempfile.TemporaryDirectory(prefix="tune-") as folder:
            yield Path(folder)
    else:
        yield results


def _leaderboards(
    per_shape: Sequence[Outcome],
    request: Request,
    top: int | None,
    executor: Executor,
    progress: Progress,
) -> list[Board]:
    """Returns each shape's leaderboard, which shows the `top` best or the kernels of `--kernel`."""
    boards = []
    for outcome in per_shape:
        ordered = standings(outcome) if top else best_splits(standings(outcome))
        count = top or len(ordered)
        ranked = with_resources(outcome, ordered, count, executor, progress, request.settings)
        boards.append(Board(outcome, ranked, shown=count))
    return boards
