"""Makes the random inputs and the expected results with which norm kernels are checked and timed.

A "spread" is a standard deviation.
"""

from typing import Any

import torch

from tuner import dtypes
from tuner.ops.norm import Norm
from tuner.ops.workload import Inputs, Random, Workload


class NormWorkload(Workload):
    """A norm takes x, weight, bias and residual. Given a residual, it also returns the sum."""

    # Timing rotates through copies of x and the residual. Otherwise their rows would stay in the
    # cache, and a norm would seem faster than memory allows.
    cold_inputs = (0, 3)  # the positions of x and the residual among the inputs

    def __init__(self, problem: Norm) -> None:
        self.problem = problem

    def inputs(self, random: Random) -> Inputs:
        p = self.problem
        # Each row has its own spread and mean, which exposes a kernel that mixes up rows.
        spread = random.scales((p.M, 1), typical=1)
        spread[1::5] *= 2**-10  # these rows are so small that eps matters

        def random_rows() -> torch.Tensor:
            return random.operand((p.M, p.N), p.dtype).add_(0.5).mul_(spread)

        x = random_rows()
        weight = random.scales((p.N,), typical=1).to(x.dtype)
        bias = random.operand((p.N,), p.dtype, spread=0.5) if p.bias else None
        residual = random_rows() if p.residual else None
        return x, weight, bias, residual

    def reference(self, *inputs: Any) -> tuple[torch.Tensor, ...]:
        x, weight, bias, residual = inputs
        total = x.float() if residual is None else x.float() + residual
        rows = total - total.mean(-1, keepdim=True) if self.problem.is_centred else total
        mean_square = rows.square().mean(-1, keepdim=True)
        out = rows * (mean_square + self.problem.eps).rsqrt() * weight
        if bias is not None:
            out = out + bias
        return (out, total) if self.problem.residual else (out,)

    def result_dtypes(self) -> tuple[str, ...]:
        result_count = 2 if self.problem.residual else 1
        return (self.problem.dtype,) * result_count

    def inner_error(self) -> float:
        """Returns the extra tolerance for a kernel that rounds `x + residual`, as torch does."""
        return dtypes.UNIT_ROUNDOFF[self.problem.dtype]
