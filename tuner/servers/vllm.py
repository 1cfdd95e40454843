"""Predicts which kernel vLLM 0.36.0 calls for each layer on gfx942 and gfx950.

`route_gemm` and `route_moe` return a `RoutedCall`: the kernel, the table that it reads, and the
shape with vLLM's padding and layout. A call that goes `to_aiter` or `to_torch` reads a table that
we can tune. One that goes `to_own_kernel` or `to_aiters_triton` does not, and `unchecked` means
that we do not know what vLLM calls.

The conditions and numbers here mirror vLLM's. A docstring that says "Follows" names vLLM's code.
"""

import math
from dataclasses import replace

from tuner import dtypes
from tuner.ops import scaling, schemes
from tuner.ops.gemm import Gemm
from tuner.ops.moe import Moe
from tuner.servers import common
from tuner.servers.route import (
    TUNABLEOP,
    Route,
    RoutedCall,
    to_aiter,
    to_aiters_triton,
    to_own_kernel,
    to_torch,
    unchecked,
    unreachable,
)
from tuner.servers.serving import BLOCK, PER_TENSOR, PER_TOKEN, Serving
from tuner.values import next_power_of_two

NAME = "vllm"

# vLLM appends this many bytes to each row of an fp8 weight whose K is a multiple of 512.
_ROW_PAD = 256
# Per-tensor weights get that padding if the checkpoint's `quant_method` is one of these. The empty
# name stands for a 16-bit checkpoint that vLLM quantises as it loads.
_QUANT_METHODS_WITH_ROW_PAD = ("", "fp8", "compressed-tensors")
# The "skinny" kernels (`wvSplitK`, `wvSplitKQ` and `LLMM1`) are vLLM's own, for a very small M.
_MAX_SKINNY_M = 5
_MAX_SKINNY_FP8_M = 4
# This is the size of the last-level cache. Larger weights use the skinny kernel only at M = 1.
_MAX_SKINNY_BYTES = 256 * 2**20
_MAX_TRITON_FP8_M = 256
# For these values of (N, K), which are gpt-oss's, vLLM calls AITER's Triton GEMM on gfx950.
_TRITON_BF16_WEIGHTS = ((5120, 2880), (2880, 4096), (128, 2880), (640, 2880), (2880, 512))
# AITER's 16-bit MoE kernels have tiles of 64 up to this `inter_dim`, and tiles of 128 above it.
_MAX_INTER_DIM_FOR_SMALL_TILES = 192


def route_gemm(layer: str, gemm: Gemm, serving: Serving) -> RoutedCall:
    """Returns the call that vLLM makes for a linear layer.

    `common.plain` below marks the weights as neither preshuffled nor padded.
    """
    if common.is_fp32_router(layer, serving):
        return _fp32_router(gemm, serving)
    if gemm.scheme in schemes.UNSCALED:
        return _unquantised(common.plain(gemm), serving)
    if gemm.scheme == schemes.FP8_BLOCK:
        return _block_scaled(_with_row_pad(gemm), serving)
    if gemm.scheme == schemes.FP8_TENSOR:
        return _per_tensor(gemm, serving)
    if gemm.scheme == schemes.FP8_ROWWISE:
        return _rowwise(common.plain(gemm), serving)
    if gemm.scheme == schemes.INT8_ROWWISE and serving.uses_aiter:
        return to_aiter(common.plain(gemm), "gemm_a8w8_CK")
    return unchecked(gemm)


def route_moe(moe: Moe, serving: Serving) -> RoutedCall:
    """Returns vLLM's call for a MoE layer. It follows `model_executor/layers/fused_moe/oracle/`."""
    if moe.scheme.has_mxfp4_weights:
        return _mxfp4_experts(moe, serving)
    moe = with_fitting_blocks(moe)
    # AITER's kernels need `inter_dim`, the experts' width, to be a whole number of scale blocks.
    cuts_scale_block = moe.inter_dim % (moe.scheme.block_k or 1) != 0
    if not serving.uses_aiter or cuts_scale_block or moe.scheme == schemes.FP8_FINE_BLOCK:
        return common.to_triton_moe(moe, NAME)
    # The "masked slot" is a dummy expert after each token's top-k, and can change the key under
    # which AITER looks the layer up. vLLM appends one only when it fuses the shared experts.
    return common.to_aiter_moe(
        padded_experts(moe), serving, appends_masked_slot=serving.has_fused_shared
    )


def with_fitting_blocks(moe: Moe) -> Moe:
    """Returns the layer with scale blocks of 64 x 64, if they fit and blocks of 128 x 128 do not.

    For example, Qwen3-235B's experts are 192 wide at TP8, which is not a multiple of 128. vLLM's
    `refine_fp8_moe_block_shape` then copies each block's scale to four blocks of 64 x 64. Only
    vLLM's Triton kernel can run the result.
    """
    if (
        moe.scheme == schemes.FP8_BLOCK
        and math.gcd(moe.inter_dim, scaling.BLOCK) == scaling.FINE_BLOCK
    ):
        return replace(moe, scale=schemes.FP8_FINE_BLOCK.scale)
    return moe


def padded_experts(moe: Moe) -> Moe:
    """Returns the layer with its sizes rounded up to AITER's tiles, as vLLM pads the weights."""
    if moe.scheme.has_mxfp4_weights:
        has_fine_tiles = moe.activation in ("silu", "situv2") or moe.scheme.has_mxfp4_activations
        inter_tile = 128 if has_fine_tiles else common.MXFP4_TILE
        return common.padded(moe, inter_tile, model_tile=common.MXFP4_TILE)
    if dtypes.is_quantised(moe.weight_dtype):
        return moe
    inter_tile = 64 if moe.inter_dim <= _MAX_INTER_DIM_FOR_SMALL_TILES else 128
    return common.padded(moe, inter_tile)


def _mxfp4_experts(moe: Moe, serving: Serving) -> RoutedCall:
    """Routes experts with MXFP4 weights, which reach AITER only on gfx950."""
    padded = padded_experts(moe)
    if not (serving.uses_aiter and serving.is_gfx950):
        padded = common.with_aiter_activation_type(
            padded, serving.device
        )  # sets the activations' type
        return to_own_kernel(padded, "a Triton MXFP4 kernel")
    if moe.activation == "silu" and not moe.scheme.has_mxfp4_activations:
        padded = replace(padded, dtype="fp8")  # the activations are fp8 at every batch size
    # For experts with a bias (gpt-oss), vLLM tells AITER how much of the weights is padding, so
    # that AITER can skip it. The amounts are rounded down to whole tiles.
    if moe.bias:
        model_pad, inter_pad = padded.model_dim - moe.model_dim, padded.inter_dim - moe.inter_dim
        padded = replace(padded, model_pad=model_pad // 128 * 128, inter_pad=inter_pad // 64 * 64)
    return common.to_aiter_moe(padded, serving, appends_masked_slot=serving.has_fused_shared)


def _fp32_router(gemm: Gemm, serving: Serving) -> RoutedCall:
    """Returns the call for a MoE router's GEMM with fp32 weights. On gfx950, M picks the kernel."""
    if serving.is_gfx950 and gemm.M <= 32:
        return common.to_fp32_kernel(gemm, "an fp32 Triton kernel")
    if serving.is_gfx950 and gemm.M >= 2048:
        # vLLM splits each weight into three bf16 parts, and adds their fp32 products.
        return common.to_fp32_kernel(replace(gemm, N=3 * gemm.N), "torch.linear")
    return common.to_fp32_kernel(gemm)


def _unquantised(gemm: Gemm, serving: Serving) -> RoutedCall:
    """Follows `rocm_unquantized_gemm_impl` in `model_executor/layers/utils.py`."""
    M, N, K = gemm.M, gemm.N, gemm.K
    takes_aiter = serving.uses_aiter and serving.is_gfx950
    if serving.is_gfx950 and _fits_wvsplitkrc(gemm, serving.device.cu_num):
        return to_own_kernel(gemm, "wvSplitKrc")
    if takes_aiter and (N, K) in _TRITON_BF16_WEIGHTS and (M <= 2048 or N <= 512):
        return to_aiters_triton(gemm)
    weights_suit_skinny = M == 1 or 2 * N * K <= _MAX_SKINNY_BYTES  # 2 bytes per element
    if M <= _MAX_SKINNY_M and K % 8 == 0 and (N == 1 or N > 8) and weights_suit_skinny:
        return to_own_kernel(gemm, "wvSplitK")
    if M == 1 and K % 8 == 0 and K <= 8192 and N % 4 == 0 and not gemm.bias:
        return to_own_kernel(gemm, "LLMM1")
    return to_aiter(gemm, "gemm_a16w16") if takes_aiter else to_torch(gemm, "linear")


def _fits_wvsplitkrc(gemm: Gemm, cu_num: int) -> bool:
    """Follows `wvsplitkrc_dispatch`, which says whether vLLM's split-K kernel takes the shape.

    Each CU computes 64 columns over one shard of K, which is 512 or 256 long. The GPU must have
    enough CUs for that, and the shards' partial sums must fit the kernel's fixed buffer.
    """
    if not (10 <= gemm.M <= 128 and gemm.K % 8 == 0 and gemm.K > 512 and gemm.N % 16 == 0):
        return False
    padded_m = next_power_of_two(gemm.M)
    row_groups = min(padded_m // 16, 4)
    needed_cus = math.ceil(gemm.N / 64) * math.ceil(gemm.K / 512) * row_groups
    # Shards of 256 need twice as many CUs, and vLLM uses them only if K has at most 11 of them.
    has_half_shards = padded_m > 16 and 2 * needed_cus <= cu_num and gemm.K <= 11 * 256
    shards = math.ceil(gemm.K / (256 if has_half_shards else 512))
    partial_sums = padded_m * gemm.N * shards
    return needed_cus <= cu_num and partial_sums <= 12 * 128 * 1024


def _with_row_pad(gemm: Gemm) -> Gemm:
    """Follows `_maybe_pad_fp8_weight` in `layers/quantization/utils/fp8_utils.py`."""
    return replace(gemm, preshuffle=False, row_pad=0 if gemm.K % 512 else _ROW_PAD)


def _block_scaled(gemm: Gemm, serving: Serving) -> RoutedCall:
    """Follows `AiterFp8BlockLinearKernel` in `model_executor/kernels/linear/fp8/aiter.py`."""
    if not serving.uses_aiter:
        return unreachable(gemm, "its own Triton GEMM", "tune does not write its JSON files")
    # On gfx950, vLLM prefers AITER's Triton GEMM if AITER ships tuned tiles for this N and K.
    if serving.has_triton_tiles(BLOCK, gemm):
        return to_aiters_triton(gemm)
    return to_aiter(gemm, "gemm_a8w8_blockscale")


def _per_tensor(gemm: Gemm, serving: Serving) -> RoutedCall:
    """Follows `model_executor/kernels/linear/fp8/rocm.py`, and its subclass for AITER."""
    is_padded = serving.quantiser in _QUANT_METHODS_WITH_ROW_PAD
    gemm = _with_row_pad(gemm) if is_padded else replace(gemm, preshuffle=False)
    if gemm.M <= _MAX_SKINNY_FP8_M and gemm.N % 16 == gemm.K % 16 == 0:
        return to_own_kernel(gemm, "wvSplitKQ")
    takes_triton = gemm.M <= _MAX_TRITON_FP8_M and gemm.out_dtype == "bf16" and not gemm.bias
    if takes_triton and serving.has_triton_tiles(PER_TENSOR, gemm):
        return to_aiters_triton(gemm)
    return to_torch(gemm, "_scaled_mm")


def _rowwise(gemm: Gemm, serving: Serving) -> RoutedCall:
    """Follows `model_executor/kernels/linear/fp8/aiter.py`.

    vLLM chooses a layer's kernel once, as it loads the weights. It takes AITER's kernel if AITER's
    table has a row with the layer's N and K at any M, and `torch._scaled_mm` otherwise.
    """
    weight_shape, is_bf16 = (gemm.N, gemm.K), gemm.out_dtype == "bf16"
    can_preshuffle = serving.uses_aiter and is_bf16 and gemm.N % 16 == gemm.K % 16 == 0
    if can_preshuffle and weight_shape in serving.aiter.preshuffled_rows:
        return to_aiter(common.preshuffled(gemm), "gemm_a8w8_bpreshuffle")
    if serving.uses_aiter and weight_shape in serving.aiter.plain_rows:
        return to_aiter(gemm, "gemm_a8w8_CK")
    if not is_bf16:
        return unchecked(gemm)
    if serving.has_triton_tiles(PER_TOKEN, gemm):
        # We export no AITER row for this layer. The row would move the layer off AITER's Triton
        # kernel, which we never time, so we could not tell whether the move pays.
        is_small = gemm.M <= _MAX_TRITON_FP8_M
        return to_aiters_triton(gemm) if is_small else to_torch(gemm, "_scaled_mm")
    # `can_move` allows the export of AITER rows, which move the layer from torch to AITER. vLLM
    # would then add any bias in a separate kernel, which we do not time, so a layer with a bias
    # must not move.
    can_move = can_preshuffle and not gemm.bias
    return RoutedCall(gemm, Route("torch._scaled_mm", TUNABLEOP, can_move=can_move))
