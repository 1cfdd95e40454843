"""Runs vLLM's own config loader and MoE launcher. torch stands in for its compiled ops."""

import functools
import os
import subprocess
from unittest import mock

import torch

from tuner.measure.check import Checker
from tuner.ops import moe_workload
from tuner.ops.moe import SLOT_SHIFT
from tuner.ops.workload import Random

VARIABLE = "VLLM_TUNED_CONFIG_FOLDER"


def loaded_config(layer, export):
    """Returns the config that vLLM loads after the export's `apply.sh`, or without an export."""
    vllm = _fused_moe()
    shapes = [layer.weight_shapes(stage)[0] for stage in (1, 2)]
    dtype = "fp8_w8a8" if layer.dtype == "fp8" else None
    vllm.get_moe_configs.cache_clear()
    with mock.patch.dict(os.environ, {VARIABLE: _applied_folder(export)} if export else {}):
        arguments = (*shapes, layer.topk, dtype, layer.tokens, _block_shape(layer))
        return vllm.try_get_optimal_moe_config(*arguments)


def check(layer, gpu, config):
    """Returns our checker's verdict on the layer, with both GEMMs launched by vLLM."""

    def launch(empty, x, w1, w2, topk_weights, topk_ids, w1_scale, w2_scale, _):
        routes = (topk_weights, *_assign_experts(layer, config, topk_weights, topk_ids))
        projected = _gemm(layer, config, 1, x, w1, w1_scale, routes)
        inter = moe_workload.activate(layer, projected.float()).flatten(0, 1).to(x.dtype)
        return _gemm(layer, config, 2, inter, w2, w2_scale, routes).float().sum(1).to(x.dtype)

    workload = layer.workload()
    return Checker(workload, workload.inputs(Random(gpu.device, gpu.where))).check(launch, 3)


def _assign_experts(layer, config, topk_weights, topk_ids):
    stage = layer.stage_problem(1, config["BLOCK_SIZE_M"])
    routed = moe_workload.sort_pairs(stage, topk_ids, topk_weights)
    pairs = routed.ids % (1 << SLOT_SHIFT) * layer.topk + (routed.ids >> SLOT_SHIFT)
    aligned, vllm = (pairs, routed.experts, routed.lengths), _fused_moe()
    with mock.patch.object(vllm, "moe_align_block_size", return_value=aligned):
        sizes = (layer.tokens, layer.topk, layer.experts)
        return vllm._prepare_expert_assignment(topk_ids, config, *sizes, None)


def _gemm(layer, config, stage, values, w, w_scale, routes):
    import triton.language as tl

    a, a_scale = moe_workload.quantise(layer, values, w.dtype)
    out = values.new_full((layer.tokens, layer.topk, w.shape[1]), torch.nan)
    _fused_moe().invoke_fused_moe_triton_kernel(
        *(a, w, out, a_scale, w_scale, *routes),
        mul_routed_weight=stage == 2,
        top_k=layer.topk if stage == 1 else 1,
        config=config,
        compute_type=tl.bfloat16,
        use_fp8_w8a8=layer.dtype == "fp8",
        use_int8_w8a8=False,
        use_int8_w8a16=False,
        use_int4_w4a16=False,
        per_channel_quant=layer.scale == "rowwise",
        block_shape=_block_shape(layer),
    )
    return out


@functools.cache
def _applied_folder(export):
    script = f"source ./apply.sh && printenv {VARIABLE}"
    return subprocess.check_output(["bash", "-c", script], cwd=export, text=True).strip()


def _block_shape(layer):
    return [128, 128] if layer.scale == "block" else None


def _fused_moe():
    os.environ["VLLM_NO_USAGE_STATS"] = "1"
    from vllm.model_executor.layers.fused_moe import fused_moe

    return fused_moe
