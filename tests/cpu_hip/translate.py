"""Turn one AMDGPU kernel's IR into a host module that exports a `Kernel` (runtime/kernel.h)."""

import re
from collections.abc import Callable

from .calls import CallLowering
from .ir import GLOBAL, Module, align_up, split, stated_alignment

LDS_ADDRESS = 0x200000  # kLdsAddress in runtime/kernel.h

# Applied in order to everything that the kernel reaches.
REWRITES = [
    # Hints and metadata, which refer to tables that are left behind.
    (r".*@llvm\.(experimental\.noalias|donothing|assume|lifetime|dbg|invariant).*", ""),
    (r",? ![\w.]+ !\d+| #\d+|,? comdat\b(\([^)]*\))?", ""),
    # Lanes share one host thread, and change places only inside calls.
    (r'(?m)^  fence .*| syncscope\("[^"]*"\)| noalias\b', ""),
    # The GPU's accesses need no alignment, but the host's vector moves do.
    (r"(?m)^(  (?:\S+ = load|store) (?!atomic).*, align) \d+", r"\1 1"),
    # A buffer resource is its 128 bits, and every other pointer is a host pointer.
    (r"inttoptr (i128 \S+ to ptr addrspace\(8\))", r"bitcast \1"),
    (r"ptr addrspace\(8\)", "i128"),
    (r",? addrspace\(\d\)| amdgpu_kernel| inreg\b", ""),
    (r"\baddrspacecast\b", "bitcast"),
    (r"\bbyref\((?:\"[^\"]*\"|[^)])*\)", ""),
]


def translate(module: Module, kernel: str, is_defined: Callable[[str], bool]) -> str:
    """`is_defined` says whether the runtime exports a symbol."""
    root = f"@{kernel}"
    if root not in module.symbols:
        raise ValueError("the code object has no such kernel")
    symbols = module.reachable(root)
    addresses, lds_bytes = _place_in_lds(module, symbols)
    addresses[root] = "@cpu_hip_body"
    calls = CallLowering(module, is_defined)
    kept = [
        calls.lower(_rewrite(GLOBAL.sub(lambda name: addresses.get(name[0], name[0]), text)))
        for name, text in symbols.items()
        if name == root or (name not in addresses and not name.startswith("@llvm."))
    ]
    types = [_rewrite(f"{name} = type {body}") for name, body in module.types.items()]
    record = _kernel_record(module, symbols[root], lds_bytes)
    return "\n".join([*types, *kept, *calls.definitions(), record])


def _rewrite(text):
    for pattern, replacement in REWRITES:
        text = re.sub(pattern, replacement, text)
    return text


def _place_in_lds(module, symbols):
    """Give each LDS variable a constant address. Dynamic ones all start after the static ones."""
    offsets, dynamic, end = {}, [], 0
    for name, text in symbols.items():
        if variable := re.match(r"@.* addrspace\(3\) global (.*)", text):
            size, alignment = module.layout(split(split(variable[1])[0], " ")[0])
            if size:
                offsets[name] = align_up(end, max(alignment, stated_alignment(text)))
                end = offsets[name] + size
            else:
                dynamic.append(name)
    if dynamic:
        end = align_up(end, max(stated_alignment(symbols[name]) for name in dynamic))
    offsets |= dict.fromkeys(dynamic, end)
    return {name: f"inttoptr (i64 {LDS_ADDRESS + at} to ptr)" for name, at in offsets.items()}, end


def _kernel_record(module, definition, lds_bytes):
    """An entry point that unpacks the argument block, and the record that describes it."""
    lines, operands, places, end = [], [], [], 0
    for index, parameter in enumerate(split(definition.partition("\n")[0].partition("(")[2])):
        words = split(parameter, " ")
        by_reference = next((word[6:-1] for word in words if word.startswith("byref(")), None)
        size, alignment = module.layout(by_reference or words[0])
        offset = align_up(end, stated_alignment(parameter) if by_reference else 1)
        offset = align_up(offset, alignment)
        end = offset + size
        places += [f"i32 {offset}", f"i32 {size}"]
        lines.append(f"%at{index} = getelementptr i8, ptr %block, i64 {offset}")
        if not by_reference:
            lines.append(f"%value{index} = load {words[0]}, ptr %at{index}")
        operands.append(f"{words[0]} %{'at' if by_reference else 'value'}{index}")
    fields = [
        "ptr @cpu_hip_entry",
        "ptr @cpu_hip_places",
        f"i32 {len(operands)}",
        f"i32 {lds_bytes}",
        f"i32 {module.max_block_size(definition)}",
    ]
    return "\n".join(
        [
            "define internal void @cpu_hip_entry(ptr %block) {",
            *lines,
            f"call void @cpu_hip_body({', '.join(operands)})\nret void\n}}",
            f"@cpu_hip_places = internal constant [{len(places)} x i32] [{', '.join(places)}]",
            f"@cpu_hip_kernel = constant {{ ptr, ptr, i32, i32, i32 }} {{ {', '.join(fields)} }}",
        ]
    )
