"""What tests do inside a process that has the real AITER."""

import functools
import importlib
import itertools
import json
import os
import sys
from unittest import mock

from tests import rig
from tests.cpu_aiter import hooks, kernels, lookups, tuners
from tuner.aiter import formats
from tuner.aiter.backend.base import RIVAL, inventory, modules_of
from tuner.aiter.own_kernels import moe_kernel
from tuner.kernels import registry
from tuner.kernels.family import Discovering
from tuner.kernels.space import Space
from tuner.measure.bench import GpuBench
from tuner.measure.trial import Status, Trial, Verdict
from tuner.ops.workload import Random

DEFAULT_US = 20
"""The time of a call that no row serves."""


def start(environment):
    """A server imports AITER with the variables that it was given."""
    start_worker(environment)
    importlib.import_module("aiter")


def start_worker(environment):
    """A race's worker leaves the import to the product, which first makes the overlay."""
    os.environ.clear()
    os.environ.update(environment)
    sys.path[:0] = environment["PYTHONPATH"].split(os.pathsep)
    sys.dont_write_bytecode = True
    hooks.install()


@functools.cache
def gpu():
    return rig.CpuGpu(0, os.environ["TUNE_TEST_TARGET"], with_hip=False)


class TimedBench(GpuBench):
    """For a worker. It checks for real, and TUNE_TEST_TIMES has each kernel's time by size."""

    def __init__(self, index):
        hooks.install()
        super().__init__(gpu())

    def sample(self, trial, count):
        time_us = DEFAULT_US
        if found := served(trial.problem):
            time_us = json.loads(os.environ["TUNE_TEST_TIMES"])[found[0]][str(trial.problem.size)]
        return Verdict(Status.PASSED if time_us else Status.WRONG, samples_us=(time_us,) * count)


def check(problem, candidate=RIVAL):
    """The product's verdict, and the names of the ops that ran with the text of their arguments."""
    problem = problem.with_device_defaults(gpu().device)
    kernels.CALLS.clear()
    verdict = GpuBench(gpu()).check(Trial(problem, candidate, ()))
    return verdict, [(name, _plain(given)) for name, given in kernels.CALLS]


def was_run(problem, candidate):
    """Whether the ops of the last check got the candidate's kernel, by its name, id or tile."""
    problem = problem.with_device_defaults(gpu().device)
    cells = inventory(gpu().device).cells(problem, candidate)
    ops = {name for name, _ in kernels.CALLS}
    given = {str(value) for _, op in kernels.CALLS for value in _plain(op).values()}
    if cells.get("libtype") in ("torch", "triton", "skinny"):
        return ops == ({"wv_splitk_small_fp16_bf16"} if cells["libtype"] == "skinny" else set())
    number = cells.get("solidx") or cells.get("kernelId")
    names = [text for column, text in cells.items() if column.startswith("kernelName") and text]
    return all(
        name in given
        or (name.startswith("flydsl") and {*map(str, moe_kernel(name).tile)} <= given)
        or (number in given and cells["libtype"] != "asm")
        or ("cktile" in name and "moe_cktile2stages_gemm2_ck" in ops)  # a label, and no kernel
        for name in names
    )


def check_with_split(problem, split_k):
    """With the row that an export must never write for a layer with a bias."""
    module = importlib.import_module(formats.ROWWISE.op.module)
    row = {"splitK": formats.ROWWISE.split.write(split_k)}
    names = ("get_GEMM_config_with_quant_type", "get_CKGEMM_config")
    with mock.patch.dict(vars(module), dict.fromkeys(names, lambda *_, **__: row)):
        return check(problem)[0]


def check_with_failing_build(problem):
    module = importlib.import_module(formats.ROWWISE.op.module)
    with mock.patch.object(module, "gemm_a8w8_ck", lambda *_: sys.exit("build failed")):
        return check(problem)[0]


def leaders(problem):
    """For each generator of AITER's own kernels, or pair of them, the best-ranked candidate."""
    device, found = gpu().device, {}
    problem = problem.with_device_defaults(device)
    for family in registry.families_for(problem, device, ["aiter"])[1:]:
        listed = [entry.candidate for entry in family.rank(problem, device, Space(), None).entries]
        inputs = problem.workload().inputs(Random(device, gpu().where))
        if isinstance(family, Discovering):
            listed += family.discover(problem, gpu(), inputs)
        for candidate in listed:
            found.setdefault(modules_of(candidate), candidate)
    return list(found.values())


def judge_ranking(problem):
    return tuners.judge_ranking(problem, gpu().device)


def served(problem):
    problem = problem.with_device_defaults(gpu().device)
    return (lookups.layer if problem.op == "moe" else lookups.gemm)(problem, gpu())


def prepare(problem):
    """What a race does first. The fault of each of AITER's families, or None."""
    problem = problem.with_device_defaults(gpu().device)
    places = range(len(registry.families_for(problem, gpu().device, ["aiter"])))
    return [GpuBench(gpu()).prepare(problem, "aiter", place) for place in places]


def discovered(problem, seconds):
    """hipBLASLt's solutions that are found in so many seconds, if each takes one."""
    clock = mock.Mock(monotonic=itertools.count().__next__)
    with mock.patch.multiple("tuner.aiter.backend.gemm", time=clock, DISCOVERY_S=seconds + 1):
        return GpuBench(gpu()).discover(problem, "aiter")


def generated(problem):
    """The text of the module that has a layer's CK kernels."""
    check(problem)
    return next(given for name, given in kernels.CALLS if name == "ck_moe_stage1").built()


def _plain(given):
    return {name: value for name, value in vars(given).items() if isinstance(value, str | int)}
