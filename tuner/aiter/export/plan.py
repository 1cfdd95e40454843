"""Decides which rows go into one of AITER's tables.

An exported row serves more calls than the one that it was tuned for: AITER's keys have fewer
columns than ours, and a row also serves the sizes below its own. So a row must beat AITER at its
own shape. It must also keep those other calls correct, and no timing may show that it slows them.
Those calls all lie in one series (the keys that differ only in size), so each series is decided
alone.
"""

import functools
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tuner.aiter import formats
from tuner.aiter.deploy import tables
from tuner.aiter.deploy.tables import Key, Record, key_of
from tuner.aiter.export.fitting import Fitting, UnfitError
from tuner.aiter.formats import FALLBACK_TAG, Format, Order
from tuner.aiter.install import Install
from tuner.aiter.rows import format_of_kernel, record_of
from tuner.devices import describe
from tuner.kernels import registry
from tuner.measure.runoff import REPLACEMENT_GAIN
from tuner.ops.problem import Problem
from tuner.tables import policy, trust
from tuner.tables.row import TAG, Row, RowStatus
from tuner.values import StrEnum

_FIGURES = ("us", "tflops", "bw", "errRatio", "us1", "err1", "us2", "err2")


class RowOutcome(StrEnum):
    FASTER = "faster than AITER"
    UNRACED = "not raced against AITER, which has no row for the shape"
    SHIPPED = "in AITER already"
    HELD = "held back"


class Decision(NamedTuple):
    """What an export does with one row of ours."""

    row: Row
    outcome: RowOutcome
    cause: str = ""
    """Why the row is held back."""
    other: str = ""
    """The `file:line` of another row: the one that `row` replaces, or the reason it is held."""

    @property
    def summary(self) -> str:
        if self.is_exported:
            replacing = ", replacing its row" if self.other else ""
            return f"exported: {self.outcome}{replacing}"
        return f"{self.outcome}: {self.cause}" if self.cause else self.outcome

    @property
    def is_exported(self) -> bool:
        return self.outcome in (RowOutcome.FASTER, RowOutcome.UNRACED)

    def document(self) -> dict[str, str]:
        return {
            "place": self.row.place,
            "shape": str(self.row.problem),
            "outcome": self.outcome.name.lower(),
            "why": self.cause,
            "other": self.other,
        }

    def __str__(self) -> str:
        see = f" (see {self.other})" if self.other else ""
        return f"{self.row.problem}, at {self.row.place}{see}"


@dataclass(frozen=True)
class Permissions:
    """Lists what the user vouches for. Each field lets in rows that are otherwise held back."""

    unraced: bool = False
    """Rows may go in although they were never timed against AITER."""
    judged: frozenset[Problem] = frozenset()
    """The shapes whose rows the caller has judged against another baseline than AITER's."""


NONE = Permissions()


@dataclass
class _Offer:
    """One shape's row, in AITER's terms."""

    row: Row
    size: int
    shape: Record
    """The cells of AITER's key. The offers of one variant share them, so the size cell holds the
    largest offer's size. This offer's own size is `size`."""
    cells: Record
    """What its kernel puts into AITER's columns. Empty if it has no kernel that AITER can run."""
    gain: float | None
    cause: str = ""
    other: str = ""

    @property
    def kernel(self) -> Key:
        return key_of(self.cells, tables.DECIDING[1:])

    def hold(self, cause: str, other: str = "") -> None:
        if not self.cause:
            self.cause, self.other = cause, other


class Plan:
    """Decides which of our rows an export adds to one table of one AITER."""

    def __init__(self, install: Install, format: Format, permissions: Permissions = NONE) -> None:
        self.install, self.format = install, format
        self.fitting = Fitting(install, format)
        self.columns = install.columns(format)
        self.key, self.series = install.key(format), install.series(format)
        self.present = install.loaded_records(format)
        """The rows that AITER loads without an export."""
        self.decisions: list[Decision] = []
        self.records: list[Record] = []
        """The exported rows in AITER's columns, in the order of their decisions."""
        self._permissions = permissions
        self._refutations: dict[Key, list[Row]] = defaultdict(list)
        self._present_by_series: dict[Key, dict[int, list[Record]]] = defaultdict(
            lambda: defaultdict(list)
        )
        for record in self.present.values():
            size = record.get(format.axis, "")
            if record.get(TAG) != FALLBACK_TAG and size.isdecimal():
                self._present_by_series[key_of(record, self.series)][int(size)].append(record)
        self._tried = functools.cache(functools.partial(install.sizes_tried, format))

    def add(self, offers: Iterable[Sequence[Row]], refutations: Iterable[Row] = ()) -> None:
        """Decides whether each offered shape is exported, and appends to `decisions`.

        Each offer lists the alternative rows for one shape. `refutations` are the rows whose
        kernels gave a wrong result.
        """
        by_variant: dict[object, dict[object, list[Row]]] = defaultdict(dict)
        for rows in offers:
            identity = rows[0].identity
            # A variant is one of our series on one device: `gfx`, `cu_num`, `op` and `series`.
            by_variant[identity[:4]].setdefault(identity.size, []).extend(rows)
        for wrong in refutations:
            if table_of(wrong) is self.format:
                series = key_of(record_of(wrong, self.format), self.series)
                self._refutations[series].append(wrong)
        by_series: dict[Key, list[list[_Offer]]] = defaultdict(list)
        for shapes in by_variant.values():
            variant = self._offers(list(shapes.values()))
            by_series[key_of(variant[0].shape, self.series)].append(variant)
        for series, variants in by_series.items():
            self._decide(variants, self._present_by_series.get(series, {}))

    def _offers(self, shapes: list[Sequence[Row]]) -> list[_Offer]:
        """Returns an offer for each of `shapes`, which differ only in size.

        The largest shape comes first, because a kernel that fits it also fits the smaller ones.
        """
        shapes.sort(key=lambda rows: -rows[0].problem.size)
        first = shapes[0][0]
        shape = {
            name: text
            for name, text in record_of(first, self.format).items()
            if name in self.key and name != TAG
        }
        known: dict[object, Record] = {}
        offers = []
        for rows in shapes:
            # Prefer a row that was timed against AITER, even if it cannot be exported.
            raced = [row for row in rows if row.baseline_us] or rows
            offer = None
            for row in raced:
                kernel = key_of(row.cells, ("backend", "kernelName", "split_k", "block_m"))
                try:
                    cells = known[kernel] = known.get(kernel) or self.fitting.cells(row)
                except UnfitError as error:
                    offer = offer or _Offer(row, row.problem.size, shape, {}, gain(row), str(error))
                else:
                    offer = _Offer(row, row.problem.size, shape, cells, gain(row))
                    break
            assert offer
            offers.append(offer)
        return offers

    def _decide(self, variants: list[list[_Offer]], present: Mapping[int, list[Record]]) -> None:
        """Decides every offer in one series of AITER's table.

        Several of our series can share that series' key, as when they differ only in type or bias.
        Each is a variant, and `variants` has a list of offers for each.
        """
        n = getattr(variants[0][0].row.problem, "N", 0)
        offers = [offer for variant in variants for offer in variant]
        same = {id(offer): record for offer in offers if (record := self._same(offer, present))}
        for offer in offers:
            self._judge(offer, n, present)
        self._protect_losses(offers, n, present)
        self._avoid_refuted(offers, n)
        if self.format.order is Order.CPP:
            self._avoid_foreign_splits(offers, present)
        if len(variants) > 1 or (present and self.install.unmatched_column(self.format)):
            self._avoid_other_types(variants, n, present)
        for offer in offers:
            if id(offer) in same:
                self.decisions.append(
                    Decision(offer.row, RowOutcome.SHIPPED, other=same[id(offer)]["place"])
                )
            elif offer.cause:
                self.decisions.append(
                    Decision(offer.row, RowOutcome.HELD, offer.cause, offer.other)
                )
            else:
                self._take(offer, present)

    def _own_type(self, offer: _Offer, present: Mapping[int, list[Record]]) -> Record | None:
        """Returns AITER's row that has the offer's whole key, which the offer would replace."""
        column = self.install.unmatched_column(self.format)
        records = present.get(offer.size, ())
        return next(
            (r for r in records if r.get(column) == offer.shape.get(column) and not r.get(TAG)),
            None,
        )

    def _same(self, offer: _Offer, present: Mapping[int, list[Record]]) -> Record | None:
        """Returns AITER's row for the offer's shape, if it already runs the same kernel."""
        if offer.size not in present:
            return None
        spelt = [offer.cells]
        if offer.row.is_imported:  # `offer.cells` is empty if we cannot export its kernel
            spelt.append(record_of(offer.row, self.format))
        records = (
            r
            for r in present[offer.size]
            if all(r.get(n) == text for n, text in offer.shape.items() if n != self.format.axis)
        )
        return next((r for r in records for cells in spelt if cells and _runs_same(r, cells)), None)

    def _judge(self, offer: _Offer, n: int, present: Mapping[int, list[Record]]) -> None:
        """Holds an offer back for a cause that does not depend on our other rows."""
        row, tried = offer.row, self._tried(offer.size, n)
        if offer.cause:
            return
        if row.status is RowStatus.SLOW:
            offer.hold("verification found it slower than AITER; tune it again")
        elif trust.accuracy_error(row):
            offer.hold("its error is over the limit")
        elif offer.size not in tried:
            offer.hold(f"this AITER never asks for this {self.format.axis}")
        elif row.problem in self._permissions.judged:
            return
        elif self._is_stale(row):
            offer.hold(
                "it was raced against another AITER, or by an earlier release of tune; "
                "`tune nightly` times it again"
            )
        elif offer.gain is None:
            serving = next((present[size][0] for size in tried if size in present), None)
            if serving:
                offer.hold("it was not raced against AITER, whose row stays", serving["place"])
            elif not self._permissions.unraced:
                offer.hold(
                    "it was not raced against AITER; tune it beside AITER, or pass --unraced"
                )
        elif trust.time_error(row):
            offer.hold("its time cannot be believed")
        elif offer.gain <= margin(row):
            other = self._own_type(offer, present)
            offer.hold("it does not beat AITER by more than noise", other["place"] if other else "")

    def _is_stale(self, row: Row) -> bool:
        """Returns whether what AITER runs for the row's shape may have changed since its race."""
        if not (raced_against := row["baseline_version"]):
            return False
        device = describe(*row.device_key)
        return raced_against != self.install.baseline_version(row.problem, device)

    def _protect_losses(
        self, offers: list[_Offer], n: int, present: Mapping[int, list[Record]]
    ) -> None:
        """Holds back a row that would also serve a shape at which AITER beat all our kernels."""
        protected: dict[int, Row] = {}
        for offer in offers:
            has_lost = offer.gain is not None and offer.gain < -margin(offer.row)
            if has_lost or offer.row.status is RowStatus.SLOW:
                for size in self._tried(offer.size, n):
                    protected[size] = offer.row
                    if size in present:
                        break
        for offer in offers if protected else ():
            if lost := protected.get(offer.size):
                offer.hold("it would also serve a shape at which AITER was faster", lost.place)

    def _avoid_refuted(self, offers: list[_Offer], n: int) -> None:
        """Holds back a row that would bring its kernel to a shape at which it was wrong."""
        for wrong in self._refutations.get(key_of(offers[0].shape, self.series), ()):
            tried = self._tried(wrong.problem.size, n)
            for offer in offers:
                if offer.size in tried and policy.refutation_of(offer.row, [wrong]):
                    offer.hold("it would also serve a shape at which it was wrong", wrong.place)

    def _avoid_foreign_splits(
        self, offers: list[_Offer], present: Mapping[int, list[Record]]
    ) -> None:
        """Holds back a row whose kernel would get a split that it cannot run.

        AITER's Python takes a call's split from one row, and its C++ may take the kernel from
        another, because the two pad M differently.
        """
        by_size = {offer.size: offer for offer in offers if not offer.cause}
        for size, records in present.items():
            buckets = {self._tried(size, 0)[-1]}
            if size == 8192:  # Python sends every larger M of a wide layer to this row
                buckets |= {16384, formats.LARGEST_IN_CPP}
            for offer in (by_size[b] for b in buckets - {size} if b in by_size):
                for record in (r for r in records if r.get("splitK", "0") not in ("", "0")):
                    splits = self.format.split.read(min(int(float(record["splitK"])), 30))
                    candidate = offer.row.candidate._replace(split_k=splits)
                    if registry.objection(
                        offer.row.problem, describe(*offer.row.device_key), candidate
                    ):
                        offer.hold(
                            "AITER would give its kernel another row's split, which it cannot run",
                            record["place"],
                        )

    def _avoid_other_types(
        self, variants: list[list[_Offer]], n: int, present: Mapping[int, list[Record]]
    ) -> None:
        """Holds back a row that would also change the kernel of another type or activation.

        AITER's lookup cannot tell some types apart, so one row serves them all. The row is not
        held back if each other type among `variants` has a row of this size with the same kernel.
        """
        column = self.install.unmatched_column(self.format)
        cause = (
            "it would change the kernel of another type or activation, for which it was not timed"
        )
        # A kernel that was tuned with a bias is as good without one, so rows with a bias go first.
        variants = sorted(
            variants, key=lambda variant: not getattr(variant[0].row.problem, "bias", False)
        )
        # For each variant, these are the offers that are not held back yet, by size.
        going = [{o.size: o for o in variant if not o.cause} for variant in variants]
        # This maps a size and a type to the first offer that claims that key in AITER's table.
        taken: dict[tuple[int, str], _Offer] = {}
        for variant, own in zip(variants, going, strict=True):
            kind = _types(variant[0].row)
            others = [
                (other, theirs)
                for other, theirs in zip(variants, going, strict=True)
                if _types(other[0].row) != kind
            ]
            # This maps each size that another type's lookup tries to that type's offer.
            met = {
                size: twin
                for other, _ in others
                for twin in other
                for size in self._tried(twin.size, n)
            }
            for offer in own.values():
                twins = [theirs.get(offer.size) for _, theirs in others]
                if twins and all(twin and twin.kernel == offer.kernel for twin in twins):
                    continue
                tried = self._tried(offer.size, n)
                if twin := met.get(offer.size):
                    offer.hold(cause, twin.row.place)
                for record in (r for size in tried for r in present.get(size, ())):
                    if record.get(column) != offer.shape.get(column) and not _runs_same(
                        record, offer.cells
                    ):
                        offer.hold(cause, record["place"])
            for offer in (offer for offer in own.values() if not offer.cause):
                first = taken.setdefault((offer.size, offer.shape.get(column, "")), offer)
                if first is not offer:
                    offer.hold("another of your rows has the same key in AITER", first.row.place)

    def _take(self, offer: _Offer, present: Mapping[int, list[Record]]) -> None:
        row, replaced = offer.row, self._own_type(offer, present) if present else None
        if "is_listed" not in offer.cells:  # a kernel's offers share `cells`, so enlist it once
            offer.cells |= self.fitting.enlist(row, offer.cells) | {"is_listed": "1"}
        figures = {name: row.cells.get(name) or "0" for name in _FIGURES}
        size = {self.format.axis: str(offer.size), "err_ratio": figures["errRatio"]}
        self.records.append(offer.shape | figures | size | offer.cells)
        outcome = RowOutcome.UNRACED if offer.gain is None else RowOutcome.FASTER
        self.decisions.append(Decision(row, outcome, other=replaced["place"] if replaced else ""))


def table_of(row: Row) -> Format | None:
    """Returns the table that a row belongs in.

    A GEMM with a batch of one is the same `Problem` as an unbatched GEMM. So for an imported row,
    the kernel's name tells whether it belongs in a batched table.
    """
    if not row.gfx.startswith("gfx"):
        return None
    named = format_of_kernel(row["kernelName"]) if row.is_imported else None
    return named if named and "B" in named.shape_columns else formats.format_of(row.problem)


def gain(row: Row) -> float | None:
    """Returns the share by which AITER's own op was slower, or None if the two were not raced."""
    return row.gain - 1 if row.gain else None


def margin(row: Row) -> float:
    """Returns the smallest gain that counts, given the noise of the row's race."""
    return max(REPLACEMENT_GAIN, row.number("noise") or 0)


def _types(row: Row) -> dict[str, object]:
    return {
        name: value
        for name, value in row.problem.fields().items()
        if name not in (row.problem.axis, "bias", "routing")
    }


def _runs_same(first: Record, second: Record) -> bool:
    shared = (name for name in tables.DECIDING[1:] if name in first and name in second)
    return all(
        first[name].replace("Null", "") == second[name].replace("Null", "") for name in shared
    )
