"""The products of a dense MLP, and of a mixture of experts with its router and shared experts."""

from tuner.errors import TuneError
from tuner.ops.moe import ACTIVATIONS, Moe
from tuner.shapes import servers
from tuner.shapes.blocks import EXPERT_COUNT
from tuner.shapes.layer import Calls, Layer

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
        down = _modules("fc1_latent_proj", "routed_expert_down_proj")
        up = _modules("fc2_latent_proj", "routed_expert_up_proj")
        yield from layer.linear("latent_down", latent, hidden, *down, bias=traits.mlp_bias)
        yield from layer.linear("latent_up", hidden, latent, *up, bias=traits.mlp_bias)
    yield from _routed(layer, field, latent or hidden, fused)
    if shared_width and not fused:
        modules = (*_modules("shared_experts", "shared_expert"), "shared_mlp")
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
    modules = _modules("experts.0.down_proj", "experts.0.w2")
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
        yield "experts", servers.padded(moe, layer.options)


def _width_field(layer: Layer, *special: str) -> str:
    layer.config.asked.update(special)
    return next(filter(layer.config.has, special), "intermediate_size")


def _modules(*names: str) -> list[str]:
    return [f"{block}.{name}" for block in _BLOCKS for name in names]
