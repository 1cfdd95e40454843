"""`tuner.moe` on tensors as a server holds them."""

import pytest
import torch

import tuner
from tests import rig
from tests.backends.ck import test_moe
from tests.tables.access import put_rows
from tuner.runtime import plans
from tuner.tables.row import Row

D, INTER = 768, 256
# The layer that is tuned, and the places of one GPU's experts.
SHARES = {
    "the third GPU": ({"experts": 8, "topk": 2, "ep": 4}, [-1] * 4 + [0, 1, -1, -1]),
    "a shared expert": ({"experts": 9, "topk": 3, "ep": 4}, [-1, -1, 0, 1] + [-1] * 4 + [2]),
    "an odd count": ({"experts": 9, "topk": 3, "ep": 3}, [-1] * 3 + [0, 1, 2] + [-1] * 3),
    "an uneven share": ({"experts": 15, "topk": 1, "ep": 3}, [-1] * 6 + [0, 1, 2, 3, 4]),
}


def layer(places, topk, where="cpu"):
    torch.manual_seed(0)
    x = torch.randn(2, 6, D + 1).bfloat16()[..., 1:]
    w1, w2 = (torch.randn(max(places) + 1, *shape) / 20 for shape in [(2 * INTER, D), (D, INTER)])
    weights, ids = torch.rand(2, 6, len(places)).topk(topk)
    ids[1, 4:] = places.index(0)  # the padding of a captured batch
    return [t.to(where) for t in (x, w1.bfloat16(), w2.bfloat16(), weights.bfloat16(), ids)]


def assert_is_the_layer(out, places, x, w1, w2, weights, ids):
    expected = torch.zeros_like(x, dtype=torch.float32)
    for expert, place in enumerate(places):
        if place >= 0:
            gate, up = (x.float() @ w1[place].float().T).chunk(2, -1)
            share = (weights.float() * (ids == expert)).sum(-1, keepdim=True)
            expected += share * (torch.nn.functional.gelu(gate) * up) @ w2[place].float().T
    assert out.shape == expected.shape
    assert (out - expected).norm() < 0.01 * expected.norm()


@pytest.mark.slow
@pytest.mark.parametrize("name", SHARES)
def test_cks_row_serves_any_gpu_of_an_expert_parallel_layer(name, tmp_path, monkeypatch, caplog):
    (sizes, places), gpu = SHARES[name], rig.open_gpu()
    monkeypatch.setattr(plans, "open_gpu", lambda _: gpu)
    tuned = test_moe.layer("bf16", tokens=12, **sizes).lookup_shape(gpu.device)
    put_rows(tmp_path, Row.of(gpu.device, tuned, test_moe.smallest(tuned), us="50"))
    x, w1, w2, weights, ids = tensors = layer(places, tuned.topk, gpu.where)
    with caplog.at_level("DEBUG", "tuner"):
        out = tuner.moe(
            *(x, tuner.shuffle_weight(w1), tuner.shuffle_weight(w2), weights, ids),
            expert_map=torch.tensor(places, device=gpu.where),
            activation="gelu",
            preshuffled=True,
            results=tmp_path,
        )
    assert caplog.messages[-1].endswith("(exact)")
    assert_is_the_layer(out, places, *tensors)


@pytest.mark.parametrize("is_compiled", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", SHARES)
def test_torch_serves_it_without_a_row(on_the_cpu, name, is_compiled):
    sizes, places = SHARES[name]
    x, w1, w2, weights, ids = layer(places, sizes["topk"])
    call = tuner.moe
    if is_compiled:
        call = torch.compile(call, fullgraph=True, dynamic=True, backend="aot_eager")
    for tokens in (6, 5):
        tensors = x[:, :tokens], w1, w2, weights[:, :tokens], ids[:, :tokens]
        out = call(*tensors, expert_map=torch.tensor(places), activation="gelu")
        assert_is_the_layer(out, places, *tensors)


def test_parameter_is_served_and_its_gradient_is_refused_not_lost(on_the_cpu):
    x, w1, *rest = layer([0, 1], 2)
    out = tuner.moe(x, torch.nn.Parameter(w1), *rest).add_(x)
    assert torch.equal(out, tuner.moe(x, w1, *rest) + x)
    with pytest.raises(RuntimeError, match="no autograd formula"):
        out.sum().backward()


def test_mistakes_are_named(on_the_cpu):
    x, w1, w2, weights, ids = tensors = layer([0, 1], 2)
    with pytest.raises(tuner.TuneError, match="give the weights first"):
        tuner.moe(x, w1, w2, ids, weights)
    with pytest.raises(tuner.TuneError, match="expert_map has 2 entries"):
        tuner.moe(*tensors, expert_map=torch.arange(2))
    with pytest.raises(tuner.TuneError, match=r"w1_scale is \[2\] .* must be \[2, 512, 1\]"):
        tuner.moe(x, w1.char(), w2.char(), weights, ids, torch.ones(2), torch.ones(2))


@pytest.mark.parametrize(
    ("preshuffled", "reason"),
    [(False, "types and layouts"), (True, "no valid candidate: not deterministic")],
)
def test_layer_without_a_kernel_says_why(on_the_cpu, monkeypatch, preshuffled, reason):
    monkeypatch.setattr(plans, "open_gpu", lambda _: rig.CpuGpu(0, with_hip=False))
    x, w1, w2, weights, ids = layer([0, 1, 2], 3)
    tensors = x, w1.char(), w2.char(), weights, ids, *(torch.ones(w.shape[:2]) for w in (w1, w2))
    with pytest.raises(tuner.NoKernelError, match=reason):
        tuner.moe(*tensors, preshuffled=preshuffled, deterministic=True)
