"""Implements `tune diff`, which compares the times in two tables or two results folders.

The two inputs are the old side and the new side, and `compare` is the entry point. If both sides
have rows for the same card, each shape gets a verdict, such as slower. Two different cards, such as
MI300X and MI325X, are only shown side by side. Their differences never count as regressions, since
one card may simply be slower.
"""

from collections import Counter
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
from tuner.tables.reading import OnFault, gc_paused
from tuner.tables.row import DeviceKey, Row, card_model
from tuner.tables.store import log_fault
from tuner.tabletools import timings
from tuner.tabletools.sections import Record, Section, records
from tuner.tabletools.sources import Sources, read_sources
from tuner.tabletools.timings import KERNEL, geomean, joined, kernel_names, shape_names
from tuner.values import StrEnum

MIN_NOISE = 0.02
"""Two runs of one kernel differ by about 2%, even if the samples within each run agree."""

_SIDES = ("old", "new")
_TILE = ("MPerBlock", "NPerBlock", "KPerBlock")


class CardTable(NamedTuple):
    """The rows that one card has in one consumer's tables, with one row for each shape."""

    key: DeviceKey
    """The device: a gfx name and a CU count, which several models of card may share."""
    card: str
    """The model of card. It is empty if no row of the device names one."""
    name: str
    """The consumer's name, such as `dispatch` or `aiter`, or `PREDICTED` for predicted rows."""
    rows: Sequence[Row]

    @property
    def device(self) -> Device | None:
        """The card's datasheet figures, or None if its architecture is unknown."""
        gfx, cu_num = self.key
        return describe(gfx, cu_num, self.card) if gfx in ARCHITECTURES else None

    @property
    def card_title(self) -> str:
        if self.device:
            return self.device.card
        gfx, _ = self.key
        return self.card or gfx

    @property
    def suffix(self) -> str:
        """The words that name the table in a title. They are empty for dispatch's table."""
        return "" if self.name == DISPATCH else f", {self.name} table"


class TablePair(NamedTuple):
    old: CardTable
    new: CardTable


@dataclass(frozen=True)
class Comparison:
    """The result of a diff."""

    sections: list[Section]
    """The titled tables to print. Each compares one old `CardTable` with one new one."""
    regressions: int = 0

    def document(self) -> dict[str, object]:
        """Returns the comparison as a value for JSON."""
        sections = [section.document() for section in self.sections]
        return {"regressions": self.regressions, "sections": sections}


class Difference(StrEnum):
    """How a shape's new row compares with its old one, in the order in which a diff lists them."""

    SLOWER = "slower"
    BROKEN = "broken"
    """The old row was valid, and the new row has an implausible time or a large error."""
    FASTER = "faster"
    REMOVED = "removed"
    ADDED = "added"
    WITHIN_NOISE = "within noise"
    NOT_COMPARED = "not compared"
    """One side has no usable time."""


def card_tables(sources: Sources) -> list[CardTable]:
    """Returns a `CardTable` for each combination of device, consumer and card that has rows."""
    # Each op has a table of its own. Join the ops' rows for each device and consumer.
    rows_of: dict[tuple[DeviceKey, str], list[Row]] = {}
    for table, rows in sources.by_table().items():
        rows_of.setdefault((table.device, table.name), []).extend(rows)
    tables = []
    for key, name in sorted(rows_of, key=lambda key_and_name: _order(*key_and_name)):
        rows = rows_of[key, name]
        named_cards = sorted({row.card for row in rows if row.card})
        for card in named_cards or [""]:
            tables.append(CardTable(key, card, name, timings.rows_of_card(rows, card)))
    return tables


@gc_paused()
def compare(
    old: Path,
    new: Path,
    *,
    targets: tuple[Device | None, Device | None] = (None, None),
    regression_share: float | None = None,
    on_fault: OnFault = log_fault,
) -> Comparison:
    """Compares each card's old rows with its new rows.

    If the sides have no card in common, each old card is compared with each new card instead.

    Args:
        old: A table or a folder of tables, in `tune`'s format or AITER's.
        new: The table or folder to compare with `old`.
        targets: The card to take from `old`, and the card to take from `new`. None takes them all.
        regression_share: The slowdown that counts as a regression, such as 0.03 for 3%.
        on_fault: Is called with the error for each row or file that cannot be read.

    Raises:
        TuneError: If a side cannot be read, or lacks the card that is asked for.
    """
    old_target, new_target = targets
    targets_differ = old_target != new_target
    # If a side has no rows for its target, the rows of a sibling card are used instead. A sibling
    # has the same gfx and CU count, as MI325X and MI300X do. A sibling's times would mislead a user
    # who compares two named cards or looks for regressions, so they are not used in those cases.
    allow_sibling = not targets_differ and regression_share is None
    old_tables = _read_side(old, old_target, on_fault, allow_sibling=allow_sibling)
    new_tables = _read_side(new, new_target, on_fault, allow_sibling=allow_sibling)

    all_pairs = [TablePair(before, after) for before in old_tables for after in new_tables]
    pairs = [pair for pair in all_pairs if _have_same_consumer(*pair)]
    same_card_pairs = [pair for pair in pairs if _have_same_card(*pair)]
    compares_two_cards = targets_differ or not same_card_pairs
    if pairs and compares_two_cards:
        return _compare_two_cards(pairs)
    return _compare_each_card(same_card_pairs, old_tables, new_tables, regression_share)


def _compare_two_cards(pairs: Sequence[TablePair]) -> Comparison:
    """Sets each pair side by side.

    A pair of tables with no shape in common is left out, unless that would leave no pair.
    """
    sections = [_two_cards_section(old, new) for old, new in pairs]
    with_shared_shapes = [section for section in sections if section.summary["shared"]]
    return Comparison(with_shared_shapes or sections)


def _compare_each_card(
    same_card_pairs: Sequence[TablePair],
    old_tables: list[CardTable],
    new_tables: list[CardTable],
    regression_share: float | None,
) -> Comparison:
    """Gives each shape of each table a verdict, and counts the regressions."""
    # A table that only one side has is paired with an empty table, so that all its rows count as
    # removed or as added.
    pairs = list(same_card_pairs)
    paired_ids = {id(table) for pair in pairs for table in pair}
    for table in old_tables:
        if id(table) not in paired_ids:
            pairs.append(TablePair(old=table, new=table._replace(rows=[])))
    for table in new_tables:
        if id(table) not in paired_ids:
            pairs.append(TablePair(old=table._replace(rows=[]), new=table))
    pairs.sort(key=lambda pair: _order(pair.old.key, pair.old.name))

    # A title names the card only if its device has rows of several cards.
    cards = {(table.key, table.card) for table in old_tables + new_tables if table.card}
    cards_per_device = Counter(key for key, _ in cards)
    sections, regressions = [], 0
    for old, new in pairs:
        frame = diff(old.rows, new.rows, regression_share)
        title = _key_text(old.key)
        if cards_per_device[old.key] > 1:
            title += f" {old.card or new.card}"
        sections.append(_changes_section(title + new.suffix, frame))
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
        A frame with a line for each shape, and the columns `verdict`, `speedup` (old time over new
        time), `regressed` and `kernel_changed`. It also has each side's kernel and these columns,
        prefixed with `old_` or `new_`:

        - `problem`: the shape, which is missing if the side has no row for it.
        - `stated_us`: the text of the row's `us` cell.
        - `us`: that time as a number, or NaN if it is implausible or the row's error is too large.
        - `noise`: the relative standard deviation of the row's samples.
    """
    frame = joined(old, new)
    has_old, has_new = frame.old_problem.notna(), frame.new_problem.notna()
    speedup = frame.old_us / frame.new_us
    # Rounding keeps a change of exactly 3% from exceeding a limit of 3% by a float's error.
    change_either_way = (np.maximum(speedup, 1 / speedup) - 1).round(9)
    time_increase = (1 / speedup - 1).round(9)
    # A noise that is missing, or is 100% or more, counts as 0.
    old_noise = frame.old_noise.where(frame.old_noise < 1, 0)
    new_noise = frame.new_noise.where(frame.new_noise < 1, 0)
    noise = np.hypot(old_noise, new_noise)
    has_rejected_time = has_new & frame.new_us.isna() & (frame.new_stated_us != "")
    is_broken = frame.old_us.notna() & has_rejected_time
    # A shape gets the first verdict whose condition is true, and `SLOWER` if none is.
    conditions = {
        Difference.REMOVED: ~has_new,
        Difference.ADDED: ~has_old,
        Difference.BROKEN: is_broken,
        Difference.NOT_COMPARED: speedup.isna(),
        Difference.WITHIN_NOISE: change_either_way <= np.maximum(noise, MIN_NOISE),
        Difference.FASTER: speedup > 1,
    }
    # pandas stores a verdict as a code, which is the verdict's position in `verdicts`.
    verdicts = [verdict.value for verdict in Difference]
    condition_codes = [verdicts.index(verdict) for verdict in conditions]
    slower_code = verdicts.index(Difference.SLOWER)
    codes = np.select(list(conditions.values()), condition_codes, default=slower_code)
    regressed = pd.Series(False, index=frame.index)
    if slowdown is not None:
        regressed = is_broken | (time_increase > np.maximum(noise, slowdown))
    kernel_columns_differ = [frame[f"old_{name}"] != frame[f"new_{name}"] for name in KERNEL]
    return frame.assign(
        verdict=pd.Categorical.from_codes(codes, pd.Index(verdicts), ordered=True),
        speedup=speedup,
        regressed=regressed,
        kernel_changed=np.any(kernel_columns_differ, axis=0),
    )


def _read_side(
    path: Path, target: Device | None, on_fault: OnFault, *, allow_sibling: bool
) -> list[CardTable]:
    """Returns a side's measured tables, or its predictions if it has nothing else.

    With `allow_sibling`, a sibling card's rows are used if the target has no rows.
    """
    sources = read_sources([path], on_fault)
    if not sources.tables:
        raise TuneError(f"{path} holds no tuned table; name a results folder or a tuned CSV")
    all_tables = card_tables(sources)
    tables = [table for table in all_tables if table.name != PREDICTED] or all_tables
    if target is None:
        return tables
    of_device = [table for table in tables if table.key == target.key]
    # A table that names no card counts as the target's.
    of_card = [table for table in of_device if table.card in ("", card_model(target.card))]
    if of_card:
        return of_card
    if of_device and allow_sibling:
        return of_device
    labels = [f"{_key_text(table.key)} {table.card}".strip() for table in tables]
    available = ", ".join(dict.fromkeys(labels))
    wanted = target.card if of_device else _key_text(target.key)
    raise TuneError(f"{path} has no rows for {wanted}; its devices are: {available or 'none'}")


def _order(key: DeviceKey, name: str) -> tuple[DeviceKey, bool, str]:
    """Returns a sort key for tables: by device, then dispatch's table, then the others by name."""
    return key, name != DISPATCH, name


def _key_text(key: DeviceKey) -> str:
    gfx, cu_num = key
    return f"{gfx}:{cu_num}"


def _have_same_consumer(first: CardTable, second: CardTable) -> bool:
    """Returns whether the tables are for one consumer. Predictions count as dispatch's."""
    return first.name == second.name or {first.name, second.name} == {DISPATCH, PREDICTED}


def _have_same_card(first: CardTable, second: CardTable) -> bool:
    """Returns whether the tables are of one card. A table that names no card matches any."""
    cards_differ = first.card and second.card and first.card != second.card
    return first.key == second.key and not cards_differ


def _changes_section(title: str, frame: pd.DataFrame) -> Section:
    """Turns a frame from `diff` into a section to print.

    The summary counts every shape. The table leaves out a shape that keeps its kernel and has not
    regressed, if its time is the same or within the noise.
    """
    counts = frame.verdict.value_counts(sort=False).to_dict()
    mean = geomean(frame.speedup)
    sentence = ", ".join(f"{count:,} {verdict}" for verdict, count in counts.items() if count)
    sentence += f". Geomean speedup: {mean:.3f}." if mean else "."
    summary: Record = {Difference(verdict).name.lower(): count for verdict, count in counts.items()}
    is_retimed = frame.old_stated_us != frame.new_stated_us
    time_changed = is_retimed & (frame.verdict != Difference.WITHIN_NOISE.value)
    shown = frame[frame.regressed | frame.kernel_changed | time_changed]
    # Within each verdict, the largest change comes first. `time_ratio` is the shorter time divided
    # by the longer, so 2x faster and 2x slower both give 0.5.
    time_ratio = shown.speedup.where(shown.speedup < 1, 1 / shown.speedup).fillna(1)
    shown = shown.assign(time_ratio=time_ratio).sort_values(["verdict", "time_ratio"])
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


def _two_cards_section(old: CardTable, new: CardTable) -> Section:
    """Lists each shape's time, tile and share of the roofline on two cards, shared shapes first."""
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
    # Two loops, so that both tile columns come before both roofline columns.
    sides = {"old": (frame[has_old], old.device), "new": (frame[has_new], new.device)}
    for side, (lines, device) in sides.items():
        table[f"{side}_tile"] = pd.Series(_tiles(lines, side, device), index=lines.index)
    for side, (lines, device) in sides.items():
        roofline_us = timings.roofline_us(lines[f"{side}_problem"], device)
        table[f"{side}_roofline_share"] = (roofline_us / lines[f"{side}_us"]).round(4)
    shared = table[has_old & has_new]
    old_share = _median(shared.old_roofline_share)
    new_share = _median(shared.new_roofline_share)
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
    if first == second:  # the cards' names do not tell them apart, so use their gfx and CU count
        first, second = _key_text(old.key), _key_text(new.key)
    shapes = "shape" if len(shared) == 1 else "shapes"
    sentence = (
        f"{len(shared):,} {shapes} on both, {summary['same_tile']:,} of them with the same tile; "
        f"{summary['only_old']:,} only on {first}, {summary['only_new']:,} only on {second}."
    )
    if speedup := summary["geomean_speedup"]:
        sentence += f" {second} runs them at {speedup:.2f} times the speed (geomean)."
    if old_share and new_share:
        sentence += f" Median share of the roofline: {old_share:.0%} and {new_share:.0%}."
    ordered = pd.concat([shared, table[~has_new], table[~has_old]])
    # The headings name the cards in place of the words "old" and "new".
    return Section(title, summary, sentence, records(ordered), words={"old": first, "new": second})


def _median(column: "pd.Series[float]") -> float | None:
    present = column.dropna()
    return float(present.median()) if len(present) else None


def _tiles(lines: pd.DataFrame, side: str, device: Device | None) -> list[str]:
    """Returns the tile of each line's kernel, or the kernel's backend if the tile is unknown."""
    problem_column, backend_column = f"{side}_problem", f"{side}_backend"
    name_column = f"{side}_kernelName"
    kernels = lines[[problem_column, backend_column, name_column]]
    distinct_kernels = kernels.drop_duplicates([backend_column, name_column])
    tile_by_name = {}
    for problem, backend, name in distinct_kernels.to_numpy():
        tile_by_name[name] = _tile(problem, device, Candidate(backend, name)) or backend
    return [tile_by_name[name] for name in lines[name_column]]


def _tile(problem: Problem, device: Device | None, candidate: Candidate) -> str:
    """Returns a kernel's tile as `16x64x256`, or the empty string if the tile is unknown.

    A MoE kernel has a tile for each of its two stages, and the two are joined by `+`.
    """
    if device is None:
        return ""
    family = registry.find_family(problem, device, candidate)
    if not family:
        return ""
    tiles: list[Sequence[int | None]] = []
    if size_by_name := family.tile_columns(problem, candidate):
        # The family has CK's names: `MPerBlock` in a GEMM, or `MPerBlock1` and `MPerBlock2` in MoE.
        for stage in ("", "1", "2"):
            tiles.append([size_by_name.get(name + stage) for name in _TILE])
    elif not family.why_invalid(problem, device, candidate):
        # Other families give the tile of a valid kernel only as the search sees it, in logarithms.
        for description in family.describe(problem, device, [candidate]):
            *log2_sizes, _log2_split_k = description.tile
            tiles.append([round(2**size) for size in log2_sizes])
    complete_tiles = [tile for tile in tiles if all(tile)]  # drops the stages that the op lacks
    return "+".join("x".join(map(str, tile)) for tile in complete_tiles)
