"""AITER's own kernels as candidates: their names, their tiles, and the shapes that they can run.

Such a candidate is what a row of AITER's table says beside its key. Its name is `libtype:kernel`
for a GEMM. For MoE it is `m32:first+second`, or `m32:kernel` for a whole layer in one, where 32 is
`block_m`; `,xbf16` and `,flat1` follow that number where the row sets them.
"""

import functools
import re
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from tuner.aiter.rows import STAGE_JOINER
from tuner.kernels.candidate import Candidate
from tuner.kernels.grid import Rules
from tuner.ops.gemm import Gemm
from tuner.ops.moe import Moe
from tuner.tables.row import Row

BACKEND = "aiter"
LIBTYPES = ("asm", "cktile", "flydsl", "hipblaslt", "opus", "skinny", "torch", "triton")
MAX_SKINNY_ROWS = 16

GEMM_NAME = re.compile(rf"({'|'.join(LIBTYPES)}):([\w@]{{1,300}})", re.ASCII)
MOE_NAME = re.compile(r"m(\d{1,3})(,xbf16)?(?:,flat(\d))?:(\w{1,300})(?:\+(\w{1,300}))?", re.ASCII)
# In order of trial. CK's classic names, and opus's, give the threads before M, N and K.
_TILES = [
    re.compile(pattern)
    for pattern in (
        r"^(?:moe_ck2stages_gemm\d|opus_gemm\w*?|a\dw\d\w*?(?:_1x128x128)?)_\d+x(\d+)x(\d+)x(\d+)_",
        r"_t?(\d\d+)x(\d+)x(\d+)(?:_|$)",
        r"_t?(\d+)x(\d+)()(?:_|E$)",
        r"_bm(\d+)()()$",
    )
]
_KIND = re.compile(
    r"flydsl_moe2_layout|opus_moe2_layout|(?:flydsl|opus)_moe\d|flydsl_mxmoe_g\d|moe_ck2stages"
    r"|fmoe_stage1|fmoe|cktile"
)


def candidate_of(row: Row) -> Candidate | None:
    """An imported row as a candidate. None for a CK GEMM, which is a kernel that we build."""
    if isinstance(row.problem, Moe):
        is_whole = row["run_1stage"] == "1"
        stages = row["kernelName"].split(STAGE_JOINER)[: 1 if is_whole else 2]
        flat = int(row["flat"]) if is_whole and row["flat"] in ("1", "2") else 0
        name = moe_name(row["block_m"], stages, xbf16=is_whole and row["xbf16"] == "1", flat=flat)
    elif row["backend"] not in LIBTYPES:
        return None
    else:
        name = f"{row['backend']}:{row['kernelName']}"
    is_own = GEMM_NAME.fullmatch(name) or MOE_NAME.fullmatch(name)
    return Candidate(BACKEND, name, row.candidate.split_k) if is_own else None


def moe_name(
    block_m: int | str, stages: Sequence[str], *, xbf16: bool = False, flat: int = 0
) -> str:
    return f"m{block_m}{',xbf16' * xbf16}{f',flat{flat}' * bool(flat)}:{STAGE_JOINER.join(stages)}"


@functools.cache
def tile_of(name: str) -> tuple[int, int, int]:
    """M, N and K of one kernel or stage, with 1 for what its name does not say."""
    found = next(
        filter(None, (pattern.search(name.rpartition(":")[2]) for pattern in _TILES)), None
    )
    m, n, k = (max(1, int(size or 1)) for size in (found.groups() if found else ("", "", "")))
    return m, n, k


@functools.cache
def kind_of(name: str) -> str:
    """The generator that a kernel or a stage comes from."""
    found = re.match(r"[a-z]+(?=:)", name) or _KIND.search(name)
    return found[0] if found else name


def block_m_of(stage: str) -> int:
    """The rows that a MoE stage has each expert padded to."""
    sorted_by = re.search(r"_sbm(\d+)", stage)
    return int(sorted_by[1]) if sorted_by else tile_of(stage)[0]


def interleaves_gate(p: Moe) -> bool:
    """Whether a server interleaves the rows of the gate and the up projection for such a layer."""
    is_mixed = p.scheme.has_mxfp4_weights and not p.scheme.has_mxfp4_activations
    is_16_bit_on_fp4 = is_mixed and p.activation != "situv2"
    return p.is_microscaled and (p.dtype == "fp8" or is_16_bit_on_fp4)


class Kernels:
    """Many kernels' names, with an array for each property that the rules and the ranking read."""

    def __init__(self, names: Sequence[str]) -> None:
        self.names = list(names)
        self.kind = np.array([kind_of(name) for name in names], dtype=str)
        self.tile = np.array([tile_of(name) for name in names], dtype=np.int64).reshape(-1, 3)
        self._has: dict[str, Any] = {}

    def has(self, pattern: str) -> Any:
        if pattern not in self._has:
            self._has[pattern] = np.array([bool(re.search(pattern, n)) for n in self.names], bool)
        return self._has[pattern]


def gemm_rules(k: Kernels, split_k: Any, p: Gemm) -> Rules:
    """What AITER's GEMM kernels need of a shape. `split_k` is a column, and `k` a row."""
    _, tile_n, tile_k = k.tile.T
    is_asm, is_flydsl = k.kind == "asm", k.kind == "flydsl"
    yield "it needs whole tiles, and a row also serves smaller M", ~k.has("nooob|mono_tile")
    yield "it gives bf16 or fp32", ~(is_asm | (k.kind == "opus")) | (p.out_dtype != "fp16")
    yield (
        "N is not a multiple of its tile",
        ~k.has("^flydsl(?!.*_8w_)|bf16gemm") | (p.N % tile_n == 0),
    )
    yield "K is not a multiple of its step", ~is_flydsl | (p.K % (tile_k * split_k) == 0)
    yield "a split would get too little of K", (split_k == 1) | (split_k * 64 <= p.K)
    is_few_rows = p.M <= MAX_SKINNY_ROWS and p.K % 8 == 0
    yield f"it is for M up to {MAX_SKINNY_ROWS}", (k.kind != "skinny") | is_few_rows


def stage_rules(k: Kernels, stage: int, p: Moe) -> Rules:
    """What AITER's MoE kernels need of a layer. A kernel of the whole layer is stage 0."""
    _, tile_n, tile_k = k.tile.T
    is_ck, is_asm = k.kind == "moe_ck2stages", k.has("^_ZN")
    width, depth = (p.model_dim, p.inter_dim) if stage == 2 else (p.inter_dim, p.model_dim)
    yield "the layer is not a multiple of its tile", ~(is_ck | is_asm) | (width % tile_n == 0)
    yield "the layer is not a multiple of its step", ~is_ck | (depth % tile_k == 0)
    # The key has no bias, and gpt-oss, whose activation this is, has one.
    needs_bias = p.bias or (p.activation == "swiglu" and p.scheme.has_mxfp4_weights)
    adds_bias = k.has("^(flydsl_moe[12]_a|opus_moe1)|cktile") & p.scheme.has_mxfp4_weights
    yield "it would drop the experts' bias", adds_bias | (not needs_bias)
    if stage == 1 and p.is_microscaled:
        is_alike = k.has("_gui") == interleaves_gate(p)
        cause = "AITER's kernel does not read these weights as a server lays them out"
        yield cause, (k.kind != "flydsl_moe1") | is_alike
    yield "it has no GELU", ~k.has("^(flydsl|opus)") | ("gelu" not in p.activation)
    yield "it cannot mask other GPUs' experts", ~k.has("mxmoe|_flat_") | (p.ep == 1)


def layer_objection(p: Moe, candidate: Candidate) -> str | None:
    """Why a MoE candidate cannot run the layer, if it cannot."""
    stages = candidate.kernel.partition(":")[2].split(STAGE_JOINER)
    numbered = enumerate(stages, len(stages) - 1)
    return first_broken(
        r for number, name in numbered for r in stage_rules(Kernels([name]), number, p)
    )


def first_broken(rules: Iterable[tuple[str, Any]]) -> str | None:
    return next((cause for cause, holds in rules if not np.all(holds)), None)
