"""An `aiter` package in plain torch, with the names and arguments of the real one's ops.

Like the real one it reads the table that its variable names. A shape with a row there takes the
behaviour that AITER_STAND_IN gives; `RanBench` reports a time that follows from that.
"""

import importlib
import os
import sys

from tests import rig
from tests.tables import samples
from tuner.aiter.backend import base
from tuner.measure.bench import GpuBench
from tuner.measure.trial import Verdict

UNTUNED_US = 20

_OPS = """
import csv, enum, os
import torch
from tuner.ops.layouts import unshuffle_weight

ActivationType = enum.Enum("ActivationType", "Silu Gelu")
QuantType = enum.Enum("QuantType", "No per_Token per_1x128")
found_row = False

def gemm_a8w8(XQ, WQ, x_scale, w_scale, bias=None, dtype=torch.bfloat16, splitK=None):
    global found_row
    table = os.environ.get("AITER_CONFIG_GEMM_A8W8")
    found_row = bool(table) and any(int(r["M"]) == len(XQ) for r in csv.DictReader(open(table)))
    out = (XQ.float() * x_scale) @ (WQ.float() * w_scale).T + (0 if bias is None else bias)
    fault = os.environ.get("AITER_STAND_IN")
    if fault == "exit":
        raise SystemExit("build failed")
    return (out * 0 if found_row and fault == "wrong" else out).to(dtype)

def gemm_a8w8_bpreshuffle(XQ, WQ, x_scale, w_scale, bias=None, dtype=torch.bfloat16):
    return gemm_a8w8(XQ, unshuffle_weight(WQ), x_scale, w_scale, bias, dtype)

def gemm_a8w8_blockscale(XQ, WQ, x_scale, w_scale, dtype=torch.bfloat16):
    w_scale = w_scale.repeat_interleave(128, 0).repeat_interleave(128, 1)
    return gemm_a8w8(XQ, WQ, x_scale.repeat_interleave(128, 1), w_scale, None, dtype)

def gemm_a8w8_blockscale_bpreshuffle(XQ, WQ, x_scale, w_scale, dtype=torch.bfloat16):
    x_scale = x_scale.reshape(-1, len(XQ)).T
    return gemm_a8w8_blockscale(XQ, unshuffle_weight(WQ), x_scale, w_scale, dtype)

def batched_gemm_a8w8_CK(XQ, WQ, x_scale, w_scale, bias=None, dtype=torch.bfloat16):
    return (XQ.float() @ WQ.float().mT * x_scale * w_scale).to(dtype)

def batched_gemm_bf16_CK(XQ, WQ, bias=None, dtype=torch.bfloat16):
    return (XQ.float() @ WQ.float().mT).to(dtype)
"""
_MOE = """
import torch
from aiter import ActivationType, QuantType
from tuner.ops.layouts import unshuffle_weight

def fused_moe(hidden_states, w1, w2, topk_weight, topk_ids, expert_mask=None,
              activation=ActivationType.Silu, quant_type=QuantType.No, doweight_stage1=False,
              w1_scale=None, w2_scale=None):
    assert quant_type is QuantType.No
    act = getattr(torch.nn.functional, activation.name.lower())
    here = range(len(w1)) if expert_mask is None else expert_mask.nonzero().flatten().tolist()
    out = 0
    for expert, first, second in zip(here, unshuffle_weight(w1), unshuffle_weight(w2), strict=True):
        gate, up = (hidden_states.float() @ first.float().T).chunk(2, -1)
        weight = (topk_weight * (topk_ids == expert)).sum(1, keepdim=True)
        out = out + weight * (act(gate) * up) @ second.float().T
    return out.to(hidden_states.dtype)
"""


def install(root, monkeypatch, *, with_lists=False):
    """Makes it importable. The caller must `forget` it afterwards."""
    root = samples.release(root) if with_lists else root.resolve()
    (root / "aiter/jit").mkdir(parents=True, exist_ok=True)
    (root / "aiter/jit/core.py").touch()
    (root / "aiter/__init__.py").write_text(_OPS)
    (root / "aiter/fused_moe.py").write_text(_MOE)
    monkeypatch.syspath_prepend(root)
    monkeypatch.setenv("AITER_CONFIG_GEMM_A8W8", "")
    forget()
    return root


def forget():
    base.is_installed.cache_clear()
    for name in ("aiter", "aiter.fused_moe"):
        sys.modules.pop(name, None)


class RanBench(GpuBench):
    """Checks for real, on the CPU, whose times would mean nothing."""

    def __init__(self):
        super().__init__(rig.CpuGpu(0, with_hip=False))
        self.card = self._gpu.card

    def sample(self, trial, count):
        status = super().sample(trial, 1).status
        is_tuned = importlib.import_module("aiter").found_row
        time_us = float(os.environ["AITER_STAND_IN"]) if is_tuned else UNTUNED_US
        return Verdict(status, samples_us=(time_us,) * count)
