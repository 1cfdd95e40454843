"""Two tables or folders compared, device by device."""

from dataclasses import dataclass
from pathlib import Path

from tuner.errors import TuneError
from tuner.grouping import grouped
from tuner.tables.reading import bulk
from tuner.tables.row import Row
from tuner.tables.store import DeviceKey, Kind
from tuner.tabletools import diff
from tuner.tabletools.across import across, cards_of
from tuner.tabletools.sections import Section
from tuner.tabletools.sources import read_sources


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
        pairs = [across(before[a], after[b]) for a in sorted(before) for b in sorted(after)]
        return Comparison([pair for pair in pairs if pair.summary["shared"]] or pairs)
    sections, regressions = [], 0
    for device in sorted(before | after):
        rows = before.get(device, []), after.get(device, [])
        cards = [{*cards_of(side)} for side in rows]
        if all(cards) and not cards[0] & cards[1]:
            sections.append(across(*rows))
            continue
        frame = diff.diff(*rows, regression_share)
        sections.append(diff.section(_name(device), frame))
        regressions += int(frame.regressed.sum())
    return Comparison(sections, regressions)


def _by_device(path: Path, only: DeviceKey | None) -> dict[DeviceKey, list[Row]]:
    """The measured rows; predictions only where there is nothing else."""
    sources = read_sources([path])
    if not sources.tables:
        raise TuneError(f"{path} holds no tuned table; name a results folder or a tuned CSV")
    kinds = {table.kind for table in sources.tables}
    rows = sources.rows(next(kind for kind in Kind if kind in kinds))
    found = grouped(rows, lambda row: row.device_key)
    if only and only not in found:
        others = ", ".join(map(_name, sorted(found))) or "none"
        raise TuneError(f"{path} has no rows for {_name(only)}; its devices are: {others}")
    return {only: found[only]} if only else found


def _name(device: DeviceKey) -> str:
    return f"{device[0]}:{device[1]}"
