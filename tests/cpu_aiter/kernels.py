"""AITER's compiled ops in plain torch. Each gets the real op's arguments as attributes.

They undo AITER's own shuffles, so an operand in another layout gives a wrong result, and the MoE
stages compute with AITER's own references.
"""

import functools
import importlib

import torch

CALLS = []
"""The name and the arguments of each op so far."""
WITHOUT_VALUES = False
_routes = {}


def missing(name, given):
    raise NotImplementedError(f"{name}({', '.join(vars(given))}) has no stand-in")


def _aiter(name):
    return importlib.import_module(f"aiter.{name}")


def _undo(shuffle, shuffled, shape=None):
    """Finds where `shuffle` puts each element, by shuffling the bytes of their numbers."""
    shape = shape or shuffled.shape
    like = {1: torch.uint8, 2: torch.int16}[shuffled.element_size()]
    numbers = torch.arange(1, torch.Size(shape).numel() + 1).view(shape)
    valid = shuffle(torch.ones(shape, dtype=like)) - shuffle(torch.zeros(shape, dtype=like)) == 1
    moved = sum(shuffle((numbers >> bits & 127).to(like)).long() << bits for bits in (0, 7, 14, 21))
    valid &= (moved > 0) & (moved <= numbers.numel())
    plain = torch.zeros(numbers.numel(), dtype=like)
    plain[moved[valid] - 1] = shuffled.view(like).view(moved.shape)[valid]
    return plain.view(shape).view(shuffled.dtype)


def _unshuffled(w):
    return _undo(_aiter("ops.shuffle").shuffle_weight, w)


def _unshuffled_scales(scales, rows, columns):
    """The shuffle pads with whatever memory holds, so it is given its padded size."""
    padded = scales.view(torch.uint8).view(-1, columns + -columns % 8)
    return _undo(_aiter("utility.fp4_utils").e8m0_shuffle, padded)[:rows, :columns]


def _values(q, scales, block_rows=1):
    """Dequantised. The scales have a row for each `block_rows`, and cut rows into equal blocks."""
    mx = _aiter("utility.fp4_utils")
    q = mx.mxfp4_to_f32(q) if q.dtype == torch.float4_e2m1fn_x2 else q.float()
    if scales is None or not scales.numel():
        return q
    scales = mx.e8m0_to_f32(scales.contiguous()) if scales.element_size() == 1 else scales.float()
    if scales.numel() == 1:
        return q * scales.flatten()
    rows = q.flatten(0, -2)
    scales = scales.reshape(-(-len(rows) // block_rows), -1).repeat_interleave(block_rows, 0)[
        : len(rows)
    ]
    return (rows.unflatten(1, (scales.shape[1], -1)) * scales[..., None]).view(q.shape)


def _product(out, x, w, bias=None):
    rows = out[..., : x.shape[-2], :]
    rows.copy_(x @ w.mT + (0 if bias is None else bias.float()))
    return out


def _operands(given):
    """The first five, whose names differ from op to op."""
    return list(vars(given).values())[:5]


def get_padded_m(a):
    if a.gl == 0:
        step = 16 if a.M <= 256 else 32 if a.M <= 1024 else 64 if a.M <= 4096 else 128
        return -(-a.M // step) * step
    return 8192 if a.M > 8192 and a.N > 4096 else 1 << (a.M - 1).bit_length()


def gemm_a8w8_ck(a):
    """Every split runs the whole epilogue, and so adds the bias."""
    bias = None if a.bias is None else a.bias * 2 ** int(a.splitK)
    return _product(a.Out, _values(a.XQ, a.x_scale), _values(a.WQ, a.w_scale), bias)


def gemm_a8w8_bpreshuffle_ck(a):
    x, w, x_scale, w_scale, out = _operands(a)
    return _product(
        out, _values(x, x_scale), _values(_unshuffled(w), w_scale), getattr(a, "bias", None)
    )


def gemm_a8w8_blockscale_ck(a):
    x, w, x_scale, w_scale, out = _operands(a)
    return _product(out, _values(x, x_scale), _values(w, w_scale, 128))


def gemm_a8w8_blockscale_bpreshuffle_ck(a):
    return _preshuffled_blocks(*_operands(a))


def gemm_a8w8_blockscale_bpreshuffle_asm(a):
    return _preshuffled_blocks(a.A, a.B, a.A_scale, a.B_scale, a.out)


def _preshuffled_blocks(x, w, x_scale, w_scale, out):
    assert x_scale.shape == (len(x), x.shape[1] // 128), (
        "x_scale is [M, K / 128], with transposed bytes"
    )
    return _product(
        out, _values(x, x_scale.view(-1, len(x)).T), _values(_unshuffled(w), w_scale, 128)
    )


def gemm_a4w4_blockscale(a):
    x, w, x_scale, w_scale, out = _operands(a)
    assert len(out) % 32 == 0
    x_scale, w_scale = (
        _unshuffled_scales(s, len(q), q.shape[1] // 16) for s, q in ((x_scale, x), (w_scale, w))
    )
    return _product(out, _values(x, x_scale), _values(_unshuffled(w), w_scale))


def batched_gemm_a8w8(a):
    assert a.w_scale.shape == (len(a.WQ), 1, a.WQ.shape[1])
    return _product(a.out, _values(a.XQ, a.x_scale), _values(a.WQ, a.w_scale))


def batched_gemm_bf16(a):
    return _product(a.out, a.XQ.float(), a.WQ.float())


def gemm_a16w16_asm(a):
    w = _unshuffled(a.B) if getattr(a, "bpreshuffle", False) else a.B
    return _product(a.out, a.A.float(), w.float(), a.bias)


def wv_splitk_small_fp16_bf16(a):
    _product(a.out_c, a.in_b.float(), a.in_a.float())


def hipb_create_extension(a):
    pass


def hipb_findallsols(a):
    """One of them supports only even row counts."""
    return [11, 12, *([13] if len(a.mat1) % 2 == 0 else [])]


def hipb_mm(a):
    out = torch.empty(len(a.mat1), a.mat2.shape[1], dtype=a.out_dtype)
    w = _unshuffled(a.mat2.T) if a.bpreshuffle else a.mat2.T
    return _product(out, _values(a.mat1, a.scaleA), _values(w, a.scaleB), a.bias)


def opus_gemm_a16w16_tune_raw(a):
    return _product(a.Y, a.XQ.float(), a.WQ.float(), a.bias)


gemm_a8w8_asm = gemm_a8w8_bpreshuffle_cktile = gemm_a8w8_bpreshuffle_cktile_tune = (
    gemm_a8w8_bpreshuffle_ck
)
gemm_a8w8_blockscale_cktile = gemm_a8w8_blockscale_cktile_tune = gemm_a8w8_blockscale_ck
gemm_a8w8_blockscale_bpreshuffle_cktile = gemm_a8w8_blockscale_bpreshuffle_ck
gemm_a8w8_blockscale_bpreshuffle_cktile_tune = gemm_a8w8_blockscale_bpreshuffle_ck
opus_gemm_a8w8_blockscale_bpreshuffle_tune_raw = gemm_a8w8_blockscale_bpreshuffle_ck
gemm_a4w4_asm = gemm_a4w4_blockscale


def moe_sorting_opus_get_workspace_size(a):
    return 0


def moe_sorting_fwd(a):
    """The stages find the routes here, and not in the sorted arrays."""
    ids = a.topk_ids.long()
    if a.local_expert_mask is not None:
        ids = (a.local_expert_mask.cumsum(0) * a.local_expert_mask - 1)[ids]
    _routes.update(ids=ids, weights=a.topk_weights)
    a.moe_buf.zero_()


moe_sorting_opus_fwd = moe_sorting_fwd


def _quantise(out, rows, scales, largest_of):
    limit = 127 if out.dtype == torch.int8 else torch.finfo(out.dtype).max
    found = largest_of(rows.float().nan_to_num().abs()).clamp_min(1e-20) / limit
    scaled = (rows.float().nan_to_num() / found).clamp(-limit, limit)
    out.copy_((scaled.round() if out.dtype == torch.int8 else scaled).view(out.shape))
    scales.copy_(found.view(scales.shape))


def dynamic_per_token_scaled_quant(a):
    _quantise(a.out, a.input, a.scales, lambda rows: rows.amax(-1, keepdim=True))


def dynamic_per_tensor_quant(a):
    _quantise(a.out, a.input, a.scale, torch.max)


def dynamic_per_group_scaled_quant_fp4(a):
    values, scales = _aiter("ops.quant").per_1x32_f4_quant(a.input.nan_to_num(), shuffle=False)
    a.out.view(torch.uint8).copy_(values.view(torch.uint8))
    a.scales.view(torch.uint8).flatten()[: scales.numel()] = scales.view(torch.uint8).flatten()


def _mxfp4(a):
    return _aiter("ops.quant").per_1x32_f4_quant(a.input.nan_to_num(), shuffle=False)


def _mxfp8(a):
    dtypes = _aiter("utility.dtypes")
    quantise = _aiter("ops.quant").per_1x32_f8_scale_f8_quant
    return quantise(a.input.nan_to_num(), quant_dtype=dtypes.fp8, scale_type=dtypes.fp8_e8m0)


def _experts(w, scales, quant_type="", is_interleaved=False):
    """Plain fp32 weights, from whatever layout their type has."""
    shuffle, (experts, rows, _) = _aiter("ops.shuffle"), w.shape
    if w.dtype == torch.int4:
        packed = w.view(torch.uint8).view(-1, 4)
        values = torch.cat([packed & 15, packed >> 4], 1).view(experts, rows, -1)
        scales = _undo(
            lambda s: shuffle.shuffle_scale_for_int4(s.view(torch.bfloat16)).view(torch.int16),
            scales.view(experts, -1, rows),
        )
        return _values(_unshuffled((values.char() ^ 8) - 8), scales.mT)
    if w.dtype == torch.uint32:
        nibbles = torch.stack(
            [w.view(torch.int32) >> 4 * n & 15 for n in (0, 4, 1, 5, 2, 6, 3, 7)], -1
        )
        values = (nibbles.flatten(-2).char() ^ 8) - 8
        return _values(
            _undo(functools.partial(shuffle.shuffle_weight, use_int4=True), values), scales
        )
    if scales is not None and scales.element_size() == 1:
        blocks = w.shape[2] * (2 if w.dtype == torch.float4_e2m1fn_x2 else 1) // 32
        if is_interleaved:
            w = _undo(lambda t: shuffle.shuffle_weight_a16w4(t, 16, True), w)
            scales = _undo(
                lambda s: shuffle.shuffle_scale_a16w4(s, experts, True), scales.view(torch.uint8)
            )
            return _values(w, scales[:, :blocks])
        return _values(_unshuffled(w), _unshuffled_scales(scales, experts * rows, blocks))
    is_whole = scales is not None and scales.numel() == experts
    is_blocks = (
        scales is not None and scales.dim() == 3 and scales.shape[1] == rows // 128 and not is_whole
    )
    return _values(_unshuffled(w), scales, rows if is_whole else 128 if is_blocks else 1)


def _first(x, w1, activation, is_weighted, bias=None, **options):
    """[tokens, topk, inter_dim]."""
    w2 = torch.empty(len(w1), w1.shape[2], w1.shape[1] // 2)
    if isinstance(activation, int):
        activation = _aiter("ops.enum").ActivationType(activation)
    stage = _aiter("fused_moe").torch_moe_stage1
    return stage(
        x,
        w1,
        w2,
        _routes["weights"],
        _routes["ids"],
        torch.float32,
        activation,
        w1_bias=bias,
        doweight=is_weighted,
        **options,
    )


def _second(out, inter, w2, is_weighted, bias=None):
    w1 = torch.empty(len(w2), 2 * w2.shape[2], w2.shape[1])
    stage = _aiter("fused_moe").torch_moe_stage2
    inter = inter.view(*_routes["ids"].shape, -1)
    return out.copy_(
        stage(
            inter,
            w1,
            w2,
            _routes["weights"],
            _routes["ids"],
            torch.float32,
            w2_bias=bias,
            doweight=is_weighted,
        )
    )


def _activations(values, scales):
    """An early release pads the scales of MXFP4."""
    if scales is not None and scales.element_size() == 1:
        count = values.numel() // (16 if values.dtype == torch.float4_e2m1fn_x2 else 32)
        scales = scales.view(torch.uint8).flatten()[:count]
    return _values(values, scales)


def ck_moe_stage1(a):
    x, w1 = _activations(a.hidden_states, a.a1_scale), _experts(a.w1, a.w1_scale)
    if getattr(a, "splitk", 0) > 1:  # the sums, to which AITER then applies the activation
        sums = torch.einsum("tk,tenk->ten", x, w1[_routes["ids"]]).flatten(0, 1)
        return a.out[: len(sums)].copy_(sums)
    return a.out.copy_(_first(x, w1, a.activation, a.sorted_weights is not None))


def silu_and_mul(a):
    gate, up = a.input.chunk(2, -1)
    a.out.copy_((torch.nn.functional.silu(gate) * up).view(a.out.shape))


def ck_moe_stage2(a):
    inter = _activations(a.inter_states, a.a2_scale)
    return _second(a.out, inter, _experts(a.w2, a.w2_scale), a.sorted_weights is not None)


def moe_stage1_g1u1(a):
    inter = _first(
        _values(a.input, a.a1_scale),
        _experts(a.w1, a.w1_scale),
        a.activation,
        a.sorted_weights is not None,
    )
    if a.out.element_size() > 1:
        a.out.copy_(inter)
        return
    scales = (
        a.out[len(inter) :].view(-1)[: inter.numel() // 32].view(torch.float32)
    )  # block scales follow the values
    _quantise(
        a.out[: len(inter)], inter.view(-1, 128), scales, lambda rows: rows.amax(-1, keepdim=True)
    )


def fmoe_g1u1(a, is_weighted_first=False):
    if (
        a.sorted_weights.dim() == 2 or a.sorted_token_ids.dim() == 2
    ):  # a flat kernel takes the routes unsorted
        _routes.update(ids=a.sorted_token_ids.long(), weights=a.sorted_weights)
    x, w1 = _activations(a.input, a.input_scale), _experts(a.gate, a.fc1_scale)
    inter = _first(x, w1, a.activation, is_weighted_first)
    _second(a.out, inter, _experts(a.down, a.fc2_scale), not is_weighted_first)


fmoe_fp8_blockscale_g1u1 = fmoe_g1u1
fmoe_g1u1_tkw1 = functools.partial(fmoe_g1u1, is_weighted_first=True)


def moe_cktile2stages_gemm1_ck(a):
    swiglu = _aiter("ops.enum").ActivationType.Swiglu
    w1 = _experts(a.WQ, a.w_scale, is_interleaved=True)
    return a.Y.copy_(
        _first(
            _activations(a.XQ, a.x_scale), w1, getattr(a, "activation", swiglu), False, a.exp_bias
        )
    )


def moe_cktile2stages_gemm2_ck(a):
    return _second(a.Y, _activations(a.XQ, a.x_scale), _experts(a.WQ, a.w_scale), True, a.exp_bias)


def _flydsl_first(a):
    w1 = _experts(a.w1, a.w1_scale, is_interleaved=a.gate_mode == "interleave")
    activation = getattr(_aiter("ops.enum").ActivationType, a.act.title())
    limits = {"situ_beta": a.situ_beta, "situ_linear_beta": a.situ_linear_beta}
    inter = _first(
        _activations(a.a, a.a1_scale),
        w1,
        activation,
        a.sorted_weights is not None,
        a.bias,
        **limits,
    ).bfloat16()
    quantise = {"fp4": _mxfp4, "fp8": _mxfp8}.get(a.out_dtype)
    a.input = inter.flatten(0, 1)
    return quantise(a) if quantise else inter


def _flydsl_second(a):
    inter = _activations(a.inter_states, a.a2_scale)
    return _second(a.out, inter, _experts(a.w2, a.w2_scale), a.sorted_weights is not None, a.bias)


def mxfp4_moe_sort(a):
    _routes.update(ids=a.topk_ids.long(), weights=a.topk_weight)


def _mxmoe_first(a):
    w1 = _experts(a.w1.view(torch.float4_e2m1fn_x2), a.w1_scale, is_interleaved=a.interleave)
    a.input = a.hidden_states
    a.input = _first(_activations(*_mxfp4(a)), w1, 0, False).bfloat16().flatten(0, 1)
    return _mxfp4(a)


def _mxmoe_second(a):
    inter = _activations(a.inter_sorted_quant, a.inter_sorted_shuffled_scale)
    return _second(a.out_dst, inter, _experts(a.w2.view(torch.float4_e2m1fn_x2), a.w2_scale), True)


def _wrapped_second(a):
    a.bias = a.bias2
    a.w2 = a.w2.view(torch.float4_e2m1fn_x2) if a.w2.dtype == torch.uint8 else a.w2
    return _flydsl_second(a)


def _opus_first(a):
    x = _activations(a.hidden_states, a.hidden_scale)
    w1 = _experts(a.w1, a.w1_scale, is_interleaved=True)
    a.input = _first(x, w1, int(a.activation), False, a.bias).bfloat16().flatten(0, 1)
    return _mxfp8(a)


def _linear(x, w, bias=None, dtype=None):
    return torch.nn.functional.linear(x, w, bias).to(dtype or x.dtype)


def _triton_blocks(x, w, x_scale, w_scale, y, **_):
    return _preshuffled_blocks(x, w.view(-1, x.shape[1]), x_scale, w_scale, y)


TRITON = {"gemm_a16w16": _linear, "gemm_a8w8_blockscale_preshuffle": _triton_blocks}
LAUNCHERS = {
    "flydsl_hgemm": lambda a: _linear(a.a, a.b, a.bias),
    "flydsl_preshuffle_gemm_a8": gemm_a8w8_bpreshuffle_ck,
    "flydsl_moe_stage1": _flydsl_first,
    "flydsl_moe_stage2": _flydsl_second,
    "_flydsl_v2_stage2_wrapper": _wrapped_second,
    "_mxfp4_a4w4_stage1": _mxmoe_first,
    "_mxfp4_a4w4_stage2": _mxmoe_second,
    "opus_moe_stage1_a8w4_fwd": _opus_first,
    "opus_a8w4_stage2_wrapper": _wrapped_second,
    # These only choose among compiled kernels that quantise, and put the scales in sorted order.
    "fused_dynamic_mxfp4_quant_moe_sort": _mxfp4,
    "fused_dynamic_mxfp8_quant_moe_sort": _mxfp8,
    "mxfp4_moe_sort_fwd": lambda a: a.scale,
    "moe_mxfp4_sort": lambda a: a.blockscale_e8m0,
}
"""Python functions that compile a kernel or launch one of Triton's."""
