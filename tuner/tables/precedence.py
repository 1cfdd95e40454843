"""Which rows can be believed, and which of several rows for one shape wins."""

import datetime
import enum
import functools
from collections.abc import Iterable
from typing import Any, NamedTuple

from tuner.devices import ARCHITECTURES, CARDS, describe
from tuner.errors import TuneError
from tuner.ops.moe import Moe
from tuner.tables.row import Identity, Row

# AITER accepts a GEMM with 5% of its elements off, and a MoE stage with 10%. Our own `error`
# is a norm, which the checker holds well under this.
ERROR_LIMITS = {"errRatio": 0.05, "err1": 0.1, "err2": 0.1, "error": 0.1}
# A card can boost past its datasheet's clock.
ROOFLINE_MARGIN = 0.85


class FlawKind(enum.StrEnum):
    BAD_TIME = "bad time"
    IMPOSSIBLE_TIME = "impossible time"
    LARGE_ERROR = "large error"


class Flaw(NamedTuple):
    kind: FlawKind
    message: str


def flaw(row: Row) -> Flaw | None:
    """Why a measured row cannot be believed, if it cannot."""
    return time_flaw(row) or error_flaw(row)


def time_flaw(row: Row) -> Flaw | None:
    time_us = row.time_us
    if time_us is None:
        return Flaw(FlawKind.BAD_TIME, f"us is '{row['us'][:80]}', which is no measurement")
    if time_us < ROOFLINE_MARGIN * (least_us := least_time_us(row)):
        message = f"{time_us:g} us is under the {least_us:.1f} us that the roofline allows"
        return Flaw(FlawKind.IMPOSSIBLE_TIME, message)
    return None


def error_flaw(row: Row, limits: dict[str, float] = ERROR_LIMITS) -> Flaw | None:
    cells = row.cells
    for column, limit in limits.items():
        if column in cells and not _share(cells[column]) <= limit:  # NaN fails too
            message = f"{column} is {cells[column][:80]}, over the limit of {limit:.0%}"
            return Flaw(FlawKind.LARGE_ERROR, message)
    return None


def trusted_us(row: Row) -> float | None:
    return None if flaw(row) else row.time_us


def least_time_us(row: Row) -> float:
    """The roofline with a warm cache, which other tuners time with. 0 for an unknown GPU."""
    problem = row.problem
    rates = _rates(row.gfx, row.cu_num, row.cells.get("card", ""), problem.dtype)
    if rates is None:
        return 0
    flops_per_us, bytes_per_us, cache_bytes = rates
    # Skewed routing leaves any number of experts unread.
    traffic_bytes = 0 if type(problem) is Moe else problem.traffic_bytes
    return max(problem.flops / flops_per_us, (traffic_bytes - cache_bytes) / bytes_per_us)


@functools.cache
def card_name(text: str) -> str:
    """`MI300X` for `AMD Instinct MI300X`."""
    name = text.strip().upper()
    return next((device.card for device in CARDS.values() if device.card in name), name)


def standing(row: Row) -> tuple[Any, ...]:
    """The lowest wins: a believable row, then the newest, then the fastest.

    The cells settle a tie, so that the order of the inputs never does.
    """
    found = flaw(row)
    time_us = None if found else row.time_us or row.number("predicted_us")
    return (
        bool(error_flaw(row)),
        bool(found),
        -measured_at(row),
        time_us or 0,
        sorted(item for item in row.record().items() if item[1]),
    )


def best_rows(rows: Iterable[Row]) -> dict[Identity, Row]:
    best: dict[Identity, Row] = {}
    for row in rows:
        held = best.setdefault(identity := row.identity, row)
        if held is not row:
            best[identity] = min(held, row, key=standing)
    return best


def measured_at(row: Row) -> float:
    """Seconds since 1970, or 0 for a row without a date."""
    if not row["date"]:
        return 0
    try:
        moment = datetime.datetime.fromisoformat(row["date"].replace("/", "-"))
    except ValueError:
        raise TuneError(
            f"{row.place}: date is '{row['date'][:80]}'; write it as 2026-08-22 or "
            "2026-08-22T14:30:00Z"
        ) from None
    return moment.replace(tzinfo=moment.tzinfo or datetime.UTC).timestamp()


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
