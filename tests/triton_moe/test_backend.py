import json
import re

import pytest

from tests import rig, triton_rig
from tuner.devices import CARDS
from tuner.errors import TuneError
from tuner.kernels.candidate import Candidate
from tuner.kernels.space import Space
from tuner.measure.trial import Status, Trial
from tuner.ops.moe import Moe
from tuner.triton_moe import configs
from tuner.triton_moe.backend.moe import BACKEND, LAYERS
from tuner.triton_moe.backend.recipe import ServerRecipe
from tuner.triton_moe.servers import SGLANG, VLLM

MI300X = CARDS["mi300x"]
SERVERS = pytest.mark.parametrize("server", [VLLM, SGLANG], ids=lambda server: server.package)
KERNELS = {
    VLLM: "vllm_16x64x128_g1_w4_s2",
    SGLANG: "sglang1_16x64x64_g1_w4_s2+sglang2_16x32x128_g16_w4_s2",
}
SMALL = {"tokens": 19, "model_dim": 128, "inter_dim": 128, "experts": 4, "topk": 2}
SMALL_LAYERS = {
    "bf16 with padded rows, unsorted": {"model_dim": 256, "tokens": 1, "experts": 8},
    "fp16 with gelu": {"dtype": "fp16", "activation": "gelu", "inter_dim": 48},
    "fp8 by rows, on one of two GPUs": {"dtype": "fp8", "experts": 7, "ep": 2},
    "fp8 by blocks": {"dtype": "fp8", "scale": "block", "model_dim": 256, "inter_dim": 256},
    "fp8 by blocks of 64": {"dtype": "fp8", "scale": "block64", "inter_dim": 192},
}


def layer(**fields):
    qwen = {"tokens": 64, "model_dim": 4096, "inter_dim": 384, "experts": 128, "topk": 8}
    return Moe(**qwen | {"dtype": "bf16", "preshuffle": False} | fields)


@pytest.mark.slow
@SERVERS
@pytest.mark.parametrize("name", SMALL_LAYERS)
def test_servers_kernel_matches_the_reference_in_the_interpreter(server, name):
    problem = layer(**SMALL | SMALL_LAYERS[name])
    kernel = KERNELS[server]
    if problem.scale == "block64":
        kernel = kernel.replace("x128_", "x64_")
    verdict = triton_rig.check(problem, Candidate(BACKEND, kernel))
    assert verdict.status is Status.PASSED, verdict


@pytest.mark.slow
@pytest.mark.parametrize("stage", [1, 2])
def test_sglangs_stage_matches_its_own_reference(stage):
    problem = layer(**SMALL, dtype="fp8").stage_problem(stage, 16)
    verdict = triton_rig.check(problem, Candidate(BACKEND, f"sglang{stage}_16x64x64_g1_w4_s2"))
    assert verdict.status is Status.PASSED, verdict


@pytest.mark.slow
@SERVERS
@pytest.mark.parametrize("card", ["mi300x", "h100"])
def test_leaders_compile_without_a_gpu_and_do_not_spill(server, card):
    device, family = CARDS[card], LAYERS[server]
    problems = [layer(tokens=2), layer(dtype="fp8"), layer(dtype="fp8", scale="block", tokens=4096)]
    problems.append(layer(dtype="fp8", scale="block64", inter_dim=192))
    cases = [(p, family.rank(p, device, Space(), 1).entries[0].candidate) for p in problems]
    for trial in rig.build_all(cases, device).values():
        assert isinstance(trial, Trial), trial
        assert trial.builds[0].resources.registers > 0
        assert trial.builds[0].resources.spills == 0


@SERVERS
def test_only_amds_configs_have_amds_options(server):
    def keys(device):
        entries = LAYERS[server].rank(layer(), device, Space(), 300).entries
        found = (configs.configs_of(server, entry.candidate.kernel) for entry in entries)
        return {key for pair in found for config in pair for key in config}

    assert keys(MI300X) - keys(CARDS["h100"]) == {"matrix_instr_nonkdim", "waves_per_eu", "kpack"}


@SERVERS
def test_every_config_that_the_server_ships_can_be_a_baseline(server):
    kernels = set()
    for name, file in server.shipped_files().items():
        if re.search(r"(MI3\d\dX|HBM3)(,dtype=fp8_w8a8)?\.json", name):
            shipped = [c for key, c in json.loads(file.read_text()).items() if key.isdigit()]
            stages = len(server.tuned_stages)
            kernels |= {configs.kernel_name(server, layer(), MI300X, [c] * stages) for c in shipped}
    assert len(kernels) > 100
    for kernel in kernels:
        assert LAYERS[server].why_invalid(layer(), MI300X, Candidate(BACKEND, kernel)) is None, (
            kernel
        )


def test_search_opens_with_vllms_heuristic():
    problem = layer(dtype="fp8", scale="block", tokens=4096)
    entries = LAYERS[VLLM].rank(problem, MI300X, Space(), 300).entries
    opening = [entry.candidate.kernel for entry in entries if entry.is_in_opening]
    assert "vllm_64x128x128_g32_w4_s2" in opening
    assert len({entry.candidate for entry in entries}) == len(entries)


def test_step_over_two_scale_blocks_is_refused():
    candidate = Candidate(BACKEND, "sglang1_16x64x256_g1_w4_s2+sglang2_16x64x128_g1_w4_s2")
    cause = LAYERS[SGLANG].why_invalid(layer(dtype="fp8", scale="block"), MI300X, candidate)
    assert cause == "block_k is over the scale block"


def test_argument_that_we_do_not_know_is_named():
    recipe = LAYERS[VLLM].recipes(layer(), MI300X, Candidate(BACKEND, KERNELS[VLLM]))[0]
    known = {name: value for name, value in recipe.arguments.items() if name != "SWAP_AB"}
    with pytest.raises(TuneError, match="vLLM's kernel takes SWAP_AB"):
        ServerRecipe(VLLM, "gfx942", known, recipe.option_names).source()
