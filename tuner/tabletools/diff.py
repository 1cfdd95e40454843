"""What differs between two tables or folders.

Rows of one device can regress. Two devices are only set side by side, since one may well be slower.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

from tuner.devices import ARCHITECTURES, describe
from tuner.errors import TuneError
from tuner.grouping import grouped
from tuner.kernels import registry
from tuner.tables.policy import card_name
from tuner.tables.reading import bulk
from tuner.tables.row import Row
from tuner.tables.store import DeviceKey, Kind
from tuner.tabletools.sections import Record, Section, records
from tuner.tabletools.sources import read_sources
from tuner.tabletools.timings import geomean, joined, numbers, roofline_us, shape_names, timed_rows
from tuner.values import StrEnum

MIN_NOISE = 0.02
"""Two runs of one kernel differ by about this much, however steady each was."""


_SIDES = ("old", "new")
_TILE = ("MPerBlock", "NPerBlock", "KPerBlock")


@dataclass(frozen=True)
class Comparison:
    sections: list[Section]
    """Each is one device against itself, or one against another."""
    regressions: int = 0

    def document(self) -> dict[str, object]:
        return {"regressions": self.regressions, "sections": [s.document() for s in self.sections]}


@bulk()
def compare(
    old: Path,
    new: Path,
    *,
    devices: tuple[DeviceKey | None, DeviceKey | None] = (None, None),
    regression_share: float | None = None,
) -> Comparison:
    """Compares each device with itself or, if the sides have none in common, with the others.

    Args:
        old: A table or a folder of them, ours or AITER's.
        new: The same.
        devices: The only device to take from each side.
        regression_share: The slowdown that counts as a regression, such as 0.03.

    Raises:
        TuneError: If a side cannot be read, or lacks the device that is asked for.
    """
    before, after = _by_device(old, devices[0]), _by_device(new, devices[1])
    if before and after and not before.keys() & after.keys():
        pairs = [_across(before[a], after[b]) for a in sorted(before) for b in sorted(after)]
        return Comparison([pair for pair in pairs if pair.summary["shared"]] or pairs)
    sections, regressions = [], 0
    for device in sorted(before | after):
        rows = before.get(device, []), after.get(device, [])
        cards = [{*_cards_of(side)} for side in rows]
        if all(cards) and not cards[0] & cards[1]:
            sections.append(_across(*rows))
            continue
        frame = diff(*rows, regression_share)
        sections.append(_changes(_name(device), frame))
        regressions += int(frame.regressed.sum())
    return Comparison(sections, regressions)


def _by_device(path: Path, only: DeviceKey | None) -> dict[DeviceKey, list[Row]]:
    """The measured rows; predictions only where there is nothing else."""
    sources = read_sources([path])
    if not sources.tables:
        raise TuneError(f"{path} holds no tuned table; name a results folder or a tuned CSV")
    rows = timed_rows(sources) or sources.rows(Kind.PREDICTED)
    found = grouped(rows, lambda row: row.device_key)
    if only and only not in found:
        others = ", ".join(map(_name, sorted(found))) or "none"
        raise TuneError(f"{path} has no rows for {_name(only)}; its devices are: {others}")
    return {only: found[only]} if only else found


def _name(device: DeviceKey) -> str:
    return f"{device[0]}:{device[1]}"


class Verdict(StrEnum):
    """In the order that they are listed."""

    SLOWER = "slower"
    BROKEN = "broken"
    """The old row could be believed; the new one has a bad time or a large error."""
    FASTER = "faster"
    REMOVED = "removed"
    ADDED = "added"
    WITHIN_NOISE = "within noise"
    NOT_COMPARED = "not compared"
    """One side has no usable time, or the two were timed on different cards."""


def diff(old: Sequence[Row], new: Sequence[Row], slowdown: float | None = None) -> pd.DataFrame:
    """Compares the rows of one device.

    Args:
        old: The earlier rows.
        new: The later rows.
        slowdown: A row regressed if it is broken, or slower by more than this share (0.03 for 3%)
            and than its own noise. Without it, none does.

    Returns:
        The frame of `timings.joined`, with `verdict`, `speedup` (old time over new time),
        `regressed`, `kernel_changed` and `time_changed`.
    """
    frame = joined(old, new)
    has_old, has_new = frame.old_row.notna(), frame.new_row.notna()
    both = frame[has_old & has_new]
    pairs = list(zip(both.old_row.tolist(), both.new_row.tolist(), strict=True))

    def differs(*columns: str) -> np.ndarray:
        found = np.zeros(len(frame), dtype=bool)
        for name in columns:
            found[both.index] |= np.fromiter((a[name] != b[name] for a, b in pairs), bool)
        return found

    speedup = frame.old_us / frame.new_us
    renamed = frame[differs("card")]
    speedup[renamed.index[[*map(_are_other_cards, renamed.old_row, renamed.new_row)]]] = np.nan
    change, loss = (np.maximum(speedup, 1 / speedup) - 1).round(9), (1 / speedup - 1).round(9)
    noise = _noise(frame[change > 0]).reindex(frame.index, fill_value=0)
    is_broken = frame.old_us.notna() & frame.new_us.isna() & has_new
    is_broken[is_broken] = np.array([row["us"] != "" for row in frame.new_row[is_broken]], bool)
    cases = {
        Verdict.REMOVED: ~has_new,
        Verdict.ADDED: ~has_old,
        Verdict.BROKEN: is_broken,
        Verdict.NOT_COMPARED: speedup.isna(),
        Verdict.WITHIN_NOISE: change <= np.maximum(noise, MIN_NOISE),
        Verdict.FASTER: speedup > 1,
    }
    order = list(Verdict)
    codes = np.select(list(cases.values()), [*map(order.index, cases)], order.index(Verdict.SLOWER))
    return frame.assign(
        verdict=pd.Categorical.from_codes(codes, pd.Index([v.value for v in order]), ordered=True),
        speedup=speedup,
        regressed=slowdown is not None and is_broken | (loss > np.maximum(noise, slowdown)),
        kernel_changed=differs("backend", "kernelName", "split_k"),
        time_changed=differs("us"),
    )


def _changes(title: str, frame: pd.DataFrame) -> Section:
    """Of a `diff`. Rows that are within noise and keep their kernel are only counted."""
    counts, mean = frame.verdict.value_counts(sort=False).to_dict(), geomean(frame.speedup)
    sentence = ", ".join(f"{count:,} {verdict}" for verdict, count in counts.items() if count)
    sentence += f". Geomean speedup: {mean:.3f}." if mean else "."
    summary: Record = {Verdict(verdict).name.lower(): count for verdict, count in counts.items()}
    is_lone = frame.old_row.isna() | frame.new_row.isna()
    moved = frame.time_changed & (frame.verdict != Verdict.WITHIN_NOISE.value)
    shown = frame[frame.regressed | is_lone | frame.kernel_changed | moved]
    closeness = shown.speedup.where(shown.speedup < 1, 1 / shown.speedup).fillna(1)
    shown = shown.assign(closeness=closeness).sort_values(["verdict", "closeness"])
    names_kernels = (is_lone | frame.kernel_changed)[shown.index]
    sides = {side: shown[f"{side}_row"].dropna() for side in ("old", "new")}
    table = pd.DataFrame(
        {
            "verdict": shown.verdict,
            "shape": shape_names(shown, shown.new_row.fillna(shown.old_row)),
            **{f"{side}_us": rows.map(lambda row: row.time_us) for side, rows in sides.items()},
            "change": (1 / shown.speedup - 1).round(4),
        },
        index=shown.index,
    )
    for side, rows in sides.items():
        kernels = rows[names_kernels].map(lambda row: str(row.candidate))
        table[f"{side}_kernel"] = kernels.reindex(shown.index, fill_value="")
    return Section(title, summary | {"geomean_speedup": mean}, sentence, records(table))


def _are_other_cards(old: Row, new: Row) -> bool:
    return len({card_name(row["card"]) for row in (old, new) if row["card"]}) > 1


def _noise(frame: pd.DataFrame) -> "pd.Series[float]":
    """Both rows' recorded noise together."""
    old, new = (numbers(frame[side], "noise") for side in ("old_row", "new_row"))
    together = np.hypot(np.where(old < 1, old, 0), np.where(new < 1, new, 0))
    return pd.Series(together, index=frame.index)


def _across(old: Sequence[Row], new: Sequence[Row]) -> Section:
    """Each argument holds the rows of one device. The shapes that both have come first."""
    frame = joined(old, new)
    has_old, has_new = frame.old_row.notna(), frame.new_row.notna()
    table = pd.DataFrame(
        {
            "coverage": np.select([~has_new, ~has_old], ["only old", "only new"], "both"),
            "shape": shape_names(frame, frame.old_row.fillna(frame.new_row)),
            "old_us": frame.old_us,
            "new_us": frame.new_us,
            "speedup": (frame.old_us / frame.new_us).round(4),
        }
    )
    rows = {side: frame[f"{side}_row"].dropna() for side in _SIDES}
    for side in _SIDES:
        table[f"{side}_tile"] = pd.Series(_tiles(rows[side].tolist()), index=rows[side].index)
    for side in _SIDES:
        least_us = pd.Series(roofline_us(rows[side]), index=rows[side].index)
        table[f"{side}_roofline_share"] = (least_us / frame[f"{side}_us"]).round(4)
    shared = table[has_old & has_new]
    shares = [shared[f"{side}_roofline_share"].dropna() for side in _SIDES]
    old_share, new_share = (float(each.median()) if len(each) else None for each in shares)
    summary: Record = {
        "shared": len(shared),
        "only_old": int((~has_new).sum()),
        "only_new": int((~has_old).sum()),
        "same_tile": int((shared.old_tile == shared.new_tile).sum()),
        "geomean_speedup": geomean(shared.speedup),
        "old_median_roofline_share": old_share,
        "new_median_roofline_share": new_share,
    }
    first, second = cards = device_name(old), device_name(new)
    keys = [f"{rows[0].gfx}:{rows[0].cu_num}" for rows in (old, new)]
    if first == second:
        first, second = keys
    sentence = (
        f"{len(shared):,} shapes on both, {summary['same_tile']:,} of them with the same tile; "
        f"{summary['only_old']:,} only on {first}, {summary['only_new']:,} only on {second}."
    )
    if speedup := summary["geomean_speedup"]:
        sentence += f" {second} runs them at {speedup:.2f} times the speed (geomean)."
    if old_share and new_share:
        sentence += f" Median share of the roofline: {old_share:.0%} and {new_share:.0%}."
    title = " and ".join(f"{card} ({key})" for card, key in zip(cards, keys, strict=True))
    ordered = table.iloc[np.argsort(2 * ~has_old + ~has_new, kind="stable")]
    return Section(title, summary, sentence, records(ordered), {"old": first, "new": second})


def _cards_of(rows: Sequence[Row]) -> list[str]:
    """The models that the rows say they were timed on."""
    return sorted({card_name(card) for card in {row["card"] for row in rows} if card})


def device_name(rows: Sequence[Row]) -> str:
    """The cards of one device's rows or, where they name none, the usual card with that key."""
    gfx, cu_num = rows[0].device_key
    usual = describe(gfx, cu_num).card if gfx in ARCHITECTURES else gfx
    return " and ".join(_cards_of(rows)) or usual


def _tiles(rows: Sequence[Row]) -> list[str]:
    """Each kernel is looked at once, however many rows have it."""
    tiles = {name: _tile(row) for name, row in {row["kernelName"]: row for row in rows}.items()}
    return [tiles[row["kernelName"]] or row["backend"] for row in rows]


def _tile(row: Row) -> str:
    """M x N x K of each stage, if the kernel's family can say."""
    if row.gfx not in ARCHITECTURES:
        return ""
    problem, device, candidate = row.problem, describe(*row.device_key), row.candidate
    if not (family := registry.find_family(problem, device, candidate)):
        return ""
    columns = family.tile_columns(problem, candidate)
    stages = [[columns.get(name + stage) for name in _TILE] for stage in ("", "1", "2")]
    if not columns and not family.objection(problem, device, candidate):
        described = family.describe(problem, device, [candidate])
        stages = [[round(2**size) for size in entry.tile[:-1]] for entry in described]
    return "+".join("x".join(map(str, sizes)) for sizes in stages if all(sizes))
