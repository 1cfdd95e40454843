"""Compiles recipes in the background: each once, in batches, and within the cores and memory."""

import itertools
import operator
import threading
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field

from tuner.build.cache import KernelCache
from tuner.build.recipe import Build, BuildKey, Compiled, Failure, Recipe

Compile = Callable[[Sequence[Recipe]], Compiled | Failure]

# A guess is a compile that the search may never need. A running compile cannot be interrupted, so
# guesses leave this share of the slots and memory free.
RESERVED_SHARE = 0.25
# Guesses also leave this many slots free, because the search itself keeps a small machine busy.
MIN_RESERVED_SLOTS = 2
# A kernel cannot be timed until its whole batch has compiled, and longer batches save little CPU.
MAX_BATCH_S = 80


@dataclass(eq=False)
class _QueuedRecipe:
    recipe: Recipe
    toolchain: str
    priority: float
    is_guess: bool
    """Whether the build is speculative: no search has asked for it yet."""
    must_be_alone: bool = False
    """Whether the recipe was part of a batch that failed."""
    result: Future[Build | Failure] = field(default_factory=Future)

    @property
    def urgency(self) -> tuple[bool, float, float]:
        """Returns the sort key: needed builds first, then by priority, then the longest compile."""
        return self.is_guess, self.priority, -self.recipe.compile_s


class Builder:
    """Queues recipes, and compiles them in batches on one thread for each of `compilers`.

    A call to a compiler blocks until its batch is done.
    """

    def __init__(self, cache: KernelCache, compilers: Sequence[Compile], memory_bytes: int) -> None:
        self.cache = cache
        self._slots = len(compilers)
        self._memory_bytes = self._free_bytes = memory_bytes
        self._known: dict[BuildKey, _QueuedRecipe] = {}
        self._queue: list[_QueuedRecipe] = []
        self._running: list[list[_QueuedRecipe]] = []
        self.is_closed = False
        self._changed = threading.Condition()
        for compile_batch in compilers:
            threading.Thread(target=self._serve, args=(compile_batch,), daemon=True).start()

    def submit(
        self, recipes: Iterable[Recipe], priority: float = 0, *, is_guess: bool = False
    ) -> list[Future[Build | Failure]]:
        """Queues the recipes that the cache lacks, and returns a future for each recipe.

        Submit related recipes together, so that they can share a file. A recipe that is submitted
        again keeps the more urgent of its two places in the queue.

        Args:
            recipes: What to compile.
            priority: The lowest goes first.
            is_guess: The builds may never be needed, so only idle slots compile them.
        """
        offered = [_QueuedRecipe(r, r.toolchain(), priority, is_guess) for r in recipes]
        with self._changed:
            futures = [self._enqueue(entry).result for entry in offered]
            self._changed.notify_all()
        return futures

    def counts(self) -> tuple[int, int]:
        """Returns how many recipes are finished, and how many are needed."""
        with self._changed:
            needed = [entry.result for entry in self._known.values() if not entry.is_guess]
        return sum(result.done() for result in needed), len(needed)

    def close(self) -> None:
        with self._changed:
            self.is_closed = True
            for entry in self._known.values():
                entry.result.cancel()
            self._changed.notify_all()

    def _enqueue(self, offered: _QueuedRecipe) -> _QueuedRecipe:
        key = offered.recipe.digest, offered.toolchain
        entry = self._known.setdefault(key, offered)
        if entry is not offered:
            if offered.urgency < entry.urgency:
                entry.is_guess, entry.priority = offered.is_guess, offered.priority
        elif cached := self.cache.get(*key):
            entry.result.set_result(cached)
        elif self.is_closed:
            entry.result.cancel()
        else:
            self._queue.append(entry)
        return entry

    def _serve(self, compile_batch: Compile) -> None:
        while batch := self._take():
            try:
                self._finish(batch, compile_batch([entry.recipe for entry in batch]))
            except Exception as error:  # whoever waits for the build must hear of it
                with self._changed:
                    for entry in batch:
                        if not entry.result.done():
                            entry.result.set_exception(error)
            finally:
                with self._changed:
                    self._running.remove(batch)
                    self._free_bytes += self._memory_of(batch[0])
                    self._changed.notify_all()

    def _take(self) -> list[_QueuedRecipe]:
        """Waits for a batch that may start. Returns an empty one when the builder is closed."""
        with self._changed:
            while not self.is_closed:
                first = min(self._queue, key=lambda entry: entry.urgency, default=None)
                if first and self._may_start(first):
                    batch = self._batch_around(first)
                    self._queue = [entry for entry in self._queue if entry not in batch]
                    self._free_bytes -= self._memory_of(first)
                    self._running.append(batch)
                    return batch
                self._changed.wait()
        return []

    def _may_start(self, entry: _QueuedRecipe) -> bool:
        free_slots = self._slots - len(self._running) - 1
        free_bytes = self._free_bytes - self._memory_of(entry)
        if not entry.is_guess:
            return free_bytes >= 0
        has_slot = free_slots >= max(MIN_RESERVED_SLOTS, RESERVED_SHARE * self._slots)
        return has_slot and free_bytes >= RESERVED_SHARE * self._memory_bytes

    def _batch_around(self, first: _QueuedRecipe) -> list[_QueuedRecipe]:
        """Returns `first` and the recipes most like it, up to one slot's share of the work."""
        recipe = first.recipe
        if first.must_be_alone or first.is_guess or recipe.batch_limit == 1:
            return [first]
        needed = [entry for entry in self._queue if not entry.is_guess]
        unfinished = itertools.chain(needed, *self._running)
        share_s = sum(entry.recipe.compile_s for entry in unfinished) / self._slots
        room_s = min(share_s, MAX_BATCH_S)

        def distance(entry: _QueuedRecipe) -> tuple[bool, int, float]:
            """Sorts `first` to the front, then the longest common prefix of `batch_order`."""
            same = map(operator.eq, entry.recipe.batch_order, recipe.batch_order)
            return entry is not first, -sum(itertools.takewhile(bool, same)), entry.priority

        kin = (e for e in needed if not e.must_be_alone and e.recipe.batch_key == recipe.batch_key)
        nearest = sorted(kin, key=distance)[: recipe.batch_limit]
        totals_s = itertools.accumulate(entry.recipe.compile_s for entry in nearest)
        return nearest[: max(1, sum(total_s <= room_s for total_s in totals_s))]

    def _finish(self, batch: list[_QueuedRecipe], outcome: Compiled | Failure) -> None:
        """Caches a batch's outcome. If a batch of several failed, each recipe is retried alone."""
        if isinstance(outcome, Failure) and len(batch) > 1:
            with self._changed:
                for entry in batch:
                    entry.must_be_alone = True
                self._queue += batch
            return
        results = self.cache.put([entry.recipe for entry in batch], batch[0].toolchain, outcome)
        with self._changed:
            for entry, result in zip(batch, results, strict=True):
                if not entry.result.done():
                    entry.result.set_result(result)

    def _memory_of(self, entry: _QueuedRecipe) -> int:
        return min(entry.recipe.memory_bytes, self._memory_bytes)
