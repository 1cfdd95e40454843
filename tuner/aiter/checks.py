"""Finds the faults in a table in AITER's format that come from the way in which AITER reads it.

Examples are a row that AITER's lookup never reaches, and a `kernelId` that belongs to another
kernel. `tabletools/check.py` calls this module for `tune check`, and itself finds the faults that
any table can have. A `Format` describes one of AITER's tables, such as that for rowwise GEMMs.
"""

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

# Maps each message to the substrings of a CSV file that show the fault.
_STRAY_WHITESPACE = {
    "space around a value, which AITER does not trim": ("\t", " ,", ", ", " \n", "\n "),
    "blank line": ("\n\n",),
}


def check(by_format: Mapping[Format, list[Row]], install: Install | None) -> Iterator[Finding]:
    """Yields the faults in AITER's tables.

    Without `install` there is no kernel list, so each `kernelId` is checked against the other rows.
    """
    for format, rows in by_format.items():
        if format is formats.MOE:
            yield from _moe_faults(rows, install.capabilities if install else Capabilities())
        elif format.ck_prefix:  # the table has CK kernels
            yield from _wrong_kernel_ids(format, rows, install)
        if format is formats.ROWWISE:
            yield from shared_slots(rows)
        yield from _ignored_values(format, rows, install)


def shared_slots(rows: Sequence[Row]) -> Iterator[Finding]:
    """Finds int8 and fp8 rows of one shape that name different kernels.

    AITER compiles the rowwise table into a C++ map whose key has no type. The two rows share one
    slot of that map, so both types run the kernel of the later row.
    """
    last_rows: dict[object, Row] = {}
    for row in reversed(rows):
        slot = (row.device_key, *row.problem.sizes())
        last = last_rows.setdefault(slot, row)
        if last.problem.dtype != row.problem.dtype and last["kernelName"] != row["kernelName"]:
            message = (
                f"AITER keeps one kernel for int8 and fp8, so this {row.problem.dtype} shape "
                f"runs that of {last.place}"
            )
            yield Finding(row.place, Fault.SHARED_SLOT, message)


def untidy(path: Path) -> Iterator[Finding]:
    """Yields one finding for each kind of stray space or line in a file."""
    text = read_text(path)
    for message, substrings in _STRAY_WHITESPACE.items():
        present = [substring for substring in substrings if substring in text]
        if not present:
            continue
        first_offset = min(text.index(substring) for substring in present)
        # A substring that starts with a newline shows a fault on the line after that newline.
        line = text.count("\n", 0, first_offset + 1) + 1
        any_present = "|".join(map(re.escape, present))
        count = len(re.findall(any_present, text))
        yield Finding(f"{path}:{line}", Fault.UNTIDY, f"{message} ({count:,} in this file)")
    if text and not text.endswith("\n"):
        line = text.count("\n") + 1
        yield Finding(
            f"{path}:{line}",
            Fault.UNTIDY,
            "no final newline, so an appended row would join the last line",
        )


def _wrong_kernel_ids(
    format: Format, rows: list[Row], install: Install | None
) -> Iterator[Finding]:
    """Finds each `kernelId` that does not belong to the row's `kernelName`.

    The right name for an id comes from AITER's kernel list. Without a list, it is the name that
    most rows give to that id.
    """
    ck_rows = [row for row in rows if row.cells["backend"] == "ck"]
    pairs = [(row["kernelId"], row["kernelName"]) for row in ck_rows]
    list_file = read_lists(install, format) if install else None
    if list_file:
        source = PurePath(list_file.name).name
        name_by_id = {str(number): name for number, name in list_file.names(format).items()}
    else:
        source = "other rows"
        name_by_id = {}
        for (kernel_id, name), _count in Counter(pairs).most_common():
            name_by_id.setdefault(kernel_id, name)
    for row, (kernel_id, name) in zip(ck_rows, pairs, strict=True):
        if kernel_id not in name_by_id:
            yield Finding(row.place, Fault.WRONG_ID, f"{source} has no kernel '{kernel_id[:80]}'")
        elif kernel_id and name_by_id[kernel_id] != name:
            message = f"in {source}, kernel {kernel_id[:80]} is {name_by_id[kernel_id]}"
            yield Finding(row.place, Fault.WRONG_ID, message)


def _ignored_values(format: Format, rows: list[Row], install: Install | None) -> Iterator[Finding]:
    """Finds rows with the wrong fp8 encoding for their GPU, or a split of K that AITER ignores.

    The table's reader has put a wrong encoding, such as `float8_e4m3fn` on gfx942, into the cell
    `aiter_fp8`. It has turned AITER's `splitK` into our count `split_k`. If that lost the number,
    as in a table whose kernels never split, the number is in `aiter_splitK`.
    """
    applies_split = install.honours_split(format) if install else format.split is not Split.IGNORED
    for row in rows:
        if "aiter_fp8" in row.cells:
            message = f"{row.gfx} does not use {row['aiter_fp8']}, so no call has this key"
            yield Finding(row.place, Fault.UNREACHABLE, message)
        if applies_split or row["backend"] not in ("ck", "cktile"):
            continue
        if row["aiter_splitK"] or row["split_k"] != "1":
            yield Finding(row.place, Fault.IGNORED_SPLIT, f"{format.name} never splits K")


def _moe_faults(rows: list[Row], capabilities: Capabilities) -> Iterator[Finding]:
    """Finds the MoE rows that AITER's lookup never reaches, or whose CK stages it cannot run.

    `capabilities` describes how this release of AITER looks a row up.
    """
    first_rows: dict[object, Row] = {}
    for row in rows:
        problem = row.problem
        assert isinstance(problem, Moe)
        tried = formats.sizes_tried(
            formats.MOE.order,
            problem.tokens,
            looks_up_large_token_counts=capabilities.looks_up_large_token_counts,
        )
        # A row is unreachable if even a call of its own size does not look that size up. Only
        # powers of two are reported here, because `tabletools.check` reports the other sizes.
        is_power_of_two = problem.tokens == next_power_of_two(problem.tokens)
        if is_power_of_two and problem.tokens not in tried:
            message = f"AITER asks for token={tried[0]}, never {problem.tokens}"
            yield Finding(row.place, Fault.UNREACHABLE, message)
        # If AITER ignores the activation, rows that differ only in that column share one key, and
        # the first row wins. A row with a `_tag` is not looked up, so it hides no other row.
        if capabilities.ignores_activation and not row[TAG]:
            key_without_activation = (row.device_key, replace(problem, activation=""))
            earlier = first_rows.setdefault(key_without_activation, row)
            if earlier.problem != problem:
                message = f"AITER ignores act_type and takes {earlier.place}, which comes first"
                yield Finding(row.place, Fault.UNREACHABLE, message)
        if cause := _why_ck_stage_cannot_run(row, problem):
            yield Finding(row.place, Fault.INVALID_KERNEL, cause)


def _why_ck_stage_cannot_run(row: Row, problem: Moe) -> str | None:
    """Returns why AITER cannot run the CK kernel of one of the layer's two GEMMs, or None."""
    for stage in row["kernelName"].split(STAGE_JOINER):
        if not format_of_kernel(stage):  # the stage is not a CK kernel
            continue
        # A `TypeCast` kernel applies no scales, so AITER generates it only for unscaled layers. On
        # gfx950, however, AITER's list gives that name to its 8-bit kernels too.
        if "_TypeCast" in stage and problem.scale != "none" and row.gfx != "gfx950":
            return f"AITER generates no TypeCast kernel for {problem.weight_dtype}"
        tile = moe_fields(stage)
        if tile and row.number("block_m") not in (None, tile["MPerBlock"]):
            return f"block_m is {row['block_m']}, and the tile has {tile['MPerBlock']} rows"
    return None
