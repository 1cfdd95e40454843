"""Defines the command `tune doctor`."""

import contextlib
from pathlib import Path

import click

from tuner.cli import options, tuning
from tuner.cli.terminal import say
from tuner.devices import Device

REPORT = Path("tune-doctor.txt")


@click.command("doctor")
@click.option(
    "--full",
    is_flag=True,
    help=f"Try every kernel family, the timer and AITER, and write {REPORT} for a bug report.",
)
@options.target
@tuning.aiter
@options.offline
@options.as_json
def command(full: bool, target: Device | None, as_json: bool) -> None:
    """Say what was found on this machine, and try its kernels.

    With --full, AITER builds the modules that it lacks, which can take many minutes.

    \b
    Example:
      tune doctor --full
    """
    from tuner.doctor import examine, report
    from tuner.files import write_atomically

    findings = []
    with contextlib.closing(tuning.open_executor(None if full else 1)) as executor:
        for finding in examine(executor, target, full=full):
            findings.append(finding)
            if not as_json:
                say(str(finding))
            if full:  # at each step, since a machine that hangs needs the report most
                write_atomically(REPORT, report(findings))
    if as_json:
        options.print_json([finding._asdict() for finding in findings])
    if full:
        click.echo(f"Wrote {REPORT}.", err=True)
    raise SystemExit(0 if all(finding.ok for finding in findings) else 1)
