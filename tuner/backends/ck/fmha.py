"""Provides what CK Tile's attention (FMHA) kernel families share, forward and backward.

`k` is never the keys here. It holds tuning parameters such as `block_m`, for one kernel or as numpy
columns for many (a `Grid`). A rule is a pair: the reason for rejection, and a mask of the kernels
that pass.
"""

from abc import abstractmethod
from typing import Any

import numpy as np

from tuner import dtypes
from tuner.backends.ck import xdl
from tuner.backends.ck.family import CkFamily
from tuner.build.recipe import Recipe
from tuner.devices import Device
from tuner.kernels.candidate import Candidate
from tuner.kernels.grid import Grid, Rules, is_power_of_two
from tuner.ops.attention import Attention

HEAD_DIMS = (64, 128, 256)
ELEMENT_BYTES = 2


class FmhaFamily(CkFamily[Attention]):
    """The base of the attention families, whose kernels all have an `occupancy` parameter.

    The compiler is asked to limit a thread's registers so that `occupancy` waves fit on each SIMD.
    A kernel that needs more registers than that spills.
    """

    problem_type = Attention
    tile_fields = ("block_m", "block_n")

    @abstractmethod
    def lds_bytes(self, k: Any, problem: Attention) -> Any:
        """Returns the LDS that one block uses."""

    @abstractmethod
    def registers(self, k: Any, problem: Attention) -> Any:
        """Estimates the registers that one thread needs."""

    def template_arguments(self, k: Any, problem: Attention) -> dict[str, Any]:
        """Returns the values with which the family's C++ template is rendered."""
        p = problem
        return {"k": k, "dtype": p.dtype, "head_dim": p.head_dim, "causal": p.causal}

    def kernel_rules(self, k: Grid, problem: Attention, device: Device) -> Rules:
        """Yields the rules that a kernel must pass at any sizes."""
        yield "a block size is not a power of two", is_power_of_two(k.block_m * k.block_n)
        yield "the occupancy is not 1 to 8", (k.occupancy >= 1) & (k.occupancy <= 8)

    def shape_rules(self, k: Grid, problem: Attention, device: Device) -> Rules:
        """Yields the rules that depend on `head_dim`, such as the limits of LDS and registers."""
        yield "head_dim is not 64, 128 or 256", problem.head_dim in HEAD_DIMS
        simd_registers = self.registers(k, problem) * k.occupancy
        yield from xdl.resource_rules(self.lds_bytes(k, problem), simd_registers, device)

    def resources(self, k: Any, problem: Attention) -> dict[str, Any]:
        """Returns each kernel's LDS and registers, as keyword arguments of the cost model's input.

        The feature `over_registers` is a penalty that ranks a kernel lower, if the kernel spills or
        is a duplicate of another.
        """
        wanted = self.registers(k, problem)
        allowed = xdl.MAX_REGISTERS / k.occupancy
        spill_penalty = np.maximum(0, wanted / allowed - 1)
        # A kernel of 160 registers fits three times in a SIMD's 512, so an `occupancy` of 1, 2 or 3
        # gives the same code. The kernels with 1 and 2 count as duplicates of the one with 3.
        is_duplicate = wanted * (k.occupancy + 1) <= xdl.MAX_REGISTERS
        penalty = spill_penalty + np.where(is_duplicate, 1 / 8, 0)
        return {
            "lds_bytes": self.lds_bytes(k, problem),
            "registers": np.minimum(wanted, allowed),
            "features": {"over_registers": penalty},
        }

    def recipes(self, problem: Attention, device: Device, candidate: Candidate) -> list[Recipe]:
        """Returns the C++ source and flags to compile for the candidate, as a list of one."""
        k = self.parameters(problem, candidate)
        arguments = self.template_arguments(k, problem)
        # This sort key puts similar kernels next to each other, to be compiled in one batch.
        batch_order = (problem.dtype, problem.head_dim, candidate.kernel)
        return self.render(problem, device, candidate, arguments, batch_order)


def example(**fields: Any) -> Attention:
    """Returns a small problem, with which a family tests whether a toolchain can build it."""
    return Attention(batch=1, heads=2, seq=64, head_dim=64, dtype="bf16", causal=True, **fields)


def sizes(p: Attention) -> tuple[int, ...]:
    """Returns the launch's integers, in the order of the `Sizes` struct in the templates."""
    softmax_scale_bits = dtypes.float_bits(p.scale)  # a launch passes only integers
    return p.batch, p.heads, p.kv_heads, p.seq, p.keys, p.head_dim, softmax_scale_bits


def fits_buffer(
    rows: Any, heads: int, problem: Attention, element_bytes: int = ELEMENT_BYTES
) -> Any:
    """Returns whether a tensor of `rows` x `heads` x `head_dim` fits CK's 32-bit offsets.

    The last tile may reach past the tensor's end, and those offsets must not wrap either. So `rows`
    must include that overhang.
    """
    return rows * float(heads * problem.head_dim * element_bytes) < xdl.MAX_BUFFER_BYTES
