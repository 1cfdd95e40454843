"""Which modules a quantisation config picks, by each quantiser's own rule."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.shapes.support import refusal
from tests.shapes.test_model import DENSE, FP8, compressed, config, layers
from tuner.shapes.modules import Matching, ModuleList

MOE = DENSE | {"num_experts": 16, "num_experts_per_tok": 2, "moe_intermediate_size": 1024}
MOE |= {"model_type": "qwen2_moe", "shared_expert_intermediate_size": 512, "num_hidden_layers": 1}
QUANTISABLE = {"qkv", "o", "experts", "shared_gate_up", "shared_down"}
ROWWISE = compressed(FP8 | {"strategy": "channel"}, FP8 | {"strategy": "token"})
QUARK_FP8 = {"dtype": "fp8_e4m3", "qscheme": "per_channel"}
QUARK = {
    "quant_method": "quark",
    "global_quant_config": {"weight": QUARK_FP8, "input_tensors": QUARK_FP8},
}
METHODS = {
    "compressed-tensors": (ROWWISE, "ignore"),
    "quark": (QUARK, "exclude"),
    "modelopt": ({"quant_algo": "FP8"}, "exclude_modules"),
    "fp8": ({"quant_method": "fp8"}, "modules_to_not_convert"),
}


def excluded(method, entries, base=MOE):
    section, field = METHODS[method]
    found = layers(config(base, quantization_config=section | {field: entries}))
    plain = {name for name, shape in found.items() if shape.problem.dtype == "bf16"}
    return plain & QUANTISABLE


@pytest.mark.parametrize(
    ("method", "entry", "expected"),
    [
        ("compressed-tensors", r"re:(?!.*mlp\.experts)", QUANTISABLE - {"experts"}),
        ("compressed-tensors", r"re:(?!model\.layers)", set()),
        ("compressed-tensors", "re:.*block_sparse_moe.*", set()),
        ("compressed-tensors", "re:(?i).*SELF_ATTN", {"qkv", "o"}),
        ("compressed-tensors", "re:.*mlp.gate$", set()),
        ("compressed-tensors", "re:.*shared_experts", set()),
        ("compressed-tensors", "self_attn", set()),
        ("compressed-tensors", "model.layers.0.self_attn.o_proj", {"o"}),
        ("quark", "*shared_expert*", {"shared_gate_up", "shared_down"}),
        ("quark", "*self_attn", set()),
        ("quark", "model.layers.0.self_attn.[qkv]_proj", {"qkv"}),
        ("quark", "model.layers.0.mlp.experts.*.down_proj", {"experts"}),
        ("quark", "model.layers.0.mlp.experts", {"experts"}),
        ("modelopt", "model.layers.0.self_attn*", {"qkv", "o"}),
        ("modelopt", "*mlp.gate", set()),
        ("fp8", "self_attn", {"qkv", "o"}),
        ("fp8", "model.layers.0.self_attn.qkv_proj", {"qkv"}),
        (
            "fp8",
            r"model\.layers\.\d+\.mlp\.(shared_expert|gate)",
            {"shared_gate_up", "shared_down"},
        ),
        ("fp8", "*.o_proj", {"o"}),
        ("fp8", "mtp.layers.0.self_attn", set()),
        ("fp8", "model.layers.0.", QUANTISABLE),
    ],
)
def test_an_exclusion_follows_its_quantisers_rule(method, entry, expected):
    assert excluded(method, ["lm_head", entry]) == expected


def test_a_pattern_meets_the_names_of_the_models_own_checkpoints():
    mixtral = MOE | {"model_type": "mixtral", "shared_expert_intermediate_size": 0}
    assert excluded("compressed-tensors", [r"re:.*block_sparse_moe\.experts"], mixtral) == {
        "experts"
    }
    assert not excluded("compressed-tensors", [r"re:.*mlp\.experts"], mixtral)


@pytest.mark.parametrize("root", ["model.language_model", "language_model.model", "model"])
def test_a_multimodal_checkpoint_has_the_root_that_its_list_uses(root):
    entries = [f"{root}.layers.0.self_attn.o_proj", "model.visual.layers.0.self_attn.q_proj"]
    assert excluded("compressed-tensors", entries, {"text_config": MOE}) == {"o"}


def test_of_compressed_tensors_targets_a_name_overrides_a_regex_and_embeddings_are_no_layer():
    def group(strategy, *targets):
        side = FP8 | {"strategy": strategy}
        return {"weights": side, "input_activations": side, "targets": targets}

    groups = {
        "group_0": group("channel", "re:.*self_attn"),
        "group_1": group("tensor", "model.layers.0.self_attn.o_proj"),
        "group_2": group("tensor", "Embedding"),
    }
    found = layers(config(MOE, quantization_config=ROWWISE | {"config_groups": groups}))
    scales = [found[name].problem.scale for name in ("qkv", "o", "experts")]
    assert scales == ["rowwise", "tensor", "none"]


def test_a_faulty_pattern_is_named(tune):
    path = config(quantization_config=ROWWISE | {"ignore": ["re:(mlp"]})
    assert "'re:(mlp'" in refusal(tune("shapes", path))


MODULES = st.builds(
    "model.layers.{}.{}".format,
    st.sampled_from([1, 11]),
    st.sampled_from(["self_attn.o_proj", "mlp.down_proj", "mlp.shared_experts.down_proj"]),
)
ENTRIES = st.builds(
    "model.layers.{}{}".format,
    st.sampled_from(["1", "11", "*", r"\d", "(1|2)"]),
    st.sampled_from(["", ".mlp", ".mlp.down", ".mlp.shared_expert", ".self_attn.o_proj"]),
)


@given(MODULES, st.lists(ENTRIES, max_size=2))
def test_the_rule_for_fp8_is_that_of_transformers(module, entries):
    utilities = pytest.importorskip("transformers.quantizers.quantizers_utils")
    is_excluded = not utilities.should_convert_module(module, entries)
    assert ModuleList(entries, Matching.REGEX_OR_PARTS, "").covers(module) == is_excluded
