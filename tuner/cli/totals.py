"""Prints the last lines of `tune run`: what it did, what that saves, and what to do next."""

import shlex
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import click

from tuner.cli.terminal import say
from tuner.search.outcome import Change, Outcome
from tuner.shapes.sources import SourceShapes
from tuner.tables.layout import DISPATCH, PREDICTED


def print_totals(outcomes: Sequence[Outcome], seconds: float) -> None:
    shapes = len({(outcome.device, outcome.problem) for outcome in outcomes})
    changes = Counter(outcome.change for outcome in outcomes)
    counts = ", ".join(f"{count:,} {change}" for change, count in changes.most_common())
    took = f"{seconds:,.0f} s" if seconds < 120 else f"{seconds / 60:,.0f} min"
    subject = "1 shape" if shapes == 1 else f"{shapes:,} shapes"
    click.echo()
    say(f"{subject} in {took}. Rows: {counts}.")


def print_savings(
    outcomes: Sequence[Outcome], workloads: Sequence[SourceShapes], results: Path
) -> None:
    """Prints what the tables save each model. Predicted rows do not count."""
    models = [w for w in workloads if all(shape.layer for shape in w.shapes)]
    devices = dict.fromkeys(o.device for o in outcomes if o.row and o.table != PREDICTED)
    if not (models and devices):
        return
    from tuner.report.savings import estimates_on  # it needs pandas, which a prediction does not

    for device in devices:
        for found in estimates_on(results, device, None, models):
            savings = [
                f"{saving:.1%} in {phase}"
                for phase, is_decode in (("decoding", True), ("prefill", False))
                if (saving := found.mean_saving(is_decode=is_decode)) is not None
            ]
            against = f", against {found.against}" if found.against else ""
            say(
                f"Saving for {found.workload.name} on {device.card}{against}: "
                f"{' and '.join(savings)}. This is a share of the time in GEMM and MoE kernels."
            )


def print_next_step(
    outcomes: Sequence[Outcome], consumer: str | None, results: Path | None
) -> None:
    """Prints the next command. `consumer` and `results` are the run's `--for` and `--results`."""
    tables = [outcome.table for outcome in outcomes if outcome.row]
    exported = [table for table in tables if table not in (DISPATCH, PREDICTED)]
    folder = f" --results {shlex.quote(str(results))}" if results else ""
    if any(outcome.change is Change.LEFT for outcome in outcomes):
        say("Next: the same command, which goes on with the shapes that are left.")
    elif PREDICTED in tables:
        card = next(outcome.device.card for outcome in outcomes if outcome.table == PREDICTED)
        say(f"Next: the same command on a machine with an {card}, which times the kernels.")
    elif any(outcome.row and outcome.baseline_fault for outcome in outcomes):
        say("Next: mend what kept the default from running, and then run the same command.")
    elif exported:
        click.echo(f"Next: tune export --to {consumer or exported[0]}{folder}")
    elif tables:
        click.echo(f"Next: tune report -o report.html{folder}")
