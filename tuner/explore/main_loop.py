"""Finds the main loop in AMD's or NVIDIA's assembly, and counts its instructions by kind."""

import re
from collections import Counter
from typing import NamedTuple

MATRIX = "matrix"
_KINDS = {
    # An instruction has the first kind that matches. AMD's names are in lower case.
    MATRIX: r"v_s?mfma|[HIQ]G?MMA",
    "spills": r"scratch_|LDL|STL",
    "global loads": r"(buffer|global|flat)_load|LDG|UTMALDG",
    "global stores": r"(buffer|global|flat)_(store|atomic)|STG|RED\b|ATOMG",
    "LDS reads": r"ds_read|LDS",
    "LDS writes": r"ds_write|STS",
    "waits": r"s_waitcnt|s_nop|DEPBAR|WARPGROUP",
    "barriers": r"s_barrier|BAR",
    "AGPR moves": r"v_accvgpr",
    "scalar": r"s_|U[A-Z]|BRA",
    "vector": r"",
}
_LABEL = re.compile(r"<(L\d+)>:|(\.L_x_\d+):")
# NVIDIA's lines start with an address, and may have a predicate such as `@!P0`.
_INSTRUCTION = re.compile(r"\s+(?:/\*[0-9a-f]+\*/\s+(?:@\S+\s+)?)?([A-Za-z][\w.]*)(.*)")
_BRANCH_TARGET = re.compile(r"\bL\d+\b|\.L_x_\d+")


class InstructionMix(NamedTuple):
    """Counts the instructions of a kernel's main loop by kind."""

    is_loop: bool
    """It is False if the kernel has no loop, as when K is short. Then all its code is counted."""
    counts: dict[str, int]
    matrix_instructions: list[str]


def instruction_mix(assembly: str) -> InstructionMix:
    """Returns the mix of the loop with the most matrix instructions, else of the longest loop."""
    instructions: list[str] = []
    labels: dict[str, int] = {}
    loops: list[list[str]] = []
    for line in assembly.splitlines():
        if label := _LABEL.match(line):
            labels[label[1] or label[2]] = len(instructions)
        elif instruction := _INSTRUCTION.match(line):
            instructions.append(instruction[1])
            target = _BRANCH_TARGET.search(instruction[2])
            if target and target[0] in labels:  # a backward branch closes a loop
                loops.append(instructions[labels[target[0]] :])

    # In a matrix kernel, a loop with no matrix instructions is never the main loop. An example is
    # the retry loop of an atomic add.
    if _matrix_count(instructions):
        loops = [loop for loop in loops if _matrix_count(loop)]
    body = max(loops, key=lambda loop: (_matrix_count(loop), len(loop)), default=instructions)
    counts = Counter(map(_kind, body))
    return InstructionMix(
        is_loop=bool(loops),
        counts={kind: counts[kind] for kind in _KINDS if counts[kind]},
        matrix_instructions=sorted({name for name in body if _kind(name) == MATRIX}),
    )


def _kind(instruction: str) -> str:
    return next(kind for kind, pattern in _KINDS.items() if re.match(pattern, instruction))


def _matrix_count(instructions: list[str]) -> int:
    return sum(bool(re.match(_KINDS[MATRIX], name)) for name in instructions)
