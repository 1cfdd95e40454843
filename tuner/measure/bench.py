"""Checks and times trials on one GPU, in the process that owns it."""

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
    samplings: int = 0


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
        graph.samplings += 1
        # Some faults show only in a replay, or only in a later one: a captured memset can go
        # stale on ROCm 7.0. Checking only the 1st, 2nd, 4th... sampling keeps the cost low.
        is_power_of_two = graph.samplings.bit_count() == 1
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
        empty, rotation = self.inputs[0].new_empty, self._rotation

        def work() -> tuple[torch.Tensor, ...]:
            for inputs in rotation:
                given = launch(empty, *inputs)
            return given if isinstance(given, tuple) else (given,)

        # Run each copy of the weights once, so that no library's lazy set-up is captured.
        distinct_copies = {id(inputs): inputs for inputs in rotation}
        for inputs in distinct_copies.values():
            launch(empty, *inputs)
        replay, results = self._gpu.timer(work)
        for tensor in results:  # graphs share memory, so an earlier kernel's result may lie there
            tensor.fill_(math.nan)
        replay()  # the first replay uploads the graph, and is slower
        return _Graph(lambda: replay() / len(rotation), results)

    @functools.cached_property
    def _rotation(self) -> list[Inputs]:
        """Returns the inputs for each launch of a sample.

        The launches cycle through enough copies of the weights that none finds them in cache.
        """
        min_us = SHORTEST_KERNEL_US + self._problem.roofline_us(self._gpu.device)
        launches = min(self._gpu.max_launches, math.ceil(SAMPLE_US / min_us))
        streamed = [i for i in self._workload.streamed if self.inputs[i] is not None]
        # A launch may read only part of its weights, as with experts that no token chose.
        streamed_bytes = sum(self.inputs[i].nbytes for i in streamed)
        read_bytes = min(self._problem.traffic_bytes, streamed_bytes)
        extra_copies = min(launches - 1, int(self._gpu.rotation_bytes / read_bytes))
        copies = [self.inputs]
        for _ in range(extra_copies):
            copy = [_copy(t) if i in streamed else t for i, t in enumerate(self.inputs)]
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
        self._sharing = SharingProbe(gpu)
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

    def prepare(self, problem: Problem, backend: str, place: int) -> str | None:
        """Lets the backend's family at index `place` build its modules, and returns any error."""
        inputs = self._setup(problem).inputs
        family = registry.families_for(problem, self._gpu.device, [backend])[place]

        def attempt() -> Verdict:
            if isinstance(family, NeedsPreparing):
                family.prepare(problem, self._gpu, inputs)
            self._gpu.synchronize()
            return Verdict(Status.PASSED)

        verdict = self._verdict(attempt)
        return None if verdict.passed else verdict.detail or verdict.status

    def discover(self, problem: Problem, backend: str) -> list[Candidate]:
        inputs = self._setup(problem).inputs
        families = registry.families_for(problem, self._gpu.device, [backend])
        return [
            found
            for family in families
            if isinstance(family, Discovering)
            for found in family.discover(problem, self._gpu, inputs)
        ]

    def release(self, problem: Problem) -> None:
        self._setups.pop(problem, None)
        self._sharing.confirm_samples()

    def _setup(self, problem: Problem) -> Setup:
        """Returns the problem's tensors. If memory is short, it first frees all others."""
        if problem not in self._setups:
            held = sum(other.footprint_bytes for other in (problem, *self._setups))
            if held > MEMORY_SHARE * self._gpu.device.memory_bytes:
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
