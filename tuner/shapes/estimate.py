"""Estimates a forward pass's time in the ops that we tune, and how much our tables save."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import pandas as pd

from tuner.devices import Device
from tuner.errors import TuneError
from tuner.shapes.costs import Basis, KernelOwner, cost_of, passes
from tuner.shapes.lookups import Lookup, Step, sentences
from tuner.shapes.routed_lookups import lookup_for, sift
from tuner.shapes.shape import MAX_SEQUENCES, series_title, series_words
from tuner.shapes.sources import SourceKind, SourceShapes
from tuner.tables.reading import bulk
from tuner.tabletools.sections import Section, records

# Each size of an MoE layer draws its own routing, which takes milliseconds.
MAX_TOKEN_COUNTS = 2000
MAX_BREAKDOWNS = 4
MAX_LAYERS_NAMED = 4

_TIMES = ["today_ms", "tuned_ms", "roofline_ms"]
_SHOWN = ["layer", "calls", *_TIMES, "profiled_ms", "room_share", "tuned_kernel", "basis"]
_ROOM = "largest room for gain first, as the share of the pass that the roofline would save."
_OPTIONAL_OPS = {"attention": "attention", "norm": "norms"}
_TERSE = {"share": ""}
_NEVER_COUNTED = (
    "activations and their quantisation, routing, sampling, communication and the host's time"
)


@dataclass(frozen=True)
class Estimate:
    """Holds one workload's estimated times on one card, today and with our tables."""

    workload: SourceShapes
    lookup: Lookup
    layers: pd.DataFrame
    """The total time of each shape in each pass.

    Within a pass, the shape whose time is furthest above its roofline comes first.
    """
    unsupported: list[str]
    """The layers whose type the device lacks."""

    @property
    def device(self) -> Device:
        return self.lookup.device

    @property
    def title(self) -> str:
        return f"{self.workload.name} on {self.device.card} ({self.device.folder})"

    @functools.cached_property
    def passes(self) -> pd.DataFrame:
        """A frame with a row for each token count.

        Its `*_share` columns split the tuned time by `Basis`, such as measured or predicted.
        """
        layers = self.layers
        totals = layers.groupby("tokens")[[*_TIMES, "profiled_ms"]].sum(min_count=1)
        by_basis = layers.groupby(["tokens", "basis"]).tuned_ms.sum().unstack(fill_value=0)
        shares = by_basis.reindex(columns=list(Basis), fill_value=0).div(totals.tuned_ms, axis=0)
        totals.insert(2, "saving", 1 - totals.tuned_ms / totals.today_ms)
        return totals.join(shares.add_suffix("_share")).reset_index()

    @property
    def against(self) -> str:
        """The name of what runs today in the layers where our rows take over."""
        ours = self.layers[self.layers.tuned_kernel == KernelOwner.OURS]
        return " and ".join(sorted({*ours.today_kernel})).replace(
            KernelOwner.DEFAULT, "the default"
        )

    @property
    def leaves_out(self) -> str:
        """The work that the estimate does not count, as a list in words."""
        ops = {shape.problem.op for shape in self.workload.shapes}
        others = [name for op, name in _OPTIONAL_OPS.items() if op not in ops]
        lacking = [f"{name} (whose type {self.device.gfx} lacks)" for name in self.unsupported]
        unread = [f"{name} (whose calls gave no shape)" for name in self.workload.unread]
        return ", ".join([*unread, *lacking, *others, _NEVER_COUNTED])

    def where_tuned(self) -> "Estimate":
        """Keeps the token counts that we tuned. If there are none, it keeps those with any row."""
        layers = self.layers
        is_ours = (layers.tuned_kernel == KernelOwner.OURS) | (layers.basis == Basis.MEASURED)
        counts = layers.tokens[is_ours if is_ours.any() else layers.has_row]
        return replace(self, layers=layers[layers.tokens.isin(counts)])

    def mean_saving(self, *, is_decode: bool) -> float | None:
        """Returns the mean saving over the token counts of decoding, or of prefills."""
        savings = self.passes.saving[(self.passes.tokens <= MAX_SEQUENCES) == is_decode]
        return float(savings.mean()) if len(savings) else None

    def sections(self) -> Iterator[Section]:
        """Yields the totals, and then the layers at a few token counts."""
        yield Section(self.title, {}, self._sentence(), records(self.passes), _TERSE)
        counts = self.passes.tokens.tolist()
        if len(counts) > MAX_BREAKDOWNS:
            counts = [counts[0], counts[len(counts) // 2], counts[-1]]
        for tokens in counts:
            shown = self.layers.loc[self.layers.tokens == tokens, _SHOWN]
            title = "At 1 token" if tokens == 1 else f"At {tokens:,} tokens"
            yield Section(title, {}, _ROOM, records(shown), _TERSE)

    def advice(self) -> Iterator[str]:
        """Yields sentences on where tuning would pay, and on what is unreachable or left out."""
        untuned = self.layers[~self.layers.has_row & self.layers.is_reachable]
        by_layer = untuned.groupby("layer")
        # A trace has the real mix of token counts. Other sources' counts all weigh the same.
        if self.workload.source is SourceKind.TRACE:
            shares = by_layer.tuned_ms.sum().div(self.layers.tuned_ms.sum())
        else:
            shares = by_layer.time_share.sum().div(len(self.passes))
        if len(shares):
            largest = shares.nlargest(MAX_LAYERS_NAMED).items()
            yield (
                f"Tuning is most likely to pay where no tuned row serves, in {shares.sum():.0%} of "
                f"the time: {', '.join(f'{layer} {share:.0%}' for layer, share in largest)}."
            )
        unreached = [s for s in self.workload.shapes if s.route and not s.route.consumer]
        yield from sentences(sift(self.lookup, unreached), self.device)
        yield f"Left out: {self.leaves_out}."

    def document(self) -> dict[str, Any]:
        by_tokens = self.layers.groupby("tokens")
        return {
            "name": self.workload.name,
            "card": self.device.card,
            "device": self.device.folder,
            "lookup": self.workload.server or self.lookup.consumer.name,
            "against": self.against,
            "leaves_out": self.leaves_out,
            "passes": [
                {**totals, "layers": records(layers.drop(columns="tokens"))}
                for totals, (_, layers) in zip(records(self.passes), by_tokens, strict=True)
            ],
        }

    def _sentence(self) -> str:
        spans = {SourceKind.TRACE: "the whole trace", SourceKind.LOG: "one call of each shape"}
        span = spans.get(self.workload.source, "one forward pass")
        rival = f" The saving is against {self.against}." if self.against else ""
        step = Step.EXPORTED if self.workload.server else self.lookup.last_step
        return f"one GPU's time in {span}, today and with the tables {step}.{rival}"


@bulk()
def estimate(workload: SourceShapes, lookup: Lookup) -> Estimate:
    """Adds up the times of a workload's shapes.

    Args:
        workload: The shapes at the sizes that really run, not rounded to buckets.
        lookup: Gives the device, and the rows that count.

    Raises:
        TuneError: If the workload has too many sizes, or the device can run none of its shapes.
    """
    device, rows = lookup.device, []
    unsupported: dict[str, None] = {}
    if len({shape.problem.size for shape in workload.shapes}) > MAX_TOKEN_COUNTS:
        raise TuneError(
            f"{workload.name} has over {MAX_TOKEN_COUNTS:,} token counts; choose some with --tokens"
        )
    is_bucketed = workload.source is SourceKind.LIST
    for tokens, shapes in passes(workload.shapes, is_bucketed=is_bucketed).items():
        for shape in shapes:
            problem, name = shape.problem.as_run(device), shape.layer or series_title(shape.problem)
            own = lookup_for(lookup, shape.route)
            finding = own.find(replace(shape, problem=problem))
            if (cost := cost_of(finding, own)) is None:
                unsupported[name] = None
                continue
            ms = shape.calls / 1000
            rows.append(
                {
                    "tokens": tokens,
                    "layer": name,
                    "shape": str(problem),
                    "sizes": series_words(problem, sizes=True),
                    "dtype": problem.dtype,
                    "calls": shape.calls,
                    "today_kernel": cost.today,
                    "today_ms": cost.today_us * ms,
                    "tuned_kernel": cost.tuned,
                    "tuned_ms": cost.tuned_us * ms,
                    "roofline_ms": problem.roofline_us(device) * ms,
                    "profiled_ms": (shape.profiled_us or float("nan")) * ms,
                    "kernel": str(finding.row.candidate) if finding.row else "",
                    "has_row": finding.is_covered,
                    "basis": cost.basis,
                    "route": shape.route and shape.route.today,
                    "is_reachable": not shape.route or bool(shape.route.consumer),
                }
            )
    if not rows:
        raise TuneError(f"{device.card} runs no shape of {workload.name}; choose another --target")
    layers = pd.DataFrame(rows)
    pass_ms = layers.groupby("tokens").tuned_ms.transform("sum")
    layers["time_share"] = layers.tuned_ms / pass_ms
    layers["room_share"] = (layers.tuned_ms - layers.roofline_ms) / pass_ms
    layers = layers.sort_values(["tokens", "room_share"], ascending=[True, False])
    return Estimate(workload, lookup, layers, list(unsupported))


def side_by_side(first: Estimate, second: Estimate) -> Section:
    """Compares one workload on two GPUs, each with its own tables."""
    columns = ["tuned_ms", "roofline_ms", "predicted_share"]
    sides = [found.passes.set_index("tokens")[columns] for found in (first, second)]
    both = sides[0].add_prefix("first_").join(sides[1].add_prefix("second_"), how="inner")
    both.insert(0, "speedup", both.first_tuned_ms / both.second_tuned_ms)
    cards = first.device.card, second.device.card
    sentence = f"a speedup above 1 means that {cards[1]} is the faster."
    if first.unsupported != second.unsupported:
        sentence += " They leave out different layers."
    title = f"{first.workload.name} on {cards[0]} and {cards[1]}"
    names = dict(zip(("first", "second"), cards, strict=True))
    return Section(title, {}, sentence, records(both.reset_index()), names)
