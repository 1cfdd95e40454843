"""Prints a shape's space and its leaderboard, and writes the file of `--trials`."""

import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import click

from tuner import csvfile
from tuner.cli.terminal import print_table, say
from tuner.explore.names import tile_of
from tuner.explore.spaces import SpaceSize
from tuner.files import write_atomically
from tuner.grouping import grouped
from tuner.measure.trial import Status
from tuner.search.leaderboard import Standing, TimeSource, first_places
from tuner.search.outcome import Outcome

_SCREENED_MARK = "*"


class Board(NamedTuple):
    """One race's candidates in order."""

    race: Outcome
    standings: Sequence[Standing]
    shown: int
    """How many standings to print. The limit applies to each MoE stage separately."""


def print_space(size: SpaceSize, which: str, *, err: bool = False) -> None:
    """Prints the count of valid candidates, and how many each rule pruned."""
    pruned = sum(size.pruned.values())
    candidates = "1 candidate" if size.valid == 1 else f"{size.valid:,} candidates"
    rest = f" Rules pruned {pruned:,} more:" if pruned else ""
    say(f"The space has {candidates}{which}.{rest}", err=err)
    width = len(f"{pruned:,}")
    for rule, count in size.pruned.most_common():
        click.echo(f"  {count:>{width},}  {rule}", err=err)


def print_leaderboard(board: Board) -> None:
    outcome, standings, count = board
    for stage, of_stage in grouped(standings, lambda standing: standing.stage).items():
        passed = [standing for standing in of_stage if standing.time_us]
        if not passed:
            continue
        leaders = passed[:count]
        is_estimate = leaders[0].source is TimeSource.ESTIMATE
        subject = f"stage {stage} alone" if stage else f"{outcome.problem} on {outcome.device.card}"
        source = "by estimate" if is_estimate else "by time"
        records = [_cells(outcome, place, each) for place, each in enumerate(leaders, 1)]
        columns = list(records[0])
        rows = [list(record.values()) for record in records]
        if stage:
            click.echo()
        title = f"The best {len(leaders)} {source}, for {subject}"
        print_table(title, columns, rows, set(columns) - {"M x N x K", "kernel"}, keeps_shared=True)
    if any(standing.source is TimeSource.SCREENING for standing in first_places(standings, count)):
        say(f"{_SCREENED_MARK} Timed briefly, and not in the finalists' run-off.")
    failed = (standing for standing in standings if standing.status is not Status.PASSED)
    for status, alike in grouped(failed, lambda standing: standing.status).items():
        say(f"{status.capitalize()}: {len(alike):,}. --trials FILE.csv gives each cause.")
    click.echo()


def _cells(outcome: Outcome, place: int, standing: Standing) -> dict[str, str]:
    """Returns one line of the leaderboard, by heading. A gap that rounds to -0.0 shows as +0.0."""
    tile = tile_of(outcome.problem, outcome.device, standing.candidate.kernel)
    time_heading = "est. us" if standing.source is TimeSource.ESTIMATE else "us"
    mark = _SCREENED_MARK if standing.source is TimeSource.SCREENING else ""
    used = standing.resources
    has_registers = bool(used and used.registers)
    return {
        "#": str(place),
        "M x N x K": tile_text(tile, "MPerBlock", "NPerBlock", "KPerBlock"),
        "XDL": tile_text(tile, "MXdlPerWave", "NXdlPerWave"),
        "split": str(standing.candidate.split_k),
        time_heading: f"{mark}{standing.time_us:,.1f}",
        "gap": "winner" if standing.is_winner else f"{round(standing.gap or 0, 3) or 0:+.1%}",
        "regs": str(used.registers) if used and has_registers else "",
        "spills": str(used.spills) if used and has_registers else "",
        "LDS": f"{used.lds_bytes:,}" if used else "",
        "occupancy": str(used.occupancy) if used and used.occupancy else "",
        "kernel": standing.candidate.kernel,
    }


def tile_text(tiles: Sequence[Mapping[str, int]], *names: str) -> str:
    """Returns sizes such as `64x128x256`, with a `+` between those of a MoE layer's stages."""
    whole = (tile for tile in tiles if tile.keys() >= set(names))
    return "+".join("x".join(str(tile[name]) for name in names) for tile in whole)


def trial_record(outcome: Outcome, standing: Standing) -> dict[str, Any]:
    """Returns what `--trials` and `--json` say of a candidate. Only a measured time is in `us`."""
    is_estimate = standing.source is TimeSource.ESTIMATE
    time_us = standing.time_us and round(standing.time_us, 3)
    verdict = standing.status.value
    if standing.status is Status.PASSED:
        verdict = "estimated" if is_estimate else "winner" if standing.is_winner else "lost"
    tiles = tile_of(outcome.problem, outcome.device, standing.candidate.kernel)
    return {
        "stage": standing.stage or None,
        "backend": standing.candidate.backend,
        "kernelName": standing.candidate.kernel,
        "split_k": standing.candidate.split_k,
        "verdict": verdict,
        "us": None if is_estimate else time_us,
        "predicted_us": time_us if is_estimate else None,
        "gap": standing.gap and round(standing.gap, 4),
        "timed_in": None if is_estimate else standing.source,
        "error": standing.error and float(f"{standing.error:.2g}"),
        "cause": standing.cause,
        **(tiles[0] if len(tiles) == 1 else {}),
        **(dataclasses.asdict(standing.resources) if standing.resources else {}),
    }


def write_trials(path: Path, boards: Sequence[Board]) -> int:
    """Writes a line for each candidate of each shape, and returns how many there are."""
    records = [
        {"card": outcome.device.card, "op": outcome.problem.op}
        | outcome.problem.cells()
        | {n: "" if v is None else str(v) for n, v in trial_record(outcome, standing).items()}
        for outcome, standings, _ in boards
        for standing in standings
    ]
    columns = dict.fromkeys(name for record in records for name in record) or ["kernelName"]
    write_atomically(path, csvfile.render(list(columns), records))
    return len(records)
