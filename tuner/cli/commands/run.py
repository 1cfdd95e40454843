"""Defines `tune run`, which tunes every shape of a model, a log or a shape list.

A consumer is a program that reads a table, such as AITER. A shape's route says which op a server
calls for it, and so which consumer's table to tune. Some ops read no table at all.
"""

import time
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import click

from tuner.cli.help import TuningCommand
from tuner.cli.sources import note, source_options, take_source_options
from tuner.cli.tuning import search_options
from tuner.errors import TuneError
from tuner.shapes.shape import Options, Server
from tuner.tables.layout import DISPATCH

if TYPE_CHECKING:
    from tuner.shapes.sources import SourceShapes


@click.command("run", cls=TuningCommand)
@source_options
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
    tuned_for = arguments.pop("consumer")
    source_settings = take_source_options(arguments, tuned_for=tuned_for)
    workloads = load_workloads(sources, source_settings, note)
    shapes = [shape for workload in workloads for shape in workload.shapes]
    # An assignment says which problem to tune for a shape, and for which consumer.
    assignments = list(assign(shapes, tuned_for, arguments["backend"]))
    consumers_by_shape = consumers_by_problem(assignments)
    if tuned_for and tuned_for != DISPATCH:  # the table of `tuner.gemm` and the other torch ops
        _name_what_is_left_out(workloads, source_settings)
    if not consumers_by_shape:
        remedy = "the notes above give the causes, and --for dispatch tunes for `tuner.gemm`"
        raise TuneError(f"--for {tuned_for} leaves nothing to tune here; {remedy}")
    # A layer may be tuned as another problem than the model gave, such as one without padding.
    layers = [
        replace(assignment.shape, problem=assignment.problem)
        for assignment in assignments
        if assignment.shape.layer
    ]
    finished = tune_shapes(
        list(consumers_by_shape),
        consumer=None,
        routes=consumers_by_shape,
        layers=layers,
        lenient=True,
        **arguments,
    )
    if finished.saved_in:
        # `tune report` reads this back, to show each model's saving.
        tuned_models.remember(finished.saved_in, workloads)
    if finished.outcomes and not arguments["as_json"]:
        totals.print_totals(finished.outcomes, time.monotonic() - started)
        if finished.saved_in:
            totals.print_savings(finished.outcomes, workloads, finished.saved_in)
            totals.print_next_step(finished.outcomes, tuned_for, arguments["results"])
    raise SystemExit(finished.exit_code)


def _name_what_is_left_out(workloads: Sequence["SourceShapes"], source_settings: Options) -> None:
    """Prints notes on the layers that this run will not tune.

    Such a layer either reads no table, or reads another table than the one that `--for` names.
    """
    from tuner.shapes.lookups import open_lookup, sentences
    from tuner.shapes.routed_lookups import sift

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
        lookup = open_lookup(None, source_settings.device(), None)
        shapes_by_obstacle = sift(lookup, without_table)
        for sentence in sentences(shapes_by_obstacle, lookup.device):
            note(sentence)
    # `--for vllm` and `--for sglang` tune every table that the server reads.
    if with_other_table and source_settings.tuned_for not in set(Server):
        server = next(workload.server for workload in workloads if workload.server)
        layers = dict.fromkeys(shape.layer or shape.problem.op for shape in with_other_table)
        names = ", ".join(layers)
        note(f"Under {server}, {names} read other tables, which --for {server} tunes as well.")
