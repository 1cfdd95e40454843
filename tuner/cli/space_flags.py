"""Defines the flags that choose the space, which is the set of kernels that a search may try.

An axis is one kernel parameter with the values to try, as in `--MPerBlock 64,128`. The flags use
CK's names for the axes. `--kernel` names whole kernels instead, and a `--space` file can do either.
"""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import click

from tuner import values
from tuner.cli import options
from tuner.errors import TuneError
from tuner.kernels.space import CK_AXES, Space, parse_axis, read_space, stage_names

_AXIS_HELP = {
    "MPerBlock": "Heights of a GEMM's or a MoE stage's tile, such as 64,128. Each of these flags "
    "replaces the default values, and so narrows or widens the search.",
    "NPerBlock": "Widths of the tile.",
    "KPerBlock": "Depths of the tile, which is its step along K.",
    "MXdlPerWave": "A wave's repeats of the matrix instruction along M. Only CK has this.",
    "NXdlPerWave": "A wave's repeats of the matrix instruction along N. Only CK has this.",
    "splitK": "Split-K factors to try. A factor of 1 does not split K.",
}


def _axis_option(name: str) -> Any:
    """Returns the flag for one axis. `--MPerBlock` reaches the command as `block_m`."""

    def read(_: click.Context, __: click.Parameter, text: str | None) -> Any:
        return None if text is None else values.read(parse_axis, text, f"--{name}")

    return click.option(
        f"--{name}", CK_AXES[name], callback=read, metavar="N[,N...]", help=_AXIS_HELP[name]
    )


SPACE_OPTIONS = (
    *map(_axis_option, _AXIS_HELP),
    click.option(
        "--kernel",
        "kernels",
        multiple=True,
        metavar="NAME",
        help="Time only this kernel, at every split of K. Repeat it to compare several.",
    ),
    click.option(
        "--space",
        "space_file",
        type=options.PATH,
        metavar="FILE",
        help="A JSON object of axes, or a CSV file with a kernelName column.",
    ),
    options.deterministic,
)


def space_of(
    *, kernels: Sequence[str], space_file: Path | None, deterministic: bool, **axes: Any
) -> Space:
    """Returns the space that `SPACE_OPTIONS` describe. A flag overrides the file's same axis."""
    space = read_space(space_file) if space_file else Space()
    if kernels and space.kernels:
        raise TuneError(f"--kernel and {space_file} both name kernels; give only one of the two")
    if kernels:
        # Split a MoE layer's name, `FIRST+SECOND`, into its two kernels, and drop repeated names.
        names = tuple(dict.fromkeys(stage_names(kernels)))
        space = replace(space, kernels=names, has_kernels_from_flag=True)
    given = {axis: choices for axis, choices in axes.items() if choices}
    return replace(space, axes={**space.axes, **given}, deterministic=deterministic)
