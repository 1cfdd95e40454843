"""Prints what a run found. Each function returns the exit code."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import click

from tuner import csvfile, paths
from tuner.cli.options import print_json
from tuner.cli.terminal import print_table
from tuner.devices import Device
from tuner.grouping import grouped
from tuner.kernels import registry
from tuner.kernels.family import Ranked
from tuner.ops.problem import Problem
from tuner.search.request import Outcome, Request
from tuner.tables.policy import Change
from tuner.tables.row import Row
from tuner.tables.store import Kind, table_path

# How many shapes that failed for one reason are named.
SHOWN_FAILURES = 3

_MEASURED = ("us", "TFLOP/s", "roofline", "gain", "timed")
_AGAINST_AITER = ("AITER us", "vs AITER", "export vs AITER")
_PREDICTED = ("est. us", "registers", "spills", "LDS", "waves", "candidates")


def print_outcomes(outcomes: Sequence[Outcome], request: Request, as_json: bool) -> int:
    if as_json:
        print_json([_document(outcome, request) for outcome in outcomes])
    else:
        tables = grouped((outcome for outcome in outcomes if outcome.row), _table_of)
        for table in sorted(tables, key=str):
            _print_winners(tables[table], request)
    for outcome in outcomes:
        if outcome.change is Change.UNTIMED:
            click.echo(f"{outcome.problem}: its row stays, untimed: {outcome.reason}", err=True)
    failed = (outcome for outcome in outcomes if outcome.change is Change.FAILED)
    for reason, alike in grouped(failed, lambda outcome: outcome.reason).items():
        for outcome in alike[:SHOWN_FAILURES]:
            click.echo(f"error: {outcome.problem}: {reason}", err=True)
        if others := alike[SHOWN_FAILURES:]:
            click.echo(f"error: the same for {len(others):,} more; --json lists them", err=True)
    if left := sum(outcome.change is Change.LEFT for outcome in outcomes):
        unfinished = f"{left:,} of {len(outcomes):,}"
        click.echo(f"The budget ended with {unfinished} left; the same command goes on.", err=True)
    return 0 if all(outcome.row for outcome in outcomes) else 1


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


def _document(outcome: Outcome, request: Request) -> dict[str, Any]:
    row, exportable = outcome.row, outcome.exportable
    return {
        "op": outcome.problem.op,
        "device": outcome.device.folder,
        "shape": dataclasses.asdict(outcome.problem),
        "change": outcome.change,
        "measured": bool(row and row.time_us),
        "table": table_path(request.results, *_table_of(outcome)),
        "row": row.record() if row else None,
        "tile": registry.tile_columns(outcome.problem, outcome.device, row.candidate)
        if row
        else {},
        "exportable": exportable.record() if exportable else None,
        "aiter": {
            "us": row.number("aiter_us") if row else None,
            "gain": _gain(row, "aiter_us"),
            "exportable_gain": _gain(exportable, "aiter_us"),
            "why_not": _why_aiter_did_not_run(outcome, request),
        },
        "candidates": outcome.valid,
        "timed": outcome.timed,
        "rejected": outcome.rejected,
        "reason": outcome.reason,
    }


def _table_of(outcome: Outcome) -> tuple[tuple[str, int], str, Kind]:
    return outcome.device.key, outcome.problem.op, outcome.kind


def _why_aiter_did_not_run(outcome: Outcome, request: Request) -> str:
    """Empty if it ran, or if there was no race on an AMD GPU."""
    row = outcome.row
    if not row or row["aiter_us"] or outcome.device.architecture.vendor != "amd":
        return ""
    if outcome.change in (Change.PREDICTED, Change.UNTIMED):
        return ""
    if fault := outcome.rival_faults.get("aiter"):
        return fault
    if paths.aiter_root() is None:
        return "it is not installed; name a checkout with --aiter"
    if "aiter" not in (request.backends or ["aiter"]):
        return "--backend leaves it out"
    return "it has no table for these types and layouts"


def _gain(row: Row | None, column: str) -> float | None:
    """The time in a column over the row's own."""
    other_us = row.number(column) if row else None
    return round(other_us / row.time_us, 3) if row and row.time_us and other_us else None


def _print_winners(outcomes: list[Outcome], request: Request) -> None:
    first = outcomes[0]
    is_predicted = first.kind is Kind.PREDICTED
    # Columns in which all shapes agree go into the title.
    cells = [outcome.problem.cells() for outcome in outcomes]
    shown = [n for n in cells[0] if n == first.problem.axis or len({c[n] for c in cells}) > 1]
    common = [word for word in str(first.problem).split() if word.partition("=")[0] not in shown]
    figures = list(_PREDICTED if is_predicted else _MEASURED)
    if any(outcome.row and outcome.row["aiter_us"] for outcome in outcomes):
        figures += _AGAINST_AITER if first.kind is Kind.MEASURED else _AGAINST_AITER[:-1]
    columns = [*shown, "winner", "split", *figures, *(() if is_predicted else ("row",))]
    records = (shape | _winner_cells(o) for o, shape in zip(outcomes, cells, strict=True))
    rows = [[record[name] for name in columns] for record in records]
    title = f"{' '.join(common)} on {first.device.card}"
    print_table(title, columns, rows, numeric={*shown, "split", *figures})
    absences = grouped(outcomes, lambda outcome: _why_aiter_did_not_run(outcome, request))
    for why, alike in absences.items():
        if why:
            which = "" if len(alike) == len(outcomes) else f" for {len(alike):,} of these shapes"
            click.echo(f"AITER did not run{which}: {why.rstrip('.')}.")
    caveat = "Predicted by a model: nothing was timed. " if is_predicted else ""
    click.echo(f"{caveat}Table: {table_path(request.results, *_table_of(first))}")


def _winner_cells(outcome: Outcome) -> dict[str, str]:
    row = outcome.row
    assert row is not None
    cells = {"winner": row["kernelName"], "split": row["split_k"], "row": str(outcome.change)}
    if row.time_us is None:
        resources = ("predicted_us", "registers", "spills", "lds_bytes", "occupancy")
        figures = [*(row[name] for name in resources), f"{outcome.valid:,}"]
        return cells | dict(zip(_PREDICTED, figures, strict=True))
    gains = {
        "gain": _gain(row, "baseline_us"),
        "vs AITER": _gain(row, "aiter_us"),
        "export vs AITER": _gain(outcome.exportable, "aiter_us"),
    }
    aiter_us = row.number("aiter_us")
    return cells | {
        "us": f"{row.time_us:.1f}",
        "TFLOP/s": row["tflops"],
        "roofline": f"{outcome.problem.roofline_us(outcome.device) / row.time_us:.0%}",
        "timed": str(outcome.timed),
        "AITER us": f"{aiter_us:.1f}" if aiter_us else "",
        **{name: f"{gain:.2f}x" if gain else "" for name, gain in gains.items()},
    }
