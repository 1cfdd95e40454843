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
from tuner.kernels.family import Launch
from tuner.measure.check import Checker
from tuner.measure.sharing import SharingProbe
from tuner.measure.trial import NoRoomError, Status, Trial, Verdict
from tuner.ops.problem import Problem
from tuner.ops.workload import Inputs, Random

# A replay has a few microseconds of its own, which a sample of this length makes small.
SAMPLE_US = 400
SHORTEST_KERNEL_US = 5
# Checking takes several times a problem's own memory.
MEMORY_SHARE = 1 / 8
# More than a guided search times. An exhaustive one captures its finalists again.
MAX_GRAPHS = 64


@dataclass
class _Graph:
    """A candidate's captured launches, and the tensors that each replay leaves its result in."""

    timer: Timer
    results: tuple[torch.Tensor, ...]
    samplings: int = 0


class Setup:
    """One problem's tensors, and the kernels loaded for it."""

    def __init__(self, problem: Problem, gpu: Gpu) -> None:
        self._problem = problem
        self._gpu = gpu
        self._workload = problem.workload()
        self.inputs = self._workload.inputs(Random(gpu.device, gpu.where))
        self._checker = Checker(self._workload, self.inputs)
        self._launches: dict[Trial, Launch] = {}
        self._graphs: dict[Trial, _Graph] = {}

    def check(self, trial: Trial) -> Verdict:
        return self._checker.check(self._launch(trial), self._roundings(trial))

    def sample(self, trial: Trial, count: int) -> Verdict:
        graph = self._graph(trial)
        samples_us = tuple(graph.timer() for _ in range(count))
        graph.samplings += 1
        # Some faults show only in a replay, or only in a later one: a captured memset can go
        # stale on ROCm 7.0. Judging ever more rarely keeps the cost below that of the samples.
        if graph.samplings.bit_count() == 1:
            verdict = self._checker.judge(graph.results, self._roundings(trial))
            if not verdict.passed:
                return verdict
        return Verdict(Status.PASSED, samples_us=samples_us)

    def timer(self, launch: Launch) -> Timer:
        """Times one launch as a server runs it: in a graph, with weights that are not in cache."""
        return self._capture(launch).timer

    def _graph(self, trial: Trial) -> _Graph:
        """Keeps the graphs that were used last, as far as their results fit in memory."""
        graph = self._graphs.pop(trial, None) or self._capture(self._launch(trial))
        room = MEMORY_SHARE * self._gpu.device.memory_bytes / sum(t.nbytes for t in graph.results)
        while len(self._graphs) >= min(MAX_GRAPHS, room):
            del self._graphs[next(iter(self._graphs))]
        self._graphs[trial] = graph
        return graph

    def _capture(self, launch: Launch) -> _Graph:
        empty, rotation = self.inputs[0].new_empty, self._rotation

        def work() -> tuple[torch.Tensor, ...]:
            for inputs in rotation:
                given = launch(empty, *inputs)
            return given if isinstance(given, tuple) else (given,)

        # Whatever a library sets up lazily, for any copy of the weights, it must do outside.
        for inputs in {id(inputs): inputs for inputs in rotation}.values():
            launch(empty, *inputs)
        replay, results = self._gpu.timer(work)
        for tensor in results:  # graphs share memory, so an earlier kernel's result may lie there
            tensor.fill_(math.nan)
        replay()  # the first one uploads the graph
        return _Graph(lambda: replay() / len(rotation), results)

    @functools.cached_property
    def _rotation(self) -> list[Inputs]:
        """Inputs for each launch of a sample, so that none finds its weights in cache."""
        min_us = SHORTEST_KERNEL_US + self._problem.roofline_us(self._gpu.device)
        launches = min(self._gpu.max_launches, math.ceil(SAMPLE_US / min_us))
        streamed = [i for i in self._workload.streamed if self.inputs[i] is not None]
        # A launch may read only part of its weights, as with experts that no token chose.
        read = min(self._problem.traffic_bytes, sum(self.inputs[i].nbytes for i in streamed))
        copies = [self.inputs] + [
            tuple(t.clone() if i in streamed else t for i, t in enumerate(self.inputs))
            for _ in range(min(launches - 1, int(self._gpu.rotation_bytes / read)))
        ]
        return [copies[launch % len(copies)] for launch in range(launches)]

    def _launch(self, trial: Trial) -> Launch:
        if trial not in self._launches:
            launch = self._family(trial).load(
                trial.problem, self._gpu, trial.candidate, trial.builds
            )
            self._launches[trial] = launch
        return self._launches[trial]

    def _roundings(self, trial: Trial) -> int:
        return int(self._family(trial).roundings(trial.problem, trial.candidate))

    def _family(self, trial: Trial) -> Any:
        return registry.family_of(trial.problem, self._gpu.device, trial.candidate)


class GpuBench:
    """The `Bench` itself. It runs inside a worker, since a kernel can take its process down."""

    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu
        self._gpu.activate()
        self._sharing = SharingProbe(gpu)
        self._setups: dict[Problem, Setup] = {}

    def describe(self) -> tuple[Card, int]:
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
        inputs = self._setup(problem).inputs
        family = registry.families_for(problem, self._gpu.device, [backend])[place]

        def attempt() -> Verdict:
            family.prepare(problem, self._gpu, inputs)
            self._gpu.synchronize()
            return Verdict(Status.PASSED)

        verdict = self._verdict(attempt)
        return None if verdict.passed else verdict.detail or verdict.status

    def discover(self, problem: Problem, backend: str) -> list[Candidate]:
        inputs = self._setup(problem).inputs
        families = registry.families_for(problem, self._gpu.device, [backend])
        return [
            found for family in families for found in family.discover(problem, self._gpu, inputs)
        ]

    def release(self, problem: Problem) -> None:
        self._setups.pop(problem, None)
        self._sharing.confirm_samples()

    def _setup(self, problem: Problem) -> Setup:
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
        try:
            return attempt()
        except TuneError:
            raise
        except CaptureError as error:
            return Verdict(Status.NOT_CAPTURED, detail=_first_line(error))
        except Exception as error:  # a library refuses a call with whatever kind it likes
            # After a fault on the device this raises too, which ends the worker.
            self._gpu.synchronize()
            lasting = not isinstance(error, torch.OutOfMemoryError)
            return Verdict(Status.REFUSED, detail=_first_line(error), lasting=lasting)


def _first_line(error: Exception) -> str:
    text = str(error) if isinstance(error, RuntimeError) else f"{type(error).__name__}: {error}"
    return text.partition("\n")[0][:300]
