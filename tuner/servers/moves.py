"""Decides which of vLLM's layers an export moves from torch to AITER.

vLLM runs a rowwise fp8 layer with `torch._scaled_mm` until AITER's table has any row for its N and
K. Once there is one such row, vLLM calls AITER for that layer at every M, and we say that the layer
*moves*. A row that is faster at M = 16 could thus slow the layer at M = 4096. So the layer's series
(its shapes at all values of M) is timed against torch instead of AITER's default, and an export
takes either all of the series' rows or none. A row's gain is torch's time divided by the row's.
"""

import statistics
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from tuner.aiter import formats
from tuner.aiter.consumer import Aiter
from tuner.aiter.export.plan import Permissions, Plan
from tuner.aiter.install import Install
from tuner.backends.vendor.gemm import UnshuffledGemm
from tuner.consumers.export import Offers
from tuner.consumers.tunableop import TunableOp
from tuner.devices import Device
from tuner.errors import Reason
from tuner.grouping import grouped
from tuner.kernels.candidate import Candidate
from tuner.measure.runoff import REPLACEMENT_GAIN
from tuner.ops import schemes
from tuner.ops.gemm import Gemm
from tuner.ops.problem import Problem
from tuner.servers import common, vllm
from tuner.servers.serving import AiterFacts, Serving, facts_of
from tuner.servers.sizes import served_sizes
from tuner.tables.answer import first_usable
from tuner.tables.row import Row, series_of
from tuner.tables.store import Tables
from tuner.tables.trust import trusted_us

TORCH = Candidate(UnshuffledGemm.backend, UnshuffledGemm.kernel)
_TUNE_FOR_VLLM = "tune the model with --for vllm"


@dataclass(frozen=True)
class AiterAgainstTorch(Aiter):
    """The AITER consumer with torch as its baseline, for a layer that vLLM runs with torch."""

    def defaults(
        self, problem: Problem, device: Device, *, deterministic: bool = False
    ) -> Iterator[Candidate]:
        yield TORCH

    def baseline_version(self, problem: Problem, device: Device) -> str:
        return TORCH.kernel


class Move(NamedTuple):
    """Says whether one layer moves to AITER, and with which rows."""

    offered: Sequence[Sequence[Row]]
    """For each size of the layer, the rows that could be exported."""
    serving: Mapping[int, Row]
    """The rows to export, by size. It is empty if the layer stays with torch."""
    why_not: Reason | None = None

    @property
    def was_raced(self) -> bool:
        """Whether any size of the layer was timed against torch."""
        return any(is_raced_against_torch(rows[0]) for rows in self.offered)


def is_raced_against_torch(row: Row) -> bool:
    return row["baseline_version"] == TORCH.kernel


def decide_moves(
    tables: Tables, offers: Offers, install: Install, permissions: Permissions
) -> list[Move]:
    """Returns a `Move` for each layer in `offers` whose rows would change vLLM's kernel."""
    moves = []
    for device in offers.devices:
        if not device.is_amd:
            continue
        serving = Serving(device, aiter=facts_of(install, device))
        on_device = (rows for rows in offers.shapes if rows[0].device_key == device.key)
        gemms = (rows for rows in on_device if isinstance(rows[0].problem, Gemm))
        for offered in grouped(gemms, lambda rows: series_of(rows[0].problem)).values():
            any_row = offered[0][0]
            series = any_row.problem.resized(1)
            if isinstance(series, Gemm) and _changes_route(series, serving.aiter):
                judge = _MoveJudge(series, serving, tables, install)
                moves.append(judge.decide(offered, offers.refutations, permissions))
    return moves


def _changes_route(gemm: Gemm, facts: AiterFacts) -> bool:
    """Returns whether exporting a row for this GEMM could change which op vLLM calls.

    vLLM chooses the op by whether AITER's tables have rows for the layer's N and K. `facts` lists
    the pairs of N and K for which each table already has rows, as AITER ships it.
    """
    weights = gemm.N, gemm.K
    if gemm.scheme == schemes.MXFP4:
        return weights not in facts.mxfp4_rows
    if gemm.scheme != schemes.FP8_ROWWISE or gemm.batched or weights in facts.preshuffled_rows:
        return False
    # AITER has one table for preshuffled weights and another for plain weights. vLLM prefers the
    # preshuffled table, so a new row there changes the op even if the plain table has rows.
    return gemm.preshuffle or weights not in facts.plain_rows


@dataclass(frozen=True)
class _MoveJudge:
    """Decides whether one layer moves."""

    series: Gemm
    """The layer's shape at M = 1, which stands for all its sizes."""
    serving: Serving
    tables: Tables
    install: Install

    def decide(
        self, offered: list[Sequence[Row]], refutations: Sequence[Row], permissions: Permissions
    ) -> Move:
        """Returns the layer's `Move`.

        Args:
            offered: For each size, the rows that could be exported, with the preferred row first.
            refutations: The records of kernels that gave a wrong result.
        """
        current_route = vllm.route_gemm("", common.plain(self.series), self.serving).route
        raced = []  # For each size, this is the preferred row that was timed against torch.
        for rows in offered:
            row = next(filter(is_raced_against_torch, rows), None)
            if row and row.gain and trusted_us(row):
                raced.append(row)
        if not (self.series.preshuffle and current_route.can_move and raced):
            text = "it would move vLLM's layer away from a kernel that it was not timed against"
            return Move(offered, {}, Reason("not raced", text, _TUNE_FOR_VLLM))
        # `Plan` is used only to drop the rows that AITER cannot run safely. `judged` turns its own
        # test of speed off for these shapes, because `_why_stays` compares them with torch.
        judged = frozenset(row.problem for row in raced)
        plan = Plan(self.install, formats.PRESHUFFLE, replace(permissions, judged=judged))
        plan.add([[row] for row in raced], refutations)
        safe_rows = (decision.row for decision in plan.decisions if decision.is_exported)
        exportable = {row.problem.size: row for row in safe_rows}
        reason = self._why_stays(raced, exportable)
        return Move(offered, {} if reason else exportable, reason)

    def _why_stays(self, raced: Sequence[Row], exportable: Mapping[int, Row]) -> Reason | None:
        """Returns why the layer stays with torch, or None if it moves to AITER.

        The layer moves only if all of these are true:

        - No row lost to torch.
        - Every size that vLLM runs has a row.
        - On average, the rows beat both torch and torch tuned by TunableOp. A layer that stays with
          torch can still use TunableOp's rows, so those are the alternative to moving.
        """
        stays = "so vLLM's layer stays with torch at every size"
        # A gain between 1 / `margin` and `margin` is a tie with torch.
        margin = 1 + REPLACEMENT_GAIN
        lost = [row for row in raced if (row.gain or 0) < 1 / margin]
        if lost:
            return Reason("lost", f"torch is faster at M={lost[0].problem.size}, {stays}")
        sizes, gains = served_sizes(vllm.NAME), []
        for size in sizes:
            row = serving_row(exportable, self.install, self.series.resized(size))
            if row is None:
                text = f"no row can serve M={size}, {stays}"
                return Reason("incomplete", text, f"{_TUNE_FOR_VLLM}, and without --tokens")
            gains.append(row.gain or 1)
        aiter_gain = statistics.geometric_mean(gains)
        tunableop_gain = statistics.geometric_mean(map(self._gain_of_tunableop, sizes))
        if aiter_gain <= max(1, tunableop_gain) * margin:
            return Reason("no gain", f"torch is as fast over the served sizes, {stays}")
        return None

    def _gain_of_tunableop(self, size: int) -> float:
        """Returns the gain of TunableOp's row at this size, or 1 if it has none.

        Both tables' rows were timed against the same call of torch, so their gains are comparable.
        """
        problem = common.plain(self.series).resized(size)
        answer, _ = first_usable(TunableOp().lookup(self.tables, problem, self.serving.device))
        if answer is None or answer.row is None:
            return 1
        return answer.row.gain or 1


def serving_row(rows: Mapping[int, Row], install: Install, call: Gemm) -> Row | None:
    """Returns the row that AITER's lookup would find for a call, among `rows` by size."""
    tried = install.sizes_tried(formats.PRESHUFFLE, call.M, call.N)
    return next((rows[size] for size in tried if size in rows), None)
