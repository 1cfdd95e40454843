"""Defines `tune doctor`, which prints the findings of `tuner.doctor` as they arrive."""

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
    jobs = None if full else 1  # None uses every core; the quick check compiles one kernel
    with contextlib.closing(tuning.open_executor(jobs)) as executor:
        for finding in examine(executor, target, full=full):
            findings.append(finding)
            if not as_json:
                say(str(finding))
            # The report is rewritten after each finding, so that it exists even if a kernel hangs.
            if full:
                write_atomically(REPORT, report(findings))
    if as_json:
        options.print_json([finding._asdict() for finding in findings])
    if full:
        click.echo(f"Wrote {REPORT}.", err=True)
    raise SystemExit(0 if all(finding.ok for finding in findings) else 1)
