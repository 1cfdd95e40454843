"""Defines the command `tune merge`."""

from pathlib import Path
from typing import TYPE_CHECKING

import click

from tuner.cli import options
from tuner.cli.terminal import say
from tuner.devices import parse_target

if TYPE_CHECKING:
    from tuner.tables.row import Row
    from tuner.tabletools.merge import Merge

SHOWN_LINES = 10


@click.command("merge")
@click.argument("inputs", nargs=-1, required=True, type=options.PATH)
@click.option("-o", "--output", type=options.PATH, required=True, metavar="DIR", help="Results.")
@click.option(
    "--on-conflict",
    metavar="POLICY",
    default="keep",
    help="Where two cards measured one shape: keep both rows (the default), stop, or keep only "
    "the newest, the fastest, or the row of a named card.",
)
@click.option("--target", metavar="GPU", help="The GPU of the rows that do not name theirs.")
@options.as_json
def command(
    inputs: tuple[Path, ...], output: Path, on_conflict: str, target: str | None, as_json: bool
) -> None:
    """Merge tables, ours or AITER's, into one folder for each device.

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
        _print(result)
    for fault in dict.fromkeys(map(str, result.faults)):
        click.echo(f"error: left out {fault}", err=True)
    raise SystemExit(1 if result.stopped or result.faults else 0)


def _print(result: "Merge") -> None:
    conflicts = [
        f"{rows[0].problem}: " + ", ".join(f"{r['card']} {r['us']} us at {r.place}" for r in rows)
        for rows in result.conflicts
    ]
    _print_list("Shapes measured on different cards", conflicts)
    if result.stopped:
        say("Nothing was written. Choose with --on-conflict keep, newest, fastest or a card.")
        return
    _print_list("Passed over", result.sources.skipped_lines())
    overlaps = [f"{o.kept.place} over {o.dropped.place}: {o.reason}" for o in result.overlaps]
    _print_list("Shapes with different rows", overlaps)
    if result.flawed:
        say(
            f"Rows with a bad time or a large error, kept since their shapes have no other: "
            f"{len(result.flawed):,}. `tune check` lists them."
        )
    for path, count in result.tables.items():
        click.echo(f"{path}: {count:,} rows{'' if path in result.changed else ', unchanged'}")
    actions = ", ".join(f"{count:,} {action}" for action, count in result.actions.items() if count)
    files = len(result.sources.tables)
    say(f"Read {result.actions.total():,} rows from {files:,} files: {actions or 'none'}.")


def _print_list(title: str, lines: list[str]) -> None:
    if lines:
        more = [f"and {len(lines) - SHOWN_LINES:,} more; --json has all"]
        shown = lines[:SHOWN_LINES] + more * (len(lines) > SHOWN_LINES)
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
        "unreadable": list(dict.fromkeys(map(str, result.faults))),
        "flawed": [row.place for row in result.flawed],
    }
