import contextlib

import click

from tuner.cli import options, tuning
from tuner.devices import Device


@click.command("doctor")
@options.target
@options.offline
@options.as_json
def command(target: Device | None, as_json: bool) -> None:
    """Say what was found on this machine, and try one kernel."""
    from tuner.doctor import examine

    findings = []
    with contextlib.closing(tuning.open_executor(1)) as executor:
        for finding in examine(executor, target):
            findings.append(finding)
            if not as_json:
                click.echo(f"{'ok  ' if finding.ok else 'FAIL'} {finding.subject}: {finding.text}")
    if as_json:
        options.print_json([finding._asdict() for finding in findings])
    raise SystemExit(0 if all(finding.ok for finding in findings) else 1)
