"""How vLLM, SGLang and AITER under them change an MoE layer before they run it."""

from dataclasses import replace

from tuner import dtypes
from tuner.ops.moe import Moe
from tuner.shapes.shape import Options, Server
from tuner.values import round_up

# From this many tokens on, AITER quantises the activations that meet MXFP4 weights.
MIN_QUANTISED_TOKENS = 256
# Up to this width AITER's 16-bit kernels have tiles of 64, and above it of 128.
MAX_NARROW_WIDTH = 192


def padded(moe: Moe, options: Options) -> Moe:
    """With the zeros that a server adds to the experts' weights, so that AITER's tiles fit."""
    is_vllm = options.server is Server.VLLM
    if moe.weight_dtype == "fp4":
        has_fine_tiles = moe.activation == "situv2" or (
            is_vllm and (moe.activation == "silu" or moe.dtype == "fp4")
        )
        inter_dim = round_up(moe.inter_dim, 128 if has_fine_tiles else 256)
        return replace(moe, model_dim=round_up(moe.model_dim, 256), inter_dim=inter_dim)
    # vLLM pads 16-bit experts, and SGLang those of fp8.
    is_padded = not dtypes.is_quantised(moe.weight_dtype) if is_vllm else moe.weight_dtype == "fp8"
    tile = 64 if is_vllm and moe.inter_dim <= MAX_NARROW_WIDTH else 128
    if is_padded and moe.inter_dim % tile and options.device().architecture.vendor == "amd":
        return replace(moe, inter_dim=round_up(moe.inter_dim, tile))
    return moe


def with_activations(moe: Moe, options: Options) -> Moe:
    """With the type that AITER's `fused_moe` gives the activations for this batch and GPU.

    Only MXFP4 weights leave it a choice. `moe` has the type that the checkpoint asks for.
    """
    if moe.weight_dtype != "fp4":
        return moe
    is_native = "fp4" in options.device().architecture.flops_per_clock
    is_small = moe.tokens < MIN_QUANTISED_TOKENS
    if moe.activation == "situv2":
        dtype = moe.out_dtype
    elif moe.dtype == "fp4":
        dtype = moe.out_dtype if moe.activation == "swiglu" and is_small else "fp4"
    else:
        dtype = "fp8" if is_native and (moe.dtype == "fp8" or not is_small) else moe.out_dtype
    return replace(moe, dtype=dtype)
