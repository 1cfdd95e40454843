"""Two tables or folders compared, as sections that can be printed in any format."""

import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from tuner import csvfile
from tuner.errors import TuneError
from tuner.tables.policy import card_name
from tuner.tables.reading import bulk
from tuner.tables.row import Row
from tuner.tables.store import DeviceKey, Kind
from tuner.tabletools.across import Side, across
from tuner.tabletools.diff import Diff, Difference, Verdict, diff
from tuner.tabletools.sources import read_sources

Value = str | int | float | None
Record = dict[str, Value]

_PERCENTAGES = ("change", "old_roofline_share", "new_roofline_share")
NUMERIC_COLUMNS = ("old_us", "new_us", *_PERCENTAGES)


@dataclass(frozen=True)
class Section:
    """One device against itself, or one against another."""

    title: str
    summary: Record
    sentence: str
    records: list[Record]
    """The most telling first. Rows that are within noise and keep their kernel are left out."""


@dataclass(frozen=True)
class Comparison:
    sections: list[Section]
    regressions: list[Difference]

    def document(self) -> dict[str, object]:
        sections = [{"title": s.title, **s.summary, "rows": s.records} for s in self.sections]
        return {"regressions": len(self.regressions), "sections": sections}

    def csv(self) -> str:
        records = [{"device": s.title} | record for s in self.sections for record in s.records]
        columns = list(dict.fromkeys(name for record in records for name in record)) or ["device"]
        lines = ([_plain(record.get(name)) for name in columns] for record in records)
        return csvfile.render_lines(columns, lines)

    def markdown(self, limit: int | None) -> str:
        lines = []
        for section in self.sections:
            lines += [f"### {_markdown(section.title)}", "", _markdown(section.sentence), ""]
            columns, cells = grid(section.records[:limit])
            if cells:
                table = [columns, ["---"] * len(columns), *(map(_markdown, row) for row in cells)]
                lines += ["| " + " | ".join(row) + " |" for row in table] + [""]
            if len(cells) < len(section.records):
                lines += [f"{len(section.records) - len(cells):,} more rows.", ""]
        return "\n".join(lines)


def parse_share(text: str) -> float:
    """`3%` and `3` are both 0.03. `0.03` could be either, and is refused."""
    match = re.fullmatch(r"(\d{1,4}(?:[.,]\d+)?) ?(%?)", text.strip())
    number = float(match[1].replace(",", ".")) if match else None
    if not match or number is None or (0 < number < 1 and not match[2]):
        raise ValueError("use a percentage with its sign, such as 3%")
    return number / 100


@bulk()
def compare(
    old: Path,
    new: Path,
    *,
    devices: tuple[DeviceKey | None, DeviceKey | None] = (None, None),
    regression_share: float | None = None,
) -> Comparison:
    """Devices that both sides have meet themselves. Sides that share none meet across devices."""
    before, after = _by_device(old, devices[0]), _by_device(new, devices[1])
    if before and after and not before.keys() & after.keys():
        pairs = [(first, second) for first in sorted(before) for second in sorted(after)]
        return Comparison([_across(before[first], after[second]) for first, second in pairs], [])
    sections, regressions = [], []
    for device in sorted(before | after):
        rows = before.get(device, []), after.get(device, [])
        cards = [_cards(side) for side in rows]
        if all(cards) and not cards[0] & cards[1]:
            sections.append(_across(*rows))
            continue
        found = diff(*rows)
        failing = [] if regression_share is None else found.regressions(regression_share)
        sections.append(_within(_name(device), found, failing))
        regressions += failing
    return Comparison(sections, regressions)


def grid(records: list[Record]) -> tuple[list[str], list[list[str]]]:
    """For people: the columns that hold anything, and their cells."""
    columns = [name for name in (records[0] if records else ()) if any(r[name] for r in records)]
    return columns, [[_friendly(name, record[name]) for name in columns] for record in records]


def _by_device(path: Path, only: DeviceKey | None) -> dict[DeviceKey, list[Row]]:
    """The measured rows; predictions only where there is nothing else."""
    sources = read_sources([path])
    if not sources.tables:
        raise TuneError(f"{path} holds no tuned table; name a results folder or a tuned CSV")
    kinds = {table.kind for table in sources.tables}
    found = defaultdict(list)
    for row in sources.rows(next(kind for kind in Kind if kind in kinds)):
        found[row.device_key].append(row)
    if only and only not in found:
        others = ", ".join(map(_name, sorted(found))) or "none"
        raise TuneError(f"{path} has no rows for {_name(only)}; its devices are: {others}")
    return {only: found[only]} if only else found


def _within(title: str, found: Diff, failing: list[Difference]) -> Section:
    counts, geomean = found.counts, found.geomean_speedup
    sentence = ", ".join(f"{count:,} {verdict}" for verdict, count in counts.items() if count)
    sentence += f". Geomean speedup: {geomean:.3f}." if geomean else "."
    failed = set(map(id, failing))
    shown = [d for d in found.differences if id(d) in failed or not _is_dull(d)]
    order = {verdict: place for place, verdict in enumerate(Verdict)}
    shown.sort(key=lambda d: (order[d.verdict], min(d.speedup or 1, 1 / (d.speedup or 1))))
    summary: Record = {verdict.name.lower(): count for verdict, count in counts.items()}
    names = ShapeNames()
    records = [_record(difference, names) for difference in shown]
    return Section(title, summary | {"geomean_speedup": geomean}, sentence, records)


def _is_dull(difference: Difference) -> bool:
    old, new = difference.old, difference.new
    if not (old and new) or difference.kernel_changed:
        return False
    return difference.verdict is Verdict.WITHIN_NOISE or old["us"] == new["us"]


def _record(difference: Difference, names: "ShapeNames") -> Record:
    old, new, speedup = difference.old, difference.new, difference.speedup
    return {
        "verdict": difference.verdict.value,
        "shape": names.of(difference.row),
        "old_us": old.time_us if old else None,
        "new_us": new.time_us if new else None,
        "change": speedup and round(1 / speedup - 1, 4),
        "old_kernel": str(old.candidate) if old and (difference.kernel_changed or not new) else "",
        "new_kernel": str(new.candidate) if new and (difference.kernel_changed or not old) else "",
    }


def _across(first: list[Row], second: list[Row]) -> Section:
    found = across(first, second)
    old, new = (
        " ".join([_name(rows[0].device_key), *sorted(_cards(rows))]) for rows in (first, second)
    )
    shares = [found.median_share(side) for side in (0, 1)]
    summary: Record = {
        "shared": len(found.shared),
        "only_old": found.only(0),
        "only_new": found.only(1),
        "same_tile": found.same_tiles,
        "old_median_roofline_share": shares[0],
        "new_median_roofline_share": shares[1],
    }
    sentence = (
        f"{summary['shared']:,} shapes on both, {found.same_tiles:,} of them with the same tile; "
        f"{summary['only_old']:,} only on {old}, {summary['only_new']:,} only on {new}."
    )
    if shares[0] and shares[1]:
        sentence += f" Median share of the roofline: {shares[0]:.0%} and {shares[1]:.0%}."
    names = ShapeNames()
    pairs = sorted(found.pairs, key=lambda pair: (not all(pair), not pair[0]))
    return Section(f"{old} and {new}", summary, sentence, [_pair(*p, names) for p in pairs])


def _pair(old: Side | None, new: Side | None, names: "ShapeNames") -> Record:
    either = old or new
    assert either
    return {
        "coverage": "both" if old and new else "only old" if old else "only new",
        "shape": names.of(either.row),
        "old_tile": old.tile if old else None,
        "new_tile": new.tile if new else None,
        "old_roofline_share": _rounded_share(old),
        "new_roofline_share": _rounded_share(new),
    }


def _rounded_share(side: Side | None) -> float | None:
    return round(side.roofline_share, 4) if side and side.roofline_share else None


class ShapeNames:
    """`str(row.problem)`, spelt once for each series."""

    def __init__(self) -> None:
        self._halves: dict[object, tuple[str, str]] = {}

    def of(self, row: Row) -> str:
        _, _, op, series, size, tag = row.identity
        marker = f" {row.problem.axis}="
        if (op, series) not in self._halves:
            head, _, tail = str(row.problem).partition(f"{marker}{size}")
            self._halves[op, series] = head, tail
        head, tail = self._halves[op, series]
        return f"{head}{marker}{size}{tail} {tag}".rstrip()


def _cards(rows: Iterable[Row]) -> set[str]:
    return {card_name(card) for card in {row["card"] for row in rows} if card}


def _name(device: DeviceKey) -> str:
    return f"{device[0]}:{device[1]}"


def _plain(value: Value) -> str:
    return "" if value is None else str(value)


def _friendly(column: str, value: Value) -> str:
    if isinstance(value, float) and column in _PERCENTAGES:
        return f"{value:+.1%}" if column == "change" else f"{value:.0%}"
    return f"{value:.2f}" if isinstance(value, float) else _plain(value)


def _markdown(text: str) -> str:
    """An underscore inside a word is no emphasis, so kernel names stay readable."""
    special = r"[\\`*\[\]<>|&~$]|(?<![^\W_])_|_(?![^\W_])"
    return re.sub(special, r"\\\g<0>", " ".join(text.split()))
