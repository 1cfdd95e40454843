"""Find the embedded bitcode in a fat binary or a bare code object that lies in memory."""

import ctypes
import struct

BUNDLE_MAGIC = b"__CLANG_OFFLOAD_BUNDLE__"
ELF_MAGIC = b"\x7fELF"
ELF_MACHINES = {0x4C: "gfx942", 0x4F: "gfx950"}


def bitcode_for(image: int, gfx: str) -> bytes:
    """The bitcode of the code object for `gfx` in the image at this address."""
    targets = {_target(elf): elf for elf in _code_objects(image)}
    if gfx not in targets:
        raise ValueError(f"the device is {gfx}, but the code is for {', '.join(targets)}")
    return _bitcode_section(targets[gfx])


def _read(layout, address):
    return struct.unpack(layout, ctypes.string_at(address, struct.calcsize(layout)))


def _code_objects(image):
    if ctypes.string_at(image, len(ELF_MAGIC)) == ELF_MAGIC:
        yield image
        return
    if ctypes.string_at(image, len(BUNDLE_MAGIC)) != BUNDLE_MAGIC:
        raise ValueError("the image is neither a code object nor an uncompressed offload bundle")
    (count,) = _read("<Q", image + len(BUNDLE_MAGIC))
    entry = image + len(BUNDLE_MAGIC) + 8
    for _ in range(count):
        offset, size, name_size = _read("<3Q", entry)
        entry += 24 + name_size
        if size:  # the host's entry is empty
            yield image + offset


def _target(elf):
    (machine,) = _read("<48xB", elf)
    return ELF_MACHINES.get(machine, f"machine {machine:#x}")


def _bitcode_section(elf):
    table, entry_size, count, names_index = _read("<40xQ10x3H", elf)
    sections = [_read("<I20x2Q", elf + table + index * entry_size) for index in range(count)]
    names = elf + sections[names_index][1]
    for name, offset, size in sections:
        if ctypes.string_at(names + name) == b".llvmbc":
            return ctypes.string_at(elf + offset, size)
    raise ValueError("the code object holds no IR: compile it with cpu_hip.COMPILE_FLAGS")
