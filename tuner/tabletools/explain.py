"""Explains a lookup: which row serves a shape, which were skipped, and what similar rows exist."""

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
# Fusing a small projection into a large one changes a dimension by about this much at most.
NEAR_SHARE = 0.1


@dataclass(frozen=True)
class Explanation:
    """How one consumer's lookup treats one shape."""

    problem: Problem
    device: Device
    answer: Answer | None
    remark: str
    """Where the consumer looks, or why it reads no table for such a shape."""
    passed_over: list[Answer]
    tuned_sizes: list[int]
    elsewhere: list[str]
    """The other devices that have rows of this series. Lookup never uses those rows here."""
    near: list[str]

    def document(self) -> dict[str, Any]:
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
        lines, answer = [f"{self.problem} on {self.device.folder}"], self.answer
        if self.remark:
            lines.append(self.remark)
        for other in self.passed_over:
            place = other.row.place if other.row else other.candidate
            lines.append(f"passed over {place}: {other.reason}")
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
    no_table = consumer.why_no_table(problem, device)
    answer, passed_over = first_usable(
        () if no_table else consumer.choices(tables, problem, device)
    )
    rows = tables.series(consumer.as_tuned(problem, device), device, consumer.name).rows
    sizes = sorted({row.problem.size for row in rows})
    elsewhere, near = [], []
    if not (sizes or (answer and answer.row)):
        elsewhere = consumer.other_devices(tables, problem, device)
        near = near_series(consumer, tables, problem, device)
    remark = str(no_table or consumer.describe_lookup(problem, device))
    return Explanation(problem, device, answer, remark, passed_over, sizes, elsewhere, near)


def near_series(consumer: Consumer, tables: Tables, problem: Problem, device: Device) -> list[str]:
    """Finds the tuned series that differ from the problem in one column, and returns that column.

    An example is `N=2112`. A size must be within `NEAR_SHARE` of the problem's. Such a near miss
    happens when a server fuses projections that the tuned list kept apart.
    """
    problem = consumer.as_tuned(problem, device)
    columns = [c for c in problem.columns() if c.in_key and c.name != problem.axis]
    wanted, found = problem.series, []
    for other in tables.examples(device.key, consumer.name):
        if other.op != problem.op:
            continue
        changes = [c for c in zip(columns, wanted, other.series, strict=True) if c[1] != c[2]]
        if len(changes) == 1:
            column, ours, theirs = changes[0]
            are_sizes = column.parse is values.size and ours and theirs
            if not are_sizes or abs(int(theirs) / int(ours) - 1) < NEAR_SHARE:
                found.append(f"{column.name}={theirs}")
    return found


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
