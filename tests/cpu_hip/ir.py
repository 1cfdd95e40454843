"""Just enough reading of LLVM's textual IR to cut one kernel out of a module."""

import re
from dataclasses import dataclass

NAME = r'(?:"[^"]*"|[-\w.$]+)'
GLOBAL = re.compile(f"@{NAME}")
SCALAR_BYTES = {"half": 2, "bfloat": 2, "float": 4, "double": 8, "ptr": 8}
_PUNCTUATION = re.compile(r'"[^"]*"|[][(){}<>, ]')


def split(text: str, separator: str = ",") -> list[str]:
    """Split at the separators outside quotes and brackets, up to an unmatched closing bracket."""
    parts, start, end, depth = [], 0, len(text), 0
    for mark in _PUNCTUATION.finditer(text):
        depth += (mark[0] in "[({<") - (mark[0] in "])}>")
        if depth < 0:
            end = mark.start()
            break
        if depth == 0 and mark[0] == separator:
            parts.append(text[start : mark.start()])
            start = mark.end()
    return [part.strip() for part in (*parts, text[start:end]) if part.strip()]


def align_up(offset: int, alignment: int) -> int:
    return -(-offset // alignment) * alignment


def stated_alignment(text: str) -> int:
    stated = re.search(r"\balign (\d+)", text)
    return int(stated[1]) if stated else 1


@dataclass(frozen=True)
class Module:
    types: dict[str, str]  # %name -> its body
    symbols: dict[str, str]  # @name -> the whole variable, declaration or definition
    attributes: dict[str, str]  # #number -> a function's attributes

    @classmethod
    def parse(cls, text: str) -> "Module":
        entities = re.findall(r"^(?:define .*\n(?:(?!\}).*\n)*\}|declare .*|@.*)", text, re.M)
        return cls(
            types=dict(re.findall(rf"^(%{NAME}) = type (.*)", text, re.M)),
            symbols={GLOBAL.search(entity)[0]: entity for entity in entities},
            attributes=dict(re.findall(r"^attributes (#\d+) = (.*)", text, re.M)),
        )

    def max_block_size(self, definition: str) -> int:
        """A kernel's launch bound."""
        attributes = self.attributes[re.search(r" (#\d+)", definition)[1]]
        return int(re.search(r'"amdgpu-flat-work-group-size"="\d+,(\d+)"', attributes)[1])

    def reachable(self, root: str) -> dict[str, str]:
        """The symbol `root` and all that it refers to."""
        found, pending = {}, [root]
        while pending:
            name = pending.pop()
            if name in self.symbols and name not in found:
                found[name] = self.symbols[name]
                pending += GLOBAL.findall(found[name])
        return found

    def layout(self, type_: str) -> tuple[int, int]:
        """The size and the alignment of a type, in bytes."""
        type_ = self.types.get(type_, type_)
        if sequence := re.fullmatch(r"([<\[])(\d+) x (.*).", type_):
            size, alignment = self.layout(sequence[3])
            size *= int(sequence[2])
            if sequence[1] == "<":
                size = alignment = 1 << (size - 1).bit_length()
            return size, alignment
        if "{" in type_:
            return self._struct_layout(type_)
        size = SCALAR_BYTES.get(type_) or -(-int(type_.removeprefix("i")) // 8)
        return size, size

    def _struct_layout(self, type_):
        size, largest = 0, 1
        for field in split(type_.partition("{")[2]):
            field_size, alignment = self.layout(field)
            if type_.startswith("<"):  # packed
                alignment = 1
            size, largest = align_up(size, alignment) + field_size, max(largest, alignment)
        return align_up(size, largest), largest
