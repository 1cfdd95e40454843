"""Lists the ways in which AITER's releases differ, and detects them by searching AITER's sources.

`Install.capabilities` holds the result for one AITER on disk. The lookup, the search and the export
read it instead of comparing version numbers.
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
    looks_up_large_token_counts: bool = True
    """MoE's lookup tries token counts up to 131,072. Older releases clamp them to 16..1,024."""
    ignores_activation: bool = True
    """MoE's lookup ignores `act_type`. Of rows that differ only in that column, the first wins."""
    expects_masked_slot: bool = True
    """With expert parallelism, MoE's lookup uses `topk - 1`. It assumes that the server has added
    a dummy expert, the masked slot, to each token."""
    takes_mixed_mx_types: bool = True
    """MoE takes 16-bit or fp8 activations with microscaled weights (one scale per 32 elements)."""
    one_stage_takes_weight_first: bool = True
    """The kernels that run a whole MoE layer can apply routing weights before the activation."""
    asm_takes_block_m_16: bool = True
    """MoE accepts a `block_m` of 16 with an assembly first stage. Older releases make it 32."""
    overrides_ck_on_mx: bool = True
    """On microscaled weights, MoE ignores a row with two CK stages and runs FlyDSL's default."""
    fp4_allocates_result: bool = True
    """The fp4 GEMM allocates its result, and does not take it as an argument."""
    activations: tuple[str, ...] = ("silu", "gelu", "swiglu", "situv2")


class _Marker(NamedTuple):
    """A pattern in one of AITER's files that decides one field of `Capabilities`."""

    file: str
    pattern: str
    if_found: bool
    if_absent: bool | None
    """None means that the pattern's absence proves nothing, as a later release may rename it."""


def _in_old_releases(file: str, pattern: str) -> _Marker:
    """Returns a marker of old code, whose presence shows that the capability is missing."""
    return _Marker(file, pattern, if_found=False, if_absent=True)


_MOE = "fused_moe.py"
_MARKERS = {
    "looks_up_large_token_counts": _in_old_releases(_MOE, r"padded_m = 1024\b"),
    "asm_takes_block_m_16": _in_old_releases(_MOE, r"tmpList = \[32,"),
    "fp4_allocates_result": _in_old_releases("ops/gemm_op_a4w4.py", r"def gemm_a4w4\([^>]*\bout:"),
    "ignores_activation": _Marker(_MOE, "_ACT_TYPE_DISABLED_KEY", if_found=True, if_absent=None),
    "takes_mixed_mx_types": _Marker(_MOE, "gate_mode", if_found=True, if_absent=None),
    "one_stage_takes_weight_first": _Marker(_MOE, "fmoe_g1u1_tkw1", if_found=True, if_absent=None),
    "expects_masked_slot": _Marker(_MOE, r"topk -= ", if_found=True, if_absent=False),
    "overrides_ck_on_mx": _Marker(
        _MOE, '"AITER_FLYDSL_FORCE", "1"', if_found=True, if_absent=False
    ),
}


def read_capabilities(
    source: Callable[[str], str], enums: str, *, keys_by_gfx: bool
) -> Capabilities:
    """Returns the capabilities that an AITER's sources show.

    Args:
        source: Returns the text of a file in the `aiter` package, or "" if the file is missing.
        enums: The text of `aiter_enum.h`, whose enum members include the activations.
        keys_by_gfx: Whether AITER's tables have a `gfx` column.
    """
    is_new_release = keys_by_gfx  # only the old releases lack that column
    detected = {}
    for name, marker in _MARKERS.items():
        text = source(marker.file)
        if re.search(marker.pattern, text):
            detected[name] = marker.if_found
        elif text and marker.if_absent is not None:
            detected[name] = marker.if_absent
        else:  # the sources do not tell, so assume that a new release has every capability
            detected[name] = is_new_release
    members = set(re.findall(r"(\w+) *=", enums.lower()))
    # Our `gelu_tanh` is AITER's `GeluTanh`.
    activations = tuple(name for name in ACTIVATIONS if name.replace("_", "") in members)
    return Capabilities(
        keys_by_gfx=keys_by_gfx, activations=activations or Capabilities.activations, **detected
    )
