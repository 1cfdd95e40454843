"""Everything that a report says, whatever its format."""

import datetime
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import pandas as pd

from tuner.devices import ARCHITECTURES, Device, describe, folder_name
from tuner.errors import TuneError
from tuner.grouping import grouped
from tuner.report.savings import savings, worst_shapes
from tuner.search.journal import History, Spread, read_history
from tuner.search.summary import Summary
from tuner.shapes.costs import typical_us
from tuner.shapes.estimate import Estimate
from tuner.tables.reading import bulk
from tuner.tables.row import Row
from tuner.tables.store import DeviceKey, Kind
from tuner.tabletools import sections
from tuner.tabletools.diff import compare, device_name
from tuner.tabletools.sections import Record, Section
from tuner.tabletools.sources import read_sources
from tuner.tabletools.timings import geomean, numbers, roofline_us, shape_names, timed_rows, timings

MAX_SPREADS = 400
MARKDOWN_CHANGES = 40
MARKDOWN_SHAPES = 10
WINNERS_NAMED = 3


@dataclass(frozen=True)
class Sku:
    """One GPU model's tables."""

    title: str
    device: Device | None
    """None for an architecture whose rates we do not know."""
    points: pd.DataFrame
    """The rows whose time can be believed: a frame of `timings`, with `shape`, `roofline_share`,
    and the default's and AITER's time over the row's as `default_gain` and `aiter_gain`."""
    flawed: int
    predicted: int

    def typical_us(self) -> "pd.Series[float]":
        """A tiny shape is far from the roofline whatever its kernel, so this is the yardstick."""
        device, rows = self.device, self.points.row[self.points.roofline_share.notna()]
        return rows.map(lambda row: device and typical_us(row.problem, device)).astype(float)

    def overview(self) -> Record:
        points = self.points
        wins = points.row.map(lambda row: row["backend"]).value_counts()
        winners = [f"{count:,} {name}" for name, count in wins.head(WINNERS_NAMED).items()]
        over_default, over_aiter = geomean(points.default_gain), geomean(points.aiter_gain)
        shares = points.roofline_share.dropna()
        return {
            "GPU": self.title,
            "measured rows": len(points),
            "bad time or error": self.flawed or None,
            "predicted, never timed": self.predicted or None,
            "geomean gain over AITER": f"{over_aiter:.2f}x" if over_aiter else "",
            "geomean gain": f"{over_default:.2f}x" if over_default else "",
            "median roofline share": f"{shares.median():.0%}" if len(shares) else "",
            "winners": ", ".join(winners + ["others"] * (len(wins) > WINNERS_NAMED)),
        }


@dataclass(frozen=True)
class Findings:
    estimates: list[Estimate]
    """For each model on each GPU that has a row for it."""
    skus: list[Sku]
    changes_title: str
    changes: list[Section]
    spreads: list[Spread]

    @property
    def savings(self) -> Section:
        return savings(self.estimates)

    @functools.cached_property
    def shapes(self) -> Section:
        """The models' shapes with their layers or, where no model is known, the tables' rows."""
        if self.estimates:
            return worst_shapes(self.estimates)
        columns = ["GPU", "shape", "us", "typical_us", "roofline_share"]
        rows = pd.concat(
            sku.points.assign(GPU=sku.title, typical_us=sku.typical_us())[columns]
            for sku in self.skus
        ).reset_index(drop=True)
        worst = rows.loc[(rows.typical_us / rows.us).sort_values().index]
        sentence = "Worst first: the rows furthest behind what a tuned kernel typically takes."
        return Section("Shapes", {}, sentence, sections.records(worst))

    @property
    def overview(self) -> Section:
        sentence = "The plain gain is over the untuned default; the roofline uses datasheet rates."
        return Section("Tables", {}, sentence, [sku.overview() for sku in self.skus])

    def markdown(self) -> str:
        parts = ["## Tuning report\n"]
        parts += [self.savings.markdown()] if self.estimates else []
        parts += [self.overview.markdown()]
        parts += [shapes.markdown(MARKDOWN_SHAPES)] if (shapes := self.shapes).records else []
        if self.changes:
            parts += [
                f"## {self.changes_title}\n",
                sections.markdown(self.changes, MARKDOWN_CHANGES),
            ]
        return "\n".join(parts)

    def document(self) -> dict[str, object]:
        return {
            "models": self.savings.records,
            "tables": [
                {name: 0 if value is None else value for name, value in record.items()}
                for record in self.overview.records
            ],
            "shapes": self.shapes.records,
            "changes": [section.document() for section in self.changes],
        }


@bulk()
def gather(
    results: Path, since: Path | None, estimates_on: Callable[[Device], Sequence[Estimate]]
) -> Findings:
    """Reads a folder's tables and journal.

    Args:
        results: Our tables or AITER's.
        since: Earlier tables to give the changes from. Without it they are the last run's.
        estimates_on: Gives the models' times on one of the folder's devices.

    Raises:
        TuneError: If the folder has no row, or cannot be read.
    """
    sources = read_sources([results])
    measured, predicted = (
        grouped(rows, lambda row: row.device_key)
        for rows in (timed_rows(sources), sources.rows(Kind.PREDICTED))
    )
    if not (measured or predicted):
        raise TuneError(f"{results} holds no tuned row; name a folder that `tune` wrote to")
    keys = sorted({*measured, *predicted})
    skus = [_sku(key, measured.get(key, []), predicted.get(key, [])) for key in keys]
    skus.sort(key=lambda sku: -len(sku.points))
    estimates = [
        found for s in skus if s.device and len(s.points) for found in estimates_on(s.device)
    ]
    history = read_history(results, MAX_SPREADS)
    if since:
        title, changes = "Changes from the earlier tables", compare(since, results).sections
    else:
        title, changes = _last_run(history)
    return Findings(estimates, skus, title, changes, history.spreads)


def _sku(key: DeviceKey, measured: list[Row], predicted: list[Row]) -> Sku:
    rows, predictions = timings(measured, predicted)
    points = rows.dropna(subset="us").sort_values(["series", "size"])
    points = points.assign(
        shape=shape_names(points, points.row),
        default_gain=numbers(points.row, "baseline_us") / points.us,
        aiter_gain=numbers(points.row, "aiter_us") / points.us,
        roofline_share=roofline_us(points.row) / points.us,
    )
    name = device_name(measured or predicted)
    device = describe(*key, name.partition(" and ")[0]) if key[0] in ARCHITECTURES else None
    title = f"{name} ({folder_name(*key)})"
    return Sku(title, device, points, len(rows) - len(points), len(predictions))


def _last_run(history: History) -> tuple[str, list[Section]]:
    if not history.last_run:
        return "Changes", []
    started = datetime.datetime.fromtimestamp(history.last_started, datetime.timezone.utc)
    by_device = grouped(history.last_run, lambda outcome: outcome.device)
    runs = [Summary(device, outcomes).section() for device, outcomes in by_device.items()]
    return f"Changes in the run of {started:%Y-%m-%d %H:%M} UTC", runs
