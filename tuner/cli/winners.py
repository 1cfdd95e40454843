"""Prints the kernel that won each shape of a run, as tables on the terminal.

An `Outcome` is the result of tuning one shape for one results table, and its `row` has the winner.
Each layer of a model is printed as a block of its own, with a line for each token count.
"""

from collections.abc import Sequence
from pathlib import Path

import click

from tuner.cli.leaders import tile_text
from tuner.cli.terminal import print_table, say
from tuner.explore.names import tiles_of
from tuner.grouping import grouped
from tuner.ops.problem import Problem
from tuner.search.outcome import Outcome
from tuner.shapes.shape import Shape
from tuner.tables.layout import DISPATCH, PREDICTED

_TEXT_COLUMNS = {"winner", "row"}
# A model's layers are printed without these columns, so that each row fits on a line.
_DETAIL_COLUMNS = {"timed", "candidates", "TFLOP/s"}


def print_winners(
    outcomes: Sequence[Outcome], layers: Sequence[Shape], results: Path | None
) -> None:
    """Prints the winners for each table, or for each of a model's layers.

    Args:
        outcomes: The run's outcomes. An outcome without a row is skipped.
        layers: The shapes that come from a model, each with its layer's name. A layer's block
            shows each winner's tile instead of its long kernel name, so that a row fits on a line.
        results: The folder that the rows were saved to, or None if they were not saved.
    """
    with_winner = (outcome for outcome in outcomes if outcome.row)
    is_first_block = True
    by_table = grouped(with_winner, lambda outcome: (outcome.device, outcome.table_id))
    for table_outcomes in by_table.values():
        first = table_outcomes[0]
        for (layer, _), block in _blocks(table_outcomes, layers).items():
            if not is_first_block:
                click.echo()
            is_first_block = False
            _print_block(block, layer, is_saved=results is not None)
        _print_baseline_faults(table_outcomes)
        if first.table == PREDICTED:
            say("Predicted by a model: nothing was timed.")
        say(f"Table: {first.table_id.path(results)}" if results else "No table was changed.")


def _print_baseline_faults(outcomes: Sequence[Outcome]) -> None:
    """Says why the consumer's default kernel, which winners are compared with, could not run."""
    for fault, affected in grouped(outcomes, lambda outcome: outcome.baseline_fault).items():
        if not fault:
            continue
        which = "" if len(affected) == len(outcomes) else f" for {len(affected):,} of these shapes"
        say(f"The default did not run{which}: {fault.rstrip('.')}.")


def _series(problem: Problem) -> tuple[str, ...]:
    """Returns a key that is equal for shapes that differ only in their axis, such as M."""
    return problem.op, *problem.series


def _blocks(
    outcomes: Sequence[Outcome], layers: Sequence[Shape]
) -> dict[tuple[str, object], list[Outcome]]:
    """Groups one table's outcomes by their layers' names and their series.

    The name alone is not enough, because with `--tp 4,8` one layer has two weight shapes. Layers of
    the same shape share a group, and so do all outcomes that belong to no layer.
    """
    device = outcomes[0].device
    layers_by_series = grouped(layers, lambda shape: _series(shape.problem.lookup_shape(device)))

    def block_of(outcome: Outcome) -> tuple[str, object]:
        """Returns the layers' names and the series, or `("", None)` for a shape with no layer."""
        series = _series(outcome.problem)
        names = dict.fromkeys(shape.layer for shape in layers_by_series.get(series, ()))
        if not names:
            return "", None
        return ", ".join(names), series

    return grouped(outcomes, block_of)


def _print_block(outcomes: Sequence[Outcome], layer: str, *, is_saved: bool) -> None:
    """Prints a title and a line for each outcome. `layer` is "" for shapes of no layer."""
    first = outcomes[0]
    # The axis, and any field in which the shapes differ, become columns. The other fields go in the
    # title: `gemm M=16 N=4096 K=512` gets the column M, under the title `gemm N=4096 K=512`.
    shapes = [outcome.problem.cells() for outcome in outcomes]
    shown = []
    for name in shapes[0]:
        varies = len({shape[name] for shape in shapes}) > 1
        if varies or name == first.problem.axis:
            shown.append(name)
    words = str(first.problem).split()
    common = [word for word in words if word.partition("=")[0] not in shown]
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
            record.pop("row", None)  # this column says how the saved table changed
        records.append(record)
    columns = list(records[0])
    rows = [[record.get(name, "") for name in columns] for record in records]
    numeric_columns = set(columns) - _TEXT_COLUMNS
    print_table(f"{layer}: {title}" if layer else title, columns, rows, numeric_columns)


def _short_name(outcome: Outcome) -> str:
    """Returns the winner's backend and tile, such as `ck 64x64x256`, or else its full name."""
    assert outcome.row is not None
    backend, kernel, _ = outcome.row.candidate
    tiles = tiles_of(outcome.problem, outcome.device, kernel)
    tile = tile_text(tiles, "MPerBlock", "NPerBlock", "KPerBlock")
    return f"{backend} {tile}" if tile else kernel


def _winner_cells(outcome: Outcome) -> dict[str, str]:
    """Returns the winner's cells by heading: its estimate and resources, or its measured times."""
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
