"""Which blocks each layer of a decoder has, and their sizes. Every model says so in its own way."""

from tuner.errors import TuneError
from tuner.shapes.architectures import Architecture
from tuner.shapes.config import Config

ATTENTION, LATENT_ATTENTION, DELTA_NET = "attention", "latent attention", "gated delta net"
MAMBA, MAMBA_2, DENSE, EXPERTS = "mamba", "mamba 2", "mlp", "moe"
EXPERT_COUNT = ("n_routed_experts", "num_local_experts", "num_experts", "moe_num_experts")
MAMBA_2_HEADS = ("mamba_n_heads", "mamba_num_heads")
MAX_LAYERS = 2000

_LAYER_KINDS = ("layer_types", "layers_block_type")
_FULL, _SLIDING, _LINEAR = "full_attention", "sliding_attention", "linear_attention"
_USUAL_ATTENTION = (
    *(ATTENTION, _FULL, _SLIDING, "chunked_attention"),
    *("deepseek_sparse_attention", "indexed_attention"),
)
_NEMOTRON_LETTERS = {"M": MAMBA, "*": ATTENTION, "-": DENSE, "E": EXPERTS}
_HEAD_FIELDS = ("num_attention_heads", "num_key_value_heads", "head_dim", "v_head_dim")
# Hunyuan lists these for each layer.
_LISTED_SIZES = ("moe_intermediate_size", "moe_topk", "num_shared_expert", "num_experts")


def layer_count(config: Config) -> int:
    count = config.size("num_hidden_layers", default=len(_listed_kinds(config)) or None)
    if count > MAX_LAYERS:
        raise TuneError(f"{config.place} has {count} layers; the limit is {MAX_LAYERS}")
    return count


def config_at(config: Config, architecture: Architecture, layer: int) -> Config:
    """The config with one layer's own sizes under the usual names."""
    own = {name: _entry(config, name, layer) for name in _LISTED_SIZES}
    own["num_attention_heads"] = _entry(config, "num_attention_heads_per_layer", layer)
    kind = _kind(config, layer)
    if kind == _SLIDING:
        if architecture.sliding_kv_factor > 1:
            heads = config.size("num_key_value_heads")
            config = config.updated({"num_key_value_heads": architecture.sliding_kv_factor * heads})
        config = config.updated({name: config.get(f"swa_{name}") for name in _HEAD_FIELDS})
    elif kind == _FULL:
        own["head_dim"] = config.get("global_head_dim")
        global_kv_heads = config.get("num_global_key_value_heads")
        # Servers then load the keys' weights twice, so the projection keeps its three parts.
        own["num_key_value_heads"] = global_kv_heads if config.flag("attention_k_eq_v") else None
    by_layer = config.section("per_layer_config")
    name = next((name for name in by_layer.fields if name.lstrip("0") == (str(layer or ""))), "")
    return config.updated(own).updated(by_layer.section(name).fields)


def blocks(config: Config, architecture: Architecture, layer: int) -> list[str]:
    """In the order that they run. A name that is not one of this module's is not derived."""
    mixers = [_mixer(config, layer), *[MAMBA_2] * architecture.parallel_mamba]
    if architecture.one_block:
        return mixers
    if not _has_experts(config, layer):
        return [*mixers, DENSE]
    return [*mixers, *[DENSE] * config.flag("enable_moe_block"), EXPERTS]


def _entry(config: Config, name: str, layer: int) -> object:
    """A layer's value in a field that is a list."""
    listed = config.get(name)
    if not isinstance(listed, list) or not listed:
        return None
    if layer >= len(listed):
        raise TuneError(f"{config.place}: {name} lists {len(listed)} layers; list them all")
    return listed[layer]


def _listed_kinds(config: Config) -> list[object]:
    letters = config.text("hybrid_override_pattern").upper()
    windows = config.items("hybrid_layer_pattern")
    softmaxes = config.items("attn_type_list")
    return (
        config.items(*_LAYER_KINDS)
        or [_NEMOTRON_LETTERS.get(letter, letter) for letter in letters]
        or [_SLIDING if is_sliding else _FULL for is_sliding in windows]
        or [_FULL if is_softmax else _LINEAR for is_softmax in softmaxes]
    )


def _kind(config: Config, layer: int) -> str:
    listed = _listed_kinds(config)
    interval = config.size("full_attention_interval", default=1)
    if layer < len(listed):
        return str(listed[layer])
    if config.text("model_type") == "bamba":
        return ATTENTION if layer in config.items("attn_layer_indices") else MAMBA
    is_linear = (
        not _is_due(config, layer, "attn")
        or (layer + 1) % interval
        or layer + 1 in config.section("linear_attn_config").items("kda_layers")
    )
    return _LINEAR if is_linear else ATTENTION


def _mixer(config: Config, layer: int) -> str:
    kind = _kind(config, layer)
    if config.has("o_lora_rank"):
        return "compressed attention"
    if kind in _USUAL_ATTENTION:
        return LATENT_ATTENTION if config.has("kv_lora_rank") else ATTENTION
    if kind not in (_LINEAR, MAMBA):
        return kind
    marks = {
        MAMBA_2: MAMBA_2_HEADS,
        MAMBA: ("mamba_dt_rank",),
        DELTA_NET: ("linear_num_value_heads",),
    }
    return next((block for block, names in marks.items() if config.has(*names)), _LINEAR)


def _has_experts(config: Config, layer: int) -> bool:
    first = config.size("first_k_dense_replace", "moe_layer_start_index", default=0)
    is_open = config.text("moe_layer_end_index") in ("", "-1")
    steps = ("decoder_sparse_step", "interleave_moe_layer_step", "moe_layer_interval")
    step = config.size(*steps, default=1)
    if config.size(*EXPERT_COUNT, default=0) < 2 or layer in config.items("mlp_only_layers"):
        return False
    if config.has("moe_layers"):
        return str(layer) in config.text("moe_layers").strip("[]").replace(",", " ").split()
    marks = config.get("mlp_layer_types", "moe_layer_freq")
    if isinstance(marks, list):
        return any(mark and mark != "dense" for mark in marks[layer : layer + 1])
    return (
        first <= layer <= (layer if is_open else config.size("moe_layer_end_index"))
        and layer % config.size("moe_layer_freq", default=1) == 0
        and (layer + 1) % step == 0
        and _is_due(config, layer, "expert")
    )


def _is_due(config: Config, layer: int, block: str) -> bool:
    period = config.size(f"{block}_layer_period", default=1)
    return layer % period == config.size(f"{block}_layer_offset", default=0)
