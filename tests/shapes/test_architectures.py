"""Models that are not built in, with the fields that their published configs have."""

import pytest

from tests.shapes.support import refusal
from tests.shapes.test_model import DENSE, config, layers, sizes
from tuner.devices import CARDS
from tuner.grouping import grouped
from tuner.shapes.shape import Options
from tuner.shapes.sources import load_shapes

MOE = DENSE | {"num_experts": 16, "num_experts_per_tok": 2, "moe_intermediate_size": 1024}


def calls(path):
    return {name: shape.calls for name, shape in layers(path).items()}


def products(path, layer):
    shapes = load_shapes([path], Options(tokens=(1,)))
    return {(s.problem.N, s.problem.K): s.calls for s in shapes if s.layer == layer}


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
    assert sizes(path, tp=4)["linear_qkvz"] == (3072, 4096, 3)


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


def test_a_size_may_differ_between_layers(tune):
    path = config(MOE, moe_intermediate_size=[1024, 1024, 1024, 512])
    experts = load_shapes([path], Options(tokens=(1,), ops=("moe",)))
    assert {s.problem.inter_dim: s.calls for s in experts} == {1024: 3, 512: 1}
    path = config(MOE, moe_intermediate_size=[1024, 512])
    assert "moe_intermediate_size lists 2 layers" in refusal(tune("shapes", path))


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
    blocks = (
        "mamba_in",
        "mamba_out",
        "qkv",
        "o",
        "up",
        "down",
        "router",
        "shared_up",
        "shared_down",
    )
    assert calls(path) == dict.fromkeys((*blocks, "lm_head"), 1)
    assert "relu2" in notes(path)


def test_deepseek_v4_has_fp4_experts_and_attention_that_is_not_derived():
    fp8 = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    path = config(MOE, o_lora_rank=1024, expert_dtype="fp4", quantization_config=fp8)
    found = layers(path, device=lambda: CARDS["mi355x"])
    assert (found["experts"].problem.dtype, found["experts"].problem.weight_dtype) == ("fp8", "fp4")
    assert "qkv" not in found
    assert "attention" in notes(path)


def test_gemma_4s_wider_heads_are_not_taken_for_the_others():
    kinds = ["sliding_attention"] * 3 + ["full_attention"]
    found = products(config(layer_types=kinds, global_head_dim=512), "qkv")
    assert found == {(6144, 4096): 3, (24576, 4096): 1}


def test_value_heads_may_be_narrower_than_keys_and_counts_differ_by_layer():
    heads = {"num_attention_heads": 16, "num_key_value_heads": 2, "head_dim": 192}
    sliding = {"swa_num_key_value_heads": 8, "hybrid_layer_pattern": [0, 1, 1, 1]}
    path = config(DENSE | heads | sliding, model_type="mimo_v2_flash", v_head_dim=128)
    assert products(path, "qkv") == {(3712, 4096): 1, (5632, 4096): 3}
    assert products(path, "o") == {(4096, 2048): 4}


def test_a_list_of_layers_gives_their_number():
    fields = {name: value for name, value in DENSE.items() if name != "num_hidden_layers"}
    assert calls(config(fields, layers_block_type=["attention"] * 7))["qkv"] == 7


def test_what_we_do_not_know_is_said(tune):
    assert not notes(config())
    assert "no account of extra_proj_dim;" in notes(config(extra_proj_dim=64, rope_dim=8))
    assert "vision encoder" in notes(config(vision_config={"depth": 2}))


def test_only_the_first_gpu_adds_a_bias_to_a_result_that_is_summed():
    found = layers("gpt-oss", tp=8)
    assert [found[name].problem.bias for name in ("qkv", "o", "o_rank0")] == [True, False, True]
    assert "o_rank0" not in layers("gpt-oss")


@pytest.mark.parametrize(
    ("card", "expected"),
    [("mi300x", {"bf16": (1, 16384)}), ("mi355x", {"bf16": (1, 256), "fp8": (256, 16384)})],
)
def test_gpt_oss_is_padded_and_has_the_activations_that_aiter_picks(card, expected):
    """Batches of 129 to 255 tokens keep 16 bits, and are looked up under 256."""
    options = Options(tp=8, ops=("moe",), device=lambda: CARDS[card])
    problems = [shape.problem for shape in load_shapes(["gpt-oss"], options)]
    by_type = grouped(problems, lambda p: p.dtype)
    assert {dtype: (ps[0].tokens, ps[-1].tokens) for dtype, ps in by_type.items()} == expected
    kinds = {(p.model_dim, p.inter_dim, p.weight_dtype, p.activation, p.bias) for p in problems}
    assert kinds == {(3072, 512, "fp4", "swiglu", True)}


def test_kimis_int4_experts_are_served_as_they_are():
    found = {name: shape.problem for name, shape in layers("kimi-k2.5", tp=8).items()}
    experts = found.pop("experts")
    assert (experts.dtype, experts.weight_dtype, experts.scale) == ("bf16", "int4", "block32")
    assert {problem.dtype for problem in found.values()} == {"bf16"}


def test_vllm_pads_16_bit_experts_for_aiter_and_tanh_gelu_is_not_the_exact_one():
    path = config(MOE, moe_intermediate_size=704, hidden_act="gelu_pytorch_tanh")
    experts = [layers(path, tp=tp)["experts"].problem for tp in (1, 2, 4)]
    assert [p.inter_dim for p in experts] == [768, 384, 192]
    assert experts[0].activation == "gelu_tanh"
    assert layers(path, device=lambda: CARDS["h100"])["experts"].problem.inter_dim == 704


def test_latent_attention_may_have_no_rotary_part(tune):
    latent = {"q_lora_rank": 384, "kv_lora_rank": 256, "qk_nope_head_dim": 96, "v_head_dim": 64}
    found = sizes(config(DENSE | latent, qk_rope_head_dim=0, head_dim=0))
    assert (found["qkv_a"], found["q_b"]) == ((640, 4096, 4), (3072, 384, 4))
    assert "qk_rope_head_dim is missing" in refusal(tune("shapes", config(DENSE | latent)))


def test_block_scaled_experts_may_be_split_inside_a_block():
    """Both servers run Qwen3-235B in fp8 on eight GPUs, where an expert is 192 wide."""
    found = layers("qwen3-moe", tp=8, dtype="fp8", scale="block", device=lambda: CARDS["h100"])
    assert found["experts"].problem.inter_dim == 192


@pytest.mark.parametrize(
    ("mixers", "mlps"),
    [
        (["full_attention", "sliding_attention", "linear_attention"], ["dense", "sparse"]),
        (["attention", "swa", "mamba"], ["mlp", "moe"]),
        (["Global", "local", "mamba2"], ["Dense", "MoE"]),
    ],
)
def test_each_spelling_of_a_kind_of_layer_gives_the_same_shapes(mixers, mlps):
    mamba = {"mamba_n_heads": 64, "mamba_d_head": 64, "mamba_n_groups": 1, "mamba_d_state": 128}
    kinds = {"layer_types": [*mixers, mixers[2]], "mlp_layer_types": [*mlps, *mlps]}
    path = config(MOE | mamba | kinds, swa_num_key_value_heads=16)
    assert products(path, "qkv") == {(6144, 4096): 1, (8192, 4096): 1}
    assert [calls(path)[name] for name in ("mamba_in", "gate_up", "experts")] == [2, 2, 2]
    assert not notes(path)
