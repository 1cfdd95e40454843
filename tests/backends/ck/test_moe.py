import csv
import json
import re
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import tuner
from tests import cpu_aiter, cpu_hip, rig
from tuner import dtypes
from tuner.aiter.consumer import can_build
from tuner.backends.ck import like_aiter, pinned
from tuner.devices import CARDS, DEFAULT_TARGET
from tuner.errors import TuneError
from tuner.kernels import registry
from tuner.kernels.candidate import Candidate
from tuner.kernels.space import Space
from tuner.measure.check import GuardedMemory
from tuner.measure.trial import Status
from tuner.ops import moe_workload
from tuner.ops.moe import SLOT_SHIFT, Moe
from tuner.ops.workload import Random
from tuner.runtime import plans

MI355X = CARDS["mi355x"]
TABLES = Path(__file__).parents[4] / "shared/data/aiter-tables"
TILE = ("threads", "block_m", "block_n", "block_k", "m_waves", "n_waves", "pipeline")
KINDS = {
    "block": {"dtype": "fp8", "scale": "block"},
    "bf16": {"dtype": "bf16", "activation": "gelu"},
    "fp16": {"dtype": "fp16"},
    "int8": {"dtype": "int8"},
    "fp8": {"dtype": "fp8", "out_dtype": "fp16"},
    "mx": {"dtype": "fp4"},
    "plain mx": {"dtype": "fp4", "preshuffle": False},
}
# The builds depend on none of these.
ROUTINGS = {
    "one token": {"tokens": 1},
    "a fused shared expert": {"tokens": 5, "experts": 257, "topk": 9},
    "expert parallelism": {"experts": 17, "ep": 4},
}


def layer(kind, **changes):
    sizes = {"tokens": 37, "model_dim": 768, "inter_dim": 256, "experts": 6, "topk": 3}
    return Moe(**sizes | {"preshuffle": True} | KINDS[kind] | changes)


def device_of(problem):
    return MI355X if problem.dtype == "fp4" else DEFAULT_TARGET


def family_of(problem, device=None):
    (family,) = registry.families_for(problem, device or device_of(problem), ["ck"])
    return family


def smallest(problem):
    """The layer's candidate with one wave and the smallest tile in both stages."""
    is_mx = problem.dtype == "fp4"
    block_k = 128 if problem.scale == "block" else int(64 // dtypes.BYTES[problem.dtype])
    tile = (64, 32 if is_mx else 16, 32, block_k, 1, 1, 3 if is_mx else 1)
    kernel = dict(zip(TILE, tile, strict=True), suffix="_shuffle2" if is_mx else "_shuffle1")
    stages = [problem.stage_problem(stage, kernel["block_m"]) for stage in (1, 2)]
    first = family_of(stages[0]).names(stages[0]).format(kernel)
    # For this tile AITER's epilogue of the second stage is the same as ours, and has the name.
    second = (
        family_of(stages[1]).names(stages[1]).format(kernel | {"suffix": ""} if is_mx else kernel)
    )
    return Candidate("ck", f"{first}+{second}")


def built(problem):
    case = problem, smallest(problem)
    return rig.build_all([case], device_of(problem))[case]


def glue(kind, **sizes):
    problem = layer(kind, **sizes)
    first, gpu = problem.stage_problem(1, 16), rig.open_gpu(device=device_of(problem))
    return first, family_of(problem).load_glue(first, gpu, built(layer(kind)).builds[2:])


@pytest.fixture(scope="module")
def compiled():
    """In batches, which cost half as much as one kernel at a time."""
    for device in (DEFAULT_TARGET, MI355X):
        problems = [problem for problem in map(layer, KINDS) if device_of(problem) == device]
        rig.build_all([(problem, smallest(problem)) for problem in problems], device)


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_each_stage_and_the_layer_match_the_reference(compiled, kind):
    problem = layer(kind, routing="90:0:3:0:25:1")
    whole = problem, smallest(problem)
    cases = [*family_of(problem).parts(*whole), whole]
    for case, trial in rig.build_all(cases, device_of(problem)).items():
        verdict = rig.check(trial, device_of(problem))
        assert verdict.status is Status.PASSED, (case, verdict)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "routing"),
    [
        ("block", "a fused shared expert"),
        *[(k, r) for k in ("block", "bf16", "mx") for r in ("one token", "expert parallelism")],
    ],
)
def test_the_same_builds_serve_any_routing(compiled, kind, routing):
    problem = layer(kind, **ROUTINGS[routing])
    verdict = rig.check(replace(built(layer(kind)), problem=problem), device_of(problem))
    assert verdict.status is Status.PASSED, verdict


@pytest.mark.slow
def test_a_build_for_another_tail_is_refused_instead_of_run(compiled):
    with pytest.raises(RuntimeError, match="another variant"):
        rig.check(replace(built(layer("block")), problem=layer("block", model_dim=640)))


def by_expert(routed, block_m):
    """Sorted rows of (expert, id, weight), since the order within an expert is free."""
    ids, weights, experts, count, is_routed = routed
    rows = int(count[0])
    labels = experts[: rows // block_m].repeat_interleave(block_m)
    table = zip(labels.tolist(), ids[:rows].tolist(), weights[:rows].tolist(), strict=True)
    return sorted(table), count.tolist(), is_routed.tolist()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("tokens", "experts", "topk", "ep"),
    [(1, 8, 2, 1), (300, 257, 9, 1), (1500, 512, 10, 4), (32768, 257, 9, 1), (700, 2500, 8, 1)],
)
def test_sort_groups_the_pairs_and_ignores_ids_out_of_range(compiled, tokens, experts, topk, ep):
    first, (sort, _) = glue("block", tokens=tokens, experts=experts, topk=topk, ep=ep)
    generator = torch.Generator().manual_seed(0)
    ids = torch.randint(-2, experts + 2, (tokens, topk), generator=generator, dtype=torch.int32)
    ids[0, 0] = 0
    weights = torch.rand(ids.shape, generator=generator)
    places = torch.randperm(experts, generator=generator).int()
    expert_map = places.where(places < first.local_experts, -1) if ep > 1 else None
    local = moe_workload.local_ids(ids.clamp(0, experts - 1), expert_map)
    expected = moe_workload.sort_pairs(
        first, local.where((ids >= 0) & (ids < experts), -1), weights
    )
    for is_reversed in (True, False):
        if not rig.HAS_AMD_GPU:
            cpu_hip.set_reverse_order(is_reversed)
        where = rig.open_gpu().where
        memory = GuardedMemory(where)
        routes = [None if t is None else t.to(where) for t in (ids, weights, expert_map)]
        routed = sort(memory, *routes)
        assert memory.is_intact()
        assert by_expert(routed, first.block_m) == by_expert(expected, first.block_m)
        leaders = routed[0][: int(routed[3][0]) : first.block_m]
        assert (leaders % 2**SLOT_SHIFT < tokens).all()  # CK skips a block that padding leads


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["block", "int8", "fp8", "mx"])
def test_quantisers_give_the_references_bits(compiled, kind):
    # A row of x takes every thread of a block twice, and one of the intermediate two waves.
    problem, (_, quantisers) = glue(kind, tokens=5, model_dim=2816, inter_dim=768)
    device = device_of(problem)
    where = rig.open_gpu(device=device).where
    random = Random(device, where)
    for quantise, shape in zip(quantisers, [(5, 2816), problem.out_shape], strict=True):
        values = random.operand(shape, problem.out_dtype)
        values[1] = 0
        memory = GuardedMemory(where)
        results = quantise(memory, values)
        assert memory.is_intact()
        expected = moe_workload.quantise(problem, values.cpu(), results[0].dtype)
        for result, reference in zip(results, expected, strict=True):
            assert torch.equal(result.cpu().view(torch.uint8), reference.view(torch.uint8))


@pytest.fixture
def dispatch_here(monkeypatch):
    def on(device):
        monkeypatch.setattr(plans, "open_gpu", lambda where: rig.open_gpu(device=device))
        plans.configure()
        return rig.open_gpu(device=device).where

    yield on
    plans.configure()


def predict_smallest(tune, problem, target):
    rows = smallest(problem).kernel.replace("+", ",")
    Path("kernels.csv").write_text(f"kernelName1,kernelName2\n{rows}\n")
    names = ("tokens", "model_dim", "inter_dim", "experts", "topk", "dtype", "scale")
    flags = " ".join(f"--{name.replace('_', '-')} {getattr(problem, name)}" for name in names)
    result = tune(f"moe {flags} --space kernels.csv --mode predict --target {target} --json")
    assert result.exit_code == 0, result.output
    assert smallest(problem).kernel in json.dumps(json.loads(result.stdout))


@pytest.mark.slow
def test_tuner_moe_runs_the_tables_kernels_on_a_users_tensors(
    compiled, tune, dispatch_here, caplog
):
    problem = layer("block", tokens=21)
    predict_smallest(tune, problem, "mi300x")
    random = Random(DEFAULT_TARGET, dispatch_here(DEFAULT_TARGET))
    x = random.operand((21, 768), "bf16")
    w1, w2 = random.operand((6, 512, 768), "fp8"), random.operand((6, 768, 256), "fp8")
    s1, s2 = random.scales((6, 4, 6), 0.006), random.scales((6, 6, 2), 0.01)
    weights, ids = random.normal(21, 6).softmax(-1).topk(3)
    ids[3, 1], ids[4, 0] = -1, 6
    with caplog.at_level("DEBUG", "tuner"):
        shuffled = tuner.shuffle_weight(w1), tuner.shuffle_weight(w2)
        out = tuner.moe(x, *shuffled, weights, ids, s1, s2, preshuffled=True)
    assert smallest(problem).kernel in caplog.text

    plain1, plain2 = (
        w.float() * s.repeat_interleave(128, 1).repeat_interleave(128, 2)
        for w, s in ((w1, s1), (w2, s2))
    )
    expected = torch.zeros_like(x, dtype=torch.float32)
    for token, slot in torch.nonzero((ids >= 0) & (ids < 6)).tolist():
        gate, up = (plain1[ids[token, slot]] @ x[token].float()).chunk(2)
        expected[token] += (
            weights[token, slot] * plain2[ids[token, slot]] @ (gate * gate.sigmoid() * up)
        )
    # This reference does not quantise the activations.
    assert ((out - expected).norm(dim=1) / expected.norm(dim=1)).max() < 0.1


@pytest.mark.slow
def test_tuner_moe_takes_mxfp4_scales_as_shuffle_scales_gives_them(compiled, tune, dispatch_here):
    problem = layer("mx", tokens=9)
    predict_smallest(tune, problem, "mi355x")
    workload = problem.workload()
    inputs = workload.inputs(Random(MI355X, dispatch_here(MI355X)))
    scales = [scale.flatten(0, 1).view(torch.uint8) for scale in inputs[5:7]]
    out = tuner.moe(*inputs[:5], *scales, preshuffled=True)
    (expected,) = workload.reference(*inputs)
    assert (out - expected).norm() / expected.norm() < 0.02
    with pytest.raises(TuneError, match=r"w2_scale is .* must be \[4608, 8\] of e8m0"):
        tuner.moe(*inputs[:5], scales[0], scales[1].float(), preshuffled=True)


def aiters_tiles(name):
    folder = pinned.aiter_release() / "aiter_meta/csrc/ck_gemm_moe_2stages_codegen"
    source = (folder / "gemm_moe_ck2stages_common.py").read_text()
    (body,) = re.findall(rf"^{name}\s*= *{{(.*?)^}}", source, re.MULTILINE | re.DOTALL)
    entries = re.findall(r"^ *\d+: kernelInstanceGEMM\d\((.*)\)", body, re.MULTILINE)
    return {tuple(map(int, re.findall(r"\d+", entry))) for entry in entries}


@pytest.mark.parametrize("stage", [1, 2])
@pytest.mark.parametrize(
    ("kind", "card", "name"),
    [
        *[(kind, "mi300x", "a16w16_gemm{}_kernels_list") for kind in ("bf16", "fp16")],
        *[(kind, "mi300x", "a8w8_gemm{}_kernels_list") for kind in ("int8", "fp8")],
        *[("block", card, "a8w8_gemm{}_blockscale_kernels_list") for card in ("mi300x", "mi355x")],
        ("bf16", "mi355x", "a16w16_gemm{}_kernels_list_gfx950"),
        ("fp8", "mi355x", "a8w8_gemm{}_kernels_list_gfx950"),
        ("mx", "mi355x", "a4w4_gemm{}_kernels_list"),
        ("plain mx", "mi355x", "a4w4_bns_gemm{}_kernels_list"),
    ],
)
def test_space_holds_all_of_aiters_kernels_and_ten_times_more(kind, card, name, stage):
    problem = layer(kind).stage_problem(stage, 32)
    family = family_of(problem, CARDS[card])
    kernels, _ = family.kernels(problem, CARDS[card], Space())
    exportable = kernels[family.suits_aiter(kernels, problem)].only(TILE).records()
    theirs = aiters_tiles(name.format(stage))
    assert theirs
    assert theirs - {tuple(kernel.values()) for kernel in exportable} == set()
    assert len(kernels) >= 10 * len(theirs)


@pytest.mark.skipif(not TABLES.exists(), reason="needs AITER's tables")
def test_names_in_aiters_tables_are_ours():
    rows = [
        row
        for path in TABLES.glob("*fmoe*")
        for row in csv.DictReader(path.read_text().splitlines())
    ]
    names = {row.get(f"kernelName{stage}") or "" for row in rows for stage in (1, 2)}
    # Scales for whole tensors, and routing weights in the first stage, are not built.
    usual = r"moe_ck2stages_gemm(1.*Quant[024]_MulRoutedWeight0|2.*Quant[024]_MulRoutedWeight1).*"
    theirs = {name for name in names if re.fullmatch(usual, name)}
    stages = [
        layer(kind, activation=activation, out_dtype="bf16").stage_problem(stage, 32)
        for kind in ("block", "bf16", "int8", "fp8")
        for activation in ("silu", "gelu")
        for stage in (1, 2)
    ]
    assert len(theirs) > 10
    assert {name for name in theirs if not any(family_of(p).owns(p, name) for p in stages)} == set()


@pytest.mark.parametrize(
    ("kind", "stage", "threads", "pipeline", "suffix", "expected"),
    [
        ("int8", 1, 256, 1, "", True),
        ("int8", 1, 128, 1, "", False),
        ("int8", 2, 128, 1, "", True),
        ("int8", 2, 256, 2, "", False),
        ("int8", 2, 256, 1, "_shuffle1", False),
        ("block", 1, 128, 1, "", True),
        ("block", 2, 128, 1, "", False),
    ],
)
def test_only_what_aiters_templates_can_build_is_exportable(
    kind, stage, threads, pipeline, suffix, expected
):
    problem = layer(kind).stage_problem(stage, 32)
    family = family_of(problem)
    tile = dict(zip(TILE, (threads, 32, 64, 128, 1, threads // 64, pipeline), strict=True))
    candidate = Candidate("ck", family.names(problem).format(tile | {"suffix": suffix}))
    assert family.why_invalid(problem, DEFAULT_TARGET, candidate) is None
    assert can_build(family, problem, candidate) is expected


@pytest.mark.slow
def test_block_scale_stages_store_as_a_newer_aiter_does(fresh):
    root = cpu_aiter.install().root
    cpu_aiter.needs(like_aiter.block_moe_store_threads(root), "fixed store cluster")
    fresh.setattr(like_aiter, "aiter_root", lambda: root)
    tile = dict(zip(TILE, (256, 16, 128, 256, 1, 4, 1), strict=True), suffix="")
    stages = [layer("block").stage_problem(stage, 16) for stage in (1, 2)]
    cases = [(p, Candidate("ck", family_of(p).names(p).format(tile))) for p in stages]
    bodies = [family_of(p).recipes(p, DEFAULT_TARGET, c)[0].body for p, c in cases]
    assert "S<1, 16, 1, 16>" in bodies[0] and "S<1, 4, 1, 64>" in bodies[1]
    assert all(rig.check(trial).passed for trial in rig.build_all(cases).values())


@pytest.mark.slow
def test_the_rowwise_tile_of_16_rows_in_aiters_tables_is_right():
    problem = layer("fp8", model_dim=512, inter_dim=128)
    tiles = [(256, 16, 64, 256, 1, 4, 1), (64, 16, 64, 64, 1, 1, 1)]
    names = [
        family_of(stage).names(stage).format(dict(zip(TILE, tile, strict=True), suffix=""))
        for stage, tile in zip((problem.stage_problem(n, 16) for n in (1, 2)), tiles, strict=True)
    ]
    (trial,) = rig.build_all([(problem, Candidate("ck", "+".join(names)))]).values()
    assert rig.check(trial).status is Status.PASSED


def test_atomic_sums_of_more_than_two_experts_are_not_deterministic():
    def count(topk):
        problem = layer("bf16", topk=topk)
        return len(
            family_of(problem).rank(problem, DEFAULT_TARGET, Space(deterministic=True), 1).entries
        )

    assert (count(2), count(3)) == (1, 0)


@pytest.mark.parametrize(
    ("kind", "sizes", "cause"),
    [
        ("bf16", {"tokens": 2**18, "model_dim": 4096}, "a tensor is 2 GiB or more"),
        ("block", {"tokens": 2**18, "topk": 6}, "65535 blocks"),
        ("block", {"experts": 5000}, "4096 experts"),
    ],
)
def test_sizes_whose_offsets_would_overflow_are_refused(kind, sizes, cause):
    problem = layer(kind, **sizes)
    assert cause in registry.why_invalid(problem, DEFAULT_TARGET, smallest(problem))


@pytest.mark.parametrize("kind", KINDS)
def test_recipes_do_not_depend_on_the_token_count(kind):
    one, many = (
        family_of(p).recipes(p, device_of(p), smallest(p))
        for p in (layer(kind, tokens=1), layer(kind, tokens=32768))
    )
    assert one == many


@given(st.lists(st.integers(0, 600), min_size=7, max_size=7), st.sampled_from(list(KINDS)))
def test_any_name_of_the_grammar_is_judged_without_an_exception(numbers, kind):
    problem = layer(kind).stage_problem(1, numbers[1])
    family = family_of(problem)
    name = family.names(problem).format(dict(zip(TILE, numbers, strict=True), suffix=""))
    assert family.why_invalid(problem, device_of(problem), Candidate("ck", name))
