"""Only kernels that AITER accepts are offered. Its own tuners are the judge."""

import csv
import functools
import random
from dataclasses import replace

import pytest
from click.testing import CliRunner

from tests import cpu_aiter
from tests.tables.samples import write
from tuner import cli
from tuner.aiter import formats
from tuner.aiter.install import Install, why_not_exportable
from tuner.aiter.inventory import Inventory
from tuner.aiter.limits import why_refused
from tuner.aiter.ranking import Ranker
from tuner.devices import parse_target
from tuner.errors import TuneError
from tuner.kernels.candidate import Candidate
from tuner.ops.gemm import Gemm
from tuner.ops.moe import Moe
from tuner.shapes.config import builtin_names

SIZES = (1, 4, 8, 16, 24, 64, 100, 256, 1024, 2048, 4096, 16384)
GEMM_TYPES = {
    "mi300x": [
        {"dtype": "bf16"},
        {"dtype": "bf16", "bias": True},
        {"dtype": "bf16", "preshuffle": True},
        {"dtype": "bf16", "out_dtype": "fp32"},
        {"dtype": "fp16"},
        {"dtype": "int8", "preshuffle": True},
        {"dtype": "fp8", "preshuffle": True},
        {"dtype": "fp8", "scale": "block"},
        {"dtype": "fp8", "scale": "block", "preshuffle": True},
    ]
}
GEMM_TYPES["mi355x"] = [*GEMM_TYPES["mi300x"], {"dtype": "fp4", "preshuffle": True}]
MOE_TYPES = {
    "mi300x": [
        {"dtype": "bf16"},
        {"dtype": "int8"},
        {"dtype": "fp8"},
        {"dtype": "fp8", "activation": "gelu"},
        {"dtype": "fp8", "weight_first": True},
        {"dtype": "fp8", "scale": "tensor"},
        {"dtype": "fp8", "scale": "block"},
        {"dtype": "fp8", "scale": "block", "activation": "gelu"},
    ]
}
MOE_TYPES["mi355x"] = [
    *MOE_TYPES["mi300x"],
    {"dtype": "fp4"},
    {"dtype": "fp8", "scale": "block32"},
    {"dtype": "fp8", "weight_dtype": "fp4", "activation": "swiglu"},
    {"dtype": "bf16", "weight_dtype": "fp4", "activation": "swiglu"},
    {"dtype": "bf16", "weight_dtype": "int4", "scale": "block32"},
]


@functools.cache
def builtin_layers():
    """Returns the sizes of every GEMM and MoE layer of the built-in models, on 1 to 8 GPUs."""
    columns = {"gemm": ("N", "K"), "moe": ("model_dim", "inter_dim", "experts", "topk")}
    layers = {}
    for name in builtin_names():
        for tp in "1248":
            printed = CliRunner().invoke(cli.tune, ["shapes", name, "--tp", tp, "--tokens", "1"])
            assert printed.exit_code == 0, printed.output
            for row in csv.DictReader(printed.stdout.splitlines()):
                sizes = {column: int(row[column]) for column in columns[row["op"]]}
                layers[tuple(sizes.values())] = sizes
    return list(layers.values())


def problems(target, types_per_layer):
    """Yields each built-in layer in some of the types that can hold it, at random sizes."""
    generator, device = random.Random(0), parse_target(target)
    for sizes in builtin_layers():
        if "N" in sizes:
            typed = [Gemm(M=1, **sizes, **types) for types in GEMM_TYPES[target]]
        else:
            typed = [Moe(tokens=1, **sizes, **types) for types in MOE_TYPES[target]]
        typed = [
            p.with_device_defaults(device)
            for p in typed
            if is_tunable(p.with_device_defaults(device), device)
        ]
        for problem in generator.sample(typed, min(types_per_layer, len(typed))):
            yield problem.resized(generator.choice(SIZES)).lookup_shape(device)


def is_tunable(problem, device):
    try:
        problem.require_fit(device)
    except TuneError:
        return False
    return not why_not_exportable(problem, device, cpu_aiter.install())


@pytest.mark.slow
@pytest.mark.parametrize("target", GEMM_TYPES)
def test_aiters_tuners_would_try_every_candidate_for_the_built_in_models(target, tmp_path):
    cpu_aiter.needs(cpu_aiter.install().capabilities.keys_by_gfx, "tuners that list their tasks")
    environment = cpu_aiter.environment(cpu_aiter.install().root, tmp_path, target)
    with cpu_aiter.server(environment) as call:
        judged = {problem: call("judge_ranking", problem) for problem in problems(target, 1)}
    assert {problem: refused[0] for problem, (_, refused) in judged.items() if refused} == {}
    assert sum(bool(ranked) for ranked, _ in judged.values()) > 0.8 * len(judged)


MI300X = parse_target("mi300x")
ASSEMBLY = "_ZN5aiter{}E".format
SILU_256 = ASSEMBLY("45fmoe_bf16_pertokenFp8_g1u1_vs_silu_1tg_32x256")
ROUTING_ITSELF = ASSEMBLY("62fmoe_bf16_a16_blockscaleFp8_g1u1_vs_silu_1tg_emsort_16x128_pf3")
BLOCK_SCALE = "asm:" + ASSEMBLY("42fp8gemm_bf16_blockscale_BpreShuffle_64x128")
INT8 = "asm:" + ASSEMBLY("41I8gemm_bf16_perTokenI8_BpreShuffle_32x128")
SPLIT_BF16 = "asm:" + ASSEMBLY("39bf16gemm_fp32bf16_tn_64x64_splitk_clean")
LATER_FLYDSL = "flydsl_hgemm_abf16_wbf16_bf16_t32x64x128x4_ks2_w1x2x1_bias0_ktail0_gm0_pft_gfx950"
FOUR_STAGES = (
    "flydsl:flydsl_gemm4_abf16_wbf16_bf16_t128x128x64_split_k1_block_m_warp2_block_n_warp1_"
    "block_k_warp4_async_copyTrue_b_to_ldsTrue_b_preshuffleFalse_c_to_ldsFalse_gfx950"
)
LAYER = Moe(tokens=16, model_dim=4096, inter_dim=256, experts=128, topk=8, dtype="fp8")
BLOCK_LAYER = replace(LAYER, scale="block")
SHUFFLED = Gemm(M=16, N=2048, K=1024, dtype="fp8", scale="block", preshuffle=True)
SHUFFLED_INT8 = replace(SHUFFLED, dtype="int8", scale="rowwise")
BF16 = Gemm(M=64, N=1536, K=4096, dtype="bf16")


@pytest.mark.parametrize(
    ("kernel", "split_k", "accepted", "change", "cause"),
    [
        (f"m32:{SILU_256}", 1, LAYER, {"inter_dim": 192}, "not a multiple of its tile"),
        (f"m32:{SILU_256}", 1, LAYER, {"activation": "gelu"}, "another activation"),
        (f"m16,xbf16,flat2:{ROUTING_ITSELF}", 1, BLOCK_LAYER, {"ep": 2}, "cannot mask"),
        (f"m16,xbf16,flat2:{ROUTING_ITSELF}", 1, BLOCK_LAYER, {"out_dtype": "fp16"}, "fp16"),
        (BLOCK_SCALE, 1, SHUFFLED, {"N": 2112}, "not a multiple of its tile"),
        (BLOCK_SCALE, 1, SHUFFLED, {"out_dtype": "fp16"}, "cannot give fp16"),
        (BLOCK_SCALE, 3, SHUFFLED, {"K": 512}, "last split would be empty"),
        (INT8, 1, SHUFFLED_INT8, {"N": 2112}, "not a multiple of its tile"),
        (f"flydsl:{LATER_FLYDSL}", 2, BF16, {"bias": True}, "another bias"),
        (f"flydsl:{LATER_FLYDSL}", 2, BF16, {"K": 1152}, "not a multiple of its step"),
        (FOUR_STAGES, 1, replace(BF16, K=256), {"K": 192}, "too short for its pipeline"),
        (FOUR_STAGES, 1, replace(BF16, M=4095, N=4096), {"M": 4096}, "only one tile"),
    ],
)
def test_a_kernel_is_refused_just_past_its_limit(kernel, split_k, accepted, change, cause):
    candidate = Candidate("aiter", kernel, split_k)
    assert why_refused(accepted, MI300X, candidate, None) is None
    assert cause in why_refused(replace(accepted, **change), MI300X, candidate, None)


@pytest.mark.parametrize(
    ("source", "is_held"),
    [("torch.zeros(shape)", True), ("if torch.cuda.is_current_stream_capturing():", False)],
)
def test_split_bf16_assembly_is_refused_until_aiter_resets_its_counters_in_graphs(
    tmp_path, source, is_held
):
    (tmp_path / "aiter/ops").mkdir(parents=True)
    (tmp_path / "aiter/ops/gemm_op_a16w16.py").write_text(source)
    cause = why_refused(BF16, MI300X, Candidate("aiter", SPLIT_BF16, 4), Install(tmp_path))
    assert ("hang" in (cause or "")) == is_held


def test_an_aiter_without_the_old_flydsl_catalogue_offers_the_kernels_of_its_rows(tmp_path):
    mi355x, format = parse_target("mi355x"), formats.BF16
    row = {"gfx": "gfx950", "cu_num": 256} | format.cells(replace(BF16, N=512), "gfx950")
    row |= {"libtype": "flydsl", "solidx": 7, "splitK": 2, "us": 9, "kernelName": LATER_FLYDSL}
    write(tmp_path / "aiter/configs" / format.file_name, row)
    (tmp_path / "aiter/ops/flydsl").mkdir(parents=True)
    (tmp_path / "aiter/ops/flydsl/gemm_kernels.py").write_text("def flydsl_hgemm(): ...")
    (tmp_path / "aiter/tuned_gemm.py").write_text("LIBTYPES = 'flydsl', 'torch'")
    scored, _ = Ranker(Inventory(Install(tmp_path), "gfx950"), mi355x).rank(BF16, format)
    assert scored[0][1] == Candidate("aiter", f"flydsl:{LATER_FLYDSL}", 2)
