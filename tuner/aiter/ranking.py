"""Orders AITER's own kernels by the votes of the rows that AITER ships.

Each shipped row near the shape votes for its winner, and gives a smaller vote to kernels with a
similar tile and name. Shipped winners therefore come first, and similar kernels next. A score is a
share of the votes and says nothing about time, so a race simply times the highest-scoring kernels.
"""

import functools
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from tuner.aiter import limits
from tuner.aiter.formats import Format
from tuner.aiter.inventory import MAX_SPLIT_K, Inventory, MoeListing
from tuner.aiter.own_kernels import (
    AiterKernel,
    KernelColumns,
    MoeKernels,
    gemm_kernel,
    parse_gemm,
    parse_moe,
)
from tuner.devices import Device
from tuner.kernels.candidate import Candidate
from tuner.kernels.grid import Rules, apply_rules
from tuner.ops.gemm import Gemm
from tuner.ops.moe import Moe
from tuner.ops.problem import Problem

Scored = list[tuple[float, Candidate]]
"""Candidates, each with its share of the votes."""

# These words of a name spell types and other facts that all kernels for one layer share.
_SHARED_WORD = re.compile(r"t?|[aw](fp|bf|int)\d+|silu|gelu|Quant\d|split|k\d+")


@dataclass(frozen=True)
class VotingRules:
    """Says how votes spread.

    The values were chosen on AITER's shipped rows, hiding each layer's own rows while it was
    ranked.
    """

    voted: int = 64
    """How many of the winners with the most votes pass them on to similar kernels."""
    axis_scale: float = 1.0
    """The log2 distance in M or tokens at which a row's vote has fallen to 1/e."""
    size_scale: float = 1.5
    """The log2 distance in the other sizes at which a row's vote has fallen to 1/e."""
    other_kind: float = 2.0
    """The distance that a different type adds, and that a different GPU adds."""
    tile_decay: float = 1.5
    """How much the log of a vote falls for each doubling of a side of the tile."""
    split_decay: float = 1.5
    """How much the log of a vote falls for each doubling of the split."""
    word_decay: float = 1.0
    """How much the log of a vote falls for each word that only one of two names has."""
    other_generator: float = 0.0005
    """The share of a vote that goes to a kernel of another generator with the same tile."""
    stages: int = 40
    """How many leaders of each MoE stage are paired with each other."""


FITTED = VotingRules()


class _Voters(NamedTuple):
    """The shipped rows of one table. Each array has an entry for each row."""

    log_sizes: Any
    kinds: list[tuple[object, ...]]
    kind_numbers: Any
    """The place of each row's `Problem.kind` in `kinds`."""
    gpu_distances: Any
    winners: list[Candidate]
    winner_numbers: Any
    """The place of each row's kernel in `winners`."""


class _ScoredStage(NamedTuple):
    score: float
    kernel: AiterKernel
    block_m: int


class Ranker:
    """Ranks the kernels of one AITER for one device."""

    def __init__(self, inventory: Inventory, device: Device, rules: VotingRules = FITTED) -> None:
        self._inventory = inventory
        self._device = device
        self._rules = rules
        self._voters = functools.cache(self._read_voters)

    def rank(
        self, problem: Problem, format: Format, *, as_new_layer: bool = False
    ) -> tuple[Scored, Counter[str]]:
        """Returns the valid candidates, best first, and the count of the others by cause.

        With `as_new_layer`, the rows that have the problem's weight shape do not vote.
        """
        votes = self._votes(problem, format, as_new_layer)
        if isinstance(problem, Moe):
            scored, rejected = self._score_layers(problem, votes)
        else:
            assert isinstance(problem, Gemm)
            scored, rejected = self._score_gemms(problem, format, votes)
        return sorted(scored, key=lambda item: -item[0]), rejected

    def _votes(self, problem: Problem, format: Format, as_new_layer: bool) -> Scored:
        """Returns the shipped winners with the most votes for this shape."""
        if not self._inventory.winners(format):
            return []
        rules, voters, own_sizes = self._rules, self._voters(format), _log_sizes(problem)
        scales = np.array([rules.axis_scale] + [rules.size_scale] * (len(own_sizes) - 1))
        distances = np.linalg.norm((voters.log_sizes - own_sizes) / scales, axis=1)
        differences = [
            sum(theirs != ours for theirs, ours in zip(kind, problem.kind, strict=True))
            for kind in voters.kinds
        ]
        kind_distances = np.minimum(differences, 2)[voters.kind_numbers]
        distances += rules.other_kind * (kind_distances + voters.gpu_distances)
        if as_new_layer:
            distances += 1000 * (voters.log_sizes[:, -2:] == own_sizes[-2:]).all(axis=1)
        totals = np.bincount(voters.winner_numbers, np.exp(distances.min() - distances))
        leaders = np.argsort(-totals, kind="stable")[: rules.voted]
        return [(totals[at] / totals[leaders].sum(), voters.winners[at]) for at in leaders]

    def _read_voters(self, format: Format) -> _Voters:
        rows, candidates = zip(*self._inventory.winners(format), strict=True)
        gfx, cu_num = self._device.key
        return _Voters(
            np.array([_log_sizes(row.problem) for row in rows]),
            *_numbered([row.problem.kind for row in rows]),
            np.array([(row.gfx != gfx) + (row.cu_num != cu_num) / 2 for row in rows]),
            *_numbered(candidates),
        )

    def _score_gemms(
        self, problem: Gemm, format: Format, votes: Scored
    ) -> tuple[Scored, Counter[str]]:
        """Returns each valid GEMM kernel and split with its score, and the rejections by cause.

        The arrays here have a row for each split and a column for each kernel.
        """
        listed = self._inventory.gemm_kernels(problem, format)
        k = _columns(tuple(listed))
        splits = np.arange(1, MAX_SPLIT_K + 1)[:, None]
        is_listed = np.zeros((len(splits), len(listed)), bool)
        for place, entry in enumerate(listed.values()):
            is_listed[[count - 1 for count in entry.splits if count <= MAX_SPLIT_K], place] = True

        def rules() -> Rules:
            yield "unlisted", is_listed
            yield from limits.gemm_rules(k, splits, problem, self._device, self._inventory.install)
            yield from limits.gemm_search_rules(k, splits, problem, self._device)

        is_valid, rejected = apply_rules(rules(), is_listed.shape)
        del rejected["unlisted"]
        split_distances = np.abs(np.log2(splits) - np.log2([c.split_k for _, c in votes]))
        weights = np.exp(-self._rules.split_decay * split_distances) * [vote for vote, _ in votes]
        voted = [parse_gemm(c.kernel) or gemm_kernel("ck", c.kernel) for _, c in votes]
        scores = weights @ self._likeness(k, voted).T + 1e-9 / splits
        # A generator may have no shipped row, so the best kernel of each one gets an early try.
        early_score = (scores * is_valid).max(initial=0) / 8
        for generator in set(k.generator):
            own = scores * (is_valid & (k.generator == generator))
            if own.any():
                scores.flat[own.argmax()] = max(own.max(), early_score)
        return [
            (scores[row, column], k.kernels[column].candidate(int(row) + 1))
            for row, column in zip(*np.nonzero(is_valid), strict=True)
        ], rejected

    def _score_layers(self, problem: Moe, votes: Scored) -> tuple[Scored, Counter[str]]:
        listing = self._inventory.moe_kernels(problem)
        one_stage_votes: dict[AiterKernel, float] = defaultdict(float)
        pair_votes: dict[MoeKernels, float] = defaultdict(float)
        for vote, candidate in votes:
            layer = parse_moe(candidate.kernel)
            if layer and layer.is_one_stage:
                one_stage_votes[layer.stages[0]] += vote
            elif layer:
                pair_votes[layer] += vote

        layers = list(listing.one_stage)
        k = _columns(tuple(layer.stages[0] for layer in layers))
        flat = np.array([layer.flat for layer in layers])
        is_valid, rejected = apply_rules(limits.one_stage_rules(k, flat, problem), (len(layers),))
        scores = self._support(k, one_stage_votes)
        scored = [(scores[at], layers[at].candidate()) for at in np.flatnonzero(is_valid)]

        firsts, firsts_rejected = self._score_stage(problem, 1, listing, pair_votes)
        seconds, seconds_rejected = self._score_stage(problem, 2, listing, pair_votes)
        two_stage_share = sum(pair_votes.values()) + 1e-3
        for first, second in self._pairs(firsts, seconds, listing):
            layer = MoeKernels(first.block_m, (first.kernel, second.kernel))
            # Half of a pair's score comes from its stages alone, and half from rows with both.
            score = (first.score * second.score / two_stage_share + pair_votes.get(layer, 0)) / 2
            for split_k in limits.stage_splits(first.kernel, problem):
                scored.append((score / split_k, layer.candidate(split_k)))
        return scored, rejected + firsts_rejected + seconds_rejected

    def _score_stage(
        self, problem: Moe, stage: int, listing: MoeListing, pair_votes: dict[MoeKernels, float]
    ) -> tuple[list[_ScoredStage], Counter[str]]:
        """Returns the valid kernels of stage 1 or 2, best first, and the others' causes."""
        votes: dict[AiterKernel, float] = defaultdict(float)
        for layer, vote in pair_votes.items():
            votes[layer.stages[stage - 1]] += vote
        listed = list(listing.stages[stage - 1])
        k = _columns(tuple(kernel for kernel, _ in listed))
        is_valid, rejected = apply_rules(limits.stage_rules(k, stage, problem), (len(listed),))
        scores = self._support(k, votes)
        order = np.argsort(-scores, kind="stable")
        return [_ScoredStage(scores[at], *listed[at]) for at in order if is_valid[at]], rejected

    def _pairs(
        self, firsts: list[_ScoredStage], seconds: list[_ScoredStage], listing: MoeListing
    ) -> list[tuple[_ScoredStage, _ScoredStage]]:
        """Returns the pairs of stages to score.

        Each of the best `rules.stages` first stages is paired with that many second stages of each
        compatible generator. Any later first stage gets only the best one.
        """
        partners: dict[tuple[str, int], list[_ScoredStage]] = defaultdict(list)
        for second in seconds:
            partners[second.kernel.generator, second.block_m].append(second)
        pairs = []
        for place, first in enumerate(firsts):
            count = self._rules.stages if place < self._rules.stages else 1
            for generator in sorted(listing.partners.get(first.kernel.generator, ())):
                for second in partners[generator, first.block_m][:count]:
                    if limits.can_pair(first.kernel, second.kernel):
                        pairs.append((first, second))
        return pairs

    def _support(self, k: KernelColumns, votes: dict[AiterKernel, float]) -> Any:
        """Returns the share of the votes that reaches each kernel. It is never quite zero."""
        return self._likeness(k, list(votes)) @ list(votes.values()) + 1e-6

    def _likeness(self, k: KernelColumns, voted: Sequence[AiterKernel]) -> Any:
        """Returns a number from 0 to 1 for each kernel (down) and each voted kernel (across)."""
        rules, theirs = self._rules, KernelColumns(voted)
        doublings = np.abs(np.log2(k.tile)[:, None] - np.log2(theirs.tile))
        is_side_known = (k.tile[:, None] > 1) & (theirs.tile > 1)
        by_tile = np.exp(-rules.tile_decay * (doublings * is_side_known).sum(2))

        vocabulary, our_words = _word_table(k)
        their_words = _has_words(voted, vocabulary)
        their_counts = [len(_words(kernel)) for kernel in voted]
        differing = our_words.sum(1)[:, None] + their_counts - 2 * (our_words @ their_words.T)
        by_name = np.exp(-rules.word_decay * differing)
        is_same_generator = k.generator[:, None] == theirs.generator
        return by_tile * np.where(is_same_generator, by_name, rules.other_generator)


_columns = functools.lru_cache(maxsize=64)(KernelColumns)


@functools.cache
def _words(kernel: AiterKernel) -> frozenset[str]:
    """Returns the parts of a name that set a kernel apart, other than its tile and its types."""
    tile = "x".join(str(side) for side in kernel.tile if side > 1)
    name = re.sub(r"_ZN5aiter\d+|E$", "", kernel.name).replace(tile, "", 1)
    words = set()
    for word in name.split("_"):
        if re.fullmatch(r"\d(x\d){3,}", word):  # CK Tile and FlyDSL join options with "x"
            words |= {f"{at}={option}" for at, option in enumerate(word.split("x"))}
        elif not _SHARED_WORD.fullmatch(word):
            words.add(word)
    return frozenset(words)


@functools.lru_cache(maxsize=64)
def _word_table(k: KernelColumns) -> tuple[dict[str, int], Any]:
    """Returns a number for each word in these kernels' names, and which kernel has which word."""
    words = sorted({word for kernel in k.kernels for word in _words(kernel)})
    vocabulary = {word: number for number, word in enumerate(words)}
    return vocabulary, _has_words(k.kernels, vocabulary)


def _has_words(kernels: Sequence[AiterKernel], vocabulary: dict[str, int]) -> Any:
    table = np.zeros((len(kernels), len(vocabulary)), np.float32)
    for place, kernel in enumerate(kernels):
        table[place, [vocabulary[word] for word in _words(kernel) if word in vocabulary]] = 1
    return table


def _numbered(values: Sequence[Any]) -> tuple[list[Any], Any]:
    """Returns the distinct values, and the place of each value among them."""
    places: dict[Any, int] = {}
    numbers = [places.setdefault(value, len(places)) for value in values]
    return list(places), np.array(numbers)


def _log_sizes(problem: Problem) -> Any:
    """Returns log2 of the sizes, with the axis first and the two sizes of the weights last."""
    if isinstance(problem, Moe):
        rows = problem.tokens * problem.topk / problem.experts
        return np.log2([problem.tokens, max(rows, 1), problem.model_dim, problem.inter_dim])
    return np.log2(problem.sizes())
