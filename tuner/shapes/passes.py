"""A workload's shapes, sorted into forward passes by their token counts."""

import bisect
from collections.abc import Sequence
from dataclasses import replace

from tuner.grouping import grouped
from tuner.shapes.shape import EXPANDED, FIRST_GPU, MAX_SEQUENCES, Shape
from tuner.values import next_power_of_two


def is_counted(shape: Shape) -> bool:
    """False for a shape that only takes another's place, in a short prefill or on the first GPU.

    A batch of up to `MAX_SEQUENCES` tokens is taken to be decoding, one token for each sequence.
    """
    is_short_prefill = shape.layer == EXPANDED and shape.problem.size <= MAX_SEQUENCES
    return not (is_short_prefill or shape.layer.endswith(FIRST_GPU))


def passes(shapes: Sequence[Shape], *, is_bucketed: bool) -> dict[int, list[Shape]]:
    """The shapes that run at each token count, the smallest count first.

    Args:
        shapes: Those of one workload.
        is_bucketed: A shape also stands for the smaller sizes down to the last power of two, as
            in a list: its MoE layer at 64 tokens belongs with its GEMMs at 48.
    """
    by_size = grouped(sorted(shapes, key=_size), _size)
    if is_bucketed:
        by_series = grouped(sorted(shapes, key=_size), lambda s: (s.problem.op, s.problem.series))
        by_size = {
            tokens: [shape for series in by_series.values() for shape in _at(series, tokens)]
            for tokens in by_size
        }
    counted = {tokens: list(filter(is_counted, same)) for tokens, same in by_size.items()}
    return {tokens: same for tokens, same in counted.items() if same}


def _at(series: list[Shape], tokens: int) -> list[Shape]:
    place = bisect.bisect_left(series, tokens, key=_size)
    return [
        shape if _size(shape) == tokens else _resized(shape, tokens)
        for shape in series[place : place + 1]
        if _size(shape) <= next_power_of_two(tokens)
    ]


def _resized(shape: Shape, tokens: int) -> Shape:
    return replace(shape, problem=shape.problem.resized(tokens), profiled_us=None)


def _size(shape: Shape) -> int:
    return shape.problem.size
