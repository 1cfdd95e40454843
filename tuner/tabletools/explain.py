"""Lookup's choice in words: what serves a shape, what was passed over, and what is elsewhere."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from tuner.aiter.lookup import AiterTables, AiterTier, Answer
from tuner.devices import Device
from tuner.ops.problem import Problem
from tuner.tables.lookup import Choice, Tier
from tuner.tables.row import Row
from tuner.tabletools.catalogue import Catalogue

MAX_SIZES_SHOWN = 18

_MEANINGS = {
    Tier.EXACT: "a measured row for this size",
    Tier.PADDED: "the measured row of the next tuned size",
    Tier.BORROWED: "a neighbouring row that should beat the default; this size is still a miss",
    Tier.PREDICTED: "never timed; dispatch checks it before use",
    Tier.HEURISTIC: "no row serves this shape; dispatch checks the default before use",
}
_AITER_MEANINGS = {
    AiterTier.OURS: "a row of yours, once it is exported",
    AiterTier.SHIPPED: "a row that AITER ships",
    AiterTier.SHADOWED: "a row that AITER ships, which it reaches before yours",
    AiterTier.DEFAULT: "no row serves this shape; AITER runs its untuned default",
    AiterTier.NO_TABLE: "AITER keeps no table for such a shape",
}


@dataclass(frozen=True)
class Explanation:
    problem: Problem
    device: Device
    choice: Choice | None
    passed_over: list[Choice]
    tuned_sizes: list[int]
    elsewhere: list[str]
    """Other devices that have rows of this series. Their rows never serve this one."""
    near: list[str]

    @property
    def is_served(self) -> bool:
        return self.choice is not None

    def document(self) -> dict[str, Any]:
        return {
            "op": self.problem.op,
            "device": self.device.folder,
            "shape": self.problem.fields(),
            **(_choice_document(self.choice) if self.choice else {"tier": None}),
            "passed_over": [_choice_document(choice) for choice in self.passed_over],
            "tuned_sizes": self.tuned_sizes,
            "other_devices": self.elsewhere,
            "near": self.near,
        }

    def __str__(self) -> str:
        lines = [f"{self.problem} on {self.device.folder}"]
        for choice in self.passed_over:
            place = choice.row.place if choice.row else choice.candidate
            lines.append(f"passed over {place}: {choice.objection}")
        if not self.choice:
            lines.append("no kernel can run this shape")
        else:
            lines.append(f"tier: {self.choice.tier} ({_MEANINGS[self.choice.tier]})")
            lines.append(f"kernel: {self.choice.candidate}")
            if row := self.choice.row:
                lines.append(f"row: {_row_words(row)}")
        if not (self.choice and self.choice.tier.is_measured):
            lines.append(f"tuned {self.problem.axis}: {abridged(self.tuned_sizes) or 'none'}")
            lines += hints(self.device, self.elsewhere, self.near)
        return "\n  ".join(lines)


@dataclass(frozen=True)
class AiterExplanation:
    problem: Problem
    device: Device
    answer: Answer
    elsewhere: list[str]

    @property
    def is_served(self) -> bool:
        return self.answer.format is not None

    def document(self) -> dict[str, Any]:
        answer = self.answer
        return {
            "op": self.problem.op,
            "device": self.device.folder,
            "shape": self.problem.fields(),
            "table": answer.format.file_name if answer.format else None,
            "tier": answer.tier,
            **_row_document(answer.row),
            "tried": [
                {"size": probe.size, "is_ours": probe.is_ours, **_row_document(probe.row)}
                for probe in answer.probes
            ],
            "held_back": answer.held.document() if answer.held else None,
            "other_devices": self.elsewhere,
        }

    def __str__(self) -> str:
        answer = self.answer
        lines = [f"{self.problem} on {self.device.folder}"]
        if answer.format:
            sizes = ", ".join(str(probe.size) for probe in answer.probes)
            lines.append(f"AITER tries {self.problem.axis}={sizes} in {answer.format.file_name}")
        lines.append(f"tier: {answer.tier} ({_AITER_MEANINGS[answer.tier]})")
        if row := answer.row:
            lines += [f"kernel: {row.candidate}", f"row: {_row_words(row)}"]
        if hidden := answer.shadowed:
            lines.append(f"shadowed: {_row_words(hidden)}")
        if held := answer.held:
            lines.append(f"an export holds back {_row_words(held.row)}: {held.cause}")
        return "\n  ".join([*lines, *hints(self.device, self.elsewhere, [])])


def explain(tables: Catalogue, problem: Problem, deterministic: bool = False) -> Explanation:
    chosen, passed_over = None, []
    for choice in tables.choices(problem, deterministic=deterministic):
        if not choice.objection:
            chosen = choice
            break
        passed_over.append(choice)
    sizes = [row.problem.size for row in tables.series(problem.as_tuned(tables.device))]
    elsewhere, near = ([], []) if sizes else (tables.elsewhere(problem), tables.near(problem))
    return Explanation(problem, tables.device, chosen, passed_over, sizes, elsewhere, near)


def explain_aiter(tables: AiterTables, problem: Problem) -> AiterExplanation:
    answer = tables.look_up(problem)
    elsewhere = [] if answer.row else tables.elsewhere(problem)
    return AiterExplanation(problem, tables.device, answer, elsewhere)


def hints(device: Device, elsewhere: Sequence[str], near: Sequence[str]) -> list[str]:
    """For a series that has no row on this device."""
    lines = []
    if elsewhere:
        verb = "has" if len(elsewhere) == 1 else "have"
        lines.append(f"no rows for {device.folder}; {', '.join(elsewhere)} {verb} some")
    if near:
        lines.append(f"rows exist with {' or '.join(near)} instead")
    return lines


def abridged(sizes: Sequence[int]) -> str:
    if len(sizes) > MAX_SIZES_SHOWN:
        return f"{len(sizes):,} sizes from {sizes[0]} to {sizes[-1]}"
    return ", ".join(map(str, sizes))


def _row_words(row: Row) -> str:
    time = f", {row['us']} us" if row.time_us else ""
    return f"{row.problem.axis}={row.problem.size}{time}, at {row.place}"


def _row_document(row: Row | None) -> dict[str, Any]:
    return {"row": row.record() if row else None, "place": row.place if row else None}


def _choice_document(choice: Choice) -> dict[str, Any]:
    return {
        "tier": choice.tier,
        "backend": choice.candidate.backend,
        "kernelName": choice.candidate.kernel,
        "split_k": choice.candidate.split_k,
        **_row_document(choice.row),
        "objection": choice.objection,
    }
