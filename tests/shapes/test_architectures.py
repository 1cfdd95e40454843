"""Models that are not built in, with the fields that their published configs have."""

import pytest

from tests.shapes.support import refusal
from tests.shapes.test_model import DENSE, config, layers, sizes
from tuner.shapes.shape import Options
from tuner.shapes.sources import load_shapes

MOE = DENSE | {"num_experts": 16, "num_experts_per_tok": 2, "moe_intermediate_size": 1024}


def calls(path):
    return {name: shape.calls for name, shape in layers(path).items()}


def notes(path):
    found = []
    load_shapes([path], Options(), found.append)
    return " ".join(found)


def test_gemma_3_leaves_out_the_fields_that_have_their_default():
    text = {"model_type": "gemma3_text", "hidden_size": 3840, "intermediate_size": 15360}
    text |= {"num_hidden_layers": 48, "num_attention_heads": 16, "num_key_value_heads": 8}
    found = sizes(config({"model_type": "gemma3"}, text_config=text))
    assert (found["qkv"], found["lm_head"]) == ((8192, 3840, 48), (262208, 3840, 1))


def test_qwen3_next_gates_its_queries_in_every_fourth_layer():
    attention = {"num_attention_heads": 16, "num_key_value_heads": 2, "head_dim": 256}
    path = config(MOE | attention, model_type="qwen3_next", full_attention_interval=4)
    assert [sizes(path, tp=tp)["qkv"][::2] for tp in (1, 2, 4)] == [(9216, 1), (4608, 1), (2560, 1)]
    assert "linear_attention" in notes(path)


@pytest.mark.parametrize(
    ("fields", "attention", "dense", "experts"),
    [
        ({"moe_layer_start_index": 1, "moe_layer_end_index": -1}, 4, 1, 3),
        ({"moe_layer_start_index": 1, "moe_layer_end_index": 2}, 4, 2, 2),
        ({"moe_layer_interval": 4}, 4, 3, 1),
        ({"mlp_layer_types": ["dense", "sparse", "sparse", "sparse"]}, 4, 1, 3),
        ({"expert_layer_period": 2, "expert_layer_offset": 1, "attn_layer_period": 4}, 1, 2, 2),
        ({"linear_attn_config": {"kda_layers": [1, 2, 4]}}, 1, None, 4),
        ({"enable_moe_block": True}, 4, 4, 4),
        ({"num_experts": 1, "num_experts_per_tok": 1}, 4, 4, None),
    ],
)
def test_each_layer_is_counted_as_what_it_is(fields, attention, dense, experts):
    found = calls(config(MOE | fields))
    assert (found["qkv"], found.get("gate_up"), found.get("experts")) == (attention, dense, experts)


@pytest.mark.parametrize(
    "fields",
    [
        {"moe_num_shared_experts": 2},
        {"shared_intermediate_size": 2048},
        {"num_shared_expert": [2] * 4, "moe_intermediate_size": [1024] * 4},
    ],
)
def test_shared_experts_are_found_under_each_name(fields):
    assert sizes(config(MOE | fields))["shared_down"] == (4096, 2048, 4)


def test_a_size_that_differs_between_layers_is_refused(tune):
    path = config(MOE, moe_intermediate_size=[1024, 1024, 512, 512])
    assert "moe_intermediate_size differs between layers" in refusal(tune("shapes", path))


def test_minimax_m3_has_a_dense_width_and_an_activation_of_its_own():
    fields = {"dense_intermediate_size": 12288, "moe_layer_freq": [0, 1, 1, 1]}
    found = layers(config(MOE | fields, hidden_act="swigluoai"))
    assert (found["down"].problem.K, found["experts"].problem.activation) == (12288, "swiglu")


def test_latent_experts_are_narrower_than_the_model():
    path = config(MOE, routed_expert_hidden_size=3584, hidden_act="situ")
    experts = layers(path)["experts"].problem
    assert (experts.model_dim, experts.activation) == (3584, "situv2")


def test_nemotron_h_has_one_block_in_each_layer_and_no_gate():
    fields = {"hybrid_override_pattern": "M*-E", "mlp_hidden_act": "relu2"}
    path = config(MOE | fields, model_type="nemotron_h")
    assert calls(path) == dict.fromkeys(("qkv", "o", "up", "down", "router", "lm_head"), 1)
    assert all(word in notes(path) for word in ("mamba", "relu2"))


def test_deepseek_v4_has_fp4_experts_and_attention_that_is_not_derived():
    fp8 = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    path = config(MOE, o_lora_rank=1024, expert_dtype="fp4", quantization_config=fp8)
    found = layers(path)
    assert (found["experts"].problem.dtype, found["experts"].problem.weight_dtype) == ("fp8", "fp4")
    assert "qkv" not in found
    assert "attention" in notes(path)


def test_gemma_4s_wider_heads_are_not_taken_for_the_others():
    kinds = ["sliding_attention"] * 3 + ["full_attention"]
    assert calls(config(layer_types=kinds, global_head_dim=512))["qkv"] == 3
