"""Defines `tune setup`, which downloads the pinned toolchains ahead of their first use."""

import click

from tuner.cli import options
from tuner.errors import TuneError


@click.command("setup")
@options.offline
@options.as_json
def command(as_json: bool) -> None:
    """Fetch FlyDSL now, and also the compiler and CK unless you have your own.

    \b
    Example:
      TUNE_TOOLCHAIN=/opt/tune-toolchain tune setup
    """
    from tuner.backends.flydsl import pinned
    from tuner.doctor import describe_toolchain

    tools = describe_toolchain()  # this fetches what is missing
    try:
        tools["FlyDSL"] = f"{pinned.folder()} (pinned)"
    except TuneError as error:  # not fatal, because CK's kernels do not need FlyDSL
        tools["FlyDSL"] = f"left out: {error}"
    if as_json:
        options.print_json(tools)
    else:
        click.echo("\n".join(f"{name}: {value}" for name, value in tools.items()))
