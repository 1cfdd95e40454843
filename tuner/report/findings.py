"""Everything that a report says, whatever its format."""

import datetime
import statistics
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from tuner.devices import ARCHITECTURES, Device, describe, folder_name
from tuner.errors import TuneError
from tuner.search.journal import History, Spread, read_history
from tuner.search.summary import Summary
from tuner.tables.policy import best_rows, card_name, trusted_us
from tuner.tables.reading import bulk
from tuner.tables.row import Row
from tuner.tables.store import DeviceKey, Kind
from tuner.tabletools.across import roofline_share
from tuner.tabletools.comparison import Comparison, Record, Section, compare
from tuner.tabletools.diff import geomean
from tuner.tabletools.sources import read_sources

MAX_SPREADS = 400
MARKDOWN_ROWS = 40


@dataclass(frozen=True, slots=True)
class Point:
    """A row whose time can be believed."""

    row: Row
    time_us: float
    gain: float | None
    """The untuned default's time over this one."""
    roofline_share: float | None


@dataclass(frozen=True)
class Sku:
    title: str
    device: Device | None
    """None for an architecture whose rates we do not know."""
    points: list[Point]
    flawed: int
    predicted: int

    def overview(self) -> Record:
        gain = geomean(point.gain for point in self.points if point.gain)
        shares = [point.roofline_share for point in self.points if point.roofline_share]
        wins = Counter(point.row["backend"] for point in self.points)
        winners = [f"{count:,} {name}" for name, count in wins.most_common()]
        return {
            "GPU": self.title,
            "measured rows": len(self.points),
            "bad time or error": self.flawed,
            "predicted, never timed": self.predicted,
            "geomean gain": f"{gain:.2f}x" if gain else "",
            "median roofline share": f"{statistics.median(shares):.0%}" if shares else "",
            "winners": ", ".join(winners[:3] + ["others"] * (len(winners) > 3)),
        }


@dataclass(frozen=True)
class Findings:
    skus: list[Sku]
    changes_title: str
    changes: list[Section]
    spreads: list[Spread]

    @property
    def overview(self) -> Section:
        sentence = "Gains are over the untuned default; the roofline uses datasheet rates."
        return Section("Tables", {}, sentence, [sku.overview() for sku in self.skus])

    def markdown(self) -> str:
        parts = [Comparison([self.overview], []).markdown(None)]
        if self.changes:
            changes = Comparison(self.changes, []).markdown(MARKDOWN_ROWS)
            parts += [f"## {self.changes_title}\n", changes]
        return "\n".join(["## Tuning report\n", *parts])

    def document(self) -> dict[str, object]:
        changes = Comparison(self.changes, []).document()["sections"]
        return {"tables": self.overview.records, "changes": changes}


@bulk()
def gather(results: Path, since: Path | None) -> Findings:
    """Changes are those against `since`, else those of the journal's last run."""
    sources = read_sources([results])
    measured, predicted = (_by_device(sources.rows(k)) for k in (Kind.MEASURED, Kind.PREDICTED))
    if not (measured or predicted):
        raise TuneError(f"{results} holds no tuned row; name a folder that `tune` wrote to")
    skus = [_sku(key, measured[key], predicted[key]) for key in sorted({*measured, *predicted})]
    skus.sort(key=lambda sku: -len(sku.points))
    history = read_history(results, MAX_SPREADS)
    if since:
        title, changes = "Changes from the earlier tables", compare(since, results).sections
    else:
        title, changes = _last_run(history)
    return Findings(skus, title, changes, history.spreads)


def _by_device(rows: Iterable[Row]) -> dict[DeviceKey, list[Row]]:
    found = defaultdict(list)
    for _, row in sorted(best_rows(rows).items(), key=lambda item: item[0]):
        found[row.device_key].append(row)
    return found


def _sku(key: DeviceKey, measured: list[Row], predicted: list[Row]) -> Sku:
    cards = [card for card, _ in Counter(row["card"] for row in measured).most_common() if card]
    device = describe(*key, *cards[:1]) if key[0] in ARCHITECTURES else None
    names = " and ".join(dict.fromkeys(map(card_name, cards))) or (device.card if device else "")
    points = [_point(row, time_us) for row in measured if (time_us := trusted_us(row))]
    folder = folder_name(*key)
    title = f"{names} ({folder})" if names else folder
    return Sku(title, device, points, len(measured) - len(points), len(predicted))


def _point(row: Row, time_us: float) -> Point:
    baseline_us = row.number("baseline_us") or 0
    gain = baseline_us / time_us if 0 < baseline_us < float("inf") else None
    return Point(row, time_us, gain, roofline_share(row))


def _last_run(history: History) -> tuple[str, list[Section]]:
    if not history.last_run:
        return "Changes", []
    started = datetime.datetime.fromtimestamp(history.last_started, datetime.timezone.utc)
    devices = dict.fromkeys(outcome.device for outcome in history.last_run)
    runs = (Summary(d, [o for o in history.last_run if o.device == d]) for d in devices)
    return f"Changes in the run of {started:%Y-%m-%d %H:%M} UTC", [run.section() for run in runs]
