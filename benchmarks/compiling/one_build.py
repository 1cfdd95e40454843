"""Compiles one sample with the `tuner` on the path, and prints its cost as JSON.

The arguments are a key of `SAMPLES` and a way to build: `real`, `aiter` or `draft`. Commit 4501a1b
screened drafts, which compiled sooner but had other machine code.
"""

import dataclasses
import hashlib
import json
import re
import resource
import sys

from tiles import kind_of, sizes_of

from tuner.backends.ck.code_object import device_code
from tuner.backends.ck.recipe import CkRecipe
from tuner.devices import CARDS
from tuner.kernels import registry
from tuner.kernels.candidate import Candidate
from tuner.kernels.space import Space
from tuner.ops.gemm import Gemm
from tuner.ops.moe import Moe

DEVICE = CARDS["mi300x"]
EXPERTS = Moe(
    tokens=64,
    model_dim=7168,
    inter_dim=256,
    experts=256,
    topk=8,
    dtype="fp8",
    scale="block",
    preshuffle=True,
)


def gemm(M, **types):
    return Gemm(M=M, N=7168, K=8192, **{"dtype": "fp8"} | types)


# The large tile is named, because its rank differs between the checkouts.
LARGE = "a8w8_rowwise_256x256x224x128_16x16_8x7_8x32x1_8x32x1_1x64x1x4_8x8x1_2x1_intrawave_v3"
SAMPLES = {
    "small": (gemm(16), [1]),
    "medium": (gemm(256), [0]),
    "large": (gemm(2048), [LARGE]),
    "four small": (gemm(16), [1, 3, 6, 7]),
    "two variants": (gemm(256), [0, 0]),
    "block scale": (gemm(256, scale="block"), [0]),
    "moe stage 1": (0, [0]),
}
"""Each has a problem or a stage of `EXPERTS`, and the ranks or names of the file's kernels."""

AITER_PRELUDE = """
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
AITER_LAUNCH = """
int launch(tune::Call call) { return call.size(4) ? invoke<Padded>(call) : invoke<Device>(call); }
"""


def as_aiter_builds(recipe):
    """Returns the rowwise kernel padded and unpadded, with every variant of CK's invoker."""
    types, device = re.match(r"(.*?)(using Device = .*?;)", recipe.body, re.DOTALL).groups()
    device = re.sub(r"ScaleAndBias<\d>", "Scales", device)
    padded = device.replace("Device =", "Padded =").replace("::Default", "::MNKPadding")
    body = types + device + padded + AITER_LAUNCH
    return dataclasses.replace(recipe, prelude=recipe.prelude + AITER_PRELUDE, body=body)


def recipes_of(sample):
    """Returns the recipes of a key of `SAMPLES`, or of a rowwise kernel's name."""
    if sample not in SAMPLES:
        problem, candidate = Gemm(M=256, N=8192, K=8192, dtype="fp8"), Candidate("ck", sample)
        return registry.family_of(problem, DEVICE, candidate).recipes(problem, DEVICE, candidate)
    problem, ranks = SAMPLES[sample]
    if isinstance(problem, int):
        layer = registry.families_for(EXPERTS, DEVICE, ["ck"])[0]
        problem = layer.stage_plans(EXPERTS, DEVICE, Space())[0][problem]
    family = registry.families_for(problem, DEVICE, ["ck"])[0]
    entries = family.rank(problem, DEVICE, Space(), 8).entries
    candidates = [
        Candidate("ck", rank) if isinstance(rank, str) else entries[rank].candidate
        for rank in ranks
    ]
    if len(set(ranks)) < len(ranks):  # the same kernel comes again, with an atomic epilogue
        candidates[-1] = candidates[-1]._replace(split_k=2)
    return [family.recipes(problem, DEVICE, candidate)[0] for candidate in candidates]


def main(sample, way):
    batch = recipes_of(sample)
    if way == "draft":
        batch = [recipe.draft() for recipe in batch]
    if way == "aiter":
        batch = [as_aiter_builds(recipe) for recipe in batch]
    outcome = CkRecipe.compile(batch)
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    code = device_code(outcome.blob).get_section_by_name(".text").data()
    _, kernels, elements, repeated = sizes_of(batch)
    cost = {
        "kind": kind_of(batch[0]),
        "kernels": kernels,
        "elements": elements,
        "repeated": repeated,
        "cpu_s": round(usage.ru_utime + usage.ru_stime, 1),
        "code": hashlib.sha256(code).hexdigest()[:8],
    }
    print(json.dumps(cost))


if __name__ == "__main__":
    main(*sys.argv[1:])
