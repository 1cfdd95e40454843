"""Describes each supported GPU. Rates are the makers' datasheet figures for dense matrices.

An `Architecture` is an instruction set, such as gfx942. A `Device` is a GPU model, such as MI300X,
and `CARDS` lists the known models. A `Card` is one installed GPU, with its driver's versions.
"""

import enum
import functools
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace

from tuner.errors import TuneError

KIB, MIB, GIB = 2**10, 2**20, 2**30


class MatrixUnit(enum.Enum):
    """The kind of matrix instruction that a GPU has. A kernel is written for one kind."""

    MFMA = "AMD's CDNA GPUs, for which CK calls these instructions XDL"
    WMMA = "AMD's RDNA GPUs, and gfx1250"
    MMA = "NVIDIA's tensor cores, driven by one warp"
    WGMMA = "NVIDIA Hopper's tensor cores, driven by four warps"


@dataclass(frozen=True)
class Architecture:
    """Holds the facts that kernel families need, so that none has to test for a GPU's name.

    To recognise a new GPU, add it to `ARCHITECTURES` and one of its cards to `CARDS`. A kernel
    family that needs another matrix unit or wave size then refuses that GPU.
    """

    vendor: str
    matrix_unit: MatrixUnit
    wave_size: int
    lds_bytes: int
    """The shared memory that one block can have."""
    registers_per_cu: int
    """The count of 32-bit registers, over all lanes."""
    flops_per_clock: Mapping[str, int]
    """The matrix operations that one CU does in a clock, for each supported element type."""
    has_fnuz_fp8: bool = False
    """Whether fp8 is e4m3fnuz, whose largest value is 240, and not OCP's e4m3fn."""
    has_double_k_mfma: bool = False
    """Whether the GPU has CDNA 4's matrix instructions, whose K is twice that of CDNA 3's."""
    has_wide_lds_loads: bool = False
    """Whether a thread can load 16 bytes from memory straight into LDS."""

    @property
    def has_xdl(self) -> bool:
        """Whether the GPU runs kernels that are written for MFMA instructions and waves of 64."""
        return self.matrix_unit is MatrixUnit.MFMA and self.wave_size == 64

    @property
    def has_microscaling(self) -> bool:
        """Whether the GPU's matrix instructions apply the scales of the MX formats."""
        return "fp4" in self.flops_per_clock


def _rates(rate_16_bit: int, **other_rates: int) -> dict[str, int]:
    """Returns `flops_per_clock`, given the rate of the 16-bit types. int8 runs twice as fast."""
    return {"bf16": rate_16_bit, "fp16": rate_16_bit, "int8": 2 * rate_16_bit} | other_rates


ARCHITECTURES = {
    "gfx942": Architecture(
        vendor="amd",
        matrix_unit=MatrixUnit.MFMA,
        wave_size=64,
        lds_bytes=64 * KIB,
        registers_per_cu=131072,
        flops_per_clock=_rates(2048, fp8=4096),
        has_fnuz_fp8=True,
    ),
    "gfx950": Architecture(
        vendor="amd",
        matrix_unit=MatrixUnit.MFMA,
        wave_size=64,
        lds_bytes=160 * KIB,
        registers_per_cu=131072,
        flops_per_clock=_rates(4096, fp8=8192, fp4=16384),
        has_double_k_mfma=True,
        has_wide_lds_loads=True,
    ),
    "sm80": Architecture(
        vendor="nvidia",
        matrix_unit=MatrixUnit.MMA,
        wave_size=32,
        lds_bytes=163 * KIB,
        registers_per_cu=65536,
        flops_per_clock=_rates(2048),
    ),
    "sm90": Architecture(
        vendor="nvidia",
        matrix_unit=MatrixUnit.WGMMA,
        wave_size=32,
        lds_bytes=227 * KIB,
        registers_per_cu=65536,
        flops_per_clock=_rates(4096, fp8=8192),
    ),
}


@dataclass(frozen=True)
class Device:
    """One GPU model. Tables are keyed by `gfx` and `cu_num` alone."""

    gfx: str
    cu_num: int
    card: str
    """The model's name, such as MI300X."""
    clock_mhz: int
    bandwidth_gb_s: float
    memory_bytes: int
    last_cache_bytes: int
    """The size of the last-level cache."""

    @property
    def architecture(self) -> Architecture:
        return ARCHITECTURES[self.gfx]

    @property
    def is_amd(self) -> bool:
        return self.architecture.vendor == "amd"

    @property
    def key(self) -> tuple[str, int]:
        return self.gfx, self.cu_num

    @property
    def folder(self) -> str:
        return folder_name(self.gfx, self.cu_num)

    def flops_per_us(self, dtype: str) -> float:
        return self.architecture.flops_per_clock[dtype] * self.cu_num * self.clock_mhz

    @property
    def bytes_per_us(self) -> float:
        return self.bandwidth_gb_s * 1e3


@dataclass(frozen=True)
class Card:
    """One GPU of a machine."""

    device: Device
    driver: str
    """The versions of torch and the GPU runtime."""
    label: str
    """The name of this GPU in messages."""
    package: str = ""
    """The host and PCI slot of the physical card, or empty if they are not known. Partitions of
    one card have the same value. Such partitions share memory and power, so work on one disturbs
    the timings of another."""
    libraries: str = ""
    """The versions of torch's BLAS libraries. A library numbers its kernels (its solutions), and
    such a number is valid only with the same versions."""


CARDS = {
    device.card.lower(): device
    for device in (
        # gfx, CUs, name, clock in MHz, bandwidth in GB/s, memory, last-level cache
        Device("gfx942", 304, "MI300X", 2100, 5300, 192 * GIB, 256 * MIB),
        Device("gfx942", 304, "MI325X", 2100, 6000, 256 * GIB, 256 * MIB),
        Device("gfx942", 228, "MI300A", 2100, 5300, 128 * GIB, 256 * MIB),
        Device("gfx942", 80, "MI308X", 2100, 5300, 192 * GIB, 256 * MIB),
        Device("gfx950", 256, "MI355X", 2400, 8000, 288 * GIB, 256 * MIB),
        Device("gfx950", 256, "MI350X", 2200, 8000, 288 * GIB, 256 * MIB),
        Device("sm80", 108, "A100", 1410, 2039, 80 * GIB, 40 * MIB),
        Device("sm90", 132, "H100", 1830, 3350, 80 * GIB, 50 * MIB),
        Device("sm90", 132, "H200", 1830, 4800, 141 * GIB, 60 * MIB),
    )
}
DEFAULT_TARGET = CARDS["mi300x"]

# Each model has several ids, for its virtual functions and its other editions.
_AMD_PCI_IDS = {
    "MI300A": (0x74A0, 0x74B4),
    "MI300X": (0x74A1, 0x74A9, 0x74B5, 0x74BD),
    "MI308X": (0x74A2, 0x74A8, 0x74B6, 0x74BC),
    "MI325X": (0x74A5, 0x74B9),
    "MI350X": (0x75A0, 0x75B0),
    "MI355X": (0x75A3, 0x75B3),
}


def card_name(reported: str, pci_id: int | None = None) -> str:
    """Returns one name for each AMD model, whatever the driver or a table's row calls it.

    The PCI id is tried first, because ROCm reads the name from a file that differs between releases
    and is missing from some images.
    """
    by_id = [model for model, ids in _AMD_PCI_IDS.items() if pci_id in ids]
    models = by_id or [model for model in _AMD_PCI_IDS if model in reported.upper()]
    return f"AMD Instinct {models[0]}" if models else reported


@functools.cache
def folder_name(gfx: str, cu_num: int) -> str:
    """Returns the name of a device's folder of tables, even if its architecture is unknown."""
    return f"{gfx}_cu{cu_num}"


def folder_names(keys: Iterable[tuple[str, int]]) -> list[str]:
    return [folder_name(*key) for key in sorted(set(keys))]


@functools.lru_cache(maxsize=256)
def describe(gfx: str, cu_num: int, card: str = "") -> Device:
    """Returns the `Device` for an architecture and a CU count, based on the nearest known card.

    If no card has this CU count, the GPU is taken to be a partition, and gets a share of the card's
    bandwidth in proportion to its CUs.
    """
    same_gfx = [device for device in CARDS.values() if device.gfx == gfx]
    if not same_gfx:
        raise _unsupported(gfx)
    # MI300X and MI325X have the same `gfx` and `cu_num`, so a model that `card` names comes first.
    named = [device for device in same_gfx if device.card in card.upper()]
    models = named + same_gfx
    for model in models:
        if model.cu_num == cu_num:
            return replace(model, card=card or model.card)
    parent = models[0]
    return replace(
        parent,
        cu_num=cu_num,
        card=card or f"{gfx} with {cu_num} CUs",
        bandwidth_gb_s=parent.bandwidth_gb_s * min(1, cu_num / parent.cu_num),
    )


def _unsupported(gfx: str) -> TuneError:
    return TuneError(f"GPU '{gfx}' is not supported; use one of {', '.join(ARCHITECTURES)}")


def parse_target(text: str) -> Device:
    """Parses a card's name such as `mi300x`, or an architecture and CUs such as `gfx942:304`."""
    name = text.strip().lower()
    if name in CARDS:
        return CARDS[name]
    # This matches gfx942, gfx942:304 and gfx942_cu304.
    match = re.fullmatch(r"(\w+?)(?:(?::|_cu)([1-9]\d{0,3}))?", name)
    if match:
        gfx, cu_num = match.groups()
        if gfx in ARCHITECTURES:
            first_model = next(device for device in CARDS.values() if device.gfx == gfx)
            return describe(gfx, int(cu_num or first_model.cu_num))
        if re.fullmatch(r"gfx[0-9a-f]{3,4}|sm[0-9]{2,3}", gfx):
            raise _unsupported(gfx)
    raise TuneError(
        f"unknown target '{text}'; use one of {', '.join(CARDS)}, or ARCH:CUS such as "
        f"gfx942:304 with ARCH one of {', '.join(ARCHITECTURES)}"
    )
