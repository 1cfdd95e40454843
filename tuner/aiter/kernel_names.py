"""Converts between a CK kernel's name and the fields of its entry in AITER's kernel lists."""

import functools
import re
from collections.abc import Mapping
from typing import Any

from tuner.aiter import formats
from tuner.aiter.formats import Format

Fields = dict[str, Any]
"""A kernel's parameters, under the names that AITER's lists give them."""

WAVES = ("WAVE_MAP_M", "WAVE_MAP_N")
_SCALE = ("ScaleBlockM", "ScaleBlockN", "ScaleBlockK")
_TILE = ("BLOCK_SIZE", "MPerBLOCK", "NPerBLOCK", "KPerBLOCK")
_SHUFFLE = ("CSHUFFLE_MX_PER_WAVE_PERSHUFFLE", "CSHUFFLE_NX_PER_WAVE_PERSHUFFLE")
_TAIL = ("ABLOCK_TRANSFER", "BBLOCK_TRANSFER", "CBLOCK_TRANSFER", "CBLOCK_SPV", _SHUFFLE)
_MOE_FIELDS = (
    *("BLOCK_SIZE", "MPerBlock", "NPerBlock", "KPerBlock"),
    *("MWaves", "NWaves", "GemmPipelineVersion"),
)
_GEMM = re.compile(r"((?:[0-9]{1,5}[x_])+)(intrawave|interwave)_v([1-9])")
_MOE = re.compile(
    r"moe_ck2stages_gemm[12]_{n}x{n}x{n}x{n}_{n}x{n}_[A-Za-z0-9]+_v([1-9])_Nswizzle0_Quant[0-4]"
    r"_MulRoutedWeight[01](?:_[a-z]+[0-9]?)?(?:_[A-Z0-9]+){{3}}".format(n="([0-9]{1,5})")
)

Group = str | tuple[str, ...]
"""The fields behind one part of a name, such as `256x16x64x512`.

It is either one field that holds a list, or several fields that each hold a number.
"""


def gemm_name(format: Format, fields: Mapping[str, Any], *, with_waves: bool) -> str:
    """Returns the name that AITER gives a GEMM kernel. Only some of its lists name the `WAVES`."""
    parts = []
    for group in _groups(format, with_waves):
        numbers = fields[group] if isinstance(group, str) else [fields[name] for name in group]
        parts.append("x".join(map(str, numbers)) if isinstance(numbers, list) else str(numbers))
    scheduler = fields.get("LOOP_SCHED") or fields["PIPELINE_Sched"]
    return "_".join([_prefix(format), *parts, scheduler.lower(), f"v{fields['PIPELINE_VERSION']}"])


@functools.lru_cache(maxsize=4096)
def gemm_fields(format: Format, name: str) -> Fields | None:
    """Returns the fields that a name spells, or None if it is not in AITER's grammar."""
    match = _GEMM.fullmatch(name.removeprefix(f"{_prefix(format)}_"))
    if not match:
        return None
    parts = [list(map(int, part.split("x"))) for part in match[1].strip("_x").split("_")]
    groups = _groups(format, with_waves=len(parts) > len(_groups(format, with_waves=False)))
    fields: Fields = dict.fromkeys(("LOOP_SCHED", "PIPELINE_Sched"), match[2].capitalize())
    fields["PIPELINE_VERSION"] = int(match[3])
    if len(parts) != len(groups):
        return None
    for group, numbers in zip(groups, parts, strict=True):
        if isinstance(group, str):
            fields[group] = numbers
        elif len(group) == len(numbers):
            fields.update(zip(group, numbers, strict=True))
        else:
            return None
    if format is formats.A4W4:
        fields["CBLOCK_SPV"] = fields["CBLOCK_SPV"][0]
    return fields


def moe_fields(name: str) -> Fields | None:
    """Returns the fields of one MoE stage. The rest of its name follows from the layer's types."""
    match = _MOE.fullmatch(name)
    return match and dict(zip(_MOE_FIELDS, map(int, match.groups()), strict=True))


def moe_name(fields: Mapping[str, Any], *, like: str) -> str:
    """Returns the name of a stage with these fields, and the types and the epilogue of `like`."""
    threads, m, n, k, m_waves, n_waves, pipeline = (fields[name] for name in _MOE_FIELDS)
    tiled = re.sub(
        r"(?<=gemm[12]_)[0-9x]+_[0-9x]+", f"{threads}x{m}x{n}x{k}_{m_waves}x{n_waves}", like
    )
    return re.sub(r"_v[1-9]_", f"_v{pipeline}_", tiled)


def _prefix(format: Format) -> str:
    return format.ck_prefix.removesuffix("1x").rstrip("_")


def _groups(format: Format, with_waves: bool) -> list[Group]:
    waves = [WAVES] if with_waves else []
    if format in (formats.ROWWISE, formats.BATCHED, formats.BF16_BATCHED):
        return [_TILE, ("WAVE_TILE_M", "WAVE_TILE_N"), *waves, *_TAIL]
    scale = [_SCALE] if format in (formats.BLOCKSCALE, formats.BLOCKSCALE_PRESHUFFLE) else []
    return [*scale, _TILE, ("AK1", "BK1"), ("MPerXDL", "NPerXDL"), *waves, *_TAIL]
