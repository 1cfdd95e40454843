"""Defines `tune nightly`, an unattended run that keeps the tables of a config's models up to date.

The command plans, tunes and exports, and each step gives one or more sections of its summary.
"""

from dataclasses import replace
from pathlib import Path
from typing import Any

import click

from tuner import paths, settings
from tuner.cli import options, tuning
from tuner.cli.sources import note, take_server_tables
from tuner.cli.terminal import print_section
from tuner.devices import Device

# The summary is meant for a pull request, whose text GitHub cuts at 65,536 characters.
SUMMARY_ROWS = 40


@click.command("nightly")
@click.argument("config_file", metavar="CONFIG.toml", type=options.PATH)
@click.option("--dry-run", is_flag=True, help="Print the plan and change nothing. Needs no GPU.")
@click.option(
    "--all",
    "retime_all",
    is_flag=True,
    help="Afterwards, also re-time the rows that are up to date.",
)
@click.option(
    "--summary", type=options.PATH, metavar="FILE", help="Also write the summary as Markdown."
)
@click.option(
    "--export", type=options.PATH, metavar="DIR", help="End with an export to this folder."
)
@options.target
@tuning.for_consumer
@tuning.aiter
@options.results
@tuning.budget
@tuning.jobs
@tuning.ray
@options.offline
@options.as_json
@click.pass_context
def command(
    context: click.Context,
    /,
    config_file: Path,
    dry_run: bool,
    retime_all: bool,
    summary: Path | None,
    target: Device | None,
    jobs: int | None,
    ray: str | None,
    as_json: bool,
    **overrides: Any,
) -> None:
    """Tune what a config's models lack, re-time rows that are out of date, and export them.

    Flags override the config. Exits 1 if a shape failed, a row got slower, or the export did not
    pass verification.

    \b
    Example:
      tune nightly examples/nightly.toml --dry-run
    """
    from tuner.files import require_writable, write_atomically
    from tuner.nightly import export, run
    from tuner.nightly.config import read_config
    from tuner.nightly.plan import NightPlan
    from tuner.report import savings
    from tuner.search.summary import Summary
    from tuner.tabletools import sections

    # `overrides` has the other flags, each under the name of the config's field that it replaces.
    overrides["targets"] = (target,) if target else None
    overrides["aiter"] = settings.current().aiter
    config = read_config(config_file)
    config = replace(config, **{name: value for name, value in overrides.items() if value})
    aiter_root = config.aiter_root(config_file)
    # `guarantees` has the config's `bf16_only` and `one_activation`, where they are on.
    context.with_resource(settings.changed(aiter=aiter_root, **config.guarantees))
    # The config can name a server as its consumer, or for a single source.
    source_servers = {source.options.server for source in config.sources}
    for server in {config.consumer} | source_servers:
        take_server_tables(server)  # adds SGLang's own rows to AITER's tables
    if summary:
        require_writable(summary.parent)
    if config.export and dry_run and not paths.aiter_root():
        note("AITER is not installed here, so this plan leaves out what depends on it.")
    elif config.export:
        export.require_exportable(config, on_cluster=ray is not None and not dry_run)
    parts: list[NightPlan | Summary | export.Delivery] = []
    if dry_run:
        parts += run.dry_run(config, note, retime_all=retime_all)
    else:
        with tuning.working(jobs, ray) as (executor, progress):
            summaries = run.run_night(config, executor, progress, retime_all=retime_all)
        parts += summaries
        if config.export:
            parts.append(
                export.deliver(config, summaries[0].device, note, verifies_unchanged=retime_all)
            )
    part_sections = [part.section() for part in parts]
    if as_json:
        options.print_json([section.document() for section in part_sections])
    else:
        for section in part_sections:
            print_section(section)
    if summary:
        devices = [part.device for part in parts if isinstance(part, Summary)]
        savings_sections = savings.opening(config.results, devices)
        write_atomically(
            summary, sections.markdown([*savings_sections, *part_sections], SUMMARY_ROWS)
        )
    raise SystemExit(1 if any(part.needs_attention for part in parts) else 0)
