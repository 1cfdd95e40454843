"""Which rows can be believed, and which of several rows for one shape wins."""

import datetime
import functools
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from tuner.devices import ARCHITECTURES, CARDS, describe
from tuner.errors import TuneError
from tuner.ops.moe import Moe
from tuner.tables.row import Identity, Row
from tuner.values import StrEnum

# AITER accepts a GEMM with 5% of its elements off, and a MoE stage with 10%. Our own `error`
# is a norm, which the checker holds under this even for an MXFP4 layer.
ERROR_LIMITS = {"errRatio": 0.05, "err1": 0.1, "err2": 0.1, "error": 0.25}
# A card can boost past its datasheet's clock.
ROOFLINE_MARGIN = 0.85


class FlawKind(StrEnum):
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
    if time_us < ROOFLINE_MARGIN * (least_us := min_time_us(row)):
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
        return 2 * pairs * problem.expert_elements / flops_per_us
    return max(problem.flops / flops_per_us, (problem.traffic_bytes - cache_bytes) / bytes_per_us)


@functools.cache
def card_name(text: str) -> str:
    """`MI300X` for `AMD Instinct MI300X`."""
    name = text.strip().upper()
    return next((device.card for device in CARDS.values() if device.card in name), name)


class Standing(NamedTuple):
    """The lowest wins: a believable row, then the newest, then the fastest."""

    is_inaccurate: bool
    has_bad_time: bool
    age_s: float
    time_us: float


def standing(row: Row) -> Standing:
    has_bad_time = bool(time_flaw(row))
    time_us = (row.number("predicted_us") or math.inf) if has_bad_time else row.time_us
    return Standing(bool(error_flaw(row)), has_bad_time, -measured_at(row), time_us or 0)


def best_of(rows: Sequence[Row]) -> Row:
    """The cells settle a tie, so that the order of the rows never does. Of equals, the first."""
    if all(is_same(row, rows[0]) for row in rows[1:]):
        return rows[0]
    return min(
        rows, key=lambda row: (standing(row), sorted(content(row).items()), repr(row.problem))
    )


def is_same(first: Row, second: Row) -> bool:
    return content(first) == content(second) and first.problem == second.problem


def content(row: Row) -> dict[str, str]:
    """An empty cell and a missing column say the same."""
    return {name: text for name, text in row.cells.items() if text}


def best_rows(rows: Iterable[Row]) -> dict[Identity, Row]:
    best: dict[Identity, Row] = {}
    for row in rows:
        held = best.setdefault(identity := row.identity, row)
        if held is not row:
            best[identity] = best_of([held, row])
    return best


def measured_at(row: Row) -> float:
    """Seconds since 1970, or 0 for a row without a date."""
    if not row["date"]:
        return 0
    try:
        moment = datetime.datetime.fromisoformat(
            row["date"].replace("/", "-").replace("Z", "+00:00")
        )
    except ValueError:
        raise TuneError(
            f"{row.place}: date is '{row['date'][:80]}'; write it as 2026-08-22 or "
            "2026-08-22T14:30:00Z"
        ) from None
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
