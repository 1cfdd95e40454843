"""Defines `tune nightly`, an unattended run that keeps the tables of a config's models up to date.

The command reads the config, tunes the shapes on each model of GPU, and exports the rows. There is
a report for each model of GPU and one for the export, and each is printed as one section of the
summary. With `--dry-run`, the reports only say what would be tuned.
"""

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from tuner import paths, settings
from tuner.cli import options, tuning
from tuner.cli.sources import add_server_rows, note
from tuner.cli.terminal import print_section
from tuner.devices import Device

if TYPE_CHECKING:
    from tuner.nightly.config import Config

# The summary is meant for a pull request, whose text GitHub cuts at 65,536 characters.
SUMMARY_ROWS = 40


@click.command("nightly")
@click.argument("config_file", metavar="CONFIG.toml", type=options.PATH)
@click.option("--dry-run", is_flag=True, help="Print the plan and change nothing. Needs no GPU.")
@click.option(
    "--all",
    "retime_all",
    is_flag=True,
    help="Afterwards, also tune the rows that are up to date.",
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
    """Tune what a config's models lack, retune rows that are out of date, and export them.

    Flags override the config. Exits 1 if a shape failed, a row got slower, or the export did not
    pass verification.

    \b
    Example:
      tune nightly examples/nightly.toml --dry-run
    """
    from tuner.files import require_writable, write_atomically
    from tuner.nightly import export, run
    from tuner.nightly.plan import NightPlan
    from tuner.report import savings
    from tuner.search.summary import Summary
    from tuner.tabletools import sections

    config = _read_with_overrides(config_file, target, overrides)
    _apply_to_command(context, config, config_file)

    # Find a fault in the summary's folder or in the export before hours of tuning, and not after.
    if summary:
        require_writable(summary.parent)
    if config.export and dry_run and not paths.aiter_root():
        note("AITER is not installed here, so this plan leaves out what depends on it.")
    elif config.export:
        export.require_exportable(config, on_cluster=ray is not None and not dry_run)

    reports: list[NightPlan | Summary | export.Delivery] = []
    if dry_run:
        reports += run.dry_run(config, note, retime_all=retime_all)
    else:
        with tuning.working(jobs, ray) as (executor, progress):
            summaries = run.run_night(config, executor, progress, retime_all=retime_all)
        reports += summaries
        if config.export:
            card = summaries[0].device  # if two cards share a folder of tables, export this one's
            reports.append(export.deliver(config, card, note, verifies_unchanged=retime_all))

    report_sections = [report.section() for report in reports]
    if as_json:
        options.print_json([section.document() for section in report_sections])
    else:
        for section in report_sections:
            print_section(section)
    if summary:
        # The Markdown summary opens with the time that the tables save in each tuned model.
        devices = [report.device for report in reports if isinstance(report, Summary)]
        savings_sections = savings.summary_sections(config.results, devices)
        write_atomically(
            summary, sections.markdown([*savings_sections, *report_sections], SUMMARY_ROWS)
        )
    raise SystemExit(1 if any(report.needs_attention for report in reports) else 0)


def _read_with_overrides(
    config_file: Path, target: Device | None, overrides: dict[str, Any]
) -> "Config":
    """Returns the file's config, with the value of each flag that was given in place of its own.

    `overrides` has flags such as `--budget`, each under the name of the config's field.
    """
    from tuner.nightly.config import read_config

    flags: dict[str, Any] = overrides | {
        "targets": (target,) if target else None,
        "aiter": settings.current().aiter,  # click does not pass `--aiter` to the command
    }
    given = {name: value for name, value in flags.items() if value}
    return replace(read_config(config_file), **given)


def _apply_to_command(context: click.Context, config: "Config", config_file: Path) -> None:
    """Makes the config's choice of AITER and of servers hold until the command ends."""
    aiter_root = config.aiter_root(config_file)
    # The guarantees are the config's equivalents of `--bf16-only` and `--one-activation`.
    context.with_resource(settings.changed(aiter=aiter_root, **config.guarantees))
    # The config can name a server for the whole run, or for one source of shapes.
    source_servers = {source.options.server for source in config.sources}
    for server in {config.consumer} | source_servers:
        add_server_rows(server)  # for SGLang, this adds the server's own rows to AITER's tables
