"""Reads from a recipe's source what decides the cost of compiling it."""

import re

_TILE = re.compile(
    r"(\d+), (?:1, 128, 128, )?(\d+), (\d+), (\d+),\s+\d+, \d+,\s+(\d+), \d+, (\d+), (\d+)"
)


def kind_of(recipe):
    """Returns "gemm", "moe" or, for the small kernels that sort and quantise, "glue"."""
    if not _TILE.search(recipe.body):
        return "glue"
    return "moe" if "DeviceMoe" in recipe.body else "gemm"


def sizes_of(batch):
    """Returns what a file's cost is linear in: 1, its kernels, and new and repeated elements.

    A kernel's elements are repeated if an earlier kernel in the file has the same tile, since the
    two then share most of their templates.
    """
    tiles = (_TILE.search(recipe.body) for recipe in batch)
    distinct = {t.groups(): elements_of(r) for t, r in zip(tiles, batch, strict=True) if t}
    new = sum(distinct.values())
    return [1, len(batch), new, sum(map(elements_of, batch)) - new]


def elements_of(recipe):
    """Returns how many values a thread moves in one K step. CK instantiates templates for each."""
    if not (tile := _TILE.search(recipe.body)):
        return 0
    threads, block_m, block_n, block_k, xdl, m_repeat, n_repeat = map(int, tile.groups())
    loaded = (block_m + block_n) * block_k // threads
    operands = (m_repeat + n_repeat + 2 * m_repeat * n_repeat) * block_k * xdl // 64
    return loaded + operands
