"""Turns a race's result into table rows, and changes a table only when it should."""

import datetime
from collections.abc import Iterable, Sequence
from pathlib import Path

from tuner.build.recipe import Build, build_id
from tuner.devices import Card
from tuner.kernels import registry
from tuner.measure import runoff
from tuner.search.race import Finish, Result
from tuner.search.request import Change
from tuner.tables.row import Row
from tuner.tables.store import Kind, put_rows


def measured_row(card: Card, finish: Finish, result: Result) -> Row:
    problem, candidate, time_us = finish.trial.problem, finish.trial.candidate, finish.time_us
    family = registry.family_of(problem, card.device, candidate)
    cells = {
        "us": f"{time_us:.3f}",
        "tflops": f"{problem.flops / time_us / 1e6:.2f}",
        "bw": f"{problem.traffic_bytes / time_us / 1e3:.2f}",
        "error": f"{finish.error:.2g}",
        "noise": f"{runoff.noise(finish.samples_us):.4f}",
        "deterministic": str(int(family.is_deterministic(problem, candidate))),
        "card": card.device.card,
        "date": datetime.datetime.now(datetime.timezone.utc).strftime("%Y-%m-%dT%H:%M:%SZ"),
        "driver": card.driver,
        **build_cells(finish.trial.builds),
    }
    if default := result.default:
        name = f"{default.trial.candidate.backend} {default.trial.candidate.kernel}"
        cells |= {"baseline_us": f"{default.time_us:.3f}", "baseline": name}
    cells |= {f"{r.trial.candidate.backend}_us": f"{r.time_us:.3f}" for r in result.rivals}
    return Row.of(card.device, problem, candidate, **cells)


def build_cells(builds: Sequence[Build]) -> dict[str, str]:
    if not builds:
        return {}
    cells = {"toolchain": builds[0].toolchain, "build": build_id(builds)}
    heaviest = max((build.resources for build in builds), key=lambda r: (r.spills, r.registers))
    if heaviest.registers:
        cells |= {name: str(value) for name, value in vars(heaviest).items()}
    return cells


def change_for(row: Row, previous: Row | None) -> Change:
    if previous is None:
        return Change.ADDED
    if previous.candidate != row.candidate:
        return Change.REPLACED
    return Change.REFRESHED if is_stale(previous, row) else Change.KEPT


def write_changed(
    results: Path, kind: Kind, pairs: Iterable[tuple[Row | None, Row | None]]
) -> None:
    """Each pair is a shape's new row and the one that its table holds."""
    changed = (row for row, held in pairs if row and change_for(row, held) is not Change.KEPT)
    put_rows(results, kind, *changed)


def is_stale(previous: Row, row: Row) -> bool:
    """Another routing, build, driver or card was timed, or the row lacks a time of this run."""
    if previous.problem != row.problem:
        return True
    times = (name for name in row.cells if name.endswith("us"))
    return any(previous[name] != row[name] for name in ("build", "driver", "card")) or any(
        not 0 < (previous.number(name) or 0) < float("inf") for name in times
    )
