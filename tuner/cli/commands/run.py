from typing import Any

import click

from tuner.cli.sources import note, source_options, take_source_options
from tuner.cli.tuning import local_device, search_options, tune_shapes
from tuner.devices import DEFAULT_TARGET
from tuner.errors import TuneError


@click.command("run")
@source_options
@search_options
def command(sources: tuple[str, ...], **arguments: Any) -> None:
    """Tune every shape of a list, a model or a log.

    SOURCE is as for `tune shapes`. A shape that no kernel can run is named and left out, and the
    exit code is then 1.
    """
    from tuner.backends.registry import parse_backends
    from tuner.shapes.runnable import partition
    from tuner.shapes.sources import load_shapes

    shapes = load_shapes(sources, take_source_options(arguments), note)
    target, backend = arguments["target"], arguments["backend"]
    is_predicting = (arguments["mode"] or "").lower() == "predict"
    problems, refused = partition(
        (shape.problem for shape in shapes),
        target or DEFAULT_TARGET if is_predicting else local_device(target),
        None if backend is None else parse_backends(backend),
    )
    if not problems:
        raise TuneError(next(iter(refused.values())))
    for reason in refused.values():
        note(f"Left out: {reason}.")
    try:
        tune_shapes(problems, **arguments)
    except SystemExit as exit:
        raise SystemExit(exit.code or int(bool(refused))) from None
