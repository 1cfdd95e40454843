"""Orders the kernels that AITER ships by how likely they are to win a shape, for the search.

We have no cost model for these kernels, so the tuned rows that AITER ships vote on them. Each row
votes for its kernel (a "winner"), and its vote shrinks with the distance from the row's shape to
the shape that we rank for. A winner then passes a smaller vote to each kernel with a similar tile
and name. Shipped winners therefore come first, and similar kernels next.

A score is a share of the votes and says nothing about time. The search measures the kernels
with the highest scores. Below, `k` holds many kernels as numpy arrays, and is not the dimension K.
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

# A word is a part of a kernel's name between underscores. These words do not count when names are
# compared, because they give types and other facts that all kernels for one layer share.
_IGNORED_WORD = re.compile(r"t?|[aw](fp|bf|int)\d+|silu|gelu|Quant\d|split|k\d+")


@dataclass(frozen=True)
class VotingRules:
    """Holds the constants that say how votes shrink with distance and spread to similar kernels.

    The values were chosen on the tables that the cost model is fitted to, by ranking each layer
    with its own rows hidden.
    """

    max_winners: int = 64
    """How many of the winners with the most votes pass them on to similar kernels."""
    batch_size_scale: float = 1.0
    """The log2 distance in M or tokens at which a row's vote has fallen to 1/e."""
    other_size_scale: float = 1.5
    """The log2 distance in the other sizes at which a row's vote has fallen to 1/e."""
    mismatch_distance: float = 2.0
    """What is added to a row's distance for another type, another layout or another GPU."""
    tile_decay: float = 1.5
    """How much the log of a vote falls for each doubling of a side of the tile."""
    split_decay: float = 1.5
    """How much the log of a vote falls for each doubling of the split."""
    word_decay: float = 1.0
    """How much the log of a vote falls for each word that only one of two names has."""
    other_generator_share: float = 0.0005
    """The share of a vote that goes to a kernel with the same tile but another generator. A
    generator is the tool that made a kernel, such as `asm` or `flydsl`."""
    paired_stages: int = 40
    """How many of the best kernels of each MoE stage are paired with each other."""


FITTED = VotingRules()


class _Voters(NamedTuple):
    """The shipped rows of one table. Each array has an entry for each row."""

    log_sizes: Any
    """The `_log_sizes` of each row's shape."""
    kinds: list[tuple[object, ...]]
    """The distinct values of `Problem.kind`, which is a shape's op, types and layouts."""
    kind_numbers: Any
    """The index in `kinds` of each row's kind."""
    gpu_distances: Any
    """0 for a row of this device, plus 1 for another architecture and 0.5 for another CU count."""
    winners: list[Candidate]
    """The distinct kernels of the rows."""
    winner_numbers: Any
    """The index in `winners` of each row's kernel."""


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
        """Returns the valid candidates, best first, and counts the rejected candidates by cause.

        `format` says which of AITER's tables votes. With `as_new_layer`, the rows of the problem's
        own layer do not vote, which tests the ranking on a layer that AITER has never tuned.
        """
        votes = self._votes(problem, format, as_new_layer)
        if isinstance(problem, Moe):
            scored, rejected = self._score_moe(problem, votes)
        else:
            assert isinstance(problem, Gemm)
            scored, rejected = self._score_gemms(problem, format, votes)
        return sorted(scored, key=lambda item: -item[0]), rejected

    def _votes(self, problem: Problem, format: Format, as_new_layer: bool) -> Scored:
        """Returns the shipped winners with the most votes for this shape. The votes sum to 1."""
        if not self._inventory.winners(format):
            return []
        voters = self._voters(format)
        distances = self._distances(voters, problem, as_new_layer)
        # A row's vote is exp(-distance). It is scaled to give the nearest row 1, so that the votes
        # cannot all underflow to 0.
        row_votes = np.exp(distances.min() - distances)
        totals = np.bincount(voters.winner_numbers, weights=row_votes)  # a sum for each winner
        leaders = np.argsort(-totals, kind="stable")[: self._rules.max_winners]
        leaders_total = totals[leaders].sum()
        return [(totals[index] / leaders_total, voters.winners[index]) for index in leaders]

    def _distances(self, voters: _Voters, problem: Problem, as_new_layer: bool) -> Any:
        """Returns how far each shipped row is from `problem`, in sizes, types and GPU."""
        rules, log_sizes = self._rules, _log_sizes(problem)
        scales = np.full(len(log_sizes), rules.other_size_scale)
        scales[0] = rules.batch_size_scale
        distances = np.linalg.norm((voters.log_sizes - log_sizes) / scales, axis=1)

        # Each differing type or layout counts as one step, up to two steps.
        differences = [_count_differences(kind, problem.kind) for kind in voters.kinds]
        kind_distances = np.minimum(differences, 2)[voters.kind_numbers]
        distances += rules.mismatch_distance * (kind_distances + voters.gpu_distances)

        if as_new_layer:
            # A layer is recognised by N and K, or by `model_dim` and `inter_dim`.
            weight_sizes = slice(2, 4) if isinstance(problem, Moe) else slice(1, 3)
            is_same_size = voters.log_sizes[:, weight_sizes] == log_sizes[weight_sizes]
            distances[is_same_size.all(axis=1)] += 1000  # too far away to have any vote
        return distances

    def _read_voters(self, format: Format) -> _Voters:
        rows, candidates = zip(*self._inventory.winners(format), strict=True)
        kinds, kind_numbers = _numbered([row.problem.kind for row in rows])
        winners, winner_numbers = _numbered(candidates)
        gfx, cu_num = self._device.key
        gfx_distances = np.array([0.0 if row.gfx == gfx else 1.0 for row in rows])
        cu_distances = np.array([0.0 if row.cu_num == cu_num else 0.5 for row in rows])
        return _Voters(
            log_sizes=np.array([_log_sizes(row.problem) for row in rows]),
            kinds=kinds,
            kind_numbers=kind_numbers,
            gpu_distances=gfx_distances + cu_distances,
            winners=winners,
            winner_numbers=winner_numbers,
        )

    def _score_gemms(
        self, problem: Gemm, format: Format, votes: Scored
    ) -> tuple[Scored, Counter[str]]:
        """Returns each valid GEMM kernel and split with its score, and the rejections by cause.

        The arrays here have a row for each split and a column for each kernel.
        """
        # AITER lists each kernel with the splits that it supports.
        listed = self._inventory.gemm_kernels(problem, format)
        k = _cached_columns(tuple(listed))
        splits = np.arange(1, MAX_SPLIT_K + 1)[:, None]
        is_listed = np.zeros((len(splits), len(listed)), bool)
        for column, entry in enumerate(listed.values()):
            rows = [split_k - 1 for split_k in entry.splits if split_k <= MAX_SPLIT_K]
            is_listed[rows, column] = True

        def rules() -> Rules:
            """Yields each cause of rejection, with a mask of the candidates that pass."""
            yield "unlisted", is_listed
            yield from limits.gemm_rules(k, splits, problem, self._device, self._inventory.install)
            yield from limits.gemm_search_rules(k, splits, problem, self._device)

        is_valid, rejected = apply_rules(rules(), is_listed.shape)
        del rejected["unlisted"]  # a split that a kernel does not have was never a candidate

        scores = self._gemm_scores_from_votes(k, splits, votes)
        _promote_best_of_each_generator(scores, k, is_valid)
        scored = [
            (scores[row, column], k.kernels[column].candidate(split_k=int(row) + 1))
            for row, column in zip(*np.nonzero(is_valid), strict=True)
        ]
        return scored, rejected

    def _gemm_scores_from_votes(self, k: KernelColumns, splits: Any, votes: Scored) -> Any:
        """Returns the scores as a matrix of [split, kernel].

        Each winner passes its vote to every kernel and split. The vote shrinks as the split differs
        from the winner's split, and as the kernel is less like the winner.
        """
        shares = [share for share, _ in votes]
        winners = [winner for _, winner in votes]
        # These two matrices are [split, winner]. Splits of 2 and 8 are two doublings apart.
        split_doublings = np.abs(np.log2(splits) - np.log2([w.split_k for w in winners]))
        votes_by_split = np.exp(-self._rules.split_decay * split_doublings) * shares
        # A CK winner is not among the kernels ranked here, so `parse_gemm` gives None for it. It
        # still passes votes to the kernels with a similar tile.
        winner_kernels = [parse_gemm(w.kernel) or gemm_kernel("ck", w.kernel) for w in winners]
        prefer_fewer_splits = 1e-9 / splits  # this only breaks ties
        likeness = self._likeness(k, winner_kernels)  # [kernel, winner]
        return votes_by_split @ likeness.T + prefer_fewer_splits

    def _score_moe(self, problem: Moe, votes: Scored) -> tuple[Scored, Counter[str]]:
        """Returns each valid MoE candidate with its score, and the rejections by cause.

        AITER runs a layer either as one fused kernel (one stage), or as a pair of kernels, one for
        each GEMM (two stages). A winner passes its vote only to candidates of the same form.
        """
        listing = self._inventory.moe_kernels(problem)
        one_stage_votes: dict[AiterKernel, float] = defaultdict(float)
        pair_votes: dict[MoeKernels, float] = defaultdict(float)
        for vote, candidate in votes:
            layer = parse_moe(candidate.kernel)
            if layer and layer.is_one_stage:
                one_stage_votes[layer.stages[0]] += vote
            elif layer:
                pair_votes[layer] += vote
        one_stage, one_stage_rejected = self._score_one_stage(problem, listing, one_stage_votes)
        pairs, pairs_rejected = self._score_pairs(problem, listing, pair_votes)
        return one_stage + pairs, one_stage_rejected + pairs_rejected

    def _score_one_stage(
        self, problem: Moe, listing: MoeListing, votes: dict[AiterKernel, float]
    ) -> tuple[Scored, Counter[str]]:
        """Scores the valid one-stage kernels, and counts the rejections."""
        layers = list(listing.one_stage)
        k = _cached_columns(tuple(layer.stages[0] for layer in layers))
        # `flat` is non-zero for a kernel that routes the tokens itself, without AITER's sort.
        flat = np.array([layer.flat for layer in layers])
        is_valid, rejected = apply_rules(limits.one_stage_rules(k, flat, problem), (len(layers),))
        scores = self._scores_from_votes(k, votes)
        scored = [(scores[index], layers[index].candidate()) for index in np.flatnonzero(is_valid)]
        return scored, rejected

    def _score_pairs(
        self, problem: Moe, listing: MoeListing, pair_votes: dict[MoeKernels, float]
    ) -> tuple[Scored, Counter[str]]:
        """Scores the promising pairs of stages at each of their splits, and counts rejections."""
        firsts, firsts_rejected = self._score_stage(problem, 1, listing, pair_votes)
        seconds, seconds_rejected = self._score_stage(problem, 2, listing, pair_votes)
        two_stage_share = sum(pair_votes.values()) + 1e-3  # never 0, because it is a divisor
        scored: Scored = []
        for first, second in self._pairs(firsts, seconds, listing):
            layer = MoeKernels(first.block_m, (first.kernel, second.kernel))
            # A pair's score is the mean of two estimates of its share. One assumes that the stages
            # win independently: if each has half of all pairs' votes, the pair gets a quarter. The
            # other is the vote of the rows that have this very pair.
            if_independent = first.score * second.score / two_stage_share
            score = (if_independent + pair_votes.get(layer, 0)) / 2
            for split_k in limits.stage_splits(first.kernel, problem):
                scored.append((score / split_k, layer.candidate(split_k)))
        return scored, firsts_rejected + seconds_rejected

    def _score_stage(
        self, problem: Moe, stage: int, listing: MoeListing, pair_votes: dict[MoeKernels, float]
    ) -> tuple[list[_ScoredStage], Counter[str]]:
        """Returns the valid kernels of stage 1 or 2, best first, and counts the rejections."""
        votes: dict[AiterKernel, float] = defaultdict(float)
        for layer, vote in pair_votes.items():
            votes[layer.stages[stage - 1]] += vote
        listed = list(listing.stages[stage - 1])
        k = _cached_columns(tuple(kernel for kernel, _ in listed))
        is_valid, rejected = apply_rules(limits.stage_rules(k, stage, problem), (len(listed),))
        scores = self._scores_from_votes(k, votes)
        best_first = []
        for index in np.argsort(-scores, kind="stable"):
            if is_valid[index]:
                kernel, block_m = listed[index]
                best_first.append(_ScoredStage(scores[index], kernel, block_m))
        return best_first, rejected

    def _pairs(
        self, firsts: list[_ScoredStage], seconds: list[_ScoredStage], listing: MoeListing
    ) -> list[tuple[_ScoredStage, _ScoredStage]]:
        """Returns the pairs of stages to score.

        With `paired_stages` = 40, each of the 40 best first stages is paired with the 40 best
        second stages of each compatible generator. Every other first stage is paired only with the
        best second stage of each such generator. Both stages of a pair have the same `block_m`.
        """
        grouped_seconds: dict[tuple[str, int], list[_ScoredStage]] = defaultdict(list)
        for second in seconds:
            grouped_seconds[second.kernel.generator, second.block_m].append(second)
        pairs = []
        for rank, first in enumerate(firsts):
            count = self._rules.paired_stages if rank < self._rules.paired_stages else 1
            compatible_generators = listing.partners.get(first.kernel.generator, ())
            for generator in sorted(compatible_generators):
                for second in grouped_seconds[generator, first.block_m][:count]:
                    if limits.can_pair(first.kernel, second.kernel):
                        pairs.append((first, second))
        return pairs

    def _scores_from_votes(self, k: KernelColumns, votes: dict[AiterKernel, float]) -> Any:
        """Returns the share of the votes that reaches each kernel. It is never quite zero."""
        return self._likeness(k, list(votes)) @ list(votes.values()) + 1e-6

    def _likeness(self, k: KernelColumns, voted: Sequence[AiterKernel]) -> Any:
        """Returns how alike each kernel of `k` is to each winner in `voted`, as [kernel, winner].

        The same tile, name and generator give 1, and each difference lowers the value towards 0.
        """
        rules, winners = self._rules, KernelColumns(voted)
        # This is [kernel, winner, side]. Tile sides of 32 and 128 are two doublings apart.
        doublings = np.abs(np.log2(k.tile)[:, None] - np.log2(winners.tile))
        # A side of 1 is a side that the kernel's name does not give, so it is not compared.
        is_side_known = (k.tile[:, None] > 1) & (winners.tile > 1)
        tile_distances = np.where(is_side_known, doublings, 0).sum(axis=2)
        by_tile = np.exp(-rules.tile_decay * tile_distances)

        # Two names with a and b words, of which s are shared, differ in a + b - 2s words.
        vocabulary, kernel_words = _vocabulary_and_matrix(k)
        kernel_word_counts = kernel_words.sum(axis=1)[:, None]
        winner_word_counts = [len(_words(kernel)) for kernel in voted]
        shared_words = kernel_words @ _word_matrix(voted, vocabulary).T
        differing_words = kernel_word_counts + winner_word_counts - 2 * shared_words
        by_name = np.exp(-rules.word_decay * differing_words)

        is_same_generator = k.generator[:, None] == winners.generator
        return by_tile * np.where(is_same_generator, by_name, rules.other_generator_share)


_cached_columns = functools.lru_cache(maxsize=64)(KernelColumns)


def _promote_best_of_each_generator(scores: Any, k: KernelColumns, is_valid: Any) -> None:
    """Raises the best score of each generator to at least an eighth of the top score, in place.

    A generator may have no shipped row, and so almost no votes. The search should still try one of
    its kernels early.
    """
    early_score = np.where(is_valid, scores, 0).max(initial=0) / 8
    for generator in set(k.generator):
        generator_scores = np.where(is_valid & (k.generator == generator), scores, 0)
        if generator_scores.any():
            best_index = generator_scores.argmax()
            scores.flat[best_index] = max(generator_scores.max(), early_score)


@functools.cache
def _words(kernel: AiterKernel) -> frozenset[str]:
    """Returns the parts of a name that set a kernel apart, other than its tile and its types."""
    tile = "x".join(str(side) for side in kernel.tile if side > 1)
    # An assembly kernel has a mangled C++ name, `_ZN5aiter<length>NAME` followed by `E`.
    demangled = re.sub(r"_ZN5aiter\d+|E$", "", kernel.name)
    name = demangled.replace(tile, "", 1)
    words = set()
    for word in name.split("_"):
        # CK Tile and FlyDSL join options with "x", so `2x0x1x1` gives the words `0=2`, `1=0`, ...
        if re.fullmatch(r"\d(x\d){3,}", word):
            words |= {f"{index}={option}" for index, option in enumerate(word.split("x"))}
        elif not _IGNORED_WORD.fullmatch(word):
            words.add(word)
    return frozenset(words)


@functools.lru_cache(maxsize=64)
def _vocabulary_and_matrix(k: KernelColumns) -> tuple[dict[str, int], Any]:
    """Returns a number for each word in these kernels' names, and their `_word_matrix`."""
    words = sorted({word for kernel in k.kernels for word in _words(kernel)})
    vocabulary = {word: number for number, word in enumerate(words)}
    return vocabulary, _word_matrix(k.kernels, vocabulary)


def _word_matrix(kernels: Sequence[AiterKernel], vocabulary: dict[str, int]) -> Any:
    """Returns a matrix of [kernel, word], which is 1 where the kernel's name has the word."""
    matrix = np.zeros((len(kernels), len(vocabulary)), np.float32)
    for row, kernel in enumerate(kernels):
        columns = [vocabulary[word] for word in _words(kernel) if word in vocabulary]
        matrix[row, columns] = 1
    return matrix


def _count_differences(first: Sequence[object], second: Sequence[object]) -> int:
    return sum(1 for a, b in zip(first, second, strict=True) if a != b)


def _numbered(values: Sequence[Any]) -> tuple[list[Any], Any]:
    """Returns the distinct values and each value's index: `a, b, a` gives `[a, b], [0, 1, 0]`."""
    indexes: dict[Any, int] = {}
    numbers = [indexes.setdefault(value, len(indexes)) for value in values]
    return list(indexes), np.array(numbers)


def _log_sizes(problem: Problem) -> Any:
    """Returns log2 of the sizes, starting with M or the token count. A GEMM has M, N, K and B."""
    if isinstance(problem, Moe):
        rows_per_expert = problem.tokens * problem.topk / problem.experts
        return np.log2(
            [problem.tokens, max(rows_per_expert, 1), problem.model_dim, problem.inter_dim]
        )
    return np.log2(problem.sizes())
