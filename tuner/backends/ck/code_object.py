"""Reads registers, spills and LDS from the notes of a code object, bare or inside a library."""

import io
from collections.abc import Sequence
from typing import Any

from tuner.build.recipe import Resources
from tuner.devices import ARCHITECTURES

REGISTERS_PER_SIMD_LANE = 512
MAX_WAVES_PER_SIMD = 8


def kernel_resources(library: bytes, gfx: str, symbols: Sequence[str]) -> list[Resources]:
    """Returns, for each symbol, the resources of the heaviest kernel whose name contains it."""
    kernels = _kernel_notes(library)
    resources = []
    for symbol in symbols:
        own = [_resources(kernel, gfx) for kernel in kernels if symbol in kernel[".name"]]
        resources.append(max(own, key=lambda r: (r.spills, r.registers), default=Resources()))
    return resources


def kernel_addresses(library: bytes, symbol: str) -> tuple[int, int]:
    """Returns where the longest kernel whose name contains `symbol` starts and ends."""
    entries = device_code(library).get_section_by_name(".dynsym").iter_symbols()
    kernel = max((entry for entry in entries if symbol in entry.name), key=lambda e: e["st_size"])
    return kernel["st_value"], kernel["st_value"] + kernel["st_size"]


def machine_code(library: bytes) -> tuple[bytes, list[dict[str, Any]]]:
    """Returns the instructions of all kernels, and each kernel's registers, LDS and arguments."""
    return device_code(library).get_section_by_name(".text").data(), _kernel_notes(library)


def device_code(library: bytes) -> Any:
    """Returns the GPU's ELF file, which a host library holds in its `.hip_fatbin` section."""
    from elftools.elf.elffile import ELFFile

    elf = ELFFile(io.BytesIO(library))
    if elf["e_machine"] == "EM_AMDGPU":
        return elf
    section: Any = elf.get_section_by_name(".hip_fatbin")
    bundle = section.data()
    return ELFFile(io.BytesIO(bundle[bundle.index(b"\x7fELF") :]))


def _kernel_notes(library: bytes) -> list[dict[str, Any]]:
    import msgpack

    notes = device_code(library).get_section_by_name(".note").iter_notes()
    metadata = [msgpack.unpackb(note["n_descdata"]) for note in notes if note["n_name"] == "AMDGPU"]
    return [kernel for document in metadata for kernel in document["amdhsa.kernels"]]


def _resources(kernel: dict[str, Any], gfx: str) -> Resources:
    registers, lds_bytes = kernel[".vgpr_count"], kernel[".group_segment_fixed_size"]
    by_registers = REGISTERS_PER_SIMD_LANE // max(8, -(-registers // 8) * 8)
    waves_per_block = kernel[".max_flat_workgroup_size"] // kernel[".wavefront_size"]
    by_lds = ARCHITECTURES[gfx].lds_bytes // max(lds_bytes, 1) * waves_per_block // 4
    occupancy = max(1, min(MAX_WAVES_PER_SIMD, by_registers, by_lds))
    return Resources(registers, kernel[".vgpr_spill_count"], lds_bytes, occupancy)
