import contextlib
import threading
import time
from dataclasses import dataclass

import pytest

from tuner.backends.ck.recipe import CkRecipe
from tuner.build.builder import Builder
from tuner.build.cache import KernelCache
from tuner.build.recipe import Build, Compiled, Failure, Recipe, Resources
from tuner.executors.isolated import IsolatedCompiler


@dataclass(frozen=True)
class Text(Recipe):
    """Compiles to its own words."""

    words: str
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
    failure = CkRecipe.compile([CkRecipe("gfx942", endless, "", flags, (), 1, 1)])
    assert failure == Failure("the compile took over 1 CPU seconds", lasting=True)
