"""Renders the report as one offline HTML page, which holds its data, its script and Plotly.

Each chart of the page has a menu of `View`s, and this module builds most of them. A view is made of
*traces*, Plotly's word for one line or one set of dots or bars.

Most data comes from `CardRows`s. A `CardRows` is one card's table for one consumer, and its
`points` is a frame of the timed rows. There, `gain` is the default kernel's time divided by the
row's, and `roofline_share` is the roofline's time divided by the row's.
"""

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
from tuner.report.findings import CardRows, ReportContent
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


def render_page(findings: ReportContent) -> str:
    """Returns the HTML of the report."""
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(INSTANCES / "report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    views = {
        "savings": _saving_views(findings.estimates),
        "roofline": _roofline_views(findings.skus),
        "gain": _gain_views(findings.skus),
        "tiles": races.tile_views(findings.races),
        "spread": races.rank_views(findings.races),
        "skus": _gpu_comparison_views(findings.skus),
    }
    script = importlib.resources.files("plotly") / "package_data/plotly.min.js"
    views_as_json = {}
    for chart, chart_views in views.items():
        views_as_json[chart] = [view._asdict() for view in chart_views]
    return environment.get_template("page.html.j2").render(
        findings=findings,
        views=views_as_json,
        plotly=script.read_text(encoding="utf-8"),
        most_rows=MAX_TABLE_ROWS,
    )


def _saving_views(estimates: Sequence[Estimate]) -> Iterator[View]:
    """Yields a view of every model's saving, and then one of where each model's time goes."""
    if not estimates:
        return
    most_tokens = max(estimate.passes.tokens.max() for estimate in estimates)
    lines = [
        _line_trace(estimate.title, estimate.passes.set_index("tokens").saving)
        for estimate in estimates
    ]
    layout = plotly.layout(_size_axis("tokens", most_tokens), _share_axis("time saved"))
    yield View("Saving against the token count", lines, layout)
    for estimate in estimates:
        yield _time_by_layer_view(estimate)


def _time_by_layer_view(estimate: Estimate) -> View:
    """Returns a stacked bar for each token count, which splits the model's time by layer."""
    # `shares` has a row for each token count and a column for each layer.
    shares = estimate.layers.groupby(["tokens", "layer"]).time_share.sum().unstack(fill_value=0)
    largest_first = shares.sum().sort_values(ascending=False).index
    token_counts = [str(tokens) for tokens in shares.index]
    bars = [
        {"name": escaped(layer), "x": token_counts, "y": shares[layer].tolist(), "type": "bar"}
        for layer in largest_first
    ]
    layout = plotly.layout(axis("tokens") | {"type": "category"}, _share_axis("share of the time"))
    return View(f"Time by layer: {estimate.title}", bars, layout | {"barmode": "stack"})


def _roofline_views(skus: Sequence[CardRows]) -> Iterator[View]:
    """Yields a roofline chart for each card, with a dot for each row, coloured by op and type."""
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
        data = []
        for kind, rows in points.groupby("kind"):
            sample = rows[:: stride(len(rows), MAX_POINTS)]
            data.append(_rows_trace(kind, sample, x="intensity", y="tflops") | dots)
        data += _roof_traces(sku.device, points.intensity, {problem.dtype for problem in problems})
        axes = axis("FLOP for each byte", log=True), axis("TFLOP/s", log=True)
        yield View(sku.title, data, plotly.layout(*axes))


def _gain_views(skus: Sequence[CardRows]) -> Iterator[View]:
    """Yields the speed-up over the default kernel against size, for each card, op and type."""
    for sku in skus:
        points = _with_series_labels(sku.points.dropna(subset="gain"))
        # Each group is a pair of a kind and its rows. The kind with the most rows comes first.
        largest_first = sorted(points.groupby("kind"), key=lambda group: -len(group[1]))
        for kind, rows in largest_first:
            gain_axis = axis("the default's time / the winner's") | {"ticksuffix": "x"}
            layout = plotly.layout(
                _size_axis_of(rows), gain_axis, level=1, level_name="the default"
            )
            yield View(f"{sku.title}: {kind}, over the default", _gain_lines(rows), layout)


def _gpu_comparison_views(skus: Sequence[CardRows]) -> Iterator[View]:
    """Yields views that compare GPUs: their roofline shares, then each series that they share."""
    timed = [
        _with_series_labels(sku.points).assign(gpu=sku.title) for sku in skus if len(sku.points)
    ]
    if len(timed) < 2:
        return
    points = pd.concat(timed, ignore_index=True)
    # The first view has a line for each GPU: its median roofline share in each bucket of sizes.
    medians = [
        _line_trace(gpu, gpu_rows.groupby("bucket").roofline_share.median())
        for gpu, gpu_rows in points.dropna(subset="roofline_share").groupby("gpu", sort=False)
    ]
    axes = (
        _size_axis("M or tokens", points["size"].max()),
        _share_axis("median share of the roofline"),
    )
    yield View("Each GPU's own shapes, against its roofline", medians, plotly.layout(*axes))
    # Then each series that several GPUs have gets a view of its times. The series that the most
    # GPUs have come first.
    by_series = points.groupby(["kind", "sizes"])
    gpu_counts = by_series.gpu.nunique()
    shared_series = gpu_counts[gpu_counts > 1].nlargest(MAX_SERIES).index
    for kind_and_sizes in shared_series:
        rows = by_series.get_group(kind_and_sizes)
        by_gpu = rows.groupby("gpu", sort=False)
        data = [_rows_trace(gpu, gpu_rows, x="size", y="us") for gpu, gpu_rows in by_gpu]
        layout = plotly.layout(_size_axis_of(rows), axis("µs", log=True))
        yield View(" ".join(kind_and_sizes), data, layout)


def _with_series_labels(points: pd.DataFrame) -> pd.DataFrame:
    """Adds three columns by which the charts group rows.

    `kind` names a series' op, types and layout. `sizes` has its fixed sizes, such as
    `N=4096 K=512`. `bucket` is the size that varies, rounded up to a power of two.
    """
    problem_by_series = points.groupby("series").problem.first()
    kind_by_series = problem_by_series.map(lambda problem: series_words(problem, sizes=False))
    sizes_by_series = problem_by_series.map(lambda problem: series_words(problem, sizes=True))
    return points.assign(
        kind=points.series.map(kind_by_series),
        sizes=points.series.map(sizes_by_series),
        bucket=points["size"].map(lambda count: next_power_of_two(int(count))),
    )


def _gain_lines(points: pd.DataFrame) -> list[Json]:
    """Returns a line for each series, and one for their geometric mean if there are several."""
    series = list(points.groupby("sizes", sort=False))
    style: Json = {"line": {"width": 1.3}, "marker": {"size": 5}}
    if len(series) > MAX_COLOURS:
        style = {"line": {"width": 1, "color": GREY}, "opacity": 0.5, "showlegend": False}
    shown = series[:: stride(len(series), MAX_SERIES)]
    lines = [_rows_trace(sizes, line, x="size", y="gain") | style for sizes, line in shown]
    if len(series) > 1:
        mean = _line_trace("geomean", points.groupby("bucket")["gain"].agg(geomean))
        lines.append(mean | {"line": {"width": 3, "color": INK}})
    return lines


def _roof_traces(
    device: Device, intensities: "pd.Series[float]", dtypes: set[str]
) -> Iterator[Json]:
    """Yields a roofline for each peak rate that the types have on this device."""
    dtypes_by_peak = grouped(sorted(dtypes), device.flops_per_us)
    for (peak, names), dash in zip(dtypes_by_peak.items(), ("solid", "dash", "dot"), strict=False):
        # The roof rises with the bandwidth until it meets the peak rate, at the ridge.
        ridge = peak / device.bytes_per_us
        x = np.sort([intensities.min() / 2, ridge, intensities.max() * 2])
        yield {
            "name": f"roof for {', '.join(names)}",
            "x": x.tolist(),
            "y": (np.minimum(peak, x * device.bytes_per_us) / 1e6).tolist(),
            "mode": "lines",
            "line": {"color": INK, "width": 1.3, "dash": dash},
            "hoverinfo": "name+y",
        }


def _rows_trace(name: object, points: pd.DataFrame, x: str, y: str) -> Json:
    """Returns a line through rows, each of which shows its shape and kernel on hover."""
    described = zip(points["shape"], points.kernel, points.us, strict=True)
    texts = [
        f"{escaped(shape)}<br>{escaped(kernel)}<br>{us:.2f} µs" for shape, kernel, us in described
    ]
    return _line_trace(name, points.set_index(x)[y]) | {"text": texts, "hoverinfo": "text"}


def _line_trace(name: object, values: "pd.Series[Any]") -> Json:
    """Returns a line that plots `values` against their index."""
    x, y = values.index.tolist(), values.tolist()
    return {"name": escaped(name), "x": x, "y": y, "mode": "lines+markers"}


def _share_axis(title: str) -> Json:
    return axis(title) | {"tickformat": ".1~%", "rangemode": "tozero"}


def _size_axis_of(points: pd.DataFrame) -> Json:
    """Returns an axis for the size that varies in these rows, such as M."""
    return _size_axis(points.problem.iloc[0].axis, points["size"].max())


def _size_axis(name: str, largest: int) -> Json:
    """Returns a logarithmic axis with a tick at each power of two."""
    ticks = [2**power for power in range(int(largest).bit_length() + 1)]
    return axis(name) | {
        "type": "log",
        "tickvals": ticks,
        "ticktext": [f"{tick:,}" for tick in ticks],
    }
