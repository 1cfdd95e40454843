"""One HTML page that holds its data, its script and Plotly, and asks the network for nothing.

Plotly reads tags in text, so all text in a chart is escaped.
"""

import html
import importlib.resources
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jinja2
import numpy as np
import pandas as pd

from tuner.devices import Device
from tuner.grouping import grouped
from tuner.paths import INSTANCES
from tuner.report.findings import Findings, Sku
from tuner.search.journal import Spread
from tuner.shapes.estimate import Estimate
from tuner.shapes.shape import series_words
from tuner.tabletools.timings import geomean
from tuner.values import next_power_of_two

MAX_TABLE_ROWS = 1000


Json = dict[str, Any]

# Past these a chart shows no more, and the page only gets slow.
MAX_POINTS = 1500
MAX_CANDIDATES = 150
MAX_SERIES = 200
MAX_COLOURS = 10
GREY, INK = "#9aa3af", "#111827"


def render_page(findings: Findings) -> str:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(INSTANCES / "report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    views = {
        "savings": _savings(findings.estimates),
        "roofline": _rooflines(findings.skus),
        "gain": _gains(findings.skus),
        "spread": _spreads(findings.spreads),
        "skus": _side_by_side(findings.skus),
    }
    plotly = importlib.resources.files("plotly") / "package_data/plotly.min.js"
    return environment.get_template("page.html.j2").render(
        findings=findings,
        views={name: [view._asdict() for view in each] for name, each in views.items()},
        plotly=plotly.read_text(encoding="utf-8"),
        most_rows=MAX_TABLE_ROWS,
    )


class View(NamedTuple):
    label: str
    data: list[Json]
    layout: Json


def _savings(estimates: Sequence[Estimate]) -> Iterator[View]:
    """Every model's saving, and then where each one's time goes."""
    if not estimates:
        return
    tokens = _size_axis("tokens", max(found.passes.tokens.max() for found in estimates))
    lines = [_line(e.title, e.passes.set_index("tokens").saving) for e in estimates]
    yield View("Saving against the token count", lines, _layout(tokens, _share_axis("time saved")))
    for found in estimates:
        shares = found.layers.groupby(["tokens", "layer"]).time_share.sum().unstack(fill_value=0)
        bars = [
            {
                "name": _text(layer),
                "x": [*map(str, shares.index)],
                "y": shares[layer].tolist(),
                "type": "bar",
            }
            for layer in shares.sum().sort_values(ascending=False).index
        ]
        axes = _axis("tokens") | {"type": "category"}, _share_axis("share of the time")
        yield View(f"Time by layer: {found.title}", bars, _layout(*axes) | {"barmode": "stack"})


def _rooflines(skus: Sequence[Sku]) -> Iterator[View]:
    for sku in skus:
        points = sku.points.dropna(subset="roofline_share")
        if not (sku.device and len(points)):
            continue
        problems = points.problem
        flops = problems.map(lambda problem: problem.flops)
        points = points.assign(
            kind=problems.map(lambda problem: f"{problem.op} {problem.dtype}"),
            intensity=flops / problems.map(lambda problem: problem.traffic_bytes),
            tflops=flops / points.us / 1e6,
        )
        dots = {"mode": "markers", "marker": {"size": 7, "opacity": 0.7}}
        data = [
            _trace(kind, same[:: _stride(len(same), MAX_POINTS)], "intensity", "tflops") | dots
            for kind, same in points.groupby("kind")
        ]
        data += _roofs(sku.device, points.intensity, {problem.dtype for problem in problems})
        axes = _axis("FLOP for each byte", log=True), _axis("TFLOP/s", log=True)
        yield View(sku.title, data, _layout(*axes))


def _gains(skus: Sequence[Sku]) -> Iterator[View]:
    for sku in skus:
        points = _labelled(sku.points.dropna(subset="gain"))
        for kind, same in sorted(points.groupby("kind"), key=lambda item: -len(item[1])):
            gain_axis = _axis("the default's time / the winner's") | {"ticksuffix": "x"}
            layout = _layout(_axis_of(same), gain_axis, level=1, level_name="the default")
            yield View(f"{sku.title}: {kind}, over the default", _gain_lines(same, "gain"), layout)


def _spreads(races: Sequence[Spread]) -> Iterator[View]:
    """The races with the most candidates come first."""
    for race in sorted(races, key=lambda race: -len(race.times_us)):
        row, times_us = race.outcome.row, race.times_us
        if not (row and times_us):
            continue
        ranked = list(enumerate(sorted(times_us, key=times_us.__getitem__), 1))
        ranked = ranked[:: _stride(len(ranked), MAX_CANDIDATES)]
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
        ranks = _axis("rank") | {"dtick": _stride(len(times_us), 25)}
        layout = _layout(ranks, _axis("µs"), row.number("baseline_us"), "the default")
        winner = f"Winner, {_text(row['us'])} µs: {_text(row.candidate)}"
        layout["title"] = {"text": winner, "x": 0, "xref": "paper", "font": {"size": 13}}
        yield View(f"{race.outcome.device.card}: {row.problem}", data, layout)


def _side_by_side(skus: Sequence[Sku]) -> Iterator[View]:
    timed = [_labelled(sku.points).assign(gpu=sku.title) for sku in skus if len(sku.points)]
    if len(timed) < 2:
        return
    points = pd.concat(timed, ignore_index=True)
    medians = [
        _line(gpu, own.groupby("bucket").roofline_share.median())
        for gpu, own in points.dropna(subset="roofline_share").groupby("gpu", sort=False)
    ]
    axes = (
        _size_axis("M or tokens", points["size"].max()),
        _share_axis("median share of the roofline"),
    )
    yield View("Each GPU's own shapes, against its roofline", medians, _layout(*axes))
    by_series = points.groupby(["kind", "sizes"])
    gpus = by_series.gpu.nunique()
    for key in gpus[gpus > 1].nlargest(MAX_SERIES).index:
        same = by_series.get_group(key)
        data = [_trace(gpu, own, "size", "us") for gpu, own in same.groupby("gpu", sort=False)]
        yield View(" ".join(key), data, _layout(_axis_of(same), _axis("µs", log=True)))


def _labelled(points: pd.DataFrame) -> pd.DataFrame:
    """With each series in words, as its `kind` and its fixed `sizes`, and each size's `bucket`."""
    problems = points.groupby("series").problem.first()
    return points.assign(
        kind=points.series.map(problems.map(lambda problem: series_words(problem, sizes=False))),
        sizes=points.series.map(problems.map(lambda problem: series_words(problem, sizes=True))),
        bucket=points["size"].map(lambda count: next_power_of_two(int(count))),
    )


def _gain_lines(points: pd.DataFrame, column: str) -> list[Json]:
    series = list(points.groupby("sizes", sort=False))
    style: Json = {"line": {"width": 1.3}, "marker": {"size": 5}}
    if len(series) > MAX_COLOURS:
        style = {"line": {"width": 1, "color": GREY}, "opacity": 0.5, "showlegend": False}
    shown = series[:: _stride(len(series), MAX_SERIES)]
    lines = [_trace(sizes, line, "size", column) | style for sizes, line in shown]
    mean = _line("geomean", points.groupby("bucket")[column].agg(geomean))
    return lines + [mean | {"line": {"width": 3, "color": INK}}] * (len(series) > 1)


def _roofs(device: Device, intensities: "pd.Series[float]", dtypes: set[str]) -> Iterator[Json]:
    peaks = grouped(sorted(dtypes), device.flops_per_us)
    for (peak, names), dash in zip(peaks.items(), ("solid", "dash", "dot"), strict=False):
        x = np.sort([intensities.min() / 2, peak / device.bytes_per_us, intensities.max() * 2])
        yield {
            "name": f"roof for {', '.join(names)}",
            "x": x.tolist(),
            "y": (np.minimum(peak, x * device.bytes_per_us) / 1e6).tolist(),
            "mode": "lines",
            "line": {"color": INK, "width": 1.3, "dash": dash},
            "hoverinfo": "name+y",
        }


def _trace(name: object, points: pd.DataFrame, x: str, y: str) -> Json:
    """A line through rows, each of which names its shape and kernel under the pointer."""
    described = zip(points["shape"], points.kernel, points.us, strict=True)
    texts = [f"{_text(s)}<br>{_text(kernel)}<br>{us:.2f} µs" for s, kernel, us in described]
    return _line(name, points.set_index(x)[y]) | {"text": texts, "hoverinfo": "text"}


def _line(name: object, values: "pd.Series[Any]") -> Json:
    x, y = values.index.tolist(), values.tolist()
    return {"name": _text(name), "x": x, "y": y, "mode": "lines+markers"}


def _layout(x: Json, y: Json, level: float | None = None, level_name: str = "") -> Json:
    """`level` is where a rival stands."""
    if not level:
        return {"xaxis": x, "yaxis": y}
    line = {"type": "line", "xref": "paper", "x0": 0, "x1": 1, "y0": level, "y1": level}
    label = {"text": level_name, "textposition": "end", "yanchor": "top", "font": {"color": GREY}}
    line |= {"line": {"color": GREY, "dash": "dash", "width": 1.3}, "label": label}
    return {"xaxis": x, "yaxis": y, "shapes": [line]}


def _axis(title: str, *, log: bool = False) -> Json:
    return {"title": {"text": title}} | (
        {"type": "log", "dtick": "D2", "tickformat": ",~r"} if log else {}
    )


def _share_axis(title: str) -> Json:
    return _axis(title) | {"tickformat": ".1~%", "rangemode": "tozero"}


def _axis_of(points: pd.DataFrame) -> Json:
    return _size_axis(points.problem.iloc[0].axis, points["size"].max())


def _size_axis(name: str, largest: int) -> Json:
    ticks = [2**power for power in range(int(largest).bit_length() + 1)]
    return _axis(name) | {"type": "log", "tickvals": ticks, "ticktext": [f"{t:,}" for t in ticks]}


def _text(value: object) -> str:
    return html.escape(str(value), quote=False)


def _stride(count: int, most: int) -> int:
    return max(1, math.ceil(count / most))
