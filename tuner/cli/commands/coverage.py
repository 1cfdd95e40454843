"""Defines the command `tune coverage`."""

from pathlib import Path
from typing import Any

import click

from tuner.cli import options
from tuner.cli.sources import aiter, note, source_options, take_source_options, warn_of
from tuner.cli.terminal import say
from tuner.shapes.shape import Buckets


@click.command("coverage")
@source_options
@options.target
@options.results
@aiter
@options.bf16_only
@options.one_activation
@click.option(
    "-o", "--output", type=options.PATH, metavar="FILE", help="Write the missing buckets as a list."
)
@options.offline
@options.as_json
def command(
    sources: tuple[str, ...],
    results: Path | None,
    aiter: Path | None,
    output: Path | None,
    as_json: bool,
    **flags: Any,
) -> None:
    """Say which shapes tuned rows serve, what share of the time, and what is missing.

    SOURCE is as for `tune shapes`. --results may name AITER's tables. The exit code is 1 if a
    shape that could have a tuned row has none. With --server, a row counts only if that server
    asks for it.

    \b
    Example:
      tune coverage server.log --aiter ~/aiter -o missing.csv
    """
    from tuner.shapes import lists
    from tuner.shapes.coverage import coverage
    from tuner.shapes.lookups import open_lookup
    from tuner.shapes.sources import load_workloads

    with_graph_sizes = bool(flags["server"])
    chosen = take_source_options(
        flags, sources, buckets=Buckets.NONE, with_graph_sizes=with_graph_sizes
    )
    workloads = [found.on(chosen.device(), note) for found in load_workloads(sources, chosen, note)]
    shapes = (shape for workload in workloads for shape in workload.shapes)
    found = coverage(shapes, open_lookup(results, chosen.device(), aiter, on_fault=warn_of))
    if output:
        lists.save(output, found.missing, map(Path, sources), may_be_a_source=False)
        note(f"Wrote {lists.describe(found.missing)} to {output}.")
    if as_json:
        options.print_json(found.document())
    else:
        say("\n".join(found.lines()))
    raise SystemExit(1 if found.missing else 0)
