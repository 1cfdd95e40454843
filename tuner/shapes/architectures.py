"""What each kind of model does without saying so in its config.

The tests hold every entry against the model that `transformers` builds.
"""

import json
import re
from dataclasses import dataclass, replace
from pathlib import Path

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
