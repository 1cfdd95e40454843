"""Our routes against the calls that vLLM's and SGLang's own code makes."""

import itertools
from dataclasses import replace

import pytest

from tests import cpu_aiter, judge
from tests.judge import compare
from tests.judge.deployments import LIVE_ONLY, UNBUILDABLE
from tuner.devices import parse_target
from tuner.servers.releases import RELEASES
from tuner.servers.serving import AiterFacts, facts_of
from tuner.servers.sizes import served_sizes
from tuner.shapes import routes
from tuner.shapes.config import read_config
from tuner.shapes.model import model_shapes
from tuner.shapes.shape import Options, Server

RECORDED = [
    case
    for case in itertools.product(judge.SERVERS, judge.TARGETS, judge.DEPLOYMENTS)
    if case not in UNBUILDABLE
]
# SGLang 1.0.1 cannot decode DeepSeek with AITER off, so Qwen stands for the block-scale models.
LIVE = [
    *(judge.DEPLOYMENTS[name] for name in ("llama-per-channel", "llama-per-tensor", "qwen-bf16")),
    replace(judge.DEPLOYMENTS["qwen-fp8-tp8"], name="qwen-fp8-ep8", ep=8),
    *LIVE_ONLY,
]


def our_shapes(server, target, deployment, folder, *, aiter=True):
    """Returns the shapes of the same short model that the judge serves."""
    config = read_config(deployment.write(folder / "model") / "config.json")
    _, tp, _, dp, _, ep = deployment.tune_flags(server)
    device = parse_target(target)
    options = Options(
        server=Server(server), dp=int(dp), ep=int(ep), uses_aiter=aiter, device=lambda: device
    )
    tokens = served_sizes(server, config.text("model_type"))
    return model_shapes(config, options, int(tp), tokens, pytest.fail)


def with_recorded_rows(monkeypatch, calls):
    """Tells the routes which rowwise layers AITER e4048607 ships rows for, as the judge saw."""
    shipped = {c.shape for c in calls if c.table == "GEMM_A8W8_BPRESHUFFLE" and c.row}
    facts = AiterFacts(preshuffled_rows=frozenset(shipped))
    monkeypatch.setattr(routes, "facts_of", lambda *_: facts)


@pytest.mark.parametrize(("server", "target", "name"), RECORDED)
def test_shapes_are_the_calls_that_the_server_made_with_aiter_on(
    server, target, name, tmp_path, monkeypatch
):
    calls = judge.recorded(server, target, name)
    with_recorded_rows(monkeypatch, calls)
    shapes = our_shapes(server, target, judge.DEPLOYMENTS[name], tmp_path)
    unknown, unasked = compare.disagreements(calls, shapes, parse_target(target).gfx)
    assert calls
    assert unknown == []
    assert unasked == []


def test_comparison_notices_another_layout_stride_key_or_size(tmp_path):
    calls = judge.recorded("vllm", "mi300x", "deepseek-ep8")
    shapes = our_shapes("vllm", "mi300x", judge.DEPLOYMENTS["deepseek-ep8"], tmp_path)

    def changed(layer, **fields):
        return [
            replace(s, problem=replace(s.problem, **fields)) if s.layer == layer else s
            for s in shapes
        ]

    for wrong in (
        changed("o", row_pad=0),
        changed("down", preshuffle=True),
        changed("experts", no_masked_slot=False),
        [shape for shape in shapes if shape.problem.size != 272],
    ):
        assert compare.disagreements(calls, wrong, "gfx942")[0]


@pytest.mark.slow
@pytest.mark.parametrize(("server", "target"), [("vllm", "mi355x"), ("sglang", "mi300x")])
def test_shapes_are_the_calls_that_the_server_makes_now_with_aiter_off(server, target, tmp_path):
    served = judge.run(server, target, LIVE, tmp_path, sizes=(1, 24, 136))
    for deployment, calls in zip(LIVE, served, strict=True):
        shapes = our_shapes(server, target, deployment, tmp_path, aiter=False)
        found = compare.disagreements(calls, shapes, parse_target(target).gfx)
        assert found == ([], []), deployment.name


def test_dated_facts_are_those_of_the_aiter_that_the_routes_were_recorded_with():
    install = cpu_aiter.install()
    cpu_aiter.needs(install.capabilities.keys_by_gfx, "the tables that the servers read")
    facts = facts_of(install, parse_target("mi355x"))
    assert facts.triton_tiles == AiterFacts().triton_tiles
    assert (1280, 8192) in facts.preshuffled_rows
    assert (1280, 8192) not in facts_of(install, parse_target("mi300x")).preshuffled_rows


@pytest.mark.parametrize("name", RELEASES)
def test_routes_are_dated_with_the_release_that_judges_them(name):
    assert judge.releases.WHEELS[name][0] == f"{name}=={RELEASES[name].version}"
