"""Reads and writes the `date` column, including the forms in which spreadsheets save it."""

import datetime
import functools
import re
from collections.abc import Iterable

from tuner.errors import TuneError
from tuner.tables.row import Row


def seconds(row: Row) -> float:
    """Returns the row's date in seconds since 1970, or 0 if it has none that can be read."""
    try:
        return _timestamp(row["date"])
    except ValueError:
        return 0


def require_readable(row: Row) -> None:
    """Raises `TuneError` if the row's date cannot be read, or could be either of two days."""
    try:
        _timestamp(row["date"])
    except ValueError:
        raise TuneError(
            f"date is '{row['date'][:80]}'",
            code="bad date",
            place=row.place,
            remedy="write it as 2026-08-22 or 2026-08-22T14:30:00Z",
        ) from None


def date_after(rows: Iterable[Row]) -> str:
    """Returns the present time, or a second after the newest row if that is later.

    A merge keeps the newest record of each kernel. A new record must therefore be dated after the
    old ones, even if they come from a node whose clock is ahead.
    """
    utc = datetime.timezone.utc
    earliest = max(map(seconds, rows), default=0) + 1
    moment = max(datetime.datetime.now(utc), datetime.datetime.fromtimestamp(earliest, utc))
    return moment.strftime("%Y-%m-%dT%H:%M:%SZ")


@functools.lru_cache(maxsize=4096)
def _timestamp(text: str) -> float:
    """Parses a date in ISO 8601, or in a spreadsheet's local format, into seconds since 1970."""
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
