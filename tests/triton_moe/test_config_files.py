"""The servers' own Python reads our files here, and shows how it launches its kernel."""

import dataclasses
import json
import subprocess

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests import judge
from tests.judge.deployments import PREFILL_TOKENS
from tuner.devices import CARDS
from tuner.export import deploy, folder
from tuner.kernels.candidate import Candidate
from tuner.ops.moe import Moe
from tuner.triton_moe import config_files, configs, hook
from tuner.triton_moe.backend.moe import BACKEND, LAYERS
from tuner.triton_moe.backend.recipe import Pointer, ServerRecipe
from tuner.triton_moe.servers import SGLANG, VLLM
from tuner.triton_moe.sizes import TUNED_SIZES, nearest_tuned

MI300X = CARDS["mi300x"]
SERVERS = pytest.mark.parametrize("server", [VLLM, SGLANG], ids=lambda server: server.package)
WINNERS = {
    VLLM: "vllm_32x256x64_g16_w2_s3_i32_e4_p2",
    SGLANG: "sglang1_32x256x64_g16_w2_s3_i32_e4_p2+sglang2_32x32x128_g1_w1_s2_i16_e0_p1",
}


def layer(model_dim, inter_dim, experts, topk, dtype="bf16", scale=""):
    sizes = {"model_dim": model_dim, "inter_dim": inter_dim, "experts": experts, "topk": topk}
    return Moe(tokens=1, **sizes, dtype=dtype, scale=scale, preshuffle=False)


QWEN, MIXTRAL = layer(4096, 192, 128, 8), layer(4096, 1792, 8, 2)
_PER_CHANNEL = judge.DEPLOYMENTS["llama-per-channel"].config["quantization_config"]
_QWEN_ROWWISE = judge.DEPLOYMENTS["qwen-bf16"].config | {"quantization_config": _PER_CHANNEL}
EXPORTED = [
    (judge.DEPLOYMENTS["qwen-bf16"], QWEN),
    (judge.DEPLOYMENTS["qwen-fp8-tp4"], layer(4096, 384, 128, 8, "fp8", "block")),
    (judge.Deployment("qwen-rowwise", _QWEN_ROWWISE, tp=4), layer(4096, 384, 128, 8, "fp8")),
]
# Only vLLM splits the scale blocks of these experts.
SPLIT_BLOCKS = (judge.DEPLOYMENTS["qwen-fp8-tp8"], layer(4096, 192, 128, 8, "fp8", "block64"))
# Both servers ship a file for this layer on MI300X.
NOT_EXPORTED = (judge.DEPLOYMENTS["mixtral"], MIXTRAL)


def export(server, top, layers=(QWEN,)):
    files = {}
    for each in layers:
        files |= config_files.layer_files(server, each, MI300X, {48: WINNERS[server]})
    folder.write(top, [config_files.export_part("moe", server, files)], print)


def launches(server, deployments, sizes, top):
    """Returns the arguments of each launch of the kernel in the real server, under the export."""
    words = judge.command(server.package, deployments, top, sizes)
    words[words.index("tests.judge.inside")] = "tests.triton_moe.launch_log"
    log = top / "launches.jsonl"
    variables = judge.environment(server.package, "mi300x", top) | {"LAUNCH_LOG": str(log)}
    script = ["bash", "-c", 'source "$1" && exec "${@:2}"', "-", top / "export/apply.sh", *words]
    done = subprocess.run(script, env=variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    return [json.loads(line) for line in log.read_text().splitlines()]


@pytest.mark.slow
@SERVERS
def test_real_server_reads_our_files_and_launches_its_kernel_as_a_race_does(server, tmp_path):
    exported = [*EXPORTED, SPLIT_BLOCKS] if server is VLLM else EXPORTED
    export(server, tmp_path / "export", [problem for _, problem in exported])
    deployments, problems = zip(*exported, NOT_EXPORTED, strict=True)
    sizes = (1, 40, 48, 56, 64)
    found = launches(server, deployments, sizes, tmp_path)
    assert server.shipped_configs(MIXTRAL, MI300X, 1)
    for problem in problems:
        for tokens in (*sizes, PREFILL_TOKENS):
            shape = problem.resized(tokens)
            kernel = configs.kernel_name(
                server, shape, MI300X, server.existing_configs(shape, MI300X)
            )
            if tokens in (48, 56) and problem != MIXTRAL:
                kernel = WINNERS[server]
            recipes = LAYERS[server].recipes(shape, MI300X, Candidate(BACKEND, kernel))
            for recipe in (recipe for recipe in recipes if isinstance(recipe, ServerRecipe)):
                assert differences(recipe, tokens * problem.topk, found) == {}, shape


def differences(recipe, pairs, found):
    """Returns how the server's launch of the same GEMM differs from ours."""
    ours = {
        name: "tensor" if isinstance(value, Pointer) else value
        for name, value in (recipe.values() | recipe.options()).items()
    }
    ours |= {"num_valid_tokens": pairs, "compute_type": str(ours["compute_type"])}
    same = ("N", "K", "num_valid_tokens", "use_fp8_w8a8", "group_k")
    theirs = next(each for each in found if all(each[name] == ours[name] for name in same))
    unset = {"num_warps": 4, "num_stages": 2, "waves_per_eu": 0, "kpack": 1}
    ours, theirs = unset | ours, unset | theirs
    # The first GEMM reads no routing weights, and `EM` depends on how much padding is reserved.
    names = theirs.keys() - {"EM", "topk_weights_ptr", "grid", "warmup"}
    return {
        name: (ours.get(name), theirs[name]) for name in names if ours.get(name) != theirs[name]
    }


@SERVERS
@settings(max_examples=8)
@given(
    problem=st.sampled_from([problem for _, problem in (*EXPORTED, NOT_EXPORTED)]),
    won=st.sets(st.sampled_from(TUNED_SIZES[:26]), min_size=1),
    sizes=st.lists(st.integers(1, 600) | st.integers(1, 10**5), min_size=100, max_size=100),
)
def test_nearest_key_gives_our_config_near_a_win_and_todays_elsewhere(server, problem, won, sizes):
    files = config_files.layer_files(server, problem, MI300X, dict.fromkeys(won, WINNERS[server]))
    for place, stage in enumerate(server.tuned_stages):
        document = json.loads(files[server.file_name(problem, MI300X, stage)])
        for tokens in sizes:
            expected = server.existing_configs(problem.resized(tokens), MI300X)
            if nearest_tuned(tokens) in won:
                expected = configs.configs_of(server, WINNERS[server])
            nearest = min(document, key=lambda key: abs(int(key) - tokens))
            assert document[nearest] == expected[place], tokens


def test_no_batch_is_over_a_quarter_away_from_its_tuned_size():
    assert all(0.75 <= tokens / nearest_tuned(tokens) <= 1.25 for tokens in range(1, 20_000))


def test_sglangs_virtual_card_has_files_too():
    files = config_files.layer_files(SGLANG, QWEN, MI300X, {48: WINNERS[SGLANG]})
    assert "E=128,N=192,device_name=AMD_Instinct_MI300X_VF_down.json" in files


def test_file_is_named_for_the_card_that_the_driver_reports():
    device = dataclasses.replace(CARDS["h100"], card="NVIDIA H100 PCIe")
    assert VLLM.file_name(QWEN, device, 1) == "E=128,N=192,device_name=NVIDIA_H100_PCIe.json"
    assert VLLM.shipped_configs(QWEN, CARDS["h100"], 1)


def test_users_own_folder_is_not_hidden(tmp_path):
    export(VLLM, tmp_path)
    notes, mine = [], {VLLM.variable: "/mine"}
    assert deploy.applied((tmp_path / "current").resolve(), mine, notes.append) == mine
    assert "already names /mine" in notes[0]


def test_export_is_left_out_under_another_release(tmp_path, monkeypatch):
    export(VLLM, tmp_path)
    version, notes = (tmp_path / "current").resolve(), []
    assert VLLM.variable in deploy.applied(version, {}, notes.append)
    monkeypatch.setattr(hook, "installed_release", lambda _: "0.37.0")
    assert deploy.applied(version, {}, notes.append) == {}
    assert "it is for vllm 0.36.0, and this Python has 0.37.0" in notes[0]
