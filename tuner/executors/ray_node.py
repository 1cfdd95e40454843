"""What runs on a cluster's nodes. They share no files, so builds travel as bytes."""

import functools
import os
import socket
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from tuner.build.cache import KernelCache
from tuner.build.recipe import Compiled, Failure, Recipe
from tuner.devices import Card
from tuner.errors import TuneError
from tuner.executors.isolated import IsolatedBench, IsolatedCompiler
from tuner.measure.trial import GpuLostError, Trial

Answer = tuple[Any, Exception | None]
"""A result or an error. Ray would bury a raised error's message in a traceback."""


def compile_batch(batch: Sequence[Recipe], toolchain: str, settings: Mapping[str, str]) -> Answer:
    os.environ.update(settings)
    try:
        own = batch[0].toolchain()
        if own != toolchain:
            raise TuneError(
                f"its toolchain is '{own}', and the driver's is '{toolchain}'; give every node "
                "the same one, for instance with TUNE_ROCM=pinned and TUNE_CK=pinned"
            )
        outcome: Compiled | Failure = _compiler()(batch)
    except TuneError as error:
        return None, TuneError(f"node {socket.gethostname()}: {error}")
    return outcome, None


class NodeBench:
    """An actor that holds one GPU. Kernels run in its worker, so a crash spares the actor."""

    def __init__(self, open_bench: Callable[[int], IsolatedBench], settings: Mapping[str, str]):
        os.environ.update(settings)
        self._bench = open_bench(0)  # Ray hides the other GPUs
        self._cache = KernelCache()

    def is_placed(self) -> Answer:
        return True, None

    def card(self) -> Answer:
        import ray

        def describe() -> Card:
            label = f"GPU {ray.get_gpu_ids()[0]} of {ray.util.get_node_ip_address()}"
            return replace(self._bench.card, label=label)

        return _answer(describe)

    def call(self, method: str, *arguments: object) -> Answer:
        return _answer(lambda: getattr(self._bench, method)(*arguments))

    def attempt(self, method: str, trial: Trial, blobs: Sequence[bytes], *rest: object) -> Answer:
        """`blobs` are the trial's files that this actor has not been sent yet."""
        try:
            for blob in blobs:
                self._cache.put_blob(blob)
        except TuneError as error:
            return None, GpuLostError(str(error))
        builds = tuple(replace(b, file=self._cache.blob_path(b.file.name)) for b in trial.builds)
        return self.call(method, replace(trial, builds=builds), *rest)


def _answer(call: Callable[[], object]) -> Answer:
    try:
        return call(), None
    except (TuneError, GpuLostError) as error:
        return None, error


@functools.cache
def _compiler() -> IsolatedCompiler:
    return IsolatedCompiler()
