"""The commands follow a named server's routes, and count only the rows that it asks for."""

import csv
import json
from pathlib import Path

import pytest

from tests import cpu_aiter, judge
from tests.aiter.support import RESULTS
from tests.judge import compare
from tests.servers.walk import asked_series, scripted_gpu
from tests.tables.samples import read
from tuner.ops import OPS
from tuner.servers.releases import ServerRelease

pytest_plugins = ["tests.own_cache"]
pytestmark = pytest.mark.usefixtures("own_cache")


def shapes(tune, flags):
    done = tune(f"shapes {flags} --json")
    assert done.exit_code == 0, done.output
    return json.loads(done.stdout)


def sizes_of(layer, found):
    return [shape.get("M") or shape["tokens"] for shape in found if shape["layer"] == layer]


@pytest.mark.slow
@pytest.mark.parametrize("server", judge.SERVERS)
@pytest.mark.parametrize("name", ["deepseek-dp8-ep8", "qwen-bf16", "mixtral"])
def test_list_with_aiter_has_exactly_the_series_that_the_server_looked_up(tune, server, name):
    install, deployment = cpu_aiter.install(), judge.DEPLOYMENTS[name]
    cpu_aiter.needs(install.capabilities.keys_by_gfx, "the tables that the servers read")
    flags = [
        deployment.write(Path("model")),
        *deployment.tune_flags(server),
        "--aiter",
        install.root,
    ]
    done = tune(f"shapes --server {server} --target mi300x", *flags)
    listed = set()
    for cells in csv.DictReader(done.stdout.splitlines()):
        p = OPS[cells["op"]].from_cells(cells, "")
        listed.add((compare.aiter_key(p, "gfx942"), (p.N, p.K) if p.op == "gemm" else ()))
    assert listed == asked_series(judge.recorded(server, "mi300x", name))


def test_tunableop_gets_every_graph_size_and_aiter_its_buckets(tune):
    found = shapes(tune, "mixtral-8x7b --tp 8 --server vllm --target mi300x")
    assert sizes_of("qkv", found)[:4] == [8, 16, 24, 32]
    assert sizes_of("qkv", found)[-3:] == [4096, 8192, 16384]
    assert sizes_of("experts", found) == [2**power for power in range(15)]


def test_layers_that_no_row_can_reach_are_named_with_the_cause(tune):
    done = tune("shapes deepseek-v3 --tp 8 --server vllm --target mi355x")
    assert "qkv_a, q_b, o, gate_up and 2 more at M=1..16384 cannot be reached" in done.stderr
    assert "AITER's Triton kernel, and it reads AITER's JSON files" in done.stderr
    assert ",qkv_a" not in done.stdout


def test_experts_see_the_tokens_of_every_rank_and_stay_in_their_pass(tune):
    flags = "deepseek-v3 --dp 8 --ep 8 --server vllm --target mi300x --tokens 16"
    found = shapes(tune, flags)
    assert (sizes_of("q_b", found), sizes_of("experts", found)) == ([16], [128])
    [only_pass] = json.loads(tune(f"estimate {flags} --json").stdout)["estimates"][0]["passes"]
    assert {"q_b", "experts"} <= {layer["layer"] for layer in only_pass["layers"]}


def test_sglangs_tp_counts_all_gpus(tune):
    flags = "--dp 4 --server sglang --target mi300x --tokens 16"
    assert next(s["N"] for s in shapes(tune, f"llama-70b --tp 8 {flags}")) == 5120
    assert "--dp 4 does not divide --tp 2" in tune(f"shapes llama-70b --tp 2 {flags}").stderr


def test_switch_that_is_off_selects_the_routes_without_aiter(tune, monkeypatch):
    flags = "llama-8b --server sglang --target mi300x --tokens 64"
    assert {shape["consumer"] for shape in shapes(tune, flags)} == {"aiter", "tunableop"}
    monkeypatch.setenv("SGLANG_USE_AITER", "0")
    assert {shape["consumer"] for shape in shapes(tune, flags)} == {"tunableop"}


def test_release_that_was_not_checked_is_named(tune, monkeypatch):
    monkeypatch.setattr(ServerRelease, "installed_version", lambda _: "0.37.1+rocm72")
    said = tune("shapes llama-8b --server vllm --target mi300x").stderr
    assert "vLLM 0.37.1+rocm72 is installed, and the routes were checked against 0.36.0" in said
    monkeypatch.setattr(ServerRelease, "installed_version", lambda _: "0.36.0+rocm72")
    assert "checked against" not in tune("shapes llama-8b --server vllm --target mi300x").stderr


@pytest.mark.parametrize(
    "model", ["gpt-oss --tp 8", "deepseek-v3 --tp 8 --ep 8 --fuse-shared", "llama-8b --dtype fp8"]
)
@pytest.mark.parametrize("server", judge.SERVERS)
def test_saved_list_gives_the_same_calls_as_its_model(tune, model, server):
    flags = f"--server {server} --target mi355x --exact"
    from_model = shapes(tune, f"{model} {flags} --tokens 64,4096 -o list.csv")
    assert shapes(tune, f"list.csv {flags}") == from_model


@pytest.mark.slow
def test_row_that_one_server_asks_for_does_not_count_for_the_other(tune):
    flags = f"llama-8b --dtype fp8 --scale block --tokens 64 --aiter {cpu_aiter.copy('site')}"
    with scripted_gpu("mi300x"):
        assert tune(f"run {flags} --for vllm --backend ck,vendor").exit_code == 0
    assert {row["row_pad"] for row in read(f"{RESULTS}/gemm.aiter.csv")} == {"256"}
    assert not Path(f"{RESULTS}/gemm.csv").exists()
    vllm, sglang = (
        json.loads(tune(f"coverage {flags} --server {server} --json").stdout)
        for server in judge.SERVERS
    )
    assert (vllm["covered"], vllm["total"], vllm["time_share"]) == (5, 5, 1)
    assert [shape["layer"] for shape in sglang["shapes"] if shape["row_size"]] == ["lm_head"]
    report = json.loads(tune("report --json --aiter site").stdout)
    assert "llama-8b tp1 fp8 block vllm" in json.dumps(report)


def test_for_aiter_follows_vllm_and_says_what_it_leaves_out(tune):
    done = tune("run llama-8b --for aiter --target mi300x --tokens 64")
    assert done.exit_code == 2
    assert "Under vllm, qkv, o, gate_up, down, lm_head read other tables" in done.stderr
    assert "contradicts" in tune("run llama-8b --for vllm --server sglang").stderr


def test_expert_parallel_layer_is_looked_up_as_the_servers_log_shows_it(tune):
    key = "('gfx950', 256, 64, 5120, 1536, 40, 7, 'ActivationType.Silu', 'torch.bfloat16', "
    key += "'torch.float8_e4m3fn', 'torch.float8_e4m3fn', 'QuantType.per_Token', True, False)"
    Path("server.log").write_text(f"[aiter] [fused_moe] using 2stage default for {key} \n")
    model = "glm-4.7 --tp 4 --ep 4 --dtype fp8 --ops moe --tokens 64"
    keys = set()
    for source in (model, "server.log"):
        done = tune(f"shapes {source} --server vllm --target mi355x")
        [cells] = csv.DictReader(done.stdout.splitlines())
        keys.add(compare.aiter_key(OPS["moe"].from_cells(cells, ""), "gfx950"))
    assert len(keys) == 1
