"""Predicts which kernel SGLang 1.0.1 calls for each layer on gfx942 and gfx950.

The answer is a `RoutedCall`: the kernel, the table that it reads, and the shape with SGLang's
padding and layout. A call is `unreachable` if none of our rows can affect it, and `unchecked` if we
do not know its kernel. The conditions and numbers here mirror SGLang's, and each function names the
SGLang file that it follows.
"""

from dataclasses import replace

from tuner.ops import schemes
from tuner.ops.gemm import Gemm
from tuner.ops.moe import Moe
from tuner.servers import common
from tuner.servers.route import (
    RoutedCall,
    to_aiter,
    to_aiters_triton,
    to_own_kernel,
    to_torch,
    unchecked,
    unreachable,
)
from tuner.servers.serving import Serving

NAME = "sglang"

# SGLang gives AITER only experts whose `inter_dim` is a multiple of this.
_MOE_TILE = 128
# For a compressed-tensors checkpoint, SGLang pads a smaller M of `torch._scaled_mm` up to this.
_SCALED_MM_MIN_M = 17

# On gfx950, block-scale layers with these values of (N, K) go to AITER's Triton kernel.
_TRITON_BLOCK_WEIGHTS = (
    *((512, 7168), (1024, 8192), (2112, 7168), (3072, 1536), (4096, 7168), (4608, 7168)),
    *((7168, 256), (7168, 2048), (7168, 2304), (8192, 1024), (8192, 32768), (16384, 1536)),
    (32768, 8192),
)
# On gfx950, 16-bit layers with these values of (N, K) go to torch at medium sizes.
_HIPBLASLT_BF16_WEIGHTS = ((6016, 7168), (6144, 7168), (7168, 1536), (7168, 3584))
# On gfx950, SGLang runs a HIP kernel of its own for small M. These two tables, for block scales and
# for rowwise scales, map (N, K) to the largest such M.
_OWN_BLOCK_MAX_M = dict.fromkeys(
    ((2560, 4096), (4096, 1024), (4096, 2048), (4608, 4096), (5120, 4096)), 32
)
_OWN_ROWWISE_MAX_M = {
    **{(4096, 2048): 36, (4096, 4096): 40, (4608, 4096): 28},
    **{(5184, 4096): 28, (8704, 4096): 16, (10304, 4096): 32},
}


def route_gemm(layer: str, gemm: Gemm, serving: Serving) -> RoutedCall:
    """Returns the call that SGLang makes for a linear layer."""
    if common.is_fp32_router(layer, serving):
        return common.to_fp32_kernel(gemm)
    if gemm.scheme in schemes.UNSCALED:
        return _unquantised(layer, common.plain(gemm), serving)
    if gemm.scheme == schemes.FP8_BLOCK:
        return _block_scaled(common.plain(gemm), serving)
    if gemm.scheme == schemes.FP8_TENSOR:
        return _scaled_mm(common.plain(gemm), serving)
    if gemm.scheme == schemes.FP8_ROWWISE:
        return _rowwise(common.plain(gemm), serving)
    return unchecked(gemm)


def route_moe(moe: Moe, serving: Serving) -> RoutedCall:
    """Returns the call that SGLang makes for a MoE layer.

    It follows `unquant.py`, `fp8.py` and `mxfp4.py` in `srt/layers/quantization/`.
    """
    if moe.scheme.has_mxfp4_weights:
        return _mxfp4_experts(moe, serving)
    # If the width does not suit AITER, SGLang pads fp8 experts, but runs 16-bit ones in Triton.
    is_ragged = moe.inter_dim % _MOE_TILE != 0
    if not serving.uses_aiter or (moe.scheme in schemes.UNSCALED and is_ragged):
        return common.to_triton_moe(moe, NAME)
    padded = common.padded(moe, _MOE_TILE) if moe.weight_dtype == "fp8" else moe
    return common.to_aiter_moe(padded, serving, appends_masked_slot=False)


def fuses_shared_experts(model_type: str, routed: Moe, shared: Gemm) -> bool:
    """Returns whether SGLang runs the shared expert inside the MoE kernel by default.

    It follows `shared_experts_fusion_disable_reason` of the models in `srt/models/`.
    """
    if shared.scheme != routed.scheme:
        return False
    if model_type in ("deepseek_v3", "kimi_k2", "glm_moe_dsa"):
        return routed.experts == 256 or (routed.experts == 384 and routed.scheme == schemes.MXFP4)
    return model_type == "glm4_moe"


def _mxfp4_experts(moe: Moe, serving: Serving) -> RoutedCall:
    """Routes experts with MXFP4 weights, whose route is known only for AITER on gfx950."""
    inter_tile = _MOE_TILE if moe.activation == "situv2" else common.MXFP4_TILE
    padded = common.padded(moe, inter_tile, model_tile=common.MXFP4_TILE)
    if not (serving.uses_aiter and serving.is_gfx950):
        return unchecked(common.with_aiter_activation_type(padded, serving.device))
    # For experts with a bias (gpt-oss), SGLang tells AITER how much of the weights is padding.
    if moe.bias:
        model_pad, inter_pad = padded.model_dim - moe.model_dim, padded.inter_dim - moe.inter_dim
        padded = replace(padded, model_pad=model_pad, inter_pad=inter_pad)
    return common.to_aiter_moe(padded, serving, appends_masked_slot=False)


def _unquantised(layer: str, gemm: Gemm, serving: Serving) -> RoutedCall:
    """Follows `UnquantizedLinearMethod.apply` in `srt/layers/quantization/unquant.py`."""
    if layer == "lm_head" or not serving.uses_aiter:
        return to_torch(gemm, "linear")
    if serving.is_gfx950:
        if 128 < gemm.M <= 512 and (gemm.N, gemm.K) in _HIPBLASLT_BF16_WEIGHTS:
            return to_torch(gemm, "linear")
        max_m = 512 if gemm.K <= 512 else 64
        if gemm.dtype == "bf16" and gemm.K <= 2048 and max_m >= gemm.M:
            return to_aiters_triton(gemm)
    return to_aiter(gemm, "gemm_a16w16")


def _block_scaled(gemm: Gemm, serving: Serving) -> RoutedCall:
    """Follows `aiter_w8a8_block_fp8_linear` in `srt/layers/quantization/fp8_utils.py`."""
    weights = gemm.N, gemm.K
    if not serving.uses_aiter:
        return unreachable(gemm, "its own Triton GEMM", "tune does not write its JSON files")
    if serving.is_gfx950 and weights in _TRITON_BLOCK_WEIGHTS:
        return to_aiters_triton(gemm)
    if serving.is_gfx950 and _OWN_BLOCK_MAX_M.get(weights, 0) >= gemm.M:
        return to_own_kernel(common.preshuffled(gemm), "its own HIP GEMM")
    if serving.is_gfx950 or gemm.N % 64 == 0:
        return to_aiter(common.preshuffled(gemm), "gemm_a8w8_blockscale_bpreshuffle")
    return to_aiter(gemm, "gemm_a8w8_blockscale")


def _rowwise(gemm: Gemm, serving: Serving) -> RoutedCall:
    """Follows `apply_fp8_linear` in `srt/layers/quantization/fp8_utils.py`."""
    if not serving.uses_aiter or gemm.N % 64:
        return _scaled_mm(gemm, serving)
    if serving.is_gfx950 and _OWN_ROWWISE_MAX_M.get((gemm.N, gemm.K), 0) >= gemm.M:
        return to_own_kernel(common.preshuffled(gemm), "its own HIP GEMM")
    return to_aiter(common.preshuffled(gemm), "gemm_a8w8_bpreshuffle")


def _scaled_mm(gemm: Gemm, serving: Serving) -> RoutedCall:
    """Routes an fp8 layer that SGLang runs with `torch._scaled_mm`."""
    if serving.quantiser == "compressed-tensors":
        gemm = gemm.resized(max(gemm.M, _SCALED_MM_MIN_M))
    return to_torch(gemm, "_scaled_mm")
