"""The models that the judge serves, each with the way in which it is split over eight GPUs."""

import json
from dataclasses import dataclass

from tuner import paths

PREFILL_TOKENS = 2048


@dataclass(frozen=True)
class Deployment:
    name: str
    config: dict
    """The fields of the whole model's `config.json`."""
    tp: int = 8
    """GPUs that each attention layer is split over."""
    dp: int = 1
    ep: int = 1
    more_flags: tuple = ()

    def write(self, folder, *, whole=False):
        """Writes `config.json`. Unless it is `whole`, the model keeps one layer of each kind."""
        dense = min(self.config.get("first_k_dense_replace", 0), 1)
        short = {"num_hidden_layers": dense + 1} | ({"first_k_dense_replace": 1} if dense else {})
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "config.json").write_text(json.dumps(self.config | ({} if whole else short)))
        return folder

    def tune_flags(self, server):
        """Returns the flags of `tune` that describe the same deployment."""
        tp = self.tp * self.dp if server == "sglang" else self.tp
        return ["--tp", str(tp), "--dp", str(self.dp), "--ep", str(self.ep)]

    def flags(self, server, sizes=()):
        """Returns the flags of `vllm serve` or `sglang serve`."""
        if server == "vllm":
            words = ["--tensor-parallel-size", self.tp, "--data-parallel-size", self.dp]
            words += ["--enable-expert-parallel"] if self.ep > 1 else []
            words += ["--cudagraph-capture-sizes", *sizes] if sizes else []
        else:
            words = ["--tp-size", self.tp * self.dp, "--ep-size", self.ep]
            words += ["--attn-dp-size", self.dp] if self.dp > 1 else []
            words += ["--cuda-graph-bs-decode", *sizes] if sizes else []
        return [*map(str, words), *self.more_flags]


def config(builtin, architecture, **fields):
    """Returns a built-in model's config, with the fields that only a server needs."""
    usual = {
        "architectures": [architecture],
        "torch_dtype": "bfloat16",
        "hidden_act": "silu",
        "max_position_embeddings": 32768,
        "bos_token_id": 0,
        "eos_token_id": 1,
    }
    return usual | json.loads((paths.SHAPES / f"{builtin}.json").read_text()) | fields


def _compressed_tensors(weights, activations):
    fp8 = {"type": "float", "num_bits": 8, "symmetric": True}
    group = {
        "targets": ["Linear"],
        "weights": fp8 | {"strategy": weights, "dynamic": False},
        "input_activations": fp8 | {"strategy": activations, "dynamic": activations == "token"},
    }
    return {
        "quant_method": "compressed-tensors",
        "format": "float-quantized",
        "ignore": ["lm_head"],
        "config_groups": {"group_0": group},
    }


def _quark_per_tensor():
    fp8 = {"dtype": "fp8_e4m3", "qscheme": "per_tensor", "is_dynamic": False, "symmetric": True}
    scheme = {"weight": fp8, "input_tensors": fp8, "output_tensors": None, "bias": None}
    return {
        "quant_method": "quark",
        "exclude": ["lm_head"],
        "global_quant_config": scheme,
        "layer_quant_config": {},
        "layer_type_quant_config": {},
        "export": {
            "kv_cache_group": [],
            "pack_method": "reorder",
            "weight_format": "real_quantized",
        },
    }


_BLOCK_FP8 = {
    "quant_method": "fp8",
    "activation_scheme": "dynamic",
    "weight_block_size": [128, 128],
}
_GROUPED_ROUTING = {
    "model_type": "deepseek_v3",
    "quantization_config": _BLOCK_FP8,
    "moe_layer_freq": 1,
    "topk_method": "noaux_tc",
    "scoring_func": "sigmoid",
    "norm_topk_prob": True,
    "routed_scaling_factor": 2.5,
}
_DEEPSEEK = config("deepseek-v3", "DeepseekV3ForCausalLM", **_GROUPED_ROUTING)
_DEEPSEEK |= {"n_group": 8, "topk_group": 4, "num_key_value_heads": 128}
_KIMI = config("kimi-k2", "DeepseekV3ForCausalLM", **_GROUPED_ROUTING)
_KIMI |= {"n_group": 1, "topk_group": 1, "num_key_value_heads": 64}
_LLAMA = config("llama-70b", "LlamaForCausalLM")
_PER_TENSOR = {"quantization_config": _compressed_tensors("tensor", "tensor")}
_PER_CHANNEL = {"quantization_config": _compressed_tensors("channel", "token")}
_QWEN = config("qwen3-235b-a22b", "Qwen3MoeForCausalLM", norm_topk_prob=True)
_ROUTERS = [f"model.layers.{layer}.mlp.gate" for layer in range(_QWEN["num_hidden_layers"])]
_QWEN_FP8 = _QWEN | {"quantization_config": _BLOCK_FP8 | {"modules_to_not_convert": _ROUTERS}}
_GPT_OSS = config("gpt-oss-120b", "GptOssForCausalLM", swiglu_limit=7.0, experts_per_token=4)

DEPLOYMENTS = {
    deployment.name: deployment
    for deployment in (
        Deployment("deepseek", _DEEPSEEK),
        Deployment("deepseek-dp8-ep8", _DEEPSEEK, tp=1, dp=8, ep=8),
        Deployment("deepseek-ep8", _DEEPSEEK, ep=8),
        Deployment("kimi", _KIMI),
        Deployment("llama-bf16", _LLAMA),
        Deployment("llama-per-tensor", _LLAMA | _PER_TENSOR),
        Deployment("llama-per-channel", _LLAMA | _PER_CHANNEL),
        Deployment("qwen-bf16", _QWEN),
        Deployment("qwen-fp8-tp4", _QWEN_FP8, tp=4),
        Deployment("qwen-fp8-tp8", _QWEN_FP8),
        Deployment("mixtral", config("mixtral-8x7b", "MixtralForCausalLM")),
        Deployment("gpt-oss", _GPT_OSS),
    )
}
# SGLang has no MXFP4 method for gfx942.
UNBUILDABLE = {("sglang", "mi300x", "gpt-oss")}
_GLM_ROUTING = {"n_group": 1, "topk_group": 1, "norm_topk_prob": True, "routed_scaling_factor": 2.5}
_STATIC_FP8 = {"quant_method": "fp8", "activation_scheme": "static"}
# These have routes of their own that do not depend on AITER, so they are only run live.
LIVE_ONLY = [
    Deployment("glm", config("glm-4.7", "Glm4MoeForCausalLM", **_GLM_ROUTING)),
    Deployment("llama-quark", _LLAMA | {"quantization_config": _quark_per_tensor()}),
    Deployment("llama-fp8", _LLAMA | {"quantization_config": _STATIC_FP8}),
]
