"""Parses single values as people type them, in a flag or in a cell of a CSV file.

Each parser raises `ValueError` with a message that says what to write instead, and `read` turns
that into a `TuneError` for the user. The module also has small helpers that round and print counts.
"""

import contextlib
import enum
import re
from collections.abc import Callable, Mapping
from typing import TypeVar

from tuner.errors import TuneError

T = TypeVar("T")

MAX_SIZE = 2**31 - 1  # kernels index with 32-bit integers

# A spreadsheet may write 4096 as 4096.0 or 4096,00.
_WHOLE = re.compile(r"\+?(\d{1,20})([.,]0{1,2})?")
# Digits in groups of three, such as 4,096 or 4_096 or 4 096.
_GROUPED = re.compile(r"[1-9]\d{0,2}([,_' \u00a0\u202f]\d{3}){1,5}")
# Text such as 7,168, which could be one number or a list of two.
_ONE_COMMA = re.compile(r"([1-9]\d{0,2}),(\d{3})")
# Scientific notation is accepted only if it shows every digit: 4.096E+03, but not 4.10E+03. The
# three alternatives allow exponents up to 1, 2 and 3, as in 4e1, 1.28e2 and 4.096e3.
_SCIENTIFIC = re.compile(r"\d(\.\d)?e\+?0?[01]|\d\.\d\de\+?0?[0-2]|\d\.\d{3,9}e\+?0?[0-3]", re.I)
# Hours, minutes and seconds, each optional, such as 1h30m. A bare number is seconds.
_DURATION = re.compile(r"(?:(\d+\.?\d*)h)?(?:(\d+\.?\d*)m(?:in)?)?(?:(\d+\.?\d*)s?)?")
_TRUE_WORDS = ("1", "1.0", "true", "yes", "y")
_FALSE_WORDS = ("0", "0.0", "false", "no", "n")


class StrEnum(str, enum.Enum):
    """Replaces `enum.StrEnum`, which Python 3.10 lacks. Its members print as their values."""

    def __str__(self) -> str:
        return str.__str__(self)


def read(parse: Callable[[str], T], text: str, subject: str) -> T:
    """Parses `text`, and turns a failure into a `TuneError` that names `subject` and the text."""
    try:
        return parse(text)
    except ValueError as error:
        raise TuneError(f"{subject} is {text[:80]!r}; {error}") from None


def size(text: str) -> int:
    """Parses a positive whole number, such as `4096`, `4,096`, `4096.0` or `4.096e3`."""
    text = text.strip()
    if whole := _WHOLE.fullmatch(text):
        value = int(whole[1])
    elif _GROUPED.fullmatch(text):
        value = int(re.sub(r"\D", "", text))
    elif _SCIENTIFIC.fullmatch(text) and float(text).is_integer():
        value = int(float(text))
    else:
        value = 0  # not a number, so the range check refuses it
    if not 1 <= value <= MAX_SIZE:
        raise ValueError(f"use a whole number from 1 to {MAX_SIZE}, in plain digits")
    return value


def count(text: str) -> int:
    """Parses a whole number as `size` does, but also accepts 0."""
    return 0 if re.fullmatch(r"0+([.,]0*)?", text.strip()) else size(text)


def items(text: str) -> list[str]:
    """Splits a list of sizes at its commas.

    A comma can also mark thousands. `4,096` is one size and `1,128` is two, while `7,168` could be
    either and is refused.
    """
    if pair := _ONE_COMMA.fullmatch(text.strip()):
        first, second = pair.groups()
        if second.startswith("0"):  # no size is written as 096, so "4,096" is one size
            return [first + second]
        # "7,168" is refused, because it was probably meant as one size: 7168 is a multiple of 64,
        # and 168 is not a power of two, as the end of a list usually is. Unless both of those hold,
        # the text is read as a list.
        is_multiple_of_64 = int(first + second) % 64 == 0
        ends_in_power_of_two = int(second).bit_count() == 1
        if is_multiple_of_64 and not ends_in_power_of_two:
            raise ValueError(f"write {first}{second} for one size, or '{first}, {second}' for two")
    elif re.search(r"\d,0\d\d\b", text):  # a thousands comma inside a list, as in "16,4,096"
        raise ValueError("commas separate the sizes of a list, so write each in plain digits")
    return [item.strip() for item in text.split(",")]


def non_negative(text: str) -> float:
    """Parses a number that is not negative and that fits in single precision."""
    with contextlib.suppress(ValueError):
        value = float(text.replace(",", "."))
        if 0 <= value < 1e38:
            return value
    raise ValueError("use a number that is not negative, such as 1e-6")


def boolean(text: str) -> bool:
    """Parses 1, true or yes as True, and 0, false or no as False."""
    word = text.strip().lower()
    if word not in _TRUE_WORDS and word not in _FALSE_WORDS:
        raise ValueError("use 1 or 0 (or true or false)")
    return word in _TRUE_WORDS


def one_of(*names: str, aliases: Mapping[str, str] | None = None) -> Callable[[str], str]:
    """Returns a parser that accepts the names, and the aliases of those names, in any case."""
    spellings = {name: name for name in names}
    spellings |= {alias: name for alias, name in (aliases or {}).items() if name in names}

    def parse(text: str) -> str:
        try:
            return spellings[text.strip().lower()]
        except KeyError:
            raise ValueError(f"use one of {', '.join(names)}") from None

    return parse


def duration_s(text: str) -> float:
    """Parses a duration of up to a year, such as `90`, `30m` or `1h30m`, into seconds."""
    match = _DURATION.fullmatch(text.replace(" ", "").lower())
    if match:
        hours, minutes, seconds = (float(part or 0) for part in match.groups())
        total_s = hours * 3600 + minutes * 60 + seconds
        if 0 < total_s <= 365 * 86400:
            return total_s
    raise ValueError("use a time such as 90s, 30m or 1h30m")


def next_power_of_two(value: int) -> int:
    """Returns the smallest power of two that is at least `value`."""
    return 1 << (value - 1).bit_length()


def round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple


def share(text: str) -> float:
    """Parses a percentage, so `3%` and `3` both give 0.03. `0.03` is ambiguous, and is refused."""
    match = re.fullmatch(r"(\d{1,4}(?:[.,]\d+)?) ?(%?)", text.strip())
    if match:
        number = float(match[1].replace(",", "."))
        has_percent_sign = bool(match[2])
        is_ambiguous = 0 < number < 1 and not has_percent_sign
        if not is_ambiguous:
            return number / 100
    raise ValueError("use a percentage with its sign, such as 3%")


def counted(number: int, noun: str, plural: str = "") -> str:
    """Returns text such as `1 row` or `1,024 rows`. Pass `plural` if it is not `noun` plus s."""
    if number == 1:
        return f"1 {noun}"
    return f"{number:,} {plural or noun + 's'}"
