"""Lists the traits of each `model_type` that its config omits, and finds each layer's blocks.

The tests compare every architecture with the model that `transformers` builds.
"""

import json
import re
from dataclasses import dataclass, field, replace
from pathlib import Path

from tuner.errors import TuneError
from tuner.shapes.config import ModelConfig
from tuner.shapes.modules import ModuleNames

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
    """Every layer has a Mamba mixer beside its attention."""
    shared_expert_gate: bool = False
    expert_activation: str = ""
    """The experts' activation, for a model in which it is not the config's `hidden_act`."""
    weight_first: bool = False
    """Whether the routing weight multiplies an expert's input, and not its output."""
    sliding_kv_factor: int = 1
    """Sliding-window layers have this many times the key-value heads."""
    modules: ModuleNames = field(default_factory=ModuleNames)


_LLAMA = ModelArchitecture()
_QKV_BIAS_ONLY = ModelArchitecture(o_bias=False, mlp_bias=False)
_ONE_BIAS_FLAG = ModelArchitecture(qkv_bias="use_bias", o_bias="use_bias", mlp_bias="use_bias")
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
_NAMES_BY_TYPE = {name: names for types, names in _MODULE_NAMES.items() for name in types.split()}
ARCHITECTURES = {
    name: replace(traits, modules=_NAMES_BY_TYPE.get(name, traits.modules))
    for types, traits in _TRAITS.items()
    for name in types.split()
}
# The servers run each of these types, or its language model, with the code of another type.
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
# Fields about positions, routing, norms, caches, images and speculative decoding size no weight.
_SIZES_NO_WEIGHT = re.compile(
    "rope|nope|rotary|window|chunk|sink|bidirectional|cache|norm|conv|kernel|dtype|token|topk|"
    "rout(er|ing)|scal|multiplier|factor|_act$|activation|mtp|nextn|image|img|vision|audio|video|"
    "projector|reward|ep_size|block_size|_group|overlap|hash_layers|time_step|"
    "fp32|model_base|gate_type|^vocab|^_"
)
# Configs often have these fields even where the model does not use them.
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
_KINDS = {other: kind for kind, others in _OTHER_SPELLINGS.items() for other in others}
_NEMOTRON_LETTERS = {"M": MAMBA, "*": ATTENTION, "-": DENSE, "E": EXPERTS}
_HEAD_FIELDS = ("num_attention_heads", "num_key_value_heads", "head_dim", "v_head_dim")
# Hunyuan lists these for each layer.
_LISTED_SIZES = ("moe_intermediate_size", "moe_topk", "num_shared_expert", "num_experts")


def architecture_of(config: ModelConfig) -> ModelArchitecture | None:
    """Returns the config's architecture, or None if we do not know its `model_type`."""
    return ARCHITECTURES.get(_name(config))


def plain_architectures() -> list[ModelArchitecture]:
    """Returns the architectures to try on an unknown model, with the usual module names.

    Architectures with a trait that no weight's shape can confirm are left out.
    """
    plain = (t for t in _TRAITS.values() if not (t.expert_activation or t.weight_first))
    return list(dict.fromkeys(replace(traits, lm_head_bias=False) for traits in plain))


def class_defaults(config: ModelConfig) -> dict[str, object]:
    """Returns the defaults of the model's class in `transformers`, which a config may leave out."""
    known = json.loads(Path(__file__).with_name("class_defaults.json").read_text(encoding="utf-8"))
    return dict(known.get(_name(config), {}))


def unknown_fields(config: ModelConfig) -> list[str]:
    """Returns the fields that are set, were never read, and have names that suggest a size."""
    return [
        name
        for name, value in config.fields.items()
        if name not in config.asked | _USUAL_FIELDS
        and value
        and not isinstance(value, float)
        and _MAY_SIZE_A_WEIGHT.search(name)
        and not _SIZES_NO_WEIGHT.search(name)
    ]


def _name(config: ModelConfig) -> str:
    name = config.text("model_type").removesuffix("_text")
    return _ALIASES.get(name, name)


def layer_count(config: ModelConfig) -> int:
    count = config.size("num_hidden_layers", default=len(_listed_kinds(config)) or None)
    if count > MAX_LAYERS:
        raise TuneError(f"{config.place} has {count} layers; the limit is {MAX_LAYERS}")
    return count


def config_at(config: ModelConfig, architecture: ModelArchitecture, layer: int) -> ModelConfig:
    """Returns the config with one layer's own sizes under the usual names."""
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
    # The keys are layer numbers, which may have leading zeros.
    name = next((name for name in by_layer.fields if name.lstrip("0") == (str(layer or ""))), "")
    return config.updated(own).updated(by_layer.section(name).fields)


def blocks_at(config: ModelConfig, architecture: ModelArchitecture, layer: int) -> list[str]:
    """Returns a layer's blocks in the order that they run.

    A block whose name is none of this module's constants is one whose shapes we cannot derive.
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
    """Returns whether the config's list of layers gives this layer an indexer."""
    return _kind(config, layer) == _INDEXED


def _entry(config: ModelConfig, name: str, layer: int) -> object:
    """Returns a layer's value in a field that is a list, or None if the field is no list."""
    listed = config.get(name)
    if not isinstance(listed, list) or not listed:
        return None
    if layer >= len(listed):
        raise TuneError(f"{config.place}: {name} lists {len(listed)} layers; list them all")
    return listed[layer]


def _listed_kinds(config: ModelConfig) -> list[object]:
    letters = config.text("hybrid_override_pattern").upper()
    windows = config.items("hybrid_layer_pattern")
    softmaxes = config.items("attn_type_list")
    return (
        config.items(*_LAYER_KINDS)
        or [_NEMOTRON_LETTERS.get(letter, letter) for letter in letters]
        or [_SLIDING if is_sliding else _FULL for is_sliding in windows]
        or [_FULL if is_softmax else _LINEAR for is_softmax in softmaxes]
    )


def _kind(config: ModelConfig, layer: int) -> str:
    listed = _listed_kinds(config)
    interval = config.size("full_attention_interval", default=1)
    if layer < len(listed):
        return _usual_spelling(listed[layer])
    if config.text("model_type") == "bamba":
        return ATTENTION if layer in config.items("attn_layer_indices") else MAMBA
    is_linear = (
        not _is_due(config, layer, "attn")
        or (layer + 1) % interval
        or layer + 1 in config.section("linear_attn_config").items("kda_layers")
    )
    return _LINEAR if is_linear else ATTENTION


def _usual_spelling(kind: object) -> str:
    name = str(kind).strip().lower()
    return _KINDS.get(name, name)


def _mixer(config: ModelConfig, layer: int) -> str:
    """Returns the layer's first block, which mixes its tokens: attention, Mamba or the like."""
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


def _has_experts(config: ModelConfig, layer: int) -> bool:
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
        return any(mark and _usual_spelling(mark) != DENSE for mark in marks[layer : layer + 1])
    return (
        first <= layer <= (layer if is_open else config.size("moe_layer_end_index"))
        and layer % config.size("moe_layer_freq", default=1) == 0
        and (layer + 1) % step == 0
        and _is_due(config, layer, "expert")
    )


def _is_due(config: ModelConfig, layer: int, block: str) -> bool:
    """Returns whether a layer has the block, going by Jamba's period and offset fields."""
    period = config.size(f"{block}_layer_period", default=1)
    return layer % period == config.size(f"{block}_layer_offset", default=0)
