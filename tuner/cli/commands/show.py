"""Defines `tune show`, which explains one kernel on one shape.

The command does not name an op. It accepts the shape flags of every op, and infers the op from the
flags that are given.
"""

from typing import Any

import click

from tuner import values
from tuner.cli import options
from tuner.devices import Device
from tuner.errors import TuneError
from tuner.ops import OPS
from tuner.ops.problem import Problem

_COLUMNS_BY_FLAG = {
    column.flag: column for problem_class in OPS.values() for column in problem_class.columns()
}


def _parameter_name(flag: str) -> str:
    """Returns click's keyword for a flag, such as `shape_model_dim` for `--model-dim`."""
    return "shape_" + flag.removeprefix("--").lower().replace("-", "_")


def _shape_flags_of_every_op(function: Any) -> Any:
    """Adds every op's shape flags. They are hidden, because each op's own command explains them."""
    for flag, column in _COLUMNS_BY_FLAG.items():
        if column.parse is values.boolean:
            names = [f"{flag}/--no-{flag.removeprefix('--')}"]
        else:
            names = list(dict.fromkeys((flag, flag.lower())))  # --M and --m
        function = click.option(*names, _parameter_name(flag), default=None, hidden=True)(function)
    return function


@click.command("show", options_metavar="[SHAPE FLAGS] [OPTIONS]")
@click.argument("kernel")
@_shape_flags_of_every_op
@click.option(
    "--splitK",
    "--split-k",
    "split_k",
    type=click.IntRange(1, 65536),
    default=1,
    metavar="N",
    help="Split K into N parts. Default: 1.",
)
@click.option("--source", is_flag=True, help="Print the kernel's C++, or its Python.")
@click.option("--isa", is_flag=True, help="Print the kernel's assembly.")
@options.target
@options.offline
@options.as_json
def command(
    kernel: str,
    split_k: int,
    source: bool,
    isa: bool,
    target: Device | None,
    as_json: bool,
    **flags: Any,
) -> None:
    """Explain one kernel on one shape, without a GPU.

    It prints the kernel's template parameters, its resources, its main loop and the reasons for
    its estimate, or else the rule that it breaks. The shape's flags are those of `tune gemm`,
    `tune moe`, `tune attention` or `tune norm`. KERNEL is a name from --top, --list or a table.

    \b
    Example:
      tune show KERNEL --M 128 --N 4096 --K 8192 --dtype fp8 --isa
    """
    from tuner.cli import kernel_details
    from tuner.cli.tuning import default_device

    if [source, isa, as_json].count(True) > 1:
        raise TuneError("--source, --isa and --json each replace the output; give only one")
    device = default_device(target)
    problem = _read_shape(kernel, flags).lookup_shape(device)
    kernels = kernel_details.find_valid(problem, device, kernel.strip(), split_k)
    if source:
        kernel_details.print_source(kernels, device)
    elif isa:
        kernel_details.print_assembly(kernels, device)
    else:
        kernel_details.print_details(kernels, problem, device, as_json)


def _read_shape(kernel: str, arguments: dict[str, Any]) -> Problem:
    """Builds a problem from the shape flags, for the op that knows the most of those flags.

    If several ops tie, the one whose name occurs in the kernel's name is chosen.
    """
    given = {}
    for flag in _COLUMNS_BY_FLAG:
        value = arguments[_parameter_name(flag)]
        if value is not None:
            given[flag] = str(value)

    def unknown_flags(problem_class: type[Problem]) -> set[str]:
        return given.keys() - {column.flag for column in problem_class.columns()}

    def mismatch(problem_class: type[Problem]) -> tuple[int, bool]:
        return len(unknown_flags(problem_class)), problem_class.op not in kernel

    problem_class = min(OPS.values(), key=mismatch)
    unknown = unknown_flags(problem_class)
    if unknown:
        raise TuneError(f"a {problem_class.op} shape has no {min(unknown)}; leave it out")
    cells = {column.name: given.get(column.flag, "") for column in problem_class.columns()}
    return problem_class.from_cells(cells, "the command line")
