"""Builds the parts of a Plotly figure that all of the report's charts share, as plain JSON."""

import html
import math
from typing import Any, NamedTuple

Json = dict[str, Any]

GREY, INK = "#9aa3af", "#111827"


class View(NamedTuple):
    """One Plotly figure. A chart shows one view at a time, which a menu picks by its `label`."""

    label: str
    data: list[Json]
    layout: Json


def layout(x: Json, y: Json, level: float | None = None, level_name: str = "") -> Json:
    """Returns a layout with these axes, and a dashed horizontal line at `level` if that is given.

    The line is labelled `level_name`. The charts use it to mark the default kernel's result.
    """
    if not level:
        return {"xaxis": x, "yaxis": y}
    line = {"type": "line", "xref": "paper", "x0": 0, "x1": 1, "y0": level, "y1": level}
    label = {"text": level_name, "textposition": "end", "yanchor": "top", "font": {"color": GREY}}
    line |= {"line": {"color": GREY, "dash": "dash", "width": 1.3}, "label": label}
    return {"xaxis": x, "yaxis": y, "shapes": [line]}


def axis(title: str, *, log: bool = False) -> Json:
    # On a logarithmic axis, "D2" puts ticks at 1, 2, 5, 10 and so on, and ",~r" prints 1,000.
    scale = {"type": "log", "dtick": "D2", "tickformat": ",~r"} if log else {}
    return {"title": {"text": title}, **scale}


def escaped(value: object) -> str:
    """Escapes a value for a chart, since Plotly would interpret HTML tags in a table's cell."""
    return html.escape(str(value), quote=False)


def stride(count: int, limit: int) -> int:
    """Returns the step that samples `count` items evenly down to at most `limit`."""
    return max(1, math.ceil(count / limit))
