"""The torch functions, served by the vendor's kernels on CPU tensors."""

from pathlib import Path

import numpy as np
import pytest
import torch
from torch.nn import functional

import tuner
from tuner.errors import TuneError
from tuner.measure.check import Checker
from tuner.runtime import plans

pytestmark = pytest.mark.usefixtures("on_the_cpu")


def normal(*shape):
    return torch.randn(shape).half()


def assert_near(found, expected):
    for one, other in zip(found, expected, strict=True):
        torch.testing.assert_close(one.float(), other.float(), atol=0.02, rtol=0.01)


def results_and_gradients(function, tensors):
    leaves = [tensor.detach().requires_grad_() for tensor in tensors]
    results = function(*leaves)
    results = results if isinstance(results, tuple) else (results,)
    loss = sum((r.flatten() * torch.arange(r.numel()).sin()).sum() for r in results)
    return *results, *torch.autograd.grad(loss, leaves)


def plain_attention(q, k, v, causal=False, scale=None):
    seen = torch.ones(q.shape[-3], k.shape[-3]).tril(k.shape[-3] - q.shape[-3]) > 0
    q, k, v = (tensor.float().transpose(-2, -3) for tensor in (q, k, v))
    out = functional.scaled_dot_product_attention(
        q, k, v, seen if causal else None, scale=scale, enable_gqa=True
    )
    return out.transpose(-2, -3)


# Ours, the same in plain torch, and the shapes of their tensors.
FUNCTIONS = {
    "rms_norm": (
        lambda x, w: tuner.rms_norm(x, w, 0.5),
        lambda x, w: functional.rms_norm(x, [24], w, 0.5),
        [(2, 3, 24), (24,)],
    ),
    "layer_norm": (
        lambda x, w, b, r: tuner.layer_norm(x, w, b, residual=r),
        lambda x, w, b, r: (functional.layer_norm(x + r, [24], w, b), x + r),
        [(5, 24), (24,), (24,), (5, 24)],
    ),
    "attention": (
        lambda *tensors: tuner.attention(*tensors, causal=True, scale=0.2),
        lambda *tensors: plain_attention(*tensors, causal=True, scale=0.2),
        [(2, 5, 4, 16), (2, 9, 2, 16), (2, 9, 2, 16)],
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("is_compiled", [False, True])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_results_and_gradients_are_torchs(name, is_compiled):
    ours, plain, shapes = FUNCTIONS[name]
    tensors = [normal(*shape) for shape in shapes]
    ours = torch.compile(ours, fullgraph=True, backend="aot_eager") if is_compiled else ours
    expected = results_and_gradients(plain, [tensor.float() for tensor in tensors])
    assert_near(results_and_gradients(ours, tensors), expected)
    inferred = ours(*tensors)
    assert_near([inferred[0] if isinstance(inferred, tuple) else inferred], expected[:1])


def paged_inputs(page_size=1):
    starts = [torch.tensor(side).int() for side in ([0, 3, 3, 8], [0, 7, 7, 12])]
    caches = normal(20, page_size, 2, 16), normal(20, page_size, 2, 16)
    return normal(8, 4, 16), *caches, *starts, torch.randperm(20)[:12].int()


@pytest.mark.parametrize("is_compiled", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_paged_attention_is_each_sequences_own(is_compiled):
    q, k, v, *_, pages = tensors = paged_inputs()
    call = tuner.paged_attention
    call = torch.compile(call, fullgraph=True, backend="aot_eager") if is_compiled else call
    sequences = [(q[:3], pages[:7]), (q[3:], pages[7:])]
    expected = [plain_attention(rows, k[at, 0], v[at, 0], causal=True) for rows, at in sequences]
    assert_near([call(*tensors, 5, 7)], [torch.cat(expected)])


def test_bounds_may_be_loose_and_come_from_numpy():
    tensors, bounds = paged_inputs(), np.array([64, 7])
    assert_near([tuner.paged_attention(*tensors, *bounds)], [tuner.paged_attention(*tensors, 5, 7)])


def test_steps_of_a_server_share_one_plan_while_their_token_counts_change():
    q, k, v, *_, pages = paged_inputs()
    for tokens, keys in [(5, 9), (6, 12), (8, 10)]:
        starts = (torch.tensor([0, count]).int() for count in (tokens, keys))
        out = tuner.paged_attention(q[:tokens], k, v, *starts, pages[:keys], tokens, keys)
        seen = (cache[pages[:keys], 0] for cache in (k, v))
        assert_near([out], [plain_attention(q[:tokens], *seen, causal=True)])
    assert len(plans._plans) == 1
    with pytest.raises(TuneError, match="kv_starts is"):
        tuner.paged_attention(q, k, v, pages[:2], pages[:3], pages, 8, 10)


def test_strided_and_empty_tensors_are_served():
    x, weight = normal(24, 6).T, normal(24)
    assert_near([tuner.rms_norm(x, weight)], [functional.rms_norm(x, [24], weight, 1e-6)])
    assert [t.shape for t in tuner.rms_norm(x[:0], weight, residual=x[:0])] == [(0, 24)] * 2
    q, k, v = normal(1, 6, 3, 2, 16).unbind(2)
    assert_near([tuner.attention(q, k, v)], [plain_attention(q, k, v)])
    assert tuner.attention(q[:, :0], k, v).shape == (1, 0, 2, 16)


def test_empty_batch_has_a_gradient():
    q = normal(0, 6, 2, 16).requires_grad_()
    for out in (tuner.attention(q, q, q), tuner.rms_norm(q, normal(16))):
        assert torch.autograd.grad(out.sum(), q)[0].shape == q.shape


def test_growing_context_is_checked_and_logged_once_a_bucket_in_bounded_memory(monkeypatch):
    monkeypatch.setattr(plans, "MAX_PLANS", 4)
    checks, check = [], Checker.check
    monkeypatch.setattr(Checker, "check", lambda *given: checks.append(1) or check(*given))
    for keys in range(9, 18):
        tuner.attention(normal(1, 1, 2, 16), *normal(2, 1, keys, 2, 16), causal=True)
    assert len(checks) == len(Path("misses").read_text().splitlines()) == 2
    assert len(plans._plans) <= 4


Q = normal(2, 4, 4, 16)
MISTAKES = {
    r"weight is \[8\] .* must be \[16\]": lambda: tuner.rms_norm(Q, normal(8)),
    "weight is .* of torch.float32": lambda: tuner.rms_norm(Q, torch.ones(16)),
    "residual is": lambda: tuner.rms_norm(Q, normal(16), residual=Q[:1]),
    "dtype is 'torch.float32'": lambda: tuner.layer_norm(Q.float(), torch.ones(16)),
    "eps is '-1'": lambda: tuner.layer_norm(Q, normal(16), eps=-1),
    "kv_heads=3 must divide": lambda: tuner.attention(Q, Q[:, :, :3], Q[:, :, :3]),
    "kv_seq=2 must be seq=4": lambda: tuner.attention(Q, Q[:, :2], Q[:, :2], causal=True),
    r"must be \[2, 4, 4, 16\]": lambda: tuner.attention(Q, Q[:1], Q[:1]),
    "v is .* of torch.bfloat16": lambda: tuner.attention(Q, Q, Q.bfloat16()),
    "page_size=16 is not": lambda: tuner.paged_attention(*paged_inputs(16), 5, 7),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_mistake_is_named(message):
    with pytest.raises(TuneError, match=message):
        MISTAKES[message]()
