"""Defines `tune shapes`, which turns a model, a log or a trace into a list of shapes to tune."""

from pathlib import Path
from typing import Any

import click

from tuner.cli import options
from tuner.cli.sources import aiter, note, take_source_options, warn_of, with_sources
from tuner.servers.route import AITER
from tuner.shapes.shape import Buckets, Shape


@click.command("shapes")
@with_sources
@click.option(
    "--exact",
    is_flag=True,
    help="Keep every size, instead of rounding it up to the size that a lookup tries.",
)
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
    or config.json, a file of `tune record`, a trace of torch's profiler, a log of AITER, TunableOp,
    hipBLASLt or tune's dispatch (- for standard input), a shape list or a table.

    A note names the shapes that cannot be tuned or exported. --target leaves out the shapes that
    cannot be tuned on that GPU, and --aiter also those that cannot be exported to AITER.

    With --server, the list has only the server's calls that read a table. Add --aiter to keep only
    the calls that read AITER's tables.

    \b
    Example:
      tune shapes deepseek-v3 --tp 4,8 --target mi300x -o shapes.csv
    """
    from tuner.shapes import lists, lookups
    from tuner.shapes.lookups import Step
    from tuner.shapes.routed_lookups import group_by_obstacle
    from tuner.shapes.sources import load_shapes

    buckets = Buckets.NONE if exact else Buckets.LOGS_AND_LISTS
    source_settings = take_source_options(
        flags, sources, buckets=buckets, tuned_for=flags["server"]
    )
    lookup = lookups.open_lookup(results, source_settings.device(), aiter, on_fault=warn_of)
    shapes = load_shapes(sources, source_settings, note, lookup)
    # An obstacle is a reason why tuning cannot help a shape, with the `Step` that would fail.
    shapes_by_obstacle = group_by_obstacle(lookup, shapes)
    for sentence in lookups.sentences(shapes_by_obstacle, lookup.device):
        note(sentence)
    # Without --aiter, --target or --server, every shape stays, since the list may be meant for
    # another GPU than the default one.
    is_targeted = flags["target"] or source_settings.server
    dropped: set[Shape] = set()
    for obstacle, blocked in shapes_by_obstacle.items():
        has_no_kernel = obstacle.step is Step.TUNED
        reads_no_table = obstacle.step is Step.REACHED
        if aiter or (is_targeted and (has_no_kernel or reads_no_table)):
            dropped.update(blocked)
    shapes = [shape for shape in shapes if shape not in dropped]
    if source_settings.server:
        shapes = _calls_to_aiter(shapes) if aiter else _calls_before_export(shapes)
    if output:
        lists.save(output, shapes, map(Path, sources))
        note(f"Wrote {lists.describe(shapes)} to {output}.")
    if as_json:
        options.print_json([shape.document() for shape in shapes])
    elif not output:
        click.echo(lists.render(shapes), nl=False)


def _calls_to_aiter(shapes: list[Shape]) -> list[Shape]:
    """Keeps the server's calls that read AITER's tables, either already or after an export."""
    return [shape for shape in shapes if shape.route and shape.route.consumer == AITER]


def _calls_before_export(shapes: list[Shape]) -> list[Shape]:
    """Keeps the calls that the server makes without any export.

    Some layers run in torch, and move to AITER once AITER's table has a row for them (`can_move`).
    `shapes` has both calls of such a layer, and this drops the AITER call.
    """
    return [
        shape
        for shape in shapes
        if shape.route and not (shape.route.can_move and shape.route.consumer == AITER)
    ]
