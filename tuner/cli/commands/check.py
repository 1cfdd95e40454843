"""Defines `tune check`, which lists the faults in tables and counts each type of fault."""

from collections import Counter
from pathlib import Path

import click

from tuner.cli import options

SHOWN_PER_FAULT = 20


@click.command("check")
@click.argument("inputs", nargs=-1, required=True, type=options.PATH)
@click.option(
    "--aiter",
    type=options.PATH,
    metavar="DIR",
    help="Check each kernelId against this AITER's kernel lists.",
)
@click.option("--strict", is_flag=True, help="Exit 1 on a warning too.")
@click.option(
    "--all",
    "show_all",
    is_flag=True,
    help=f"List every finding, and not only {SHOWN_PER_FAULT} of each type.",
)
@options.as_json
def command(
    inputs: tuple[Path, ...], aiter: Path | None, strict: bool, show_all: bool, as_json: bool
) -> None:
    """Find faults in tables, tune's or AITER's, without a GPU.

    \b
    Example:
      tune check results
    """
    from tuner.aiter.install import Install
    from tuner.tabletools.check import check

    result = check(inputs, Install.at(aiter) if aiter else None)
    summary = {
        "files": len(result.sources.tables),
        "rows": len(result.sources.rows()),
        "errors": result.errors,
        "warnings": len(result.findings) - result.errors,
        "unchecked_kernels": result.unchecked,
    }
    if as_json:
        fields = ("file", "line", "severity", "fault", "message")
        findings = []
        for finding in result.findings:
            findings.append({name: getattr(finding, name) for name in fields})
        skipped = {str(path): reason for path, reason in result.sources.skipped.items()}
        options.print_json(
            {**summary, "counts": result.counts, "skipped": skipped, "findings": findings}
        )
    else:
        seen: Counter[str] = Counter()
        for finding in result.findings:
            seen[finding.fault] += 1
            if show_all or seen[finding.fault] <= SHOWN_PER_FAULT:
                click.echo(finding)
        for fault, count in seen.most_common():
            is_cut = count > SHOWN_PER_FAULT and not show_all
            hint = " (--all lists each)" if is_cut else ""
            click.echo(f"{count:7,} {fault}{hint}")
        for line in result.sources.skipped_lines():
            click.echo(f"Skipped {line}")
        click.echo(
            ", ".join(f"{name.replace('_', ' ')}: {total:,}" for name, total in summary.items())
        )
    raise SystemExit(1 if result.errors or (strict and result.findings) else 0)
