import contextlib
import queue
import threading
import time
from dataclasses import dataclass

import pytest

from tuner.backends.ck import toolchain
from tuner.backends.ck.clang import run_clang
from tuner.build.builder import Builder
from tuner.build.cache import KernelCache
from tuner.build.recipe import Build, Compiled, Failure, Recipe, Resources
from tuner.executors.isolated import IsolatedCompiler


@dataclass(frozen=True)
class Text(Recipe):
    """Compiles to its own words."""

    words: str
    compile_s: float = 1
    batch_key = "all"
    batch_limit = 4
    deadline_s = 1
    memory_bytes = 10

    @property
    def digest(self):
        return self.words

    @staticmethod
    def toolchain():
        return "v1"

    @classmethod
    def compile(cls, batch):
        words = [recipe.words for recipe in batch]
        if "endless" in words:
            time.sleep(600)
        if "bad" in words or "disk full" in words:
            return Failure("no good", lasting="bad" in words)
        return Compiled(" ".join(words).encode(), [Resources(len(word)) for word in words])


def build(folder, words, compilers=None, memory_bytes=100):
    batches = []

    def compile_batch(batch):
        batches.append([recipe.words for recipe in batch])
        return Text.compile(batch)

    builder = Builder(KernelCache(folder), compilers or [compile_batch], memory_bytes)
    with contextlib.closing(builder):
        return [future.result(120) for future in builder.submit(map(Text, words))], batches


def test_recipes_are_batched_and_each_is_compiled_once(tmp_path):
    builds, batches = build(tmp_path, ["a", "bb", "a", "c", "d", "e"])
    assert batches == [["a", "bb", "c", "d"], ["e"]]
    assert [b.resources.registers for b in builds] == [1, 2, 1, 1, 1, 1]
    assert build(tmp_path, ["e", "bb"]) == ([builds[5], builds[1]], [])


def test_bad_recipe_costs_only_itself_and_its_failure_is_cached(tmp_path):
    builds, _ = build(tmp_path, ["a", "b", "bad", "c", "d"])
    assert [type(b) for b in builds] == [Build, Build, Failure, Build, Build]
    assert build(tmp_path, ["bad"]) == ([Failure("no good")], [])


def test_failure_of_the_machine_is_tried_again_next_time(tmp_path):
    build(tmp_path, ["disk full"])
    assert build(tmp_path, ["disk full"])[1] == [["disk full"]]


def test_another_toolchain_compiles_again(tmp_path, monkeypatch):
    build(tmp_path, ["a"])
    monkeypatch.setattr(Text, "toolchain", staticmethod(lambda: "v2"))
    assert build(tmp_path, ["a"])[1] == [["a"]]


def test_damaged_build_is_compiled_again(tmp_path):
    ((first,), _) = build(tmp_path, ["a"])
    first.file.write_bytes(b"?")
    ((second,), batches) = build(tmp_path, ["a"])
    assert (batches, second.file.read_bytes()) == ([["a"]], b"a")


def test_compiles_stay_within_memory(tmp_path):
    room = threading.BoundedSemaphore(2)

    def compile_batch(batch):
        assert room.acquire(blocking=False)
        time.sleep(0.02)
        room.release()
        return Text.compile(batch)

    builds, _ = build(tmp_path, list("abcdefgh"), [compile_batch] * 8, memory_bytes=25)
    assert all(isinstance(one, Build) for one in builds)


class HeldCompiler:
    """Notes each batch, and finishes it only once `release` is set."""

    def __init__(self):
        self.batches, self.release = queue.SimpleQueue(), threading.Event()

    def __call__(self, batch):
        self.batches.put([recipe.words for recipe in batch])
        assert self.release.wait(60)
        return Text.compile(batch)

    def next_batches(self, count):
        return [self.batches.get(timeout=60) for _ in range(count)]


@pytest.fixture
def held(tmp_path):
    """Makes a builder with some slots, all of which share one `HeldCompiler`."""
    compiler = HeldCompiler()
    with contextlib.ExitStack() as stack:

        def make(slots):
            builder = Builder(KernelCache(tmp_path), [compiler] * slots, 1000)
            stack.callback(builder.close)
            return builder, compiler

        yield make
        compiler.release.set()


def test_the_longest_compile_of_the_most_urgent_priority_starts_first(held, monkeypatch):
    monkeypatch.setattr(Text, "batch_limit", 1)
    builder, compiler = held(1)
    builder.submit([Text("running")])
    assert compiler.next_batches(1) == [["running"]]
    builder.submit([Text("later", 90), Text("promoted", 2)], priority=2)
    builder.submit([Text("short", 1), Text("long", 50), Text("promoted", 2)], priority=1)
    compiler.release.set()
    assert compiler.next_batches(4) == [["long"], ["promoted"], ["short"], ["later"]]


def test_a_long_compile_is_not_batched_while_other_slots_could_take_the_rest(held):
    builder, compiler = held(2)
    builder.submit([Text("a"), Text("b"), Text("long", 50), Text("c")])
    assert sorted(compiler.next_batches(2)) == [["a", "b", "c"], ["long"]]


def test_guesses_leave_slots_for_a_build_that_is_needed(held):
    builder, compiler = held(32)
    guesses = [f"guess {number:02}" for number in range(30)]
    builder.submit(map(Text, guesses), is_guess=True)
    assert sorted(compiler.next_batches(24)) == [[guess] for guess in guesses[:24]]
    builder.submit([Text(guesses[-1])])
    assert compiler.next_batches(1) == [[guesses[-1]]]
    assert builder.counts() == (0, 1)


def test_a_small_machine_compiles_only_what_is_needed(held):
    builder, compiler = held(16)
    (guess,) = builder.submit([Text("guess")], is_guess=True)
    (needed,) = builder.submit([Text("needed")])
    assert compiler.next_batches(1) == [["needed"]]
    compiler.release.set()
    needed.result()
    assert not guess.done()


@pytest.mark.slow
def test_endless_compile_is_killed_and_the_others_finish(tmp_path, monkeypatch):
    monkeypatch.setattr(Text, "deadline_s", 5)
    compiler = IsolatedCompiler()
    builds, _ = build(tmp_path, ["endless", "a"], [compiler])
    compiler.worker.stop()
    assert [type(b) for b in builds] == [Failure, Build]


@pytest.mark.slow
def test_clang_is_stopped_at_its_cpu_limit_for_good():
    endless = (
        "constexpr long spin() { long n = 1; while (n) ++n; return n; } static_assert(spin());"
    )
    flags = ("-x", "hip", "--offload-arch=gfx942", "-std=c++20", "-fconstexpr-steps=2000000000")
    failure = run_clang(toolchain.locate(), endless, flags, cpu_limit_s=1)
    assert failure == Failure("the compile took over 1 CPU seconds", lasting=True)
