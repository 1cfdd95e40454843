"""Estimates a forward pass's time in the ops that we tune, for `tune estimate` and the report.

A workload is the shapes of one model, log or trace, and a pass is the workload's calls at one token
count. `estimate` gives each call three times: `today_ms` without our tables, `tuned_ms` with them,
and `roofline_ms`, the limit that the GPU's datasheet sets. `Estimate` sums the times for each pass,
and turns them into printed tables, advice and JSON.
"""

import functools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import pandas as pd

from tuner.devices import Device
from tuner.errors import TuneError
from tuner.shapes.costs import Basis, KernelOwner, cost_of, passes
from tuner.shapes.lookups import Lookup, Step, sentences
from tuner.shapes.routed_lookups import group_by_obstacle, lookup_for
from tuner.shapes.shape import MAX_SEQUENCES, Shape, series_title, series_words
from tuner.shapes.sources import SourceKind, SourceShapes
from tuner.tables.reading import gc_paused
from tuner.tabletools.sections import Section, records

# A MoE layer's time depends on a random routing, which takes milliseconds to draw for each token
# count. So the number of token counts is limited.
MAX_TOKEN_COUNTS = 2000
# A breakdown is the table of one pass's layers. With more passes than this, only the first, the
# middle and the last pass get a breakdown.
MAX_BREAKDOWNS = 4
MAX_LAYERS_NAMED = 4  # in the advice on where tuning would pay

_TIME_COLUMNS = ["today_ms", "tuned_ms", "roofline_ms"]
_BREAKDOWN_COLUMNS = [
    "layer",
    "calls",
    *_TIME_COLUMNS,
    "profiled_ms",
    "room_share",
    "tuned_kernel",
    "basis",
]
_BREAKDOWN_CAPTION = "the room for gain is the share of the pass that a perfect kernel would save."
# These ops are counted only if the workload has their shapes. Each maps to its name in a sentence.
_OPTIONAL_OPS = {"attention": "attention", "norm": "norms"}
_SHORT_HEADINGS = {"share": ""}  # drops this word from the columns' headings
_NEVER_COUNTED = (
    "activations and their quantisation, routing, sampling, communication and the host's time"
)


@dataclass(frozen=True)
class Estimate:
    """Holds one workload's estimated times on one card, today and with our tables."""

    workload: SourceShapes
    lookup: Lookup
    layers: pd.DataFrame
    """A frame with a line for each shape in each pass. Its times are totals of the shape's calls.

    The functions `estimate` and `_layer_columns` below define the columns. Within a pass, the shape
    whose time is furthest above its roofline comes first.
    """
    unsupported: list[str]
    """The layers that are left out because the device lacks their data type."""

    @property
    def device(self) -> Device:
        return self.lookup.device

    @property
    def title(self) -> str:
        return f"{self.workload.name} on {self.device.card} ({self.device.folder})"

    @functools.cached_property
    def passes(self) -> pd.DataFrame:
        """A frame with a line for each token count, which has the pass's total times and saving.

        The columns `measured_share`, `borrowed_share` and `predicted_share` say how much of the
        tuned time was timed, scaled from another timing, or predicted (see `Basis`).
        """
        layers = self.layers
        # `profiled_ms` is the time in the user's trace. Without a trace, `min_count` keeps it NaN.
        totals = layers.groupby("tokens")[[*_TIME_COLUMNS, "profiled_ms"]].sum(min_count=1)
        # `by_basis` has the tuned time, with a line for each pass and a column for every `Basis`.
        by_basis = layers.groupby(["tokens", "basis"]).tuned_ms.sum().unstack(fill_value=0)
        by_basis = by_basis.reindex(columns=list(Basis), fill_value=0)
        shares = by_basis.div(totals.tuned_ms, axis=0)
        saving = 1 - totals.tuned_ms / totals.today_ms
        totals.insert(2, "saving", saving)  # the column after `today_ms` and `tuned_ms`
        return totals.join(shares.add_suffix("_share")).reset_index()

    @property
    def against(self) -> str:
        """The words for whose kernels our rows replace, such as `AITER and the default`.

        The text is empty if no layer runs our kernel.
        """
        tuned_layers = self.layers[self.layers.tuned_kernel == KernelOwner.OURS]
        owners = " and ".join(sorted(set(tuned_layers.today_kernel)))
        return owners.replace(KernelOwner.DEFAULT, "the default")

    @property
    def leaves_out(self) -> str:
        """The work that the estimate does not count, as a list in words."""
        ops = {shape.problem.op for shape in self.workload.shapes}
        absent_ops = [name for op, name in _OPTIONAL_OPS.items() if op not in ops]
        lacking = [f"{name} (whose type {self.device.gfx} lacks)" for name in self.unsupported]
        unread = [f"{name} (whose calls gave no shape)" for name in self.workload.shapeless_ops]
        return ", ".join([*unread, *lacking, *absent_ops, _NEVER_COUNTED])

    def where_tuned(self) -> "Estimate":
        """Returns a copy with only the passes in which a shape runs our kernel or was measured.

        If there is no such pass, the copy has the passes in which a shape has a row in the tables.
        """
        layers = self.layers
        is_tuned = (layers.tuned_kernel == KernelOwner.OURS) | (layers.basis == Basis.MEASURED)
        selected = is_tuned if is_tuned.any() else layers.has_row
        token_counts = layers.tokens[selected]
        return replace(self, layers=layers[layers.tokens.isin(token_counts)])

    def mean_saving(self, *, is_decode: bool) -> float | None:
        """Returns the mean saving of the decode passes if `is_decode`, or else of the prefills."""
        decodes = self.passes.tokens <= MAX_SEQUENCES  # a decode has one token for each sequence
        savings = self.passes.saving[decodes if is_decode else ~decodes]
        return float(savings.mean()) if len(savings) else None

    def sections(self) -> Iterator[Section]:
        """Yields the tables to print: the totals, and then the layers at a few token counts."""
        yield _section(self.title, self._totals_caption(), self.passes, _SHORT_HEADINGS)
        counts = self.passes.tokens.tolist()
        if len(counts) > MAX_BREAKDOWNS:
            counts = [counts[0], counts[len(counts) // 2], counts[-1]]
        for tokens in counts:
            shown = self.layers.loc[self.layers.tokens == tokens, _BREAKDOWN_COLUMNS]
            title = "At 1 token" if tokens == 1 else f"At {tokens:,} tokens"
            yield _section(title, _BREAKDOWN_CAPTION, shown, _SHORT_HEADINGS)

    def advice(self) -> Iterator[str]:
        """Yields sentences on where tuning would pay, where it cannot, and what is left out."""
        untuned = self.layers[~self.layers.has_row & self.layers.is_reachable]
        by_layer = untuned.groupby("layer")
        # `shares` is each untuned layer's share of the time. A trace shows how often each token
        # count runs, so its times are summed. For any other source, all passes count equally.
        if self.workload.source is SourceKind.TRACE:
            shares = by_layer.tuned_ms.sum().div(self.layers.tuned_ms.sum())
        else:
            shares = by_layer.time_share.sum().div(len(self.passes))
        if len(shares):
            largest = shares.nlargest(MAX_LAYERS_NAMED).items()
            listed = ", ".join(f"{layer} {share:.0%}" for layer, share in largest)
            yield (
                f"Tuning is most likely to pay where no tuned row serves, in {shares.sum():.0%} of "
                f"the time: {listed}."
            )
        unreachable = [shape for shape in self.workload.shapes if not _is_reachable(shape)]
        # Group these calls by the reason why no tuned row reaches them, and word each reason once.
        shapes_by_obstacle = group_by_obstacle(self.lookup, unreachable)
        yield from sentences(shapes_by_obstacle, self.device)
        yield f"Left out: {self.leaves_out}."

    def document(self) -> dict[str, Any]:
        """Returns the estimate as `--json` prints it."""
        by_tokens = self.layers.groupby("tokens")
        pass_documents = []
        for totals, (_tokens, layers) in zip(records(self.passes), by_tokens, strict=True):
            pass_documents.append({**totals, "layers": records(layers.drop(columns="tokens"))})
        return {
            "name": self.workload.name,
            "card": self.device.card,
            "device": self.device.folder,
            "lookup": self.workload.server or self.lookup.consumer.name,
            "against": self.against,
            "leaves_out": self.leaves_out,
            "passes": pass_documents,
        }

    def _totals_caption(self) -> str:
        spans = {SourceKind.TRACE: "the whole trace", SourceKind.LOG: "one call of each shape"}
        span = spans.get(self.workload.source, "one forward pass")
        comparison = f" The saving is against {self.against}." if self.against else ""
        # A server reads the tables once they are "exported". Our own calls are "dispatched".
        step = Step.EXPORTED if self.workload.server else self.lookup.last_step
        return f"one GPU's time in {span}, today and with the tables {step}.{comparison}"


@gc_paused()  # pauses the garbage collector, which would slow the reading of many rows
def estimate(workload: SourceShapes, lookup: Lookup) -> Estimate:
    """Returns the estimated times of a workload's shapes, in each of its passes.

    Args:
        workload: The shapes at the sizes that really run, not rounded to buckets.
        lookup: Gives the device, and finds each shape's row in the tables.

    Raises:
        TuneError: If the workload has too many sizes, or the device can run none of its shapes.
    """
    device, lines = lookup.device, []
    unsupported: dict[str, None] = {}  # an ordered set
    if len({shape.problem.size for shape in workload.shapes}) > MAX_TOKEN_COUNTS:
        raise TuneError(
            f"{workload.name} has over {MAX_TOKEN_COUNTS:,} token counts; choose some with --tokens"
        )
    # A shape list's sizes are rounded up, so its MoE at 64 tokens also belongs in the pass at 48.
    is_bucketed = workload.source is SourceKind.LIST
    for tokens, shapes in passes(workload.shapes, is_bucketed=is_bucketed).items():
        for shape in shapes:
            name = shape.layer or series_title(shape.problem)
            if columns := _layer_columns(shape, lookup):
                lines.append({"tokens": tokens, "layer": name, **columns})
            else:
                unsupported[name] = None
    if not lines:
        raise TuneError(f"{device.card} runs no shape of {workload.name}; choose another --target")
    layers = pd.DataFrame(lines)
    # For each line, `pass_ms` is the total tuned time of the line's pass.
    pass_ms = layers.groupby("tokens").tuned_ms.transform("sum")
    layers["time_share"] = layers.tuned_ms / pass_ms
    # The room for gain is the share of the pass that a kernel at its roofline would save.
    layers["room_share"] = (layers.tuned_ms - layers.roofline_ms) / pass_ms
    layers = layers.sort_values(["tokens", "room_share"], ascending=[True, False])
    return Estimate(workload, lookup, layers, list(unsupported))


def _layer_columns(shape: Shape, lookup: Lookup) -> dict[str, Any] | None:
    """Returns a shape's columns in `Estimate.layers`, or None if the device lacks its type."""
    problem = shape.problem.with_device_defaults(lookup.device)
    route_lookup = lookup_for(lookup, shape.route)  # searches the table that this call reads
    answer = route_lookup.find(replace(shape, problem=problem))
    cost = cost_of(answer, route_lookup)
    if cost is None:
        return None
    to_total_ms = shape.calls / 1000  # from the microseconds of one call
    return {
        "shape": str(problem),
        "sizes": series_words(problem, sizes=True),
        "dtype": problem.dtype,
        "calls": shape.calls,
        "today_kernel": cost.today,
        "today_ms": cost.today_us * to_total_ms,
        "tuned_kernel": cost.tuned,
        "tuned_ms": cost.tuned_us * to_total_ms,
        "roofline_ms": problem.roofline_us(lookup.device) * to_total_ms,
        "profiled_ms": (shape.profiled_us or float("nan")) * to_total_ms,
        "kernel": str(answer.row.candidate) if answer.row else "",
        "has_row": answer.is_covered,
        "basis": cost.basis,
        "route": shape.route.server_op if shape.route else None,
        "is_reachable": _is_reachable(shape),
    }


def _is_reachable(shape: Shape) -> bool:
    """Returns whether a tuned row can affect the call.

    A row cannot if the server runs the call with a kernel that reads no table. If no server was
    named, the shape has no route, and counts as reachable.
    """
    return shape.route is None or bool(shape.route.consumer)


def side_by_side(first: Estimate, second: Estimate) -> Section:
    """Compares one workload on two GPUs, each with its own tables."""
    columns = ["tuned_ms", "roofline_ms", "predicted_share"]
    first_passes = first.passes.set_index("tokens")[columns].add_prefix("first_")
    second_passes = second.passes.set_index("tokens")[columns].add_prefix("second_")
    both = first_passes.join(second_passes, how="inner")
    both.insert(0, "speedup", both.first_tuned_ms / both.second_tuned_ms)
    first_card, second_card = first.device.card, second.device.card
    sentence = f"a speedup above 1 means that {second_card} is the faster."
    if first.unsupported != second.unsupported:
        sentence += " They leave out different layers."
    title = f"{first.workload.name} on {first_card} and {second_card}"
    heading_words = {"first": first_card, "second": second_card}
    return _section(title, sentence, both.reset_index(), heading_words)


def _section(
    title: str, caption: str, frame: pd.DataFrame, heading_words: dict[str, str]
) -> Section:
    """Returns a frame as a table to print. `heading_words` replaces words in its headings."""
    return Section(title, summary={}, sentence=caption, records=records(frame), words=heading_words)
