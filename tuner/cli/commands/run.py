from typing import Any

import click

from tuner.cli.sources import note, source_options, take_source_options
from tuner.cli.tuning import local_device, search_options, tune_shapes
from tuner.devices import DEFAULT_TARGET
from tuner.errors import TuneError
from tuner.ops.problem import Problem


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
    problems = [shape.problem for shape in shapes]
    refused: dict[Problem, str] = {}
    if target or is_predicting or not arguments["ray"]:  # a cluster's GPUs are not known yet
        device = (target or DEFAULT_TARGET) if is_predicting else local_device(target)
        backends = None if backend is None else parse_backends(backend)
        problems, refused = partition(problems, device, backends)
    if not problems:
        raise TuneError(next(iter(refused.values())))
    for reason in refused.values():
        note(f"Left out: {reason}.")
    try:
        tune_shapes(problems, **arguments)
    except SystemExit as exit:
        raise SystemExit(exit.code or int(bool(refused))) from None
