"""Defines `tune estimate`, which adds up a model's kernel times with and without the tuned tables.

A workload is the shapes of one source, such as a model. Each workload gets an `Estimate` on the
target GPU, and with `--against` a second one on another GPU.
"""

from dataclasses import replace
from pathlib import Path
from typing import Any

import click

from tuner import devices
from tuner.cli import options
from tuner.cli.sources import aiter, note, take_source_options, warn_of, with_sources
from tuner.cli.terminal import print_section, say
from tuner.shapes.shape import Buckets


@click.command("estimate")
@with_sources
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
    """Say how much of a model's time the tables save, and where more could be saved.

    For each token count it adds up the kernels of one forward pass: as they run today, with the
    tables, and at the roofline. SOURCE is as for `tune shapes`. It needs no GPU.

    \b
    Example:
      tune estimate deepseek-v3 --tp 8 --tokens 1,64,4096 --target mi300x
    """
    from tuner.shapes.estimate import Estimate, estimate, side_by_side
    from tuner.shapes.lookups import open_lookup
    from tuner.shapes.sources import load_workloads

    source_settings = take_source_options(flags, sources, buckets=Buckets.NONE)
    notes: list[str] = []

    def add_note(text: str) -> None:
        if text not in notes:  # both GPUs may give the same note
            notes.append(text)

    def estimates_on(device: devices.Device) -> list[Estimate]:
        on_device = replace(source_settings, device=lambda: device)
        lookup = open_lookup(results, device, aiter, prefers_aiter=True, on_fault=warn_of)
        workloads = load_workloads(sources, on_device, add_note)
        # `workload.on` drops a trace's measured times if another GPU made the trace.
        return [estimate(workload.on(device, add_note), lookup) for workload in workloads]

    other_device = devices.parse_target(against) if against else None
    estimates = estimates_on(source_settings.device())
    comparisons = []
    if other_device:
        other_estimates = estimates_on(other_device)
        comparisons = list(map(side_by_side, estimates, other_estimates))
        estimates += other_estimates
    for text in notes:
        note(text)
    if as_json:
        options.print_json(
            {
                "estimates": [result.document() for result in estimates],
                "comparisons": [section.document() for section in comparisons],
                "notes": notes,
            }
        )
        return
    for result in estimates:
        for section in result.sections():
            print_section(section)
            click.echo()
        say("\n".join([*result.advice(), ""]))
    for section in comparisons:
        print_section(section)
