"""Prints what a run found. Each function returns the exit code."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import click

from tuner import csvfile
from tuner.cli.options import print_json
from tuner.cli.terminal import print_table
from tuner.devices import Device
from tuner.grouping import grouped
from tuner.kernels import registry
from tuner.kernels.family import Ranked
from tuner.ops.problem import Problem
from tuner.search.outcome import Change, Outcome
from tuner.search.request import Request
from tuner.tables.layout import DISPATCH, PREDICTED

# This many shapes are named, of those that failed for one reason.
SHOWN_FAILURES = 3

_MEASURED = ("us", "TFLOP/s", "roofline", "default us", "gain", "timed")
_PREDICTED = ("est. us", "registers", "spills", "LDS", "waves", "candidates")


def print_outcomes(outcomes: Sequence[Outcome], request: Request, as_json: bool) -> int:
    """Prints each table's winners and every fault. It returns 1 if a shape has no whole row."""
    shapes = grouped(outcomes, lambda outcome: (outcome.device, outcome.problem)).values()
    if as_json:
        print_json([_shape_document(of_shape, request) for of_shape in shapes])
    else:
        won = (outcome for outcome in outcomes if outcome.row)
        for of_table in grouped(won, lambda outcome: (outcome.device, outcome.table_id)).values():
            _print_winners(of_table, request)
    for of_shape in shapes:
        wrong = {row.candidate: row["cause"] for o in of_shape for row in o.refutations}
        for candidate, cause in wrong.items():
            click.echo(f"{of_shape[0].problem}: {candidate} is refuted: {cause}", err=True)
    for outcome in outcomes:
        if outcome.change is Change.UNTIMED:
            click.echo(f"{_subject(outcome)}: its row stays, untimed: {outcome.reason}", err=True)
    faults = grouped((outcome for outcome in outcomes if _fault(outcome)), _fault)
    for fault, alike in faults.items():
        for outcome in alike[:SHOWN_FAILURES]:
            click.echo(f"error: {_subject(outcome)}: {fault}", err=True)
        if others := alike[SHOWN_FAILURES:]:
            click.echo(f"error: the same for {len(others):,} more; --json lists them", err=True)
    if left := sum(outcome.change is Change.LEFT for outcome in outcomes):
        unfinished = f"{left:,} of {len(shapes):,}"
        click.echo(f"The budget ended with {unfinished} left; the same command goes on.", err=True)
    return 1 if faults or left else 0


def print_rankings(
    rankings: Mapping[Problem, list[Ranked] | str], device: Device, as_json: bool
) -> int:
    records = [
        problem.cells()
        | {"rank": str(rank), "kernelName": entry.candidate.kernel}
        | {"split_k": str(entry.candidate.split_k), "backend": entry.candidate.backend}
        | {n: str(v) for n, v in registry.tile_columns(problem, device, entry.candidate).items()}
        for problem, ranking in rankings.items()
        if not isinstance(ranking, str)
        for rank, entry in enumerate(ranking, 1)
    ]
    if as_json:
        print_json(records)
    elif records:
        columns = dict.fromkeys(name for record in records for name in record)
        click.echo(csvfile.render(list(columns), records), nl=False)
    empty = {problem: why for problem, why in rankings.items() if isinstance(why, str)}
    for problem, why in empty.items():
        click.echo(f"error: {problem}: {why}", err=True)
    return 1 if empty else 0


def _subject(outcome: Outcome) -> str:
    is_plain = outcome.table in (DISPATCH, PREDICTED)
    return str(outcome.problem) if is_plain else f"{outcome.problem}, for {outcome.table}"


def _fault(outcome: Outcome) -> str:
    if outcome.row and outcome.is_cut_short and outcome.change is not Change.UNTIMED:
        return f"its search was cut short, so tune it again: {outcome.row['cut_short']}"
    return outcome.reason if outcome.change is Change.FAILED else ""


def _shape_document(outcomes: Sequence[Outcome], request: Request) -> dict[str, Any]:
    """Describes the shape's first table, and its other tables under `others`."""
    first, *others = outcomes
    return {
        "op": first.problem.op,
        "device": first.device.folder,
        "shape": dataclasses.asdict(first.problem),
        **_document(first, request),
        "others": {outcome.table: _document(outcome, request) for outcome in others},
    }


def _document(outcome: Outcome, request: Request) -> dict[str, Any]:
    row = outcome.row
    tile = registry.tile_columns(outcome.problem, outcome.device, row.candidate) if row else {}
    return {
        "change": outcome.change,
        "measured": bool(row and row.time_us),
        "table": outcome.table_id.path(request.results),
        "row": row.record() if row else None,
        "tile": tile,
        "gain": round(row.gain, 3) if row and row.gain else None,
        "baseline_fault": outcome.baseline_fault,
        "candidates": outcome.valid,
        "timed": outcome.timed,
        "rejected": outcome.rejected,
        "refuted": [str(wrong.candidate) for wrong in outcome.refutations],
        "reason": outcome.reason,
    }


def _print_winners(outcomes: list[Outcome], request: Request) -> None:
    first = outcomes[0]
    is_predicted = first.table == PREDICTED
    # Columns in which all shapes agree go into the title.
    cells = [outcome.problem.cells() for outcome in outcomes]
    shown = [n for n in cells[0] if n == first.problem.axis or len({c[n] for c in cells}) > 1]
    common = [word for word in str(first.problem).split() if word.partition("=")[0] not in shown]
    figures = list(_PREDICTED if is_predicted else _MEASURED)
    columns = [*shown, "winner", "split", *figures, *(() if is_predicted else ("row",))]
    records = (shape | _winner_cells(o) for o, shape in zip(outcomes, cells, strict=True))
    rows = [[record[name] for name in columns] for record in records]
    title = f"{' '.join(common)} on {first.device.card}"
    if first.table not in (DISPATCH, PREDICTED):
        title += f", for {first.table}"
    print_table(title, columns, rows, numeric={*shown, "split", *figures})
    for why, alike in grouped(outcomes, lambda outcome: outcome.baseline_fault).items():
        if why:
            which = "" if len(alike) == len(outcomes) else f" for {len(alike):,} of these shapes"
            click.echo(f"The default did not run{which}: {why.rstrip('.')}.")
    caveat = "Predicted by a model: nothing was timed. " if is_predicted else ""
    click.echo(f"{caveat}Table: {first.table_id.path(request.results)}")


def _winner_cells(outcome: Outcome) -> dict[str, str]:
    row = outcome.row
    assert row is not None
    cells = {"winner": row["kernelName"], "split": row["split_k"], "row": str(outcome.change)}
    if row.time_us is None:
        resources = ("predicted_us", "registers", "spills", "lds_bytes", "occupancy")
        figures = [*(row[name] for name in resources), f"{outcome.valid:,}"]
        return cells | dict(zip(_PREDICTED, figures, strict=True))
    return cells | {
        "us": f"{row.time_us:.1f}",
        "TFLOP/s": row["tflops"],
        "roofline": f"{outcome.problem.roofline_us(outcome.device) / row.time_us:.0%}",
        "timed": str(outcome.timed),
        "default us": f"{row.baseline_us:.1f}" if row.baseline_us else "",
        "gain": f"{row.gain:.2f}x" if row.gain else "",
    }
