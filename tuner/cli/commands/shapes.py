"""Defines the command `tune shapes`."""

from pathlib import Path
from typing import Any

import click

from tuner.cli import options
from tuner.cli.sources import aiter, note, source_options, take_source_options, warn_of
from tuner.servers.route import AITER
from tuner.shapes.shape import Buckets, Shape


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
    """Make the shape list of a model, a server's log or a profiler trace.

    SOURCE is a model's name (deepseek-v3, llama-70b, gpt-oss, kimi-k2, glm...), a Hugging Face id
    or config.json, a trace of torch's profiler, a log of AITER, TunableOp, hipBLASLt or tune's
    dispatch (- for standard input), a shape list or a table.

    Shapes that cannot be tuned or exported are named. With --target the list leaves out the first
    kind, and with --aiter both. With --server it has the calls of that server which a row can
    reach, and with --aiter as well, only those that it looks up in AITER's tables.

    \b
    Example:
      tune shapes deepseek-v3 --tp 4,8 --target mi300x -o shapes.csv
    """
    from tuner.shapes import lists, lookups
    from tuner.shapes.lookups import Step
    from tuner.shapes.routed_lookups import sift
    from tuner.shapes.sources import load_shapes

    buckets = Buckets.NONE if exact else Buckets.LOGS_AND_LISTS
    chosen = take_source_options(flags, sources, buckets=buckets, tuned_for=flags["server"])
    lookup = lookups.open_lookup(results, chosen.device(), aiter, on_fault=warn_of)
    shapes = load_shapes(sources, chosen, note, lookup)
    stopped = sift(lookup, shapes)
    for sentence in lookups.sentences(stopped, lookup.device):
        note(sentence)
    # With no target named, the list may be meant for another GPU than the default one.
    is_targeted = flags["target"] or chosen.server
    # With --aiter, any obstacle drops its shapes. With only a target or a server, a shape is
    # dropped only if it cannot be tuned or reached.
    futile = (o for o in stopped if aiter or (is_targeted and o.step in (Step.TUNED, Step.REACHED)))
    dropped = {shape for obstacle in futile for shape in stopped[obstacle]}
    shapes = [shape for shape in shapes if shape not in dropped]
    if chosen.server:
        shapes = _with_tables(shapes, only_aiters=bool(aiter))
    if output:
        lists.save(output, shapes, map(Path, sources))
        note(f"Wrote {lists.describe(shapes)} to {output}.")
    if as_json:
        options.print_json([shape.document() for shape in shapes])
    elif not output:
        click.echo(lists.render(shapes), nl=False)


def _with_tables(shapes: list[Shape], *, only_aiters: bool) -> list[Shape]:
    """Keeps the calls that the server makes today, or with `only_aiters` those that AITER serves.

    An exported row can move some layers to AITER (`Route.can_move`). The AITER calls of such a
    layer are not made today, so they are kept only with `only_aiters`.
    """
    routed = [(shape, shape.route) for shape in shapes if shape.route]
    if only_aiters:
        return [shape for shape, route in routed if route.consumer == AITER]
    return [shape for shape, route in routed if not (route.can_move and route.consumer == AITER)]
