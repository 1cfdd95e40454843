"""Sums up a recording, with one line for each layer shape and route."""

from tuner.grouping import grouped
from tuner.shapes.recordings import Recording
from tuner.shapes.shape import series_title
from tuner.tabletools.sections import Record, Section


def summarise(name: str, recording: Recording) -> Section:
    """Returns a table of the routes, with the number of sizes at which a row answered."""
    by_route = grouped(recording.calls, lambda call: (call.problem.resized(1), call.route))
    records: list[Record] = []
    for (series, route), calls in by_route.items():
        sizes = {call.problem.size for call in calls}
        records.append(
            {
                "shape": series_title(series),
                "layers": recording.layers[series],
                "route": route,
                "table": calls[0].table or "none",
                "from": min(sizes),
                "to": max(sizes),
                "sizes": len(sizes),
                "with_a_row": len({call.problem.size for call in calls if call.row}),
            }
        )
    with_table = [call for call in recording.calls if call.table]
    totals: Record = {
        "calls": len(recording.calls),
        "read_a_table": len(with_table),
        "found_a_row": sum(1 for call in with_table if call.row),
    }
    where = "".join(f" on {gpu}" for gpu in sorted(recording.gpus, key=str)[:1])
    sentence = (
        f"{totals['calls']:,} distinct calls{where}; {totals['read_a_table']:,} read a table, "
        f"and {totals['found_a_row']:,} found a row."
    )
    return Section(name, totals, sentence, records)
