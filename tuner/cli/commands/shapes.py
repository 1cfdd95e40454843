from pathlib import Path
from typing import Any

import click

from tuner.cli import options
from tuner.cli.sources import aiter, note, open_tables, source_options, take_source_options
from tuner.shapes.shape import Buckets


@click.command("shapes")
@source_options
@click.option("--exact", is_flag=True, help="Keep every size; do not move any to its bucket.")
@aiter
@options.target
@options.results
@click.option("-o", "--output", type=options.PATH, metavar="FILE", help="Default: print the list.")
@options.offline
@options.as_json
def command(
    sources: tuple[str, ...],
    exact: bool,
    aiter: Path | None,
    results: Path | None,
    output: Path | None,
    as_json: bool,
    **flags: Any,
) -> None:
    """Make the shape list of a model or a server's log.

    SOURCE is a model's name (deepseek-v3, llama-70b, mixtral, qwen3-moe...), a Hugging Face
    config.json, a log of AITER, TunableOp, hipBLASLt or tune's dispatch (- for standard input), a
    shape list or a table. --target and --results go with --aiter.
    """
    from tuner.shapes import lists
    from tuner.shapes.sources import load_shapes

    chosen = take_source_options(flags, buckets=Buckets.NONE if exact else Buckets.LOGS_AND_LISTS)
    theirs = open_tables(results, chosen.device(), aiter)[1] if aiter else None
    shapes = load_shapes(sources, chosen, note, theirs)
    if output:
        lists.save(output, shapes, map(Path, sources))
        note(f"Wrote {lists.describe(shapes)} to {output}.")
    if as_json:
        options.print_json([shape.document() for shape in shapes])
    elif not output:
        click.echo(lists.render(shapes), nl=False)
