"""Implements `tune lookup`, which says which table row a consumer would use for a shape, and why.

A consumer is a program that reads tables, such as dispatch or AITER. If no measured row covers the
shape, the explanation lists the tuned sizes of the shape's series (the shapes that differ from it
only in one size, such as M). If the series has no rows at all, it points to similar series.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from tuner import values
from tuner.consumers.base import Consumer
from tuner.devices import Device
from tuner.ops.problem import Problem
from tuner.tables.answer import Answer, first_usable
from tuner.tables.store import Tables

MAX_SIZES_SHOWN = 18
# A tuned N or K within this share of the wanted one is shown as a near miss. Fusing a small
# projection into a large one changes a size by about this much at most.
NEAR_SHARE = 0.1


@dataclass(frozen=True)
class Explanation:
    """How one consumer's lookup treats one shape."""

    problem: Problem
    device: Device
    answer: Answer | None
    """The kernel that the consumer would run, or None if no kernel can run the shape."""
    remark: str
    """Where the consumer looks, or why it reads no table for such a shape."""
    passed_over: list[Answer]
    """The kernels that the lookup skipped before it reached `answer`."""
    tuned_sizes: list[int]
    """The sizes, such as the values of M, at which the shape's series has a row."""
    elsewhere: list[str]
    """The other devices that have rows of this series. Lookup never uses those rows here."""
    near: list[str]
    """How similar tuned series differ from this series, as in `N=2112`. See `near_series`."""

    def document(self) -> dict[str, Any]:
        """Returns the explanation as a value for JSON."""
        return {
            "op": self.problem.op,
            "device": self.device.folder,
            "shape": self.problem.fields(),
            **(_answer_document(self.answer) if self.answer else {"tier": None}),
            "passed_over": [_answer_document(answer) for answer in self.passed_over],
            "tuned_sizes": self.tuned_sizes,
            "other_devices": self.elsewhere,
            "near": self.near,
        }

    def __str__(self) -> str:
        answer = self.answer
        lines = [f"{self.problem} on {self.device.folder}"]
        if self.remark:
            lines.append(self.remark)
        for other in self.passed_over:
            place = other.row.place if other.row else other.candidate
            lines.append(f"skipped {place}: {other.reason}")
        if not answer:
            lines.append("no row or default can run this shape")
        else:
            lines += [f"tier: {answer.tier} ({answer.tier.meaning})", f"kernel: {answer.candidate}"]
            if row := answer.row:
                time = f", {row['us']} us" if row.time_us else ""
                card = f" on {row.card}" if row.card else ""
                size = f"{row.problem.axis}={row.problem.size}"
                lines.append(f"row: {size}{time}{card}, at {row.place}")
        if not (answer and answer.tier.is_measured):
            lines.append(f"tuned {self.problem.axis}: {abridged(self.tuned_sizes) or 'none'}")
            lines += hints(self.device, self.elsewhere, self.near)
        return "\n  ".join(lines)


def explain(consumer: Consumer, tables: Tables, problem: Problem, device: Device) -> Explanation:
    """Looks one shape up as the consumer would. Nothing is built."""
    why_no_table = consumer.why_no_table(problem, device)
    choices = () if why_no_table else consumer.choices(tables, problem, device)
    answer, passed_over = first_usable(choices)
    rows = tables.series(consumer.lookup_shape(problem, device), device, consumer.name).rows
    sizes = sorted({row.problem.size for row in rows})
    elsewhere, near = [], []
    uses_a_row = answer and answer.row
    if not sizes and not uses_a_row:
        elsewhere = consumer.other_devices(tables, problem, device)
        near = near_series(consumer, tables, problem, device)
    remark = str(why_no_table or consumer.describe_lookup(problem, device))
    return Explanation(problem, device, answer, remark, passed_over, sizes, elsewhere, near)


def near_series(consumer: Consumer, tables: Tables, problem: Problem, device: Device) -> list[str]:
    """Finds the tuned series that differ from `problem` in just one column, and says how.

    If the problem has N = 2176 and the same layer was tuned with N = 2112, the result is
    `["N=2112"]`. Such a near miss happens when a server fuses projections that were tuned
    separately. A size counts as near only if it is within `NEAR_SHARE` of the problem's size.
    """
    problem = consumer.lookup_shape(problem, device)
    series_columns = [
        column for column in problem.columns() if column.in_key and column.name != problem.axis
    ]
    wanted_cells = problem.series
    near = []
    for other in tables.examples(device.key, consumer.name):  # one problem for each tuned series
        if other.op != problem.op:
            continue
        differences = []
        for column, wanted, tuned in zip(series_columns, wanted_cells, other.series, strict=True):
            if wanted != tuned:
                differences.append((column, wanted, tuned))
        if len(differences) != 1:
            continue
        column, wanted, tuned = differences[0]
        are_sizes = column.parse is values.size and wanted and tuned
        if not are_sizes or abs(int(tuned) / int(wanted) - 1) < NEAR_SHARE:
            near.append(f"{column.name}={tuned}")
    return near


def hints(device: Device, elsewhere: Sequence[str], near: Sequence[str]) -> list[str]:
    """Returns lines that suggest why a series has no row on this device."""
    lines = []
    if elsewhere:
        verb = "has" if len(elsewhere) == 1 else "have"
        lines.append(f"no rows for {device.folder}; {', '.join(elsewhere)} {verb} some")
    if near:
        lines.append(f"rows exist with {' or '.join(near)} instead")
    return lines


def abridged(sizes: Sequence[int]) -> str:
    """Lists the sizes, or gives only their count and range if they are many."""
    if len(sizes) > MAX_SIZES_SHOWN:
        return f"{len(sizes):,} sizes from {sizes[0]} to {sizes[-1]}"
    return ", ".join(map(str, sizes))


def _answer_document(answer: Answer) -> dict[str, Any]:
    row, reason = answer.row, answer.reason
    return {
        "tier": answer.tier,
        "backend": answer.candidate.backend,
        "kernelName": answer.candidate.kernel,
        "split_k": answer.candidate.split_k,
        "row": row.record() if row else None,
        "place": row.place if row else None,
        "objection": str(reason) if reason else None,
        "code": reason.code if reason else None,
    }
