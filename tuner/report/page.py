"""One HTML page that holds its data, its script and Plotly, and asks the network for nothing."""

import importlib.resources
from collections.abc import Iterable

import jinja2

from tuner.paths import INSTANCES
from tuner.report import charts
from tuner.report.findings import Findings

MAX_TABLE_ROWS = 1000


def render_page(findings: Findings) -> str:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(INSTANCES / "report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    views = {
        "savings": _listed(charts.savings(findings.estimates)),
        "roofline": _listed(charts.rooflines(findings.skus)),
        "gain": _listed(charts.gains(findings.skus)),
        "spread": _listed(charts.spreads(findings.spreads)),
        "skus": _listed(charts.side_by_side(findings.skus)),
    }
    plotly = importlib.resources.files("plotly") / "package_data/plotly.min.js"
    return environment.get_template("page.html.j2").render(
        findings=findings,
        views=views,
        plotly=plotly.read_text(encoding="utf-8"),
        most_rows=MAX_TABLE_ROWS,
    )


def _listed(views: Iterable[charts.View]) -> list[charts.Json]:
    return [view._asdict() for view in views]
