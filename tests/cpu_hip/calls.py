"""Replace AMDGPU intrinsics and inline assembly with calls into the runtime.

`llvm.amdgcn.ds.bpermute` goes to `INTRINSIC(ds_bpermute)` in runtime/, through a shim that lays
the operands out as a `Call` (runtime/lanes.h). The tables hold only what that rule does not cover.
"""

import re
from collections.abc import Callable

from .ir import Module, split

# Scheduling hints and waits: here memory operations complete at once and in order.
IGNORED_INTRINSICS = re.compile(
    r"sched\.(group\.)?barrier|iglp\.opt|s\.(waitcnt|setprio|nop|sleep)"
)
IGNORED_INSTRUCTIONS = re.compile(r"s_(waitcnt|nop|setprio|sleep|icache_inv)\b.*|")

_MASKED = "v_cmpx_le_u32 exec, 1, $4; {} $0, $1, $2, 0 offen offset:$3; s_mov_b64 exec $5"
# A block of assembly, less its ignored instructions -> the INTRINSIC that takes its inputs.
ASSEMBLY = {
    "s_barrier": "s_barrier",
    "s_mov_b32 m0, $0; buffer_load_dword $1, $2, 0 offen lds": "asm_load_dword_to_lds",
    "s_mov_b32 m0, $0": "asm_set_m0",
    "s_add_u32 m0, $0, m0": "asm_add_to_m0",
    "buffer_load_dword $1, $2, 0 offen offset:$3 lds": "asm_load_dword_to_m0",
    "buffer_load_dwordx4 $1, $2, 0 offen offset:$3 lds": "asm_load_dwordx4_to_m0",
    _MASKED.format("buffer_load_dwordx2"): "asm_load_if",
    _MASKED.format("buffer_load_dwordx4"): "asm_load_if",
    "v_and_b32 $0, $1, $2": "asm_and",
    "v_and_or_b32 $0, $1, $2, $3": "asm_and_or",
    "v_sad_u32 $0, $1, $2, $3": "asm_sad_u32",
}

SLOT_BYTES = 64  # sizeof(Slot)
CALL = re.compile(
    r"^  (?P<assign>%\S+ = )?(?:\w*tail )?call (?P<returns>[^@\n]*?) (?:"
    r'asm [a-z ]*"(?P<assembly>[^"]*)", "(?P<constraints>[^"]*)"'
    r"|@llvm\.(?:amdgcn\.|(?=trap|debugtrap))(?P<intrinsic>[\w.]+)"
    r")\((?P<operands>.*)",
    re.M,
)
TYPE_SUFFIX = re.compile(r"_(v\d+)?(i|f|bf|p)\d+$")


class CallLowering:
    def __init__(self, module: Module, is_defined: Callable[[str], bool]):
        self._module = module
        self._is_defined = is_defined
        self._shims = {}
        self._sites = 0

    def lower(self, text: str) -> str:
        return CALL.sub(self._lower_call, text)

    def definitions(self) -> list[str]:
        """The shims for all the calls lowered so far, and what they need declared."""
        symbols = sorted({symbol for symbol, _, _ in self._shims})
        return [
            *(f"declare void @{symbol}(ptr)" for symbol in symbols),
            *(self._shim(name, *signature) for signature, name in self._shims.items()),
        ]

    def _lower_call(self, call):
        result = split(call["returns"], " ")[-1]
        words = [split(operand, " ") for operand in split(call["operands"])]
        operands = [(word[0], _value(word)) for word in words]
        if call["intrinsic"]:
            if IGNORED_INTRINSICS.fullmatch(call["intrinsic"]):
                return ""
            symbol = self._intrinsic_symbol(call["intrinsic"])
        elif assembly := _instructions(call["assembly"]):
            if assembly not in ASSEMBLY:
                raise NotImplementedError(f"unknown inline assembly `{assembly}`")
            symbol = f"amdgcn_{ASSEMBLY[assembly]}"
        else:
            return _pass_through(call, result, operands)
        signature = (symbol, result, tuple(type_ for type_, _ in operands))
        shim = self._shims.setdefault(signature, f"@cpu_hip_shim{len(self._shims)}")
        self._sites += 1
        zeros = sum(1 << index for index, (_, value) in enumerate(operands) if value == "0")
        arguments = [f"i32 {self._sites}", f"i32 {zeros}", *map(" ".join, operands)]
        return f"  {call['assign'] or ''}call {result} {shim}({', '.join(arguments)})"

    def _intrinsic_symbol(self, intrinsic):
        """The most specific match: overload types are dropped from the end, one at a time."""
        symbol = "amdgcn_" + intrinsic.replace("raw.ptr.", "raw.").replace(".", "_")
        while not self._is_defined(symbol):
            symbol, dropped = TYPE_SUFFIX.subn("", symbol)
            if not dropped:
                raise NotImplementedError(f"unknown intrinsic llvm.amdgcn.{intrinsic}")
        return symbol

    def _shim(self, name, symbol, result, types):
        sizes = [self._module.layout(type_)[0] for type_ in (result, *types) if type_ != "void"]
        if max(sizes, default=0) > SLOT_BYTES:
            raise NotImplementedError(f"{symbol} has an operand of over {SLOT_BYTES} bytes")
        parameters = ["i32 %site", "i32 %zeros", *(f"{t} %{i}" for i, t in enumerate(types))]
        stores = [(0, parameters[0]), (4, parameters[1]), (8, f"i32 {sizes[0] if sizes else 0}")]
        stores += [((2 + i) * SLOT_BYTES, operand) for i, operand in enumerate(parameters[2:])]
        lines = [f"%call = alloca [{(2 + len(types)) * SLOT_BYTES} x i8], align {SLOT_BYTES}"]
        for offset, operand in stores:
            lines.append(f"%at{offset} = getelementptr i8, ptr %call, i64 {offset}")
            lines.append(f"store {operand}, ptr %at{offset}")
        lines.append(f"call void @{symbol}(ptr %call)")
        if result == "void":
            lines.append("ret void")
        else:
            lines.append(f"%slot = getelementptr i8, ptr %call, i64 {SLOT_BYTES}")
            lines += [f"%result = load {result}, ptr %slot", f"ret {result} %result"]
        header = f"define internal {result} {name}({', '.join(parameters)}) {{"
        return "\n".join([header, *lines, "}"])


def _value(words):
    """An operand's value: its last word, or a constant expression such as `inttoptr (...)`."""
    if not words[-1].startswith("("):
        return words[-1]
    start = next(
        i
        for i, word in enumerate(words)
        if re.fullmatch(r"getelementptr|\w+to\w+|bitcast|add|sub|trunc", word)
    )
    return " ".join(words[start:])


def _instructions(assembly):
    lines = re.sub(r"\\09", " ", assembly).split("\\0A")
    instructions = (" ".join(line.partition(";")[0].split()) for line in lines)
    return "; ".join(text for text in instructions if not IGNORED_INSTRUCTIONS.fullmatch(text))


def _pass_through(call, result, operands):
    """Assembly that does nothing: each output is the input tied to it, if there is one."""
    if result == "void":
        return ""
    inputs = [item for item in call["constraints"].split(",") if item[0] not in "=~"]
    tied = {item: operand for item, operand in zip(inputs, operands, strict=True) if item.isdigit()}
    if not result.startswith("{"):
        return f"  {call['assign']}freeze {result} {tied.get('0', (result, 'poison'))[1]}"
    lines, value = [], "poison"
    for index, operand in tied.items():
        name = f"%tied.{call['assign'][1:-3]}.{index}"
        lines.append(f"  {name} = insertvalue {result} {value}, {' '.join(operand)}, {index}")
        value = name
    return "\n".join([*lines, f"  {call['assign']}freeze {result} {value}"])
