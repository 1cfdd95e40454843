"""The products in each block of a decoder's layer, as vLLM and SGLang fuse, split and pad them."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from tuner import dtypes
from tuner.errors import TuneError
from tuner.ops import schemes
from tuner.ops.attention import Attention
from tuner.ops.gemm import Gemm
from tuner.ops.moe import ACTIVATIONS, Moe
from tuner.ops.problem import Problem
from tuner.shapes.architectures import EXPERT_COUNT, MAMBA_2_HEADS, Architecture, Bias
from tuner.shapes.config import Config
from tuner.shapes.quantisation import Precision, Quantisation
from tuner.shapes.shape import ABSORBED, EXPANDED, FIRST_GPU, Options, Server
from tuner.values import round_up

Calls = Iterator[tuple[str, Problem]]
"""A name and a problem, of size 1, for each kernel call."""


FROM_A_LOG = "a server's log or a profiler trace shows these shapes"


_TOPK = (
    *("num_experts_per_tok", "num_experts_per_token", "experts_per_token"),
    *("moe_topk", "moe_k", "top_k_experts"),
)
_SHARED_COUNT = (
    *("n_shared_experts", "num_shared_experts"),
    *("num_shared_expert", "moe_num_shared_experts"),
)
_SHARED_WIDTH = (
    *("shared_expert_intermediate_size", "moe_shared_expert_intermediate_size"),
    *("shared_intermediate_size", "share_expert_dim"),
)
_LATENT_WIDTH = ("routed_expert_hidden_size", "moe_latent_size")
# What checkpoints call the block.
_BLOCKS = ("mlp", "block_sparse_moe", "feed_forward", "mixer", "ffn")
_ACTIVATIONS = {
    **{"": "silu", "swish": "silu", "swigluoai": "swiglu", "situ": "situv2"},
    **dict.fromkeys(("gelu_pytorch_tanh", "gelu_new", "gelu_fast"), "gelu_tanh"),
}


# Up to this width AITER's 16-bit kernels have tiles of 64, and above it of 128.
MAX_NARROW_WIDTH = 192


@dataclass(frozen=True, kw_only=True)
class Layer:
    index: int
    config: Config
    architecture: Architecture
    quantisation: Quantisation
    options: Options
    tp: int
    leave_out: Callable[[str, str], None]
    """Takes a part of the model that has no shape here, and the reason."""

    @property
    def hidden(self) -> int:
        return self.config.size("hidden_size")

    @property
    def plain_dtype(self) -> str:
        return self.quantisation.plain.dtype

    def precision(self, *modules: str) -> Precision:
        """`modules` are the names that checkpoints give one weight. With none it has 16 bits."""
        return self.quantisation.of(self.index, *modules) if modules else self.quantisation.plain

    def linear(self, name: str, n: int, k: int, *modules: str, bias: Bias = False) -> Calls:
        """A product with n x k weights on this GPU."""
        precision = self.precision(*modules)
        has_bias = self._has(bias)
        if not precision.suits_linear_layers:
            self.leave_out(name, precision.refusal)
            return
        gemm = Gemm(
            M=1,
            N=n,
            K=k,
            dtype=precision.dtype,
            out_dtype=self.plain_dtype,
            scale=precision.scale,
            preshuffle=bool(self.options.preshuffle) and dtypes.is_quantised(precision.dtype),
            bias=has_bias and precision.scale != "block",  # those kernels leave it to the caller
        )
        yield name, gemm

    def reduced_linear(self, name: str, n: int, k: int, *modules: str, bias: Bias = False) -> Calls:
        """One whose K is split over the GPUs. Their results are summed, so one adds the bias."""
        first = list(self.linear(name, n, k, *modules, bias=bias))
        others = first if self.tp == 1 else list(self.linear(name, n, k, *modules))
        yield from others
        if first != others:
            yield from ((name + FIRST_GPU, gemm) for _, gemm in first)

    def shard(
        self, field: str, size: int = 0, precision: Precision | None = None, gpus: int = 0
    ) -> int:
        """This GPU's part of a size, which is the field's unless it is given."""
        size, gpus = size or self.config.size(field), gpus or self.tp
        is_blocked = precision and precision.scale == "block" and not precision.weight_dtype
        block = 1
        if precision and is_blocked:
            block = schemes.scheme_of(precision.dtype, scale=precision.scale).block_k or 1
        if size % (gpus * block):
            parts = f"whole scale blocks of {block}" if is_blocked else "equal parts"
            remedy = ", or spread the experts with --ep" if field.startswith("moe") else ""
            raise TuneError(
                f"{self.config.place}: {field} is {size}, which {gpus} GPUs cannot split into "
                f"{parts}; choose another --tp{remedy}"
            )
        return size // gpus

    def shard_or_copy(self, field: str, count: int) -> int:
        """With fewer key-value heads or groups than GPUs, each GPU holds a copy of one."""
        return 1 if self.tp % count == 0 else self.shard(field, count)

    def _has(self, bias: Bias) -> bool:
        return self.config.flag(bias) if isinstance(bias, str) else bias


def attention(layer: Layer) -> Calls:
    config, hidden, traits = layer.config, layer.hidden, layer.architecture
    all_heads = config.size("num_attention_heads")
    key_dim = config.size("head_dim", "attention_head_dim", default=max(1, hidden // all_heads))
    value_dim = config.size("v_head_dim", default=key_dim)
    heads = layer.shard("num_attention_heads")
    all_kv_heads = config.size("num_key_value_heads", default=all_heads)
    kv_heads = layer.shard_or_copy("num_key_value_heads", all_kv_heads)
    queries = heads * (2 if config.flag("attn_output_gate") else 1)
    width = (queries + kv_heads) * key_dim + kv_heads * value_dim
    modules = _in_mixer("q_proj", "qkv_proj")
    yield from layer.linear("qkv", width, hidden, *modules, bias=traits.qkv_bias)
    if gating := config.text("gating"):
        gates = heads * (1 if gating in ("true", "per-head") else key_dim)
        yield from layer.linear("attention_gate", gates, hidden, *_in_mixer("g_proj"))
    if config.has("sparse_attention_config", "index_n_heads"):
        layer.leave_out("its indexer", FROM_A_LOG)
    if key_dim == value_dim:
        prefill = Attention(
            batch=1,
            seq=1,
            heads=heads,
            kv_heads=kv_heads,
            head_dim=key_dim,
            dtype=layer.plain_dtype,
            causal=True,
        )
        yield "attention", prefill
    else:
        _leave_out_attention(layer)
    yield from _output(layer, heads * value_dim)


def latent_attention(layer: Layer) -> Calls:
    """Multi-head latent attention (MLA), with DeepSeek-V3.2's indexer if the model has one."""
    size, hidden, bias = layer.config.size, layer.hidden, layer.architecture.qkv_bias
    heads = layer.shard("num_attention_heads")
    nope, rope, value = size("qk_nope_head_dim"), size("qk_rope_head_dim"), size("v_head_dim")
    q_rank, kv_rank = size("q_lora_rank", default=0), size("kv_lora_rank")
    # Every GPU computes the whole of both low-rank projections, in one product.
    down = _in_mixer("kv_a_proj_with_mqa")
    yield from layer.linear("qkv_a", q_rank + kv_rank + rope, hidden, *down, bias=bias)
    up = _in_mixer("q_b_proj" if q_rank else "q_proj")
    yield from layer.linear("q_b", heads * (nope + rope), q_rank or hidden, *up)
    yield from layer.linear(EXPANDED, heads * (nope + value), kv_rank, *_in_mixer("kv_b_proj"))
    # Decoding leaves the cache latent, and applies each head's part of kv_b, in 16 bits, to its
    # query and its result instead.
    for name, (n, k) in zip(ABSORBED, ((kv_rank, nope), (value, kv_rank)), strict=True):
        yield name, Gemm(B=heads, M=1, N=n, K=k, dtype=layer.plain_dtype)
    if layer.config.has("index_n_heads") and _has_own_indexer(layer):
        yield from _indexer(layer, q_rank or hidden)
    if layer.config.flag("mla_use_output_gate"):
        yield from layer.linear("attention_gate", heads * value, hidden, *_in_mixer("g_proj"))
    _leave_out_attention(layer)
    yield from _output(layer, heads * value)


def delta_net(layer: Layer) -> Calls:
    """Qwen3-Next's and Qwen3.5's linear attention."""
    size, hidden = layer.config.size, layer.hidden
    keys = layer.shard("linear_num_key_heads") * size("linear_key_head_dim")
    value_heads = layer.shard("linear_num_value_heads")
    values = value_heads * size("linear_value_head_dim")
    qkvz, ba = (
        [f"linear_attn.in_proj_{part}" for part in parts] for parts in (("qkvz", "z"), ("ba", "b"))
    )
    yield from layer.linear("linear_qkvz", 2 * (keys + values), hidden, *qkvz)
    yield from layer.linear("linear_ba", 2 * value_heads, hidden, *ba)
    yield from layer.linear("linear_out", hidden, values, "linear_attn.out_proj")


def mamba(layer: Layer) -> Calls:
    size, hidden, bias = layer.config.size, layer.hidden, "mamba_proj_bias"
    inner, rank = layer.shard("hidden_size") * size("mamba_expand"), size("mamba_dt_rank")
    yield from layer.linear("mamba_in", 2 * inner, hidden, "mamba.in_proj", bias=bias)
    yield from layer.linear("mamba_x", rank + 2 * size("mamba_d_state"), inner, "mamba.x_proj")
    yield from layer.linear("mamba_dt", inner, rank, "mamba.dt_proj")  # the scan adds its bias
    yield from layer.reduced_linear("mamba_out", hidden, inner, "mamba.out_proj", bias=bias)


def mamba_2(layer: Layer) -> Calls:
    config, hidden = layer.config, layer.hidden
    heads = layer.shard(config.name_of(*MAMBA_2_HEADS))
    inner = heads * config.size("mamba_d_head", "mamba_head_dim")
    field = config.name_of("mamba_n_groups", "n_groups")
    groups = layer.shard_or_copy(field, config.size(field))
    width = 2 * inner + 2 * groups * config.size("mamba_d_state", "ssm_state_size") + heads
    bias = config.name_of("use_bias", "mamba_proj_bias")
    out_bias = config.name_of("projectors_bias", bias)
    first, last = (
        [f"{block}.{name}" for block in ("mamba", "mixer")] for name in ("in_proj", "out_proj")
    )
    yield from layer.linear("mamba_in", width, hidden, *first, bias=bias)
    yield from layer.reduced_linear("mamba_out", hidden, inner, *last, bias=out_bias)


def _indexer(layer: Layer, q_rank: int) -> Calls:
    """Every GPU holds the whole of it."""
    heads, dim = layer.config.size("index_n_heads"), layer.config.size("index_head_dim")
    yield from layer.linear("indexer_q", heads * dim, q_rank, *_in_mixer("indexer.wq_b"))
    if layer.options.server is Server.VLLM:
        yield from layer.linear("indexer_k_weights", dim + heads, layer.hidden)
    else:
        yield from layer.linear("indexer_k", dim, layer.hidden, *_in_mixer("indexer.wk"))
        yield from layer.linear("indexer_weights", heads, layer.hidden)


def _has_own_indexer(layer: Layer) -> bool:
    """Some layers reuse the tokens that an earlier one picked."""
    config, index = layer.config, layer.index
    pattern = config.text("index_topk_pattern")
    kinds = config.items("indexer_types") or [letter.replace("s", "shared") for letter in pattern]
    offset = config.size("index_skip_topk_offset", default=2)
    if index < len(kinds):
        return bool(kinds[index] != "shared")
    return max(index - offset + 1, 0) % config.size("index_topk_freq", default=1) == 0


def _output(layer: Layer, k: int) -> Calls:
    bias = layer.architecture.o_bias
    return layer.reduced_linear("o", layer.hidden, k, *_in_mixer("o_proj"), bias=bias)


def _leave_out_attention(layer: Layer) -> None:
    if "attention" in layer.options.ops:
        layer.leave_out("its attention", "the keys and values differ in size")


def _in_mixer(*names: str) -> list[str]:
    return [f"{block}.{name}" for block in ("self_attn", "mixer") for name in names]


def dense(layer: Layer) -> Calls:
    field = _width_field(layer, "intermediate_size_mlp", "dense_intermediate_size")
    return _mlp(layer, "", field, layer.config.size(field), _BLOCKS)


def experts(layer: Layer) -> Calls:
    config, hidden, traits = layer.config, layer.hidden, layer.architecture
    field = _width_field(layer, "moe_intermediate_size")
    width = config.size(field)
    shared_count = config.size(*_SHARED_COUNT, default=0)
    shared_width = config.size(*_SHARED_WIDTH, default=width * shared_count)
    fused = shared_width // width if layer.options.fuse_shared else 0
    if layer.options.fuse_shared and shared_width % width:
        raise TuneError(
            f"{config.place}: a shared expert of {shared_width} cannot be fused with "
            f"experts of {width}; drop --fuse-shared"
        )
    yield from layer.linear("router", config.size(*EXPERT_COUNT), hidden, bias=traits.moe_bias)
    if latent := config.size(*_LATENT_WIDTH, default=0):
        down = _in_mlp("fc1_latent_proj", "routed_expert_down_proj")
        up = _in_mlp("fc2_latent_proj", "routed_expert_up_proj")
        yield from layer.linear("latent_down", latent, hidden, *down, bias=traits.mlp_bias)
        yield from layer.linear("latent_up", hidden, latent, *up, bias=traits.mlp_bias)
    yield from _routed(layer, field, latent or hidden, fused)
    if shared_width and not fused:
        modules = (*_in_mlp("shared_experts", "shared_expert"), "shared_mlp")
        yield from _mlp(layer, "shared_", field, shared_width, modules)
    if shared_width and traits.shared_expert_gate:
        yield from layer.linear("shared_gate", 1, hidden)


def _mlp(layer: Layer, prefix: str, field: str, width: int, blocks: tuple[str, ...]) -> Calls:
    up, down = (
        [f"{block}.{name}" for block in blocks for name in names]
        for names in (("up_proj", "gate_up_proj"), ("down_proj",))
    )
    width, bias = layer.shard(field, width, layer.precision(*down)), layer.architecture.mlp_bias
    name, n = ("gate_up", 2 * width) if layer.architecture.gated else ("up", width)
    yield from layer.linear(prefix + name, n, layer.hidden, *up, bias=bias)
    yield from layer.reduced_linear(prefix + "down", layer.hidden, width, *down, bias=bias)


def _routed(layer: Layer, field: str, model_dim: int, fused: int) -> Calls:
    config, traits, tp, ep = layer.config, layer.architecture, layer.tp, layer.options.ep
    count, topk = config.size(*EXPERT_COUNT), config.size(*_TOPK)
    if (tp % ep and ep % tp) or count % ep:
        raise TuneError(
            f"--ep {ep} does not fit --tp {tp} and {count} experts; choose one that "
            "divides the experts, and is a divisor or a multiple of --tp"
        )
    named = config.text("mlp_hidden_act", "hidden_act", "hidden_activation")
    activation = traits.expert_activation or _ACTIVATIONS.get(named, named)
    modules = _in_mlp("experts.0.down_proj", "experts.0.w2")
    precision = layer.quantisation.of_experts(layer.index, *modules)
    if precision.unsupported:
        layer.leave_out("experts", precision.refusal)
    elif activation not in ACTIVATIONS:
        layer.leave_out("experts", f"no kernel has their activation, {activation}")
    else:
        moe = Moe(
            tokens=1,
            model_dim=model_dim,
            inter_dim=layer.shard(field, precision=precision, gpus=max(1, tp // ep)),
            experts=count + fused * ep,  # each GPU holds its own copy of a shared expert
            topk=topk + fused,
            dtype=precision.dtype,
            weight_dtype=precision.weight_dtype,
            out_dtype=layer.plain_dtype,
            scale=precision.scale,
            preshuffle=layer.options.preshuffle,
            activation=activation,
            gated=traits.gated,
            weight_first=config.flag("moe_apply_router_weight_on_input") or traits.weight_first,
            bias=traits.moe_bias,
            ep=ep,
        )
        yield "experts", _padded(moe, layer.options)


def _width_field(layer: Layer, *special: str) -> str:
    layer.config.asked.update(special)
    return next(filter(layer.config.has, special), "intermediate_size")


def _in_mlp(*names: str) -> list[str]:
    return [f"{block}.{name}" for block in _BLOCKS for name in names]


def _padded(moe: Moe, options: Options) -> Moe:
    """With the zeros that a server adds to the experts' weights, so that AITER's tiles fit."""
    is_vllm = options.server is Server.VLLM
    if moe.scheme.has_mxfp4_weights:
        has_fine_tiles = moe.activation == "situv2" or (
            is_vllm and (moe.activation == "silu" or moe.scheme.has_mxfp4_activations)
        )
        inter_dim = round_up(moe.inter_dim, 128 if has_fine_tiles else 256)
        return replace(moe, model_dim=round_up(moe.model_dim, 256), inter_dim=inter_dim)
    # vLLM pads 16-bit experts, and SGLang those of fp8.
    is_padded = not dtypes.is_quantised(moe.weight_dtype) if is_vllm else moe.weight_dtype == "fp8"
    tile = 64 if is_vllm and moe.inter_dim <= MAX_NARROW_WIDTH else 128
    if is_padded and moe.inter_dim % tile and options.device().architecture.vendor == "amd":
        return replace(moe, inter_dim=round_up(moe.inter_dim, tile))
    return moe
