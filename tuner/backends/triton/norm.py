"""Defines the kernel family for our Triton RMSNorm and LayerNorm, in `instances/triton/norm.py`.

A kernel has three parameters. A block of `warps` warps holds `rows` whole rows in registers, and
`loads` is `cached` or `streamed`. Streamed loads ask the cache to evict their data first. `k`
holds these parameters, for one kernel or as numpy columns for many.
"""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from tuner import dtypes
from tuner.backends.triton.recipe import NeedsTriton, TritonRecipe, is_supported
from tuner.build.recipe import Build
from tuner.devices import Device
from tuner.kernels.candidate import Candidate
from tuner.kernels.family import Launch
from tuner.kernels.grid import Grid, Rules, ceil_div, is_power_of_two
from tuner.kernels.naming import NameFormat
from tuner.kernels.norm import MAX_THREADS, Block, NormFamily, launcher
from tuner.ops.norm import Norm
from tuner.values import next_power_of_two

if TYPE_CHECKING:
    from tuner.gpu.device import Gpu

# Maps each value of `loads` to Triton's `eviction_policy`.
_EVICTIONS = {"cached": "", "streamed": "evict_first"}
_NAMES = NameFormat("triton_norm_r{rows}_w{warps}_{loads}", loads=tuple(_EVICTIONS))
MAX_VALUES_PER_THREAD = 128


class TritonNorm(NeedsTriton, NormFamily):
    """Prunes, compiles and launches the kernels. `NormFamily` ranks them by their `block`."""

    backend = "triton"
    title = "Triton norm"
    space_file = "triton/norm.json"  # the values to try for each parameter, under `instances/`
    tile_fields = ("rows", "warps")  # the search expects similar times where these are similar

    def serves(self, problem: Norm, device: Device) -> bool:
        return is_supported(device)

    def names(self, problem: Norm) -> NameFormat:
        return _NAMES

    def kernel_rules(self, k: Grid, problem: Norm, device: Device) -> Rules:
        """Yields the rules for any shape, each as a reason and a mask of the kernels that pass."""
        are_powers_of_two = is_power_of_two(k.rows) & is_power_of_two(k.warps)
        yield "rows or warps is not a power of two", are_powers_of_two
        threads = k.warps * device.architecture.wave_size
        yield f"the block is over {MAX_THREADS} threads", threads <= MAX_THREADS
        yield "only NVIDIA has streamed loads", (not device.is_amd) | (k.loads == "cached")

    def shape_rules(self, k: Grid, problem: Norm, device: Device) -> Rules:
        """Yields the rules that depend on N, the length of a row."""
        values_per_thread = self.block(k, problem, device).held
        yield "the rows do not fit in registers", values_per_thread <= MAX_VALUES_PER_THREAD
        yield "the rows are too short for the warps", (values_per_thread >= 4) | (k.warps == 1)

    def block(self, k: Any, problem: Norm, device: Device) -> Block:
        """Returns the sizes of each kernel's thread block, for the cost model and the rules."""
        return Block(
            rows=k.rows,
            columns=next_power_of_two(problem.N),
            threads=k.warps * device.architecture.wave_size,
            vector=math.gcd(problem.N, 8),  # the values in one load, which has at most 16 bytes
        )

    def recipes(self, problem: Norm, device: Device, candidate: Candidate) -> list[TritonRecipe]:
        """Returns what to compile for the candidate, which is a single Triton kernel."""
        k = self.parameters(problem, candidate)
        recipe = TritonRecipe.of(
            device.gfx,
            "norm.norm",
            (problem.dtype,) * 6,  # all six of the kernel's tensors have the same type
            warps=k.warps,
            N=problem.N,
            CENTRED=problem.is_centred,  # LayerNorm subtracts the mean, and RMSNorm does not
            BIAS=problem.bias,
            RESIDUAL=problem.residual,
            ROWS=k.rows,
            COLUMNS=next_power_of_two(problem.N),
            EVICTION=_EVICTIONS[k.loads],
        )
        return [recipe]

    def load(
        self, problem: Norm, gpu: "Gpu", candidate: Candidate, builds: Sequence[Build]
    ) -> Launch:
        """Returns a function that allocates the results and runs the compiled kernel."""
        (recipe,) = self.recipes(problem, gpu.device, candidate)
        grid = (ceil_div(problem.M, self.parameters(problem, candidate).rows), 1, 1)
        eps_bits = dtypes.float_bits(problem.eps)  # a launch passes every scalar as an integer
        call = recipe.bind(builds[0], gpu, grid, problem.M, eps_bits)
        return launcher(problem, gpu.device, call)


FAMILIES = [TritonNorm()]
