"""Defines the command `tune diff`."""

from pathlib import Path

import click

from tuner import devices, values
from tuner.cli import options
from tuner.cli.sources import warn_of
from tuner.cli.terminal import print_section

SHOWN_ROWS = 40


@click.command("diff")
@click.argument("old", type=options.PATH)
@click.argument("new", type=options.PATH)
@click.option("--fail-on-regression", metavar="3%", help="Exit 1 if a row is slower by more.")
@click.option(
    "--format",
    "style",
    type=click.Choice(["terminal", "markdown", "csv", "json"], case_sensitive=False),
    default="terminal",
    help="Default: terminal.",
)
@click.option("--target", metavar="GPU", help="Compare only this card's rows.")
@click.option("--against", metavar="GPU", help="With --target: the card to take from NEW.")
@click.option("--all", "show_all", is_flag=True, help=f"List more than {SHOWN_ROWS} rows a device.")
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
    share = None
    if fail_on_regression is not None:
        share = values.read(values.share, fail_on_regression, "--fail-on-regression")
    first, second = (devices.parse_target(t) if t else None for t in (target, against or target))
    found = diff.compare(
        old, new, targets=(first, second), regression_share=share, on_fault=warn_of
    )
    limit = None if show_all else SHOWN_ROWS
    if as_json or style == "json":
        options.print_json(found.document())
    elif style == "csv":
        click.echo(sections.csv(found.sections), nl=False)
    elif style == "markdown":
        click.echo(sections.markdown(found.sections, limit))
    else:
        for section in found.sections:
            print_section(section, limit)
            if more := len(section.records) - len(section.records[:limit]):
                click.echo(f"{more:,} more rows; see them with --all or --format csv.")
    if found.regressions:
        click.echo(f"Regressions over {share:.1%}: {found.regressions:,}.", err=True)
    raise SystemExit(1 if found.regressions else 0)
