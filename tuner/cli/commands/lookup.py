from pathlib import Path
from typing import Any

import click

from tuner import paths
from tuner.cli import options
from tuner.cli.tuning import local_device
from tuner.devices import Device
from tuner.ops import OPS
from tuner.ops.problem import Problem


@click.group("lookup")
def command() -> None:
    """Explain which kernel dispatch runs for a shape."""


def _add_op(kind: type[Problem]) -> None:
    @command.command(kind.op, help=f"Explain the choice for a {kind.op} shape.")
    @options.shape_flags(kind)
    @options.target
    @options.results
    @options.deterministic
    @options.as_json
    def lookup(
        target: Device | None,
        results: Path | None,
        deterministic: bool,
        as_json: bool,
        **flags: Any,
    ) -> None:
        from tuner.shapes.lists import from_flags
        from tuner.tables.explain import explain
        from tuner.tables.lookup import Tables

        problems = from_flags(kind, options.take_shape_flags(kind, flags))
        tables = Tables(paths.results_dir(results, must_exist=True), local_device(target))
        explanations = [explain(tables, problem, deterministic) for problem in problems]
        if as_json:
            options.print_json([explanation.document() for explanation in explanations])
        else:
            click.echo("\n".join(map(str, explanations)))
        raise SystemExit(0 if all(explanation.choice for explanation in explanations) else 1)


for _kind in OPS.values():
    _add_op(_kind)
