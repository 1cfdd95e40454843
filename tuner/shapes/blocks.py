"""Which blocks each layer of a decoder has. Every family of models says so in its own way."""

from tuner.shapes.config import Config

ATTENTION, DENSE, EXPERTS = "attention", "mlp", "moe"
EXPERT_COUNT = ("n_routed_experts", "num_local_experts", "num_experts", "moe_num_experts")

_USUAL_ATTENTION = (
    *("full_attention", "sliding_attention", "chunked_attention"),
    "deepseek_sparse_attention",
)
_NEMOTRON_LETTERS = {"M": "mamba", "*": ATTENTION, "-": DENSE, "E": EXPERTS}


def blocks(config: Config, layer: int) -> list[str]:
    """Any but `ATTENTION`, `DENSE` and `EXPERTS` names a block whose shapes are not derived."""
    if config.text("model_type") == "nemotron_h":
        return [_mixer(config, layer)]
    if not _has_experts(config, layer):
        return [_mixer(config, layer), DENSE]
    return [_mixer(config, layer), *[DENSE] * config.flag("enable_moe_block"), EXPERTS]


def _mixer(config: Config, layer: int) -> str:
    letters = config.text("hybrid_override_pattern").upper()
    kinds = config.items("layer_types", "layers_block_type") or [
        _NEMOTRON_LETTERS.get(letter, letter) for letter in letters
    ]
    kind = str(kinds[layer]) if layer < len(kinds) else _unlisted_mixer(config, layer)
    if config.has("o_lora_rank"):
        return "low-rank attention"
    if kind == "full_attention" and config.has("global_head_dim"):
        return "global attention"
    return ATTENTION if kind in _USUAL_ATTENTION else kind


def _unlisted_mixer(config: Config, layer: int) -> str:
    if not _is_due(config, layer, "attn"):
        return "mamba"
    is_linear = (layer + 1) % config.size("full_attention_interval", default=1) or (
        layer + 1 in config.section("linear_attn_config").items("kda_layers")
    )
    return "linear_attention" if is_linear else ATTENTION


def _has_experts(config: Config, layer: int) -> bool:
    if config.size(*EXPERT_COUNT, default=0) < 2 or layer in config.items("mlp_only_layers"):
        return False
    marks = config.fields.get(config.name_of("mlp_layer_types", "moe_layer_freq"))
    if isinstance(marks, list):
        return any(mark and mark != "dense" for mark in marks[layer : layer + 1])
    first = config.size("first_k_dense_replace", "moe_layer_start_index", default=0)
    is_open = config.text("moe_layer_end_index") in ("", "-1")
    steps = ("decoder_sparse_step", "interleave_moe_layer_step", "moe_layer_interval")
    return (
        first <= layer <= (layer if is_open else config.size("moe_layer_end_index"))
        and layer % config.size("moe_layer_freq", default=1) == 0
        and (layer + 1) % config.size(*steps, default=1) == 0
        and _is_due(config, layer, "expert")
    )


def _is_due(config: Config, layer: int, block: str) -> bool:
    period = config.size(f"{block}_layer_period", default=1)
    return layer % period == config.size(f"{block}_layer_offset", default=0)
