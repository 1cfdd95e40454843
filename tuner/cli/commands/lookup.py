"""Defines the command `tune lookup`."""

from pathlib import Path
from typing import Any

import click

from tuner.cli import options, sources, tuning
from tuner.cli.terminal import say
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
    @options.bf16_only
    @options.one_activation
    @click.option(
        "--for",
        "name",
        callback=tuning.read_consumer,
        metavar="NAME",
        help="Follow this consumer's lookup. Default: dispatch's, or AITER's with --aiter.",
    )
    @options.deterministic
    @options.as_json
    def lookup(
        target: Device | None,
        results: Path | None,
        aiter: Path | None,
        name: str | None,
        deterministic: bool,
        as_json: bool,
        **flags: Any,
    ) -> None:
        from tuner.all_consumers import CONSUMERS
        from tuner.consumers.dispatch import Dispatch
        from tuner.shapes.lists import from_flags
        from tuner.tabletools.explain import explain
        from tuner.tabletools.sources import open_tables

        problems = from_flags(kind, options.take_shape_flags(kind, flags))
        if (aiter or name) and deterministic:
            raise click.UsageError(
                "--deterministic is for dispatch's lookup; drop --aiter or --for"
            )
        consumer = CONSUMERS[name or "aiter"]() if name or aiter else Dispatch(deterministic)
        tables, device = open_tables(results, sources.warn_of), tuning.default_device(target)
        explanations = [explain(consumer, tables, problem, device) for problem in problems]
        if as_json:
            options.print_json([explanation.document() for explanation in explanations])
        else:
            say("\n".join(map(str, explanations)))
        raise SystemExit(0 if all(explanation.answer for explanation in explanations) else 1)


for _kind in OPS.values():
    _add_op(_kind)
