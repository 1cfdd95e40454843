"""Defines `tune run`, which tunes every shape of a model, a log or a shape list.

The command loads the shapes, decides whose table each one is tuned for, and calls `tune_shapes`.
With a server, the shape's route decides: it names the op that the server calls for that layer, and
the consumer (such as AITER) whose table that op reads. Some ops read no table at all.
"""

import time
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import click

from tuner.cli.help import TuningCommand
from tuner.cli.sources import note, take_source_options, with_sources
from tuner.cli.tuning import search_options
from tuner.errors import TuneError
from tuner.shapes.shape import Options, Server
from tuner.tables.layout import DISPATCH

if TYPE_CHECKING:
    from tuner.shapes.sources import SourceShapes


@click.command("run", cls=TuningCommand)
@with_sources
@search_options
def command(sources: tuple[str, ...], **arguments: Any) -> None:
    """Tune every shape of a list, a model, a log or a recording.

    SOURCE is as for `tune shapes`. --for vllm and --for sglang tune each layer as that server calls
    it, for the table that the call reads. A shape that no kernel can run is named and left out, and
    the exit code is then 1.

    \b
    Example:
      tune run deepseek-v3 --tp 8 --for vllm --budget 2h
    """
    from tuner.cli import totals
    from tuner.cli.tune_shapes import tune_shapes
    from tuner.shapes import tuned_models
    from tuner.shapes.routes import assign, consumers_by_problem
    from tuner.shapes.sources import load_workloads

    started = time.monotonic()
    tuned_for = arguments.pop("consumer")  # the value of `--for`: a consumer, a server or None
    source_settings = take_source_options(arguments, tuned_for=tuned_for)
    workloads = load_workloads(sources, source_settings, note)
    shapes = [shape for workload in workloads for shape in workload.shapes]
    # An assignment says which problem to tune for a shape, and for which consumer.
    assignments = list(assign(shapes, tuned_for, arguments["backend"]))
    consumers_by_shape = consumers_by_problem(assignments)
    # Dispatch (`tuner.gemm` and the like) takes every layer, whatever the layer's route.
    if tuned_for and tuned_for != DISPATCH:
        _note_untuned_layers(workloads, source_settings)
    if not consumers_by_shape:
        remedy = "the notes above give the causes, and --for dispatch tunes for `tuner.gemm`"
        raise TuneError(f"--for {tuned_for} leaves nothing to tune here; {remedy}")
    # The output labels each tuned problem with its layer's name. That problem can differ from the
    # model's own, as when dispatch drops a server's padding, so the layer takes the tuned problem.
    layers = [
        replace(assignment.shape, problem=assignment.problem)
        for assignment in assignments
        if assignment.shape.layer
    ]
    finished = tune_shapes(
        list(consumers_by_shape),
        consumer=None,  # `routes` gives each shape its own consumers
        routes=consumers_by_shape,
        layers=layers,
        lenient=True,  # go on past a shape that no kernel can run
        **arguments,
    )
    if finished.saved_in:
        # Store each model's shapes beside the tables, so that `tune report` can show its saving.
        tuned_models.remember(finished.saved_in, workloads)
    if finished.outcomes and not arguments["as_json"]:
        totals.print_totals(finished.outcomes, time.monotonic() - started)
        if finished.saved_in:
            totals.print_savings(finished.outcomes, workloads, finished.saved_in)
            totals.print_next_step(finished.outcomes, tuned_for, arguments["results"])
    raise SystemExit(finished.exit_code)


def _note_untuned_layers(workloads: Sequence["SourceShapes"], source_settings: Options) -> None:
    """Prints notes on the layers that this run will not tune.

    Such a layer either reads no table, or reads another table than the one that `--for` names.
    """
    from tuner.shapes.lookups import open_lookup, sentences
    from tuner.shapes.routed_lookups import group_by_obstacle

    without_table = []
    with_other_table = []
    for workload in workloads:
        for shape in workload.shapes:
            if not shape.route:
                continue
            if not shape.route.consumer:
                without_table.append(shape)
            elif shape.route.consumer != source_settings.tuned_for:
                with_other_table.append(shape)
    if without_table:
        # Group the layers by what keeps a table from serving them, and print a note for each group.
        lookup = open_lookup(results=None, device=source_settings.device(), aiter=None)
        shapes_by_obstacle = group_by_obstacle(lookup, without_table)
        for sentence in sentences(shapes_by_obstacle, lookup.device):
            note(sentence)
    # `--for vllm` and `--for sglang` tune every table that the server reads, so they need no note.
    is_for_server = source_settings.tuned_for in set(Server)
    if with_other_table and not is_for_server:
        server = next(workload.server for workload in workloads if workload.server)
        layers = dict.fromkeys(shape.layer or shape.problem.op for shape in with_other_table)
        names = ", ".join(layers)
        note(f"Under {server}, {names} read other tables, which --for {server} tunes as well.")
