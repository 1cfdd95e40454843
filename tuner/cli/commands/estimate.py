"""Defines the command `tune estimate`."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import click

from tuner import devices
from tuner.cli import options
from tuner.cli.sources import aiter, note, source_options, take_source_options, warn_of
from tuner.cli.terminal import print_section, say
from tuner.shapes.shape import Buckets


@click.command("estimate")
@source_options
@options.target
@click.option("--against", metavar="GPU", help="A second GPU to compare with, such as mi355x.")
@options.results
@aiter
@options.bf16_only
@options.one_activation
@options.offline
@options.as_json
def command(
    sources: tuple[str, ...],
    against: str | None,
    results: Path | None,
    aiter: Path | None,
    as_json: bool,
    **flags: Any,
) -> None:
    """Say how much of a model's time the tables save, and where more is to be had.

    For each token count it adds up the kernels of one forward pass: as they run today, with the
    tables, and at the roofline. SOURCE is as for `tune shapes`. It needs no GPU.

    \b
    Example:
      tune estimate deepseek-v3 --tp 8 --tokens 1,64,4096 --target mi300x
    """
    from tuner.shapes.estimate import Estimate, estimate, side_by_side
    from tuner.shapes.lookups import open_lookup
    from tuner.shapes.sources import load_workloads

    chosen = take_source_options(flags, sources, buckets=Buckets.NONE)
    # The keys are an ordered set: `notes.setdefault` keeps one copy of a note that both GPUs give.
    notes: dict[str, None] = {}

    def estimates_on(device: devices.Device) -> list[Estimate]:
        on_device = replace(chosen, device=lambda: device)
        lookup = open_lookup(results, device, aiter, prefers_aiter=True, on_fault=warn_of)
        workloads = load_workloads(sources, on_device, notes.setdefault)
        return [estimate(w.on(device, notes.setdefault), lookup) for w in workloads]

    other = devices.parse_target(against) if against else None
    # Without --against, `second` is empty, and so there are no comparisons.
    first, second = estimates_on(chosen.device()), estimates_on(other) if other else []
    comparisons = list(map(side_by_side, first, second))
    for text in notes:
        note(text)
    if as_json:
        estimates = [found.document() for found in first + second]
        compared = [section.document() for section in comparisons]
        options.print_json({"estimates": estimates, "comparisons": compared, "notes": list(notes)})
        return
    for found in first + second:
        for section in found.sections():
            print_section(section)
            click.echo()
        say("\n".join([*found.advice(), ""]))
    for section in comparisons:
        print_section(section)
