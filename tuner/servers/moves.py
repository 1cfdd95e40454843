"""Decides which of vLLM's layers an export moves from torch to AITER.

vLLM runs a rowwise fp8 layer with `torch._scaled_mm` until AITER's table has any row for its N and
K. One row then moves the layer to AITER at every size. So such a series is raced against torch, and
an export takes either all of its rows or none.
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
    """AITER's table, for a layer that the server runs with torch today."""

    def defaults(
        self, problem: Problem, device: Device, *, deterministic: bool = False
    ) -> Iterator[Candidate]:
        yield TORCH

    def baseline_version(self, problem: Problem, device: Device) -> str:
        return TORCH.kernel


class Move(NamedTuple):
    """The verdict on a series whose rows would change the kernel that vLLM loads for a layer."""

    offered: Sequence[Sequence[Row]]
    """The rows that were offered for each of its shapes."""
    serving: Mapping[int, Row]
    """The rows to export, by size. It is empty if the layer stays with torch."""
    why_not: Reason | None = None


def is_raced_against_torch(row: Row) -> bool:
    return row["baseline_version"] == TORCH.kernel


def decide_moves(
    tables: Tables, offers: Offers, install: Install, permissions: Permissions
) -> list[Move]:
    """Returns a verdict on each offered series that would change one of vLLM's routes."""
    moves = []
    for device in filter(lambda device: device.is_amd, offers.devices):
        serving = Serving(device, aiter=facts_of(install, device))
        own = (rows for rows in offers.shapes if rows[0].device_key == device.key)
        gemms = (rows for rows in own if isinstance(rows[0].problem, Gemm))
        for shapes in grouped(gemms, lambda rows: series_of(rows[0].problem)).values():
            series = shapes[0][0].problem.resized(1)
            if isinstance(series, Gemm) and _changes_route(series, serving.aiter):
                judge = _MoveJudge(series, serving, tables, install)
                moves.append(judge.decide(shapes, offers.refutations, permissions))
    return moves


def _changes_route(gemm: Gemm, facts: AiterFacts) -> bool:
    weights = gemm.N, gemm.K
    if gemm.scheme == schemes.MXFP4:
        return weights not in facts.mxfp4_rows
    if gemm.scheme != schemes.FP8_ROWWISE or gemm.batched or weights in facts.preshuffled_rows:
        return False
    return gemm.preshuffle or weights not in facts.plain_rows


@dataclass(frozen=True)
class _MoveJudge:
    series: Gemm
    serving: Serving
    tables: Tables
    install: Install

    def decide(
        self, shapes: list[Sequence[Row]], refutations: Sequence[Row], permissions: Permissions
    ) -> Move:
        today = vllm.route_gemm("", common.plain(self.series), self.serving).route
        raced = [list(filter(is_raced_against_torch, rows)) for rows in shapes]
        raced = [rows[:1] for rows in raced if rows and rows[0].gain and trusted_us(rows[0])]
        if not (self.series.preshuffle and today.can_move and raced):
            text = "it would move vLLM's layer away from a kernel that it was not timed against"
            return Move(shapes, {}, Reason("not raced", text, _TUNE_FOR_VLLM))
        judged = frozenset(rows[0].problem for rows in raced)
        plan = Plan(self.install, formats.PRESHUFFLE, replace(permissions, judged=judged))
        plan.add(raced, refutations)
        fit = {d.row.problem.size: d.row for d in plan.decisions if d.is_exported}
        reason = self._why_stays([rows[0] for rows in raced], fit)
        return Move(shapes, {} if reason else fit, reason)

    def _why_stays(self, raced: Sequence[Row], fit: Mapping[int, Row]) -> Reason | None:
        """Returns why the layer stays with torch, or None if it moves to AITER.

        It moves if no row lost to torch, and the served sizes gain more than they do with
        TunableOp.
        """
        stays = "so vLLM's layer stays with torch at every size"
        if lost := [row for row in raced if (row.gain or 0) < 1 / (1 + REPLACEMENT_GAIN)]:
            return Reason("lost", f"torch is faster at M={lost[0].problem.size}, {stays}")
        gains = []
        for size in served_sizes(vllm.NAME):
            if not (row := serving_row(fit, self.install, self.series.resized(size))):
                text = f"no row can serve M={size}, {stays}"
                return Reason("incomplete", text, f"{_TUNE_FOR_VLLM}, and without --tokens")
            gains.append(row.gain or 1)
        tuned_torch = statistics.geometric_mean(
            map(self._gain_of_tunableop, served_sizes(vllm.NAME))
        )
        if statistics.geometric_mean(gains) <= max(1, tuned_torch) * (1 + REPLACEMENT_GAIN):
            return Reason("no gain", f"torch is as fast over the served sizes, {stays}")
        return None

    def _gain_of_tunableop(self, size: int) -> float:
        """Returns the gain of TunableOp's row at this size, or 1 if it has none.

        Both tables' rows were timed against the same call of torch, so their gains are comparable.
        """
        problem = common.plain(self.series).resized(size)
        answer, _ = first_usable(TunableOp().lookup(self.tables, problem, self.serving.device))
        return (answer.row.gain or 1) if answer and answer.row else 1


def serving_row(rows: Mapping[int, Row], install: Install, call: Gemm) -> Row | None:
    """Returns the row that AITER's lookup would find for a call, among `rows` by size."""
    tried = install.sizes_tried(formats.PRESHUFFLE, call.M, call.N)
    return next((rows[size] for size in tried if size in rows), None)
