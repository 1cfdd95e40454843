"""Defines `tune coverage`, which says how many of a workload's shapes have a tuned row."""

from pathlib import Path
from typing import Any

import click

from tuner.cli import options
from tuner.cli.sources import aiter, note, take_source_options, warn_of, with_sources
from tuner.cli.terminal import say
from tuner.shapes.shape import Buckets, Shape


@click.command("coverage")
@with_sources
@options.target
@options.results
@aiter
@options.bf16_only
@options.one_activation
@click.option(
    "-o",
    "--output",
    type=options.PATH,
    metavar="FILE",
    help="Write the shapes that still need tuning as a shape list.",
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
    """Say which shapes have a tuned row, their share of the time, and what is missing.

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

    # Coverage counts the sizes that really run, so M is not rounded up to a lookup's bucket. With
    # --server, the batch sizes for which the server captures graphs are added, as those run too.
    source_settings = take_source_options(
        flags, sources, buckets=Buckets.NONE, with_graph_sizes=bool(flags["server"])
    )
    shapes: list[Shape] = []
    for workload in load_workloads(sources, source_settings, note):
        shapes += workload.on(source_settings.device(), note).shapes
    lookup = open_lookup(results, source_settings.device(), aiter, on_fault=warn_of)
    result = coverage(shapes, lookup)
    if output:
        lists.save(output, result.missing, map(Path, sources), may_be_a_source=False)
        note(f"Wrote {lists.describe(result.missing)} to {output}.")
    if as_json:
        options.print_json(result.document())
    else:
        say("\n".join(result.lines()))
    raise SystemExit(1 if result.missing else 0)
