"""Prints what a run found. Each function returns the exit code."""

import dataclasses
import itertools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import click

from tuner import csvfile
from tuner.cli.options import print_json
from tuner.cli.terminal import print_table
from tuner.devices import Device
from tuner.kernels import registry
from tuner.kernels.family import Ranking, explain_rejections
from tuner.ops.problem import Problem
from tuner.search.request import Change, Outcome
from tuner.tables.store import Kind, table_path

_MEASURED = ("us", "TFLOP/s", "roofline", "gain", "timed")
_PREDICTED = ("est. us", "registers", "spills", "LDS", "waves", "candidates")


def print_outcomes(outcomes: Sequence[Outcome], results: Path, as_json: bool) -> int:
    if as_json:
        print_json([outcome_document(outcome) for outcome in outcomes])
    else:
        with_rows = sorted((outcome for outcome in outcomes if outcome.row), key=_table_of)
        for _, group in itertools.groupby(with_rows, _table_of):
            _print_winners(list(group), results)
    for outcome in outcomes:
        if outcome.change is Change.FAILED:
            click.echo(f"error: {outcome.problem}: {outcome.reason}", err=True)
    if left := sum(outcome.change is Change.LEFT for outcome in outcomes):
        unfinished = f"{left:,} of {len(outcomes):,}"
        click.echo(f"The budget ended with {unfinished} left; the same command goes on.", err=True)
    return 0 if all(outcome.row for outcome in outcomes) else 1


def outcome_document(outcome: Outcome) -> dict[str, Any]:
    return {
        "op": outcome.problem.op,
        "device": outcome.device.folder,
        "shape": dataclasses.asdict(outcome.problem),
        "change": outcome.change,
        "measured": bool(outcome.row and outcome.row.time_us),
        "row": outcome.row.record() if outcome.row else None,
        "tile": (
            registry.tile_columns(outcome.problem, outcome.device, outcome.row.candidate)
            if outcome.row
            else {}
        ),
        "candidates": outcome.valid,
        "timed": outcome.timed,
        "rejected": outcome.rejected,
        "reason": outcome.reason,
    }


def print_rankings(rankings: Mapping[Problem, Ranking], device: Device, as_json: bool) -> int:
    records = [
        problem.cells()
        | {"rank": str(rank), "kernelName": entry.candidate.kernel}
        | {"split_k": str(entry.candidate.split_k), "backend": entry.candidate.backend}
        | {n: str(v) for n, v in registry.tile_columns(problem, device, entry.candidate).items()}
        for problem, ranking in rankings.items()
        for rank, entry in enumerate(ranking.entries, 1)
    ]
    if as_json:
        print_json(records)
    elif records:
        columns = dict.fromkeys(name for record in records for name in record)
        click.echo(csvfile.render(list(columns), records), nl=False)
    empty = {problem: ranking for problem, ranking in rankings.items() if not ranking.entries}
    for problem, ranking in empty.items():
        click.echo(f"error: {problem}: {explain_rejections(ranking.rejected)}", err=True)
    return 1 if empty else 0


def _table_of(outcome: Outcome) -> tuple[tuple[str, int], str]:
    return outcome.device.key, outcome.problem.op


def _print_winners(outcomes: list[Outcome], results: Path) -> None:
    first = outcomes[0]
    is_predicted = first.change is Change.PREDICTED
    # Columns in which all shapes agree go into the title.
    cells = [outcome.problem.cells() for outcome in outcomes]
    shown = [n for n in cells[0] if n == first.problem.axis or len({c[n] for c in cells}) > 1]
    common = [word for word in str(first.problem).split() if word.partition("=")[0] not in shown]
    figures = _PREDICTED if is_predicted else _MEASURED
    rows = [
        [*(shape[name] for name in shown), *_winner_cells(outcome)]
        for outcome, shape in zip(outcomes, cells, strict=True)
    ]
    columns = [*shown, "winner", "split", *figures, *(() if is_predicted else ("row",))]
    title = f"{' '.join(common)} on {first.device.card}"
    print_table(title, columns, rows, numeric={*shown, "split", *figures})
    kind = Kind.PREDICTED if is_predicted else Kind.MEASURED
    caveat = "Predicted by a model: nothing was timed. " if is_predicted else ""
    click.echo(f"{caveat}Table: {table_path(results, first.device.key, first.problem.op, kind)}")


def _winner_cells(outcome: Outcome) -> list[str]:
    row = outcome.row
    assert row is not None
    kernel = [row["kernelName"], row["split_k"]]
    if row.time_us is None:
        resources = ("predicted_us", "registers", "spills", "lds_bytes", "occupancy")
        return [*kernel, *(row[name] for name in resources), f"{outcome.valid:,}"]
    baseline_us = row.number("baseline_us")
    return [
        *kernel,
        f"{row.time_us:.1f}",
        row["tflops"],
        f"{outcome.problem.roofline_us(outcome.device) / row.time_us:.0%}",
        f"{baseline_us / row.time_us:.2f}x" if baseline_us else "",
        str(outcome.timed),
        outcome.change,
    ]
