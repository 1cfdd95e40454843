"""Draws the report's two charts of a race, which is the timing of one shape's candidate kernels.

The tile chart has a cell for each MPerBlock and NPerBlock, with a dot for each candidate of that
tile, coloured by its gap to the winner. The rank chart plots time against rank. A `Standing` is one
candidate's result. The two GEMMs of a MoE layer (its stages) are also timed and drawn alone.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tuner.explore.names import tiles_of
from tuner.grouping import grouped
from tuner.kernels.candidate import JOINT
from tuner.report.plotly import INK, Json, View, axis, escaped, layout, stride
from tuner.search.leaderboard import Standing, standings
from tuner.search.outcome import Outcome

# A tile's dots lie on a sunflower's spiral, which keeps any number of them evenly apart.
GOLDEN_ANGLE = math.pi * (3 - math.sqrt(5))
DOT_SPACING = 0.09
MAX_DOTS_IN_A_TILE = 20
# Everything that is this much slower than the winner has the last colour.
MAX_GAP_PERCENT = 50
# Over these limits, the rank chart shows only every n-th dot or tick. `stride` gives that n.
MAX_RANKED_DOTS = 150
MAX_RANK_TICKS = 25


class _Dot(NamedTuple):
    """One candidate in the tile chart."""

    standing: Standing
    m_per_block: int
    n_per_block: int


def tile_views(races: Sequence[Outcome]) -> Iterator[View]:
    """Yields the tile chart of each race and stage. Races with more trials come first."""
    for label, race, timed in _timed_standings(races):
        dots = list(_dots(race, timed))
        if dots:
            yield _tile_view(label, dots, winner=timed[0])


def rank_views(races: Sequence[Outcome]) -> Iterator[View]:
    """Yields a chart of time by rank for each race or stage. It includes kernels with no tile."""
    for label, race, timed in _timed_standings(races):
        winner = timed[0]
        ranked = list(enumerate(timed, 1))
        ranked_by_backend = defaultdict(list)
        for rank, standing in ranked[:: stride(len(ranked), MAX_RANKED_DOTS)]:
            ranked_by_backend[standing.candidate.backend].append((rank, standing))
        data = [_rank_trace(backend, dots) for backend, dots in ranked_by_backend.items()]
        rank_axis = axis("rank") | {"dtick": stride(len(timed), MAX_RANK_TICKS)}
        # The default kernel's time is for the whole shape, so a single stage's chart omits it.
        baseline_us = race.row.baseline_us if race.row and not winner.stage else None
        axes = layout(rank_axis, axis("µs"), baseline_us, "the default")
        yield View(label, data, axes | {"title": _title(winner)})


def _rank_trace(backend: str, ranked: Sequence[tuple[int, Standing]]) -> Json:
    """Returns one backend's dots in the rank chart."""
    return {
        "name": escaped(backend),
        "x": [rank for rank, _ in ranked],
        "y": [round(standing.time_us or 0, 2) for _, standing in ranked],
        "text": [_hover_text(standing) for _, standing in ranked],
        "hoverinfo": "text",
        "mode": "markers",
        "marker": {"size": 10},
    }


def _timed_standings(races: Sequence[Outcome]) -> Iterator[tuple[str, Outcome, list[Standing]]]:
    """Yields a label and the timed candidates, winner first, for each race and each stage."""
    for race in sorted(races, key=lambda race: -len(race.trials)):
        timed = (standing for standing in standings(race) if standing.time_us)
        for stage, of_stage in grouped(timed, lambda standing: standing.stage).items():
            suffix = f", stage {stage}" if stage else ""
            yield f"{race.device.card}: {race.problem}{suffix}", race, of_stage


def _dots(race: Outcome, timed: Sequence[Standing]) -> Iterator[_Dot]:
    """Yields the candidates that have one tile. Library kernels and whole MoE layers do not."""
    for standing in timed:
        name = standing.candidate.kernel
        if JOINT in name:  # a whole MoE layer, whose name joins those of its two stages
            continue
        for tile in tiles_of(race.problem, race.device, name):
            if "MPerBlock" in tile and "NPerBlock" in tile:
                yield _Dot(standing, tile["MPerBlock"], tile["NPerBlock"])


def _tile_view(label: str, dots: Sequence[_Dot], winner: Standing) -> View:
    heights = sorted({dot.m_per_block for dot in dots})
    widths = sorted({dot.n_per_block for dot in dots})
    x, y, shown = [], [], []
    by_tile = grouped(dots, lambda dot: (dot.m_per_block, dot.n_per_block))
    for (height, width), of_tile in by_tile.items():
        # The cell of the third width and the first height is centred on x = 2, y = 0. The tile's
        # best candidate lies on that centre, and the slower ones spiral outwards.
        for place, dot in enumerate(of_tile[:MAX_DOTS_IN_A_TILE]):
            radius, angle = DOT_SPACING * math.sqrt(place), GOLDEN_ANGLE * place
            x.append(round(widths.index(width) + radius * math.cos(angle), 3))
            y.append(round(heights.index(height) + radius * math.sin(angle), 3))
            shown.append(dot.standing)
    gaps_percent = [round(100 * (standing.gap or 0), 1) for standing in shown]
    marker = {
        "color": gaps_percent,
        "symbol": ["star" if standing.is_winner else "circle" for standing in shown],
        "size": [20 if standing.is_winner else 11 for standing in shown],
        "opacity": 1,
        "colorscale": "Viridis",
        "reversescale": True,
        "cmin": 0,
        "cmax": min(MAX_GAP_PERCENT, max(1, *gaps_percent)),
        "colorbar": {"title": {"text": "slower than<br>the winner"}, "ticksuffix": "%"},
        "line": {"color": INK, "width": 0.5},
    }
    texts = list(map(_hover_text, shown))
    trace = {"x": x, "y": y, "text": texts, "hoverinfo": "text", "mode": "markers"}
    axes = layout(_size_axis("NPerBlock", widths), _size_axis("MPerBlock", heights))
    extras = {"title": _title(winner), "showlegend": False}
    return View(label, [trace | {"marker": marker}], axes | extras)


def _title(winner: Standing) -> Json:
    text = f"Winner, {winner.time_us:.2f} µs: {escaped(winner.candidate)}"
    return {"text": text, "x": 0, "xref": "paper", "font": {"size": 13}}


def _hover_text(standing: Standing) -> str:
    gap = "the winner" if standing.is_winner else f"{standing.gap:+.1%}"
    time = f"{standing.time_us:.2f} µs in the {standing.source}"
    return f"{escaped(standing.candidate)}<br>{time}, {gap}"


def _size_axis(title: str, sizes: Sequence[int]) -> Json:
    """Returns an axis on which the sizes are evenly spaced, with a line between each two."""
    ticks = {"tickvals": list(range(len(sizes))), "ticktext": list(map(str, sizes))}
    borders = {"tick0": 0.5, "dtick": 1, "showgrid": True, "gridcolor": "#d1d5db"}
    cells = {"range": [-0.5, len(sizes) - 0.5], "showgrid": False, "minor": borders}
    return axis(title) | ticks | cells
