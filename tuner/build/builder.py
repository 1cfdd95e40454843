"""Compiles recipes in the background: each once, in batches, within cores and memory."""

import itertools
import operator
import threading
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field

from tuner.build.cache import KernelCache
from tuner.build.recipe import Build, Compiled, Failure, Recipe

Compile = Callable[[Sequence[Recipe]], Compiled | Failure]


@dataclass(eq=False)
class _Job:
    recipe: Recipe
    toolchain: str
    priority: float
    alone: bool = False
    result: Future[Build | Failure] = field(default_factory=Future)

    @property
    def key(self) -> tuple[str, str]:
        return self.recipe.digest, self.toolchain


class Builder:
    """Runs one thread for each of `compilers`, which block until their batch is done."""

    def __init__(self, cache: KernelCache, compilers: Sequence[Compile], memory_bytes: int) -> None:
        self.cache = cache
        self._slots = len(compilers)
        self._memory_bytes = self._free_bytes = memory_bytes
        self._known: dict[tuple[str, str], Future[Build | Failure]] = {}
        self._queue: list[_Job] = []
        self._unfinished: list[Future[Build | Failure]] = []
        self._busy = 0
        self._closed = False
        self._changed = threading.Condition()
        for compile_batch in compilers:
            threading.Thread(target=self._serve, args=(compile_batch,), daemon=True).start()

    def submit(
        self, recipes: Iterable[Recipe], priority: float = 0
    ) -> list[Future[Build | Failure]]:
        """Lower priorities go first. Submit related recipes together, so that they can batch."""
        jobs = [_Job(recipe, recipe.toolchain(), priority) for recipe in recipes]
        with self._changed:
            for job in jobs:
                if job.key not in self._known:
                    self._known[job.key] = job.result
                    if cached := self.cache.get(*job.key):
                        job.result.set_result(cached)
                    elif self._closed:
                        job.result.cancel()
                    else:
                        self._queue.append(job)
                        self._unfinished.append(job.result)
            self._changed.notify_all()
            return [self._known[job.key] for job in jobs]

    def counts(self) -> tuple[int, int]:
        """Recipes finished, and recipes asked for."""
        with self._changed:
            self._unfinished = [result for result in self._unfinished if not result.done()]
            return len(self._known) - len(self._unfinished), len(self._known)

    def close(self) -> None:
        with self._changed:
            self._closed = True
            for result in self._known.values():
                result.cancel()
            self._changed.notify_all()

    def _serve(self, compile_batch: Compile) -> None:
        while batch := self._take():
            try:
                self._finish(batch, compile_batch([job.recipe for job in batch]))
            except Exception as error:  # whoever waits for the build must hear of it
                with self._changed:
                    for job in batch:
                        if not job.result.done():
                            job.result.set_exception(error)
            finally:
                with self._changed:
                    self._busy -= 1
                    self._free_bytes += self._memory_of(batch[0])
                    self._changed.notify_all()

    def _take(self) -> list[_Job]:
        with self._changed:
            while not self._closed:
                first = min(self._queue, key=lambda job: job.priority, default=None)
                if first and self._memory_of(first) <= self._free_bytes:
                    batch = self._batch_around(first)
                    self._queue = [job for job in self._queue if job not in batch]
                    self._free_bytes -= self._memory_of(first)
                    self._busy += 1
                    return batch
                self._changed.wait()
        return []

    def _batch_around(self, first: _Job) -> list[_Job]:
        """Large batches cost the least CPU, but no core should be left without work."""
        recipe = first.recipe
        if first.alone or recipe.batch_limit == 1:
            return [first]
        kin = [j for j in self._queue if not j.alone and j.recipe.batch_key == recipe.batch_key]
        size = min(recipe.batch_limit, -(-len(self._queue) // (self._slots - self._busy)))

        def distance(job: _Job) -> tuple[bool, int, float]:
            same = map(operator.eq, job.recipe.batch_order, recipe.batch_order)
            return job is not first, -sum(itertools.takewhile(bool, same)), job.priority

        return sorted(kin, key=distance)[:size]

    def _finish(self, batch: list[_Job], outcome: Compiled | Failure) -> None:
        if isinstance(outcome, Failure) and len(batch) > 1:
            with self._changed:
                for job in batch:
                    job.alone = True
                self._queue += batch
            return
        results = self.cache.put([job.recipe for job in batch], batch[0].toolchain, outcome)
        with self._changed:
            for job, result in zip(batch, results, strict=True):
                if not job.result.done():
                    job.result.set_result(result)

    def _memory_of(self, job: _Job) -> int:
        return min(job.recipe.memory_bytes, self._memory_bytes)
