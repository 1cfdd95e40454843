"""Identifies the AITER kernels that are safe only if the user gives a guarantee about the server.

AITER's table keys omit some properties of a layer. For example, the key of a block-scale GEMM has
no result type, so a row that was tuned for bf16 is also used for an fp16 layer of the same sizes.
AITER's assembly kernels raise an error for that layer. The flag `--bf16-only` is the user's
guarantee that the server has no such layer. `--one-activation` does the same for one-stage MoE
kernels, in the releases of AITER whose lookup ignores a layer's activation.

Without the flag, an export refuses such a kernel. A search skips the kernel too, so that it picks a
winner which the export will accept.
"""

from tuner import settings
from tuner.aiter import formats
from tuner.aiter.install import Install
from tuner.aiter.own_kernels import parse_gemm, parse_moe
from tuner.errors import Reason
from tuner.kernels.candidate import Candidate
from tuner.ops.problem import Problem

BF16_ONLY = Reason(
    "bf16-only",
    "its kernel fails on fp16 output, and AITER's lookup cannot tell fp16 from bf16",
    "pass --bf16-only if your server has no such layer",
)
ONE_ACTIVATION = Reason(
    "one-activation",
    "its kernel runs only this activation, and this AITER's lookup ignores the activation",
    "pass --one-activation if no model of yours has such a layer of the same sizes",
)


def guarantee_for(problem: Problem, install: Install | None) -> Reason | None:
    """Returns the guarantee that some of AITER's kernels for this shape need, if there is one."""
    format = formats.format_of(problem)
    if format and format.bf16_only_generators:
        return BF16_ONLY
    ignores_activation = format and install and install.unmatched_column(format) == "act_type"
    return ONE_ACTIVATION if ignores_activation else None


def is_given(guarantee: Reason) -> bool:
    """Returns whether the user has passed the flag of this guarantee."""
    flags = settings.current()
    return flags.bf16_only if guarantee is BF16_ONLY else flags.one_activation


def why_unsafe(problem: Problem, candidate: Candidate, install: Install | None) -> Reason | None:
    """Returns the guarantee that one of AITER's own kernels needs, unless the user has given it."""
    guarantee = guarantee_for(problem, install)
    if guarantee is None or is_given(guarantee):
        return None
    if guarantee is BF16_ONLY:
        format, kernel = formats.format_of(problem), parse_gemm(candidate.kernel)
        needs_guarantee = format and kernel and kernel.generator in format.bf16_only_generators
    else:
        layer = parse_moe(candidate.kernel)
        needs_guarantee = layer and layer.is_one_stage
    return guarantee if needs_guarantee else None
