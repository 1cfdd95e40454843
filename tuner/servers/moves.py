"""Decides which of vLLM's layers an export moves from torch to AITER.

vLLM runs a rowwise fp8 layer with `torch._scaled_mm` until AITER's table has any row for its N and
K. Once there is one such row, vLLM calls AITER for that layer at every M, and we say that the layer
*moves*. A row that is faster at M = 16 could thus slow the layer at M = 4096.

Such a layer's rows are therefore timed against torch, and not against AITER's default. The export
then calls `decide_moves`, and takes either rows that cover all of the layer's sizes, or none.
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
        """Yields the kernel that runs without our row, which the tuned kernels must beat."""
        yield TORCH

    def baseline_version(self, problem: Problem, device: Device) -> str:
        """Returns the mark by which `is_raced_against_torch` knows this consumer's rows."""
        return TORCH.kernel


class Move(NamedTuple):
    """Says whether one layer moves to AITER, and with which rows."""

    offered: Sequence[Sequence[Row]]
    """For each size of the layer, the rows that could be exported."""
    exported_rows: Mapping[int, Row]
    """The rows to export, by size. It is empty if the layer stays with torch."""
    why_not: Reason | None = None
    """Why the layer stays with torch, or None if it moves."""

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
        server = Serving(device, aiter=facts_of(install, device))
        # `offers.shapes` has a list of rows for each shape. A series is one layer at all its sizes.
        on_device = (rows for rows in offers.shapes if rows[0].device_key == device.key)
        gemms = (rows for rows in on_device if isinstance(rows[0].problem, Gemm))
        for offered in grouped(gemms, lambda rows: series_of(rows[0].problem)).values():
            any_row = offered[0][0]
            layer = any_row.problem.resized(1)
            if isinstance(layer, Gemm) and _changes_route(layer, server.aiter):
                judge = _MoveJudge(layer, server, tables, install)
                moves.append(judge.decide(offered, offers.refutations, permissions))
    return moves


def _changes_route(gemm: Gemm, facts: AiterFacts) -> bool:
    """Returns whether exporting a row for this GEMM could change which op vLLM calls.

    vLLM chooses the op by whether AITER's tables have rows for the layer's N and K. `facts` lists
    the pairs of N and K for which each table already has rows, as AITER ships it.
    """
    weights = gemm.N, gemm.K
    if gemm.scheme == schemes.MXFP4:  # vLLM also picks an MXFP4 layer's op by AITER's rows
        return weights not in facts.mxfp4_rows
    if gemm.scheme != schemes.FP8_ROWWISE or gemm.batched or weights in facts.preshuffled_rows:
        return False
    # AITER has one table for preshuffled weights and another for plain weights. vLLM prefers the
    # preshuffled table, so a new row there changes the op even if the plain table has rows.
    return gemm.preshuffle or weights not in facts.plain_rows


@dataclass(frozen=True)
class _MoveJudge:
    """Decides whether one layer moves."""

    layer: Gemm
    """The layer's shape at M = 1, which stands for all its sizes."""
    server: Serving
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
        # Find the op that vLLM calls today, when its weights are not preshuffled for AITER.
        current_route = vllm.route_gemm("", common.plain(self.layer), self.server).route
        raced = []  # For each size, this is the preferred row that was timed against torch.
        for rows in offered:
            row = next(filter(is_raced_against_torch, rows), None)
            if row and row.gain and trusted_us(row):  # it has both times, and ours is plausible
                raced.append(row)
        # We compare only one move: from torch to AITER's table for preshuffled weights. Any other
        # change of op has no timings to justify it.
        if not (self.layer.preshuffle and current_route.can_move and raced):
            text = "it would move vLLM's layer away from a kernel that it was not timed against"
            remedy = _TUNE_FOR_VLLM if current_route.can_move else ""
            return Move(offered, exported_rows={}, why_not=Reason("not raced", text, remedy))
        # `Plan` runs an export's usual checks, to drop the rows that AITER cannot run safely. Its
        # check that a row beats AITER is skipped for `judged` shapes, since these must beat torch.
        judged = frozenset(row.problem for row in raced)
        plan = Plan(self.install, formats.PRESHUFFLE, replace(permissions, judged=judged))
        plan.add([[row] for row in raced], refutations)
        safe_rows = (decision.row for decision in plan.decisions if decision.is_exported)
        exportable = {row.problem.size: row for row in safe_rows}
        if reason := self._why_stays(raced, exportable):
            return Move(offered, exported_rows={}, why_not=reason)
        return Move(offered, exported_rows=exportable)

    def _why_stays(self, raced: Sequence[Row], exportable: Mapping[int, Row]) -> Reason | None:
        """Returns why the layer stays with torch, or None if it moves to AITER.

        The layer moves only if all of these are true:

        - No row lost to torch.
        - Every size that vLLM runs has a row.
        - On average, the rows beat both torch and torch tuned by TunableOp. A layer that stays with
          torch can still use TunableOp's rows, so those are the alternative to moving.
        """
        stays = "so vLLM's layer stays with torch at every size"
        # A row's gain is torch's time divided by the row's. A gain between 1 / `margin` and
        # `margin` is a tie.
        margin = 1 + REPLACEMENT_GAIN
        lost = [row for row in raced if (row.gain or 0) < 1 / margin]
        if lost:
            return Reason("lost", f"torch is faster at M={lost[0].problem.size}, {stays}")
        sizes = served_sizes(vllm.NAME)
        gains = []
        for size in sizes:
            row = serving_row(exportable, self.install, self.layer.resized(size))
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
        problem = common.plain(self.layer).resized(size)
        answer, _ = first_usable(TunableOp().lookup(self.tables, problem, self.server.device))
        if answer is None or answer.row is None:
            return 1
        return answer.row.gain or 1


def serving_row(rows: Mapping[int, Row], install: Install, call: Gemm) -> Row | None:
    """Returns the row that AITER's lookup would find for a call, among `rows` by size."""
    tried = install.sizes_tried(formats.PRESHUFFLE, call.M, call.N)
    return next((rows[size] for size in tried if size in rows), None)
