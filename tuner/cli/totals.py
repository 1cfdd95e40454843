"""Prints the last lines of `tune run`: what the run did, the time it saves, and the next command.

An `Outcome` is the result of tuning one shape for one table. Its `table` is a consumer's name, such
as `DISPATCH` for `tuner.gemm`, or `PREDICTED` if a cost model chose the row and nothing was timed.
"""

import shlex
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import click

from tuner.cli.terminal import say
from tuner.search.outcome import Change, Outcome
from tuner.shapes.sources import SourceShapes
from tuner.tables.layout import DISPATCH, PREDICTED
from tuner.values import counted


def print_totals(outcomes: Sequence[Outcome], seconds: float) -> None:
    """Prints a line such as `12 shapes in 95 s. Rows: 10 added, 2 kept.`"""
    shapes = len({(outcome.device, outcome.problem) for outcome in outcomes})
    changes = Counter(outcome.change for outcome in outcomes)
    counts = ", ".join(f"{count:,} {change}" for change, count in changes.most_common())
    took = f"{seconds:,.0f} s" if seconds < 120 else f"{seconds / 60:,.0f} min"
    click.echo()
    say(f"{counted(shapes, 'shape')} in {took}. Rows: {counts}.")


def print_savings(
    outcomes: Sequence[Outcome], workloads: Sequence[SourceShapes], results: Path
) -> None:
    """Prints what the tables save each model. Predicted rows do not count."""
    # A workload is a model if each of its shapes has a layer's name.
    models = [workload for workload in workloads if all(shape.layer for shape in workload.shapes)]
    measured = [outcome for outcome in outcomes if outcome.row and outcome.table != PREDICTED]
    devices = dict.fromkeys(outcome.device for outcome in measured)
    if not (models and devices):
        return
    # This imports pandas, which a run that only predicts does not need.
    from tuner.report.savings import estimates_on

    for device in devices:
        for estimate in estimates_on(results, device, aiter=None, workloads=models):
            savings = []
            for phase, is_decode in (("decoding", True), ("prefill", False)):
                saving = estimate.mean_saving(is_decode=is_decode)
                if saving is not None:
                    savings.append(f"{saving:.1%} in {phase}")
            against = f", against {estimate.against}" if estimate.against else ""
            say(
                f"Saving for {estimate.workload.name} on {device.card}{against}: "
                f"{' and '.join(savings)}. This is a share of the time in GEMM and MoE kernels."
            )


def print_next_step(
    outcomes: Sequence[Outcome], consumer: str | None, results: Path | None
) -> None:
    """Prints the next command. `consumer` and `results` are the run's `--for` and `--results`."""
    tables = [outcome.table for outcome in outcomes if outcome.row]
    exportable = [table for table in tables if table not in (DISPATCH, PREDICTED)]
    results_flag = f" --results {shlex.quote(str(results))}" if results else ""
    if any(outcome.change is Change.LEFT for outcome in outcomes):
        say("Next: the same command, which goes on with the shapes that are left.")
    elif PREDICTED in tables:
        card = next(outcome.device.card for outcome in outcomes if outcome.table == PREDICTED)
        say(f"Next: the same command on a machine with an {card}, which times the kernels.")
    elif any(outcome.row and outcome.baseline_fault for outcome in outcomes):
        say(
            "Next: fix the error that kept the default kernel from running, "
            "and then run the same command."
        )
    elif exportable:
        click.echo(f"Next: tune export --to {consumer or exportable[0]}{results_flag}")
    elif tables:
        click.echo(f"Next: tune report -o report.html{results_flag}")
