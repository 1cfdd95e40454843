"""What changed between two sets of rows on the same device."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from tuner.tables.policy import card_name
from tuner.tables.row import Row
from tuner.tabletools.sections import Record, Section, records
from tuner.tabletools.timings import geomean, joined, numbers, shape_names
from tuner.values import StrEnum

MIN_NOISE = 0.02
"""Two runs of one kernel differ by about this much, however steady each was."""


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


def section(title: str, frame: pd.DataFrame) -> Section:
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
