"""Defines `tune diff`, which compares the kernels and times of two sets of tables."""

from pathlib import Path

import click

from tuner import devices, values
from tuner.cli import options
from tuner.cli.sources import warn_of
from tuner.cli.terminal import print_section
from tuner.values import counted

SHOWN_ROWS = 40


@click.command("diff")
@click.argument("old", type=options.PATH)
@click.argument("new", type=options.PATH)
@click.option(
    "--fail-on-regression",
    metavar="3%",
    help="Exit 1 if a row got slower by more than this percentage.",
)
@click.option(
    "--format",
    "style",
    type=click.Choice(["terminal", "markdown", "csv", "json"], case_sensitive=False),
    default="terminal",
    help="Default: terminal.",
)
@click.option("--target", metavar="GPU", help="Compare only this card's rows.")
@click.option("--against", metavar="GPU", help="With --target: the card to take from NEW.")
@click.option(
    "--all",
    "show_all",
    is_flag=True,
    help=f"List every row, and not only {SHOWN_ROWS} for each device.",
)
@options.as_json
def command(
    old: Path,
    new: Path,
    fail_on_regression: str | None,
    style: str,
    target: str | None,
    against: str | None,
    show_all: bool,
    as_json: bool,
) -> None:
    """Compare two tables or folders, on one card or across two.

    \b
    Examples:
      tune diff last-night results --fail-on-regression 3%
      tune diff results results --target mi300x --against mi325x
    """
    from tuner.tabletools import diff, sections

    if against and not target:
        raise click.UsageError("--against names NEW's device; name OLD's with --target")
    regression_share = None
    if fail_on_regression is not None:
        regression_share = values.read(values.share, fail_on_regression, "--fail-on-regression")
    old_device = devices.parse_target(target) if target else None
    new_device = devices.parse_target(against) if against else old_device
    comparison = diff.compare(
        old,
        new,
        targets=(old_device, new_device),
        regression_share=regression_share,
        on_fault=warn_of,
    )
    limit = None if show_all else SHOWN_ROWS
    if as_json or style == "json":
        options.print_json(comparison.document())
    elif style == "csv":
        click.echo(sections.csv(comparison.sections), nl=False)
    elif style == "markdown":
        click.echo(sections.markdown(comparison.sections, limit))
    else:
        for section in comparison.sections:
            print_section(section, limit)
            if limit and len(section.records) > limit:
                more = counted(len(section.records) - limit, "more row")
                click.echo(f"{more}; see them with --all or --format csv.")
    if comparison.regressions:
        click.echo(
            f"Regressions over {regression_share:.1%}: {comparison.regressions:,}.", err=True
        )
    raise SystemExit(1 if comparison.regressions else 0)
