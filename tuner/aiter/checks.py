"""Finds the faults of a table that come from the way in which AITER reads and builds it."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path, PurePath

from tuner.aiter import formats
from tuner.aiter.capabilities import Capabilities
from tuner.aiter.formats import Format, Split
from tuner.aiter.install import Install
from tuner.aiter.kernel_lists import read_lists
from tuner.aiter.kernel_names import moe_fields
from tuner.aiter.rows import STAGE_JOINER, format_of_kernel
from tuner.files import read_text
from tuner.ops.moe import Moe
from tuner.tables.findings import Fault, Finding
from tuner.tables.row import TAG, Row
from tuner.values import next_power_of_two

_UNTIDY = {
    "space around a value, which AITER does not trim": ("\t", " ,", ", ", " \n", "\n "),
    "blank line": ("\n\n",),
}


def check(by_format: Mapping[Format, list[Row]], install: Install | None) -> Iterator[Finding]:
    """Yields the faults in AITER's tables.

    Without `install` there is no kernel list, so each `kernelId` is checked against the other rows.
    """
    for format, rows in by_format.items():
        if format is formats.MOE:
            yield from _moe(rows, install.can if install else Capabilities())
        elif format.ck_prefix:
            yield from _ids(format, rows, install)
        if format is formats.ROWWISE:
            yield from shared_slots(rows)
        yield from _ignored_values(format, rows, install)


def shared_slots(rows: Sequence[Row]) -> Iterator[Finding]:
    """Finds int8 and fp8 rows of one shape that name different kernels.

    AITER's rowwise C++ map is not keyed by type, so the last such row serves both.
    """
    last: dict[object, Row] = {}
    for row in reversed(rows):
        sizes = row.problem.sizes()
        later = last.setdefault((row.device_key, *sizes), row)
        if later.problem.dtype != row.problem.dtype and later["kernelName"] != row["kernelName"]:
            message = (
                f"AITER keeps one kernel for int8 and fp8, so this {row.problem.dtype} shape "
                f"runs that of {later.place}"
            )
            yield Finding(row.place, Fault.SHARED_SLOT, message)


def untidy(path: Path) -> Iterator[Finding]:
    """Yields one finding for each kind of stray space or line in a file."""
    text = read_text(path)
    for habit, marks in _UNTIDY.items():
        if present := [mark for mark in marks if mark in text]:
            expression = re.compile("|".join(map(re.escape, present)))
            line = text.count("\n", 0, min(text.index(mark) for mark in present) + 1) + 1
            count = len(expression.findall(text))
            yield Finding(f"{path}:{line}", Fault.UNTIDY, f"{habit} ({count:,} in this file)")
    if text and not text.endswith("\n"):
        line = text.count("\n") + 1
        yield Finding(f"{path}:{line}", Fault.UNTIDY, "no final newline; an appended row joins it")


def _ids(format: Format, rows: list[Row], install: Install | None) -> Iterator[Finding]:
    """Finds each `kernelId` that does not belong to the row's `kernelName`.

    The right name for an id comes from AITER's kernel list. Without a list, it is the name that
    most rows give to that id.
    """
    rows = [row for row in rows if row.cells["backend"] == "ck"]
    pairs = [(row["kernelId"], row["kernelName"]) for row in rows]
    if listed := install and read_lists(install, format):
        names = {str(number): name for number, name in listed.names(format).items()}
        authority = PurePath(listed.name).name
    else:
        names, authority = {}, "other rows"
        for (number, name), _ in Counter(pairs).most_common():
            names.setdefault(number, name)
    for row, (number, name) in zip(rows, pairs, strict=True):
        if number not in names:
            yield Finding(row.place, Fault.WRONG_ID, f"{authority} has no kernel '{number[:80]}'")
        elif names[number] != name and number:
            message = f"in {authority}, kernel {number[:80]} is {names[number]}"
            yield Finding(row.place, Fault.WRONG_ID, message)


def _ignored_values(format: Format, rows: list[Row], install: Install | None) -> Iterator[Finding]:
    """Finds rows with the wrong fp8 encoding for their GPU, or a split that AITER ignores."""
    is_honoured = install.honours_split(format) if install else format.split is not Split.IGNORED
    for row in rows:
        if "aiter_fp8" in row.cells:
            message = f"{row.gfx} does not use {row['aiter_fp8']}, so no call has this key"
            yield Finding(row.place, Fault.UNREACHABLE, message)
        if is_honoured or row["backend"] not in ("ck", "cktile"):
            continue
        if row["aiter_splitK"] or row["split_k"] != "1":
            yield Finding(row.place, Fault.IGNORED_SPLIT, f"{format.name} never splits K")


def _moe(rows: list[Row], can: Capabilities) -> Iterator[Finding]:
    """Finds the MoE rows that AITER's lookup never reaches, or whose CK stages it cannot run."""
    first: dict[object, Row] = {}
    for row in rows:
        problem = row.problem
        assert isinstance(problem, Moe)
        tried = formats.sizes_tried(
            formats.MOE.order, problem.tokens, has_token_tiers=can.has_token_tiers
        )
        # `tabletools.check` already reports a size that is no power of two, in any table.
        if problem.tokens == next_power_of_two(problem.tokens) and problem.tokens not in tried:
            message = f"AITER asks for token={tried[0]}, never {problem.tokens}"
            yield Finding(row.place, Fault.UNREACHABLE, message)
        if can.ignores_activation and not row[TAG]:
            earlier = first.setdefault((row.device_key, replace(problem, activation="")), row)
            if earlier.problem != problem:
                message = f"AITER ignores act_type and takes {earlier.place}, which comes first"
                yield Finding(row.place, Fault.UNREACHABLE, message)
        if cause := _moe_name_fault(row, problem):
            yield Finding(row.place, Fault.INVALID_KERNEL, cause)


def _moe_name_fault(row: Row, problem: Moe) -> str | None:
    for stage in filter(format_of_kernel, row["kernelName"].split(STAGE_JOINER)):
        if "_TypeCast" in stage and problem.scale != "none" and row.gfx != "gfx950":
            return f"AITER generates no TypeCast kernel for {problem.weight_dtype}"
        fields = moe_fields(stage)
        if fields and row.number("block_m") not in (None, fields["MPerBlock"]):
            return f"block_m is {row['block_m']}, and the tile has {fields['MPerBlock']} rows"
    return None
