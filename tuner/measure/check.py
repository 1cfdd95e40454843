"""Checks a kernel's result against a reference, and catches writes outside the result.

An average over the whole result would hide one ruined row. The checker therefore computes the
relative error of each row and of each 16 x 32 tile, and judges the worst of those errors. Tuning
checks every kernel in this way before timing it.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as functional

from tuner.dtypes import UNIT_ROUNDOFF
from tuner.kernels.family import Launch
from tuner.measure.trial import Status, Verdict
from tuner.ops.workload import Inputs, Workload

GUARD_BYTES = 2**16
GUARD = 0x5A  # the byte that fills a guard band
POISON = 0xFF  # as every byte of a value: NaN in each float type of a result, and -1 in an integer
TILE = (16, 32)
# A region (a row or a tile) with few or tiny values would have a large relative error by chance. So
# the error's denominator also includes this many values of typical size.
FLOOR_ELEMENTS = 8
# The error allowed for one rounding of each result type: 1.5 times its worst relative error.
ROUNDING = {name: 1.5 * unit for name, unit in UNIT_ROUNDOFF.items()} | {"fp32": 1e-6}
# This caps the allowed error for any number of roundings. It is well below the error of 0.06 that
# a kernel makes if it loses 64 of 16,384 terms.
CAP = {"bf16": 0.02, "fp16": 0.004, "fp32": 1e-4}


def error_bound(dtype: str, roundings: int, inner_error: float) -> float:
    """Returns the largest relative error that a correct kernel may have in a row or tile.

    `roundings` is how often the kernel rounds to `dtype`, as it does once for each atomic add.
    `inner_error` is the error that the op allows before that rounding.
    """
    # Independent errors add as squares. The last rounding counts in full, and each other one counts
    # a quarter, so the factor is 1 for one rounding, and 2 for 13.
    growth = math.sqrt((roundings + 3) / 4)
    rounding = min(CAP[dtype], ROUNDING[dtype] * growth)
    return math.hypot(rounding, inner_error)


class GuardedMemory:
    """Replaces `torch.empty` during a check, to catch missing and stray writes.

    Each tensor starts full of NaN, and lies between two guard bands that must not change.
    """

    def __init__(self, where: torch.device) -> None:
        self._device = where
        self._bands: list[torch.Tensor] = []

    def __call__(self, shape: Sequence[int], *, dtype: torch.dtype) -> torch.Tensor:
        size = math.prod(shape) * dtype.itemsize
        block = torch.full((size + 2 * GUARD_BYTES,), GUARD, dtype=torch.uint8, device=self._device)
        before, inside, after = torch.split(block, [GUARD_BYTES, size, GUARD_BYTES])
        self._bands += [before, after]
        return inside.fill_(POISON).view(dtype).view(shape)

    def is_intact(self) -> bool:
        """Returns whether every guard band is unchanged."""
        return not self._bands or bool((torch.cat(self._bands) == GUARD).all())


class Checker:
    """Computes one problem's reference once, and checks any number of kernels against it."""

    def __init__(self, workload: Workload, inputs: Inputs) -> None:
        self._workload = workload
        self._inputs = inputs
        self._references = [_Reference(result) for result in workload.reference(*inputs)]

    def check(self, launch: Launch, roundings: int) -> Verdict:
        """Runs the kernel and judges its result. `roundings` is as for `error_bound`.

        The kernel is launched twice, because state left by one launch can corrupt the next.
        """
        for _ in range(2):
            memory = GuardedMemory(self._inputs[0].device)
            results = launch(memory, *self._inputs)
            if not memory.is_intact():
                return Verdict(Status.OUT_OF_BOUNDS, detail="a guard band changed")
            verdict = self.judge(results, roundings)
            if not verdict.passed:
                break
        return verdict

    def judge(self, results: Any, roundings: int) -> Verdict:
        """Compares a launch's result, which is a tensor or a tuple of them, with the reference."""
        results = results if isinstance(results, tuple) else (results,)
        worst = 0.0
        expected = zip(self._references, self._workload.result_dtypes(), strict=True)
        for result, (reference, dtype) in zip(results, expected, strict=True):
            # `mask_undefined` zeroes the parts of the result that a kernel need not write.
            error = reference.error(self._workload.mask_undefined(result, self._inputs))
            bound = error_bound(dtype, roundings, self._workload.inner_error())
            if math.isnan(error):
                return Verdict(Status.WRONG, math.inf, "the result holds NaN, or was not written")
            if error > bound:
                return Verdict(Status.WRONG, error, f"error {error:.2g} is over {bound:.2g}")
            worst = max(worst, error)
        return Verdict(Status.PASSED, worst)


class _Reference:
    """Holds one expected result, and the sum of squares in each of its rows and tiles."""

    def __init__(self, values: torch.Tensor) -> None:
        self._values = values.float()
        squares = self._values.square()
        # `tiny` avoids a division by zero when the whole reference is zero.
        floor = FLOOR_ELEMENTS * squares.mean() + torch.finfo(torch.float32).tiny
        self._sums_of_squares = _region_sums(squares) + floor

    def error(self, result: torch.Tensor) -> float:
        """Returns the largest relative error, in the L2 norm, of any row or tile of `result`."""
        if result.shape != self._values.shape:
            return math.inf
        squares = (result - self._values).square_()
        return math.sqrt((_region_sums(squares) / self._sums_of_squares).max())


def _region_sums(squares: torch.Tensor) -> torch.Tensor:
    """Returns one vector that holds the sum of each row, followed by the sum of each tile."""
    matrix = squares.reshape(-1, squares.shape[-1])
    tile = (min(TILE[0], matrix.shape[0]), min(TILE[1], matrix.shape[1]))
    # With a divisor of 1, average pooling sums each tile. `ceil_mode` keeps the partial tiles.
    tiles = functional.avg_pool2d(matrix[None], tile, ceil_mode=True, divisor_override=1)
    return torch.cat([matrix.sum(1), tiles.flatten()])
