"""Defines the flags that several commands share, as click decorators such as `@options.target`.

It also makes the shape flags, such as `--M` and `--dtype`, from the columns of an op's `Problem`.
"""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from tuner import devices, paths, settings, values
from tuner.ops.problem import Problem


class _Path(click.Path):
    """A path argument that expands `~` and refuses the empty string."""

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        # An empty path usually comes from an unset variable, so it must not mean the working
        # folder.
        if value == "":
            self.fail("it is empty; name a file or folder", param, ctx)
        return super().convert(paths.expanded(value), param, ctx)


PATH = _Path(path_type=Path)


def _read_target(_: click.Context, __: click.Parameter, text: str | None) -> devices.Device | None:
    return None if text is None else devices.parse_target(text)


as_json = click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")
results = click.option(
    "--results",
    type=PATH,
    metavar="DIR",
    help="The folder of tables. Default: TUNE_RESULTS, else ./results.",
)
target = click.option(
    "--target",
    callback=_read_target,
    metavar="GPU",
    help="A GPU, such as mi300x or gfx942:304. Default: this machine's GPU, else mi300x.",
)


def _setting_flag(flag: str, help: str) -> Callable[[Any], Any]:
    """Returns a flag that turns on the field of `Settings` with the same name."""

    def apply(context: click.Context, option: click.Parameter, is_set: bool) -> None:
        context.with_resource(settings.changed(**{str(option.name): is_set}))

    return click.option(flag, is_flag=True, expose_value=False, callback=apply, help=help)


offline = _setting_flag(
    "--offline", "Fetch nothing: no toolchain, and no config from Hugging Face."
)
bf16_only = _setting_flag(
    "--bf16-only", "Allow AITER's kernels that fail if a quantised layer asks for an fp16 result."
)
one_activation = _setting_flag(
    "--one-activation",
    "Allow AITER's kernels that fail if two MoE layers differ only in their activation.",
)
deterministic = click.option(
    "--deterministic", is_flag=True, help="Use only kernels that give the same bits at every call."
)


def shape_flags(problem_class: type[Problem]) -> Callable[[Any], Any]:
    """Returns a decorator that adds a flag for each of the op's columns.

    `take_shape_flags` reads their values back.
    """

    def decorate(function: Any) -> Any:
        # Click lists the flag that is added last first, so the columns are added in reverse.
        for column in reversed(problem_class.columns()):
            parameter = _parameter_name(column.name)
            if column.parse is values.boolean:
                on_and_off = f"{column.flag}/--no-{column.flag.removeprefix('--')}"
                option = click.option(on_and_off, parameter, default=None, help=column.help)
            else:
                spellings = dict.fromkeys((column.flag, column.flag.lower()))  # --M and --m
                metavar = "N[,N...]" if column.parse is values.size else "TEXT"
                option = click.option(*spellings, parameter, metavar=metavar, help=column.help)
            function = option(function)
        return function

    return decorate


def take_shape_flags(problem_class: type[Problem], arguments: dict[str, Any]) -> dict[str, str]:
    """Removes the shape flags from `arguments`, and returns each given one's text by column."""
    given = {}
    for column in problem_class.columns():
        value = arguments.pop(_parameter_name(column.name))
        if value is not None:
            given[column.name] = str(value)
    return given


def _parameter_name(column_name: str) -> str:
    """Returns the keyword under which click passes a shape flag, such as `shape_m` for `--M`."""
    return f"shape_{column_name.lower()}"


def print_json(document: object) -> None:
    click.echo(json.dumps(document, indent=2, default=str))


def choose_aiter(context: click.Context, _: click.Parameter, folder: Path | None) -> Path | None:
    """Makes this command use the AITER in `folder` in place of the installed one."""
    if folder:
        from tuner.aiter.install import Install

        context.with_resource(settings.changed(aiter=Install.at(folder).root))
    return folder
