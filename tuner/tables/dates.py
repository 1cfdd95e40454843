"""Reads and writes the `date` column of a table, which decides which of two results is newer.

`tune` writes `2026-08-22T14:30:00Z`. A spreadsheet may save that as `22.08.2026 14:30` or as
`8/22/2026 2:30 PM`, so those forms are read too. A date without a time zone is taken as UTC.
"""

import datetime
import functools
import re
from collections.abc import Iterable

from tuner.errors import TuneError
from tuner.tables.row import Row

# Three numbers with the same separator, then an optional time such as `T14:30:00Z` or ` 2:30 PM`.
_DATE = re.compile(
    r"(?P<first>\d+)(?P<separator>[-./])(?P<second>\d+)(?P=separator)(?P<third>\d+)"
    r"(?:[T ]+(?P<hour>\d+)(?P<after_hour>:.*?)\s*(?P<am_pm>[AP]M)?)?"
)


def seconds(row: Row) -> float:
    """Returns the row's date in seconds since 1970, or 0 if it has none that can be read."""
    try:
        return _timestamp(row["date"])
    except ValueError:
        return 0


def require_readable(row: Row) -> None:
    """Raises `TuneError` if the row's date cannot be read, or is ambiguous, as `1/2/2027` is."""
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
    existing `rows`, even if a node whose clock is ahead wrote those rows.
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
    match = _DATE.fullmatch(text.upper())
    if not match:
        raise ValueError(text)
    first, second, third, am_pm = match.group("first", "second", "third", "am_pm")
    if len(first) == 4:  # 2026-08-22
        year, month, day = first, second, third
    elif match["separator"] == "." or int(first) > 12:  # 05.08.2026 or 22/08/2026
        day, month, year = first, second, third
    elif am_pm or int(second) > 12 or int(first) == int(second):  # 8/5/2026 2:30 PM or 8/22/2026
        month, day, year = first, second, third
    else:  # 8/5/2026 could be in August or in May
        raise ValueError(text)
    hour = int(match["hour"] or 0)
    if am_pm:
        hour %= 12
        if am_pm == "PM":
            hour += 12
    after_hour = match["after_hour"] or ":00"  # minutes, seconds and time zone
    clock = f"{hour:02}{after_hour}".replace("Z", "+00:00")
    moment = datetime.datetime.fromisoformat(f"{year}-{month:0>2}-{day:0>2}T{clock}")
    return moment.replace(tzinfo=moment.tzinfo or datetime.timezone.utc).timestamp()
