"""Merges tables into a results folder, with one row for each device and shape."""

import contextlib
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from tuner.devices import CARDS
from tuner.errors import TuneError
from tuner.files import require_writable, write_atomically
from tuner.tables import policy, store
from tuner.tables.policy import best_of, card_name, flaw, is_same, standing
from tuner.tables.reading import bulk
from tuner.tables.row import Identity, Row, is_note
from tuner.tables.store import DeviceKey, Kind
from tuner.tabletools.sources import Sources, read_sources
from tuner.values import StrEnum

STOP, NEWEST, FASTEST = "stop", "newest", "fastest"
"""What to do where two cards have measured one shape. A card's name prefers that card."""


class Fate(StrEnum):
    """Each row that is read meets exactly one."""

    ADDED = "added"
    REPLACING = "replacing a row"
    REPEATED = "already there"
    SUPERSEDED = "superseded"


@dataclass(frozen=True)
class Overlap:
    """Two different rows for one shape."""

    kept: Row
    dropped: Row
    reason: str


@dataclass
class Merge:
    sources: Sources
    fates: Counter[Fate] = field(default_factory=Counter)
    tables: dict[Path, int] = field(default_factory=dict)
    """The rows that each table has afterwards."""
    changed: list[Path] = field(default_factory=list)
    overlaps: list[Overlap] = field(default_factory=list)
    conflicts: list[list[Row]] = field(default_factory=list)
    """For each shape that several cards have measured, the best row of each."""
    flawed: list[Row] = field(default_factory=list)
    """Rows that cannot be believed, and stay because their shape has no other."""
    stopped: bool = False
    """Whether conflicts kept anything from being written."""


@bulk()
def merge(inputs: Iterable[Path], output: Path, policy: str = STOP) -> Merge:
    """Rows that are already in `output` compete like any other."""
    require_writable(output)
    result = Merge(read_sources(inputs))
    _require_known(policy, result.sources)
    arriving: dict[tuple[DeviceKey, str], dict[Kind, list[Row]]] = defaultdict(
        lambda: {kind: [] for kind in Kind}
    )
    for table in result.sources.tables:
        for row in table.rows:
            arriving[row.device_key, row.problem.op][table.kind].append(row)
    texts = {}
    with contextlib.ExitStack() as locks:
        for (device, op), by_kind in sorted(arriving.items()):
            measured: dict[Identity, Row] = {}
            for kind, rows in by_kind.items():
                path = locks.enter_context(store.locked(output, device, op, kind))
                present = store.read_table(path, op)
                beating = measured if kind is Kind.PREDICTED else {}
                merged = _merge_table(present, rows, beating, policy, result)
                if kind is Kind.MEASURED:
                    measured = merged
                    result.flawed += filter(flaw, merged.values())
                if merged or present:
                    result.tables[path] = len(merged)
                if list(merged.values()) != present:
                    texts[path] = store.render_table(op, merged.values())
        result.stopped = policy == STOP and bool(result.conflicts)
        if not result.stopped:
            for path, text in texts.items():
                write_atomically(path, text)
            result.changed = list(texts)
    return result


def _require_known(policy: str, sources: Sources) -> None:
    if policy in (STOP, NEWEST, FASTEST) or policy.lower() in CARDS:
        return
    if card_name(policy) not in {card_name(row["card"]) for row in sources.rows() if row["card"]}:
        raise TuneError(
            f"--on-conflict is '{policy}'; use {STOP}, {NEWEST}, {FASTEST} or a card's name"
        )


def _merge_table(
    present: list[Row], arriving: list[Row], measured: dict[Identity, Row], policy: str, log: Merge
) -> dict[Identity, Row]:
    """`measured` holds the rows that beat any of this table's."""
    contests: dict[Identity, list[Row]] = defaultdict(list)
    for row in present:
        contests[row.identity].append(row)
    held = {identity: len(rows) for identity, rows in contests.items()}
    for row in arriving:
        contests[row.identity].append(row)
    merged = {}
    for identity, rows in contests.items():
        first_new = held.get(identity, 0)
        if identity in measured and not flaw(measured[identity]):
            log.fates[Fate.SUPERSEDED] += len(rows) - first_new
            log.overlaps += [Overlap(measured[identity], r, "measured") for r in rows]
        elif len(rows) == 1:
            log.fates[Fate.ADDED] += 1 - first_new
            merged[identity] = rows[0]
        else:
            merged[identity] = _contest(rows, first_new, policy, log)
    return merged


def _contest(rows: list[Row], first_new: int, policy: str, log: Merge) -> Row:
    """The rows from `first_new` on are arriving; those before it are in the output."""
    if all(is_same(row, rows[0]) for row in rows[1:]):
        winner, twins = rows[0], rows
    else:
        bare = [_without_notes(row) for row in rows]
        chosen = _winner(bare, policy, log)
        twins = [row for row, plain in zip(rows, bare, strict=True) if is_same(plain, chosen)]
        winner = twins[0]
    repeats = set(map(id, twins))
    for place, row in enumerate(rows):
        if row is winner:
            fate = Fate.REPLACING if first_new else Fate.ADDED
        elif id(row) in repeats:
            fate = Fate.REPEATED
        else:
            fate = Fate.SUPERSEDED
            log.overlaps.append(Overlap(winner, row, _reason(winner, row)))
        log.fates[fate] += place >= first_new
    return _with_notes(winner, rows)


def _winner(rows: list[Row], policy: str, log: Merge) -> Row:
    by_card = defaultdict(list)
    for row in rows:
        if row["card"] and not flaw(row):
            by_card[card_name(row["card"])].append(row)
    if len(by_card) < 2:
        return best_of(rows)
    leaders = {card: best_of(found) for card, found in sorted(by_card.items())}
    log.conflicts.append(list(leaders.values()))
    if policy in (STOP, NEWEST):
        return best_of(list(leaders.values()))
    if policy == FASTEST:
        return min(leaders.values(), key=lambda row: row.time_us or 0)
    if card_name(policy) not in leaders:
        raise TuneError(
            f"--on-conflict is '{policy}', and {rows[0].place} conflicts between "
            f"{' and '.join(leaders)}; name one of those, or {NEWEST} or {FASTEST}"
        )
    return leaders[card_name(policy)]


def _without_notes(row: Row) -> Row:
    return replace(row, cells={name: text for name, text in row.cells.items() if not is_note(name)})


def _with_notes(winner: Row, rows: Sequence[Row]) -> Row:
    """The user's own columns outlive the row that brought them."""
    names = set(filter(is_note, set().union(*(row.cells for row in rows))))
    if not names:
        return winner
    ranked = sorted(rows, key=lambda row: (standing(row), sorted(policy.content(row).items())))
    notes = {name: next(filter(None, (row[name] for row in ranked)), "") for name in names}
    return replace(winner, cells={**winner.cells, **notes})


def _reason(kept: Row, dropped: Row) -> str:
    """Why the kept row is the better one."""
    if (found := flaw(dropped)) and not flaw(kept):
        return f"in the other, {found.message}"
    if kept["card"] and dropped["card"] and card_name(kept["card"]) != card_name(dropped["card"]):
        return f"from {kept['card']}, not {dropped['card']}"
    ours, theirs = standing(kept), standing(dropped)
    if ours.age_s != theirs.age_s:
        return "newer" if dropped["date"] else "dated"
    return "faster" if ours.time_us < theirs.time_us else "as good"
