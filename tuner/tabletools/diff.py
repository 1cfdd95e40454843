"""Compares two tables or folders, one consumer's table at a time.

Only rows of the same card can count as regressions. Two different cards are shown side by side
without that verdict, since one card may simply be slower.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from tuner.devices import ARCHITECTURES, Device, describe
from tuner.errors import TuneError
from tuner.kernels import registry
from tuner.kernels.candidate import Candidate
from tuner.ops.problem import Problem
from tuner.tables.layout import DISPATCH, PREDICTED
from tuner.tables.reading import OnFault, bulk
from tuner.tables.row import DeviceKey, Row, card_model
from tuner.tables.store import log_fault
from tuner.tabletools import timings
from tuner.tabletools.sections import Record, Section, records
from tuner.tabletools.sources import Sources, read_sources
from tuner.tabletools.timings import KERNEL, geomean, joined, kernel_names, shape_names
from tuner.values import StrEnum

MIN_NOISE = 0.02
"""Two runs of one kernel differ by about this much, however steady each was."""

_SIDES = ("old", "new")
_TILE = ("MPerBlock", "NPerBlock", "KPerBlock")


class CardTable(NamedTuple):
    """The rows that one card has in one consumer's tables, with one row for each shape."""

    key: DeviceKey
    card: str
    """The model of card. It is empty if no row of the device names one."""
    name: str
    rows: Sequence[Row]

    @property
    def device(self) -> Device | None:
        """The card's rates, if we know its architecture."""
        return describe(*self.key, self.card) if self.key[0] in ARCHITECTURES else None

    @property
    def card_title(self) -> str:
        return self.device.card if self.device else self.card or self.key[0]

    @property
    def suffix(self) -> str:
        """The words that name the table in a title. They are empty for dispatch's table."""
        return "" if self.name == DISPATCH else f", {self.name} table"


@dataclass(frozen=True)
class Comparison:
    """The result of a diff."""

    sections: list[Section]
    """Each section compares a card's table with itself, or with another card's."""
    regressions: int = 0

    def document(self) -> dict[str, object]:
        return {"regressions": self.regressions, "sections": [s.document() for s in self.sections]}


class Difference(StrEnum):
    """How a shape's new row compares with its old one, in the order in which a diff lists them."""

    SLOWER = "slower"
    BROKEN = "broken"
    """The old row could be believed, and the new one has a bad time or a large error."""
    FASTER = "faster"
    REMOVED = "removed"
    ADDED = "added"
    WITHIN_NOISE = "within noise"
    NOT_COMPARED = "not compared"
    """One side has no usable time."""


def card_tables(sources: Sources) -> list[CardTable]:
    """Returns the rows of each device, consumer and card."""
    by_name: dict[tuple[DeviceKey, str], list[Row]] = {}
    for table, rows in sources.by_table().items():
        by_name.setdefault((table.device, table.name), []).extend(rows)
    return [
        CardTable(key, card, name, timings.rows_of_card(rows, card))
        for (key, name), rows in sorted(by_name.items(), key=lambda item: _order(*item[0]))
        for card in sorted({row.card for row in rows} - {""}) or [""]
    ]


@bulk()
def compare(
    old: Path,
    new: Path,
    *,
    targets: tuple[Device | None, Device | None] = (None, None),
    regression_share: float | None = None,
    on_fault: OnFault = log_fault,
) -> Comparison:
    """Compares each card with itself or, if the sides have none in common, with the others.

    Args:
        old: A table or a folder of them, ours or AITER's.
        new: The same.
        targets: The only card to take from each side.
        regression_share: The slowdown that counts as a regression, such as 0.03.

    Raises:
        TuneError: If a side cannot be read, or lacks the card that is asked for.
    """
    is_across = targets[0] != targets[1]
    # A sibling is another card with the same gfx and CU count, as MI325X is to MI300X. Its rows
    # must not stand in for the target's when comparing cards or looking for regressions.
    is_exact = is_across or regression_share is not None
    before, after = (
        _side(path, target, on_fault, is_exact=is_exact)
        for path, target in zip((old, new), targets, strict=True)
    )
    pairs = [(a, b) for a, b in itertools.product(before, after) if _are_same_table(a, b)]
    same_card = [(a, b) for a, b in pairs if _are_same_card(a, b) and not is_across]
    if pairs and not same_card:
        across = list(itertools.starmap(_across, pairs))
        return Comparison([each for each in across if each.summary["shared"]] or across)
    paired = {id(table) for pair in same_card for table in pair}
    same_card += [(a, a._replace(rows=[])) for a in before if id(a) not in paired]
    same_card += [(b._replace(rows=[]), b) for b in after if id(b) not in paired]
    cards = {(table.key, table.card) for table in before + after if table.card}
    sections, regressions = [], 0
    for a, b in sorted(same_card, key=lambda pair: _order(pair[0].key, pair[0].name)):
        frame = diff(a.rows, b.rows, regression_share)
        has_sibling = sum(key == a.key for key, _ in cards) > 1
        card = f" {a.card or b.card}" if has_sibling else ""
        sections.append(_changes(f"{_key_text(a.key)}{card}{b.suffix}", frame))
        regressions += int(frame.regressed.sum())
    return Comparison(sections, regressions)


def diff(old: Sequence[Row], new: Sequence[Row], slowdown: float | None = None) -> pd.DataFrame:
    """Compares the rows of one card in one table.

    Args:
        old: The earlier rows, of distinct shapes.
        new: The later rows.
        slowdown: A row has regressed if it is broken, or if it is slower by more than both this
            share (0.03 for 3%) and its own noise. If this is None, no row has regressed.

    Returns:
        The frame of `timings.joined`, with `verdict`, `speedup` (old time over new time),
        `regressed` and `kernel_changed`.
    """
    frame = joined(old, new)
    has_old, has_new = frame.old_problem.notna(), frame.new_problem.notna()
    speedup = frame.old_us / frame.new_us
    change, loss = (np.maximum(speedup, 1 / speedup) - 1).round(9), (1 / speedup - 1).round(9)
    old_noise, new_noise = (frame[f"{side}_noise"] for side in _SIDES)
    noise = np.hypot(old_noise.where(old_noise < 1, 0), new_noise.where(new_noise < 1, 0))
    is_broken = frame.old_us.notna() & frame.new_us.isna() & has_new & (frame.new_stated_us != "")
    cases = {
        Difference.REMOVED: ~has_new,
        Difference.ADDED: ~has_old,
        Difference.BROKEN: is_broken,
        Difference.NOT_COMPARED: speedup.isna(),
        Difference.WITHIN_NOISE: change <= np.maximum(noise, MIN_NOISE),
        Difference.FASTER: speedup > 1,
    }
    order = list(Difference)
    slower = order.index(Difference.SLOWER)
    codes = np.select(list(cases.values()), [*map(order.index, cases)], slower)
    differing = [frame[f"old_{name}"] != frame[f"new_{name}"] for name in KERNEL]
    return frame.assign(
        verdict=pd.Categorical.from_codes(codes, pd.Index([v.value for v in order]), ordered=True),
        speedup=speedup,
        regressed=slowdown is not None and is_broken | (loss > np.maximum(noise, slowdown)),
        kernel_changed=np.any(differing, axis=0),
    )


def _side(
    path: Path, target: Device | None, on_fault: OnFault, *, is_exact: bool
) -> list[CardTable]:
    """Returns a side's measured tables, or its predictions if it has nothing else.

    If the target has no rows and `is_exact` is false, a sibling card's rows are used.
    """
    sources = read_sources([path], on_fault)
    if not sources.tables:
        raise TuneError(f"{path} holds no tuned table; name a results folder or a tuned CSV")
    every = card_tables(sources)
    tables = [table for table in every if table.name != PREDICTED] or every
    if target is None:
        return tables
    of_key = [table for table in tables if table.key == target.key]
    own = [table for table in of_key if table.card in ("", card_model(target.card))]
    if chosen := own if is_exact else own or of_key:
        return chosen
    held = ", ".join(dict.fromkeys(f"{_key_text(t.key)} {t.card}".strip() for t in tables))
    wanted = target.card if of_key else _key_text(target.key)
    raise TuneError(f"{path} has no rows for {wanted}; its devices are: {held or 'none'}")


def _order(key: DeviceKey, name: str) -> tuple[DeviceKey, bool, str]:
    return key, name != DISPATCH, name


def _key_text(key: DeviceKey) -> str:
    return f"{key[0]}:{key[1]}"


def _are_same_table(first: CardTable, second: CardTable) -> bool:
    """Returns whether two tables are compared. Predictions also pair with dispatch's table."""
    return first.name == second.name or {first.name, second.name} == {DISPATCH, PREDICTED}


def _are_same_card(first: CardTable, second: CardTable) -> bool:
    return first.key == second.key and len({first.card, second.card} - {""}) < 2


def _changes(title: str, frame: pd.DataFrame) -> Section:
    """Lists the result of `diff`. Rows within noise that keep their kernel are only counted."""
    counts, mean = frame.verdict.value_counts(sort=False).to_dict(), geomean(frame.speedup)
    sentence = ", ".join(f"{count:,} {verdict}" for verdict, count in counts.items() if count)
    sentence += f". Geomean speedup: {mean:.3f}." if mean else "."
    summary: Record = {Difference(verdict).name.lower(): count for verdict, count in counts.items()}
    is_retimed = frame.old_stated_us != frame.new_stated_us
    has_moved = is_retimed & (frame.verdict != Difference.WITHIN_NOISE.value)
    shown = frame[frame.regressed | frame.kernel_changed | has_moved]
    closeness = shown.speedup.where(shown.speedup < 1, 1 / shown.speedup).fillna(1)
    shown = shown.assign(closeness=closeness).sort_values(["verdict", "closeness"])
    table = pd.DataFrame(
        {
            "verdict": shown.verdict,
            "shape": shape_names(shown, shown.new_problem.fillna(shown.old_problem)),
            **{f"{side}_us": timings.positive(shown[f"{side}_stated_us"]) for side in _SIDES},
            "change": (1 / shown.speedup - 1).round(4),
        },
        index=shown.index,
    )
    for side in _SIDES:
        names = kernel_names(shown, f"{side}_").where(shown.kernel_changed)
        table[f"{side}_kernel"] = names.fillna("")
    return Section(title, summary | {"geomean_speedup": mean}, sentence, records(table))


def _across(old: CardTable, new: CardTable) -> Section:
    """Sets two cards side by side. The shapes that both have come first."""
    frame = joined(old.rows, new.rows)
    has_old, has_new = frame.old_problem.notna(), frame.new_problem.notna()
    table = pd.DataFrame(
        {
            "coverage": np.select([~has_new, ~has_old], ["only old", "only new"], "both"),
            "shape": shape_names(frame, frame.old_problem.fillna(frame.new_problem)),
            "old_us": frame.old_us,
            "new_us": frame.new_us,
            "speedup": (frame.old_us / frame.new_us).round(4),
        }
    )
    sides = {"old": (frame[has_old], old.device), "new": (frame[has_new], new.device)}
    for side, (lines, device) in sides.items():
        table[f"{side}_tile"] = pd.Series(_tiles(lines, side, device), index=lines.index)
    for side, (lines, device) in sides.items():
        least_us = timings.roofline_us(lines[f"{side}_problem"], device)
        table[f"{side}_roofline_share"] = (least_us / lines[f"{side}_us"]).round(4)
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
    first, second = old.card_title, new.card_title
    title = f"{first} ({_key_text(old.key)}) and {second} ({_key_text(new.key)}){new.suffix}"
    if first == second:
        first, second = _key_text(old.key), _key_text(new.key)
    sentence = (
        f"{len(shared):,} shapes on both, {summary['same_tile']:,} of them with the same tile; "
        f"{summary['only_old']:,} only on {first}, {summary['only_new']:,} only on {second}."
    )
    if speedup := summary["geomean_speedup"]:
        sentence += f" {second} runs them at {speedup:.2f} times the speed (geomean)."
    if old_share and new_share:
        sentence += f" Median share of the roofline: {old_share:.0%} and {new_share:.0%}."
    # The order is: shapes on both cards, then those only on the old one, then only on the new one.
    ordered = table.iloc[np.argsort(2 * ~has_old + ~has_new, kind="stable")]
    return Section(title, summary, sentence, records(ordered), {"old": first, "new": second})


def _tiles(lines: pd.DataFrame, side: str, device: Device | None) -> list[str]:
    """Returns each line's tile, or else its backend. Each kernel is looked at only once."""
    columns = [f"{side}_{name}" for name in ("problem", "backend", "kernelName")]
    tiles = {
        name: _tile(problem, device, Candidate(backend, name)) or backend
        for problem, backend, name in lines[columns].drop_duplicates(columns[1:]).to_numpy()
    }
    return [tiles[name] for name in lines[columns[2]]]


def _tile(problem: Problem, device: Device | None, candidate: Candidate) -> str:
    """Returns M x N x K of each stage, if the kernel's family can say."""
    if not (device and (family := registry.find_family(problem, device, candidate))):
        return ""
    columns = family.tile_columns(problem, candidate)
    stages = [[columns.get(name + stage) for name in _TILE] for stage in ("", "1", "2")]
    if not columns and not family.objection(problem, device, candidate):
        described = family.describe(problem, device, [candidate])
        stages = [[round(2**size) for size in entry.tile[:-1]] for entry in described]
    return "+".join("x".join(map(str, sizes)) for sizes in stages if all(sizes))
