"""Provides the cost model and the launch that the norm kernels of all backends share.

A norm (RMSNorm or LayerNorm) normalises each of M rows of N values, and is bound by memory traffic.
Each backend subclasses `NormFamily`. In its methods, `k` is a `Grid`: the parameters of many
kernels, with a numpy array for each parameter, so every result is an array too.
"""

from abc import abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from tuner import dtypes
from tuner.devices import Device
from tuner.kernels import cost
from tuner.kernels.family import Launch
from tuner.kernels.generated import GeneratedFamily
from tuner.kernels.grid import Grid, Rules, ceil_div
from tuner.ops.norm import Norm

MAX_THREADS = 1024
# The best number of values for a thread to keep in registers. This many give enough loads to hide
# the memory latency, and leave enough registers for many waves.
BEST_HELD = 24
# A CU needs loads of this many bytes in flight to keep the memory bus busy.
BYTES_IN_FLIGHT = 2**15


class Block(NamedTuple):
    """Describes a thread block of a norm kernel.

    The block holds `rows` x `columns` values at a time, and each load takes `vector` values. A row
    that is longer than `columns` has to be read twice.
    """

    rows: Any
    columns: Any
    threads: Any
    vector: Any

    @property
    def held(self) -> Any:
        """Returns how many values each thread keeps in registers."""
        return self.rows * self.columns / self.threads


class NormFamily(GeneratedFamily[Norm]):
    """This base class ranks norm kernels. A subclass only has to describe its `block`."""

    problem_type = Norm

    @abstractmethod
    def block(self, k: Any, problem: Norm, device: Device) -> Block:
        """Returns the thread block of the kernels whose parameters are in `k`."""

    def worth_trying(self, k: Grid, problem: Norm, device: Device) -> Rules:
        """Yields the reason to drop an unpromising kernel, with a mask of the kernels that stay."""
        yield (
            "over half of the rows are padding",
            self.block(k, problem, device).rows < 2 * problem.M,
        )

    def tiling(self, k: Grid, problem: Norm, device: Device) -> cost.Tiling:
        """Describes the kernels' work: a loop iteration loads `columns` values of each row."""
        block = self.block(k, problem, device)
        steps = ceil_div(problem.N, block.columns)
        # A row that takes several steps is read once to sum it, and once more to normalise it.
        passes = np.minimum(steps, 2)
        inputs = problem.matrices  # x, and the residual if there is one
        value_bytes = 2
        block_bytes = np.minimum(block.rows, problem.M) * inputs * problem.N * value_bytes
        return cost.Tiling(
            dtype=problem.dtype,
            blocks=ceil_div(problem.M, block.rows),
            loops=steps * passes,
            loop_flops=problem.flops / problem.M * block.rows / steps,
            loop_bytes=block_bytes / steps,
            loads_in_flight=1,
            wave_reuse=1,
            store_bytes=block_bytes,
            threads=block.threads,
            lds_bytes=0,
            registers=24 + 2 * block.held,
            # Half of the traffic is writes. The other half is reads, which each pass repeats.
            memory_bytes=problem.traffic_bytes * (1 + passes) / 2,
        )

    def estimate_us(self, k: Grid, problem: Norm, device: Device) -> Any:
        """Estimates the time from the memory traffic, and from how well the blocks fill the bus."""
        block = self.block(k, problem, device)
        tiling = self.tiling(k, problem, device)
        model = self.coefficients
        resident = cost.resident_blocks(device, tiling.threads, tiling.lds_bytes, tiling.registers)
        # A CU can hold `resident` blocks at a time, but a small grid gives it fewer. With too few
        # bytes in flight, the bandwidth falls in proportion.
        running_blocks = np.minimum(resident, tiling.blocks / device.cu_num)
        bytes_in_flight = running_blocks * tiling.loop_bytes
        bandwidth_share = model.memory_share * np.minimum(1, bytes_in_flight / BYTES_IN_FLIGHT)
        memory_us = tiling.memory_bytes / device.bytes_per_us / bandwidth_share
        time_us = model.launch_us + model.latency_us * tiling.loops + memory_us

        # Three penalties follow, and each point adds 5% to the time. A load gets a point for each
        # halving from the widest, which takes 8 values.
        narrow_loads = np.log2(8 / block.vector)
        far_from_best_held = np.abs(np.log2(block.held / BEST_HELD))
        # A block that is alone on its CU leaves the memory bus idle while it sums.
        few_blocks = 2 / resident
        return time_us * (1 + 0.05 * (narrow_loads + far_from_best_held + few_blocks))


def launcher(problem: Norm, device: Device, call: Callable[..., None]) -> Launch:
    """Returns a launch that allocates results of `x`'s shape and runs `call`.

    `call` takes x, weight, bias, residual, out and total, with None for any unused tensor. `total`
    receives x + residual. The launch's first argument, `empty`, allocates like `torch.empty`.
    """
    dtype = dtypes.to_torch(problem.dtype, device.gfx)

    def launch(empty: Any, x: Any, weight: Any, bias: Any, residual: Any) -> Any:
        shape = x.shape
        out = empty(shape, dtype=dtype)
        total = None if residual is None else empty(shape, dtype=dtype)
        call(x, weight, bias, residual, out, total)
        return out if total is None else (out, total)

    return launch
