"""Derives the GEMM, MoE and attention calls of a decoder layer, as servers fuse and split them."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from tuner import dtypes
from tuner.errors import TuneError
from tuner.ops import schemes
from tuner.ops.attention import Attention
from tuner.ops.gemm import Gemm
from tuner.ops.moe import ACTIVATIONS, Moe
from tuner.ops.problem import Problem
from tuner.shapes.architectures import (
    EXPERT_COUNT,
    MAMBA_2_HEADS,
    Bias,
    ModelArchitecture,
    has_indexed_attention,
)
from tuner.shapes.config import ModelConfig
from tuner.shapes.modules import ModuleNames
from tuner.shapes.quantisation import Precision, Quantisation
from tuner.shapes.shape import ABSORBED, EXPANDED, FIRST_GPU, Options, Server

Calls = Iterator[tuple[str, Problem]]
"""A pair for each kernel call: the layer's name, and its problem at size 1."""

FROM_A_LOG = "`tune record` shows these shapes"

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
# Each field that gives the width of latent experts, with the projections into and out of it.
_LATENT_MODULES = {
    "routed_expert_hidden_size": ("routed_expert_down_proj", "routed_expert_up_proj"),
    "moe_latent_size": ("fc1_latent_proj", "fc2_latent_proj"),
}
_ACTIVATIONS = {
    **{"": "silu", "swish": "silu", "swigluoai": "swiglu", "situ": "situv2"},
    **dict.fromkeys(("gelu_pytorch_tanh", "gelu_new", "gelu_fast"), "gelu_tanh"),
}


@dataclass(frozen=True, kw_only=True)
class Layer:
    """One decoder layer of a model, on one of the `tp` GPUs that it is split over."""

    index: int
    config: ModelConfig
    architecture: ModelArchitecture
    quantisation: Quantisation
    options: Options
    tp: int
    expert_gpus: int = 0
    """The GPUs that hold the routed experts, where DP attention makes them more than `tp`."""
    leave_out: Callable[[str, str], None]
    """This is called with each part of the model that gets no shape, and with the reason."""

    @property
    def hidden(self) -> int:
        return self.config.size("hidden_size")

    @property
    def plain_dtype(self) -> str:
        return self.quantisation.plain.dtype

    @property
    def modules(self) -> ModuleNames:
        return self.architecture.modules

    def in_attention(self, module: str) -> str:
        """Returns the name, within the layer, of one of the attention block's modules."""
        return f"{self.modules.attention}.{module}"

    def precision(self, module: str) -> Precision:
        """Returns a module's types, by its name within the layer. An empty name means 16 bits."""
        return self.quantisation.of(self.index, module) if module else self.quantisation.plain

    def linear(self, name: str, n: int, k: int, module: str = "", *, bias: Bias = False) -> Calls:
        """Yields a product with n x k weights on this GPU, unless no kernel has its types."""
        precision = self.precision(module)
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

    def reduced_linear(
        self, name: str, n: int, k: int, module: str, *, bias: Bias = False
    ) -> Calls:
        """Yields a product whose K is split over the GPUs. Only the first GPU adds the bias."""
        first = list(self.linear(name, n, k, module, bias=bias))
        others = first if self.tp == 1 else list(self.linear(name, n, k, module))
        yield from others
        if first != others:
            yield from ((name + FIRST_GPU, gemm) for _, gemm in first)

    def shard(
        self, field: str, size: int = 0, precision: Precision | None = None, gpus: int = 0
    ) -> int:
        """Returns this GPU's part of `size`, which defaults to the value of the config's field."""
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
        """Returns this GPU's heads or groups. If GPUs outnumber them, each has a copy of one."""
        return 1 if self.tp % count == 0 else self.shard(field, count)

    def _has(self, bias: Bias) -> bool:
        return self.config.flag(bias) if isinstance(bias, str) else bias


def attention(layer: Layer) -> Calls:
    """Yields the projections and the prefill of multi-head or grouped-query attention."""
    config, hidden, traits = layer.config, layer.hidden, layer.architecture
    all_heads = config.size("num_attention_heads")
    key_dim = config.size("head_dim", "attention_head_dim", default=max(1, hidden // all_heads))
    value_dim = config.size("v_head_dim", default=key_dim)
    heads = layer.shard("num_attention_heads")
    all_kv_heads = config.size("num_key_value_heads", default=all_heads)
    kv_heads = layer.shard_or_copy("num_key_value_heads", all_kv_heads)
    queries = heads * (2 if config.flag("attn_output_gate") else 1)
    width = (queries + kv_heads) * key_dim + kv_heads * value_dim
    module = layer.in_attention(layer.modules.qkv)
    yield from layer.linear("qkv", width, hidden, module, bias=traits.qkv_bias)
    if gating := config.text("gating"):
        gates = heads * (1 if gating in ("true", "per-head") else key_dim)
        yield from layer.linear("attention_gate", gates, hidden, layer.in_attention("g_proj"))
    if config.has("sparse_attention_config", "index_n_heads") or has_indexed_attention(
        config, layer.index
    ):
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
    """Yields multi-head latent attention (MLA), with DeepSeek-V3.2's indexer if there is one."""
    size, hidden, bias = layer.config.size, layer.hidden, layer.architecture.qkv_bias
    heads = layer.shard("num_attention_heads")
    nope, value = size("qk_nope_head_dim"), size("v_head_dim")
    rope = layer.config.size_or_zero("qk_rope_head_dim")
    q_rank, kv_rank = size("q_lora_rank", default=0), size("kv_lora_rank")
    # Every GPU computes the whole of both low-rank projections, in one product.
    down = layer.in_attention("kv_a_proj_with_mqa")
    yield from layer.linear("qkv_a", q_rank + kv_rank + rope, hidden, down, bias=bias)
    up = layer.in_attention("q_b_proj" if q_rank else "q_proj")
    yield from layer.linear("q_b", heads * (nope + rope), q_rank or hidden, up)
    yield from layer.linear(
        EXPANDED, heads * (nope + value), kv_rank, layer.in_attention("kv_b_proj")
    )
    # Decoding does not expand the cache with kv_b. It multiplies each head's query and result by
    # that head's part of kv_b instead, in 16 bits.
    for name, (n, k) in zip(ABSORBED, ((kv_rank, nope), (value, kv_rank)), strict=True):
        yield name, Gemm(B=heads, M=1, N=n, K=k, dtype=layer.plain_dtype)
    if layer.config.has("index_n_heads"):
        if _has_own_indexer(layer):
            yield from _indexer(layer, q_rank or hidden)
    elif has_indexed_attention(layer.config, layer.index):
        layer.leave_out("its indexer", FROM_A_LOG)
    if layer.config.flag("mla_use_output_gate"):
        yield from layer.linear(
            "attention_gate", heads * value, hidden, layer.in_attention("g_proj")
        )
    _leave_out_attention(layer)
    yield from _output(layer, heads * value)


def delta_net(layer: Layer) -> Calls:
    """Yields the projections of a gated delta net, the linear attention of Qwen3-Next and 3.5."""
    size, hidden = layer.config.size, layer.hidden
    keys = layer.shard("linear_num_key_heads") * size("linear_key_head_dim")
    value_heads = layer.shard("linear_num_value_heads")
    values = value_heads * size("linear_value_head_dim")
    qkvz, ba = (f"linear_attn.{module}" for module in layer.modules.delta_net_inputs)
    yield from layer.linear("linear_qkvz", 2 * (keys + values), hidden, qkvz)
    yield from layer.linear("linear_ba", 2 * value_heads, hidden, ba)
    yield from layer.linear("linear_out", hidden, values, "linear_attn.out_proj")


def mamba(layer: Layer) -> Calls:
    """Yields the four projections of a Mamba block."""
    size, hidden, bias = layer.config.size, layer.hidden, "mamba_proj_bias"
    inner, rank = layer.shard("hidden_size") * size("mamba_expand"), size("mamba_dt_rank")
    yield from layer.linear("mamba_in", 2 * inner, hidden, "mamba.in_proj", bias=bias)
    yield from layer.linear("mamba_x", rank + 2 * size("mamba_d_state"), inner, "mamba.x_proj")
    yield from layer.linear("mamba_dt", inner, rank, "mamba.dt_proj")  # the scan adds its bias
    yield from layer.reduced_linear("mamba_out", hidden, inner, "mamba.out_proj", bias=bias)


def mamba_2(layer: Layer) -> Calls:
    """Yields the input and output projections of a Mamba-2 block."""
    config, hidden = layer.config, layer.hidden
    heads = layer.shard(config.name_of(*MAMBA_2_HEADS))
    inner = heads * config.size("mamba_d_head", "mamba_head_dim")
    field = config.name_of("mamba_n_groups", "n_groups")
    groups = layer.shard_or_copy(field, config.size(field))
    width = 2 * inner + 2 * groups * config.size("mamba_d_state", "ssm_state_size") + heads
    bias = config.name_of("use_bias", "mamba_proj_bias")
    out_bias = config.name_of("projectors_bias", bias)
    first, last = f"{layer.modules.mamba}.in_proj", f"{layer.modules.mamba}.out_proj"
    yield from layer.linear("mamba_in", width, hidden, first, bias=bias)
    yield from layer.reduced_linear("mamba_out", hidden, inner, last, bias=out_bias)


def _indexer(layer: Layer, q_rank: int) -> Calls:
    """Yields the products of sparse attention's indexer, which is not split over the GPUs."""
    heads, dim = layer.config.size("index_n_heads"), layer.config.size("index_head_dim")
    yield from layer.linear("indexer_q", heads * dim, q_rank, layer.in_attention("indexer.wq_b"))
    if layer.config.has("index_kpool"):
        layer.leave_out("its indexer's pooling", FROM_A_LOG)
    if layer.options.server is not Server.SGLANG:
        yield from layer.linear("indexer_k_weights", dim + heads, layer.hidden)
    else:
        yield from layer.linear("indexer_k", dim, layer.hidden, layer.in_attention("indexer.wk"))
        yield from layer.linear("indexer_weights", heads, layer.hidden)


def _has_own_indexer(layer: Layer) -> bool:
    """Returns False for a layer that reuses the tokens that an earlier layer's indexer picked."""
    config, index = layer.config, layer.index
    pattern = config.text("index_topk_pattern")
    kinds = config.items("indexer_types") or [letter.replace("s", "shared") for letter in pattern]
    offset = config.size("index_skip_topk_offset", default=2)
    if index < len(kinds):
        return bool(kinds[index] != "shared")
    return max(index - offset + 1, 0) % config.size("index_topk_freq", default=1) == 0


def _output(layer: Layer, k: int) -> Calls:
    module, bias = layer.in_attention(layer.modules.o), layer.architecture.o_bias
    return layer.reduced_linear("o", layer.hidden, k, module, bias=bias)


def _leave_out_attention(layer: Layer) -> None:
    if "attention" in layer.options.ops:
        layer.leave_out("its attention", "the keys and values differ in size")


def dense(layer: Layer) -> Calls:
    """Yields the projections of a dense MLP."""
    field = _width_field(layer, "intermediate_size_mlp", "dense_intermediate_size")
    return _mlp(layer, "", field, layer.config.size(field), layer.modules.mlp)


def experts(layer: Layer) -> Calls:
    """Yields a MoE block's router, its routed experts, and any shared or latent projections."""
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
    if config.has("hc_mult"):
        layer.leave_out("its hyper-connections", FROM_A_LOG)
    yield from layer.linear("router", config.size(*EXPERT_COUNT), hidden, bias=traits.moe_bias)
    if latent := config.size(*_LATENT_MODULES, default=0):
        block = layer.modules.experts.partition(".")[0]
        down, up = (f"{block}.{name}" for name in _LATENT_MODULES[config.name_of(*_LATENT_MODULES)])
        yield from layer.linear("latent_down", latent, hidden, down, bias=traits.mlp_bias)
        yield from layer.linear("latent_up", hidden, latent, up, bias=traits.mlp_bias)
    yield from _routed(layer, field, latent or hidden, fused)
    if shared_width and not fused:
        yield from _mlp(layer, "shared_", field, shared_width, layer.modules.shared_experts)
    if shared_width and traits.shared_expert_gate:
        yield from layer.linear("shared_gate", 1, hidden)


def _mlp(layer: Layer, prefix: str, field: str, width: int, block: str) -> Calls:
    up, down = f"{block}.{layer.modules.up}", f"{block}.{layer.modules.down}"
    width, bias = layer.shard(field, width, layer.precision(down)), layer.architecture.mlp_bias
    name, n = ("gate_up", 2 * width) if layer.architecture.gated else ("up", width)
    yield from layer.linear(prefix + name, n, layer.hidden, up, bias=bias)
    yield from layer.reduced_linear(prefix + "down", layer.hidden, width, down, bias=bias)


def _routed(layer: Layer, field: str, model_dim: int, fused: int) -> Calls:
    config, traits, ep = layer.config, layer.architecture, layer.options.ep
    tp = layer.expert_gpus or layer.tp
    count, topk = config.size(*EXPERT_COUNT), config.size(*_TOPK)
    if (tp % ep and ep % tp) or count % ep:
        raise TuneError(
            f"--ep {ep} does not fit --tp {tp} and {count} experts; choose one that "
            "divides the experts, and is a divisor or a multiple of --tp"
        )
    named = config.text("mlp_hidden_act", "hidden_act", "hidden_activation")
    activation = traits.expert_activation or _ACTIVATIONS.get(named, named)
    precision = layer.quantisation.of_experts(layer.index, layer.modules.experts)
    if precision.unsupported:
        layer.leave_out("experts", precision.refusal)
    elif activation not in ACTIVATIONS:
        layer.leave_out("experts", f"no kernel has their activation, {activation}")
    else:
        moe = Moe(
            tokens=1,
            model_dim=model_dim,
            # The servers also run a width that cuts a block of scales, by padding or rescaling.
            inter_dim=layer.shard(field, gpus=max(1, tp // ep)),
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
        yield "experts", moe


def _width_field(layer: Layer, *special: str) -> str:
    """Returns the first of the `special` fields that the config has, else `intermediate_size`."""
    layer.config.asked.update(special)
    return next(filter(layer.config.has, special), "intermediate_size")
