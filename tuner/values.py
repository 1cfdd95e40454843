"""Parsers for single values as people type them. Each raises ValueError with the remedy."""

import contextlib
import enum
import re
from collections.abc import Callable, Mapping
from typing import TypeVar

from tuner.errors import TuneError

T = TypeVar("T")

MAX_SIZE = 2**31 - 1  # kernels index with 32-bit integers

_WHOLE = re.compile(r"\+?(\d{1,20})([.,]0{1,2})?")
_GROUPED = re.compile(r"[1-9]\d{0,2}([,_' \u00a0\u202f]\d{3}){1,5}")
_ONE_COMMA = re.compile(r"([1-9]\d{0,2}),(\d{3})")
# Only while no digit can have been rounded away.
_SCIENTIFIC = re.compile(r"\d(\.\d)?e\+?0?[01]|\d\.\d\de\+?0?[0-2]|\d\.\d{3,9}e\+?0?[0-3]", re.I)
_DURATION = re.compile(r"(?:(\d+\.?\d*)h)?(?:(\d+\.?\d*)m(?:in)?)?(?:(\d+\.?\d*)s?)?")
_TRUTH = dict.fromkeys(("1", "1.0", "true", "yes", "y"), True) | dict.fromkeys(
    ("0", "0.0", "false", "no", "n"), False
)


class StrEnum(str, enum.Enum):
    """An enum whose members print as their values, which Python 3.10 lacks."""

    def __str__(self) -> str:
        return str.__str__(self)


def read(parse: Callable[[str], T], text: str, subject: str) -> T:
    try:
        return parse(text)
    except ValueError as error:
        raise TuneError(f"{subject} is {text[:80]!r}; {error}") from None


def size(text: str) -> int:
    text = text.strip()
    if whole := _WHOLE.fullmatch(text):
        value = int(whole[1])
    elif _GROUPED.fullmatch(text):
        value = int(re.sub(r"\D", "", text))
    elif _SCIENTIFIC.fullmatch(text) and float(text).is_integer():
        value = int(float(text))
    else:
        value = 0
    if not 1 <= value <= MAX_SIZE:
        raise ValueError(f"use a whole number from 1 to {MAX_SIZE}, in plain digits")
    return value


def items(text: str) -> list[str]:
    """The items of a list of sizes, where a comma may also mark thousands, as in `4,096`."""
    if pair := _ONE_COMMA.fullmatch(text.strip()):
        first, second = pair.groups()
        if second.startswith("0"):
            return [first + second]
        # A list such as 1,128 ends in a power of two, and a size such as 7,168 is a multiple of 64.
        if int(first + second) % 64 == 0 and int(second).bit_count() > 1:
            raise ValueError(f"write {first}{second} for one size, or '{first}, {second}' for two")
    elif re.search(r"\d,0\d\d\b", text):
        raise ValueError("commas separate the sizes of a list, so write each in plain digits")
    return [item.strip() for item in text.split(",")]


def non_negative(text: str) -> float:
    """A number that a kernel takes in single precision."""
    with contextlib.suppress(ValueError):
        if 0 <= (value := float(text.replace(",", "."))) < 1e38:
            return value
    raise ValueError("use a number that is not negative, such as 1e-6")


def boolean(text: str) -> bool:
    try:
        return _TRUTH[text.strip().lower()]
    except KeyError:
        raise ValueError("use 1 or 0 (or true or false)") from None


def one_of(*names: str, aliases: Mapping[str, str] | None = None) -> Callable[[str], str]:
    spellings = {name: name for name in names}
    spellings |= {alias: name for alias, name in (aliases or {}).items() if name in names}

    def parse(text: str) -> str:
        try:
            return spellings[text.strip().lower()]
        except KeyError:
            raise ValueError(f"use one of {', '.join(names)}") from None

    return parse


def duration_s(text: str) -> float:
    match = _DURATION.fullmatch(text.replace(" ", "").lower())
    parts = [float(part or 0) for part in match.groups()] if match else [0.0] * 3
    seconds = parts[0] * 3600 + parts[1] * 60 + parts[2]
    if not 0 < seconds <= 365 * 86400:
        raise ValueError("use a time such as 90s, 30m or 1h30m")
    return seconds


def next_power_of_two(value: int) -> int:
    return 1 << (value - 1).bit_length()


def round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple


def share(text: str) -> float:
    """`3%` and `3` are both 0.03. `0.03` could be either, and is refused."""
    match = re.fullmatch(r"(\d{1,4}(?:[.,]\d+)?) ?(%?)", text.strip())
    number = float(match[1].replace(",", ".")) if match else None
    if not match or number is None or (0 < number < 1 and not match[2]):
        raise ValueError("use a percentage with its sign, such as 3%")
    return number / 100
