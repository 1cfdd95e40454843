from typing import Any

import click

from tuner import paths
from tuner.cli.sources import note, source_options, take_source_options
from tuner.cli.tuning import search_options, tune_shapes


@click.command("run")
@source_options
@search_options
def command(sources: tuple[str, ...], **arguments: Any) -> None:
    """Tune every shape of a list, a model or a log.

    SOURCE is as for `tune shapes`. A shape that no kernel can run is named and left out, and the
    exit code is then 1.

    \b
    Example:
      tune run deepseek-v3 --tp 8 --for aiter --budget 2h
    """
    from tuner.shapes import tuned_models
    from tuner.shapes.sources import load_workloads

    workloads = load_workloads(sources, take_source_options(arguments), note)
    problems = dict.fromkeys(shape.problem for workload in workloads for shape in workload.shapes)
    try:
        tune_shapes(list(problems), lenient=True, **arguments)
    except SystemExit:  # it ran, whatever the outcome
        if (results := paths.results_dir(arguments["results"])).is_dir() and not arguments[
            "listed"
        ]:
            tuned_models.remember(results, workloads)
        raise
