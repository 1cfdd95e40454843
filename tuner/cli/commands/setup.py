"""Implements `tune setup`."""

import click

from tuner.cli import options
from tuner.errors import TuneError


@click.command("setup")
@options.offline
@options.as_json
def command(as_json: bool) -> None:
    """Fetch the compiler and CK now, unless you have your own, and FlyDSL.

    \b
    Example:
      TUNE_TOOLCHAIN=/opt/tune-toolchain tune setup
    """
    from tuner.backends.flydsl import pinned
    from tuner.doctor import describe_toolchain

    found = describe_toolchain()
    try:
        found["FlyDSL"] = f"{pinned.folder()} (pinned)"
    except TuneError as error:  # CK needs nothing of it
        found["FlyDSL"] = f"left out: {error}"
    if as_json:
        options.print_json(found)
    else:
        click.echo("\n".join(f"{name}: {value}" for name, value in found.items()))
