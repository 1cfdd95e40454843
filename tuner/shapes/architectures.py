"""Lists what each `model_type`'s `config.json` leaves unsaid, and finds each layer's blocks.

A block is one part of a decoder layer, such as attention, Mamba, a dense MLP or the experts. The
mixer is the block that mixes tokens, and comes first. A layer's type is the config's word for the
mixer, such as `sliding_attention`. `model.py` asks this module for the blocks, and `blocks.py`
derives their shapes. The tests compare every architecture with the model in `transformers`.
"""

import json
import re
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TypeVar

from tuner.errors import TuneError
from tuner.shapes.config import ModelConfig
from tuner.shapes.modules import ModuleNames

T = TypeVar("T")

Bias = bool | str
"""Whether a layer has a bias. A string names the config's field that says so."""


@dataclass(frozen=True, kw_only=True)
class ModelArchitecture:
    """The traits of a type of model that its config leaves unsaid. The defaults are Llama's."""

    qkv_bias: Bias = "attention_bias"
    o_bias: Bias = "attention_bias"
    mlp_bias: Bias = "mlp_bias"
    lm_head_bias: Bias = False
    moe_bias: bool = False
    """Whether the router and the experts have a bias."""
    gated: bool = True
    """Whether an MLP has a gate projection."""
    one_block: bool = False
    """Whether each layer has a single block, instead of attention or Mamba followed by an MLP."""
    parallel_mamba: bool = False
    """Whether every layer has a Mamba mixer beside its attention."""
    shared_expert_gate: bool = False
    """Whether a projection with one output scales the shared expert's result."""
    expert_activation: str = ""
    """The experts' activation, for a model in which it is not the config's `hidden_act`."""
    weight_first: bool = False
    """Whether the routing weight multiplies an expert's input, and not its output."""
    sliding_kv_factor: int = 1
    """Sliding-window layers multiply the config's `num_key_value_heads` by this factor."""
    modules: ModuleNames = field(default_factory=ModuleNames)


_LLAMA = ModelArchitecture()
_QKV_BIAS_ONLY = ModelArchitecture(o_bias=False, mlp_bias=False)
_ONE_BIAS_FLAG = ModelArchitecture(qkv_bias="use_bias", o_bias="use_bias", mlp_bias="use_bias")
# In `_TRAITS` and `_MODULE_NAMES`, each key lists values of `model_type`, separated by spaces.
_TRAITS = {
    "llama mistral ministral ministral3 mixtral qwen3 qwen3_moe phi3 gemma gemma2 gemma3 gemma4 "
    "granite granitemoe granitemoeshared granitemoehybrid olmo olmo2 olmo3 olmoe flex_olmo cohere "
    "cohere2 exaone4 exaone_moe smollm3 hunyuan_v1_dense hunyuan_v1_moe hy_v3 dots1 minimax "
    "minimax_m2 deepseek_v2 deepseek_v3 deepseek_v4 glm4_moe_lite kimi_linear minicpm3 jamba "
    "bamba laguna": _LLAMA,
    "deepseek_v32 glm_moe_dsa glm5_next": ModelArchitecture(mlp_bias=False),
    "glm glm4 glm4_moe solar_open": _QKV_BIAS_ONLY,
    "qwen2": replace(_QKV_BIAS_ONLY, qkv_bias=True),
    "qwen2_moe": replace(_QKV_BIAS_ONLY, qkv_bias="qkv_bias", shared_expert_gate=True),
    "qwen3_next qwen3_5 qwen3_5_moe": ModelArchitecture(shared_expert_gate=True),
    "stablelm": replace(_QKV_BIAS_ONLY, qkv_bias="use_qkv_bias"),
    "seed_oss": ModelArchitecture(o_bias="attention_out_bias"),
    "ernie4_5": _ONE_BIAS_FLAG,
    "ernie4_5_moe": replace(_ONE_BIAS_FLAG, lm_head_bias="use_bias"),
    "phimoe": ModelArchitecture(lm_head_bias="lm_head_bias"),
    "gpt_oss": ModelArchitecture(moe_bias=True, expert_activation="swiglu"),
    "llama4": ModelArchitecture(weight_first=True),
    "mimo_v2_flash": ModelArchitecture(o_bias=False, sliding_kv_factor=2),
    "minimax_m3_vl": ModelArchitecture(expert_activation="swiglu"),
    "falcon_h1": ModelArchitecture(parallel_mamba=True),
    "nemotron arcee apertus": ModelArchitecture(gated=False),
    "nemotron_h": ModelArchitecture(qkv_bias=False, o_bias=False, gated=False, one_block=True),
    "phi": ModelArchitecture(
        qkv_bias=True, o_bias=True, mlp_bias=True, lm_head_bias=True, gated=False
    ),
    "starcoder2": replace(_ONE_BIAS_FLAG, gated=False),
    "gpt_neox": ModelArchitecture(mlp_bias=True, gated=False),
}
_MODULE_NAMES = {
    "mixtral minimax minimax_m2 phimoe kimi_linear": ModuleNames(
        experts="block_sparse_moe.experts.0.w2", shared_experts="block_sparse_moe.shared_experts"
    ),
    "granitemoe granitemoeshared granitemoehybrid": ModuleNames(
        mlp="shared_mlp",
        up="input_linear",
        down="output_linear",
        experts="block_sparse_moe.output_linear",
        shared_experts="shared_mlp",
    ),
    "jamba bamba falcon_h1 llama4": ModuleNames(
        mlp="feed_forward",
        experts="feed_forward.experts.0.down_proj",
        shared_experts="feed_forward.shared_expert",
    ),
    "qwen2_moe qwen3_next laguna": ModuleNames(shared_experts="mlp.shared_expert"),
    "qwen3_5 qwen3_5_moe": ModuleNames(
        shared_experts="mlp.shared_expert", delta_net_inputs=("in_proj_z", "in_proj_b")
    ),
    "hunyuan_v1_moe hy_v3": ModuleNames(shared_experts="mlp.shared_mlp"),
    "phi3": ModuleNames(qkv="qkv_proj", up="gate_up_proj"),
    "glm glm4": ModuleNames(up="gate_up_proj"),
    "gpt_oss": ModuleNames(experts="mlp.experts.down_proj"),
    "minimax_m3_vl": ModuleNames(up="gate_up_proj", experts="mlp.experts.down_proj"),
    "gemma4": ModuleNames(experts="experts.down_proj"),
    "deepseek_v4": ModuleNames(
        up="w3", down="w2", experts="ffn.experts.0.w2", shared_experts="ffn.shared_experts"
    ),
    "nemotron_h": ModuleNames(
        root="backbone",
        attention="mixer",
        mamba="mixer",
        mlp="mixer",
        experts="mixer.experts.0.down_proj",
        shared_experts="mixer.shared_experts",
    ),
    "phi": ModuleNames(o="dense", up="fc1", down="fc2"),
    "starcoder2": ModuleNames(up="c_fc", down="c_proj"),
    "gpt_neox": ModuleNames(
        root="gpt_neox",
        attention="attention",
        qkv="query_key_value",
        o="dense",
        up="dense_h_to_4h",
        down="dense_4h_to_h",
    ),
}


def _by_model_type(table: dict[str, T]) -> dict[str, T]:
    """Turns `{"glm glm4": value}` into `{"glm": value, "glm4": value}`."""
    expanded = {}
    for model_types, value in table.items():
        for model_type in model_types.split():
            expanded[model_type] = value
    return expanded


_NAMES_BY_TYPE = _by_model_type(_MODULE_NAMES)
ARCHITECTURES = {
    model_type: replace(traits, modules=_NAMES_BY_TYPE.get(model_type, traits.modules))
    for model_type, traits in _by_model_type(_TRAITS).items()
}
# The servers run a model of each key's type with the code for the value's type. For a vision model,
# such as `qwen2_vl`, that applies to its language model.
_ALIASES = {
    "kimi_k2": "deepseek_v3",
    "mimo": "qwen2",
    "minimax_m3": "minimax_m3_vl",
    "qwen2_vl": "qwen2",
    "qwen2_5_vl": "qwen2",
    "qwen3_vl": "qwen3",
    "qwen3_vl_moe": "qwen3_moe",
}

# `unknown_fields` uses these patterns to guess whether a field could change a weight's shape.
_MAY_AFFECT_WEIGHTS = re.compile(
    "dim|size|head|rank|expert|layer|bias|width|gat(e|ing)|proj|mlp|ffn|moe|block|pattern|attention"
)
# Fields about positions, routing, norms, caches, images and speculative decoding change no shape.
_AFFECTS_NO_WEIGHT = re.compile(
    "rope|nope|rotary|window|chunk|sink|bidirectional|cache|norm|conv|kernel|dtype|token|topk|"
    "rout(er|ing)|scal|multiplier|factor|_act$|activation|mtp|nextn|image|img|vision|audio|video|"
    "projector|reward|ep_size|block_size|_group|overlap|hash_layers|time_step|"
    "fp32|model_base|gate_type|^vocab|^_"
)
# Configs often have these fields even where the model does not use them.
_USUAL_FIELDS = {
    "num_key_value_heads",
    "head_dim",
    "qk_head_dim",
    "intermediate_size",
    "attention_bias",
    "mlp_bias",
    "intermediate_size_mlp",
}

# The blocks whose shapes we can derive.
ATTENTION = "attention"
LATENT_ATTENTION = "latent attention"
DELTA_NET = "gated delta net"
MAMBA = "mamba"
MAMBA_2 = "mamba 2"
DENSE = "mlp"
EXPERTS = "moe"

# Each tuple lists the names that different models give to one field.
EXPERT_COUNT = ("n_routed_experts", "num_local_experts", "num_experts", "moe_num_experts")
MAMBA_2_HEADS = ("mamba_n_heads", "mamba_num_heads")
MAX_LAYERS = 2000

_LAYER_TYPE_FIELDS = ("layer_types", "layers_block_type")
_FULL, _SLIDING, _LINEAR = "full_attention", "sliding_attention", "linear_attention"
_INDEXED = "indexed_attention"
_USUAL_ATTENTION = (ATTENTION, _FULL, _SLIDING, _INDEXED, "chunked_attention")
# Checkpoints keep the spelling of the release of `transformers`, or of the maker, that saved them.
_OTHER_SPELLINGS = {
    _FULL: ("attention", "attn", "full", "global", "global_attention"),
    _SLIDING: ("sliding", "swa", "local", "local_attention", "sliding_window_attention"),
    _INDEXED: ("deepseek_sparse_attention", "qwen_sparse_attention", "minimax_m3_sparse"),
    _LINEAR: ("linear", "mamba", "mamba2"),
    DENSE: ("dense",),
    EXPERTS: ("sparse",),
}
_USUAL_SPELLINGS = {other: usual for usual, others in _OTHER_SPELLINGS.items() for other in others}
_NEMOTRON_LETTERS = {"M": MAMBA, "*": ATTENTION, "-": DENSE, "E": EXPERTS}
_HEAD_FIELDS = ("num_attention_heads", "num_key_value_heads", "head_dim", "v_head_dim")
# Hunyuan gives each of these fields as a list, with a value for each layer.
_PER_LAYER_SIZES = ("moe_intermediate_size", "moe_topk", "num_shared_expert", "num_experts")


def architecture_of(config: ModelConfig) -> ModelArchitecture | None:
    """Returns the config's architecture, or None if we do not know its `model_type`."""
    return ARCHITECTURES.get(_model_type(config))


def plain_architectures() -> list[ModelArchitecture]:
    """Returns the architectures to try on an unknown model, with the usual module names.

    The caller checks each guess against the shapes of the model's weights. Those shapes cannot
    confirm `expert_activation` or `weight_first`, so architectures with either trait are left out.
    """
    architectures = []
    for traits in _TRAITS.values():
        if traits.expert_activation or traits.weight_first:
            continue
        # The caller reads `lm_head_bias` from the model itself.
        architecture = replace(traits, lm_head_bias=False)
        if architecture not in architectures:
            architectures.append(architecture)
    return architectures


def class_defaults(config: ModelConfig) -> dict[str, object]:
    """Returns the defaults of the model's class in `transformers`, which a config may leave out."""
    known = json.loads(Path(__file__).with_name("class_defaults.json").read_text(encoding="utf-8"))
    return dict(known.get(_model_type(config), {}))


def unknown_fields(config: ModelConfig) -> list[str]:
    """Returns the config's fields that tune never read, but whose names suggest a weight's size."""
    return [
        name
        for name, value in config.fields.items()
        if name not in config.asked | _USUAL_FIELDS
        and value
        and not isinstance(value, float)
        and _MAY_AFFECT_WEIGHTS.search(name)
        and not _AFFECTS_NO_WEIGHT.search(name)
    ]


def _model_type(config: ModelConfig) -> str:
    name = config.text("model_type").removesuffix("_text")
    return _ALIASES.get(name, name)


def layer_count(config: ModelConfig) -> int:
    """Returns `num_hidden_layers`, or else the length of the config's list of layer types."""
    listed_count = len(_listed_layer_types(config))
    count = config.size("num_hidden_layers", default=listed_count or None)
    if count > MAX_LAYERS:
        raise TuneError(f"{config.place} has {count} layers; the limit is {MAX_LAYERS}")
    return count


def config_at(config: ModelConfig, architecture: ModelArchitecture, layer: int) -> ModelConfig:
    """Returns the config with one layer's sizes under the usual names.

    For example, `swa_head_dim` replaces `head_dim` in a sliding-window layer.
    """
    # An override of None changes nothing.
    overrides = {name: _value_for_layer(config, name, layer) for name in _PER_LAYER_SIZES}
    layer_heads = _value_for_layer(config, "num_attention_heads_per_layer", layer)
    overrides["num_attention_heads"] = layer_heads
    layer_type = _layer_type(config, layer)
    if layer_type == _SLIDING:
        if architecture.sliding_kv_factor > 1:
            heads = config.size("num_key_value_heads")
            config = config.updated({"num_key_value_heads": architecture.sliding_kv_factor * heads})
        config = config.updated({name: config.get(f"swa_{name}") for name in _HEAD_FIELDS})
    elif layer_type == _FULL:
        overrides["head_dim"] = config.get("global_head_dim")
        # This field is read even if it goes unused, so that `unknown_fields` does not report it.
        global_kv_heads = config.get("num_global_key_value_heads")
        # With `attention_k_eq_v`, the values use the keys' weights. Servers load those weights
        # twice, so the fused projection still has parts for q, k and v.
        if config.flag("attention_k_eq_v"):
            overrides["num_key_value_heads"] = global_kv_heads
    return config.updated(overrides).updated(_per_layer_section(config, layer).fields)


def _per_layer_section(config: ModelConfig, layer: int) -> ModelConfig:
    """Returns the layer's entry in `per_layer_config`, which is empty if the layer has no entry."""
    sections = config.section("per_layer_config")
    for key in sections.fields:
        # A key is a layer's number, which may have leading zeros, as in "07".
        if key.lstrip("0") == str(layer).lstrip("0"):
            return sections.section(key)
    return sections.section("")  # no key has this name, so the section is empty


def blocks_at(config: ModelConfig, architecture: ModelArchitecture, layer: int) -> list[str]:
    """Returns a layer's blocks in the order that they run.

    A block is usually a constant such as `ATTENTION`. Any other name, such as
    `compressed attention`, is a block whose shapes we cannot derive.
    """
    mixers = [ATTENTION, MAMBA_2] if architecture.parallel_mamba else [_mixer(config, layer)]
    if architecture.one_block:
        return mixers
    if not _has_experts(config, layer):
        return [*mixers, DENSE]
    if config.flag("enable_moe_block"):  # Gemma 4 runs its experts beside a dense MLP
        return [*mixers, DENSE, EXPERTS]
    return [*mixers, EXPERTS]


def has_indexed_attention(config: ModelConfig, layer: int) -> bool:
    """Returns whether the config's list of layers marks this layer as sparse attention."""
    return _layer_type(config, layer) == _INDEXED


def _value_for_layer(config: ModelConfig, name: str, layer: int) -> object:
    """Returns a layer's value in a field that is a list, or None if the field is no list."""
    listed = config.get(name)
    if not isinstance(listed, list) or not listed:
        return None
    if layer >= len(listed):
        raise TuneError(f"{config.place}: {name} lists {len(listed)} layers; list them all")
    return listed[layer]


def _listed_layer_types(config: ModelConfig) -> list[object]:
    """Returns each layer's type, from whichever of four kinds of list the config has, if any."""
    letters = config.text("hybrid_override_pattern").upper()
    sliding_flags = config.items("hybrid_layer_pattern")
    softmax_flags = config.items("attn_type_list")
    return (
        config.items(*_LAYER_TYPE_FIELDS)
        or [_NEMOTRON_LETTERS.get(letter, letter) for letter in letters]
        or [_SLIDING if is_sliding else _FULL for is_sliding in sliding_flags]
        or [_FULL if is_softmax else _LINEAR for is_softmax in softmax_flags]
    )


def _layer_type(config: ModelConfig, layer: int) -> str:
    """Returns a layer's type, from the config's list or else from its rule for hybrid models."""
    listed = _listed_layer_types(config)
    interval = config.size("full_attention_interval", default=1)
    if layer < len(listed):
        return _usual_spelling(listed[layer])
    if config.text("model_type") == "bamba":
        return ATTENTION if layer in config.items("attn_layer_indices") else MAMBA
    # Hybrid models mark their layers without softmax attention in one of three ways.
    if not _is_in_jamba_period(config, layer, "attn"):
        return _LINEAR
    number_from_1 = layer + 1
    if number_from_1 % interval != 0:  # only the last of every `interval` layers has attention
        return _LINEAR
    if number_from_1 in config.section("linear_attn_config").items("kda_layers"):
        return _LINEAR
    return ATTENTION


def _usual_spelling(layer_type: object) -> str:
    name = str(layer_type).strip().lower()
    return _USUAL_SPELLINGS.get(name, name)


def _mixer(config: ModelConfig, layer: int) -> str:
    """Returns the layer's first block, which mixes its tokens: attention, Mamba or the like."""
    layer_type = _layer_type(config, layer)
    if config.has("o_lora_rank"):  # DeepSeek-V4's attention, whose shapes we cannot derive
        return "compressed attention"
    if layer_type in _USUAL_ATTENTION:
        return LATENT_ATTENTION if config.has("kv_lora_rank") else ATTENTION
    if layer_type not in (_LINEAR, MAMBA):
        return layer_type
    # Configs say `linear_attention` or `mamba` for several kinds of block. The size fields that the
    # config has tell which kind is meant.
    if config.has(*MAMBA_2_HEADS):
        return MAMBA_2
    if config.has("mamba_dt_rank"):
        return MAMBA
    if config.has("linear_num_value_heads"):
        return DELTA_NET
    return _LINEAR


def _has_experts(config: ModelConfig, layer: int) -> bool:
    """Returns whether a layer has experts. Each family of models says so with different fields."""
    first_layer = config.size("first_k_dense_replace", "moe_layer_start_index", default=0)
    has_last_layer = config.text("moe_layer_end_index") not in ("", "-1")
    step_fields = ("decoder_sparse_step", "interleave_moe_layer_step", "moe_layer_interval")
    step = config.size(*step_fields, default=1)
    if config.size(*EXPERT_COUNT, default=0) < 2 or layer in config.items("mlp_only_layers"):
        return False
    if config.has("moe_layers"):
        # The field is a list such as [1, 3], or a text such as "1,3".
        layer_numbers = config.text("moe_layers").strip("[]").replace(",", " ").split()
        return str(layer) in layer_numbers
    mlp_types = config.get("mlp_layer_types", "moe_layer_freq")
    if isinstance(mlp_types, list):
        # An entry is "dense" or "sparse", or else 0 or 1.
        mlp_type = mlp_types[layer] if layer < len(mlp_types) else None
        return bool(mlp_type) and _usual_spelling(mlp_type) != DENSE
    if layer < first_layer:
        return False
    if has_last_layer and layer > config.size("moe_layer_end_index"):
        return False
    # Three fields can space the expert layers out. A `moe_layer_freq` of 2 selects layers 0, 2, 4,
    # and a `step` of 2 selects layers 1, 3, 5. A field that is absent selects every layer.
    return (
        layer % config.size("moe_layer_freq", default=1) == 0
        and (layer + 1) % step == 0
        and _is_in_jamba_period(config, layer, "expert")
    )


def _is_in_jamba_period(config: ModelConfig, layer: int, block: str) -> bool:
    """Returns whether Jamba's fields give a layer the block, which is `attn` or `expert`.

    A period of 8 and an offset of 4 select layers 4, 12, 20 and so on. In a config without these
    fields, every layer is selected.
    """
    period = config.size(f"{block}_layer_period", default=1)
    return layer % period == config.size(f"{block}_layer_offset", default=0)
