"""Carries out `tune doctor`: reports this machine's software and GPUs, and tries small kernels.

A family is one backend's kernels for one kind of problem, such as CK's block-scale GEMM. A probe is
one kernel of a family on a small shape. Each probe is compiled and, if there is a GPU, checked and
timed. A `Bench` is the handle through which kernels run on one GPU.
"""

import importlib.metadata
import math
import os
import platform
import re
import statistics
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from typing import Any, NamedTuple

from tuner.aiter.backend.base import ThroughAiter, modules_of
from tuner.aiter.install import installed
from tuner.backends.ck import toolchain
from tuner.backends.ck.family import CkFamily, families_on
from tuner.build.builder import Builder
from tuner.build.cache import KernelCache
from tuner.build.recipe import Failure
from tuner.devices import DEFAULT_TARGET, Device
from tuner.errors import TuneError
from tuner.executors.local import LocalExecutor
from tuner.grouping import grouped
from tuner.kernels import registry
from tuner.kernels.candidate import Candidate
from tuner.kernels.family import Family, Role
from tuner.kernels.space import Space
from tuner.measure.trial import Bench, GpuLostError, Trial
from tuner.ops.attention import Attention
from tuner.ops.gemm import Gemm
from tuner.ops.moe import Moe
from tuner.ops.norm import Norm
from tuner.ops.problem import Problem
from tuner.paths import cache_dir
from tuner.search.building import as_built, order_builds

SAMPLES = 5
SHAPES: tuple[Problem, ...] = (
    Gemm(M=16, N=256, K=1024, dtype="int8"),
    Gemm(M=1, N=256, K=1024, dtype="bf16"),
    Gemm(M=16, N=256, K=1024, dtype="fp8", preshuffle=True),
    Gemm(M=16, N=256, K=1024, dtype="fp8", scale="block"),
    Gemm(M=16, N=256, K=1024, dtype="fp8", scale="block", preshuffle=True),
    Moe(tokens=16, model_dim=1024, inter_dim=256, experts=4, topk=2, dtype="bf16"),
    Moe(tokens=16, model_dim=1024, inter_dim=256, experts=4, topk=2, dtype="fp8", scale="block"),
    Moe(tokens=16, model_dim=1024, inter_dim=256, experts=4, topk=2, dtype="fp8"),
    Attention(batch=1, heads=2, seq=64, head_dim=64, dtype="bf16"),
    Norm(M=16, N=1024, dtype="bf16"),
)
"""A family is tried on the first of these shapes that it can run. AITER's families are tried on
every shape that they can run, and CK's families use `CkFamily.examples` instead."""
TIMED_SHAPE = Gemm(M=4096, N=4096, K=4096, dtype="bf16")
MAX_ROOFLINES = 5
"""The timer check passes if `TIMED_SHAPE` takes from 1 to this many times its roofline time."""
# A bug report lists the environment variables that match `_SETTING` and do not match `_SECRET`.
_SETTING = re.compile(r"(TUNE|AITER|HIP|HSA|ROCM|ROCR|CUDA|GPU|PYTORCH|TRITON)_\w+|CU_NUM")
_SECRET = re.compile("TOKEN|KEY|SECRET|PASS")


class Diagnosis(NamedTuple):
    """One line of the doctor's report."""

    subject: str
    text: str
    ok: bool = True

    def __str__(self) -> str:
        return f"{'ok  ' if self.ok else 'FAIL'} {self.subject}: {self.text}"


class Probe(NamedTuple):
    """One small kernel of a family."""

    family: Family[Any]
    problem: Problem
    candidate: Candidate


def describe_toolchain() -> dict[str, str]:
    """Returns the compiler and the CK in use, each marked as the user's own or as pinned."""
    tools = toolchain.locate()
    return {
        "compiler": f"{tools.clang} ({'yours' if tools.own_compiler else 'pinned'})",
        "CK": f"{tools.includes[0]} ({'yours' if tools.own_ck else 'pinned'})",
        "toolchain": tools.name,
    }


def examine(executor: LocalExecutor, target: Device | None, *, full: bool) -> Iterator[Diagnosis]:
    """Yields findings on the software, the GPUs and one kernel. `full` tries each family too."""
    yield from _software_versions()
    benches: list[Bench] = []
    try:
        benches = list(executor.benches())
        gpus = [bench.card.device for bench in benches]
        names = ", ".join(f"{gpu.card} ({gpu.folder})" for gpu in gpus)
        yield Diagnosis("GPU", names or "none, so runs will predict")
    except (TuneError, GpuLostError) as error:
        yield Diagnosis("GPU", str(error), ok=False)
    device = target or (benches[0].card.device if benches else DEFAULT_TARGET)
    # Kernels run only if the first GPU is the target. Otherwise they are only compiled.
    bench = None
    if benches and benches[0].card.device.key == device.key:
        bench = benches[0]
    try:
        if device.architecture.vendor == "amd":
            for subject, text in describe_toolchain().items():
                yield Diagnosis(subject, text)
            yield _aiter_version()
        # Both generators yield diagnoses, and then return their list of probes.
        if full:
            probes = yield from _all_probes(device)
        else:
            probes = yield from _first_probe(device)
        yield from _try_kernels(executor, device, bench, probes)
        if full and bench:
            yield _try_timer(device, bench)
    except (TuneError, GpuLostError) as error:
        yield Diagnosis("stopped", str(error), ok=False)


def report(findings: Sequence[Diagnosis]) -> str:
    """Returns the text for a bug report: the findings, and the variables of the GPU software."""
    variables = [
        f"{name}={value}"
        for name, value in sorted(os.environ.items())
        if _SETTING.fullmatch(name) and not _SECRET.search(name)
    ]
    return "\n".join([*map(str, findings), "", platform.platform(), *variables, ""])


def _software_versions() -> Iterator[Diagnosis]:
    def version(package: str, if_missing: str) -> str:
        installs = list(importlib.metadata.distributions(name=package))
        return installs[0].version if installs else if_missing

    yield Diagnosis("tune", version("tuner", "a checkout"))
    yield Diagnosis("Python", platform.python_version())
    yield Diagnosis("torch", version("torch", "not installed; only predictions work"))
    yield Diagnosis("Triton", version("triton", "not installed under that name"))
    yield Diagnosis("kernel cache", str(cache_dir()))


def _aiter_version() -> Diagnosis:
    if install := installed():
        remark = "" if install.is_tested else "; tune was not tested with this release"
        return Diagnosis("AITER", f"{install.version}, in {install.root}{remark}")
    return Diagnosis("AITER", "not installed, so no row is raced against it; see --aiter")


def _first_probe(device: Device) -> Generator[Diagnosis, None, list[Probe]]:
    """Returns a probe of the first family that can be built, or yields a failure if none can."""
    for family in registry.families_for(SHAPES[0], device):
        if family.role is Role.TUNED and not family.why_unavailable():
            return _best_ranked_probe(family, SHAPES[0], device)
    yield Diagnosis("kernel", f"no backend compiles for {device.gfx}; install Triton", ok=False)
    return []


def _all_probes(device: Device) -> Generator[Diagnosis, None, list[Probe]]:
    """Returns probes for each family that can run here, and yields why the others cannot."""
    by_family: dict[Family[Any], list[Probe]] = {}
    for ck_family in families_on(device):
        example = ck_family.examples[0]
        by_family[ck_family] = [Probe(ck_family, example, ck_family.smallest(example, device))]
    for problem in (shape.with_device_defaults(device) for shape in SHAPES):
        for family in registry.families_for(problem, device):
            if cause := family.why_unavailable():
                if family not in by_family:  # give the cause once, and not for each shape
                    by_family[family] = []
                    yield Diagnosis(family.title, f"left out: {cause}")
            elif isinstance(family, ThroughAiter):
                by_family.setdefault(family, []).extend(_aiter_probes(family, problem, device))
            elif not by_family.get(family):
                by_family[family] = _best_ranked_probe(family, problem, device)
    return [probe for probes in by_family.values() for probe in probes]


def _best_ranked_probe(family: Family[Any], problem: Problem, device: Device) -> list[Probe]:
    """Returns a list with the family's best-ranked kernel. It is empty if no kernel is valid."""
    entries = family.rank(problem, device, Space(), limit=1).entries
    return [Probe(family, problem, entry.candidate) for entry in entries]


def _aiter_probes(family: Family[Any], problem: Problem, device: Device) -> list[Probe]:
    """Returns a probe of the best-ranked kernel in each of AITER's modules, such as CK Tile's."""
    entries = family.rank(problem, device, Space(), limit=None).entries
    by_module = grouped((entry.candidate for entry in entries), modules_of)
    return [Probe(family, problem, candidates[0]) for candidates in by_module.values()]


def _try_kernels(
    executor: LocalExecutor, device: Device, bench: Bench | None, probes: Sequence[Probe]
) -> Iterator[Diagnosis]:
    """Compiles the probes, runs them if there is a `bench`, and yields a diagnosis of each."""
    family_of = {(probe.problem, probe.candidate): probe.family for probe in probes}
    with closing(Builder(KernelCache(), executor.compilers, executor.memory_bytes)) as builder:
        orders = order_builds(builder, device, family_of.keys(), priority=0)
        for order, built in as_built(orders, deadline=math.inf):
            family = family_of[order.problem, order.candidate]
            if isinstance(built, Failure):
                text, ok = f"does not compile: {built.message}", False
            elif bench:
                text, ok = _check_and_time(bench, family, built)
            else:
                # A library's kernel has nothing to compile.
                state = "compiles" if built.builds else "is there"
                text, ok = f"{state}; it was not run", True
            shape = f" on {order.problem}" if isinstance(family, ThroughAiter) else ""
            text = f"{order.candidate.kernel}{shape} {text}{_toolchain_remark(family, device)}"
            yield Diagnosis(family.title, text, ok)


def _check_and_time(bench: Bench, family: Family[Any], trial: Trial) -> tuple[str, bool]:
    """Checks the kernel and times it in a graph. Returns the report's text, and True on success."""
    # The GPU's worker is another process, which finds the family by its index in this list.
    backend_families = registry.families_for(trial.problem, bench.card.device, [family.backend])
    family_index = backend_families.index(family)
    if fault := bench.prepare(trial.problem, family.backend, family_index):
        return f"did not start: {fault}", False
    verdict = bench.check(trial)
    if verdict.passed:
        verdict = bench.sample(trial, SAMPLES)
    bench.release(trial.problem)
    if not verdict.passed:
        return f"{verdict.status}: {verdict.detail}", False
    return f"is right, and takes {statistics.median(verdict.samples_us):.1f} us in a graph", True


def _toolchain_remark(family: Family[Any], device: Device) -> str:
    """Returns a remark if a CK family had to be built with another toolchain, with the cause."""
    if not isinstance(family, CkFamily):
        return ""
    tools, cause, _ = family.choice(device.gfx)
    return f" (built with {tools.describe()}, since {cause})" if cause else ""


def _try_timer(device: Device, bench: Bench) -> Diagnosis:
    """Checks the timer, by comparing a large GEMM's measured time with its roofline."""
    families = registry.families_for(TIMED_SHAPE, device)
    candidate = next(registry.default_candidates(TIMED_SHAPE, device, families, Space()))
    verdict = bench.sample(Trial(TIMED_SHAPE, candidate, ()), SAMPLES)
    if not verdict.passed:
        return Diagnosis("timer", f"{verdict.status}: {verdict.detail}", ok=False)
    time_us, roofline_us = statistics.median(verdict.samples_us), TIMED_SHAPE.roofline_us(device)
    text = f"{TIMED_SHAPE} takes {time_us:.0f} us, and its roofline is {roofline_us:.0f} us"
    if roofline_us <= time_us <= MAX_ROOFLINES * roofline_us:
        return Diagnosis("timer", text)
    return Diagnosis("timer", f"{text}; is the GPU shared, or held to a low clock?", ok=False)
