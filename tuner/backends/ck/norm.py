"""Defines the kernel family for CK Tile's RMSNorm and LayerNorm.

A block normalises `rows` rows, with `lanes` threads for each row. Each thread holds `repeats`
vectors of `vector` values. A row that is longer than `lanes` x `repeats` x `vector` takes CK's
two-pass pipeline. `k` holds these parameters, for one kernel or as numpy columns for many. A rule
is a pair: the reason for rejection, and a mask of the kernels that pass.
"""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from tuner import dtypes
from tuner.backends.ck import xdl
from tuner.backends.ck.family import CkFamily
from tuner.backends.ck.library import entry_point
from tuner.build.recipe import Build, Recipe
from tuner.devices import Device
from tuner.kernels.candidate import Candidate
from tuner.kernels.family import Launch
from tuner.kernels.grid import Grid, Rules, is_power_of_two
from tuner.kernels.naming import NameFormat
from tuner.kernels.norm import MAX_THREADS, Block, NormFamily, launcher
from tuner.ops.norm import Norm

if TYPE_CHECKING:
    from tuner.gpu.device import Gpu

_NAMES = NameFormat("norm_cktile_{rows}x{lanes}_{repeats}x{vector}")
MAX_REPEATS = 16


class TileNorm(NormFamily, CkFamily[Norm]):
    """Generates, ranks and launches CK Tile's norm kernels."""

    title = "CK Tile norm"
    space_file = "ck/norm.json"
    template = "norm.hip.j2"
    examples = tuple(Norm(M=4, N=512, dtype="bf16", norm=norm) for norm in ("rms", "layer"))
    tile_fields = ("rows", "lanes", "repeats")

    def serves(self, problem: Norm, device: Device) -> bool:
        """Requires a bias for LayerNorm and none for RMSNorm, as CK's kernels do."""
        is_layer_norm = problem.is_centred
        return device.architecture.has_xdl and problem.bias == is_layer_norm

    def names(self, problem: Norm) -> NameFormat:
        return _NAMES

    def block(self, k: Any, problem: Norm, device: Device) -> Block:
        columns = k.lanes * k.repeats * k.vector
        return Block(rows=k.rows, columns=columns, threads=k.rows * k.lanes, vector=k.vector)

    def kernel_rules(self, k: Grid, problem: Norm, device: Device) -> Rules:
        """Yields the rules that a kernel must pass for any shape."""
        yield (
            "lanes is not a power of two of 64 or more",
            is_power_of_two(k.lanes) & (k.lanes >= xdl.WAVE),
        )
        threads = k.rows * k.lanes
        yield (
            f"the block is not 1 to {MAX_THREADS} threads",
            (threads > 0) & (threads <= MAX_THREADS),
        )
        yield f"repeats is not 1 to {MAX_REPEATS}", (k.repeats >= 1) & (k.repeats <= MAX_REPEATS)
        yield "vector is not 1, 2, 4 or 8", np.isin(k.vector, (1, 2, 4, 8))

    def shape_rules(self, k: Grid, problem: Norm, device: Device) -> Rules:
        """Yields the rules that a kernel must pass to run this shape."""
        yield "the vector does not divide N", problem.N % k.vector == 0
        # A block also computes offsets for its padding, past the end of `x`. They must not wrap.
        columns = self.block(k, problem, device).columns
        padded_values = (problem.M + k.rows) * float(problem.N) + columns
        padded_bytes = padded_values * dtypes.BYTES[problem.dtype]
        yield "x is 2 GiB or more", padded_bytes < xdl.MAX_BUFFER_BYTES

    def worth_trying(self, k: Grid, problem: Norm, device: Device) -> Rules:
        """Yields the rules that drop valid but unpromising kernels."""
        yield from super().worth_trying(k, problem, device)
        N, columns = problem.N, self.block(k, problem, device).columns
        # `columns` is how much of a row a block holds at a time. Twice the row is too much, except
        # for the smallest block, which holds one wave's 64 values.
        is_mostly_padding = columns > max(2 * N - 1, xdl.WAVE)
        last_repeat_is_padding = (k.repeats > 1) & (columns - k.lanes * k.vector >= N)
        yield "too much of a row is padding", ~(is_mostly_padding | last_repeat_is_padding)
        widest_vector = math.gcd(N, 8)
        yield "the loads could be wider", (k.vector == widest_vector) | (k.repeats == 1)
        # Two passes are tried only with a block that holds `MAX_THREADS` vectors of a row or more.
        is_one_pass = columns >= N
        is_large = columns >= MAX_THREADS * k.vector
        yield "a row this short needs no second pass", is_one_pass | is_large

    def recipes(self, problem: Norm, device: Device, candidate: Candidate) -> list[Recipe]:
        """Returns what to compile: the C++ template, filled in for this kernel."""
        k = self.parameters(problem, candidate)
        columns = self.block(k, problem, device).columns
        arguments = {
            "k": k,
            "columns": columns,
            "dtype": problem.dtype,
            "is_centred": problem.is_centred,
            "residual": problem.residual,
            "pad": problem.N % columns != 0,
            "two_pass": columns < problem.N,
        }
        # Kernels that agree on more of these leading values are compiled together by preference.
        batch_order = (problem.norm, problem.dtype, k.vector, k.repeats, k.lanes)
        return self.render(problem, device, candidate, arguments, batch_order)

    def load(
        self, problem: Norm, gpu: "Gpu", candidate: Candidate, builds: Sequence[Build]
    ) -> Launch:
        """Loads the compiled kernel, and returns the function that launches it."""
        integer_arguments = (problem.M, problem.N, dtypes.float_bits(problem.eps))
        return launcher(problem, gpu.device, entry_point(builds[0], gpu.stream, *integer_arguments))


FAMILIES = [TileNorm()]
