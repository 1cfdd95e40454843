"""Gathers the content of `tune report` from results folders, and writes it as Markdown or JSON.

`gather` returns the content as `ReportContent`, which `page.py` also draws as HTML.
"""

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
from tuner.tables.reading import OnFault, gc_paused
from tuner.tables.store import log_fault
from tuner.tabletools import sections
from tuner.tabletools.diff import CardTable, card_tables, compare
from tuner.tabletools.sections import Record, Section
from tuner.tabletools.sources import read_sources
from tuner.tabletools.timings import geomean, kernel_names, roofline_us, shape_names, timings

MAX_RACES = 400  # the most tuned shapes whose timings are read back from a folder's journal
# The Markdown report shows at most this many lines of its tables of changes and of shapes.
MARKDOWN_CHANGES = 40
MARKDOWN_SHAPES = 10
WINNERS_NAMED = 3  # the overview names this many of the backends that won the most rows


@dataclass(frozen=True)
class CardRows:
    """The rows that one card, such as MI300X, has for one consumer, such as AITER."""

    title: str
    device: Device | None
    """None for an architecture whose rates we do not know."""
    points: pd.DataFrame
    """The rows that have a usable time, with columns such as `problem`, `backend` and `us` from
    `timings`. Four columns are added: `shape`, `kernel`, `gain` (the baseline's time over the
    row's) and `roofline_share` (the roofline's time over the row's)."""
    flawed: int
    """How many rows are not in `points`, because of a bad time or a large error."""
    predicted: int
    """How many rows a cost model chose without timing them."""

    def typical_us(self) -> "pd.Series[float]":
        """Returns what a tuned kernel typically takes for each row's shape.

        That is a fairer yardstick than the roofline, which no kernel for a tiny shape gets near.
        """
        device = self.device
        # A shape without a roofline, as on an unknown GPU, has no typical time either.
        problems = self.points.problem[self.points.roofline_share.notna()]
        return problems.map(lambda problem: device and typical_us(problem, device)).astype(float)

    def overview(self) -> Record:
        """Returns this card's line in the report's overview of the tables."""
        points = self.points
        wins = points.backend.value_counts()
        winners = [f"{count:,} {name}" for name, count in wins.head(WINNERS_NAMED).items()]
        if len(wins) > WINNERS_NAMED:
            winners.append("others")
        mean_gain = geomean(points.gain)
        shares = points.roofline_share.dropna()
        return {
            "GPU": self.title,
            "measured rows": len(points),
            "bad time or error": self.flawed or None,
            "predicted, never timed": self.predicted or None,
            "geomean gain": f"{mean_gain:.2f}x" if mean_gain else "",
            "median roofline share": f"{shares.median():.0%}" if len(shares) else "",
            "winners": ", ".join(winners),
        }


@dataclass(frozen=True)
class ReportContent:
    """Holds the content of a report, from which its HTML, Markdown and JSON are made."""

    estimates: list[Estimate]
    """Each model's time with and without the tables, on each GPU that has rows for the model."""
    skus: list[CardRows]
    changes_title: str
    changes: list[Section]
    """How the tables differ from those of `--since`, or else what the last run changed."""
    races: list[Outcome]
    """The latest race of each shape, with its trials."""

    @property
    def savings(self) -> Section:
        return savings(self.estimates)

    @functools.cached_property
    def shapes(self) -> Section:
        """The shapes, worst first: the models' layers if a model is known, else the rows."""
        if self.estimates:
            return worst_shapes(self.estimates)
        columns = ["GPU", "shape", "us", "typical_us", "roofline_share", "kernel"]
        frames = [
            sku.points.assign(GPU=sku.title, typical_us=sku.typical_us())[columns]
            for sku in self.skus
        ]
        rows = pd.concat(frames).reset_index(drop=True)
        relative_speed = rows.typical_us / rows.us
        worst = rows.loc[relative_speed.sort_values().index]
        sentence = "Worst first: the rows furthest behind what a tuned kernel typically takes."
        return Section("Shapes", {}, sentence, sections.records(worst))

    @property
    def overview(self) -> Section:
        sentence = "The gain is over each consumer's default. The roofline uses datasheet rates."
        return Section("Tables", {}, sentence, [sku.overview() for sku in self.skus])

    def markdown(self) -> str:
        parts = ["## Tuning report\n"]
        if self.estimates:
            parts.append(self.savings.markdown())
        parts.append(self.overview.markdown())
        if self.shapes.records:
            parts.append(self.shapes.markdown(MARKDOWN_SHAPES))
        if self.changes:
            parts.append(f"## {self.changes_title}\n")
            parts.append(sections.markdown(self.changes, MARKDOWN_CHANGES))
        return "\n".join(parts)

    def document(self) -> dict[str, object]:
        """Returns the report as `--json` prints it."""
        # The overview has None for a count of zero, so that its cell is blank. JSON gets 0.
        tables = []
        for record in self.overview.records:
            tables.append({name: 0 if value is None else value for name, value in record.items()})
        return {
            "models": self.savings.records,
            "tables": tables,
            "shapes": self.shapes.records,
            "changes": [section.document() for section in self.changes],
        }


@gc_paused()
def gather(
    folders: Sequence[Path],
    since: Path | None,
    estimates_on: Callable[[Path, Device], Sequence[Estimate]],
    on_fault: OnFault = log_fault,
) -> ReportContent:
    """Reads the tables and the journals of some folders.

    Args:
        folders: Folders of `tune`'s tables or of AITER's.
        since: Earlier tables to compare with. Without it, the last run's changes are shown.
        estimates_on: Estimates each model's time, given a folder of tables and a card.
        on_fault: Is called with the error of each line or file that cannot be read.

    Raises:
        TuneError: If a folder has no row, or cannot be read.
    """
    skus: list[CardRows] = []
    estimates: list[Estimate] = []
    for folder in folders:
        folder_skus = _skus(card_tables(read_sources([folder], on_fault)))
        if not folder_skus:
            raise TuneError(f"{folder} holds no tuned row; name a folder that `tune` wrote to")
        for device in dict.fromkeys(sku.device for sku in folder_skus if len(sku.points)):
            if device:
                estimates += estimates_on(folder, device)
        skus += folder_skus
    logs = [read_run_log(folder, MAX_RACES) for folder in folders]
    if since:
        title = "Changes from the earlier tables"
        changes = [section for folder in folders for section in compare(since, folder).sections]
    else:
        title, changes = _last_run(max(logs, key=lambda log: log.last_started))
    races = [race for log in logs for race in log.races]
    return ReportContent(estimates, skus, title, changes, races)


def _skus(tables: Sequence[CardTable]) -> list[CardRows]:
    """Returns a `CardRows` for each measured table, the largest first.

    A device's predicted rows get no `CardRows`. They are counted in the `CardRows` of its dispatch
    table.
    """
    predicted = {table.key: table for table in tables if table.name == PREDICTED}
    measured = [table for table in tables if table.name != PREDICTED]
    with_dispatch_table = {table.key for table in measured if table.name == DISPATCH}
    for key, table in predicted.items():
        if key not in with_dispatch_table:  # add an empty table to carry the count
            measured.append(table._replace(name=DISPATCH, rows=[]))
    skus = []
    for table in measured:
        predicted_table = predicted.get(table.key) if table.name == DISPATCH else None
        skus.append(_sku(table, len(predicted_table.rows) if predicted_table else 0))
    return sorted(skus, key=lambda sku: -len(sku.points))


def _sku(table: CardTable, predicted: int) -> CardRows:
    """Returns the `CardRows` of one measured table. `predicted` is its count of predicted rows."""
    (rows,) = timings(table.rows)
    points = rows.dropna(subset="us").sort_values(["series", "size"])
    points = points.assign(
        shape=shape_names(points, points.problem),
        kernel=kernel_names(points),
        gain=points.baseline_us / points.us,
        roofline_share=roofline_us(points.problem, table.device) / points.us,
    )
    title = f"{table.card_title} ({folder_name(*table.key)}){table.suffix}"
    return CardRows(title, table.device, points, len(rows) - len(points), predicted)


def _last_run(log: RunLog) -> tuple[str, list[Section]]:
    """Returns a title, and a section for each GPU with what the journal's last run changed."""
    if not log.last_run:
        return "Changes", []
    started = datetime.datetime.fromtimestamp(log.last_started, datetime.timezone.utc)
    by_device = grouped(log.last_run, lambda outcome: outcome.device)
    runs = [Summary(device, outcomes).section() for device, outcomes in by_device.items()]
    return f"Changes in the run of {started:%Y-%m-%d %H:%M} UTC", runs
