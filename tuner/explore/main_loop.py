"""Finds the main loop in AMD's or NVIDIA's assembly, and counts its instructions by category.

`tune show` prints these counts. In a GEMM, the main loop is the loop over K.
"""

import re
from collections import Counter
from typing import NamedTuple

MATRIX = "matrix"
_CATEGORY_PATTERNS = {
    # An instruction belongs to the first category whose pattern matches the start of its name.
    # AMD's names are in lower case, and NVIDIA's in upper case.
    MATRIX: r"v_s?mfma|[HIQ]G?MMA",
    "spills": r"scratch_|LDL|STL",
    "global loads": r"(buffer|global|flat)_load|LDG(?!DEPBAR)|UTMALDG",
    "global stores": r"(buffer|global|flat)_(store|atomic)|STG|RED\b|ATOMG|UTMASTG",
    "LDS reads": r"ds_read|LDS",
    "LDS writes": r"ds_write|STS",
    "waits": r"s_waitcnt|s_nop|DEPBAR|LDGDEPBAR|WARPGROUP",
    "barriers": r"s_barrier|BAR",
    "AGPR moves": r"v_accvgpr",
    "scalar": r"s_|U[A-Z]|BRA",
    "vector": r"",
}
# A label is `<L3>:` in AMD's assembly, and `.L_x_3:` in NVIDIA's.
_LABEL = re.compile(r"<(L\d+)>:|(\.L_x_\d+):")
# Captures an instruction's name and its operands. Before the name, NVIDIA's lines have an address
# such as `/*01a0*/`, and may have a predicate such as `@!P0`. Both are skipped.
_INSTRUCTION = re.compile(r"\s+(?:/\*[0-9a-f]+\*/\s+(?:@\S+\s+)?)?([A-Za-z][\w.]*)(.*)")
_BRANCH_TARGET = re.compile(r"\bL\d+\b|\.L_x_\d+")


class InstructionMix(NamedTuple):
    """Counts the instructions of a kernel's main loop by category."""

    is_loop: bool
    """False if the kernel has no loop, as when K is short. The whole kernel is then counted."""
    counts: dict[str, int]
    matrix_instructions: list[str]
    """The distinct names of the matrix instructions, such as `v_mfma_f32_16x16x16_bf16`."""


def instruction_mix(assembly: str) -> InstructionMix:
    """Returns the mix of the loop with the most matrix instructions, else of the longest loop."""
    instructions: list[str] = []
    label_positions: dict[str, int] = {}  # the index of the instruction that follows each label
    loops: list[list[str]] = []
    for line in assembly.splitlines():
        if label := _LABEL.match(line):
            amd_label, nvidia_label = label.groups()
            label_positions[amd_label or nvidia_label] = len(instructions)
        elif instruction := _INSTRUCTION.match(line):
            name, operands = instruction.groups()
            instructions.append(name)
            # A branch to a label that was already seen goes backwards, and so closes a loop.
            target = _BRANCH_TARGET.search(operands)
            if target and target.group() in label_positions:
                loop_start = label_positions[target.group()]
                loops.append(instructions[loop_start:])

    # In a matrix kernel, a loop with no matrix instructions is never the main loop. An example is
    # the retry loop of an atomic add.
    if _matrix_count(instructions):
        loops = [loop for loop in loops if _matrix_count(loop)]
    body = max(loops, key=lambda loop: (_matrix_count(loop), len(loop)), default=instructions)
    counts = Counter(map(_category, body))
    return InstructionMix(
        is_loop=bool(loops),
        counts={category: counts[category] for category in _CATEGORY_PATTERNS if counts[category]},
        matrix_instructions=sorted({name for name in body if _category(name) == MATRIX}),
    )


def _category(instruction: str) -> str:
    return next(
        category
        for category, pattern in _CATEGORY_PATTERNS.items()
        if re.match(pattern, instruction)
    )


def _matrix_count(instructions: list[str]) -> int:
    return sum(1 for name in instructions if re.match(_CATEGORY_PATTERNS[MATRIX], name))
