"""Lists how AITER's releases differ, and detects each difference in the sources."""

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
    """MoE's lookup does not clamp the token count to the range from 16 to 1,024."""
    ignores_activation: bool = True
    """MoE takes a layer's first row, whatever its activation."""
    drops_masked_slot: bool = True
    """With expert parallelism, MoE assumes that the last of the `topk` ids is a masked expert."""
    mixes_types: bool = True
    """MoE multiplies 16-bit and fp8 activations with weights that have a scale for each 32."""
    weights_first_in_one_stage: bool = True
    """One-stage MoE can apply the routing weights before the activation."""
    sorts_by_16_for_assembly: bool = True
    """MoE accepts a `block_m` of 16 with an assembly first stage. Older releases make it 32."""
    overrides_ck_on_mx: bool = True
    """Microscaled MoE runs FlyDSL's default where a row names two CK stages."""
    fp4_allocates: bool = True
    """The fp4 GEMM allocates its result, and does not take it as an argument."""
    activations: tuple[str, ...] = ("silu", "gelu", "swiglu", "situv2")


class _Sign(NamedTuple):
    """A pattern in one of AITER's files that settles one field of `Capabilities`."""

    file: str
    pattern: str
    shows: bool
    """The field's value if the pattern is found."""
    otherwise: bool | None
    """The value if it is not found. None means true if the tables have a `gfx` column."""


# A later release may rename anything, so a missing name never shows that a release is old.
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
        source: Returns the text of a file in the package, or nothing if it is missing.
        enums: The text of `aiter_enum.h`.
        keys_by_gfx: Whether its tables have a `gfx` column. A capability takes this value when the
            file that would show it is missing.
    """
    shown = {}
    for name, sign in _SIGNS.items():
        text = source(sign.file)
        if re.search(sign.pattern, text):
            shown[name] = sign.shows
        else:
            shown[name] = sign.otherwise if text and sign.otherwise is not None else keys_by_gfx
    members = set(re.findall(r"(\w+) *=", enums.lower()))
    activations = tuple(name for name in ACTIVATIONS if name.replace("_", "") in members)
    return Capabilities(
        keys_by_gfx=keys_by_gfx, activations=activations or Capabilities.activations, **shown
    )
