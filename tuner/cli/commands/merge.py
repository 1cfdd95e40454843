"""Defines `tune merge`, and prints what the merge did.

Two cards (GPU models), such as MI300X and MI325X, can share a table. A conflict is a shape that has
a row from each card, and `--on-conflict` decides which rows stay. An overlap is two different rows
for the same shape and the same card, of which the merge keeps one.
"""

from pathlib import Path
from typing import TYPE_CHECKING

import click

from tuner.cli import options
from tuner.cli.terminal import say
from tuner.devices import parse_target
from tuner.values import counted

if TYPE_CHECKING:
    from tuner.tables.row import Row
    from tuner.tabletools.merge import Merge

SHOWN_LINES = 10


@click.command("merge")
@click.argument("inputs", nargs=-1, required=True, type=options.PATH)
@click.option(
    "-o",
    "--output",
    type=options.PATH,
    required=True,
    metavar="DIR",
    help="The results folder to write.",
)
@click.option(
    "--on-conflict",
    metavar="POLICY",
    default="keep",
    help="Where two cards measured one shape: keep both rows (the default), stop, or keep only "
    "the newest, the fastest, or the row of a named card.",
)
@click.option("--target", metavar="GPU", help="The GPU to assume for rows that name none.")
@options.as_json
def command(
    inputs: tuple[Path, ...], output: Path, on_conflict: str, target: str | None, as_json: bool
) -> None:
    """Merge tables, tune's or AITER's, into one folder for each device.

    A line that cannot be read is named and left out, and the exit code is then 1.

    \b
    Example:
      tune merge node1/results node2/results -o results
    """
    from tuner.tabletools.merge import merge

    device = parse_target(target).key if target else None
    result = merge(inputs, output, on_conflict.strip().lower(), device)
    if as_json:
        options.print_json(_document(result))
    else:
        _print_summary(result)
    for fault in _distinct_faults(result):
        click.echo(f"error: left out {fault}", err=True)
    raise SystemExit(1 if result.stopped or result.faults else 0)


def _distinct_faults(result: "Merge") -> list[str]:
    return list(dict.fromkeys(map(str, result.faults)))


def _print_summary(result: "Merge") -> None:
    conflicts = []
    for rows in result.conflicts:
        timings = ", ".join(f"{row['card']} {row['us']} us at {row.place}" for row in rows)
        conflicts.append(f"{rows[0].problem}: {timings}")
    _print_list("Shapes measured on different cards", conflicts)
    if result.stopped:
        say("Nothing was written. Choose with --on-conflict keep, newest, fastest or a card.")
        return
    _print_list("Skipped files", result.sources.skipped_lines())
    overlaps = [
        f"{overlap.kept.place} over {overlap.dropped.place}: {overlap.reason}"
        for overlap in result.overlaps
    ]
    _print_list("Shapes with different rows", overlaps)
    if result.flawed:
        say(
            f"Kept {counted(len(result.flawed), 'row')} with a bad time or a large error, for "
            "lack of a better row. `tune check` lists such rows."
        )
    for path, count in result.tables.items():
        remark = "" if path in result.changed else ", unchanged"
        click.echo(f"{path}: {counted(count, 'row')}{remark}")
    actions = ", ".join(f"{count:,} {action}" for action, count in result.actions.items() if count)
    rows_read = counted(result.actions.total(), "row")
    files = counted(len(result.sources.tables), "file")
    say(f"Read {rows_read} from {files}: {actions or 'none'}.")


def _print_list(title: str, lines: list[str]) -> None:
    """Prints the first few lines under a title, or nothing if there are no lines."""
    if not lines:
        return
    shown = lines[:SHOWN_LINES]
    if len(lines) > SHOWN_LINES:
        shown.append(f"and {len(lines) - SHOWN_LINES:,} more; --json has all")
    say("\n  ".join([f"{title}:", *shown]))


def _document(result: "Merge") -> dict[str, object]:
    from tuner.tabletools.merge import MergeAction

    def brief(row: "Row") -> dict[str, str]:
        return {"place": row.place} | {name: row[name] for name in ("card", "us", "kernelName")}

    return {
        "written": not result.stopped,
        "rows_read": result.actions.total(),
        **{action.name.lower(): result.actions[action] for action in MergeAction},
        "tables": {str(path): count for path, count in result.tables.items()},
        "changed": result.changed,
        "skipped": {str(path): reason for path, reason in result.sources.skipped.items()},
        "overlaps": [
            {"kept": brief(overlap.kept), "dropped": brief(overlap.dropped), "why": overlap.reason}
            for overlap in result.overlaps
        ],
        "conflicts": [list(map(brief, rows)) for rows in result.conflicts],
        "unreadable": _distinct_faults(result),
        "flawed": [row.place for row in result.flawed],
    }
