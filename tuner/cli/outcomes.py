"""Prints a tuning run's errors and warnings, its `--json` output, and the rankings of `--list`.

An `Outcome` is the result of tuning one shape for one consumer's table, so a shape that is tuned
for both dispatch and AITER has two.
"""

import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import click

from tuner import csvfile
from tuner.cli.leaders import Board, trial_record
from tuner.cli.options import print_json
from tuner.cli.terminal import say
from tuner.devices import Device
from tuner.grouping import grouped
from tuner.kernels import registry
from tuner.kernels.family import Ranked
from tuner.ops.problem import Problem
from tuner.search.leaderboard import Standing, first_places, standings
from tuner.search.outcome import Change, Outcome
from tuner.tables.layout import DISPATCH, PREDICTED

# At most this many shapes are named for each cause of failure.
SHOWN_FAILURES = 3


def print_documents(
    outcomes: Sequence[Outcome], results: Path | None, boards: Sequence[Board]
) -> None:
    """Prints the JSON of a run, with one object for each shape.

    `results` is None if nothing was saved. `boards` are the leaderboards that `--top` or `--kernel`
    asked for, and each becomes the `top` list of its shape.
    """
    documents = {
        shape: _shape_document(of_shape, results) for shape, of_shape in by_shape(outcomes).items()
    }
    for board in boards:
        race = board.race
        leaders = first_places(board.standings, board.shown)
        top = [trial_record(race, standing) for standing in leaders]
        documents[race.device, race.problem]["top"] = top
    print_json(list(documents.values()))


def by_shape(outcomes: Sequence[Outcome]) -> dict[tuple[Device, Problem], list[Outcome]]:
    """Groups the outcomes by device and shape. A group has one outcome for each consumer."""
    return grouped(outcomes, lambda outcome: (outcome.device, outcome.problem))


def print_faults(outcomes: Sequence[Outcome]) -> int:
    """Prints every wrong kernel and every fault, and returns the exit code.

    The code is 1 if a shape failed, was cut short, or was not reached before `--budget` ran out.
    """
    shapes = by_shape(outcomes)
    for (_, problem), of_shape in shapes.items():
        # A shape's outcomes share one list of trials, so the first has all the wrong kernels.
        for wrong in _wrong_kernels(of_shape[0]):
            verdict = f"{wrong.status}: {wrong.cause}".removesuffix(": ")
            say(f"warning: {problem}: {wrong.candidate} is refuted: {verdict}", err=True)
    for outcome in outcomes:
        if outcome.change is Change.UNTIMED:
            say(
                f"{_subject(outcome)}: its row is kept, since a time is missing: {outcome.reason}",
                err=True,
            )
    faults = grouped((outcome for outcome in outcomes if _fault(outcome)), _fault)
    for fault, affected in faults.items():
        for outcome in affected[:SHOWN_FAILURES]:
            say(f"error: {_subject(outcome)}: {fault}", err=True)
        unnamed = affected[SHOWN_FAILURES:]
        if unnamed:
            say(f"error: the same for {len(unnamed):,} more; --json lists them", err=True)
    left = [outcome for outcome in outcomes if outcome.change is Change.LEFT]
    if left:
        unfinished = f"{len(left):,} of {len(shapes):,}"
        say(f"The budget ended with {unfinished} left; run the same command to continue.", err=True)
    return 1 if faults or left else 0


def print_rankings(
    rankings: Mapping[Problem, list[Ranked] | str], device: Device, as_json: bool
) -> int:
    """Prints the output of `--list` as CSV or JSON. Returns 1 if a shape has no candidate."""
    records = []
    why_empty = {}
    for problem, ranking in rankings.items():
        if isinstance(ranking, str):  # the shape has no candidate, and the string says why
            why_empty[problem] = ranking
            continue
        for rank, entry in enumerate(ranking, 1):
            candidate = entry.candidate
            record = problem.cells() | {
                "rank": str(rank),
                "kernelName": candidate.kernel,
                "split_k": str(candidate.split_k),
                "backend": candidate.backend,
            }
            tile = registry.tile_columns(problem, device, candidate)
            records.append(record | {name: str(size) for name, size in tile.items()})
    if as_json:
        print_json(records)
    elif records:
        columns = dict.fromkeys(name for record in records for name in record)
        click.echo(csvfile.render(list(columns), records), nl=False)
    for problem, why in why_empty.items():
        say(f"error: {problem}: {why}", err=True)
    return 1 if why_empty else 0


def _wrong_kernels(outcome: Outcome) -> list[Standing]:
    """Returns the race's kernels that gave a wrong result, including single MoE stages."""
    if all(trial.verdict.passed for trial in outcome.trials):
        return []
    return [standing for standing in standings(outcome) if standing.is_wrong]


def _subject(outcome: Outcome) -> str:
    """Returns the shape's name for a message, with its consumer unless that is dispatch."""
    is_plain = outcome.table in (DISPATCH, PREDICTED)
    return str(outcome.problem) if is_plain else f"{outcome.problem}, for {outcome.table}"


def _fault(outcome: Outcome) -> str:
    """Returns the error to print for a failed or cut-short shape, and otherwise an empty string."""
    if outcome.row and outcome.is_cut_short and outcome.change is not Change.UNTIMED:
        return f"its search was cut short, so tune it again: {outcome.row['cut_short']}"
    return outcome.reason if outcome.change is Change.FAILED else ""


def _shape_document(outcomes: Sequence[Outcome], results: Path | None) -> dict[str, Any]:
    """Returns one shape's JSON: its first outcome, and its other outcomes under `others`."""
    first, *others = outcomes
    return {
        "op": first.problem.op,
        "device": first.device.folder,
        "shape": dataclasses.asdict(first.problem),
        **_outcome_document(first, results),
        "others": {outcome.table: _outcome_document(outcome, results) for outcome in others},
    }


def _outcome_document(outcome: Outcome, results: Path | None) -> dict[str, Any]:
    row = outcome.row
    tile = registry.tile_columns(outcome.problem, outcome.device, row.candidate) if row else {}
    return {
        "change": outcome.change,
        "measured": bool(row and row.time_us),
        "table": results and outcome.table_id.path(results),
        "row": row.record() if row else None,
        "tile": tile,
        "gain": round(row.gain, 3) if row and row.gain else None,
        "baseline_fault": outcome.baseline_fault,
        "candidates": outcome.valid,
        "timed": outcome.timed,
        "rejected": outcome.rejected,
        "refuted": [str(wrong.candidate) for wrong in _wrong_kernels(outcome)],
        "reason": outcome.reason,
    }
