"""Decides which of our rows an export adds to one of AITER's tables.

AITER uses an exported row for more calls than the one that it was tuned for. A row for M = 64 also
answers a call with M = 50, because AITER's lookup rounds M up. It may also answer a call with
another type, because AITER's keys have fewer columns than ours. So a row is exported only if it
beat AITER at its own shape, is correct for those other calls, and was not measured to slow them.
A row that fails one of these checks is "held back".

A row can affect only the calls of its own *series*: AITER's keys that differ only in size (M, or
the token count). So `Plan.add` groups our rows by series, and `Plan._decide_series` runs the checks
on each group. Throughout, a `Row` is ours, and a `Record` is a dict of cells in AITER's columns.
"""

import functools
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tuner.aiter import formats
from tuner.aiter.deploy import tables
from tuner.aiter.deploy.tables import Key, Record, key_of
from tuner.aiter.export.translator import RowTranslator, UnfitError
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

# The measured figures that are copied into an exported row. 1 and 2 are the two stages of a MoE.
_FIGURES = ("us", "tflops", "bw", "errRatio", "us1", "err1", "us2", "err2")
# Two rows run the same kernel if they agree in these columns.
_KERNEL_COLUMNS = tuple(name for name in tables.KERNEL_CHOICE_COLUMNS if name != "libtype")
# `splitK` can be an exponent, and this limit keeps a mistyped cell from making a huge number.
_MAX_SPLIT_EXPONENT = 30


class RowOutcome(StrEnum):
    FASTER = "faster than AITER"
    UNRACED = "not timed against AITER, which has no row for the shape"
    """The row is exported, although it was never timed against AITER's own kernel."""
    SHIPPED = "in AITER already"
    HELD = "held back"


class Decision(NamedTuple):
    """What an export does with one row of ours."""

    row: Row
    outcome: RowOutcome
    cause: str = ""
    """Why the row is held back."""
    other: str = ""
    """The `file:line` of the row that `row` replaces, or of the row that causes it to be held."""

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
        """Returns the decision as a value for JSON."""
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
    """Lets an export take rows that were not timed against AITER, which it otherwise holds back."""

    unraced: bool = False
    """Whether the user has allowed all such rows with `--unraced`."""
    judged: frozenset[Problem] = frozenset()
    """The shapes whose rows the caller compares with another baseline, such as torch. Those rows
    need not beat AITER, but must still pass the other checks."""


NO_PERMISSIONS = Permissions()
"""The default, under which every row must have been timed against AITER."""


@dataclass
class _Offer:
    """A row of ours while it goes through the checks, translated into AITER's columns."""

    row: Row
    size: int
    key_cells: Record
    """The cells of AITER's key. All sizes of a layer share this dict, so the M or the token count
    in it may be another offer's. Use `size` instead."""
    kernel_cells: Record
    """The cells that name the kernel. They are empty if AITER cannot run the row's kernel."""
    gain: float | None
    """0.1 if AITER took 10% longer than the row, or None if AITER was not timed."""
    cause: str = ""
    """Why the row is held back. It is empty as long as the row has passed every check."""
    cause_place: str = ""
    """The `file:line` of the row that causes this row to be held back."""

    @property
    def kernel(self) -> Key:
        return key_of(self.kernel_cells, _KERNEL_COLUMNS)

    def hold(self, cause: str, place: str = "") -> None:
        """Holds the row back. If several checks fail, the first cause is kept."""
        if not self.cause:
            self.cause, self.cause_place = cause, place


Variant = list[_Offer]
"""The offers for one layer at all its sizes, with the largest size first.

One series of AITER's can have several variants, such as the int8 and the fp8 version of a layer.
"""
RecordsBySize = Mapping[int, list[Record]]
"""The rows that AITER loads without an export, for one series."""


class Plan:
    """Collects the decisions for one table of one AITER installation."""

    def __init__(
        self, install: Install, format: Format, permissions: Permissions = NO_PERMISSIONS
    ) -> None:
        self.install, self.format = install, format
        self.translator = RowTranslator(install, format)
        """Translates our kernels into AITER's cells, and adds them to AITER's kernel lists."""
        self.columns = install.columns(format)
        self.key_columns = install.key_columns(format)
        """The names of the columns of AITER's key."""
        self.series_columns = install.series_columns(format)
        """The names of the columns that identify a series."""
        self.aiter_records = install.loaded_records(format)
        """The rows that AITER loads without an export."""
        self.decisions: list[Decision] = []
        self.records: list[Record] = []
        """The exported rows in AITER's columns, in the order of their decisions."""
        self._permissions = permissions
        self._type_column = install.unmatched_column(format)
        """The key column that AITER's lookup ignores, if any, such as the weights' type."""
        self._refutations_by_series: dict[Key, list[Row]] = defaultdict(list)
        self._aiter_rows_by_series: dict[Key, dict[int, list[Record]]] = defaultdict(
            lambda: defaultdict(list)
        )
        for record in self.aiter_records.values():
            size = record.get(format.axis, "")
            is_fallback = record.get(TAG) == FALLBACK_TAG  # read only where FlyDSL is missing
            if size.isdecimal() and not is_fallback:
                self._aiter_rows_by_series[key_of(record, self.series_columns)][int(size)].append(
                    record
                )
        # Given a call's size and N, this returns the sizes under which AITER looks for a row, in
        # order. For M = 70, AITER's Python tries 70, 80 and 128.
        self._sizes_tried = functools.cache(functools.partial(install.sizes_tried, format))

    def add(self, shapes: Iterable[Sequence[Row]], refutations: Iterable[Row] = ()) -> None:
        """Decides whether each shape's row is exported, and appends to `decisions`.

        Args:
            shapes: For each shape, the rows that could be exported, with the preferred row first.
            refutations: The records of kernels that gave a wrong result.
        """
        rows_by_variant: dict[object, dict[int, list[Row]]] = defaultdict(dict)
        for rows in shapes:
            identity = rows[0].identity
            variant_key = identity.gfx, identity.cu_num, identity.op, identity.series
            rows_by_variant[variant_key].setdefault(identity.size, []).extend(rows)
        for refutation in refutations:
            if table_of(refutation) is self.format:
                series = key_of(record_of(refutation, self.format), self.series_columns)
                self._refutations_by_series[series].append(refutation)
        variants_by_series: dict[Key, list[Variant]] = defaultdict(list)
        for rows_by_size in rows_by_variant.values():
            variant = self._make_offers(rows_by_size)
            variants_by_series[key_of(variant[0].key_cells, self.series_columns)].append(variant)
        for series, variants in variants_by_series.items():
            self._decide_series(variants, self._aiter_rows_by_series.get(series, {}))

    def _make_offers(self, rows_by_size: Mapping[int, Sequence[Row]]) -> Variant:
        """Returns an offer for each size of one variant.

        The largest size goes first. A kernel that is valid there is also valid at every smaller
        size, so each kernel has to be checked only once.
        """
        sizes = sorted(rows_by_size, reverse=True)
        cells = record_of(rows_by_size[sizes[0]][0], self.format)
        key_cells = {
            name: cells[name] for name in cells if name in self.key_columns and name != TAG
        }
        cells_by_kernel: dict[Key, Record] = {}
        return [self._make_offer(rows_by_size[size], key_cells, cells_by_kernel) for size in sizes]

    def _make_offer(
        self, rows: Sequence[Row], key_cells: Record, cells_by_kernel: dict[Key, Record]
    ) -> _Offer:
        """Returns the offer for the first of a shape's rows whose kernel AITER can run.

        If there is no such row, the offer has the first row, and is already held back.
        `cells_by_kernel` caches AITER's cells for each kernel, over all sizes of the variant.
        """
        # If some of the rows were timed against AITER, only those rows are considered.
        rows_with_baseline = [row for row in rows if row.baseline_us]
        rows = rows_with_baseline or rows
        causes = []
        for row in rows:
            kernel = key_of(row.cells, ("backend", "kernelName", "split_k", "block_m"))
            try:
                if kernel not in cells_by_kernel:
                    cells_by_kernel[kernel] = self.translator.cells(row)
            except UnfitError as error:
                causes.append(str(error))
            else:
                return _Offer(row, row.problem.size, key_cells, cells_by_kernel[kernel], gain(row))
        first = rows[0]
        return _Offer(
            first, first.problem.size, key_cells, kernel_cells={}, gain=gain(first), cause=causes[0]
        )

    def _decide_series(self, variants: list[Variant], aiter_rows: RecordsBySize) -> None:
        """Runs every check on the offers of one series, and then records the decisions."""
        offers = [offer for variant in variants for offer in variant]
        n = getattr(offers[0].row.problem, "N", 0)  # AITER's rounding of M depends on a GEMM's N
        for offer in offers:
            self._hold_for_own_faults(offer, n, aiter_rows)
        self._hold_for_losses(offers, n, aiter_rows)
        self._hold_for_wrong_results(offers, n)
        if self.format.order is Order.CPP:  # AITER's C++ chooses this table's kernels
            self._hold_for_foreign_splits(offers, aiter_rows)
        # If AITER's lookup ignores a type column, its rows in this series may be of other types.
        aiter_may_have_other_types = aiter_rows and self._type_column
        if len(variants) > 1 or aiter_may_have_other_types:
            self._hold_for_other_types(variants, n, aiter_rows)
            self._hold_for_duplicate_keys(variants)
        for offer in offers:
            if shipped := self._row_with_same_kernel(offer, aiter_rows):
                decision = Decision(offer.row, RowOutcome.SHIPPED, other=shipped["place"])
            elif offer.cause:
                decision = Decision(offer.row, RowOutcome.HELD, offer.cause, offer.cause_place)
            else:
                decision = self._export(offer, aiter_rows)
            self.decisions.append(decision)

    def _place_of_replaced_row(self, offer: _Offer, aiter_rows: RecordsBySize) -> str:
        """Returns the `file:line` of AITER's row with the offer's whole key, or an empty string."""
        for record in aiter_rows.get(offer.size, ()):
            if self._has_same_type(record, offer) and not record.get(TAG):  # our rows have no tag
                return record["place"]
        return ""

    def _has_same_type(self, record: Record, offer: _Offer) -> bool:
        """Returns whether the two agree in the key column that AITER's lookup ignores, if any."""
        return record.get(self._type_column) == offer.key_cells.get(self._type_column)

    def _row_with_same_kernel(self, offer: _Offer, aiter_rows: RecordsBySize) -> Record | None:
        """Returns AITER's row for the offer's shape, if that row already runs the same kernel."""
        if offer.size not in aiter_rows:
            return None
        # AITER's table could name our kernel in two ways: by the cells that we would export, or, if
        # our row was imported from that table, by its original cells. An imported row has those
        # even if it cannot be exported.
        spellings = [offer.kernel_cells] if offer.kernel_cells else []
        if offer.row.is_imported:
            spellings.append(record_of(offer.row, self.format))
        columns = [name for name in offer.key_cells if name != self.format.axis]
        for record in aiter_rows[offer.size]:
            has_same_key = all(record.get(name) == offer.key_cells[name] for name in columns)
            if has_same_key and any(_runs_same_kernel(record, cells) for cells in spellings):
                return record
        return None

    def _hold_for_own_faults(self, offer: _Offer, n: int, aiter_rows: RecordsBySize) -> None:
        """Holds an offer back for any cause that does not depend on our other rows."""
        if offer.cause:
            return
        row, sizes_tried = offer.row, self._sizes_tried(offer.size, n)
        if row.status is RowStatus.SLOW:
            offer.hold("verification found it slower than AITER; tune it again")
        elif trust.accuracy_error(row):
            offer.hold("its error is over the limit")
        elif offer.size not in sizes_tried:
            offer.hold(f"this AITER never asks for this {self.format.axis}")
        elif row.problem in self._permissions.judged:
            return  # the remaining checks compare with AITER, which is not this row's baseline
        elif self._is_stale(row):
            offer.hold(
                "it was raced against another AITER, or by an earlier release of tune; "
                "`tune nightly` times it again"
            )
        elif offer.gain is None:
            sizes_with_row = [size for size in sizes_tried if size in aiter_rows]
            if sizes_with_row:
                place = aiter_rows[sizes_with_row[0]][0]["place"]
                offer.hold("it was not raced against AITER, whose row stays", place)
            elif not self._permissions.unraced:
                offer.hold(
                    "it was not raced against AITER; tune it beside AITER, or pass --unraced"
                )
        elif trust.time_error(row):
            offer.hold("its time is implausible")
        elif offer.gain <= margin(row):
            place = self._place_of_replaced_row(offer, aiter_rows)
            offer.hold("it does not beat AITER by more than noise", place)

    def _is_stale(self, row: Row) -> bool:
        """Returns whether AITER's kernel for the shape may have changed since the row was timed."""
        timed_against = row["baseline_version"]
        if not timed_against:
            return False
        device = describe(*row.device_key)
        return timed_against != self.install.baseline_version(row.problem, device)

    def _hold_for_losses(self, offers: list[_Offer], n: int, aiter_rows: RecordsBySize) -> None:
        """Holds back a row that AITER would also use for a shape at which AITER was faster.

        Suppose that AITER beat all our kernels at M = 48, and has no row for that size. Its lookup
        goes on to M = 64, so a row of ours at M = 64 would take over the calls with M = 48.
        """
        loser_by_size: dict[int, Row] = {}
        for offer in offers:
            has_lost = offer.gain is not None and offer.gain < -margin(offer.row)
            if has_lost or offer.row.status is RowStatus.SLOW:
                for size in self._sizes_tried(offer.size, n):
                    loser_by_size[size] = offer.row
                    if size in aiter_rows:  # AITER's lookup ends at its own row.
                        break
        for offer in offers:
            if loser := loser_by_size.get(offer.size):
                offer.hold("it would also serve a shape at which AITER was faster", loser.place)

    def _hold_for_wrong_results(self, offers: list[_Offer], n: int) -> None:
        """Holds back a row that would run its kernel on a shape for which that kernel was wrong."""
        series = key_of(offers[0].key_cells, self.series_columns)
        for refutation in self._refutations_by_series.get(series, ()):
            sizes_tried = self._sizes_tried(refutation.problem.size, n)
            for offer in offers:
                if offer.size in sizes_tried and policy.refutation_of(offer.row, [refutation]):
                    cause = "it would also serve a shape at which it was wrong"
                    offer.hold(cause, refutation.place)

    def _hold_for_foreign_splits(self, offers: list[_Offer], aiter_rows: RecordsBySize) -> None:
        """Holds back a row whose kernel would be launched with a split-K that it cannot run.

        AITER looks a call up twice: its Python reads `splitK`, and its C++ reads the kernel. The
        two round M differently. For M = 70, Python may find AITER's row for M = 80, while C++ finds
        our row for M = 128. Our kernel then runs with the split of AITER's row.
        """
        offer_by_size = {offer.size: offer for offer in offers if not offer.cause}
        for size, records in aiter_rows.items():
            # Find the sizes at which C++ looks, for the calls that take their split from this row.
            # C++ tries its rounded M last, and does not round by N.
            sizes_in_cpp = {self._sizes_tried(size, 0)[-1]}
            if size == 8192:  # If N is over 4096, Python also reads this row for any larger M.
                sizes_in_cpp |= {16384, formats.LARGEST_IN_CPP}
            for size_in_cpp in sizes_in_cpp - {size}:
                offer = offer_by_size.get(size_in_cpp)
                for record in records:
                    if offer and not self._can_take_split(offer.row, record):
                        cause = (
                            "AITER would give its kernel another row's split, which it cannot run"
                        )
                        offer.hold(cause, record["place"])

    def _can_take_split(self, row: Row, record: Record) -> bool:
        """Returns whether the kernel of our `row` can run with the `splitK` of AITER's `record`."""
        if record.get("splitK", "") in ("", "0"):
            return True
        split_cell = min(int(float(record["splitK"])), _MAX_SPLIT_EXPONENT)
        candidate = row.candidate._replace(split_k=self.format.split.read(split_cell))
        return not registry.why_invalid(row.problem, describe(*row.device_key), candidate)

    def _hold_for_other_types(
        self, variants: list[Variant], n: int, aiter_rows: RecordsBySize
    ) -> None:
        """Holds back a row that would also change the kernel of another type or activation.

        For example, AITER's lookup may ignore whether a layer is int8 or fp8, so that an int8 row
        also answers fp8 calls. Such a row is exported only if the same kernel won at that size for
        each other type that we have rows for.
        """
        cause = (
            "it would change the kernel of another type or activation, for which it was not timed"
        )
        variants = _with_bias_first(variants)
        # For each variant, these are the offers that passed the earlier checks, by size.
        passed = [
            {offer.size: offer for offer in variant if not offer.cause} for variant in variants
        ]
        for variant, own_passed in zip(variants, passed, strict=True):
            # Collect the offers of the other types, and the sizes that their calls look up.
            own_types = _types(variant[0].row)
            others_passed = []
            other_offer_by_size: dict[int, _Offer] = {}
            for other, other_passed in zip(variants, passed, strict=True):
                if _types(other[0].row) != own_types:
                    others_passed.append(other_passed)
                    for other_offer in other:
                        sizes_tried = self._sizes_tried(other_offer.size, n)
                        other_offer_by_size |= dict.fromkeys(sizes_tried, other_offer)
            for offer in own_passed.values():
                if _all_chose_same_kernel(offer, others_passed):
                    continue
                if offer.size in other_offer_by_size:
                    offer.hold(cause, other_offer_by_size[offer.size].row.place)
                elif shadowed := self._shadowed_row_of_other_type(offer, n, aiter_rows):
                    offer.hold(cause, shadowed["place"])

    def _shadowed_row_of_other_type(
        self, offer: _Offer, n: int, aiter_rows: RecordsBySize
    ) -> Record | None:
        """Returns a row of AITER's, for another type, whose calls the offer would take over.

        A row that runs the offer's kernel does not count, since its calls would not change.
        """
        for size in self._sizes_tried(offer.size, n):
            for record in aiter_rows.get(size, ()):
                is_other_type = not self._has_same_type(record, offer)
                if is_other_type and not _runs_same_kernel(record, offer.kernel_cells):
                    return record
        return None

    def _hold_for_duplicate_keys(self, variants: list[Variant]) -> None:
        """Keeps one offer for each of AITER's keys, and holds back the others.

        Two offers can have one key if they differ only in a bias, for example. The offer with the
        bias is then kept, because its kernel is as good without one.
        """
        first_offer_by_key: dict[tuple[int, str], _Offer] = {}
        for variant in _with_bias_first(variants):
            for offer in variant:
                if offer.cause:
                    continue
                key = offer.size, offer.key_cells.get(self._type_column, "")
                first = first_offer_by_key.setdefault(key, offer)
                if first is not offer:
                    offer.hold("another of your rows has the same key in AITER", first.row.place)

    def _export(self, offer: _Offer, aiter_rows: RecordsBySize) -> Decision:
        """Appends the offer to `records`, and its kernel to AITER's kernel list if it is new."""
        row, kernel_cells = offer.row, offer.kernel_cells
        # `add_missing_kernel` searches AITER's whole kernel list, so it is called only once for
        # each kernel. The offers of one kernel share the dict `kernel_cells`, and so all see the
        # mark.
        if "is_listed" not in kernel_cells:
            kernel_cells |= self.translator.add_missing_kernel(row, kernel_cells) | {
                "is_listed": "1"
            }
        figures = {name: row.cells.get(name) or "0" for name in _FIGURES}
        figures["err_ratio"] = figures["errRatio"]  # AITER's tables use both spellings.
        size_cell = {self.format.axis: str(offer.size)}
        self.records.append(offer.key_cells | figures | size_cell | kernel_cells)
        outcome = RowOutcome.UNRACED if offer.gain is None else RowOutcome.FASTER
        return Decision(row, outcome, other=self._place_of_replaced_row(offer, aiter_rows))


def table_of(row: Row) -> Format | None:
    """Returns which of AITER's tables a row belongs in, or None if there is no such table.

    A GEMM with a batch of one is the same `Problem` as an unbatched GEMM. So for a row that was
    imported from AITER, only the kernel's name tells whether it belongs in a batched table.
    """
    if not row.gfx.startswith("gfx"):  # not an AMD GPU
        return None
    if row.is_imported:
        kernel_format = format_of_kernel(row["kernelName"])
        if kernel_format and "B" in kernel_format.shape_columns:  # only batched tables have `B`
            return kernel_format
    return formats.format_of(row.problem)


def gain(row: Row) -> float | None:
    """Returns 0.1 if AITER's own op took 10% longer than the row, or None if it was not timed."""
    return row.gain - 1 if row.gain else None


def margin(row: Row) -> float:
    """Returns the smallest gain that counts, given the noise of the row's timings."""
    return max(REPLACEMENT_GAIN, row.number("noise") or 0)


def _with_bias_first(variants: list[Variant]) -> list[Variant]:
    return sorted(variants, key=lambda variant: not getattr(variant[0].row.problem, "bias", False))


def _types(row: Row) -> dict[str, object]:
    """Returns the fields that tell two variants' types apart: all but size, bias and routing."""
    ignored = (row.problem.axis, "bias", "routing")
    return {name: value for name, value in row.problem.fields().items() if name not in ignored}


def _all_chose_same_kernel(offer: _Offer, other_types: Sequence[Mapping[int, _Offer]]) -> bool:
    """Returns whether there are other types, and each offers the same kernel at this size."""
    return bool(other_types) and all(
        offer.size in by_size and by_size[offer.size].kernel == offer.kernel
        for by_size in other_types
    )


def _runs_same_kernel(first: Record, second: Record) -> bool:
    """Compares the kernel columns that both records have. AITER writes `Null` for an empty cell."""
    shared = (name for name in _KERNEL_COLUMNS if name in first and name in second)
    return all(
        first[name].replace("Null", "") == second[name].replace("Null", "") for name in shared
    )
