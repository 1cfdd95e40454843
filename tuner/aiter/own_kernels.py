"""Defines records for the kernels that AITER ships, and the names under which we store them.

A row of AITER's chooses its kernel with several columns, but our `Candidate` has only one string,
`kernel`. So we pack the columns into that string:

    asm:_ZN5aiter24bf16gemm_bf16_tn_256x256E    a GEMM kernel, as `libtype:name`
    m32:FIRST+SECOND                            two MoE stages, with a `block_m` of 32
    m32,nt:FIRST+SECOND                         the same, with non-temporal loads (`nt` = 1)
    m16,xbf16,flat2:KERNEL                      one MoE kernel, with `xbf16` = 1 and `flat` = 2

`parse_gemm` and `parse_moe` unpack the string into an `AiterKernel` or a `MoeKernels`, whose
`candidate` method packs it again. `MoeKernels` explains `xbf16` and `flat`.
"""

import functools
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from tuner.aiter.rows import STAGE_JOINER
from tuner.kernels.candidate import Candidate
from tuner.ops.moe import Moe
from tuner.tables.row import Row

BACKEND = "aiter"
LIBTYPES = ("asm", "cktile", "flydsl", "hipblaslt", "opus", "skinny", "torch", "triton")

_GEMM_TEXT = re.compile(rf"(?P<libtype>{'|'.join(LIBTYPES)}):(?P<name>[\w@]{{1,300}})", re.ASCII)
_MOE_TEXT = re.compile(
    r"m(?P<block_m>\d{1,3})(?P<xbf16>,xbf16)?(?:,flat(?P<flat>\d))?(?P<nt>,nt)?"
    r":(?P<stages>\w{1,300}(?:\+\w{1,300})?)",
    re.ASCII,
)
# The first pattern that matches a kernel's name gives the M, N and K of its tile. An empty group
# is a side that the name omits.
_TILE_PATTERNS = (
    # CK and opus put the thread count first, as in `_256x32x64x128_`.
    r"^(?:moe_ck2stages_gemm\d|opus_gemm\w*?|a\dw\d\w*?(?:_1x128x128)?)_\d+x(\d+)x(\d+)x(\d+)_",
    r"^flydsl_hgemm_\w+?_t(\d+)x(\d+)x(\d+)x\d+_",  # `_t32x64x128x2_`
    r"_t?(\d\d+)x(\d+)x(\d+)(?:_|$)",  # `_t32x64x128`
    r"_t?(\d+)x(\d+)()(?:_|E$)",  # `_256x256E`, as in the assembly kernels
    r"_bm(\d+)()()$",  # `_bm32`
)
_MOE_GENERATOR = re.compile(
    r"flydsl_moe2_layout|opus_moe2_layout|(?:flydsl|opus)_moe\d|flydsl_mxmoe_g\d|moe_ck2stages"
    r"|fmoe_stage1|fmoe|cktile"
)


class AiterKernel(NamedTuple):
    """One GEMM kernel or MoE stage of AITER's."""

    generator: str
    """Where the kernel comes from.

    For a GEMM, this is the row's `libtype`, such as `asm`. A MoE row has no `libtype`, so there it
    is the part of the name that `_MOE_GENERATOR` finds, such as `moe_ck2stages` or `flydsl_moe1`.
    """
    name: str
    """The kernel's name in AITER's tables."""
    tile: tuple[int, int, int]
    """The tile's M, N and K, with 1 for a side that the name does not give."""

    @property
    def block_m(self) -> int:
        """The multiple to which a MoE stage needs each expert's rows padded.

        It is the tile's M, unless the name gives another "sort block M", as in `_sbm64`.
        """
        sorted_by = re.search(r"_sbm(\d+)", self.name)
        return int(sorted_by[1]) if sorted_by else self.tile[0]

    @property
    def is_split_stage(self) -> bool:
        """Whether this is a CK stage 1 kernel that reads its split of K from the table's row."""
        return "Splitk" in self.name

    def candidate(self, split_k: int = 1) -> Candidate:
        """Returns the candidate that runs this GEMM kernel."""
        return Candidate(BACKEND, f"{self.generator}:{self.name}", split_k)


class MoeKernels(NamedTuple):
    """The kernels that run one MoE layer: two stages, or one kernel for the whole layer."""

    block_m: int
    stages: tuple[AiterKernel, ...]
    xbf16: bool = False
    """Whether a one-stage kernel takes 16-bit activations and quantises them itself."""
    flat: int = 0
    """Non-zero if a one-stage kernel routes the tokens itself, so that AITER does not sort them."""
    nt: bool = False
    """Whether the CK stages load their weights past the cache, with non-temporal loads."""

    @property
    def is_one_stage(self) -> bool:
        return len(self.stages) == 1

    def candidate(self, split_k: int = 1) -> Candidate:
        options = [f"m{self.block_m}"]
        if self.xbf16:
            options.append("xbf16")
        if self.flat:
            options.append(f"flat{self.flat}")
        if self.nt:
            options.append("nt")
        names = STAGE_JOINER.join(stage.name for stage in self.stages)
        return Candidate(BACKEND, f"{','.join(options)}:{names}", split_k)


@functools.cache
def gemm_kernel(libtype: str, name: str) -> AiterKernel:
    return AiterKernel(libtype, name, _tile_in_name(name))


@functools.cache
def moe_kernel(name: str) -> AiterKernel:
    generator = _MOE_GENERATOR.search(name)
    return AiterKernel(generator[0] if generator else name, name, _tile_in_name(name))


def parse_gemm(text: str) -> AiterKernel | None:
    """Parses a candidate's `kernel`, or returns None if it does not name an AITER GEMM kernel."""
    match = _GEMM_TEXT.fullmatch(text)
    return gemm_kernel(match["libtype"], match["name"]) if match else None


def parse_moe(text: str) -> MoeKernels | None:
    """Parses a candidate's `kernel`, or returns None if it does not name AITER's MoE kernels."""
    match = _MOE_TEXT.fullmatch(text)
    if not match:
        return None
    return MoeKernels(
        block_m=int(match["block_m"]),
        stages=tuple(moe_kernel(name) for name in match["stages"].split(STAGE_JOINER)),
        xbf16=bool(match["xbf16"]),
        flat=int(match["flat"] or 0),
        nt=bool(match["nt"]),
    )


def kernels_of(candidate: Candidate) -> tuple[AiterKernel, ...]:
    """Returns the AITER kernels that a candidate launches, or () if it is from another backend."""
    if layer := parse_moe(candidate.kernel):
        return layer.stages
    kernel = parse_gemm(candidate.kernel)
    return (kernel,) if kernel else ()


def candidate_of(row: Row) -> Candidate | None:
    """Returns the candidate for a row that was imported from one of AITER's tables.

    Returns None for a GEMM row with the libtype `ck`, because our CK backend builds those kernels.
    """
    if not isinstance(row.problem, Moe):
        kernel = parse_gemm(f"{row['backend']}:{row['kernelName']}")
        return kernel.candidate(row.candidate.split_k) if kernel else None
    layer = parse_moe(f"m{row['block_m']}:{row['kernelName']}")
    if not layer:
        return None
    if row["run_1stage"] == "1":
        flat = int(row["flat"]) if row["flat"] in ("1", "2") else 0
        layer = MoeKernels(layer.block_m, layer.stages[:1], xbf16=row["xbf16"] == "1", flat=flat)
    return layer.candidate(row.candidate.split_k)


def interleaves_gate(p: Moe) -> bool:
    """Whether a server interleaves the rows of the gate and the up projection for such a layer."""
    if not p.is_microscaled:
        return False
    if p.dtype == "fp8":
        return True
    is_16_bit_on_mxfp4 = p.scheme.has_mxfp4_weights and not p.scheme.has_mxfp4_activations
    return is_16_bit_on_mxfp4 and p.activation != "situv2"


class KernelColumns:
    """Holds many kernels as numpy arrays, so that `limits.py` and `ranking.py` test all at once.

    `generator` has a string for each kernel, and `tile` has a row of M, N and K for each kernel.
    """

    def __init__(self, kernels: Sequence[AiterKernel]) -> None:
        self.kernels = list(kernels)
        self.generator = np.array([kernel.generator for kernel in kernels], dtype=str)
        self.tile = np.array([kernel.tile for kernel in kernels], dtype=np.int64).reshape(-1, 3)
        self.has = functools.cache(self._has)
        self.number = functools.cache(self._number)

    def _has(self, pattern: str) -> Any:
        """Returns whether each kernel's name matches the pattern."""
        return np.array([bool(re.search(pattern, kernel.name)) for kernel in self.kernels], bool)

    def _number(self, pattern: str) -> Any:
        """Returns the number that the pattern captures in each name, or 1 where it has none."""
        matches = (re.search(pattern, kernel.name) for kernel in self.kernels)
        return np.array([_clamped(match[1]) if match else 1 for match in matches], np.int64)


def _tile_in_name(name: str) -> tuple[int, int, int]:
    for pattern in _TILE_PATTERNS:
        if match := re.search(pattern, name):
            m, n, k = map(_clamped, match.groups())
            return m, n, k
    return 1, 1, 1


def _clamped(digits: str) -> int:
    """Parses a number from a name, and clamps it to 1..2**20 so that it is safe to divide by.

    The name may come from a hand-edited table, which can hold any number.
    """
    return min(max(int(digits or 1), 1), 2**20)
