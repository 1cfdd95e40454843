"""Builds the summary that `tune record` prints of the calls that a server made.

A route is the op that the server called, such as `aten::mm`. Some routes look their kernel up in a
tuning table, and a call "found a row" if that table had an entry for the call's shape. The summary
has a section for each route, with a line for each shape of layer.
"""

from collections.abc import Sequence

from tuner.grouping import grouped
from tuner.shapes.recordings import RecordedCall, Recording
from tuner.shapes.shape import series_title
from tuner.tabletools.sections import Record, Section

# The key is the kind of table that a route reads, and is empty for a route that reads none.
_CAPTION_BY_TABLE = {
    "aiter": "these calls read AITER's tables.",
    "tunableop": "these calls can read TunableOp's file.",
    "triton-moe": "these calls read the server's MoE files.",
    "": "these calls read no table that tune writes.",
}


def totals(recording: Recording) -> Record:
    """Returns the GPU, and how many distinct calls ran, can read a table, and found a row."""
    return {
        "gpu": min(map(str, recording.gpus), default=""),
        "calls": len(recording.calls),
        "can_read_a_table": sum(1 for call in recording.calls if call.table),
        "found_a_row": sum(1 for call in recording.calls if call.row),
    }


def headline(name: str, recording: Recording) -> str:
    counts = totals(recording)
    where = f" on {counts['gpu']}" if counts["gpu"] else ""
    return (
        f"{name} has {counts['calls']:,} distinct calls{where}. Of those, "
        f"{counts['can_read_a_table']:,} can read a table, and "
        f"{counts['found_a_row']:,} found a row."
    )


def by_route(recording: Recording) -> list[Section]:
    """Returns a section for each route, in the order of their names."""
    sections = []
    routes = grouped(recording.calls, lambda call: (call.route, call.table))
    for (route, table), calls in sorted(routes.items()):
        # A series is one shape of layer at any batch size. Its problem of size 1 identifies it.
        by_series = grouped(calls, lambda call: call.problem.resized(1))
        records = [
            _layer_line(series_calls, recording.layers[series])
            for series, series_calls in by_series.items()
        ]
        sections.append(Section(route, {"table": table}, _CAPTION_BY_TABLE[table], records))
    return sections


def _layer_line(calls: Sequence[RecordedCall], layers: int) -> Record:
    """Sums up the calls of one series. `layers` is how many of the model's layers make them."""
    sizes = {call.problem.size for call in calls}
    missed = {call.problem.size for call in calls if not call.row}
    return {
        "shape": series_title(calls[0].problem),
        "layers": layers,
        "range": f"{min(sizes)}..{max(sizes)}",
        "sizes": len(sizes),
        "found": len(sizes - missed),
    }
