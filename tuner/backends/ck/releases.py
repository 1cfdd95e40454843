"""Detects how a user's CK differs from the pinned CK, the release that our templates target.

Each difference is a `CkChange`. Our kernel sources test for a change with `#ifdef`, and our rules
test for one to decide which kernels may be built. C++ cannot ask whether one of CK's classes has
gained a parameter, so a change is detected by searching one of CK's headers for a string.
"""

import functools
from pathlib import Path
from typing import NamedTuple

_GRID = "ck/tensor_operation/gpu/grid/gridwise_{}.hpp"
_DEVICE = "ck/tensor_operation/gpu/device/impl/device_{}.hpp"


class CkChange(NamedTuple):
    """One difference from the pinned CK. A CK has the change if `header` contains `text`."""

    macro: str
    """The macro that the templates see if the CK has the change."""
    header: str
    text: str
    meaning: str
    """The words that complete "a CK that ..." in a message."""
    occurrences: int = 1
    """How often the header must hold the text."""


def _long_expert_offsets(kernel: str) -> CkChange:
    """Returns the change that gives one of CK's MoE kernels 64-bit offsets between experts."""
    return CkChange(
        f"TUNE_CK_LONG_OFFSETS_IN_{kernel.upper()}",
        _GRID.format(kernel),
        "long_index_t expert_stride",
        "can address expert weights of 2 GiB or more",
    )


BLOCK_SPLIT_K = CkChange(
    "TUNE_CK_BLOCK_SPLIT_K",
    _GRID.format("gemm_xdl_cshuffle_v3_multi_d_ab_scale"),
    "scale_a_k_split_offset",
    "splits K in block-scale GEMM",
)
# In the pinned CK, this pipeline's main loop has its barrier one step too early. A wave that runs
# ahead can then overwrite LDS that another wave has yet to read. The text below is the condition
# for the right step. The pinned CK has it once, in the tail, and a fixed CK has it in the loop too.
BLOCK_PRESHUFFLE_BARRIER = CkChange(
    "TUNE_CK_BLOCK_PRESHUFFLE_BARRIER",
    "ck/tensor_operation/gpu/block/blockwise_gemm_pipeline_xdlops_blockscale_b_preshuffle_v3.hpp",
    "m0.value == (MRepeat - LocalPrefetchStages))",
    "has no race between waves in preshuffled block-scale pipeline v3",
    occurrences=2,
)
LONG_OFFSETS = _long_expert_offsets("moe_gemm")
LONG_MX_OFFSETS = _long_expert_offsets("moe_mx_gemm_bpreshuffle")
LONG_PLAIN_MX_OFFSETS = _long_expert_offsets("moe_mx_gemm_bns")

# With either of the next two changes, our kernels might compile and yet give wrong numbers. A
# family that lists such a change in its `flaws` is built with the pinned CK instead.
ONE_SCALE_PER_TILE = CkChange(
    "TUNE_CK_ONE_SCALE_A_TILE",
    _DEVICE.format("gemm_multiple_d_xdl_cshuffle_v3_ab_scale"),
    "  if(ScaleBlockM % MPerBlock != 0",
    "applies one activation scale to a whole tile",
)
BACKWARD_WORKSPACE = CkChange(
    "TUNE_CK_BACKWARD_WORKSPACE",
    "ck_tile/ops/fmha/kernel/fmha_bwd_kernel.hpp",
    "PrepareWorkspaceHost",
    "wants a workspace that the host has prepared",
)

CHANGES = (
    BLOCK_SPLIT_K,
    LONG_OFFSETS,
    LONG_MX_OFFSETS,
    LONG_PLAIN_MX_OFFSETS,
    BLOCK_PRESHUFFLE_BARRIER,
    ONE_SCALE_PER_TILE,
    BACKWARD_WORKSPACE,
    # The remaining changes have no Python name, because only the templates use them.
    CkChange(
        "TUNE_CK_SCALE_STRIDES",
        BLOCK_SPLIT_K.header,
        "StrideScaleA",
        "takes the strides of block scales",
    ),
    CkChange(
        "TUNE_CK_MOE_SPLIT_K",
        _DEVICE.format("moe_gemm_blockscale"),
        "bool IsSplitK",
        "has a parameter for split-K in block-scale MoE",
    ),
    CkChange(
        "TUNE_CK_EPILOGUE_INFERS_STORE",
        "ck_tile/ops/epilogue/cshuffle_epilogue.hpp",
        "DstInMemOp",
        "takes the epilogue's kind of store from the result's view",
    ),
    CkChange(
        "TUNE_CK_DISPATCHER_NAMESPACE",
        "ck_tile/ops/gemm/warp/warp_gemm_dispatcher.hpp",
        "namespace warp_gemm_dispatcher",
        "keeps its warp products in a namespace of their own",
    ),
    CkChange(
        "TUNE_CK_FMHA_SCALE_ENUM",
        "ck_tile/ops/fmha/pipeline/tile_fmha_traits.hpp",
        "BlockAttentionQuantScaleEnum",
        "names attention's quantisation by an enum",
    ),
)


@functools.cache
def changes_in(include: Path) -> tuple[CkChange, ...]:
    """Returns the changes that a CK has, given the path of its `include` folder."""
    present = []
    for change in CHANGES:
        header = include / change.header
        if not header.is_file():
            continue
        if header.read_bytes().count(change.text.encode()) >= change.occurrences:
            present.append(change)
    return tuple(present)
