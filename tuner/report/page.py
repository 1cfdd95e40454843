"""Renders the report as one offline HTML page, which holds its data, its script and Plotly."""

import importlib.resources
from collections.abc import Iterator, Sequence
from typing import Any

import jinja2
import numpy as np
import pandas as pd

from tuner.devices import Device
from tuner.grouping import grouped
from tuner.paths import INSTANCES
from tuner.report import plotly, races
from tuner.report.findings import Findings, Sku
from tuner.report.plotly import GREY, INK, Json, View, axis, escaped, stride
from tuner.shapes.estimate import Estimate
from tuner.shapes.shape import series_words
from tuner.tabletools.timings import geomean
from tuner.values import next_power_of_two

MAX_TABLE_ROWS = 1000

# Beyond these limits a chart gains no detail, and the page gets slow.
MAX_POINTS = 1500
MAX_SERIES = 200
MAX_COLOURS = 10


def render_page(findings: Findings) -> str:
    """Returns the HTML of the report."""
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
        "tiles": races.tile_views(findings.races),
        "spread": races.rank_views(findings.races),
        "skus": _side_by_side(findings.skus),
    }
    script = importlib.resources.files("plotly") / "package_data/plotly.min.js"
    return environment.get_template("page.html.j2").render(
        findings=findings,
        views={name: [view._asdict() for view in each] for name, each in views.items()},
        plotly=script.read_text(encoding="utf-8"),
        most_rows=MAX_TABLE_ROWS,
    )


def _savings(estimates: Sequence[Estimate]) -> Iterator[View]:
    """Yields a view of every model's saving, and then one of where each model's time goes."""
    if not estimates:
        return
    tokens = _size_axis("tokens", max(found.passes.tokens.max() for found in estimates))
    lines = [_line(e.title, e.passes.set_index("tokens").saving) for e in estimates]
    yield View(
        "Saving against the token count", lines, plotly.layout(tokens, _share_axis("time saved"))
    )
    for found in estimates:
        shares = found.layers.groupby(["tokens", "layer"]).time_share.sum().unstack(fill_value=0)
        bars = [
            {
                "name": escaped(layer),
                "x": [*map(str, shares.index)],
                "y": shares[layer].tolist(),
                "type": "bar",
            }
            for layer in shares.sum().sort_values(ascending=False).index
        ]
        axes = axis("tokens") | {"type": "category"}, _share_axis("share of the time")
        yield View(
            f"Time by layer: {found.title}", bars, plotly.layout(*axes) | {"barmode": "stack"}
        )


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
            _trace(kind, same[:: stride(len(same), MAX_POINTS)], "intensity", "tflops") | dots
            for kind, same in points.groupby("kind")
        ]
        data += _roofs(sku.device, points.intensity, {problem.dtype for problem in problems})
        axes = axis("FLOP for each byte", log=True), axis("TFLOP/s", log=True)
        yield View(sku.title, data, plotly.layout(*axes))


def _gains(skus: Sequence[Sku]) -> Iterator[View]:
    for sku in skus:
        points = _labelled(sku.points.dropna(subset="gain"))
        for kind, same in sorted(points.groupby("kind"), key=lambda item: -len(item[1])):
            gain_axis = axis("the default's time / the winner's") | {"ticksuffix": "x"}
            layout = plotly.layout(_axis_of(same), gain_axis, level=1, level_name="the default")
            yield View(f"{sku.title}: {kind}, over the default", _gain_lines(same, "gain"), layout)


def _side_by_side(skus: Sequence[Sku]) -> Iterator[View]:
    """Yields views that compare GPUs: their roofline shares, then each series that they share."""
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
    yield View("Each GPU's own shapes, against its roofline", medians, plotly.layout(*axes))
    by_series = points.groupby(["kind", "sizes"])
    gpus = by_series.gpu.nunique()
    for key in gpus[gpus > 1].nlargest(MAX_SERIES).index:
        same = by_series.get_group(key)
        data = [_trace(gpu, own, "size", "us") for gpu, own in same.groupby("gpu", sort=False)]
        yield View(" ".join(key), data, plotly.layout(_axis_of(same), axis("µs", log=True)))


def _labelled(points: pd.DataFrame) -> pd.DataFrame:
    """Adds the columns `kind` and `sizes`, which describe a row's series, and `bucket`."""
    problems = points.groupby("series").problem.first()
    return points.assign(
        kind=points.series.map(problems.map(lambda problem: series_words(problem, sizes=False))),
        sizes=points.series.map(problems.map(lambda problem: series_words(problem, sizes=True))),
        bucket=points["size"].map(lambda count: next_power_of_two(int(count))),
    )


def _gain_lines(points: pd.DataFrame, column: str) -> list[Json]:
    """Returns a line for each series, and one for their geometric mean if there are several."""
    series = list(points.groupby("sizes", sort=False))
    style: Json = {"line": {"width": 1.3}, "marker": {"size": 5}}
    if len(series) > MAX_COLOURS:
        style = {"line": {"width": 1, "color": GREY}, "opacity": 0.5, "showlegend": False}
    shown = series[:: stride(len(series), MAX_SERIES)]
    lines = [_trace(sizes, line, "size", column) | style for sizes, line in shown]
    mean = _line("geomean", points.groupby("bucket")[column].agg(geomean))
    return lines + [mean | {"line": {"width": 3, "color": INK}}] * (len(series) > 1)


def _roofs(device: Device, intensities: "pd.Series[float]", dtypes: set[str]) -> Iterator[Json]:
    """Yields a roofline for each peak rate that the types have on this device."""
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
    """Returns a line through rows, each of which shows its shape and kernel on hover."""
    described = zip(points["shape"], points.kernel, points.us, strict=True)
    texts = [f"{escaped(s)}<br>{escaped(kernel)}<br>{us:.2f} µs" for s, kernel, us in described]
    return _line(name, points.set_index(x)[y]) | {"text": texts, "hoverinfo": "text"}


def _line(name: object, values: "pd.Series[Any]") -> Json:
    x, y = values.index.tolist(), values.tolist()
    return {"name": escaped(name), "x": x, "y": y, "mode": "lines+markers"}


def _share_axis(title: str) -> Json:
    return axis(title) | {"tickformat": ".1~%", "rangemode": "tozero"}


def _axis_of(points: pd.DataFrame) -> Json:
    return _size_axis(points.problem.iloc[0].axis, points["size"].max())


def _size_axis(name: str, largest: int) -> Json:
    ticks = [2**power for power in range(int(largest).bit_length() + 1)]
    return axis(name) | {"type": "log", "tickvals": ticks, "ticktext": [f"{t:,}" for t in ticks]}
