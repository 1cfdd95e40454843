"""The report's charts, as Plotly figures. Plotly reads tags in text, so all text is escaped."""

import html
import math
import statistics
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

from tuner.devices import Device
from tuner.grouping import grouped
from tuner.ops.problem import Problem
from tuner.report.findings import Point, Sku
from tuner.search.journal import Spread
from tuner.tabletools.diff import geomean
from tuner.values import next_power_of_two, size

T = TypeVar("T")
Json = dict[str, Any]

# Past these a chart shows no more, and the page only gets slow.
MAX_POINTS = 1500
MAX_CANDIDATES = 150
MAX_SERIES = 200
MAX_COLOURS = 10
GREY, INK = "#9aa3af", "#111827"


class View(NamedTuple):
    label: str
    data: list[Json]
    layout: Json


def rooflines(skus: Sequence[Sku]) -> Iterator[View]:
    for sku in skus:
        points = [point for point in sku.points if point.roofline_share]
        if not (sku.device and points):
            continue
        groups = grouped(points, lambda p: f"{p.row.problem.op} {p.row.problem.dtype}")
        data = [
            _trace(name, _thinned(group, MAX_POINTS), _intensity, _tflops)
            | {"mode": "markers", "marker": {"size": 7, "opacity": 0.7}}
            for name, group in groups.items()
        ]
        data += _roofs(sku.device, points)
        axes = _axis("FLOP for each byte", log=True), _axis("TFLOP/s", log=True)
        yield View(sku.title, data, _layout(*axes))


def gains(skus: Sequence[Sku]) -> Iterator[View]:
    for sku in skus:
        with_gain = (point for point in sku.points if point.gain)
        kinds = grouped(with_gain, lambda p: p.row.problem.kind).values()
        for points in sorted(kinds, key=len, reverse=True):
            series = list(grouped(points, lambda p: p.row.problem.series).values())
            style: Json = {"line": {"width": 1.3}, "marker": {"size": 5}}
            if len(series) > MAX_COLOURS:
                style = {"line": {"width": 1, "color": GREY}, "opacity": 0.5, "showlegend": False}
            data = [
                _trace(_sizes(line[0].row.problem), line, _size, lambda p: p.gain) | style
                for line in _thinned(series, MAX_SERIES)
            ]
            mean = _by_size("geomean", points, lambda ps: geomean(p.gain for p in ps if p.gain))
            data += [mean | {"line": {"width": 3, "color": INK}}] if len(series) > 1 else []
            problem = points[0].row.problem
            gain_axis = _axis("default's time / winner's time") | {"ticksuffix": "x"}
            layout = _layout(_size_axis(problem.axis, points), gain_axis, level=1)
            yield View(f"{sku.title}: {_kind(problem)}", data, layout)


def spreads(races: Sequence[Spread]) -> Iterator[View]:
    """The races with the most candidates come first."""
    for race in sorted(races, key=lambda race: -len(race.times_us)):
        row, times_us = race.outcome.row, race.times_us
        if not (row and times_us):
            continue
        ranked = _thinned(
            list(enumerate(sorted(times_us, key=times_us.__getitem__), 1)), MAX_CANDIDATES
        )
        data = [
            {
                "name": _text(backend),
                "x": [rank for rank, _ in own],
                "y": [round(times_us[candidate], 2) for _, candidate in own],
                "text": [f"{_text(c)}<br>{times_us[c]:.2f} µs" for _, c in own],
                "hoverinfo": "text",
                "mode": "markers",
                "marker": {"size": 10},
            }
            for backend, own in grouped(ranked, lambda item: item[1].backend).items()
        ]
        ranks = _axis("rank") | {"dtick": math.ceil(len(times_us) / 25)}
        layout = _layout(ranks, _axis("µs"), row.number("baseline_us"))
        winner = f"Winner: {_text(row.candidate)}, {_text(row['us'])} µs"
        layout["title"] = {"text": winner, "x": 0, "xref": "paper", "font": {"size": 13}}
        yield View(f"{race.outcome.device.card}: {row.problem}", data, layout)


def side_by_side(skus: Sequence[Sku]) -> Iterator[View]:
    rated = {s.title: [p for p in s.points if p.roofline_share] for s in skus if s.points}
    if len(rated) < 2:
        return

    def median_share(points: list[Point]) -> float:
        return statistics.median(point.roofline_share or 0 for point in points)

    medians = [_by_size(title, points, median_share) for title, points in rated.items()]
    sizes = _size_axis("M or tokens", [point for points in rated.values() for point in points])
    shares = _axis("median share of the roofline") | {"tickformat": ".0%", "rangemode": "tozero"}
    yield View("Each GPU's own shapes, against its roofline", medians, _layout(sizes, shares))
    lines = [
        (sku.title, line)
        for sku in skus
        for line in grouped(sku.points, lambda p: p.row.identity[2:4]).values()
    ]
    by_series = grouped(lines, lambda item: item[1][0].row.identity[2:4]).values()
    shared = sorted((same for same in by_series if len(same) > 1), key=len, reverse=True)
    for same in shared[:MAX_SERIES]:
        points = [point for _, line in same for point in line]
        problem = points[0].row.problem
        data = [_trace(title, line, _size, lambda p: p.time_us) for title, line in same]
        layout = _layout(_size_axis(problem.axis, points), _axis("µs", log=True))
        yield View(f"{_kind(problem)} {_sizes(problem)}", data, layout)


def _roofs(device: Device, points: Sequence[Point]) -> Iterator[Json]:
    left, right = min(map(_intensity, points)) / 2, max(map(_intensity, points)) * 2
    dtypes = sorted({point.row.problem.dtype for point in points})
    peaks = grouped(dtypes, device.flops_per_us)
    for (peak, names), dash in zip(peaks.items(), ("solid", "dash", "dot"), strict=False):
        x = sorted((left, peak / device.bytes_per_us, right))
        yield {
            "name": f"roof for {', '.join(names)}",
            "x": x,
            "y": [min(peak, intensity * device.bytes_per_us) / 1e6 for intensity in x],
            "mode": "lines",
            "line": {"color": INK, "width": 1.3, "dash": dash},
            "hoverinfo": "name+y",
        }


def _trace(
    name: str, points: Sequence[Point], x: Callable[[Point], float], y: Callable[[Point], Any]
) -> Json:
    return {
        "name": _text(name),
        "x": list(map(x, points)),
        "y": list(map(y, points)),
        "text": [
            f"{_text(p.row.problem)}<br>{_text(p.row.candidate)}<br>{p.time_us:.2f} µs"
            for p in points
        ],
        "hoverinfo": "text",
        "mode": "lines+markers",
    }


def _by_size(name: str, points: Iterable[Point], value: Callable[[list[Point]], Any]) -> Json:
    buckets = dict(sorted(grouped(points, lambda p: next_power_of_two(_size(p))).items()))
    y = list(map(value, buckets.values()))
    return {"name": _text(name), "x": list(buckets), "y": y, "mode": "lines+markers"}


def _layout(x: Json, y: Json, level: float | None = None) -> Json:
    """`level` is where the untuned default stands."""
    if not level:
        return {"xaxis": x, "yaxis": y}
    line = {"type": "line", "xref": "paper", "x0": 0, "x1": 1, "y0": level, "y1": level}
    label = {"text": "default", "textposition": "end", "yanchor": "top", "font": {"color": GREY}}
    line |= {"line": {"color": GREY, "dash": "dash", "width": 1.3}, "label": label}
    return {"xaxis": x, "yaxis": y, "shapes": [line]}


def _axis(title: str, *, log: bool = False) -> Json:
    return {"title": {"text": title}} | (
        {"type": "log", "dtick": "D2", "tickformat": ",~r"} if log else {}
    )


def _size_axis(name: str, points: Sequence[Point]) -> Json:
    ticks = [2**power for power in range(max(map(_size, points)).bit_length() + 1)]
    return _axis(name) | {"type": "log", "tickvals": ticks, "ticktext": [f"{t:,}" for t in ticks]}


def _size(point: Point) -> int:
    return point.row.problem.size


def _intensity(point: Point) -> float:
    return point.row.problem.flops / point.row.problem.traffic_bytes


def _tflops(point: Point) -> float:
    return point.row.problem.flops / point.time_us / 1e6


def _sizes(problem: Problem) -> str:
    """`N=4096 K=512`: the sizes that a series has in common."""
    return " ".join(w for w in _words(problem, sizes=True) if not w.startswith(f"{problem.axis}="))


def _kind(problem: Problem) -> str:
    return " ".join(_words(problem, sizes=False))


def _words(problem: Problem, *, sizes: bool) -> list[str]:
    names = {column.name for column in problem.columns() if column.parse is size}
    return [word for word in str(problem).split() if (word.partition("=")[0] in names) == sizes]


def _text(value: object) -> str:
    return html.escape(str(value), quote=False)


def _thinned(items: Sequence[T], most: int) -> Sequence[T]:
    return items[:: math.ceil(len(items) / most)]
