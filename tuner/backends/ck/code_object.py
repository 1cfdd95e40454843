"""Reads a compiled AMD kernel's registers, spills, LDS and instructions.

A code object is the ELF file that the GPU loads. The compiler describes each kernel in the file's
notes, as msgpack. Each `library` argument here is either a bare code object, as Triton and FlyDSL
produce, or a host library with a code object inside, as a CK build is.
"""

import io
from typing import Any

from tuner.build.recipe import Resources
from tuner.devices import ARCHITECTURES
from tuner.values import round_up

REGISTERS_PER_SIMD_LANE = 512
REGISTER_GRANULE = 8  # a wave's registers are allocated in multiples of this
MAX_WAVES_PER_SIMD = 8
SIMDS_PER_CU = 4


def kernel_resources(library: bytes, gfx: str, symbol: str, threads: int = 0) -> Resources:
    """Returns the resources of the kernel whose name contains `symbol`.

    A symbol may be part of several kernels' names, such as a GEMM and the kernel that zeroes its
    result. The kernel with the most spills, and then the most registers, is reported.

    `threads` is the size of a block, if it can be smaller than the kernel's launch bound.
    """
    kernels = [kernel for kernel in _kernel_notes(library) if symbol in kernel[".name"]]
    matching = [_resources(kernel, gfx, threads) for kernel in kernels]
    return max(matching, key=lambda use: (use.spills, use.registers), default=Resources())


def kernel_addresses(library: bytes, symbol: str) -> tuple[int, int]:
    """Returns where the longest kernel whose name contains `symbol` starts and ends."""
    entries = device_code(library).get_section_by_name(".dynsym").iter_symbols()
    matching = [entry for entry in entries if symbol in entry.name]
    kernel = max(matching, key=lambda entry: entry["st_size"])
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
    elf_start = bundle.index(b"\x7fELF")  # the bundle has a header of its own before the ELF file
    return ELFFile(io.BytesIO(bundle[elf_start:]))


def _kernel_notes(library: bytes) -> list[dict[str, Any]]:
    """Returns the compiler's description of each kernel, with keys such as `.vgpr_count`."""
    import msgpack

    kernels = []
    for note in device_code(library).get_section_by_name(".note").iter_notes():
        if note["n_name"] == "AMDGPU":
            metadata = msgpack.unpackb(note["n_descdata"])
            kernels += metadata["amdhsa.kernels"]
    return kernels


def _resources(kernel: dict[str, Any], gfx: str, threads: int) -> Resources:
    """Reads one kernel's notes, and derives how many waves fit on a SIMD (the occupancy)."""
    registers, lds_bytes = kernel[".vgpr_count"], kernel[".group_segment_fixed_size"]
    allocated_registers = round_up(max(registers, 1), REGISTER_GRANULE)
    waves_by_registers = REGISTERS_PER_SIMD_LANE // allocated_registers
    waves_per_block = (threads or kernel[".max_flat_workgroup_size"]) // kernel[".wavefront_size"]
    blocks_by_lds = ARCHITECTURES[gfx].lds_bytes // max(lds_bytes, 1)
    waves_by_lds = blocks_by_lds * waves_per_block // SIMDS_PER_CU
    occupancy = max(1, min(MAX_WAVES_PER_SIMD, waves_by_registers, waves_by_lds))
    return Resources(registers, kernel[".vgpr_spill_count"], lds_bytes, occupancy)
