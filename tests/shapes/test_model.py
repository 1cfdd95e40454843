import json
from pathlib import Path

import pytest

from tests.shapes.support import document, refusal, write
from tuner import dtypes
from tuner.ops.attention import Attention
from tuner.ops.norm import Norm
from tuner.shapes.config import builtin_names
from tuner.shapes.shape import MLA_DECODE_LAYERS, Options
from tuner.shapes.sources import load_shapes

DENSE = {
    "model_type": "llama",
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 4,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 32000,
}
FP8 = {"num_bits": 8, "type": "float"}
MXFP4 = {"dtype": "fp4", "qscheme": "per_group", "group_size": 32}


def config(base=DENSE, **fields):
    return write("model/config.json", json.dumps(base | fields))


def layers(source, **options):
    return {shape.layer: shape for shape in load_shapes([source], Options(tokens=(1,), **options))}


def sizes(source, **options):
    found = layers(source, **options).items()
    return {name: (s.problem.N, s.problem.K, s.calls) for name, s in found if name != "experts"}


def compressed(weights, inputs):
    group = {"weights": weights, "input_activations": inputs}
    return {"quant_method": "compressed-tensors", "config_groups": {"group_0": group}}


def test_llama_has_fused_projections_split_over_the_gpus():
    assert sizes("llama-70b", tp=8) == {
        "qkv": (1280, 8192, 80),
        "o": (8192, 1024, 80),
        "gate_up": (7168, 8192, 80),
        "down": (8192, 3584, 80),
        "lm_head": (16032, 8192, 1),
    }


def test_deepseek_has_latent_attention_three_dense_layers_and_a_shared_expert():
    assert sizes("DeepSeek_V3", tp=8) == {
        "qkv_a": (2112, 7168, 61),
        "q_b": (3072, 1536, 61),
        "kv_b": (4096, 512, 61),
        "absorb_k": (512, 128, 61),
        "absorb_v": (128, 512, 61),
        "o": (7168, 2048, 61),
        "gate_up": (4608, 7168, 3),
        "down": (7168, 2304, 3),
        "router": (256, 7168, 58),
        "shared_gate_up": (512, 7168, 58),
        "shared_down": (7168, 256, 58),
        "lm_head": (16160, 7168, 1),
    }
    found = layers("deepseek-v3", tp=8)
    plain = {"router", "lm_head", "absorb_k", "absorb_v"}
    assert {n for n, s in found.items() if s.problem.scale != "block"} == plain
    assert found["absorb_k"].problem.B == 16


@pytest.mark.parametrize(
    ("name", "options", "expected"),
    [
        ("deepseek-v3", {}, (7168, 256, 256, 8, 58)),
        ("deepseek-v3", {"fuse_shared": True}, (7168, 256, 257, 9, 58)),
        ("deepseek-v3", {"ep": 8}, (7168, 2048, 32, 8, 58)),
        ("deepseek-v3", {"ep": 8, "fuse_shared": True}, (7168, 2048, 33, 9, 58)),
        ("mixtral", {}, (4096, 1792, 8, 2, 32)),
        ("qwen3-moe", {"ep": 2}, (4096, 384, 64, 8, 94)),
    ],
)
def test_experts_are_split_or_spread(name, options, expected):
    shape = layers(name, tp=8, **options)["experts"]
    moe = shape.problem
    assert (moe.model_dim, moe.inter_dim, moe.local_experts, moe.topk, shape.calls) == expected


@pytest.mark.parametrize(
    ("name", "billions"),
    [
        ("llama-8b", 8.03),
        ("llama-70b", 70.6),
        ("llama-405b", 405.9),
        ("mixtral-8x7b", 46.7),
        ("mixtral-8x22b", 141),
        ("qwen3-30b-a3b", 30.5),
        ("qwen3-235b-a22b", 235),
        ("deepseek-v3", 671),
        ("deepseek-v3.2", 671.9),
        ("kimi-k2", 1026),
        ("kimi-k2.5", 1026),
        ("glm-5", 744),
        ("glm-4.7", 352.8),  # without the layer that speculates
        ("gpt-oss-120b", 116.8),
        ("gpt-oss-20b", 20.9),
    ],
)
def test_a_built_in_model_adds_up_to_its_published_size(name, billions):
    assert name in builtin_names()
    weights = 0
    for layer, shape in layers(name).items():
        p = shape.problem
        if layer in MLA_DECODE_LAYERS:
            continue
        padding = (3072 / 2880) ** 2 if name.startswith("gpt-oss") else 1
        each = 3 * p.experts * p.model_dim * p.inter_dim / padding if p.op == "moe" else p.N * p.K
        weights += each * shape.calls * (2 if layer == "lm_head" else 1)  # and the embedding
    assert weights / 1e9 == pytest.approx(billions, rel=0.004)


def test_norms_and_attention_come_when_they_are_asked_for():
    shapes = load_shapes(["llama-70b"], Options(tp=8, tokens=(500,), ops=("norm", "attention")))
    assert {shape.problem: shape.calls for shape in shapes} == {
        Norm(M=500, N=8192, dtype="bf16"): 1,
        Norm(M=500, N=8192, dtype="bf16", residual=True): 160,
        Attention(
            batch=1, seq=512, heads=8, kv_heads=1, head_dim=128, dtype="bf16", causal=True
        ): 80,
    }


def test_key_value_heads_are_copied_when_gpus_outnumber_them():
    assert sizes("qwen3-moe", tp=8)["qkv"] == ((8 + 2) * 128, 4096, 94)


def test_layers_of_one_shape_add_their_calls():
    found = sizes(config(intermediate_size=4096))
    assert found["o+down"] == (4096, 4096, 8)


def test_dimensions_under_text_config_are_read_with_the_outer_quantisation():
    outer = {"hidden_size": 1152, "quantization_config": {"quant_method": "fbgemm_fp8"}}
    qkv = layers(config(outer, text_config=DENSE).parent, tp=2)["qkv"].problem
    assert (qkv.N, qkv.K, qkv.dtype) == (3072, 4096, "fp8")


@pytest.mark.parametrize(
    "field", sorted(DENSE.keys() - {"model_type", "num_key_value_heads", "vocab_size"})
)
def test_a_missing_field_is_named(tune, field):
    path = config({}, text_config={name: v for name, v in DENSE.items() if name != field})
    assert f"text_config: {field} is missing" in refusal(tune("shapes", path))


@pytest.mark.parametrize(
    ("quantisation", "expected"),
    [
        ({"quant_method": "fp8", "weight_block_size": [128, 128]}, ("fp8", "block")),
        ({"quant_method": "fp8", "activation_scheme": "static"}, ("fp8", "tensor")),
        (
            compressed(FP8 | {"strategy": "channel"}, FP8 | {"strategy": "token"}),
            ("fp8", "rowwise"),
        ),
        (compressed(*[FP8 | {"strategy": "tensor"}] * 2), ("fp8", "tensor")),
        (
            compressed(*[{"num_bits": 8, "type": "int", "strategy": "channel"}] * 2),
            ("int8", "rowwise"),
        ),
        (
            {
                "quant_method": "quark",
                "global_quant_config": {"weight": MXFP4, "input_tensors": MXFP4},
            },
            ("fp4", "block"),
        ),
    ],
)
def test_the_family_comes_from_the_quantisation_config(quantisation, expected):
    found = layers(config(quantization_config=quantisation))
    assert (found["down"].problem.dtype, found["down"].problem.scale) == expected
    assert found["lm_head"].problem.dtype == "bf16"


@pytest.mark.parametrize(
    "quantisation",
    [
        {"quant_method": "awq", "bits": 4},
        {"quant_method": "fp8", "weight_block_size": [64, 64]},
        compressed(FP8 | {"strategy": "channel"}, None),
    ],
)
def test_a_scheme_without_kernels_is_refused_until_a_type_is_named(tune, quantisation):
    path = config(quantization_config=quantisation)
    assert "--dtype" in refusal(tune("shapes", path))
    assert {s["dtype"] for s in document(tune("shapes --json --dtype fp16", path))} == {"fp16"}


@pytest.mark.parametrize("attention", ["self_attn", "re:.*self_attn.*", "model.layers.*.self_attn"])
def test_excluded_modules_keep_the_plain_type(attention):
    excluded = [
        attention,
        "model.layers.0.mlp.down_proj",
        "mlp.gate",
        "visual.layers.1.mlp.up_proj",
    ]
    path = config(quantization_config={"quant_method": "fbgemm_fp8", "ignore": excluded})
    found = {(s.layer, s.problem.dtype): s.calls for s in load_shapes([path], Options())}
    assert found == {
        ("qkv", "bf16"): 4,
        ("o", "bf16"): 4,
        ("gate_up", "fp8"): 4,
        ("down", "bf16"): 1,
        ("down", "fp8"): 3,
        ("lm_head", "bf16"): 1,
    }


def test_flags_override_the_family_of_the_quantised_layers_alone():
    found = layers("mixtral", dtype="fp8", scale="block", preshuffle=True)
    for name, shape in found.items():
        is_quantised = name not in ("router", "lm_head")
        assert dtypes.is_quantised(shape.problem.dtype) == shape.problem.preshuffle == is_quantised


def test_chosen_token_counts_stay_but_moe_moves_to_its_bucket(tune):
    shapes = document(tune("shapes mixtral --json --tokens 96,500..3000"))
    by_layer = {
        name: [s for s in shapes if s["layer"] == name] for name in ("o", "experts", "lm_head")
    }
    assert [s["M"] for s in by_layer["o"]] == [96, 500, 512, 1024, 2048, 3000]
    assert [s["tokens"] for s in by_layer["experts"]] == [128, 512, 1024, 2048, 4096]
    assert [s["M"] for s in by_layer["lm_head"]] == [96, 500, 512, 1024]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("llama-70b --tp 3", "num_attention_heads is 64, which 3 GPUs cannot split"),
        ("qwen3-moe --tp 8 --dtype fp8 --scale block --ep 3", "--ep 3 does not fit"),
        ("llama-8b --tp 32 --dtype fp8 --scale block", "whole scale blocks of 128"),
        ("mixtral --tp 8 --ep 3", "--ep 3 does not fit"),
        ("llama-8b --scale block", "bf16 cannot take scale 'block'"),
        ("llama-8b --ops moe", "no moe shape"),
        ("llama-8b --tokens 64..1", "smaller end first"),
        ("llama-9b", "llama-8b"),
    ],
)
def test_an_impossible_request_names_its_cause(tune, arguments, message):
    assert message in refusal(tune(f"shapes {arguments}"))


@pytest.mark.parametrize(
    "text",
    [
        "[1]",
        "{",
        "[" * 100_000,
        *(json.dumps(DENSE | {n: [[3]]}) for n in ("hidden_size", "text_config")),
    ],
    ids=range(5),
)
def test_a_damaged_config_is_refused(tune, text):
    Path("config.json").write_text(text)
    assert "config.json" in refusal(tune("shapes config.json"))


def test_a_folder_with_a_built_in_models_name_gives_its_own_config():
    write("DeepSeek-R1/config.json", json.dumps(DENSE))
    assert sizes("DeepSeek-R1/") == sizes(config())


def families(path):
    return {name: (s.problem.dtype, s.problem.scale) for name, s in layers(path).items()}


def test_quark_gives_some_layers_a_scheme_of_their_own():
    fp8 = {"dtype": "fp8_e4m3", "qscheme": "per_channel"}
    quark = {
        "quant_method": "quark",
        "global_quant_config": {"weight": MXFP4, "input_tensors": MXFP4},
        "layer_quant_config": {"*self_attn*": {"weight": fp8, "input_tensors": fp8}},
    }
    found = families(config(quantization_config=quark))
    assert (found["qkv"], found["down"]) == (("fp8", "rowwise"), ("fp4", "block"))


@pytest.mark.parametrize(
    ("others", "expected"), [(None, ("bf16", "none")), (["Linear"], ("fp8", "tensor"))]
)
def test_a_compressed_tensors_group_covers_only_its_targets(others, expected):
    scheme = compressed(FP8 | {"strategy": "channel"}, FP8 | {"strategy": "token"})
    groups = scheme["config_groups"]
    groups["group_0"]["targets"] = ["re:.*mlp.*"]
    if others:
        tensor = FP8 | {"strategy": "tensor"}
        groups["group_1"] = {"targets": others, "weights": tensor, "input_activations": tensor}
    found = families(config(quantization_config=scheme))
    assert (found["down"], found["qkv"]) == (("fp8", "rowwise"), expected)


@pytest.mark.parametrize("is_beside", [False, True])
def test_modelopt_names_its_scheme_in_the_config_or_beside_it(is_beside):
    scheme = {"quant_algo": "FP8", "exclude_modules": ["*.o_proj"]}
    path = config() if is_beside else config(quantization_config=scheme)
    if is_beside:
        write("model/hf_quant_config.json", json.dumps({"quantization": scheme}))
    found = families(path.parent)
    assert (found["qkv"], found["o"]) == (("fp8", "tensor"), ("bf16", "none"))


def test_layers_of_a_scheme_without_kernels_are_named_and_the_others_kept(tune):
    by_layer = {
        f"model.layers.{layer}.{module}": {"quant_algo": algorithm}
        for layer in range(4)
        for module, algorithm in (("self_attn.q_proj", "FP8"), ("mlp.down_proj", "NVFP4"))
    }
    path = config(
        quantization_config={"quant_algo": "MIXED_PRECISION", "quantized_layers": by_layer}
    )
    found = families(path)
    assert (found["qkv"], found["o"][0], "down" in found) == (("fp8", "tensor"), "bf16", False)
    assert "left out down: tune has no kernels for 'nvfp4'" in tune("shapes", path).stderr


def test_several_values_of_tp_give_the_shapes_of_each(tune):
    both, four, eight = (
        {tuple(shape.items()) for shape in document(tune(f"shapes deepseek-v3 --json --tp {tp}"))}
        for tp in ("4,8", 4, 8)
    )
    assert both == four | eight


def test_a_servers_name_stands_for_the_sizes_of_its_graphs_and_prefills(tune):
    def sizes_for(tokens):
        shapes = document(tune(f"shapes llama-8b --json --tokens {tokens}"))
        return [shape["M"] for shape in shapes if shape["layer"] == "o"]

    assert sizes_for("vllm")[:6] == [1, 2, 4, 8, 16, 24]
    assert sizes_for("vllm")[-7:] == [496, 512, 1024, 2048, 4096, 8192, 16384]
    assert sizes_for("SGLang,20000")[3:6] == [8, 12, 16]
    assert sizes_for("sglang,20000")[-2:] == [16384, 20000]
    assert "vllm or sglang" in refusal(tune("shapes llama-8b --tokens trtllm"))
