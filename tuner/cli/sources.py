"""Defines the SOURCE argument and its flags, such as `--tp`, for commands that load shapes.

A source is anything that gives shapes: a model, a server's log, a profiler trace or a shape list.
A command adds the flags with `@with_sources`, and reads them back with `take_source_options`.
"""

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
    help="Look shapes up as this AITER checkout or install would, in its own tables and yours.",
)


def _parsed_option(flag: str, parse: Callable[[str], Any], metavar: str, help: str) -> Any:
    """Returns an option whose text goes through `parse`, with errors that name the flag."""

    def read(_: click.Context, __: click.Parameter, text: str | None) -> Any:
        return None if text is None else values.read(parse, text, flag)

    return click.option(flag, callback=read, metavar=metavar, help=help)


def _parse_ops(text: str) -> tuple[str, ...]:
    parse_op = values.one_of(*OPS)
    return tuple(parse_op(name) for name in text.split(","))


_SOURCE_FLAGS = (
    _parsed_option(
        "--tp", parse_tp, "N[,N...]", "GPUs that each of a model's layers is split over."
    ),
    _parsed_option(
        "--dp", values.size, "N", "Ranks of DP attention, each with a batch of its own."
    ),
    _parsed_option("--ep", values.size, "N", "GPUs that a model's experts are spread over."),
    click.option("--fuse-shared", is_flag=True, help="Shared experts run in the MoE kernel."),
    _parsed_option("--server", parse_server, "NAME", "Take each layer as vllm or sglang calls it."),
    _parsed_option(
        "--tokens",
        parse_tokens,
        "N[,A..B]",
        "Token counts. A range A..B gives its powers of two. The word vllm or sglang gives the "
        "sizes of that server's graphs and prefills. Default: a file's own sizes, else 1..16384.",
    ),
    _parsed_option(
        "--ops",
        _parse_ops,
        "A[,B...]",
        f"The ops to keep, of {', '.join(OPS)}. "
        f"Default: all that a file has, or {','.join(DEFAULT_OPS)} for a model.",
    ),
    _parsed_option(
        "--dtype",
        dtypes.parse_operand,
        "TYPE",
        "The data type: int8, fp8, fp4, bf16 or fp16. It overrides a model's data type, and "
        "fills in the data type where a file gives none.",
    ),
    _parsed_option(
        "--scale",
        scaling.parse,
        "KIND",
        "The scales: rowwise, block or tensor. It overrides a model's scales, and fills them in "
        "where a file gives none.",
    ),
    click.option(
        "--preshuffle/--no-preshuffle", default=None, help="Quantised weights are preshuffled."
    ),
)


def with_sources(function: Any) -> Any:
    """Adds the argument `sources`, and the flags of `with_source_flags`."""
    argument = click.argument("sources", metavar="SOURCE...", nargs=-1, required=True)
    return argument(with_source_flags(function))


def with_source_flags(function: Any) -> Any:
    """Adds the flags that `take_source_options` reads back."""
    for option in reversed(_SOURCE_FLAGS):
        function = option(function)
    return function


def take_source_options(
    arguments: dict[str, Any], sources: Sequence[str] = (), **settings: Any
) -> Options:
    """Removes the source flags from `arguments`, and returns them as `Options`.

    `Options.device` is a function that returns the GPU of `--target`. Without that flag, it returns
    the GPU that a log or a trace was recorded on, or else this machine's GPU. `--target` itself is
    not removed from `arguments`.

    If the server is SGLang, the rows that SGLang ships are also added to AITER's tables.

    Args:
        arguments: The command's flags, as click passes them.
        sources: The command's sources. A log, a trace or a recording among them names a GPU.
        settings: Fields of `Options` that the command sets itself. They override the flags.
    """
    target: Device | None = arguments.get("target")
    ray = arguments.get("ray")
    is_prediction = arguments.get("mode") == "predict"

    def device() -> Device:
        from tuner.shapes.sources import recorded_on

        if target:
            return target
        # A prediction needs no GPU, and so does not look for one.
        usual = DEFAULT_TARGET if is_prediction else default_device(None, ray)
        recorded = recorded_on(sources, usual)
        if recorded != usual:
            note(
                f"Answering for {recorded.card} ({recorded.folder}), on which the sources were "
                "recorded. Pass --target to choose another GPU."
            )
        return recorded

    # Detecting a GPU takes seconds, so it is done at most once, and only if a shape needs it.
    settings.setdefault("device", functools.cache(device))
    given = {}
    for field in dataclasses.fields(Options):
        value = arguments.pop(field.name, None)
        if value is not None:
            given[field.name] = value
    chosen = Options(**(given | settings))
    add_server_rows(chosen.server or chosen.tuned_for)
    return chosen


def add_server_rows(server: str | None) -> None:
    """Adds SGLang's own rows to AITER's tables for this command, if the server is SGLang."""
    if server == Server.SGLANG:
        from tuner.aiter.install import installed
        from tuner.servers.export import server_default_tables

        click.get_current_context().with_resource(server_default_tables(server, installed()))


def note(text: str) -> None:
    """Prints a remark on standard error, so that it stays out of the command's result."""
    say(text, err=True)


def warn_of(fault: TuneError) -> None:
    """Warns that a faulty line or file of the tables is skipped."""
    note(f"warning: skipped {fault}")
