"""Defines the argument and flags of the commands that take a model, a log or a shape list."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import click

from tuner import dtypes, values
from tuner.cli import options
from tuner.cli.terminal import say
from tuner.cli.tuning import default_device
from tuner.devices import DEFAULT_TARGET, Device
from tuner.errors import TuneError
from tuner.ops import OPS, scaling
from tuner.shapes.shape import DEFAULT_OPS, Options, Server, parse_server, parse_tokens, parse_tp

aiter = click.option(
    "--aiter",
    type=options.PATH,
    metavar="DIR",
    callback=options.choose_aiter,
    help="Follow the lookup of this AITER checkout or install, over its rows and ours.",
)


def _parsed(flag: str, parse: Callable[[str], Any], metavar: str, help: str) -> Any:
    def read(_: click.Context, __: click.Parameter, text: str | None) -> Any:
        return None if text is None else values.read(parse, text, flag)

    return click.option(flag, callback=read, metavar=metavar, help=help)


_SOURCE_OPTIONS = (
    _parsed("--tp", parse_tp, "N[,N...]", "GPUs that each of a model's layers is split over."),
    _parsed("--dp", values.size, "N", "Ranks of DP attention, each with a batch of its own."),
    _parsed("--ep", values.size, "N", "GPUs that a model's experts are spread over."),
    click.option("--fuse-shared", is_flag=True, help="Shared experts run in the MoE kernel."),
    _parsed("--server", parse_server, "NAME", "Follow the routes of vllm or sglang."),
    _parsed(
        "--tokens",
        parse_tokens,
        "N[,A..B]",
        "Token counts. A range gives its powers of two, and vllm or sglang the sizes of that "
        "server's graphs and prefills. Default: a file's own, else 1..16384.",
    ),
    _parsed(
        "--ops",
        lambda text: tuple(map(values.one_of(*OPS), text.split(","))),
        "A[,B...]",
        f"Of {', '.join(OPS)}. Default: a file's own, else {','.join(DEFAULT_OPS)}.",
    ),
    _parsed(
        "--dtype",
        dtypes.parse_operand,
        "TYPE",
        "int8, fp8, fp4, bf16 or fp16. Overrides a model's; fills in what a file lacks.",
    ),
    _parsed("--scale", scaling.parse, "KIND", "rowwise, block or tensor; applies as --dtype does."),
    click.option(
        "--preshuffle/--no-preshuffle", default=None, help="Quantised weights are preshuffled."
    ),
)


def source_options(function: Any) -> Any:
    """Adds the argument `sources`, and the flags of `source_flags`."""
    argument = click.argument("sources", metavar="SOURCE...", nargs=-1, required=True)
    return argument(source_flags(function))


def source_flags(function: Any) -> Any:
    """Adds the flags that `take_source_options` reads back."""
    for option in reversed(_SOURCE_OPTIONS):
        function = option(function)
    return function


def take_source_options(
    arguments: dict[str, Any], recordings: Sequence[str] = (), **settings: Any
) -> Options:
    """Removes the source flags from `arguments`, and returns them as `Options`.

    `target` stays in `arguments`. Without a target, the device is the GPU that the logs and traces
    among `recordings` name, or else this machine's.
    """
    predicted = DEFAULT_TARGET if arguments.get("mode") == "predict" else None
    target, ray = arguments.get("target") or predicted, arguments.get("ray")

    def device() -> Device:
        from tuner.shapes.sources import recorded_on

        usual = default_device(target, ray)
        named = usual if target else recorded_on(recordings, usual)
        if named == usual:
            return usual
        note(f"Answering for {named.card} ({named.folder}), as recorded; --target names another.")
        return named

    settings.setdefault("device", functools.cache(device))
    given = {field.name: arguments.pop(field.name, None) for field in dataclasses.fields(Options)}
    chosen = Options(**{name: v for name, v in given.items() if v is not None} | settings)
    take_server_tables(chosen.server or chosen.tuned_for)
    return chosen


def take_server_tables(server: str | None) -> None:
    """Adds SGLang's own rows to AITER's tables for this command, if the server is SGLang."""
    if server == Server.SGLANG:
        from tuner.aiter.install import installed
        from tuner.servers.export import own_tables

        click.get_current_context().with_resource(own_tables(server, installed()))


def note(text: str) -> None:
    say(text, err=True)


def warn_of(fault: TuneError) -> None:
    """Names a line or a file of the tables that is passed over."""
    note(f"warning: passed over {fault}")
