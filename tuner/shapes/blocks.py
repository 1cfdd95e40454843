"""Derives the GEMM, MoE and attention calls of a decoder layer from a model's config.

A block is one part of a layer, such as attention or the MLP, and each kind has a function here that
`model.py` calls. The calls are those of one GPU, after a server has fused projections (q, k and v
become `qkv`) and split them over `tp` GPUs. Every call has 1 token; the caller sets the real count.

Models differ in their names for one setting, so `config.size("a", "b")` reads whichever of the two
fields the config has, and `config.name_of("a", "b")` returns that field's name.
"""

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
from tuner.shapes.shape import FIRST_GPU, MLA_DECODE_LAYERS, MLA_PREFILL_LAYER, Options, Server

Calls = Iterator[tuple[str, Problem]]
"""A pair for each kernel call: a label such as `qkv`, and the call's problem at 1 token."""

USE_TUNE_RECORD = "`tune record` shows these shapes"
"""The advice for a part of a model whose shapes cannot be derived from the config."""

# Each tuple lists the names that different models give to one field.
_TOPK_FIELDS = (
    "num_experts_per_tok",
    "num_experts_per_token",
    "experts_per_token",
    "moe_topk",
    "moe_k",
    "top_k_experts",
)
_SHARED_COUNT_FIELDS = (
    "n_shared_experts",
    "num_shared_experts",
    "num_shared_expert",
    "moe_num_shared_experts",
)
_SHARED_WIDTH_FIELDS = (
    "shared_expert_intermediate_size",
    "moe_shared_expert_intermediate_size",
    "shared_intermediate_size",
    "share_expert_dim",
)
# Some models project the hidden state down to a narrower, latent width for their experts.
# Each key is a field that gives this width, and its value names the down and up projections.
_LATENT_MODULES = {
    "routed_expert_hidden_size": ("routed_expert_down_proj", "routed_expert_up_proj"),
    "moe_latent_size": ("fc1_latent_proj", "fc2_latent_proj"),
}
_ACTIVATION_ALIASES = {
    "": "silu",
    "swish": "silu",
    "swigluoai": "swiglu",
    "situ": "situv2",
    "gelu_pytorch_tanh": "gelu_tanh",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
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
    """How many GPUs the routed experts are split over. With DP attention, this exceeds `tp`."""
    leave_out: Callable[[str, str], None]
    """This is called with each part of the model that gets no shape, and with the reason."""

    @property
    def hidden(self) -> int:
        return self.config.size("hidden_size")

    @property
    def plain_dtype(self) -> str:
        """The 16-bit type of the hidden states, and of the modules that are not quantised."""
        return self.quantisation.plain.dtype

    @property
    def modules(self) -> ModuleNames:
        """The names that the layer's projections have in a checkpoint, such as `q_proj`."""
        return self.architecture.modules

    def attention_module(self, module: str) -> str:
        """Returns a module's name within the layer, such as `self_attn.o_proj` for `o_proj`."""
        return f"{self.modules.attention}.{module}"

    def precision(self, module: str) -> Precision:
        """Returns how a module such as `mlp.up_proj` is quantised. For "", it is not quantised."""
        return self.quantisation.of(self.index, module) if module else self.quantisation.plain

    def linear(self, name: str, n: int, k: int, module: str = "", *, bias: Bias = False) -> Calls:
        """Yields a GEMM with n x k weights on this GPU, unless no kernel has its types.

        Args:
            name: The call's label, such as `qkv`.
            module: The projection's name in the checkpoint, which decides how it is quantised.
                Without one, the GEMM is not quantised.
            bias: Whether there is a bias, or the name of the config's field that says so.
        """
        precision = self.precision(module)
        has_bias = self.config.flag(bias) if isinstance(bias, str) else bias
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
            # Block-scale kernels take no bias, so their caller adds it afterwards.
            bias=has_bias and precision.scale != "block",
        )
        yield name, gemm

    def row_parallel_linear(
        self, name: str, n: int, k: int, module: str, *, bias: Bias = False
    ) -> Calls:
        """Yields a GEMM whose K is split over the GPUs, which then add up their results.

        The bias must be added once, so only the first GPU adds it. A layer `o` with a bias thus
        yields two calls: `o` without the bias, and `o_rank0` with it.
        """
        on_first_gpu = list(self.linear(name, n, k, module, bias=bias))
        on_other_gpus = on_first_gpu if self.tp == 1 else list(self.linear(name, n, k, module))
        yield from on_other_gpus
        if on_first_gpu != on_other_gpus:
            for _, gemm in on_first_gpu:
                yield name + FIRST_GPU, gemm

    def shard(
        self, field: str, size: int = 0, precision: Precision | None = None, gpus: int = 0
    ) -> int:
        """Returns this GPU's part of a size that is split evenly over the GPUs.

        Args:
            field: The config's field for the size, which an error names.
            size: The size to split. The default is the value of `field`.
            precision: If the weights and activations have one type, with block scales, each part
                must be whole blocks.
            gpus: The number of parts. The default is `tp`.
        """
        size = size or self.config.size(field)
        gpus = gpus or self.tp
        block = None
        if precision and precision.scale == "block" and not precision.is_mixed:
            block = schemes.scheme_of(precision.dtype, scale=precision.scale).block_k
        if size % (gpus * (block or 1)):
            parts = f"whole scale blocks of {block}" if block else "equal parts"
            remedy = ", or spread the experts with --ep" if field.startswith("moe") else ""
            raise TuneError(
                f"{self.config.place}: {field} is {size}, which {gpus} GPUs cannot split into "
                f"{parts}; choose another --tp{remedy}"
            )
        return size // gpus

    def shard_or_copy(self, field: str, count: int) -> int:
        """Returns this GPU's share of `count` heads or groups, which are copied if they are few.

        With 2 heads on 8 GPUs, each GPU has a copy of one head.
        """
        return 1 if self.tp % count == 0 else self.shard(field, count)


def attention(layer: Layer) -> Calls:
    """Yields the projections and the prefill of multi-head or grouped-query attention."""
    config, hidden, traits = layer.config, layer.hidden, layer.architecture
    all_heads = config.size("num_attention_heads")
    key_dim = config.size("head_dim", "attention_head_dim", default=max(1, hidden // all_heads))
    value_dim = config.size("v_head_dim", default=key_dim)
    heads = layer.shard("num_attention_heads")
    all_kv_heads = config.size("num_key_value_heads", default=all_heads)
    kv_heads = layer.shard_or_copy("num_key_value_heads", all_kv_heads)
    # With `attn_output_gate`, the query projection also computes a gate for each head.
    query_heads = 2 * heads if config.flag("attn_output_gate") else heads
    width = (query_heads + kv_heads) * key_dim + kv_heads * value_dim
    module = layer.attention_module(layer.modules.qkv)
    yield from layer.linear("qkv", width, hidden, module, bias=traits.qkv_bias)
    # With `gating`, a separate projection computes one gate for each head, or for each value.
    if gating := config.text("gating"):
        gates = heads if gating in ("true", "per-head") else heads * key_dim
        yield from layer.linear("attention_gate", gates, hidden, layer.attention_module("g_proj"))
    # An indexer picks the tokens that sparse attention attends to.
    has_indexer_fields = config.has("sparse_attention_config", "index_n_heads")
    if has_indexer_fields or has_indexed_attention(config, layer.index):
        layer.leave_out("its indexer", USE_TUNE_RECORD)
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
        _leave_out_unequal_attention(layer)
    yield from _output_projection(layer, heads * value_dim)


def latent_attention(layer: Layer) -> Calls:
    """Yields multi-head latent attention (MLA), with DeepSeek-V3.2's indexer if there is one."""
    config, hidden, bias = layer.config, layer.hidden, layer.architecture.qkv_bias
    heads = layer.shard("num_attention_heads")
    # A query or key has a part without positional encoding (nope), and a rotary part (rope).
    nope_dim = config.size("qk_nope_head_dim")
    value_dim = config.size("v_head_dim")
    rope_dim = config.size_or_zero("qk_rope_head_dim")
    q_rank, kv_rank = config.size("q_lora_rank", default=0), config.size("kv_lora_rank")
    # Every GPU computes the whole of the low-rank projections of q and kv, in one GEMM.
    kv_a = layer.attention_module("kv_a_proj_with_mqa")
    yield from layer.linear("qkv_a", q_rank + kv_rank + rope_dim, hidden, kv_a, bias=bias)
    q_b = layer.attention_module("q_b_proj" if q_rank else "q_proj")
    yield from layer.linear("q_b", heads * (nope_dim + rope_dim), q_rank or hidden, q_b)
    # A prefill expands the compressed cache into keys and values, in a GEMM labelled `kv_b`.
    kv_b = layer.attention_module("kv_b_proj")
    yield from layer.linear(MLA_PREFILL_LAYER, heads * (nope_dim + value_dim), kv_rank, kv_b)
    # Decoding does not expand the cache. It multiplies each head's query and result by that head's
    # part of `kv_b` instead, in 16 bits.
    absorb_k, absorb_v = MLA_DECODE_LAYERS
    yield absorb_k, Gemm(B=heads, M=1, N=kv_rank, K=nope_dim, dtype=layer.plain_dtype)
    yield absorb_v, Gemm(B=heads, M=1, N=value_dim, K=kv_rank, dtype=layer.plain_dtype)
    if config.has("index_n_heads"):
        if _has_own_indexer(layer):
            yield from _indexer(layer, q_rank or hidden)
    elif has_indexed_attention(config, layer.index):
        layer.leave_out("its indexer", USE_TUNE_RECORD)
    if config.flag("mla_use_output_gate"):
        gate = layer.attention_module("g_proj")
        yield from layer.linear("attention_gate", heads * value_dim, hidden, gate)
    _leave_out_unequal_attention(layer)
    yield from _output_projection(layer, heads * value_dim)


def delta_net(layer: Layer) -> Calls:
    """Yields the projections of a gated delta net, the linear attention of Qwen3-Next and 3.5."""
    config, hidden = layer.config, layer.hidden
    key_width = layer.shard("linear_num_key_heads") * config.size("linear_key_head_dim")
    value_heads = layer.shard("linear_num_value_heads")
    value_width = value_heads * config.size("linear_value_head_dim")
    qkvz, ba = layer.modules.delta_net_inputs
    # The first GEMM computes q and k (`key_width` each), and v and the gate z (`value_width` each).
    # The second computes two scalars for each head, which the model calls b and a.
    qkvz_width = 2 * key_width + 2 * value_width
    yield from layer.linear("linear_qkvz", qkvz_width, hidden, f"linear_attn.{qkvz}")
    yield from layer.linear("linear_ba", 2 * value_heads, hidden, f"linear_attn.{ba}")
    yield from layer.linear("linear_out", hidden, value_width, "linear_attn.out_proj")


def mamba(layer: Layer) -> Calls:
    """Yields the four projections of a Mamba block."""
    config, hidden = layer.config, layer.hidden
    bias_field = "mamba_proj_bias"
    inner = layer.shard("hidden_size") * config.size("mamba_expand")
    dt_rank = config.size("mamba_dt_rank")
    yield from layer.linear("mamba_in", 2 * inner, hidden, "mamba.in_proj", bias=bias_field)
    # `x_proj` computes the time step (dt) at a low rank, and the state's vectors B and C.
    x_width = dt_rank + 2 * config.size("mamba_d_state")
    yield from layer.linear("mamba_x", x_width, inner, "mamba.x_proj")
    # `dt_proj` has a bias, but Mamba's scan kernel adds it.
    yield from layer.linear("mamba_dt", inner, dt_rank, "mamba.dt_proj")
    out_proj = "mamba.out_proj"
    yield from layer.row_parallel_linear("mamba_out", hidden, inner, out_proj, bias=bias_field)


def mamba_2(layer: Layer) -> Calls:
    """Yields the input and output projections of a Mamba-2 block."""
    config, hidden = layer.config, layer.hidden
    heads = layer.shard(config.name_of(*MAMBA_2_HEADS))
    inner = heads * config.size("mamba_d_head", "mamba_head_dim")
    field = config.name_of("mamba_n_groups", "n_groups")
    groups = layer.shard_or_copy(field, config.size(field))
    # The input projection computes x and the gate z (`inner` each), the state's vectors B and C for
    # each group, and a time step for each head.
    width = 2 * inner + 2 * groups * config.size("mamba_d_state", "ssm_state_size") + heads
    in_bias_field = config.name_of("use_bias", "mamba_proj_bias")
    out_bias_field = config.name_of("projectors_bias", in_bias_field)
    in_proj, out_proj = f"{layer.modules.mamba}.in_proj", f"{layer.modules.mamba}.out_proj"
    yield from layer.linear("mamba_in", width, hidden, in_proj, bias=in_bias_field)
    yield from layer.row_parallel_linear("mamba_out", hidden, inner, out_proj, bias=out_bias_field)


def _indexer(layer: Layer, q_rank: int) -> Calls:
    """Yields the GEMMs of sparse attention's indexer, which is not split over the GPUs."""
    heads, dim = layer.config.size("index_n_heads"), layer.config.size("index_head_dim")
    indexer = layer.attention_module("indexer")
    yield from layer.linear("indexer_q", heads * dim, q_rank, f"{indexer}.wq_b")
    if layer.config.has("index_kpool"):
        layer.leave_out("its indexer's pooling", USE_TUNE_RECORD)
    # vLLM fuses the projections of the keys and of the heads' weights, and SGLang does not.
    if layer.options.server is not Server.SGLANG:
        yield from layer.linear("indexer_k_weights", dim + heads, layer.hidden)
    else:
        yield from layer.linear("indexer_k", dim, layer.hidden, f"{indexer}.wk")
        yield from layer.linear("indexer_weights", heads, layer.hidden)


def _has_own_indexer(layer: Layer) -> bool:
    """Returns False for a layer that reuses the tokens that an earlier layer's indexer picked."""
    config, index = layer.config, layer.index
    pattern = config.text("index_topk_pattern")
    indexer_types = config.items("indexer_types")
    if not indexer_types:  # the pattern has a letter for each layer, and `s` means shared
        indexer_types = ["shared" if letter == "s" else letter for letter in pattern]
    offset = config.size("index_skip_topk_offset", default=2)
    if index < len(indexer_types):
        return bool(indexer_types[index] != "shared")
    # For a layer that the config does not list, a formula applies. With an offset of 2 and a
    # frequency of 4, layers 0, 1, 5, 9 and so on have an indexer.
    layers_past_offset = max(index - offset + 1, 0)
    return layers_past_offset % config.size("index_topk_freq", default=1) == 0


def _output_projection(layer: Layer, k: int) -> Calls:
    """Yields attention's last GEMM, whose input has `k` values on this GPU."""
    module, bias = layer.attention_module(layer.modules.o), layer.architecture.o_bias
    return layer.row_parallel_linear("o", layer.hidden, k, module, bias=bias)


def _leave_out_unequal_attention(layer: Layer) -> None:
    """Reports that attention whose keys and values differ in size gets no shape.

    The report is made only if the user asked for attention shapes.
    """
    if "attention" in layer.options.ops:
        layer.leave_out("its attention", "the keys and values differ in size")


def dense(layer: Layer) -> Calls:
    """Yields the projections of a dense MLP."""
    field = _width_field(layer, "intermediate_size_mlp", "dense_intermediate_size")
    return _mlp(layer, field, layer.config.size(field), layer.modules.mlp)


def experts(layer: Layer) -> Calls:
    """Yields a MoE block's router, its routed experts, and any shared or latent projections."""
    config, hidden, traits = layer.config, layer.hidden, layer.architecture
    field = _width_field(layer, "moe_intermediate_size")
    width = config.size(field)
    shared_count = config.size(*_SHARED_COUNT_FIELDS, default=0)
    shared_width = config.size(*_SHARED_WIDTH_FIELDS, default=width * shared_count)
    # `--fuse-shared` runs the shared MLP in the MoE kernel, as extra experts that every token uses.
    fused_experts = shared_width // width if layer.options.fuse_shared else 0
    if layer.options.fuse_shared and shared_width % width:
        raise TuneError(
            f"{config.place}: a shared expert of {shared_width} cannot be fused with "
            f"experts of {width}; drop --fuse-shared"
        )
    if config.has("hc_mult"):
        layer.leave_out("its hyper-connections", USE_TUNE_RECORD)
    yield from layer.linear("router", config.size(*EXPERT_COUNT), hidden, bias=traits.moe_bias)
    latent_width = config.size(*_LATENT_MODULES, default=0)
    if latent_width:
        block = layer.modules.experts.partition(".")[0]  # `mlp`, of `mlp.experts`
        down_name, up_name = _LATENT_MODULES[config.name_of(*_LATENT_MODULES)]
        down, up = f"{block}.{down_name}", f"{block}.{up_name}"
        yield from layer.linear("latent_down", latent_width, hidden, down, bias=traits.mlp_bias)
        yield from layer.linear("latent_up", hidden, latent_width, up, bias=traits.mlp_bias)
    yield from _routed_experts(layer, field, latent_width or hidden, fused_experts)
    if shared_width and not fused_experts:
        yield from _mlp(layer, field, shared_width, layer.modules.shared_experts, prefix="shared_")
    if shared_width and traits.shared_expert_gate:
        yield from layer.linear("shared_gate", 1, hidden)


def _mlp(layer: Layer, field: str, width: int, block: str, *, prefix: str = "") -> Calls:
    """Yields an MLP's two GEMMs.

    Args:
        field: The config's field that an error about `width` names.
        width: The intermediate size over all GPUs.
        block: The MLP's name in the checkpoint, such as `mlp`.
        prefix: The start of both labels, such as `shared_`.
    """
    up, down = f"{block}.{layer.modules.up}", f"{block}.{layer.modules.down}"
    width = layer.shard(field, width, layer.precision(down))
    bias = layer.architecture.mlp_bias
    name, n = ("gate_up", 2 * width) if layer.architecture.gated else ("up", width)
    yield from layer.linear(prefix + name, n, layer.hidden, up, bias=bias)
    yield from layer.row_parallel_linear(prefix + "down", layer.hidden, width, down, bias=bias)


def _routed_experts(layer: Layer, field: str, model_dim: int, fused_experts: int) -> Calls:
    """Yields the MoE kernel's call.

    Args:
        field: The config's field for an expert's width.
        model_dim: The width of the experts' input and output.
        fused_experts: How many shared experts run in the kernel beside the routed ones.
    """
    config, traits, ep = layer.config, layer.architecture, layer.options.ep
    tp = layer.expert_gpus or layer.tp
    count, topk = config.size(*EXPERT_COUNT), config.size(*_TOPK_FIELDS)
    ep_suits_tp = tp % ep == 0 or ep % tp == 0
    if not ep_suits_tp or count % ep != 0:
        raise TuneError(
            f"--ep {ep} does not fit --tp {tp} and {count} experts; choose one that "
            "divides the experts, and is a divisor or a multiple of --tp"
        )
    config_activation = config.text("mlp_hidden_act", "hidden_act", "hidden_activation")
    activation = traits.expert_activation or _ACTIVATION_ALIASES.get(
        config_activation, config_activation
    )
    precision = layer.quantisation.of_experts(layer.index, layer.modules.experts)
    if precision.unsupported:
        layer.leave_out("experts", precision.refusal)
    elif activation not in ACTIVATIONS:
        layer.leave_out("experts", f"no kernel has their activation, {activation}")
    else:
        moe = Moe(
            tokens=1,
            model_dim=model_dim,
            # With `tp` = 8 and `ep` = 2, each expert is split over 4 GPUs. A GPU's part need not be
            # whole blocks of scales, because the servers pad or rescale experts.
            inter_dim=layer.shard(field, gpus=max(1, tp // ep)),
            experts=count + fused_experts * ep,  # each GPU holds its own copy of a shared expert
            topk=topk + fused_experts,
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


def _width_field(layer: Layer, *preferred: str) -> str:
    """Returns the first `preferred` field that the config has, or else `intermediate_size`."""
    layer.config.asked.update(preferred)  # so that none of these fields is reported as unknown
    for field in preferred:
        if layer.config.has(field):
            return field
    return "intermediate_size"
