"""Defines the ops that can be tuned: GEMM, MoE, attention and norm.

`OPS` maps an op's name, such as `gemm`, to the `Problem` subclass that describes one call of the
op. Each op in `OPS` gets a command, a table and a lookup.
"""

from tuner.ops.attention import Attention
from tuner.ops.gemm import Gemm
from tuner.ops.moe import Moe
from tuner.ops.norm import Norm
from tuner.ops.problem import Problem

OPS: dict[str, type[Problem]] = {
    problem_class.op: problem_class for problem_class in (Gemm, Moe, Attention, Norm)
}
