"""Defines the `tune` command, finds its subcommands, and turns errors into exit codes.

Each module in `tuner.cli.commands` defines one subcommand, in a variable named `command`. Each op,
such as `gemm`, is a subcommand too, which `tuning.op_command` makes.

`tune --help` imports every command's module. To keep that quick, those modules import the rest of
`tuner` inside their functions.
"""

import contextlib
import errno
import importlib
import io
import os
import pkgutil
import signal
import sys
from typing import Any

import click

from tuner.cli import commands
from tuner.cli.help import write_commands
from tuner.cli.terminal import say
from tuner.errors import TuneError
from tuner.ops import OPS

INTERRUPTED = 130  # the exit code that shells use for Ctrl-C
_DISK_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


class _Commands(click.Group):
    """Imports a subcommand when it is asked for, and prints user errors without a traceback."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        module_names = [module.name for module in pkgutil.iter_modules(commands.__path__)]
        return [*OPS, *module_names]

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name in OPS:
            from tuner.cli.tuning import op_command

            return op_command(OPS[cmd_name])
        if cmd_name not in self.list_commands(ctx):
            return None
        command: click.Command = importlib.import_module(f"{commands.__name__}.{cmd_name}").command
        return command

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        write_commands(self, ctx, formatter)

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except TuneError as error:
            say(f"error: {error}", err=True)
            ctx.exit(error.exit_code)
        except UnicodeEncodeError as error:  # the locale cannot encode a path read from a file
            click.echo(
                f"error: this locale cannot write {error.object!r}; set LC_ALL=C.UTF-8", err=True
            )
            ctx.exit(TuneError.exit_code)
        except KeyboardInterrupt:
            click.echo(
                "Interrupted. Finished work is saved; run the same command to continue.", err=True
            )
            ctx.exit(INTERRUPTED)


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="tuner")
def tune() -> None:
    """Find the fastest kernel for each of your shapes, and write tables for dispatch.

    \b
    Example:
      tune run deepseek-v3 --tp 8

    Exit codes: 0 success; 1 a shape has no row, or a check failed; 2 bad usage or input.
    """


def main() -> None:
    # SIGTERM raises `KeyboardInterrupt`, so that `kill` stops a run as cleanly as Ctrl-C does.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    # A table may have characters that the locale cannot encode. They print as escapes.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        try:
            tune(sys.argv[1:], prog_name="tune")
        finally:
            sys.stdout.flush()  # a full disk must fail here, where the error is caught
    except OSError as error:
        if error.errno not in _DISK_FULL:
            raise
        where = error.filename or "the output"
        with contextlib.suppress(OSError):
            click.echo(f"error: cannot write {where}: {error.strerror}; free some space", err=True)
        os._exit(TuneError.exit_code)  # an orderly exit would try to flush once more
