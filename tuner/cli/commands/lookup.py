"""Defines `tune lookup`, which explains which row of the tables a shape would get, and why.

It has a subcommand for each op. The lookup is that of a consumer, a program that reads the tables:
by default dispatch, which is `tuner.gemm` and its sibling functions.
"""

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


def _add_op(problem_class: type[Problem]) -> None:
    """Adds the subcommand for one op, such as `tune lookup gemm`."""
    op = problem_class.op
    # Click does not rewrap a paragraph that starts with \b.
    example = f"\b\nExample:\n  tune lookup {op} {tuning.EXAMPLES.get(op, '')}"

    @command.command(op, help=f"Explain the choice for one {op} shape.\n\n{example}")
    @options.shape_flags(problem_class)
    @options.target
    @options.results
    @sources.aiter
    @options.bf16_only
    @options.one_activation
    @click.option(
        "--for",
        "consumer_name",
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
        consumer_name: str | None,
        deterministic: bool,
        as_json: bool,
        **flags: Any,
    ) -> None:
        from tuner.all_consumers import CONSUMERS
        from tuner.consumers.dispatch import Dispatch
        from tuner.shapes.lists import from_flags
        from tuner.tabletools.explain import explain
        from tuner.tabletools.sources import open_tables

        problems = from_flags(problem_class, options.take_shape_flags(problem_class, flags))
        if (aiter or consumer_name) and deterministic:
            raise click.UsageError(
                "--deterministic is for dispatch's lookup; drop --aiter or --for"
            )
        if consumer_name or aiter:
            consumer = CONSUMERS[consumer_name or "aiter"]()
        else:
            consumer = Dispatch(deterministic)
        tables = open_tables(results, sources.warn_of)
        device = tuning.default_device(target)
        explanations = [explain(consumer, tables, problem, device) for problem in problems]
        if as_json:
            options.print_json([explanation.document() for explanation in explanations])
        else:
            say("\n".join(map(str, explanations)))
        raise SystemExit(0 if all(explanation.answer for explanation in explanations) else 1)


for _problem_class in OPS.values():
    _add_op(_problem_class)
