from pathlib import Path
from typing import Any

import click

from tuner.cli import options, sources, tuning
from tuner.devices import Device
from tuner.ops import OPS
from tuner.ops.problem import Problem


@click.group("lookup")
def command() -> None:
    """Explain which kernel dispatch runs for a shape.

    \b
    Example:
      tune lookup gemm --M 40 --N 4096 --K 8192 --dtype fp8
    """


def _add_op(kind: type[Problem]) -> None:
    example = f"\b\nExample:\n  tune lookup {kind.op} {tuning.EXAMPLES.get(kind.op, '')}"

    @command.command(kind.op, help=f"Explain the choice for a {kind.op} shape.\n\n{example}")
    @options.shape_flags(kind)
    @options.target
    @options.results
    @sources.aiter
    @options.deterministic
    @options.as_json
    def lookup(
        target: Device | None,
        results: Path | None,
        aiter: Path | None,
        deterministic: bool,
        as_json: bool,
        **flags: Any,
    ) -> None:
        from tuner.shapes.lists import from_flags
        from tuner.tabletools.explain import explain, explain_aiter

        problems = from_flags(kind, options.take_shape_flags(kind, flags))
        if aiter and deterministic:
            raise click.UsageError("AITER's lookup has no --deterministic; drop one of the two")
        ours, theirs = sources.open_tables(results, target, aiter)
        explanations = [
            explain_aiter(theirs, problem) if theirs else explain(ours, problem, deterministic)
            for problem in problems
        ]
        if as_json:
            options.print_json([explanation.document() for explanation in explanations])
        else:
            click.echo("\n".join(map(str, explanations)))
        raise SystemExit(0 if all(explanation.is_served for explanation in explanations) else 1)


for _kind in OPS.values():
    _add_op(_kind)
