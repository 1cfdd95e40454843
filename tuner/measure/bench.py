"""Checks and times trials (compiled candidates) on one GPU, in the worker process that owns it.

A sample is one replay of a captured graph that launches the kernel many times, divided by the
number of launches. The launches rotate through copies of the weights, so that the weights are never
in cache, as in a real server. `Setup` does this for one problem, and `GpuBench` manages the setups.
"""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch

from tuner.devices import Card
from tuner.errors import TuneError
from tuner.gpu.device import CaptureError, Gpu, Timer
from tuner.kernels import registry
from tuner.kernels.candidate import Candidate
from tuner.kernels.family import Discovering, Launch, NeedsPreparing
from tuner.measure.check import Checker
from tuner.measure.sharing import SharingProbe
from tuner.measure.trial import NoRoomError, Status, Trial, Verdict
from tuner.ops.problem import Problem
from tuner.ops.workload import Inputs, Random

# Replaying a graph costs a few microseconds, which is small against a sample of this length.
SAMPLE_US = 400
# A launch is assumed to take this long plus the problem's roofline time.
SHORTEST_KERNEL_US = 5
# The share of the GPU's memory that operands may fill. Checking takes several times as much.
MEMORY_SHARE = 1 / 8
# This many graphs are cached, which is enough for all candidates of a guided search. An exhaustive
# search has to capture its finalists again.
MAX_GRAPHS = 64


@dataclass
class _Graph:
    """Holds a candidate's captured launches, and the tensors that each replay writes."""

    timer: Timer
    results: tuple[torch.Tensor, ...]
    sample_calls: int = 0
    """How often `Setup.sample` has timed this graph."""


class Setup:
    """Holds one problem's inputs and reference on the GPU, and the kernels loaded for it."""

    def __init__(self, problem: Problem, gpu: Gpu) -> None:
        self._problem = problem
        self._gpu = gpu
        self._workload = problem.workload()
        self.inputs = self._workload.inputs(Random(gpu.device, gpu.where))
        self._checker = Checker(self._workload, self.inputs)
        self._launches: dict[Trial, Launch] = {}
        self._graphs: dict[Trial, _Graph] = {}

    def check(self, trial: Trial) -> Verdict:
        """Runs the trial's kernel and compares its result with the reference."""
        return self._checker.check(self._launch(trial), self._roundings(trial))

    def sample(self, trial: Trial, count: int) -> Verdict:
        """Times the trial `count` times. A wrong result during timing fails the trial."""
        graph = self._graph(trial)
        samples_us = tuple(graph.timer() for _ in range(count))
        graph.sample_calls += 1
        # Some faults show only in a replay, or only in a later replay: a captured memset can go
        # stale on ROCm 7.0. Checking only in the 1st, 2nd, 4th... call keeps the cost low.
        is_power_of_two = graph.sample_calls.bit_count() == 1
        if is_power_of_two:
            verdict = self._checker.judge(graph.results, self._roundings(trial))
            if not verdict.passed:
                return verdict
        return Verdict(Status.PASSED, samples_us=samples_us)

    def timer(self, launch: Launch) -> Timer:
        """Returns a timer that runs the launch as a server does: in a graph, on cold weights."""
        return self._capture(launch).timer

    def _graph(self, trial: Trial) -> _Graph:
        """Returns the trial's graph, which is captured on first use and then cached."""
        # The graph is removed and inserted again, which keeps the dictionary in order of last use.
        graph = self._graphs.pop(trial, None) or self._capture(self._launch(trial))
        result_bytes = sum(tensor.nbytes for tensor in graph.results)
        graphs_that_fit = MEMORY_SHARE * self._gpu.device.memory_bytes / result_bytes
        while len(self._graphs) >= min(MAX_GRAPHS, graphs_that_fit):
            least_recently_used = next(iter(self._graphs))
            del self._graphs[least_recently_used]
        self._graphs[trial] = graph
        return graph

    def _capture(self, launch: Launch) -> _Graph:
        """Captures one graph that launches the kernel on each entry of `_rotation`."""
        empty = self.inputs[0].new_empty  # a launch allocates its results with this function
        rotation = self._rotation

        def work() -> tuple[torch.Tensor, ...]:
            for inputs in rotation:
                outputs = launch(empty, *inputs)
            return outputs if isinstance(outputs, tuple) else (outputs,)

        # Run each copy of the weights once, so that no library's lazy set-up is captured.
        distinct_copies = {id(inputs): inputs for inputs in rotation}
        for inputs in distinct_copies.values():
            launch(empty, *inputs)
        replay, results = self._gpu.timer(work)
        # Graphs share memory. Erase the results, so that a kernel which writes nothing cannot pass
        # its check with an earlier kernel's result.
        for tensor in results:
            tensor.fill_(math.nan)
        replay()  # the first replay uploads the graph, and is slower
        return _Graph(lambda: replay() / len(rotation), results)

    @functools.cached_property
    def _rotation(self) -> list[Inputs]:
        """Returns the inputs for each launch of a sample.

        The launches cycle through enough copies of the weights that no launch finds them in cache.
        """
        min_us = SHORTEST_KERNEL_US + self._problem.roofline_us(self._gpu.device)
        launches = min(self._gpu.max_launches, math.ceil(SAMPLE_US / min_us))
        # "Weights" are the inputs that a server never finds in cache, such as attention's KV.
        weight_indices = [i for i in self._workload.cold_inputs if self.inputs[i] is not None]
        # A launch may read only part of its weights, as with experts that no token chose.
        weight_bytes = sum(self.inputs[i].nbytes for i in weight_indices)
        read_bytes = min(self._problem.traffic_bytes, weight_bytes)
        # Copy until the copies add up to `cache_flush_bytes`, which is enough to flush the cache.
        extra_copies = min(launches - 1, int(self._gpu.cache_flush_bytes / read_bytes))
        copies = [self.inputs]
        for _ in range(extra_copies):
            copy = list(self.inputs)
            for index in weight_indices:
                copy[index] = _copy(self.inputs[index])
            copies.append(tuple(copy))
        return [copies[launch % len(copies)] for launch in range(launches)]

    def _launch(self, trial: Trial) -> Launch:
        """Returns the trial's launch function, and loads its kernel on first use."""
        if trial not in self._launches:
            launch = self._family(trial).load(
                trial.problem, self._gpu, trial.candidate, trial.builds
            )
            self._launches[trial] = launch
        return self._launches[trial]

    def _roundings(self, trial: Trial) -> int:
        """Returns how often the kernel rounds its result, which widens the allowed error."""
        return int(self._family(trial).roundings(trial.problem, trial.candidate))

    def _family(self, trial: Trial) -> Any:
        return registry.family_of(trial.problem, self._gpu.device, trial.candidate)


class GpuBench:
    """Implements `Bench` on a real GPU. It runs in a worker, because a kernel can crash it."""

    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu
        self._gpu.activate()
        self._sharing = SharingProbe(gpu)  # raises if another process uses the GPU during timing
        self._setups: dict[Problem, Setup] = {}

    def describe(self) -> tuple[Card, int]:
        """Returns this GPU's card, and the number of GPUs that the process can see."""
        return replace(self._gpu.card, libraries=self._gpu.libraries), self._gpu.count()

    def check(self, trial: Trial) -> Verdict:
        setup = self._setup(trial.problem)
        return self._verdict(lambda: setup.check(trial))

    def sample(self, trial: Trial, count: int) -> Verdict:
        setup = self._setup(trial.problem)
        verdict = self._verdict(lambda: setup.sample(trial, count))
        self._sharing.note_samples()
        return verdict

    def prepare(self, problem: Problem, backend: str, family_index: int) -> str | None:
        """Lets a library such as AITER build its modules before timing, and returns any error.

        `family_index` points into the list of the backend's families for the problem.
        """
        inputs = self._setup(problem).inputs
        family = registry.families_for(problem, self._gpu.device, [backend])[family_index]

        def attempt() -> Verdict:
            if isinstance(family, NeedsPreparing):
                family.prepare(problem, self._gpu, inputs)
            self._gpu.synchronize()
            return Verdict(Status.PASSED)

        verdict = self._verdict(attempt)
        if verdict.passed:
            return None
        return verdict.detail or verdict.status

    def discover(self, problem: Problem, backend: str) -> list[Candidate]:
        """Returns the candidates that only a GPU can list, such as hipBLASLt's solutions."""
        inputs = self._setup(problem).inputs
        candidates = []
        for family in registry.families_for(problem, self._gpu.device, [backend]):
            if isinstance(family, Discovering):
                candidates += family.discover(problem, self._gpu, inputs)
        return candidates

    def release(self, problem: Problem) -> None:
        """Frees the problem's tensors, and checks that no other process disturbed the timing."""
        self._setups.pop(problem, None)
        self._sharing.confirm_samples()

    def _setup(self, problem: Problem) -> Setup:
        """Returns the problem's `Setup`. If memory is short, all other setups are freed first."""
        if problem not in self._setups:
            total_bytes = sum(other.footprint_bytes for other in (problem, *self._setups))
            if total_bytes > MEMORY_SHARE * self._gpu.device.memory_bytes:
                self._setups.clear()
            try:
                self._setups[problem] = Setup(problem, self._gpu)
            except torch.OutOfMemoryError:
                raise NoRoomError(
                    f"{problem} and its reference do not fit in the GPU's free memory; "
                    "free the GPU, or choose a smaller shape"
                ) from None
        return self._setups[problem]

    def _verdict(self, attempt: Callable[[], Verdict]) -> Verdict:
        """Runs `attempt`, and turns a kernel's exception into a failed verdict."""
        try:
            return attempt()
        except TuneError:
            raise
        except CaptureError as error:
            return Verdict(Status.NOT_CAPTURED, detail=_first_line(error))
        except Exception as error:  # libraries refuse calls with many kinds of exception
            # If the kernel faulted on the device, `synchronize` raises too and ends the worker.
            self._gpu.synchronize()
            # These two errors are the machine's fault, so they are not held against the kernel.
            lasting = not isinstance(error, torch.OutOfMemoryError | OSError)
            return Verdict(Status.REFUSED, detail=_first_line(error), lasting=lasting)


def _first_line(error: Exception) -> str:
    text = str(error) if isinstance(error, RuntimeError) else f"{type(error).__name__}: {error}"
    return text.partition("\n")[0][:300]


def _copy(tensor: Any) -> Any:
    """Copies a tensor with its strides. `clone` would drop the padding between its rows."""
    return tensor.new_empty_strided(tensor.shape, tensor.stride()).copy_(tensor)
