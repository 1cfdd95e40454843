"""Lists the ways in which AITER's releases differ, and detects them by searching AITER's sources.

`Install.can` holds the result for one AITER on disk. The lookup, the search and the export read it
instead of comparing version numbers.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from tuner.ops.moe import ACTIVATIONS


@dataclass(frozen=True, kw_only=True)
class Capabilities:
    """Describes how one AITER release behaves. The defaults are those of August 2026."""

    keys_by_gfx: bool = True
    """Tables are keyed by gfx as well as cu_num."""
    has_token_tiers: bool = True
    """MoE's lookup tries token counts up to 131,072. Older releases clamp them to 16..1,024."""
    ignores_activation: bool = True
    """MoE's lookup ignores `act_type`. Of rows that differ only in that column, the first wins."""
    drops_masked_slot: bool = True
    """With expert parallelism, MoE assumes that the last of the `topk` ids is a masked expert."""
    mixes_types: bool = True
    """MoE takes 16-bit or fp8 activations with microscaled weights (one scale per 32 elements)."""
    weights_first_in_one_stage: bool = True
    """The kernels that run a whole MoE layer can apply routing weights before the activation."""
    sorts_by_16_for_assembly: bool = True
    """MoE accepts a `block_m` of 16 with an assembly first stage. Older releases make it 32."""
    overrides_ck_on_mx: bool = True
    """On microscaled weights, MoE ignores a row with two CK stages and runs FlyDSL's default."""
    fp4_allocates: bool = True
    """The fp4 GEMM allocates its result, and does not take it as an argument."""
    activations: tuple[str, ...] = ("silu", "gelu", "swiglu", "situv2")


class _Sign(NamedTuple):
    """A pattern in one of AITER's files that decides one field of `Capabilities`."""

    file: str
    pattern: str
    if_found: bool
    """The field's value if the file has the pattern."""
    if_absent: bool | None
    """The field's value if the file lacks the pattern. None means the value of `keys_by_gfx`."""


# For example, a `fused_moe.py` that contains `gate_mode` shows that `mixes_types` is true. A file
# without that word may be old, or may be from a later release that renamed it. Such a sign has an
# `if_absent` of None, so that `keys_by_gfx` decides: it is true for new releases only.
_SIGNS = {
    "has_token_tiers": _Sign("fused_moe.py", r"padded_m = 1024\b", False, True),
    "sorts_by_16_for_assembly": _Sign("fused_moe.py", r"tmpList = \[32,", False, True),
    "fp4_allocates": _Sign("ops/gemm_op_a4w4.py", r"def gemm_a4w4\([^>]*\bout:", False, True),
    "ignores_activation": _Sign("fused_moe.py", "_ACT_TYPE_DISABLED_KEY", True, None),
    "mixes_types": _Sign("fused_moe.py", "gate_mode", True, None),
    "weights_first_in_one_stage": _Sign("fused_moe.py", "fmoe_g1u1_tkw1", True, None),
    "drops_masked_slot": _Sign("fused_moe.py", r"topk -= ", True, False),
    "overrides_ck_on_mx": _Sign("fused_moe.py", '"AITER_FLYDSL_FORCE", "1"', True, False),
}


def read_capabilities(
    source: Callable[[str], str], enums: str, *, keys_by_gfx: bool
) -> Capabilities:
    """Returns the capabilities that an AITER's sources show.

    Args:
        source: Returns the text of a file in the `aiter` package, or "" if the file is missing.
        enums: The text of `aiter_enum.h`, whose enum members include the activations.
        keys_by_gfx: Whether AITER's tables have a `gfx` column, which marks a new release. A
            capability takes this value when the file with its pattern is missing.
    """
    detected = {}
    for name, sign in _SIGNS.items():
        text = source(sign.file)
        if re.search(sign.pattern, text):
            detected[name] = sign.if_found
        elif text and sign.if_absent is not None:
            detected[name] = sign.if_absent
        else:
            detected[name] = keys_by_gfx
    members = set(re.findall(r"(\w+) *=", enums.lower()))
    # Our `gelu_tanh` is AITER's `GeluTanh`.
    activations = tuple(name for name in ACTIVATIONS if name.replace("_", "") in members)
    return Capabilities(
        keys_by_gfx=keys_by_gfx, activations=activations or Capabilities.activations, **detected
    )
