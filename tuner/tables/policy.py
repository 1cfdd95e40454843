"""The one policy for rows: which can be believed, which stands for a shape, and when it changes.

Tuning, merge, lookup, check, nightly and export all ask this module. Its rule is that a row gives
way only to a kernel that beat it in the same rounds on the same card, or when it is itself shown to
be bad. A row that could not be timed stays.
"""

import datetime
import functools
import math
import operator
import re
import zlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from tuner.build.recipe import recipes_id
from tuner.devices import ARCHITECTURES, CARDS, Card, Device, describe
from tuner.errors import TuneError
from tuner.grouping import grouped
from tuner.kernels import registry
from tuner.kernels.candidate import Candidate
from tuner.kernels.family import Role
from tuner.ops.moe import Moe
from tuner.tables.findings import Fault
from tuner.tables.row import ORIGIN, REPLACES, RIVAL_COLUMNS, SPARE, TAG, Identity, Row, is_note
from tuner.values import StrEnum

# AITER accepts a GEMM with 5% of its elements off, and a MoE stage with 10%. Our own `error`
# is a norm, which the checker holds under this even for an MXFP4 layer.
ERROR_LIMITS = {"errRatio": 0.05, "err1": 0.1, "err2": 0.1, "error": 0.25}
# A card can boost past its datasheet's clock.
ROOFLINE_MARGIN = 0.85
MAX_EXPERT_GPUS = 64
# Two races differ by up to this much anyway, so a smaller change of a row's gain over a rival, or
# of its own time, does not rewrite it.
GAIN_DRIFT = 0.03
TIME_DRIFT = 0.1
# How many displaced kernels a row remembers: more than come between two merges.
MAX_REPLACED = 8

DISPATCHED = (Role.TUNED, Role.DEFAULT)
"""The roles of the families that dispatch runs."""


class RowError(NamedTuple):
    """Why a row cannot be believed."""

    kind: Fault
    message: str


def row_error(row: Row) -> RowError | None:
    """Why a measured row cannot be believed, if it cannot."""
    return time_error(row) or accuracy_error(row)


def time_error(row: Row) -> RowError | None:
    time_us = row.time_us
    if time_us is None:
        return RowError(Fault.BAD_TIME, f"us is '{row['us'][:80]}', which is no measurement")
    if time_us < ROOFLINE_MARGIN * (min_us := min_time_us(row)):
        message = f"{time_us:g} us is under the {min_us:.1f} us that the roofline allows"
        return RowError(Fault.IMPOSSIBLE_TIME, message)
    return None


def accuracy_error(row: Row, limits: dict[str, float] = ERROR_LIMITS) -> RowError | None:
    cells = row.cells
    for column, limit in limits.items():
        if column in cells and not _share(cells[column]) <= limit:  # NaN fails too
            message = f"{column} is {cells[column][:80]}, over the limit of {limit:.0%}"
            return RowError(Fault.LARGE_ERROR, message)
    return None


def trusted_us(row: Row) -> float | None:
    return None if row_error(row) else row.time_us


def min_time_us(row: Row) -> float:
    """The roofline with a warm cache, which other tuners time with. 0 for an unknown GPU."""
    problem = row.problem
    rates = _rates(row.gfx, row.cu_num, row.cells.get("card", ""), problem.dtype)
    if rates is None:
        return 0
    flops_per_us, bytes_per_us, cache_bytes = rates
    if type(problem) is Moe:
        # Routing can leave any expert unread, and send every token to another GPU.
        pairs = problem.tokens * problem.topk if problem.ep == 1 else 0
        # An imported row does not say whether it was timed under expert parallelism.
        gpus = MAX_EXPERT_GPUS if row.is_imported else 1
        return 2 * pairs / gpus * problem.expert_elements / flops_per_us
    return max(problem.flops / flops_per_us, (problem.traffic_bytes - cache_bytes) / bytes_per_us)


@functools.cache
def card_name(text: str) -> str:
    """`MI300X` for `AMD Instinct MI300X`."""
    name = text.strip().upper()
    return next((device.card for device in CARDS.values() if device.card in name), name)


def card_of(row: Row) -> str:
    """The model that a believable row was timed on. Empty if the row names none that we know."""
    name = card_name(row["card"])
    return name if name.lower() in CARDS and not row_error(row) else ""


def is_other_card(row: Row, device: Device) -> bool:
    """Whether the row is of another model with the same tables, as an MI325X is to an MI300X."""
    ours = card_name(device.card)
    return ours.lower() in CARDS and card_of(row) not in ("", ours)


def is_dispatchable(row: Row) -> bool:
    """Whether dispatch on this machine has a family that can run the row's kernel."""
    if row.gfx not in ARCHITECTURES:
        return False
    problem, device, candidate = row.problem, describe(*row.device_key), row.candidate
    family = registry.find_family(problem, device, candidate)
    if family is None or family.role not in DISPATCHED or family.why_unavailable():
        return False
    return not family.objection(problem, device, candidate)


# Several rows for one shape


def best_of(rows: Sequence[Row]) -> Row:
    """The row that stands for a shape, whatever the order of the rows. Of equals, the first.

    A believable row comes before one that is not, and one with a date before one without. Then
    the fastest wins, of those that no newer row has superseded.
    """
    if all(is_same(row, rows[0]) for row in rows[1:]):
        return rows[0]
    standing = min(map(_standing, rows))
    peers = [row for row in rows if _standing(row) == standing]
    current = (row for row in peers if not any(supersedes(other, row) for other in peers))
    return min(current, key=sort_key)


def best_rows(rows: Iterable[Row]) -> dict[Identity, Row]:
    by_shape = grouped(rows, operator.attrgetter("identity"))
    return {shape: best_of(found) if found[1:] else found[0] for shape, found in by_shape.items()}


def supersedes(new: Row, old: Row) -> bool:
    """Whether a later row makes an earlier one's time void, even if that time is the lower.

    It does so if it timed the same kernel again, displaced it in a race, or ran under another
    driver. Otherwise it may only come from a narrower search.
    """
    return _seconds(new) > _seconds(old) and (
        new.candidate == old.candidate or has_displaced(new, old) or new["driver"] != old["driver"]
    )


def has_displaced(new: Row, old: Row) -> bool:
    return _short_hash(old.candidate) in new[REPLACES].split()


def sort_key(row: Row) -> tuple[Any, ...]:
    """The fastest first, then the newest. The cells settle a tie."""
    time_us = row.time_us or row.number("predicted_us") or math.inf
    return _standing(row), time_us, -_seconds(row), sorted(content(row).items()), repr(row.problem)


def newest(rows: Iterable[Row]) -> Row:
    return min(rows, key=lambda row: (-_seconds(row), sort_key(row)))


def is_same(first: Row, second: Row) -> bool:
    return content(first) == content(second) and first.problem == second.problem


def content(row: Row) -> dict[str, str]:
    """What a row says. An empty cell is a missing one, and older tables state no origin."""
    return {name: text for name, text in row.cells.items() if text and name != ORIGIN}


def with_notes(winner: Row, others: Iterable[Row]) -> Row:
    """The winner, with the cells that the others have in the user's own columns.

    A column such as `prod_us` is a time of the row's kernel, so it passes only to the same kernel.
    """
    notes: dict[str, str] = {}
    for row in sorted(others, key=sort_key):
        for name in filter(is_note, row.cells):
            if not name.endswith("_us") or row.candidate == winner.candidate:
                notes[name] = notes.get(name) or winner[name] or row[name]
    return winner.with_cells(notes) if notes else winner


def measured_at(row: Row) -> float:
    """Seconds since 1970, or 0 for a row without a date.

    Raises:
        TuneError: The date cannot be read, or could be either of two days.
    """
    try:
        return _timestamp(row["date"])
    except ValueError:
        raise TuneError(
            f"{row.place}: date is '{row['date'][:80]}'; write it as 2026-08-22 or "
            "2026-08-22T14:30:00Z"
        ) from None


# What a race changes


class Change(StrEnum):
    """What a run did about a shape."""

    ADDED = "added"
    REPLACED = "replaced"
    REFRESHED = "refreshed"
    """The same kernel, with new figures."""
    KEPT = "kept"
    UNTIMED = "not timed"
    """The table's kernel could not be timed, so its row stays."""
    PREDICTED = "predicted"
    RESUMED = "resumed"
    """Finished by an interrupted run of the same command."""
    FAILED = "failed"
    LEFT = "left"
    """The budget ran out first."""


class Incumbents(NamedTuple):
    """The rows that a table holds for a shape."""

    main: Row | None = None
    spare: Row | None = None

    @classmethod
    def among(cls, rows: Sequence[Row]) -> "Incumbents":
        tagged = ([row for row in rows if row[TAG] == tag] for tag in ("", SPARE))
        return cls(*(best_of(found) if found else None for found in tagged))

    @property
    def candidates(self) -> list[Candidate]:
        return [row.candidate for row in self if row]

    @property
    def served(self) -> Row | None:
        """The one that dispatch runs on this machine."""
        return next((row for row in self if row and is_dispatchable(row)), None)


@dataclass(frozen=True)
class Challenge:
    """What a race found out about one table's row for a shape."""

    winner: Row | None
    displaced: frozenset[Candidate] = frozenset()
    """The incumbents that lost to the winner by more than noise, or were shown to be bad."""
    foreign: frozenset[Candidate] = frozenset()
    """The incumbents that dispatch cannot run on the machine that raced."""


@dataclass(frozen=True)
class Decision:
    """The rows that a race removes from a table and adds to it."""

    change: Change
    row: Row | None = None
    """The row that stands, with the race's figures even where the table keeps its own."""
    previous: Row | None = None
    removed: Sequence[Row] = ()
    added: Sequence[Row] = ()


def decide(rows: Sequence[Row], challenge: Challenge) -> Decision:
    """What a race changes in a table, given the shape's rows as they are under the table's lock."""
    winner, (main, spare) = challenge.winner, Incumbents.among(rows)
    if winner is None:
        bad = [row for row in rows if row.candidate in challenge.displaced]
        return Decision(Change.FAILED, previous=main, removed=bad)

    replaceable = {winner.candidate, *challenge.displaced}

    def gives_way(row: Row | None) -> bool:
        return not row or bool(row_error(row)) or row.candidate in replaceable

    previous, tags = main, [""]
    if main and not gives_way(main):
        if main.candidate not in challenge.foreign:
            return Decision(Change.UNTIMED, main, main)
        if not gives_way(spare):
            return Decision(Change.UNTIMED, spare, spare)
        previous, tags, winner = spare, [SPARE], winner.with_cells({TAG: SPARE})
    elif gives_way(spare):
        tags.append(SPARE)
    old = [row for row in rows if row[TAG] in tags]
    if previous is None:
        change = Change.ADDED
    elif previous.candidate != winner.candidate:
        change = Change.REPLACED
    elif len(old) > 1 or is_stale(previous, winner):
        change = Change.REFRESHED
    else:
        return Decision(Change.KEPT, winner, previous)
    lineage = [_short_hash(row.candidate) for row in old if row.candidate != winner.candidate]
    lineage += [name for row in old for name in row[REPLACES].split()]
    winner = winner.with_cells({REPLACES: " ".join(list(dict.fromkeys(lineage))[:MAX_REPLACED])})
    return Decision(change, winner, previous, old, [with_notes(winner, old)])


def is_stale(previous: Row, row: Row) -> bool:
    """Whether a new timing of the same kernel says something that the old row does not."""
    if previous.problem != row.problem or row_error(previous):
        return True
    if any(previous[name] != row[name] for name in ("build", "driver", "card", "libraries")):
        return True
    if row["aiter_version"] not in ("", previous["aiter_version"]):
        return True
    if row["baseline_us"] and not _gain(previous, "baseline_us"):
        return True
    if not math.isclose(previous.time_us or 0, row.time_us or 0, rel_tol=TIME_DRIFT):
        return True
    return any(
        abs(_gain(previous, name) / _gain(row, name) - 1) > GAIN_DRIFT
        for name in RIVAL_COLUMNS
        if row[name]
    )


class Need(StrEnum):
    """Why a shape has to be timed."""

    MISSING = "no usable row"
    IMPORTED = "imported, and never timed here"
    DRIVER = "the driver changed"
    TOOLCHAIN = "the compiler or CK changed"
    SOURCE = "the kernel's source changed"
    RIVAL = "not raced against AITER"
    RIVAL_CHANGED = "AITER changed"
    ASKED = "asked for"


def need_of(row: Row | None, card: Card) -> Need | None:
    """Why the row's time may not describe what would run on the card. None if it is current.

    A card without a driver stands for one that is not at hand, and any driver will do.
    """
    device = card.device
    if row is None or row_error(row) or registry.objection(row.problem, device, row.candidate):
        return Need.MISSING
    if row.is_imported:
        return Need.IMPORTED
    if card.driver and (
        row["driver"] != card.driver or row["libraries"] not in ("", card.libraries)
    ):
        return Need.DRIVER
    family = registry.family_of(row.problem, device, row.candidate)
    recipes = family.recipes(row.problem, device, row.candidate)
    if recipes and row["toolchain"] != recipes[0].toolchain():
        return Need.TOOLCHAIN
    return Need.SOURCE if recipes and row["build"] != recipes_id(recipes) else None


def need_of_rival(row: Row, aiter_version: str) -> Need | None:
    """Why the row does not say how it compares with this AITER, if it does not."""
    if not row["aiter_us"]:
        return Need.RIVAL
    return Need.RIVAL_CHANGED if row["aiter_version"] != aiter_version else None


def _standing(row: Row) -> tuple[bool, bool, bool]:
    return bool(accuracy_error(row)), bool(time_error(row)), not _seconds(row)


def _gain(row: Row, column: str) -> float:
    """Another kernel's time over the row's. 0 if either is no measurement."""
    gain = (row.number(column) or 0) / (row.time_us or math.inf)
    return gain if 0 < gain < math.inf else 0


def _short_hash(candidate: Candidate) -> str:
    """It starts with a letter, so that no spreadsheet takes it for a number."""
    return f"k{zlib.crc32(str(candidate).encode()):08x}"


def _seconds(row: Row) -> float:
    """A date that cannot be read counts as none here. Merge and check report it."""
    try:
        return _timestamp(row["date"])
    except ValueError:
        return 0


@functools.lru_cache(maxsize=4096)
def _timestamp(text: str) -> float:
    """ISO 8601, or what a spreadsheet makes of it."""
    if not text:
        return 0
    match = re.fullmatch(r"(\d+)([-./])(\d+)\2(\d+)(?:[T ]+(\d+)(:.*?)\s*([AP]M)?)?", text.upper())
    if not match:
        raise ValueError(text)
    first, mark, second, last, hour, rest, half = match.groups()
    if len(first) == 4:
        year, month, day = first, second, last
    elif mark == "." or int(first) > 12:
        day, month, year = first, second, last
    elif half or int(second) > 12 or int(first) == int(second):
        month, day, year = first, second, last
    else:
        raise ValueError(text)
    hours = int(hour) % 12 + 12 * (half == "PM") if half else int(hour or 0)
    clock = f"{hours:02}{rest or ':00'}".replace("Z", "+00:00")
    moment = datetime.datetime.fromisoformat(f"{year}-{month:0>2}-{day:0>2}T{clock}")
    return moment.replace(tzinfo=moment.tzinfo or datetime.timezone.utc).timestamp()


@functools.cache
def _rates(gfx: str, cu_num: int, card: str, dtype: str) -> tuple[float, float, int] | None:
    if gfx not in ARCHITECTURES or dtype not in ARCHITECTURES[gfx].flops_per_clock:
        return None
    device = describe(gfx, cu_num, card)
    return device.flops_per_us(dtype), device.bytes_per_us, device.last_cache_bytes


@functools.lru_cache(maxsize=4096)
def _share(text: str) -> float:
    """`0.023` or `2.3%`. A cell that holds no number says nothing against its row."""
    try:
        return float(text.removesuffix("%")) / (100 if text.endswith("%") else 1)
    except ValueError:
        return 0
