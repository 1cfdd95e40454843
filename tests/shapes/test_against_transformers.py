"""An independent judge: `transformers` builds each model on the meta device.

Every linear and expert weight, with its bias, must be in our shapes or in a note, and every shape
must come from such weights.
"""

import json
import re
import sys
from collections import Counter

import pytest

from tests.shapes.support import refusal
from tests.shapes.test_model import config
from tuner.devices import CARDS
from tuner.errors import TuneError
from tuner.shapes.architectures import ARCHITECTURES
from tuner.shapes.config import ModelConfig
from tuner.shapes.model import model_shapes
from tuner.shapes.quantisation import Quantisation
from tuner.shapes.shape import MLA_DECODE_LAYERS, Buckets, Options, Server
from tuner.shapes.sources import load_shapes
from tuner.shapes.unknown_models import (
    UNKNOWN_MODEL,
    build_model,
    weights_of_calls,
    weights_of_model,
)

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
    "glm5_next": MLA | {"vocab_size": 4160},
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
    "glm5_next": (r"layers\.[0-24-6]\.self_attn|_hc\.|kpool", "left out its linear attention"),
    "kimi_linear": (r"layers\.[0-35-7]\.self_attn", "left out its linear attention"),
    "minimax_m3_vl": ("indexer", "left out its indexer"),
    "minimax": (r"layers\.[1357]\.self_attn", "left out its linear attention"),
}
# No server pads experts for this GPU.
UNPADDED = Options(tokens=(1,), buckets=Buckets.NONE, device=lambda: CARDS["h100"])


def config_class(name):
    classes = transformers.CONFIG_MAPPING
    return classes[f"{name}_text" if f"{name}_text" in classes else name]


def built(name, *, flips_biases):
    kind = config_class(name)
    own = kind().to_dict()
    fields = {field: size for field, size in SIZES.items() if field in own} | FIELDS.get(name, {})
    if flips_biases:
        fields |= {f: not on for f, on in own.items() if f.endswith("bias") and type(on) is bool}
    reference = kind(**fields)
    reference.save_pretrained("model")
    return build_model(reference)


def weights_in(shapes):
    # Layers with the same shape share a line. The absorbed products are views of kv_b.
    own = [shape for shape in shapes if not {*shape.layer.split("+")} <= {*MLA_DECODE_LAYERS}]
    calls = [(shape.layer, shape.problem) for shape in own for _ in range(shape.calls)]
    return Counter(weight for _, weight in weights_of_calls(calls))


def checkpoint_modules(model):
    """Returns the names under which `save_pretrained` would write the model's weights."""
    from transformers.core_model_loading import revert_weight_conversion

    weights = {n: w[:1] if w.dim() == 3 else w for n, w in model.state_dict().items()}
    names = (name.removesuffix(".weight") for name in revert_weight_conversion(model, weights))
    return {f"model.{name}" if name.startswith("layers.") else name for name in names}


@pytest.mark.parametrize("flips_biases", [False, True], ids=["", "other biases"])
@pytest.mark.parametrize("name", ARCHITECTURES)
def test_every_weight_is_in_a_shape_or_a_note(name, flips_biases):
    model, notes = built(name, flips_biases=flips_biases), []
    shapes = load_shapes(["model"], UNPADDED, notes.append)
    excused, words = LEFT_OUT.get(name, ("", ""))
    if model.get_output_embeddings() is None:  # the class builds the decoder alone
        shapes = [shape for shape in shapes if shape.layer != "lm_head"]
    theirs = weights_of_model(model).items()
    wanted = (weight for module, weight in theirs if not (excused and re.search(excused, module)))
    assert weights_in(shapes) == Counter(wanted)
    assert words in notes[0] if words else not notes, notes


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_a_field_that_is_left_to_its_default_changes_nothing_in_silence(name):
    """Multimodal checkpoints save only the fields that differ from their language model's."""
    fields = json.loads(config_class(name)().to_json_string()) | {"num_hidden_layers": 5}
    if fields.get("num_experts_per_tok", 0) is None:
        fields["num_experts_per_tok"] = 2
    whole = ModelConfig(fields, name)
    expected = model_shapes(whole, UNPADDED, 1, [1], [].append)
    for field in whole.asked & fields.keys() - {"model_type", "num_hidden_layers", "vocab_size"}:
        if isinstance(fields[field], int | str):
            sparse = ModelConfig(
                {key: value for key, value in fields.items() if key != field}, name
            )
            try:
                notes = []
                assert model_shapes(sparse, UNPADDED, 1, [1], notes.append) == expected or notes
            except TuneError as error:
                assert "is missing" in str(error)


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_quantisation_is_asked_only_about_modules_that_the_checkpoint_has(name, monkeypatch):
    model, asked = built(name, flips_biases=False), set()

    def note_module(quantisation, layer, module):
        asked.add(f"{ARCHITECTURES[name].modules.root}.layers.{layer}.{module}")
        return quantisation.plain

    monkeypatch.setattr(Quantisation, "of", note_module)
    monkeypatch.setattr(Quantisation, "of_experts", note_module)
    load_shapes(["model"], UNPADDED)
    # Quantisers write a module for each expert, also where transformers keeps them in one tensor.
    real = checkpoint_modules(model)
    absent = {m for m in asked if real.isdisjoint((m, m.replace("experts.0.", "experts.")))}
    assert asked
    # Saving gives Kimi Linear's dense MLP the name of its experts' block, which the servers do not.
    assert not absent - {m for m in absent if name == "kimi_linear" and ".0.mlp." in m}


def saved_default(name, **fields):
    transformers.CONFIG_MAPPING[name](num_hidden_layers=2, **fields).save_pretrained("model")


def test_an_unknown_type_is_accepted_if_its_shapes_are_its_weights_in_transformers():
    saved_default("helium", hidden_size=2560, intermediate_size=7040, mlp_bias=True)
    assert "helium" not in ARCHITECTURES
    notes = []
    found = {s.layer: s.problem for s in load_shapes(["model"], UNPADDED, notes.append)}
    assert (found["gate_up"].N, found["gate_up"].bias) == (14080, True)
    assert ["match the weights" in note for note in notes] == [True]


def test_an_unknown_type_takes_its_traits_and_defaults_from_transformers():
    """Jais-2 has biases and no gate, and this config leaves its MLP's width to the class."""
    path = config({"model_type": "jais2", "num_hidden_layers": 2})
    found = {s.layer: s.problem for s in load_shapes([path], UNPADDED)}
    assert "gate_up" not in found
    assert transformers.CONFIG_MAPPING["jais2"]().intermediate_size == found["up"].N


@pytest.mark.parametrize(
    ("name", "words"),
    [("afmoe", "differ from ours in .*self_attn.gate_proj"), ("mamba", "not like")],
)
def test_an_unknown_type_with_other_layers_is_refused(name, words):
    saved_default(name)
    with pytest.raises(TuneError, match=words) as raised:
        load_shapes(["model"], UNPADDED)
    assert raised.value.reason.code == UNKNOWN_MODEL
    assert "tune record" in raised.value.reason.remedy


def test_a_type_that_nothing_can_check_is_refused(tune, monkeypatch):
    assert "does not know it either" in refusal(tune("shapes", config(model_type="novel")))
    assert "cannot build" in refusal(tune("shapes", config(model_type="helium", hidden_act="no")))
    assert "model_type is missing" in refusal(tune("shapes", config(model_type=None)))
    monkeypatch.setitem(sys.modules, "transformers", None)
    assert "is not installed" in refusal(tune("shapes", config(model_type="helium")))


def test_sglang_runs_the_indexers_weights_apart():
    indexer = built("deepseek_v32", flips_biases=False).model.layers[0].self_attn.indexer
    shapes = load_shapes(["model"], Options(tokens=(1,), server=Server.SGLANG))
    assert {(s.problem.N, s.problem.K) for s in shapes if "indexer" in s.layer} == {
        tuple(module.weight.shape) for module in (indexer.wq_b, indexer.wk, indexer.weights_proj)
    }
