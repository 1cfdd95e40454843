"""Converts between a CK kernel's name and the fields of its entry in AITER's kernel lists.

AITER joins a kernel's template parameters into its name, in groups that `_` separates:

    a8w8_rowwise_256x16x64x512_16x16_1x1_32x8x1_32x8x1_1x16x1x16_4x4x1_1x1_intrawave_v3

Here the first group is `BLOCK_SIZE`, `MPerBLOCK`, `NPerBLOCK` and `KPerBLOCK`. The export parses
a name to add the kernel to AITER's list, and `tune check` builds names to check a row's `kernelId`.
"""

import functools
import re
from collections.abc import Mapping
from typing import Any

from tuner.aiter import formats
from tuner.aiter.formats import Format

Fields = dict[str, Any]
"""A kernel's parameters, under the names that AITER's lists give them."""

REPEATS = ("WAVE_MAP_M", "WAVE_MAP_N")
"""The fields for CK's MXdlPerWave and NXdlPerWave. Only some lists put them in a kernel's name."""
_SCALE = ("ScaleBlockM", "ScaleBlockN", "ScaleBlockK")
_TILE = ("BLOCK_SIZE", "MPerBLOCK", "NPerBLOCK", "KPerBLOCK")
_SHUFFLE = ("CSHUFFLE_MX_PER_WAVE_PERSHUFFLE", "CSHUFFLE_NX_PER_WAVE_PERSHUFFLE")
_TAIL = ("ABLOCK_TRANSFER", "BBLOCK_TRANSFER", "CBLOCK_TRANSFER", "CBLOCK_SPV", _SHUFFLE)
_MOE_FIELDS = (
    *("BLOCK_SIZE", "MPerBlock", "NPerBlock", "KPerBlock"),
    *("MWaves", "NWaves", "GemmPipelineVersion"),
)
# This matches a GEMM's name after its prefix: the groups, the scheduler and the pipeline version.
_GEMM_NAME = re.compile(r"((?:[0-9]{1,5}[x_])+)(intrawave|interwave)_v([1-9])")
# This captures the `_MOE_FIELDS`, in order. `{n}` stands for one number.
_MOE_NAME = re.compile(
    r"moe_ck2stages_gemm[12]_{n}x{n}x{n}x{n}_{n}x{n}_[A-Za-z0-9]+_v([1-9])_Nswizzle0_Quant[0-4]"
    r"_MulRoutedWeight[01](?:_[a-z]+[0-9]?)?(?:_[A-Z0-9]+){{3}}".format(n="([0-9]{1,5})")
)

Group = str | tuple[str, ...]
"""The field or fields that hold the numbers in one group of a name.

The single field `"ABLOCK_TRANSFER"` holds all of `32x8x1`, as a list. In the tuple
`("WAVE_TILE_M", "WAVE_TILE_N")`, each field holds one number of `16x16`.
"""


def gemm_name(format: Format, fields: Mapping[str, Any], *, with_repeats: bool) -> str:
    """Returns the name that AITER gives a GEMM kernel, with or without the `REPEATS` group."""
    parts = []
    for group in _groups(format, with_repeats):
        value = fields[group] if isinstance(group, str) else [fields[name] for name in group]
        numbers = value if isinstance(value, list) else [value]
        parts.append("x".join(map(str, numbers)))
    scheduler = fields.get("LOOP_SCHED") or fields["PIPELINE_Sched"]
    return "_".join([_prefix(format), *parts, scheduler.lower(), f"v{fields['PIPELINE_VERSION']}"])


@functools.lru_cache(maxsize=4096)
def gemm_fields(format: Format, name: str) -> Fields | None:
    """Returns the fields in a GEMM kernel's name, or None if AITER names no kernel that way."""
    prefix = f"{_prefix(format)}_"
    match = _GEMM_NAME.fullmatch(name.removeprefix(prefix))
    if not match or not name.startswith(prefix):
        return None
    groups_text, scheduler, pipeline_version = match.groups()
    parts = []
    for part in groups_text.strip("_x").split("_"):
        parts.append([int(number) for number in part.split("x")])
    has_repeats = len(parts) > len(_groups(format, with_repeats=False))
    groups = _groups(format, with_repeats=has_repeats)
    if len(parts) != len(groups):
        return None
    # AITER's lists have two names for the scheduler's field.
    fields: Fields = dict.fromkeys(("LOOP_SCHED", "PIPELINE_Sched"), scheduler.capitalize())
    fields["PIPELINE_VERSION"] = int(pipeline_version)
    for group, numbers in zip(groups, parts, strict=True):
        if isinstance(group, str):
            fields[group] = numbers
        elif len(group) == len(numbers):
            fields.update(zip(group, numbers, strict=True))
        else:
            return None
    if format is formats.A4W4:  # its list has one number in this field, where others have a list
        fields["CBLOCK_SPV"] = fields["CBLOCK_SPV"][0]
    return fields


def moe_fields(name: str) -> Fields | None:
    """Returns the tile, waves and pipeline in a CK MoE stage's name, or None for any other name.

    The other parts of the name are not fields, because they follow from the layer's types.
    """
    match = _MOE_NAME.fullmatch(name)
    if not match:
        return None
    return dict(zip(_MOE_FIELDS, map(int, match.groups()), strict=True))


def moe_name(fields: Mapping[str, Any], *, like: str) -> str:
    """Returns the stage name `like`, with its tile, waves and pipeline replaced by `fields`."""
    threads, m, n, k, m_waves, n_waves, pipeline = (fields[name] for name in _MOE_FIELDS)
    tile_and_waves = f"{threads}x{m}x{n}x{k}_{m_waves}x{n_waves}"
    with_tile = re.sub(r"(?<=gemm[12]_)[0-9x]+_[0-9x]+", tile_and_waves, like)
    return re.sub(r"_v[1-9]_", f"_v{pipeline}_", with_tile)


def _prefix(format: Format) -> str:
    """Returns the words before a name's first group of numbers.

    For `a8w8_blockscale_1x128x128_...` they are `a8w8_blockscale`. The table's `ck_prefix` is
    longer there, because it ends in `1x`.
    """
    return format.ck_prefix.removesuffix("1x").rstrip("_")


def _groups(format: Format, with_repeats: bool) -> list[Group]:
    """Returns the groups in the names of a table's CK kernels, in order."""
    waves = [REPEATS] if with_repeats else []
    if format in (formats.ROWWISE, formats.BATCHED, formats.BF16_BATCHED):
        return [_TILE, ("WAVE_TILE_M", "WAVE_TILE_N"), *waves, *_TAIL]
    scale = [_SCALE] if format in (formats.BLOCKSCALE, formats.BLOCKSCALE_PRESHUFFLE) else []
    return [*scale, _TILE, ("AK1", "BK1"), ("MPerXDL", "NPerXDL"), *waves, *_TAIL]
