"""An independent judge: `transformers` builds each model on the meta device.

Every linear and expert weight, with its bias, must be in our shapes or in a note, and every shape
must come from such weights.
"""

import json
import re
from collections import Counter, defaultdict

import pytest
import torch

from tuner.devices import CARDS
from tuner.errors import TuneError
from tuner.shapes.architectures import ARCHITECTURES
from tuner.shapes.config import Config
from tuner.shapes.model import model_shapes
from tuner.shapes.shape import ABSORBED, Buckets, Options, Server
from tuner.shapes.sources import load_shapes

transformers = pytest.importorskip("transformers")

# The classes' own sizes often coincide, which would hide a field that is read for another.
SIZES = {
    "num_hidden_layers": 8,
    "hidden_size": 1536,
    "intermediate_size": 2816,
    "moe_intermediate_size": 640,
    "shared_expert_intermediate_size": 1152,
    "num_attention_heads": 12,
    "num_key_value_heads": 4,
    "vocab_size": 4096,
    "num_experts_per_tok": 2,
    "pad_token_id": 0,
}
MLA = {"num_key_value_heads": 12}
MAMBA_2 = {"mamba_n_heads": 48, "mamba_d_head": 64, "mamba_n_groups": 2}
EXPERTS = {"n_routed_experts": 16, "n_shared_experts": 2, "first_k_dense_replace": 1}
FIELDS = {
    "bamba": MAMBA_2 | {"attn_layer_indices": [2, 5]},
    "deepseek_v2": MLA | {"q_lora_rank": None, "first_k_dense_replace": 1},
    "dots1": EXPERTS,
    "ernie4_5_moe": {"moe_layer_end_index": 6},
    "falcon_h1": MAMBA_2 | {"mamba_d_ssm": 3072},
    "gemma4": {"hidden_size_per_layer_input": 0, "enable_moe_block": True}
    | {"num_experts": 16, "top_k_experts": 2},
    "glm_moe_dsa": MLA | {"index_topk_freq": 4, "index_skip_topk_offset": 3},
    "granitemoehybrid": MAMBA_2 | {"layer_types": ["mamba", "attention"] * 4},
    "granitemoeshared": {"shared_intermediate_size": 1152},
    "hunyuan_v1_dense": {"head_dim": 64},
    "hunyuan_v1_moe": {"head_dim": 64, "num_experts": 16, "moe_topk": 2},
    "laguna": {"num_attention_heads_per_layer": [12, 20] * 4},
    "llama4": {"interleave_moe_layer_step": 2},
    "ministral": {"head_dim": 64},
    "nemotron_h": {"moe_latent_size": 512, "mlp_hidden_act": "silu"},
} | dict.fromkeys(("deepseek_v3", "deepseek_v32", "glm4_moe_lite", "kimi_linear", "minicpm3"), MLA)
# The modules that have no shape, and the words of the note that says so.
LEFT_OUT = {
    "deepseek_v4": (r"self_attn|_hc\.|hc_head", "left out its compressed attention"),
    "kimi_linear": (r"layers\.[0-35-7]\.self_attn", "left out its linear attention"),
    "minimax_m3_vl": ("indexer", "left out its indexer"),
    "minimax": (r"layers\.[1357]\.self_attn", "left out its linear attention"),
}
# What vLLM runs as one product, by the name of each part.
FUSED = {
    part: parts
    for parts in (
        ("q_proj", "k_proj", "v_proj"),
        ("gate_proj", "up_proj"),
        ("q_a_proj", "kv_a_proj_with_mqa"),
        ("wk", "weights_proj"),
        ("in_proj_qkv", "in_proj_z"),
        ("in_proj_b", "in_proj_a"),
    )
    for part in parts
}
# No server pads experts for this GPU.
UNPADDED = Options(tokens=(1,), buckets=Buckets.NONE, device=lambda: CARDS["h100"])
NO_PRODUCT = re.compile(r"conv1d|A_log|norm|e_score_correction_bias")


def config_class(name):
    classes = transformers.CONFIG_MAPPING
    return classes[f"{name}_text" if f"{name}_text" in classes else name]


def built(name, *, flips_biases):
    kind = config_class(name)
    own = kind().to_dict()
    fields = {field: size for field, size in SIZES.items() if field in own} | FIELDS.get(name, {})
    if flips_biases:
        fields |= {f: not on for f, on in own.items() if f.endswith("bias") and type(on) is bool}
    config = kind(**fields)
    config.save_pretrained("model")
    with torch.device("meta"):
        return transformers.AutoModelForCausalLM.from_config(config)


def weights_of(model, excused):
    """(N, K, bias) of each product, and (experts, rows, columns, bias) of each experts' weight."""
    parameters = dict(model.named_parameters(remove_duplicate=False))
    embeddings = {n for n, m in model.named_modules() if isinstance(m, torch.nn.Embedding)}
    products, found = defaultdict(list), Counter()
    for name, weight in parameters.items():
        module = name.removesuffix(".weight")
        if weight.dim() < 2 or name.endswith("bias") or module in embeddings:
            continue
        if NO_PRODUCT.search(name) or (excused and re.search(excused, name)):
            continue
        parent, _, part = module.rpartition(".")
        # Mamba's scan adds that one.
        has_bias = bool({f"{module}.bias", f"{module}_bias"} & {*parameters}) and part != "dt_proj"
        if weight.dim() == 3:
            found[(len(weight), *sorted(weight.shape[1:]), has_bias)] += 1
        else:
            products[parent, FUSED.get(part, part)].append((*weight.shape, has_bias))
    for parts in products.values():
        ((k, has_bias),) = {part[1:] for part in parts}
        found[sum(n for n, *_ in parts), k, has_bias] += 1
    return found


def weights_in(shapes):
    found = Counter()
    for shape in shapes:
        p = shape.problem
        if p.op == "moe":
            for stage in (1, 2):
                found[(p.experts, *sorted(p.weight_shapes(stage)[0][1:]), p.bias)] += shape.calls
        elif not {*shape.layer.split("+")} <= {*ABSORBED}:  # those are views of kv_b
            found[p.N, p.K, p.bias] += shape.calls
    return found


@pytest.mark.parametrize("flips_biases", [False, True], ids=["", "other biases"])
@pytest.mark.parametrize("name", ARCHITECTURES)
def test_every_weight_is_in_a_shape_or_a_note(name, flips_biases):
    model, notes = built(name, flips_biases=flips_biases), []
    shapes = load_shapes(["model"], UNPADDED, notes.append)
    excused, words = LEFT_OUT.get(name, ("", ""))
    assert weights_in(shapes) == weights_of(model, excused)
    assert words in notes[0] if words else not notes, notes


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_a_field_that_is_left_to_its_default_changes_nothing_in_silence(name):
    """Multimodal checkpoints save only the fields that differ from their language model's."""
    fields = json.loads(config_class(name)().to_json_string()) | {"num_hidden_layers": 5}
    if fields.get("num_experts_per_tok", 0) is None:
        fields["num_experts_per_tok"] = 2
    whole = Config(fields, name)
    expected = model_shapes(whole, UNPADDED, 1, [1], [].append)
    for field in whole.asked & fields.keys() - {"model_type", "num_hidden_layers", "vocab_size"}:
        if isinstance(fields[field], int | str):
            sparse = Config({key: value for key, value in fields.items() if key != field}, name)
            try:
                notes = []
                assert model_shapes(sparse, UNPADDED, 1, [1], notes.append) == expected or notes
            except TuneError as error:
                assert "is missing" in str(error)


def test_sglang_runs_the_indexers_weights_apart():
    indexer = built("deepseek_v32", flips_biases=False).model.layers[0].self_attn.indexer
    shapes = load_shapes(["model"], Options(tokens=(1,), server=Server.SGLANG))
    assert {(s.problem.N, s.problem.K) for s in shapes if "indexer" in s.layer} == {
        tuple(module.weight.shape) for module in (indexer.wq_b, indexer.wk, indexer.weights_proj)
    }
