"""Prints the size of a shape's search space and its leaderboard, and writes the `--trials` file.

A race is the tuning of one shape: it times the candidates briefly (screening), and then times the
finalists at length (the run-off). A `Standing` is one candidate's result in a race. The two GEMMs
of a MoE layer are also timed alone, as stages 1 and 2. Stage 0 means the whole shape.
"""

import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import click

from tuner import csvfile
from tuner.cli.terminal import print_table, say
from tuner.explore.names import tiles_of
from tuner.explore.spaces import SpaceSize
from tuner.files import write_atomically
from tuner.grouping import grouped
from tuner.measure.trial import Status
from tuner.search.leaderboard import Standing, TimeSource, first_places
from tuner.search.outcome import Outcome
from tuner.values import counted

_SCREENED_MARK = "*"


class Board(NamedTuple):
    """The leaderboard of one race: its candidates, with the winner first."""

    race: Outcome
    standings: Sequence[Standing]
    shown: int
    """How many standings to print. The limit applies to each MoE stage separately."""


def print_space(size: SpaceSize, for_shape: str, *, err: bool = False) -> None:
    """Prints the count of valid candidates, and how many each rule pruned.

    `for_shape` is empty, or text such as " for gemm M=16 ..." that names the shape.
    """
    pruned = sum(size.pruned.values())
    sentence = f"The space has {counted(size.valid, 'candidate')}{for_shape}."
    if pruned:
        sentence += f" Rules pruned {pruned:,} more:"
    say(sentence, err=err)
    width = len(f"{pruned:,}")
    for rule, count in size.pruned.most_common():
        click.echo(f"  {count:>{width},}  {rule}", err=err)


def print_leaderboard(board: Board) -> None:
    """Prints a table of the best candidates for each stage, and then counts the failures."""
    outcome, standings, count = board
    for stage, of_stage in grouped(standings, lambda standing: standing.stage).items():
        passed = [standing for standing in of_stage if standing.time_us]
        if not passed:
            continue
        leaders = passed[:count]
        is_estimate = leaders[0].source is TimeSource.ESTIMATE
        subject = f"stage {stage} alone" if stage else f"{outcome.problem} on {outcome.device.card}"
        ranked_by = "by estimate" if is_estimate else "by time"
        records = [_cells(outcome, place, each) for place, each in enumerate(leaders, 1)]
        columns = list(records[0])
        rows = [list(record.values()) for record in records]
        if stage:
            click.echo()
        title = f"The best {len(leaders)} {ranked_by}, for {subject}"
        numeric = set(columns) - {"M x N x K", "kernel"}
        print_table(title, columns, rows, numeric, keeps_shared=True)
    if any(standing.source is TimeSource.SCREENING for standing in first_places(standings, count)):
        say(f"{_SCREENED_MARK} Timed briefly, and not in the finalists' run-off.")
    failed = (standing for standing in standings if standing.status is not Status.PASSED)
    for status, with_status in grouped(failed, lambda standing: standing.status).items():
        say(f"{status.capitalize()}: {len(with_status):,}. --trials FILE.csv gives each cause.")
    click.echo()


def _cells(outcome: Outcome, place: int, standing: Standing) -> dict[str, str]:
    """Returns one line of the leaderboard, as a cell for each heading."""
    tiles = tiles_of(outcome.problem, outcome.device, standing.candidate.kernel)
    time_heading = "est. us" if standing.source is TimeSource.ESTIMATE else "us"
    mark = _SCREENED_MARK if standing.source is TimeSource.SCREENING else ""
    gap = round(standing.gap or 0, 3)  # 0.05 means 5% slower than the winner
    if gap == 0:
        gap = 0  # a tiny negative gap rounds to -0.0, which would print with a minus sign
    resources = standing.resources
    # If the compiler reported no registers, then its count of spills is unknown too.
    has_registers = bool(resources and resources.registers)
    return {
        "#": str(place),
        "M x N x K": tile_text(tiles, "MPerBlock", "NPerBlock", "KPerBlock"),
        "XDL": tile_text(tiles, "MXdlPerWave", "NXdlPerWave"),
        "split": str(standing.candidate.split_k),
        time_heading: f"{mark}{standing.time_us:,.1f}",
        "gap": "winner" if standing.is_winner else f"{gap:+.1%}",
        "regs": str(resources.registers) if resources and has_registers else "",
        "spills": str(resources.spills) if resources and has_registers else "",
        "LDS": f"{resources.lds_bytes:,}" if resources else "",
        "occupancy": str(resources.occupancy) if resources and resources.occupancy else "",
        "kernel": standing.candidate.kernel,
    }


def tile_text(tiles: Sequence[Mapping[str, int]], *names: str) -> str:
    """Joins a tile's values for `names`, as in `64x128x256`. A `+` joins two MoE stages' tiles."""
    texts = []
    for tile in tiles:
        if all(name in tile for name in names):
            texts.append("x".join(str(tile[name]) for name in names))
    return "+".join(texts)


def trial_record(outcome: Outcome, standing: Standing) -> dict[str, Any]:
    """Returns what `--trials` and `--json` say of a candidate. Only a measured time is in `us`."""
    is_estimate = standing.source is TimeSource.ESTIMATE
    time_us = standing.time_us and round(standing.time_us, 3)
    if standing.status is not Status.PASSED:
        verdict = standing.status.value
    elif is_estimate:
        verdict = "estimated"
    else:
        verdict = "winner" if standing.is_winner else "lost"
    tiles = tiles_of(outcome.problem, outcome.device, standing.candidate.kernel)
    record: dict[str, Any] = {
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
    }
    if len(tiles) == 1:  # a whole MoE layer has two tiles, which one set of columns cannot hold
        record |= tiles[0]
    if standing.resources:
        record |= dataclasses.asdict(standing.resources)
    return record


def write_trials(path: Path, boards: Sequence[Board]) -> int:
    """Writes a line for each candidate of each shape, and returns how many there are."""
    records = []
    for race, standings, _ in boards:
        shape_cells = {"card": race.device.card, "op": race.problem.op} | race.problem.cells()
        for standing in standings:
            trial = trial_record(race, standing)
            cells = {name: "" if value is None else str(value) for name, value in trial.items()}
            records.append(shape_cells | cells)
    # The columns are in order of first use. A file with no candidate still gets a header.
    all_names = (name for record in records for name in record)
    columns = list(dict.fromkeys(all_names)) or ["kernelName"]
    write_atomically(path, csvfile.render(columns, records))
    return len(records)
