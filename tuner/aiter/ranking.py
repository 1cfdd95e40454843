"""Orders AITER's own kernels by the votes of its shipped rows.

Each row near the shape votes for its winner, and less for kernels with a similar tile and name. So
proven kernels come first, and then their untried neighbours.
"""

import functools
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from string import ascii_letters
from typing import Any

import numpy as np

from tuner.aiter import own_kernels
from tuner.aiter.formats import Format
from tuner.aiter.inventory import Inventory
from tuner.aiter.own_kernels import BACKEND, MOE_NAME, Kernels, kind_of
from tuner.devices import Device
from tuner.kernels.candidate import Candidate
from tuner.kernels.grid import Rules, apply_rules
from tuner.ops.gemm import Gemm
from tuner.ops.moe import Moe
from tuner.ops.problem import Problem

Scored = list[tuple[float, Candidate]]
"""The share of the votes, largest first."""
Votes = list[tuple[float, Candidate]]

_COMMONPLACE = re.compile(r"t?|[aw](fp|bf|int)\d+|silu|gelu|Quant\d|split|k\d+")


@dataclass(frozen=True)
class Settings:
    """Chosen on the tables that the cost model is fitted to, with each layer's own rows hidden."""

    voted: int = 64
    """How many winners, of those with the most votes, pass them on to similar kernels."""
    axis_scale: float = 1.0
    """The log2 distance in M or tokens at which a row's vote has fallen to 1/e."""
    size_scale: float = 1.5
    """The same for the other sizes."""
    other_kind: float = 2.0
    """The distance that other types, and another GPU, each add."""
    tile_decay: float = 1.5
    """By how much the log of a vote falls for each doubling of a tile's side."""
    split_decay: float = 1.5
    word_decay: float = 1.0
    """The same for each word that one name has and the other lacks."""
    other_generator: float = 0.01
    """The share of a vote that goes to another generator's kernels."""
    stages: int = 40
    """The leaders of each MoE stage that are paired."""


FITTED = Settings()


class Ranker:
    """For one AITER and one device."""

    def __init__(self, inventory: Inventory, device: Device, settings: Settings = FITTED) -> None:
        self._inventory = inventory
        self._device = device
        self._settings = settings
        self._places = functools.cache(self._read_places)
        self._distinct = functools.cache(self._number_winners)

    def rank(
        self, problem: Problem, format: Format, *, as_new_layer: bool = False
    ) -> tuple[Scored, Counter[str]]:
        """The valid candidates, and the count of the others by cause.

        With `as_new_layer`, rows that have the problem's weight shape do not vote.
        """
        votes = self._votes(problem, format, as_new_layer)
        if isinstance(problem, Moe):
            scored, rejected = self._layers(problem, votes)
        else:
            assert isinstance(problem, Gemm)
            scored, rejected = self._gemms(problem, format, votes)
        return sorted(scored, key=lambda item: -item[0]), rejected

    def _votes(self, problem: Problem, format: Format, as_new_layer: bool) -> Votes:
        s, winners = self._settings, self._inventory.winners(format)
        if not winners:
            return []
        sizes, kinds, kind_numbers, foreignness = self._places(format)
        scales = np.array([s.axis_scale] + [s.size_scale] * (sizes.shape[1] - 1))
        differences = np.array(
            [sum(a != b for a, b in zip(kind, problem.kind, strict=True)) for kind in kinds]
        )
        distances = np.linalg.norm((sizes - _log_sizes(problem)) / scales, axis=1)
        distances += s.other_kind * (np.minimum(differences, 2)[kind_numbers] + foreignness)
        if as_new_layer:
            distances += 1000 * (sizes[:, -2:] == _log_sizes(problem)[-2:]).all(axis=1)
        weights = np.exp(distances.min() - distances)
        candidates, numbers = self._distinct(format)
        totals = np.bincount(numbers, weights)
        leaders = np.argsort(-totals, kind="stable")[: s.voted]
        return [(totals[at] / totals[leaders].sum(), candidates[at]) for at in leaders]

    def _number_winners(self, format: Format) -> tuple[list[Candidate], Any]:
        """The distinct winners, and each row's place among them."""
        places: dict[Candidate, int] = {}
        numbers = [places.setdefault(c, len(places)) for _, c in self._inventory.winners(format)]
        return list(places), np.array(numbers)

    def _read_places(self, format: Format) -> tuple[Any, list[tuple[object, ...]], Any, Any]:
        rows, device = [row for row, _ in self._inventory.winners(format)], self._device
        kinds: dict[tuple[object, ...], int] = {}
        numbers = [kinds.setdefault(row.problem.kind, len(kinds)) for row in rows]
        foreignness = [(r.gfx != device.gfx) + (r.cu_num != device.cu_num) / 2 for r in rows]
        sizes = np.array([_log_sizes(row.problem) for row in rows])
        return sizes, list(kinds), np.array(numbers), np.array(foreignness)

    def _gemms(self, problem: Gemm, format: Format, votes: Votes) -> tuple[Scored, Counter[str]]:
        listed = self._inventory.gemm_kernels(problem, format)
        k = _kernels(tuple(listed))
        splits = np.arange(1, 17)[:, None]
        offered = np.zeros((len(splits), len(listed)), bool)
        for place, entry in enumerate(listed.values()):
            offered[[count - 1 for count in entry.splits if count <= len(splits)], place] = True

        def rules() -> Rules:
            yield "", offered
            yield from own_kernels.gemm_rules(k, splits, problem)

        alive, rejected = apply_rules(rules(), offered.shape)
        del rejected[""]
        apart = np.abs(np.log2(splits) - np.log2([c.split_k for _, c in votes]))
        by_split = np.exp(-self._settings.split_decay * apart) * [weight for weight, _ in votes]
        scores = by_split @ self._likeness(k, [c.kernel for _, c in votes]).T + 1e-9 / splits
        # No row of any GPU may have shown a generator's worth, so each gets one early try.
        best = (scores * alive).max(initial=0)
        for kind in set(k.kind):
            own = scores * (alive & (k.kind == kind))
            if own.any():
                scores.flat[own.argmax()] = max(own.max(), best / 8)
        chosen = zip(*np.nonzero(alive), strict=True)
        return [
            (scores[s, n], Candidate(BACKEND, k.names[n], int(s) + 1)) for s, n in chosen
        ], rejected

    def _layers(self, problem: Moe, votes: Votes) -> tuple[Scored, Counter[str]]:
        layers, rejected = self._inventory.layers(problem), Counter[str]()
        named = [(weight, name) for weight, c in votes if (name := MOE_NAME.fullmatch(c.kernel))]
        paired = [(weight, name) for weight, name in named if name[5]]

        def scores_of(names: Sequence[str], stage: int, voters: list[tuple[float, str]]) -> Any:
            k = _kernels(tuple(names))
            alive, causes = apply_rules(own_kernels.stage_rules(k, stage, problem), (len(names),))
            rejected.update(causes)
            support = self._likeness(k, [name for _, name in voters]) @ [w for w, _ in voters]
            return np.where(alive, support + 1e-6, 0)

        whole = scores_of(list(layers.whole), 0, [(w, n[0]) for w, n in named if not n[5]])
        scored = [(s, Candidate(BACKEND, n)) for s, n in zip(whole, layers.whole, strict=True) if s]
        leaders = []
        for stage, listed in enumerate(map(list, layers.stages), 1):
            voters = [(weight, name[3 + stage]) for weight, name in paired]
            scores = scores_of([name for name, _ in listed], stage, voters)
            order = np.argsort(-scores, kind="stable")
            leaders.append([(scores[at], *listed[at]) for at in order if scores[at]])
        together: dict[str, float] = defaultdict(float)
        for weight, name in paired:
            together[name[0]] += weight
        two_stage_share = sum(together.values()) + 1e-3
        seconds: dict[tuple[str, int], list[tuple[float, str]]] = {}
        for score, second, block_m in leaders[1]:
            seconds.setdefault((kind_of(second), block_m), []).append((score, second))
        for place, (one, first, block_m) in enumerate(leaders[0]):
            partners = self._settings.stages if place < self._settings.stages else 1
            for kind in sorted(then for before, then in layers.pairs if before == kind_of(first)):
                for two, second in seconds.get((kind, block_m), [])[:partners]:
                    kernel = own_kernels.moe_name(block_m, [first, second])
                    score = (one * two / two_stage_share + together.get(kernel, 0)) / 2
                    for split_k in (2, 3, 4, 6, 8) if "Splitk" in first else (1,):
                        scored.append((score / split_k, Candidate(BACKEND, kernel, split_k)))
        return scored, rejected

    def _likeness(self, k: Kernels, others: Sequence[str]) -> Any:
        """Kernels down and `others` across, from 0 to 1."""
        s, theirs = self._settings, Kernels(others)
        apart = np.abs(np.log2(k.tile)[:, None] - np.log2(theirs.tile))
        known = (k.tile[:, None] > 1) & (theirs.tile > 1)
        by_tile = np.exp(-s.tile_decay * (apart * known).sum(2))
        vocabulary, ours = _words(k)
        voiced = np.zeros((len(vocabulary), len(others)), np.float32)
        for place, name in enumerate(others):
            voiced[[vocabulary[w] for w in words_of(name) if w in vocabulary], place] = 1
        lengths = [len(words_of(name)) for name in others]
        differing = ours.sum(1)[:, None] + lengths - 2 * (ours @ voiced)
        is_same_generator = k.kind[:, None] == theirs.kind
        return by_tile * np.where(
            is_same_generator, np.exp(-s.word_decay * differing), s.other_generator * 0.05
        )


@functools.cache
def words_of(name: str) -> frozenset[str]:
    """The parts of a name that set a kernel apart, other than its tile and its types."""
    tile = "x".join(str(side) for side in own_kernels.tile_of(name) if side > 1)
    words = re.split("[_:]", re.sub(r"_ZN5aiter\d+|E$", "", name).replace(tile, "", 1))
    found = set()
    for word in (word for word in words if not _COMMONPLACE.fullmatch(word)):
        knobs = word.split("x") if re.fullmatch(r"\d(x\d){3,}", word) else []
        found |= {f"{ascii_letters[at]}={knob}" for at, knob in enumerate(knobs)} or {word}
    return frozenset(found)


_kernels = functools.lru_cache(maxsize=64)(Kernels)


@functools.lru_cache(maxsize=64)
def _words(k: Kernels) -> tuple[dict[str, int], Any]:
    vocabulary = {
        word: n for n, word in enumerate(sorted({w for name in k.names for w in words_of(name)}))
    }
    has = np.zeros((len(k.names), len(vocabulary)), np.float32)
    for place, name in enumerate(k.names):
        has[place, [vocabulary[word] for word in words_of(name)]] = 1
    return vocabulary, has


def _log_sizes(problem: Problem) -> Any:
    """The axis comes first, and the weights' two sizes last."""
    if isinstance(problem, Moe):
        rows = problem.tokens * problem.topk / problem.experts
        return np.log2([problem.tokens, max(rows, 1), problem.model_dim, problem.inter_dim])
    return np.log2(problem.sizes())
