"""Compiles kernels in the background while a search runs, within the machine's cores and memory.

Each recipe is compiled only once. A few similar recipes are compiled in one file, as a batch, which
saves CPU time. Spare capacity goes to guesses: recipes that the search has not asked for yet, but
may need later.
"""

import itertools
import threading
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field

from tuner.build.cache import KernelCache
from tuner.build.recipe import Build, BuildKey, Compiled, Failure, Recipe

Compile = Callable[[Sequence[Recipe]], Compiled | Failure]

# A running compile cannot be interrupted, so guesses leave this share of the slots (the compiling
# threads) and of the memory free for the builds that the search needs.
RESERVED_SHARE = 0.25
# A smaller machine compiles no guesses, because the search itself keeps it busy. In simulated runs,
# guesses cost a fifth more CPU. They saved no time on 16 cores, 10% on 32, and 20% on 128.
MIN_SLOTS_TO_GUESS = 32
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
    """Queues recipes, and compiles them in batches.

    Each function in `compilers` gets a thread, which is one slot. The function takes a batch, and
    blocks until the batch has compiled. All running batches together may use `memory_bytes`.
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
            threading.Thread(target=self._run_slot, args=(compile_batch,), daemon=True).start()

    def submit(
        self, recipes: Iterable[Recipe], priority: float = 0, *, is_guess: bool = False
    ) -> list[Future[Build | Failure]]:
        """Queues the recipes that the cache lacks, and returns a future for each recipe.

        Submit related recipes together, so that they can share a batch. If a recipe is submitted
        twice, the more urgent submission decides when the recipe is compiled.

        Args:
            recipes: What to compile.
            priority: Recipes with a lower number are compiled first.
            is_guess: Whether the builds may never be needed. Only idle slots compile a guess.
        """
        submitted = [
            _QueuedRecipe(recipe, recipe.toolchain(), priority, is_guess) for recipe in recipes
        ]
        with self._changed:
            futures = [self._enqueue(entry).result for entry in submitted]
            self._changed.notify_all()
        return futures

    def counts(self) -> tuple[int, int]:
        """Returns the finished count and the total count of the recipes that are not guesses."""
        with self._changed:
            needed = [entry.result for entry in self._known.values() if not entry.is_guess]
        return sum(result.done() for result in needed), len(needed)

    def close(self) -> None:
        """Cancels every unfinished future. Each slot stops after its running batch."""
        with self._changed:
            self.is_closed = True
            for entry in self._known.values():
                entry.result.cancel()
            self._changed.notify_all()

    def _enqueue(self, submitted: _QueuedRecipe) -> _QueuedRecipe:
        """Queues a recipe unless it is known or cached, and returns the entry with its future."""
        key = submitted.recipe.digest, submitted.toolchain
        if key in self._known:
            earlier = self._known[key]
            if submitted.urgency < earlier.urgency:
                earlier.is_guess, earlier.priority = submitted.is_guess, submitted.priority
            return earlier
        self._known[key] = submitted
        cached = self.cache.get(*key)
        if cached:
            submitted.result.set_result(cached)
        elif self.is_closed:
            submitted.result.cancel()
        else:
            self._queue.append(submitted)
        return submitted

    def _run_slot(self, compile_batch: Compile) -> None:
        """Compiles one batch after another, until the builder is closed."""
        while batch := self._wait_for_batch():
            try:
                self._finish(batch, compile_batch([entry.recipe for entry in batch]))
            except Exception as error:  # pass it on, or the futures' callers would wait forever
                with self._changed:
                    for entry in batch:
                        if not entry.result.done():
                            entry.result.set_exception(error)
            finally:
                with self._changed:
                    self._running.remove(batch)
                    self._free_bytes += self._memory_of(batch[0])
                    self._changed.notify_all()

    def _wait_for_batch(self) -> list[_QueuedRecipe]:
        """Waits for a batch that may start. Returns an empty list once the builder is closed."""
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
        """Returns whether enough slots and memory would be left after starting `entry`."""
        free_slots = self._slots - len(self._running) - 1
        free_bytes = self._free_bytes - self._memory_of(entry)
        if not entry.is_guess:
            return free_bytes >= 0
        has_slot = self._slots >= MIN_SLOTS_TO_GUESS and free_slots >= RESERVED_SHARE * self._slots
        return has_slot and free_bytes >= RESERVED_SHARE * self._memory_bytes

    def _batch_around(self, first: _QueuedRecipe) -> list[_QueuedRecipe]:
        """Returns a batch of `first` and the queued recipes that are most similar to `first`.

        A batch gets at most one slot's share of the unfinished work, so that no slot stays idle.
        With 60 seconds of work and 4 slots, for example, a batch may take 15 seconds.
        """
        recipe = first.recipe
        if first.must_be_alone or first.is_guess or recipe.batch_limit == 1:
            return [first]
        needed = [entry for entry in self._queue if not entry.is_guess]
        unfinished = itertools.chain(needed, *self._running)
        share_s = sum(entry.recipe.compile_s for entry in unfinished) / self._slots
        max_batch_s = min(share_s, MAX_BATCH_S)

        def most_similar_first(entry: _QueuedRecipe) -> tuple[int, float]:
            similarity = _common_prefix_length(entry.recipe.batch_order, recipe.batch_order)
            return -similarity, entry.priority

        compatible = [
            entry
            for entry in needed
            if entry is not first
            and not entry.must_be_alone
            and entry.recipe.batch_key == recipe.batch_key
        ]
        batch, batch_s = [first], recipe.compile_s
        for entry in sorted(compatible, key=most_similar_first):
            batch_s += entry.recipe.compile_s
            if len(batch) == recipe.batch_limit or batch_s > max_batch_s:
                break
            batch.append(entry)
        return batch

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
        """Returns the memory to reserve. The cap lets an oversized compile still run, alone."""
        return min(entry.recipe.memory_bytes, self._memory_bytes)


def _common_prefix_length(left: Sequence[object], right: Sequence[object]) -> int:
    length = 0
    for left_item, right_item in zip(left, right, strict=False):
        if left_item != right_item:
            break
        length += 1
    return length
