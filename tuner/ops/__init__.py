"""Defines the ops that can be tuned. Each op in `OPS` gets a command, a table and a lookup."""

from tuner.ops.attention import Attention
from tuner.ops.gemm import Gemm
from tuner.ops.moe import Moe
from tuner.ops.norm import Norm
from tuner.ops.problem import Problem

OPS: dict[str, type[Problem]] = {kind.op: kind for kind in (Gemm, Moe, Attention, Norm)}
