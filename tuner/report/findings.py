"""Gathers everything that a report says, whatever its format."""

import datetime
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import pandas as pd

from tuner.devices import Device, folder_name
from tuner.errors import TuneError
from tuner.grouping import grouped
from tuner.report.savings import savings, worst_shapes
from tuner.search.journal import RunLog, read_run_log
from tuner.search.outcome import Outcome
from tuner.search.summary import Summary
from tuner.shapes.costs import typical_us
from tuner.shapes.estimate import Estimate
from tuner.tables.layout import DISPATCH, PREDICTED
from tuner.tables.reading import OnFault, bulk
from tuner.tables.store import log_fault
from tuner.tabletools import sections
from tuner.tabletools.diff import CardTable, card_tables, compare
from tuner.tabletools.sections import Record, Section
from tuner.tabletools.sources import read_sources
from tuner.tabletools.timings import geomean, kernel_names, roofline_us, shape_names, timings

MAX_RACES = 400
MARKDOWN_CHANGES = 40
MARKDOWN_SHAPES = 10
WINNERS_NAMED = 3


@dataclass(frozen=True)
class Sku:
    """One card's rows in one consumer's tables."""

    title: str
    device: Device | None
    """None for an architecture whose rates we do not know."""
    points: pd.DataFrame
    """The rows whose time can be believed, as a frame of `timings`. It also has `shape`, `kernel`,
    `roofline_share`, and `gain`, which is the baseline's time divided by the row's."""
    flawed: int
    predicted: int

    def typical_us(self) -> "pd.Series[float]":
        """Returns what a tuned kernel typically takes for each row's shape.

        It is a fairer yardstick than the roofline, which no kernel for a tiny shape gets near.
        """
        device, problems = self.device, self.points.problem[self.points.roofline_share.notna()]
        return problems.map(lambda problem: device and typical_us(problem, device)).astype(float)

    def overview(self) -> Record:
        """Returns this card's line in the report's overview of the tables."""
        points = self.points
        wins = points.backend.value_counts()
        winners = [f"{count:,} {name}" for name, count in wins.head(WINNERS_NAMED).items()]
        over_default = geomean(points.gain)
        shares = points.roofline_share.dropna()
        return {
            "GPU": self.title,
            "measured rows": len(points),
            "bad time or error": self.flawed or None,
            "predicted, never timed": self.predicted or None,
            "geomean gain": f"{over_default:.2f}x" if over_default else "",
            "median roofline share": f"{shares.median():.0%}" if len(shares) else "",
            "winners": ", ".join(winners + ["others"] * (len(wins) > WINNERS_NAMED)),
        }


@dataclass(frozen=True)
class Findings:
    """Holds the content of a report, from which its HTML, Markdown and JSON are made."""

    estimates: list[Estimate]
    """The estimate of each model on each GPU that has a row for it."""
    skus: list[Sku]
    changes_title: str
    changes: list[Section]
    races: list[Outcome]
    """The latest race of each shape, with its trials."""

    @property
    def savings(self) -> Section:
        return savings(self.estimates)

    @functools.cached_property
    def shapes(self) -> Section:
        """The models' shapes with their layers or, where no model is known, the tables' rows."""
        if self.estimates:
            return worst_shapes(self.estimates)
        columns = ["GPU", "shape", "us", "typical_us", "roofline_share", "kernel"]
        rows = pd.concat(
            sku.points.assign(GPU=sku.title, typical_us=sku.typical_us())[columns]
            for sku in self.skus
        ).reset_index(drop=True)
        worst = rows.loc[(rows.typical_us / rows.us).sort_values().index]
        sentence = "Worst first: the rows furthest behind what a tuned kernel typically takes."
        return Section("Shapes", {}, sentence, sections.records(worst))

    @property
    def overview(self) -> Section:
        sentence = "The gain is over each consumer's default. The roofline uses datasheet rates."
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
    folders: Sequence[Path],
    since: Path | None,
    estimates_on: Callable[[Path, Device], Sequence[Estimate]],
    on_fault: OnFault = log_fault,
) -> Findings:
    """Reads the tables and the journals of some folders.

    Args:
        folders: Folders of our tables or of AITER's.
        since: Earlier tables to compare with. Without it, the last run's changes are shown.
        estimates_on: Gives the models' times with one folder's tables on one of its cards.

    Raises:
        TuneError: If a folder has no row, or cannot be read.
    """
    skus: list[Sku] = []
    estimates: list[Estimate] = []
    for folder in folders:
        own = _skus(card_tables(read_sources([folder], on_fault)))
        if not own:
            raise TuneError(f"{folder} holds no tuned row; name a folder that `tune` wrote to")
        for device in dict.fromkeys(sku.device for sku in own if len(sku.points)):
            estimates += estimates_on(folder, device) if device else []
        skus += own
    logs = [read_run_log(folder, MAX_RACES) for folder in folders]
    if since:
        title = "Changes from the earlier tables"
        changes = [section for folder in folders for section in compare(since, folder).sections]
    else:
        title, changes = _last_run(max(logs, key=lambda log: log.last_started))
    races = [race for log in logs for race in log.races]
    return Findings(estimates, skus, title, changes, races)


def _skus(tables: Sequence[CardTable]) -> list[Sku]:
    """Returns each card's measured tables, the largest first.

    Predicted rows are counted under the card's dispatch table.
    """
    predicted = {table.key: table for table in tables if table.name == PREDICTED}
    measured = [table for table in tables if table.name != PREDICTED]
    dispatched = {table.key for table in measured if table.name == DISPATCH}
    for key, table in predicted.items():
        if key not in dispatched:
            measured.append(table._replace(name=DISPATCH, rows=[]))
    skus = []
    for table in measured:
        guesses = predicted.get(table.key) if table.name == DISPATCH else None
        skus.append(_sku(table, len(guesses.rows) if guesses else 0))
    return sorted(skus, key=lambda sku: -len(sku.points))


def _sku(table: CardTable, predicted: int) -> Sku:
    (rows,) = timings(table.rows)
    points = rows.dropna(subset="us").sort_values(["series", "size"])
    points = points.assign(
        shape=shape_names(points, points.problem),
        kernel=kernel_names(points),
        gain=points.baseline_us / points.us,
        roofline_share=roofline_us(points.problem, table.device) / points.us,
    )
    title = f"{table.card_title} ({folder_name(*table.key)}){table.suffix}"
    return Sku(title, table.device, points, len(rows) - len(points), predicted)


def _last_run(history: RunLog) -> tuple[str, list[Section]]:
    if not history.last_run:
        return "Changes", []
    started = datetime.datetime.fromtimestamp(history.last_started, datetime.timezone.utc)
    by_device = grouped(history.last_run, lambda outcome: outcome.device)
    runs = [Summary(device, outcomes).section() for device, outcomes in by_device.items()]
    return f"Changes in the run of {started:%Y-%m-%d %H:%M} UTC", runs
