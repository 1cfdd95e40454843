from typing import Any

import click

from tuner.cli.sources import note, source_options, take_source_options
from tuner.cli.tuning import search_options, tune_shapes


@click.command("run")
@source_options
@search_options
def command(sources: tuple[str, ...], **arguments: Any) -> None:
    """Tune every shape of a list, a model or a log.

    SOURCE is as for `tune shapes`. A shape that no kernel can run is named and left out, and the
    exit code is then 1.
    """
    from tuner.shapes.sources import load_shapes

    shapes = load_shapes(sources, take_source_options(arguments), note)
    tune_shapes([shape.problem for shape in shapes], lenient=True, **arguments)
