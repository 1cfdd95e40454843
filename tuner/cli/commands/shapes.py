from pathlib import Path
from typing import Any

import click

from tuner.cli import options
from tuner.cli.sources import note, source_options, take_source_options


@click.command("shapes")
@source_options
@click.option("-o", "--output", type=options.PATH, metavar="FILE", help="Default: print the list.")
@options.as_json
def command(sources: tuple[str, ...], output: Path | None, as_json: bool, **flags: Any) -> None:
    """Write the shape list of a model or a server's log."""
    from tuner.files import write_atomically
    from tuner.shapes import lists
    from tuner.shapes.sources import load_shapes

    shapes = load_shapes(sources, take_source_options(flags), note)
    if output:
        write_atomically(output, lists.render(shapes))
    else:
        click.echo(lists.render(shapes), nl=False)
