"""Lets the search tune Triton's AMD-only compiler options, for our GEMM, MoE and attention kernels.

On AMD, a kernel's name ends with these options in order, as in `_i16_e2_p1_buffer`. A name with no
such ending leaves the options to the compiler. Names on NVIDIA never have the ending.

- `nonkdim`: the side of the matrix instruction (`matrix_instr_nonkdim`).
- `waves_per_eu`: the exact number of waves on a SIMD. The compiler caps the registers so that
  this many waves fit, and pads the registers so that no more fit. 0 leaves the number open.
- `kpack`: 2 reads twice as much of LDS at a time. Only gfx942 has this option.
- `loads`: `buffer` loads take 32-bit offsets and need no branch for a mask, while `global` loads
  reach past 2 GiB.

`k` holds these options and the tile's sizes, for one kernel or as numpy columns for many. A rule is
a pair: the reason for rejection, and a mask of the kernels that pass.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np

from tuner.devices import Device
from tuner.kernels.grid import Grid, Rules, ceil_div
from tuner.kernels.naming import NameFormat
from tuner.kernels.space import Axes

# The value of each option that leaves the choice to the compiler.
UNSET: dict[str, int | str] = {"nonkdim": 0, "waves_per_eu": 0, "kpack": 1, "loads": "global"}
COMPILER_OPTIONS = "_i{nonkdim}_e{waves_per_eu}_p{kpack}"
MAX_BUFFER_BYTES = 2**31
SIMD_REGISTERS = 512
REGISTER_GRANULE = 8
# `worth_trying` multiplies its count of registers by this factor, because Triton also needs
# registers for addresses and operands. The value is that of Triton 3.8 on gfx942.
REGISTER_OVERHEAD = 1.4
# From Triton 3.8, gfx950 copies straight to LDS. Each stage's buffer is padded by this factor.
ASYNC_PADDING = 1.125


class NamesWithOptions(NameFormat):
    """A format for kernel names, which end with AMD's options unless all of those are unset."""

    def __init__(self, pattern: str, ending: str = COMPILER_OPTIONS + "_{loads}") -> None:
        super().__init__(pattern + ending, loads=("buffer", "global"))
        self._unset_ending = ending.format_map(UNSET)

    def format(self, parameters: Mapping[str, int | str]) -> str:
        return super().format(parameters).removesuffix(self._unset_ending)

    def parse(self, name: str) -> dict[str, int | str] | None:
        return super().parse(name) or super().parse(name + self._unset_ending)


def generate(axes: Axes, device: Device) -> Grid:
    """Returns every combination of the axes. On NVIDIA, AMD's options stay unset."""
    if device.is_amd:
        return Grid.product(**axes)
    unset_axes = {name: (value,) for name, value in UNSET.items()}
    return Grid.product(**{**axes, **unset_axes})


def options(k: Any) -> dict[str, int | str]:
    """Returns the options that one kernel sets, without those that it leaves to the compiler."""
    return {name: getattr(k, name) for name, unset in UNSET.items() if getattr(k, name) != unset}


def kernel_rules(k: Grid, device: Device) -> Rules:
    """Yields the rules for the values that AMD's options may take on this device."""
    if not device.is_amd:
        for name, unset in UNSET.items():
            yield f"only AMD has {name}", getattr(k, name) == unset
        return
    yield "nonkdim is not 16 or 32", np.isin(k.nonkdim, (0, 16, 32))
    yield "nonkdim is over a side of the tile", k.nonkdim <= np.minimum(k.block_m, k.block_n)
    yield "waves_per_eu is over 8", k.waves_per_eu <= 8
    valid_kpacks = (1, 2) if device.gfx == "gfx942" else (1,)
    yield "kpack is not 1, or 2 on gfx942", np.isin(k.kpack, valid_kpacks)


def shape_rules(k: Grid, largest_bytes: Any) -> Rules:
    """Yields the size limit of buffer loads. `largest_bytes` is the largest tensor's size."""
    fits = largest_bytes < MAX_BUFFER_BYTES
    yield "buffer loads need every tensor to be under 2 GiB", (k.loads == "global") | fits


def worth_trying(
    k: Grid, device: Device, *, largest_bytes: Any, step_bytes: Any, registers: Any
) -> Rules:
    """Yields the rules that prune unpromising options from the default space.

    `step_bytes` is what one pipeline stage loads, and `registers` is the count of registers that
    one thread's accumulators take.
    """
    if not device.is_amd:
        yield "NVIDIA's matrix instructions want four warps", k.warps >= 4
        return
    needs_global_loads = largest_bytes >= MAX_BUFFER_BYTES
    yield "global loads are not needed under 2 GiB", (k.loads == "buffer") | needs_global_loads
    yield "AMD gains nothing from over three stages", k.stages <= 3
    if device.architecture.has_wide_lds_loads:
        fits = k.stages * step_bytes * ASYNC_PADDING <= device.architecture.lds_bytes
        yield "LDS is over the limit with asynchronous copies", fits
    # A block's warps are spread over a CU's four SIMDs. A block of 8 warps puts 2 waves on each, so
    # asking for `waves_per_eu` of 1 or 2 makes no room for a second block.
    block_waves_per_simd = ceil_div(k.warps, 4)
    is_pointless = (k.waves_per_eu > 0) & (k.waves_per_eu <= block_waves_per_simd)
    yield "one block already has waves_per_eu waves", ~is_pointless
    waves_per_simd = np.maximum(k.waves_per_eu, block_waves_per_simd)
    # The next step's operands wait in registers too. A register has 4 bytes, and a warp 64 threads.
    prefetch_registers = step_bytes / (4 * 64 * k.warps)
    thread_registers = REGISTER_OVERHEAD * (registers + prefetch_registers)
    yield "registers would spill", thread_registers * waves_per_simd <= SIMD_REGISTERS


def padded_registers(k: Grid, registers: Any) -> Any:
    """Returns the registers that a thread occupies once the compiler has obeyed `waves_per_eu`.

    With `waves_per_eu` = 2, a kernel that needs 68 registers gets 169, since a third wave would
    fit on the SIMD with 168.
    """
    # In that example, each of three waves could have 512 // 3 = 170, or 168 in whole granules.
    share_with_extra_wave = SIMD_REGISTERS // (k.waves_per_eu + 1)
    most_with_extra_wave = share_with_extra_wave // REGISTER_GRANULE * REGISTER_GRANULE
    padded = np.maximum(registers, most_with_extra_wave + 1)
    return np.where(k.waves_per_eu > 0, padded, registers)


def handicap(k: Grid, device: Device) -> Any:
    """Returns a factor on each kernel's estimated time, which ranks AMD's usual options first.

    Those are two stages, `nonkdim` = 16, `waves_per_eu` = 0 and `kpack` = 1. The penalties are
    chosen by reasoning, because the cost model was fitted only to times on NVIDIA.
    """
    if not device.is_amd:
        return 1
    options_penalty = (
        np.where(k.nonkdim != 16, 0.03, 0)
        + np.where(k.waves_per_eu != 0, 0.01, 0)
        + np.where(k.kpack != 1, 0.01, 0)
    )
    stages_penalty = np.where(k.stages != 2, 0.15, 0)
    return 1 + options_penalty + stages_penalty
