"""Explains one kernel without running it: the rule that it breaks, or its estimated time.

A rule is a condition that a valid kernel meets, such as that its tile fits in LDS. Rules and the
cost model work on a `Grid`, which holds many kernels as numpy arrays. Here a grid has one kernel.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from tuner.devices import Device
from tuner.explore.names import GeneratedKernel
from tuner.kernels import cost
from tuner.kernels.requirements import Requirement

OVERLAPPING_LIMITS = {
    "matrix": "matrix instructions",
    "loads": "loads into a CU",
    "latency": "latency of loads",
    "memory": "memory bandwidth",
}
"""Titles for the four terms of `cost.Parts` that overlap. The largest term is the bottleneck."""


class BrokenRule(NamedTuple):
    """A rule that a kernel fails, in the words that the user sees."""

    rule: str
    detail: str
    """What the kernel needs and what the limit is. It is empty if the rule says it all."""

    def __str__(self) -> str:
        return f"{self.rule}: {self.detail}" if self.detail else self.rule


def broken_rule(kernel: GeneratedKernel, device: Device) -> BrokenRule | None:
    """Returns the first rule that the kernel breaks. Later rules assume that earlier ones hold."""
    family, problem, candidate = kernel
    grid = family.grid_of(problem, [candidate])
    with np.errstate(divide="ignore", invalid="ignore"):  # a mistyped name may have a size of 0
        for rules in (family.kernel_rules, family.shape_and_split_rules):
            for rule, is_met in rules(grid, problem, device):
                if not np.all(np.asarray(is_met)):
                    detail = is_met.explain() if isinstance(is_met, Requirement) else ""
                    return BrokenRule(str(rule), detail)
    return None


@dataclass(frozen=True)
class TimeBreakdown:
    """The cost model's estimate for a valid kernel, and its terms. None of it is measured."""

    estimate_us: float
    """The time by which the kernel is ranked: `analytic_us` with the fitted correction."""
    analytic_us: float
    limits_us: dict[str, float]
    """For each of `OVERLAPPING_LIMITS`, the time that it alone would take."""
    overhead_us: float
    """The launch, filling the pipeline, storing the result and adding up the splits."""
    blocks: int
    blocks_per_cu: int
    """How many blocks a CU holds at a time, by the model's estimate of LDS and registers."""
    cu_fill: float
    """The mean count of blocks on a CU, divided by the count on the busiest CU."""
    padding_share: float
    """The share of the multiply-adds that fall outside the matrices."""
    padding_us: float
    """How much shorter `analytic_us` would be without those multiply-adds."""

    @property
    def binding_limit(self) -> str:
        """The title of the largest of the overlapping limits, which is the bottleneck."""
        return max(self.limits_us, key=self.limits_us.__getitem__)


def time_breakdown(kernel: GeneratedKernel, device: Device) -> TimeBreakdown:
    """Returns the cost model's estimate for a valid kernel, split into its causes."""
    family, problem, candidate = kernel
    grid, coefficients = family.grid_of(problem, [candidate]), family.coefficients
    tiling = family.tiling(grid, problem, device)
    parts_as_arrays = cost.parts(tiling, device, coefficients)
    parts = cost.Parts._make(_number(part) for part in parts_as_arrays)
    analytic_us = parts.total_us(coefficients.overlap)

    blocks = _number(tiling.blocks)
    # A tile that overhangs the matrix still issues all its multiply-adds. The excess is padding.
    issued_flops = blocks * _number(tiling.loops) * _number(tiling.loop_flops)
    useful_share = min(1, problem.flops / issued_flops) if issued_flops else 1
    unpadded = parts._replace(matrix=parts.matrix * useful_share)
    resident = cost.resident_blocks(device, tiling.threads, tiling.lds_bytes, tiling.registers)
    mean_per_cu = blocks / device.cu_num
    return TimeBreakdown(
        estimate_us=_number(family.estimate_us(grid, problem, device)),
        analytic_us=analytic_us,
        limits_us={title: getattr(parts, name) for name, title in OVERLAPPING_LIMITS.items()},
        overhead_us=parts.launch + parts.rounds + parts.stores + parts.split,
        blocks=round(blocks),
        blocks_per_cu=round(_number(resident)),
        cu_fill=float(mean_per_cu / np.ceil(mean_per_cu)),
        padding_share=1 - useful_share,
        padding_us=analytic_us - unpadded.total_us(coefficients.overlap),
    )


def _number(value: Any) -> float:
    """Converts a scalar or an array of one element to a float."""
    return float(np.ravel(value)[0])
