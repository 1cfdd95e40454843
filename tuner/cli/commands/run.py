"""Defines the command `tune run`."""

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
    chosen = take_source_options(arguments, tuned_for=tuned_for)
    workloads = load_workloads(sources, chosen, note)
    shapes = [shape for workload in workloads for shape in workload.shapes]
    assigned = list(assign(shapes, tuned_for, arguments["backend"]))
    routes = consumers_by_problem(assigned)
    if tuned_for and tuned_for != DISPATCH:
        _name_what_is_left_out(workloads, chosen)
    if not routes:
        remedy = "the notes above give the causes, and --for dispatch tunes for `tuner.gemm`"
        raise TuneError(f"--for {tuned_for} leaves nothing to tune here; {remedy}")
    layers = [replace(each.shape, problem=each.problem) for each in assigned if each.shape.layer]
    finished = tune_shapes(
        list(routes), consumer=None, routes=routes, layers=layers, lenient=True, **arguments
    )
    if finished.saved_in:
        tuned_models.remember(finished.saved_in, workloads)
    if finished.outcomes and not arguments["as_json"]:
        totals.print_totals(finished.outcomes, time.monotonic() - started)
        if finished.saved_in:
            totals.print_savings(finished.outcomes, workloads, finished.saved_in)
            totals.print_next_step(finished.outcomes, tuned_for, arguments["results"])
    raise SystemExit(finished.exit_code)


def _name_what_is_left_out(workloads: Sequence["SourceShapes"], chosen: Options) -> None:
    """Names the layers that no row can reach, and those that read another consumer's table."""
    from tuner.shapes.lookups import open_lookup, sentences
    from tuner.shapes.routed_lookups import sift

    routed = [(s, s.route) for workload in workloads for s in workload.shapes if s.route]
    if unreached := [shape for shape, route in routed if not route.consumer]:
        lookup = open_lookup(None, chosen.device(), None)
        for sentence in sentences(sift(lookup, unreached), lookup.device):
            note(sentence)
    others = [s for s, route in routed if route.consumer not in ("", chosen.tuned_for)]
    if others and chosen.tuned_for not in set(Server):
        server = next(workload.server for workload in workloads if workload.server)
        names = ", ".join(dict.fromkeys(shape.layer or shape.problem.op for shape in others))
        note(f"Under {server}, {names} read other tables, which --for {server} tunes as well.")
