"""Lookup's choice in words: what serves a shape, what was passed over, and what is elsewhere."""

import functools
from dataclasses import dataclass
from typing import Any

from tuner.devices import ARCHITECTURES, Device, describe
from tuner.ops.problem import Problem
from tuner.tables.lookup import Choice, Tables, Tier
from tuner.tables.store import devices_in

_MEANINGS = {
    Tier.EXACT: "a measured row for this size",
    Tier.PADDED: "the measured row of the next tuned size",
    Tier.LARGEST: "the largest measured row, which fills the device",
    Tier.PREDICTED: "never timed; dispatch checks it before use",
    Tier.HEURISTIC: "no row serves this shape; dispatch checks the default before use",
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

    def document(self) -> dict[str, Any]:
        return {
            "op": self.problem.op,
            "device": self.device.folder,
            "shape": vars(self.problem),
            **(_choice_document(self.choice) if self.choice else {"tier": None}),
            "passed_over": [_choice_document(choice) for choice in self.passed_over],
            "tuned_sizes": self.tuned_sizes,
            "other_devices": self.elsewhere,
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
                time = f", {row['us']} us" if row.time_us else ""
                lines.append(f"row: {row.problem.axis}={row.problem.size}{time}, at {row.place}")
        if not (self.choice and self.choice.tier.is_measured):
            sizes = ", ".join(map(str, self.tuned_sizes))
            lines.append(f"tuned {self.problem.axis}: {sizes or 'none'}")
            if self.elsewhere and not sizes:
                lines.append(
                    f"no rows for {self.device.folder}; {', '.join(self.elsewhere)} has some"
                )
        return "\n  ".join(lines)


def explain(tables: Tables, problem: Problem, deterministic: bool = False) -> Explanation:
    chosen, passed_over = None, []
    for choice in tables.choices(problem, deterministic=deterministic):
        if not choice.objection:
            chosen = choice
            break
        passed_over.append(choice)
    sizes = [row.problem.size for row in tables.series(problem.as_tuned(tables.device))]
    others = [] if sizes else _other_tables(tables)
    elsewhere = [t.device.folder for t in others if t.series(problem.as_tuned(t.device))]
    return Explanation(problem, tables.device, chosen, passed_over, sizes, elsewhere)


@functools.lru_cache(maxsize=1)
def _other_tables(tables: Tables) -> list[Tables]:
    keys = (key for key in devices_in(tables.results) if key != tables.device.key)
    return [Tables(tables.results, describe(*key)) for key in keys if key[0] in ARCHITECTURES]


def _choice_document(choice: Choice) -> dict[str, Any]:
    return {
        "tier": choice.tier,
        "backend": choice.candidate.backend,
        "kernelName": choice.candidate.kernel,
        "split_k": choice.candidate.split_k,
        "row": choice.row.record() if choice.row else None,
        "place": choice.row.place if choice.row else None,
        "objection": choice.objection,
    }
