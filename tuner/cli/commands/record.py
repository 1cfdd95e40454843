"""Defines `tune record`, which runs a server, records its kernel calls, and prints a summary."""

from pathlib import Path

import click

from tuner.cli import options
from tuner.cli.sources import note
from tuner.errors import TuneError


@click.command("record", context_settings={"allow_interspersed_args": False})
@click.option("-o", "--output", type=options.PATH, metavar="FILE", help="The recording to write.")
@click.option(
    "--show", type=options.PATH, metavar="FILE", help="Sum up an earlier recording; run nothing."
)
@options.as_json
@click.argument("server", metavar="-- COMMAND...", nargs=-1, type=click.UNPROCESSED)
def command(output: Path | None, show: Path | None, as_json: bool, server: tuple[str, ...]) -> None:
    """Run vLLM or SGLang, and record each GEMM and MoE call that it makes.

    The recording has each call's shape, the op that the server called, and whether a tuned row
    was used. Send the server some requests, and then stop it as usual. FILE is then a source for
    `tune run`, `shapes`, `coverage` and `estimate`. The exit code is the server's.

    \b
    Example:
      tune record -o calls.jsonl -- vllm serve deepseek-ai/DeepSeek-V3 -tp 8
    """
    from tuner.record import launch

    if show and not (output or server):
        _print_summary(show, as_json=as_json)
    elif output and server and not show:
        exit_code = launch.record(server, output)
        _print_summary(output, as_json=as_json)
        click.get_current_context().exit(exit_code)
    else:
        raise TuneError(
            "give -o FILE and the server's command, as in `tune record -o calls.jsonl -- vllm "
            "serve MODEL`, or give only --show FILE"
        )


def _print_summary(path: Path, *, as_json: bool) -> None:
    """Prints a recording's calls, with a table for each op that the server called."""
    from tuner.cli import terminal
    from tuner.record import summary
    from tuner.shapes import logs, recordings

    if not recordings.is_recording(logs.head(path)):
        raise TuneError(f"{path} is not a recording; give the file that `tune record -o` wrote")
    recording = recordings.read_recording(path, note)
    sections = summary.by_route(recording)
    if as_json:
        routes = [section.document() for section in sections]
        options.print_json({**summary.totals(recording), "routes": routes})
        return
    for section in sections:
        terminal.print_section(section)
        click.echo()
    terminal.say(summary.headline(str(path), recording))
