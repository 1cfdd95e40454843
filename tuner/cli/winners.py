"""Prints the winners of a run as tables."""

from collections.abc import Sequence
from pathlib import Path

import click

from tuner.cli.leaders import tile_text
from tuner.cli.terminal import print_table, say
from tuner.explore.names import tile_of
from tuner.grouping import grouped
from tuner.ops.problem import Problem
from tuner.search.outcome import Outcome
from tuner.shapes.shape import Shape
from tuner.tables.layout import DISPATCH, PREDICTED

_TEXT_COLUMNS = {"winner", "row"}
_DETAIL_COLUMNS = {"timed", "candidates", "TFLOP/s"}


def print_winners(
    outcomes: Sequence[Outcome], layers: Sequence[Shape], results: Path | None
) -> None:
    """Prints the winners for each table, or for each of a model's layers.

    Args:
        outcomes: The run's outcomes. Any that has no row is skipped.
        layers: The shapes that have a layer's name. A model has many rows, so a layer's rows
            show the winner's tile instead of its long kernel name, and fit on one line each.
        results: The folder that the rows were saved to, or None if they were not saved.
    """
    won = (outcome for outcome in outcomes if outcome.row)
    is_first = True
    for of_table in grouped(won, lambda outcome: (outcome.device, outcome.table_id)).values():
        first = of_table[0]
        for (layer, _), block in _blocks(of_table, layers).items():
            if not is_first:
                click.echo()
            is_first = False
            _print_block(block, layer, is_saved=results is not None)
        for why, alike in grouped(of_table, lambda outcome: outcome.baseline_fault).items():
            if why:
                which = (
                    "" if len(alike) == len(of_table) else f" for {len(alike):,} of these shapes"
                )
                say(f"The default did not run{which}: {why.rstrip('.')}.")
        if first.table == PREDICTED:
            say("Predicted by a model: nothing was timed.")
        say(f"Table: {first.table_id.path(results)}" if results else "No table was changed.")


def _series(problem: Problem) -> tuple[str, ...]:
    return problem.op, *problem.series


def _blocks(
    outcomes: Sequence[Outcome], layers: Sequence[Shape]
) -> dict[tuple[str, object], list[Outcome]]:
    """Groups one table's outcomes by their layers' names and their series.

    One name may stand for several series, as it does at two values of `--tp`. The outcomes without
    a name make one group.
    """
    device = outcomes[0].device
    by_series = grouped(layers, lambda shape: _series(shape.problem.as_tuned(device)))

    def block_of(outcome: Outcome) -> tuple[str, object]:
        """Returns the layers' names and the series, or `("", None)` for a shape with no layer."""
        series = _series(outcome.problem)
        names = dict.fromkeys(shape.layer for shape in by_series.get(series, ()))
        return ", ".join(names), series if names else None

    return grouped(outcomes, block_of)


def _print_block(outcomes: Sequence[Outcome], layer: str, *, is_saved: bool) -> None:
    first = outcomes[0]
    # The table shows the axis and the columns in which the shapes differ. The rest is its title.
    shapes = [outcome.problem.cells() for outcome in outcomes]
    shown = [n for n in shapes[0] if n == first.problem.axis or len({s[n] for s in shapes}) > 1]
    common = [word for word in str(first.problem).split() if word.partition("=")[0] not in shown]
    title = f"{' '.join(common)} on {first.device.card}"
    if first.table not in (DISPATCH, PREDICTED):
        title += f", for {first.table}"

    records = []
    for outcome, shape in zip(outcomes, shapes, strict=True):
        record = {name: shape[name] for name in shown} | _winner_cells(outcome)
        if layer:
            record["winner"] = _short_name(outcome)
            record = {name: record[name] for name in record if name not in _DETAIL_COLUMNS}
        if not is_saved:
            record.pop("row", None)
        records.append(record)
    columns = list(records[0])
    rows = [[record.get(name, "") for name in columns] for record in records]
    print_table(f"{layer}: {title}" if layer else title, columns, rows, {*columns} - _TEXT_COLUMNS)


def _short_name(outcome: Outcome) -> str:
    """Returns a generated winner's backend and tile, such as `ck 64x64x256`."""
    assert outcome.row is not None
    backend, kernel, _ = outcome.row.candidate
    tiles = tile_of(outcome.problem, outcome.device, kernel)
    tile = tile_text(tiles, "MPerBlock", "NPerBlock", "KPerBlock")
    return f"{backend} {tile}" if tile else kernel


def _winner_cells(outcome: Outcome) -> dict[str, str]:
    row = outcome.row
    assert row is not None
    cells = {"winner": row["kernelName"], "split": row["split_k"]}
    if outcome.table == PREDICTED:
        return cells | {
            "est. us": row["predicted_us"],
            "registers": row["registers"],
            "spills": row["spills"],
            "LDS": row["lds_bytes"],
            "occupancy": row["occupancy"],
            "candidates": f"{outcome.valid:,}",
        }
    roofline_us = outcome.problem.roofline_us(outcome.device)
    return cells | {
        "us": f"{row.time_us:.1f}" if row.time_us else "",
        "TFLOP/s": row["tflops"],
        "roofline": f"{roofline_us / row.time_us:.0%}" if row.time_us else "",
        "default us": f"{row.baseline_us:.1f}" if row.baseline_us else "",
        "gain": f"{row.gain:.2f}x" if row.gain else "",
        "timed": str(outcome.timed),
        "row": str(outcome.change),
    }
