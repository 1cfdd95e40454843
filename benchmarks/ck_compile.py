"""CPU seconds to compile CK kernels, beside AITER's way: python -m benchmarks.ck_compile

The peer has one file a kernel, padded and unpadded, with every variant through CK's invoker. It
leaves out torch's headers, which AITER also parses. A few of AITER's kernels are built, and scaled.
"""

import dataclasses
import re
import resource
import statistics
import tempfile
from pathlib import Path

from scipy import stats

from benchmarks import common
from benchmarks.ranking import DATA
from tuner.backends.ck.code_object import device_code
from tuner.backends.ck.gemm_rowwise import FAMILIES
from tuner.backends.ck.recipe import CkRecipe
from tuner.build.builder import Builder
from tuner.build.cache import KernelCache
from tuner.build.recipe import Failure
from tuner.devices import CARDS
from tuner.kernels.candidate import Candidate
from tuner.kernels.space import Space, read_space
from tuner.ops.gemm import Gemm
from tuner.search import strategy
from tuner.search.strategy import TimingHistory

(FAMILY,) = FAMILIES
DEVICE = CARDS["mi300x"]
SAMPLED = 3
LLAMA_70B_TP8 = ((1280, 8192), (8192, 1024), (7168, 8192), (8192, 3584))
SHAPES = common.gemms("int8", (1, 16, 64, 256, 1024, 4096), LLAMA_70B_TP8)
ONE_SHAPE = SHAPES[1]
WHOLE_TILES = Gemm(M=256, N=8192, K=8192, dtype="int8")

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


def peer_seconds(kernels):
    """Also checks that our build of each kernel is, byte for byte, one of the peer's variants."""
    ours = recipes_of(WHOLE_TILES, [Candidate("ck", kernel) for kernel in kernels])
    our_code, seconds = instructions(compiled(ours).blob), []
    for kernel, recipe in zip(kernels, ours, strict=True):
        cpu_s, peer = timed(compiled, [as_aiter_builds(recipe)])
        (code,) = (code for name, code in our_code.items() if recipe.digest in name)
        variants = instructions(peer.blob).values()
        verdict = "the same" if code in variants else "DIFFERENT"
        print(f"  {kernel}: {cpu_s:.1f} s, {len(variants)} variants; ours is {verdict} code")
        seconds.append(cpu_s)
    return seconds


def guided_recipes(problems):
    """Each shape's batches in a guided run, if every time came out as the model estimates it."""
    history = TimingHistory(DEVICE, {})
    for problem in problems:
        pool = FAMILY.rank(problem, DEVICE, Space(), strategy.POOL).entries
        estimates = {entry.candidate: entry.estimate_us for entry in pool}
        search, tried = strategy.Guided(problem, {FAMILY: pool}, history), {}
        while batch := search.propose(tried):
            tried |= {candidate: estimates[candidate] for candidate in batch}
            yield recipes_of(problem, batch)
        history.learn(problem, tried)
        # Real times stray from the estimates and keep a search going, so count its whole allowance.
        others = [candidate for candidate in estimates if candidate not in tried]
        yield recipes_of(problem, others[: strategy.MAX_TIMED - len(tried)])


def build(recipes):
    with tempfile.TemporaryDirectory() as folder:
        builder = Builder(KernelCache(Path(folder)), [compiled], memory_bytes=2**40)
        for future in builder.submit(recipes):
            future.result()
        builder.close()


def first_table(problems):
    """The whole command with an empty cache, Python's share included."""
    with tempfile.TemporaryDirectory() as folder:
        flags = ("--target", "mi300x", "--mode", "predict", "--jobs", "1")
        cache = {"TUNE_CACHE": str(Path(folder, "cache"))}
        common.tune(problems, Path(folder, "results"), *flags, environment=cache)


def gain(peer_s, ours_s):
    """With the 95% interval that the sample of the peer's kernels leaves."""
    mean = statistics.mean(peer_s)
    low, high = stats.t.interval(0.95, len(peer_s) - 1, mean, stats.sem(peer_s))
    interval = f"{max(low, 0) / ours_s:.1f} to {high / ours_s:.1f}"
    return f"{mean / ours_s:.1f}x less ({interval}; {min(peer_s) / ours_s:.1f}x by the cheapest)"


def main():
    if not (lists := DATA / "aiter-kernel-lists.csv").exists():
        print(f"Skipped, since {lists} is absent")
        return
    listed = [name for name in read_space(lists).kernels if FAMILY.owns(WHOLE_TILES, name)]
    FAMILY.choice(DEVICE.gfx)  # a download is no part of the cost
    print(f"AITER's way, for {SAMPLED} of its {len(listed)} rowwise kernels (int8, gfx942):")
    places = ((2 * n + 1) * len(listed) // (2 * SAMPLED) for n in range(SAMPLED))
    peer_s = peer_seconds([listed[place] for place in places])
    whole_s = [len(listed) * cpu_s for cpu_s in peer_s]
    print(f"  {statistics.mean(peer_s):.1f} s a kernel; scaled, {statistics.mean(whole_s):,.0f} s")

    batch = next(guided_recipes([ONE_SHAPE]))
    each_s = timed(build, batch)[0] / len(batch)
    print(f"A guided search's first {len(batch)}: {each_s:.1f} s each, {gain(peer_s, each_s)}")
    for problems in ([ONE_SHAPE], SHAPES):
        cpu_s, _ = timed(first_table, problems)
        print(f"First table of {len(problems)}, predicted: {cpu_s:.0f} s, {gain(whole_s, cpu_s)}")
        count = len({recipe.digest for batch in guided_recipes(problems) for recipe in batch})
        guided_s = count * each_s
        print(
            f"  guided (an estimate): {count} builds, {guided_s:.0f} s, {gain(whole_s, guided_s)}"
        )


if __name__ == "__main__":
    main()
