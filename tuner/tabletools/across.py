"""Compares two devices. One may well be slower, so nothing here is a regression."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from tuner.devices import ARCHITECTURES, describe
from tuner.kernels import registry
from tuner.tables.policy import card_name
from tuner.tables.row import Row
from tuner.tabletools.sections import Record, Section, records
from tuner.tabletools.timings import geomean, joined, roofline_us, shape_names

_SIDES = ("old", "new")
_TILE = ("MPerBlock", "NPerBlock", "KPerBlock")


def across(old: Sequence[Row], new: Sequence[Row]) -> Section:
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


def cards_of(rows: Sequence[Row]) -> list[str]:
    """The models that the rows say they were timed on."""
    return sorted({card_name(card) for card in {row["card"] for row in rows} if card})


def device_name(rows: Sequence[Row]) -> str:
    """The cards of one device's rows or, where they name none, the usual card with that key."""
    gfx, cu_num = rows[0].device_key
    usual = describe(gfx, cu_num).card if gfx in ARCHITECTURES else gfx
    return " and ".join(cards_of(rows)) or usual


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
