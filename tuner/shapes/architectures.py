"""What each kind of model does without saying so, and which blocks each of its layers has.

The tests hold every architecture against the model that `transformers` builds.
"""

import json
import re
from dataclasses import dataclass, replace
from pathlib import Path

from tuner.errors import TuneError
from tuner.shapes.config import Config

Bias = bool | str
"""Always, never, or as the config's field of this name says."""


@dataclass(frozen=True, kw_only=True)
class Architecture:
    """The defaults are Llama's."""

    qkv_bias: Bias = "attention_bias"
    o_bias: Bias = "attention_bias"
    mlp_bias: Bias = "mlp_bias"
    lm_head_bias: Bias = False
    moe_bias: bool = False
    """Of the router and the experts."""
    gated: bool = True
    """Whether an MLP has a gate projection."""
    one_block: bool = False
    """A layer is a mixer or an MLP, and not one of each."""
    parallel_mamba: bool = False
    """Every layer has a Mamba mixer beside its attention."""
    shared_expert_gate: bool = False
    expert_activation: str = ""
    """Where the config's `hidden_act` is not the experts'."""
    weight_first: bool = False
    sliding_kv_factor: int = 1
    """Sliding-window layers have this many times the key-value heads."""


_LLAMA = Architecture()
_QKV_BIAS_ONLY = Architecture(o_bias=False, mlp_bias=False)
_ONE_BIAS_FLAG = Architecture(qkv_bias="use_bias", o_bias="use_bias", mlp_bias="use_bias")
_BY_NAMES = {
    "llama mistral ministral ministral3 mixtral qwen3 qwen3_moe phi3 gemma gemma2 gemma3 gemma4 "
    "granite granitemoe granitemoeshared granitemoehybrid olmo olmo2 olmo3 olmoe flex_olmo cohere "
    "cohere2 exaone4 exaone_moe smollm3 hunyuan_v1_dense hunyuan_v1_moe hy_v3 dots1 minimax "
    "minimax_m2 deepseek_v2 deepseek_v3 deepseek_v4 glm4_moe_lite kimi_linear minicpm3 jamba "
    "bamba laguna": _LLAMA,
    "deepseek_v32 glm_moe_dsa": Architecture(mlp_bias=False),
    "glm glm4 glm4_moe solar_open": _QKV_BIAS_ONLY,
    "qwen2": replace(_QKV_BIAS_ONLY, qkv_bias=True),
    "qwen2_moe": replace(_QKV_BIAS_ONLY, qkv_bias="qkv_bias", shared_expert_gate=True),
    "qwen3_next qwen3_5 qwen3_5_moe": Architecture(shared_expert_gate=True),
    "stablelm": replace(_QKV_BIAS_ONLY, qkv_bias="use_qkv_bias"),
    "seed_oss": Architecture(o_bias="attention_out_bias"),
    "ernie4_5": _ONE_BIAS_FLAG,
    "ernie4_5_moe": replace(_ONE_BIAS_FLAG, lm_head_bias="use_bias"),
    "phimoe": Architecture(lm_head_bias="lm_head_bias"),
    "gpt_oss": Architecture(moe_bias=True, expert_activation="swiglu"),
    "llama4": Architecture(weight_first=True),
    "mimo_v2_flash": Architecture(o_bias=False, sliding_kv_factor=2),
    "minimax_m3_vl": Architecture(expert_activation="swiglu"),
    "falcon_h1": Architecture(parallel_mamba=True),
    "nemotron arcee apertus": Architecture(gated=False),
    "nemotron_h": Architecture(qkv_bias=False, o_bias=False, gated=False, one_block=True),
    "phi": Architecture(qkv_bias=True, o_bias=True, mlp_bias=True, lm_head_bias=True, gated=False),
    "starcoder2": replace(_ONE_BIAS_FLAG, gated=False),
    "gpt_neox": Architecture(mlp_bias=True, gated=False),
}
ARCHITECTURES = {name: traits for names, traits in _BY_NAMES.items() for name in names.split()}
# Models that the servers run with another's code, or whose language model is another's.
_ALIASES = {
    "kimi_k2": "deepseek_v3",
    "mimo": "qwen2",
    "minimax_m3": "minimax_m3_vl",
    "qwen2_vl": "qwen2",
    "qwen2_5_vl": "qwen2",
    "qwen3_vl": "qwen3",
    "qwen3_vl_moe": "qwen3_moe",
}

_MAY_SIZE_A_WEIGHT = re.compile(
    "dim|size|head|rank|expert|layer|bias|width|gat(e|ing)|proj|mlp|ffn|moe|block|pattern|attention"
)
# Of those, the fields about positions, routing, norms, caches, images and speculative decoding.
_SIZES_NO_WEIGHT = re.compile(
    "rope|nope|rotary|window|chunk|sink|bidirectional|cache|norm|conv|kernel|dtype|token|topk|"
    "rout(er|ing)|scal|multiplier|factor|_act$|activation|mtp|nextn|image|img|vision|audio|video|"
    "projector|reward|ep_size|block_size|_group|overlap|hash_layers|time_step|"
    "fp32|model_base|gate_type|^vocab|^_"
)
# Known, though not every model has a use for them.
_USUAL_FIELDS = {
    *("num_key_value_heads", "head_dim", "qk_head_dim", "intermediate_size"),
    *("attention_bias", "mlp_bias", "intermediate_size_mlp"),
}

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


def architecture_of(config: Config) -> Architecture | None:
    """None for a `model_type` that we do not know."""
    return ARCHITECTURES.get(_name(config))


def class_defaults(config: Config) -> dict[str, object]:
    """What the model's class in `transformers` assumes, and its config may therefore leave out."""
    known = json.loads(Path(__file__).with_name("class_defaults.json").read_text(encoding="utf-8"))
    return dict(known.get(_name(config), {}))


def unknown_fields(config: Config) -> list[str]:
    """Those that were never read, are set, and are named as if they could change a shape."""
    return [
        name
        for name, value in config.fields.items()
        if name not in config.asked | _USUAL_FIELDS
        and value
        and not isinstance(value, float)
        and _MAY_SIZE_A_WEIGHT.search(name)
        and not _SIZES_NO_WEIGHT.search(name)
    ]


def _name(config: Config) -> str:
    name = config.text("model_type").removesuffix("_text")
    return _ALIASES.get(name, name)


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


def blocks_at(config: Config, architecture: Architecture, layer: int) -> list[str]:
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
