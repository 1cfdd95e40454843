"""Holds the routing rules that vLLM and SGLang share.

A *route* is the kernel that a server calls for a layer, and the table that this kernel reads. Each
`to_*` function returns a `RoutedCall`, which is a route with the shape as the server passes it.
"""

from dataclasses import replace

from tuner.devices import Device
from tuner.ops.gemm import Gemm
from tuner.ops.moe import Moe
from tuner.servers.route import Route, RoutedCall, to_aiter, unreachable
from tuner.servers.serving import Serving
from tuner.triton_moe.servers import SCHEMES as TRITON_MOE_SCHEMES
from tuner.values import round_up

MXFP4_TILE = 256
# Where the batch size decides whether AITER quantises the activations, it does from this size on.
MIN_QUANTISED_TOKENS = 256

_TRITON_MOE = "its own Triton MoE kernel"


def with_aiter_activation_type(moe: Moe, device: Device) -> Moe:
    """Returns the layer with the type that AITER's `fused_moe` gives its activations.

    `moe.dtype` is the type that the checkpoint asks for. With MXFP4 weights, AITER may choose
    another, depending on the activation function, the GPU and the batch size.
    """
    if not moe.scheme.has_mxfp4_weights:
        return moe
    is_small = moe.tokens < MIN_QUANTISED_TOKENS
    unquantised = moe.out_dtype  # bf16 or fp16
    if moe.activation == "situv2":
        dtype = unquantised  # at every batch size
    elif moe.scheme.has_mxfp4_activations:
        # The checkpoint asks for fp4, and gets it except in small batches with swiglu.
        dtype = unquantised if moe.activation == "swiglu" and is_small else moe.dtype
    elif device.architecture.has_microscaling and (moe.dtype == "fp8" or not is_small):
        # A GPU with MX instructions uses fp8 for large batches, or for all if the checkpoint asks.
        dtype = "fp8"
    else:
        dtype = unquantised
    return replace(moe, dtype=dtype)


def padded(moe: Moe, inter_tile: int, model_tile: int = 1) -> Moe:
    """Returns the layer with the zeros that a server adds to its weights, so that tiles fit."""
    model_dim, inter_dim = round_up(moe.model_dim, model_tile), round_up(moe.inter_dim, inter_tile)
    return replace(moe, model_dim=model_dim, inter_dim=inter_dim)


def to_aiter_moe(moe: Moe, serving: Serving, *, appends_masked_slot: bool) -> RoutedCall:
    """Routes a layer to `fused_moe`, whose key depends on how the server passes the experts."""
    # With expert parallelism, some AITER releases expect the server to append a dummy expert (the
    # "masked slot") to each token, so they look the layer up under `topk - 1`. If the server does
    # not, a layer with `topk` = 8 is looked up under 7, and our row must be stored under 7 too.
    # `no_masked_slot` marks such a layer: AITER expects the slot, and the server appends none.
    expects_masked_slot = moe.ep > 1 and serving.aiter.expects_masked_slot
    no_masked_slot = expects_masked_slot and not appends_masked_slot
    moe = replace(moe, preshuffle=True, no_masked_slot=no_masked_slot)
    return to_aiter(with_aiter_activation_type(moe, serving.device), "fused_moe")


def to_triton_moe(moe: Moe, server: str) -> RoutedCall:
    """Routes a layer to the server's own Triton kernel, whose tiles come from a JSON file."""
    moe = replace(moe, preshuffle=False, no_masked_slot=False)
    is_usual = moe.gated and moe.activation in ("silu", "gelu") and not moe.bias
    if not is_usual or moe.scheme not in TRITON_MOE_SCHEMES:
        return unreachable(moe, _TRITON_MOE, "tune does not tune it for such experts")
    # The experts' width must be a multiple of the scale block. A width of 192, for example, would
    # end in the middle of a block of 128.
    if moe.inter_dim % (moe.scheme.block_k or 1):
        cause = (
            f"the experts' width, {moe.inter_dim}, is not a multiple of the scale block, "
            f"{moe.scheme.block_k}; try --ep or a lower --tp"
        )
        return unreachable(moe, _TRITON_MOE, cause)
    return RoutedCall(moe, Route(_TRITON_MOE, f"{server}-moe"))


def to_batched_product(gemm: Gemm) -> RoutedCall:
    """Routes the batched products by which MLA attention applies `kv_b` while decoding."""
    return unreachable(gemm, "torch.bmm or Triton", "tune does not tune them on transposed views")


def is_fp32_router(layer: str, serving: Serving) -> bool:
    """Returns whether the layer is a MoE router whose weights the servers keep in fp32."""
    return layer == "router" and serving.model_type == "glm4_moe"


def to_fp32_kernel(gemm: Gemm, kernel: str = "an fp32 torch.linear") -> RoutedCall:
    return unreachable(gemm, kernel, "tune has no fp32 GEMM")


def plain(gemm: Gemm) -> Gemm:
    """Returns the GEMM with weights that are neither preshuffled nor padded."""
    return replace(gemm, preshuffle=False, row_pad=0)


def preshuffled(gemm: Gemm) -> Gemm:
    """Returns the GEMM that AITER runs on preshuffled fp8 weights. The server adds the bias."""
    return replace(gemm, preshuffle=True, row_pad=0, bias=False)
