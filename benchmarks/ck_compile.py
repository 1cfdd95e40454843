"""CPU seconds to compile CK kernels, beside AITER's way: python -m benchmarks.ck_compile

The peer has one file a kernel, padded and unpadded, with every variant through CK's invoker. It
leaves out torch's headers, which AITER also parses. Some of AITER's kernels are built, and scaled.
The whole takes about an hour of CPU; name `peer`, `candidates` or `table` to run a part.
"""

import dataclasses
import math
import os
import random
import re
import resource
import statistics
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path
from unittest import mock

from scipy import stats

from benchmarks import common
from benchmarks.ranking import DATA
from tests.stand_in import Notes, Script, ScriptedBench, ThreadExecutor, pretend_to_compile
from tuner.backends.ck.code_object import device_code
from tuner.backends.ck.gemm_rowwise import FAMILIES
from tuner.backends.ck.recipe import CkRecipe
from tuner.build.recipe import Failure
from tuner.devices import CARDS
from tuner.kernels.candidate import Candidate
from tuner.kernels.space import Space, read_space
from tuner.measure.trial import Status, Verdict
from tuner.ops.gemm import Gemm
from tuner.search import run
from tuner.search.request import Request

(FAMILY,) = FAMILIES
DEVICE = CARDS["mi300x"]
SAMPLED = 12
LEADERS = 8
LLAMA_70B_TP8 = ((1280, 8192), (8192, 1024), (7168, 8192), (8192, 3584))
SHAPES = common.gemms("fp8", (1, 16, 64, 256, 1024, 4096), LLAMA_70B_TP8)
WHOLE_TILES = Gemm(M=256, N=8192, K=8192, dtype="fp8")
# How far a scripted time strays from the estimate: the model's median error on new shapes is 12%,
# of which much is common to a shape's kernels.
MODEL_ERROR = 0.08

PEER_PRELUDE = """
struct Scales {
    template <typename E, typename C>
    __host__ __device__ void operator()(E& e, const C& c, const float& w, const float& x) const {
        e = ck::type_convert<E>(ck::type_convert<float>(c) * w * x);
    }
};

template <typename Device>
int invoke(tune::Call call) {
    const int M = call.size(0), N = call.size(1), K = call.size(2);
    const auto argument = Device::MakeArgument(
        call.tensor(0), call.tensor(1), {call.tensor(3), call.tensor(2)}, call.tensor(5),
        M, N, K, K, K, {0, 0}, N, call.size(3), {}, {}, {});
    if (!Device::IsSupportedArgument(argument)) return tune::kRejected;
    Device::MakeInvoker().Run(argument, StreamConfig{call.stream()});
    return 0;
}
"""
PEER_LAUNCH = """
int launch(tune::Call call) { return call.size(4) ? invoke<Padded>(call) : invoke<Device>(call); }
"""


def children_cpu_s():
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def timed(work, *arguments, **options):
    start = children_cpu_s()
    result = work(*arguments, **options)
    return children_cpu_s() - start, result


def compiled(batch):
    outcome = CkRecipe.compile(batch)
    if isinstance(outcome, Failure):
        raise SystemExit(outcome.message)
    return outcome


def recipes_of(problem, candidates):
    return [recipe for c in candidates for recipe in FAMILY.recipes(problem, DEVICE, c)]


def as_aiter_builds(recipe):
    """The same template arguments, with a plain epilogue in place of ours."""
    types, device = re.match(r"(.*?)(using Device = .*?;)", recipe.body, re.DOTALL).groups()
    device = re.sub(r"ScaleAndBias<\d>", "Scales", device)
    padded = device.replace("Device =", "Padded =").replace("::Default", "::MNKPadding")
    body = types + device + padded + PEER_LAUNCH
    return dataclasses.replace(recipe, prelude=recipe.prelude + PEER_PRELUDE, body=body)


def instructions(library):
    """Each kernel's bytes, by its mangled name."""
    elf = device_code(library)
    text = elf.get_section_by_name(".text")
    code, symbols = text.data(), elf.get_section_by_name(".dynsym").iter_symbols()
    return {
        symbol.name: code[symbol["st_value"] - text["sh_addr"] :][: symbol["st_size"]]
        for symbol in symbols
        if symbol["st_info"]["type"] == "STT_FUNC"
    }


def peer():
    """AITER's tuner builds its whole list, whatever the shapes."""
    listed = read_space(DATA / "aiter-kernel-lists.csv").kernels
    listed = [name for name in listed if FAMILY.owns(WHOLE_TILES, name)]
    print(f"AITER's way, for {SAMPLED} of its {len(listed)} rowwise kernels (fp8, gfx942):")
    seconds = []
    for n in range(SAMPLED):
        kernel = listed[(2 * n + 1) * len(listed) // (2 * SAMPLED)]
        (recipe,) = recipes_of(WHOLE_TILES, [Candidate("ck", kernel)])
        cpu_s, theirs = timed(compiled, [as_aiter_builds(recipe)])
        print(f"  {kernel}: {cpu_s:.1f} s, {len(instructions(theirs.blob))} variants", flush=True)
        seconds.append(cpu_s)
    ours = instructions(compiled([recipe]).blob)
    (code,) = (code for name, code in ours.items() if recipe.digest in name)
    is_same = code in instructions(theirs.blob).values()
    print(f"  our real build of the last is {'the same' if is_same else 'DIFFERENT'} code")
    totals = [len(listed) * cpu_s for cpu_s in seconds]
    mean = statistics.mean(totals)
    low, high = stats.t.interval(0.95, SAMPLED - 1, mean, stats.sem(totals))
    print(f"  scaled to the list: {mean:,.0f} s ({low:,.0f} to {high:,.0f})")


def candidates():
    """The same leaders in one file, as drafts and as real builds."""
    for M in (32, 2048):
        problem = Gemm(M=M, N=4096, K=8192, dtype="fp8")
        entries = FAMILY.rank(problem, DEVICE, Space(), LEADERS).entries
        recipes = recipes_of(problem, [entry.candidate for entry in entries])
        draft_s, drafts = timed(compiled, [recipe.draft() for recipe in recipes])
        real_s, reals = timed(compiled, recipes)
        each = f"a draft takes {draft_s / LEADERS:.1f} s, a real build {real_s / LEADERS:.1f} s"
        print(f"M={M}: {each}: {real_s / draft_s:.1f}x")
        for draft, real in zip(drafts.resources, reals.resources, strict=True):
            print(f"  registers {draft.registers}, {real.registers}", end="; ")
            print(f"spills {draft.spills}, {real.spills}", flush=True)


class EstimatingBench(ScriptedBench):
    """Each kernel takes its estimate, off by an error of its own and one for the shape."""

    def sample(self, trial, count):
        (entry,) = FAMILY.describe(trial.problem, DEVICE, [trial.candidate])
        seeds = (trial.candidate.kernel, f"{trial.problem} {trial.candidate}")
        error = sum(random.Random(seed).gauss(0, MODEL_ERROR / math.sqrt(2)) for seed in seeds)
        return Verdict(Status.PASSED, samples_us=(entry.estimate_us * math.exp(error),) * count)


def batches_of_a_run(problems):
    """What a guided run on one scripted GPU and one core hands to the compiler."""
    batches, executor = [], ThreadExecutor([EstimatingBench(Script(), 0)])

    def note(batch):
        batches.append(batch)
        time.sleep(0.5)  # as during a compile, the other races queue their kernels
        return pretend_to_compile(batch)

    executor.compilers = [note]
    with tempfile.TemporaryDirectory() as folder, mock.patch.dict(os.environ, TUNE_CACHE=folder):
        run.tune(Request(problems, Path(folder), backends=("ck",)), executor, Notes())
    return batches


def table():
    """Really compiles a run's batches, in random order, so that a part gives an estimate."""
    batches = batches_of_a_run(SHAPES)
    random.Random(0).shuffle(batches)
    counts = Counter(recipe.is_draft for batch in batches for recipe in batch)
    print(f"A guided table of {len(SHAPES)} shapes: {counts[True]} drafts, {counts[False]} real")
    seconds, done = Counter(), Counter()
    for batch in batches:
        cpu_s, outcome = timed(compiled, batch)
        seconds[batch[0].is_draft] += cpu_s
        done[batch[0].is_draft] += len(batch)
        drafts_s, real_s = (seconds[k] / max(done[k], 1) * counts[k] for k in (True, False))
        print(
            f"  after {done[True]} and {done[False]}: {drafts_s:.0f} s and {real_s:.0f} s in all;",
            f"spills {[each.spills for each in outcome.resources]}",
            flush=True,
        )


def main(parts=()):
    FAMILY.choice(DEVICE.gfx)  # a download is no part of the cost
    for part in (candidates, table, *([peer] if DATA.is_dir() else [])):
        if not parts or part.__name__ in parts:
            part()


if __name__ == "__main__":
    main(sys.argv[1:])
