"""Describes each supported GPU. Rates are the makers' dense datasheet figures."""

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

    To recognise a new GPU, add it to `ARCHITECTURES` and one of its cards to `CARDS`. Families
    whose matrix unit or wave size it lacks then refuse it.
    """

    vendor: str
    matrix_unit: MatrixUnit
    wave_size: int
    lds_bytes: int
    """The shared memory that one block can have."""
    registers_per_cu: int
    """The count of 32-bit registers, over all lanes."""
    flops_per_clock: Mapping[str, int]
    """The matrix operations that one CU does in a clock, for each type that it supports."""
    has_fnuz_fp8: bool = False
    """Whether fp8 is e4m3fnuz, whose largest value is 240, and not OCP's e4m3fn."""
    has_double_k_mfma: bool = False
    """Whether it has CDNA 4's matrix instructions, which take twice as much of K as CDNA 3's."""
    has_wide_lds_loads: bool = False
    """Whether a thread can load 16 bytes from memory straight into LDS."""

    @property
    def has_xdl(self) -> bool:
        """Whether it runs kernels that are written for MFMA instructions and waves of 64."""
        return self.matrix_unit is MatrixUnit.MFMA and self.wave_size == 64

    @property
    def has_microscaling(self) -> bool:
        """Whether its matrix instructions apply the scales of the MX formats."""
        return "fp4" in self.flops_per_clock


def _rates(half: int, **others: int) -> dict[str, int]:
    """Returns `flops_per_clock`, given the rate of the 16-bit types. int8 runs twice as fast."""
    return {"bf16": half, "fp16": half, "int8": 2 * half} | others


ARCHITECTURES = {
    "gfx942": Architecture(
        "amd", MatrixUnit.MFMA, 64, 64 * KIB, 131072, _rates(2048, fp8=4096), has_fnuz_fp8=True
    ),
    "gfx950": Architecture(
        "amd",
        MatrixUnit.MFMA,
        64,
        160 * KIB,
        131072,
        _rates(4096, fp8=8192, fp4=16384),
        has_double_k_mfma=True,
        has_wide_lds_loads=True,
    ),
    "sm80": Architecture("nvidia", MatrixUnit.MMA, 32, 163 * KIB, 65536, _rates(2048)),
    "sm90": Architecture("nvidia", MatrixUnit.WGMMA, 32, 227 * KIB, 65536, _rates(4096, fp8=8192)),
}


@dataclass(frozen=True)
class Device:
    """One GPU model. Tables are keyed by `gfx` and `cu_num` alone."""

    gfx: str
    cu_num: int
    card: str
    clock_mhz: int
    bandwidth_gb_s: float
    memory_bytes: int
    last_cache_bytes: int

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
    package: str = ""
    """The host and PCI slot of the physical card, or empty if they are not known. Partitions of
    one card have the same value. They share its memory and power, and spoil each other's times."""
    libraries: str = ""
    """The versions of torch's BLAS libraries. A solution's number is valid only for these."""


CARDS = {
    device.card.lower(): device
    for device in (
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
    relatives = [device for device in CARDS.values() if device.gfx == gfx]
    if not relatives:
        raise _unsupported(gfx)
    named = [device for device in relatives if device.card in card.upper()]
    whole = next((device for device in named + relatives if device.cu_num == cu_num), None)
    if whole:
        return replace(whole, card=card or whole.card)
    parent = (named + relatives)[0]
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
    match = re.fullmatch(r"(\w+?)(?:(?::|_cu)([1-9]\d{0,3}))?", name)
    if match and match[1] in ARCHITECTURES:
        usual = next(device for device in CARDS.values() if device.gfx == match[1])
        return describe(match[1], int(match[2] or usual.cu_num))
    if match and re.fullmatch(r"gfx[0-9a-f]{3,4}|sm[0-9]{2,3}", match[1]):
        raise _unsupported(match[1])
    raise TuneError(
        f"unknown target '{text}'; use one of {', '.join(CARDS)}, or ARCH:CUS such as "
        f"gfx942:304 with ARCH one of {', '.join(ARCHITECTURES)}"
    )
