"""`tune show`, judged by CK's own headers and by the compiler's own output."""

import json
import re

import pytest

from tuner.backends.ck import pinned
from tuner.backends.ck.recipe import CkRecipe
from tuner.devices import DEFAULT_TARGET
from tuner.explore import names
from tuner.explore.reasons import broken_rule, time_breakdown
from tuner.kernels import registry
from tuner.kernels.space import Space
from tuner.ops.gemm import Gemm
from tuner.ops.moe import Moe

SHAPE = "--M 24 --N 256 --K 1024 --dtype int8 --target mi300x"
GEMM = Gemm(M=24, N=256, K=1024, dtype="int8")
MOE = Moe(tokens=8, model_dim=768, inter_dim=256, experts=4, topk=2, dtype="fp8", preshuffle=True)
KERNEL = "a8w8_rowwise_64x16x16x128_16x16_1x1_8x8x1_8x8x1_1x16x1x4_4x4x1_1x1_intrawave_v1"
HUGE = "a8w8_rowwise_256x256x256x256_32x32_4x4_16x16x1_16x16x1_1x32x1x8_8x8x1_1x1_intrawave_v3"


def kernel_of(problem, name):
    (kernel,) = names.generated_kernels(problem, DEFAULT_TARGET, name)
    return kernel


def top_level_items(text):
    """Splits the text of a template's list at its own commas, up to the closing bracket."""
    items, depth = [""], 0
    for character in text:
        depth += (character == "<") - (character == ">")
        if depth < 0:
            return [" ".join(item.split()) for item in items]
        if character == "," and not depth:
            items.append("")
        else:
            items[-1] += character


@pytest.mark.slow
@pytest.mark.parametrize(
    "problem", [GEMM, Gemm(M=64, N=512, K=1024, dtype="fp8", scale="block"), MOE], ids=str
)
def test_parameters_are_what_cks_class_gets_under_those_names(problem):
    first = registry.families_for(problem, DEFAULT_TARGET, ["ck"])[0]
    (best,) = first.rank(problem, DEFAULT_TARGET, Space(), 1).entries
    name = best.candidate.kernel.partition("+")[0]
    family, problem, candidate = kernel_of(problem, name)
    source = CkRecipe.source(family.recipes(problem, DEFAULT_TARGET, candidate), ())
    header = re.search(r'#include "(ck/tensor_operation/gpu/device/impl/.*)"', source)[1]
    device_class, arguments = re.search(r"Device = device::(\w+)<(.*)", source, re.S).groups()
    text = (pinned.ck() / "include" / header).read_text().partition(f"struct {device_class}")[0]
    declared = top_level_items(text.rpartition("template <")[2])
    declared = [item.partition("=")[0].split()[-1] for item in declared]
    given = dict(zip(declared, top_level_items(arguments), strict=False))

    ours = family.named_parameters(problem, candidate)
    shared = ours.keys() & given.keys()
    assert len(shared) >= len(ours) - 2  # the classes differ in the names of the output's copy
    for name in shared:
        assert given[name].rpartition("::")[2] == str(ours[name])


@pytest.mark.slow
def test_main_loop_has_the_instructions_that_the_tile_needs(tune):
    (shown,) = json.loads(tune(f"show {KERNEL} {SHAPE} --json").stdout)
    loop = shown["main_loop"]
    assert loop["matrix_instructions"] == ["v_mfma_i32_16x16x32_i8"]
    assert loop["counts"]["matrix"] == 128 // 32
    assert loop["counts"]["global loads"] == 2 * 16 * 128 // (64 * 16)
    assert shown["resources"]["lds_bytes"] == 2 * 16 * 128
    assert "s_endpgm" in tune(f"show {KERNEL} {SHAPE} --isa").stdout


@pytest.mark.slow
def test_triton_kernel_for_nvidia_has_a_main_loop_too(tune):
    result = tune("show triton_64x64x64_w4_s3 --M 64 --N 64 --K 1024 --dtype bf16 --target h100")
    assert re.search(r"matrix +4  HGMMA\.64x64x16", result.stdout)


def test_source_needs_no_compile(tune):
    assert "DeviceGemmMultiD_Xdl_CShuffle_V3<" in tune(f"show {KERNEL} {SHAPE} --source").stdout


def test_estimate_counts_blocks_and_padding():
    breakdown = time_breakdown(kernel_of(GEMM, KERNEL), DEFAULT_TARGET)
    assert breakdown.blocks == 2 * 16
    assert breakdown.cu_fill == pytest.approx(32 / 304)
    assert breakdown.padding_share == pytest.approx(8 / 32)
    assert breakdown.binding_limit == "latency of loads"


@pytest.mark.parametrize("command", ["show", "moe --list 1 --kernel"])
def test_moe_stages_of_different_heights_are_refused(tune, command):
    layer = "--tokens 8 --model-dim 768 --inter-dim 256 --experts 4 --topk 2 --dtype fp8"
    family = registry.families_for(MOE, DEFAULT_TARGET, ["ck"])[0]
    by_height = {}
    for entry in family.rank(MOE, DEFAULT_TARGET, Space(), 20).entries:
        name = entry.candidate.kernel
        by_height[names.tiles_of(MOE, DEFAULT_TARGET, name)[0]["MPerBlock"]] = name.split("+")
    (first, _), (_, second), *_ = by_height.values()
    result = tune(f"{command} {first}+{second} {layer} --target mi300x")
    assert result.exit_code == 2
    assert "the same MPerBlock" in result.stderr


def test_source_of_a_norm_is_shown(tune):
    result = tune("show norm_cktile_1x64_2x8 --M 16 --N 1024 --dtype bf16 --target mi300x --source")
    assert result.exit_code == 0
    assert "ck_tile" in result.stdout


def test_invalid_kernel_gets_the_rule_the_need_the_limit_and_a_valid_neighbour(tune):
    result = tune(f"show {HUGE} {SHAPE}")
    assert result.exit_code == 2
    assert "LDS in bytes is 131,072, and the limit is 65,536" in result.stderr
    assert not broken_rule(kernel_of(GEMM, result.stderr.split()[-1]), DEFAULT_TARGET)


@pytest.mark.parametrize(
    "typed",
    [KERNEL.replace("ww", "w"), KERNEL[1:], KERNEL.replace("_16x16_", "_"), KERNEL.upper()],
)
def test_mistyped_kernel_gets_the_one_that_was_meant(tune, typed):
    result = tune(f"show {typed} {SHAPE}")
    assert result.exit_code == 2
    assert result.stderr.split()[-1] == KERNEL


@pytest.mark.parametrize("place", range(22))
def test_zero_in_any_field_of_a_name_is_refused_without_a_traceback(place):
    field = list(re.finditer(r"(?<=[_xv])\d+", KERNEL))[place]
    name = KERNEL[: field.start()] + "0" + KERNEL[field.end() :]
    kernels = names.generated_kernels(GEMM, DEFAULT_TARGET, name)
    assert not kernels or broken_rule(kernels[0], DEFAULT_TARGET)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (f"{KERNEL} --N 8 --K 8 --dtype int8", "M is missing; give it with --M"),
        (f"{KERNEL} {SHAPE} --topk 2", "has no --topk"),
        (f"{KERNEL} {SHAPE} --splitK 99", "it can with --splitK 1"),
        (f"{KERNEL} {SHAPE} --isa --source", "give only one"),
        (f"torch {SHAPE}", "explains only the kernels that tune generates"),
    ],
)
def test_bad_usage_is_named(tune, arguments, message):
    result = tune(f"show {arguments}")
    assert result.exit_code == 2
    assert message in result.stderr
