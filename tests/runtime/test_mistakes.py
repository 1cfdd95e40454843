"""What dispatch can see, it catches."""

import itertools
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
import torch

import tuner
from tests.runtime.test_moe import layer
from tests.runtime.test_norm_and_attention import paged_inputs
from tuner import TuneError
from tuner.runtime.dispatcher import Dispatcher

pytestmark = pytest.mark.usefixtures("on_the_cpu")


def bf16(*shape):
    return torch.randn(shape).bfloat16()


def aiters(weight):
    shuffled = tuner.shuffle_weight(weight).clone()
    shuffled.is_shuffled = True
    return shuffled


SHUFFLES = {
    "ours": tuner.shuffle_weight,
    "ours, as a parameter": lambda w: torch.nn.Parameter(tuner.shuffle_weight(w), False),
    "AITER's": aiters,
}


@pytest.mark.parametrize("name", SHUFFLES)
def test_shuffled_weights_are_never_taken_for_plain_ones(name):
    x, w = bf16(4, 64), bf16(32, 64)
    compiled = torch.compile(tuner.gemm, fullgraph=True, backend="eager")
    for call in (tuner.gemm, compiled):
        call(x, w)  # so that the wrong call finds a plan
        with pytest.raises(TuneError, match=r"w was shuffled.*preshuffled=True"):
            call(x, SHUFFLES[name](w))
    x, w1, w2, *routes = layer([0, 1], 2)
    with pytest.raises(TuneError, match="w2 was shuffled"):
        tuner.moe(x, w1, SHUFFLES[name](w2), *routes)


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_mask_is_never_taken_for_a_map_and_a_map_is_read_once(dtype, monkeypatch):
    monkeypatch.setattr("tuner.runtime.moe._seen_maps", set())
    places = torch.tensor([-1, -1, 0, 1], dtype=dtype)
    tensors = layer(places.tolist(), 2)
    tuner.moe(*tensors, expert_map=places)
    with pytest.raises(TuneError, match="only 0 and 1"):
        tuner.moe(*tensors, expert_map=(places >= 0).to(dtype))
    monkeypatch.setattr(torch.Tensor, "tolist", None)
    tuner.moe(*tensors, expert_map=places)


@pytest.mark.parametrize(("bounds", "name"), [((2, 7), "max_seq"), ((5, 2), "max_kv_seq")])
def test_bound_that_a_sequence_breaks_is_refused(bounds, name):
    with pytest.raises(TuneError, match=f"{name} must be no less"):
        tuner.paged_attention(*paged_inputs(), *bounds, causal=False)


def test_too_many_queries_are_noticed_after_a_right_call_with_the_same_bound():
    q, k, v, q_starts, *rest = paged_inputs()
    tuner.paged_attention(q[:4], k, v, torch.tensor([0, 2, 2, 4]).int(), *rest, 2, 7)
    with pytest.raises(TuneError, match="length of 5; max_seq"):
        tuner.paged_attention(q, k, v, q_starts, *rest, 2, 7)


def test_long_sequence_is_noticed_in_a_call_that_looks_like_an_earlier_one():
    q, k, v, _, *rest = paged_inputs()
    tuner.paged_attention(q[:4], k, v, torch.tensor([0, 2, 2, 4]).int(), *rest, 2, 7)
    with pytest.raises(RuntimeError, match="longer than max_seq"):
        tuner.paged_attention(q[:4], k, v, torch.tensor([0, 1, 1, 4]).int(), *rest, 2, 7)


def int8(*shape):
    return torch.ones(shape, dtype=torch.int8)


MISTAKES = {
    "x: got a numpy.ndarray for a tensor": lambda: tuner.gemm(np.ones((2, 8)), bf16(4, 8)),
    "x_scale: got 0.5": lambda: tuner.gemm(int8(2, 3, 8), int8(8, 8), 0.5, 0.25),
    r"w is \[8\]": lambda: tuner.gemm(bf16(0, 8), bf16(8)),
    r"x is \[0, 9\]": lambda: tuner.gemm(bf16(0, 9), bf16(4, 8)),
    r"topk_ids \[24\]": lambda: tuner.moe(*(t := layer([0, 1], 2))[:4], t[4].flatten()),
    r"x is \[0, 5\]": lambda: tuner.moe(bf16(0, 5), *layer([0, 1], 2)[1:]),
    r"weight is \[3\]": lambda: tuner.rms_norm(bf16(0, 8), bf16(3)),
    "max_seq: got None": lambda: tuner.paged_attention(*paged_inputs(), None, 7),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_bad_argument_is_named(message):
    with pytest.raises(TuneError, match=message):
        MISTAKES[message]()


CALLS = {
    "gemm": lambda: (bf16(2, 3, 16), bf16(8, 16), None, None, bf16(8)),
    "moe": lambda: layer([0, 1], 2),
    "attention": lambda: (bf16(1, 4, 2, 16),) * 3,
    "paged_attention": lambda: (*paged_inputs(), 5, 7),
    "layer_norm": lambda: (bf16(2, 16), bf16(16), bf16(16), 1e-5),
    "shuffle_weight": lambda: (bf16(16, 16),),
    "shuffle_scales": lambda: (torch.ones(4, 4, dtype=torch.uint8),),
}


@pytest.mark.parametrize("name", CALLS)
def test_no_wrong_argument_ends_in_another_kind_of_error(name):
    shapes = [(), (0,), (3,), (0, 3), (3, 0), (3, 0, 3), (1, 1, 1), (2, 2, 2, 2, 2)]
    wrong = [None, 0.5, "text", [1], np.ones(3), int8(3, 3), *(bf16(*shape) for shape in shapes)]
    right, escaped = CALLS[name](), []
    for place, value in itertools.product(range(len(right)), wrong):
        try:
            getattr(tuner, name)(*right[:place], value, *right[place + 1 :])
        except TuneError:
            pass
        except Exception as error:
            escaped.append((place, getattr(value, "shape", value), repr(error)[:100]))
    assert escaped == []


def test_folder_without_tables_is_warned_of_once(caplog):
    Path("gfx942_cu304").mkdir()
    Path("gfx942_cu304/gemm.csv").write_text(HEADER)
    for M in (1, 2):
        tuner.gemm(bf16(M, 16), bf16(8, 16))
    (warning,) = caplog.messages
    assert "has no tables for sm90_cu132; it has gfx942_cu304" in warning


HEADER = "gfx,cu_num,M,N,K,dtype,backend,kernelName,us\n"


def served_from(caplog, *lines):
    """The warnings and the tiers of two shapes, each called at two sizes."""
    Path("sm90_cu132").mkdir()
    Path("sm90_cu132/gemm.csv").write_text(HEADER + "".join(f"{line}\n" for line in lines))
    caplog.set_level("DEBUG", "tuner")
    for N, M in itertools.product((8, 24), (4, 3)):
        x, w = bf16(M, 16), bf16(N, 16)
        assert torch.equal(tuner.gemm(x, w), x @ w.T)
    at = {level: [r.message for r in caplog.records if r.levelno == level] for level in (10, 30)}
    return at[30], [message.rpartition("(")[2][:-1] for message in at[10]]


@pytest.mark.parametrize(
    "damaged",
    [
        "sm90,132,four,8,16,bf16,vendor,torch,9",
        "sm90,132,4,eight,16,bf16,vendor,torch,9",
        "sm90,132,4,8,16,bf16,vendor,torch,9,and,more",
        "sm90,132,4,8,16,bf16,triton,triton_16x64,9",
        "sm90,132,4,8,16,bf16,vendor,torch,-1",
    ],
)
def test_a_bad_line_costs_its_own_shape_only_and_is_warned_of_once(caplog, damaged):
    (warning,), tiers = served_from(caplog, damaged, "sm90,132,4,24,16,bf16,vendor,torch,9")
    assert "gemm.csv:2" in warning
    assert tiers == ["default", "default", "exact", "padded"]


def test_a_table_that_cannot_be_read_leaves_calls_untuned_and_is_warned_of_once(caplog):
    (warning,), tiers = served_from(caplog, "<<<<<<< HEAD")
    assert "conflict marker" in warning
    assert tiers == ["default"] * 4


def test_one_threads_compile_does_not_stall_another(monkeypatch):
    started, finish, load = threading.Event(), threading.Event(), Dispatcher._load

    def slow_load(self, problem, choice):
        if problem.M == 1:
            started.set()
            finish.wait(60)
        return load(self, problem, choice)

    monkeypatch.setattr(Dispatcher, "_load", slow_load)
    slow = threading.Thread(target=tuner.gemm, args=(bf16(1, 16), bf16(8, 16)))
    slow.start()
    assert started.wait(60)
    tuner.gemm(bf16(2, 16), bf16(8, 16))
    assert slow.is_alive()
    finish.set()
    slow.join()


SERVER = """
import sys, torch, tuner
from tuner.devices import CARDS
from tuner.gpu.device import Gpu
from tuner.runtime import plans

gpu = Gpu.__new__(Gpu)
vars(gpu).update(index=0, where=torch.device("cpu"), device=CARDS["mi300x"], card=None)
gpu.current_index, gpu.selected = int, torch.no_grad
plans.open_gpu = lambda _: gpu
plans.Dispatcher._require_check = lambda *_: None
x = torch.ones(4, 16).bfloat16()
tuner.gemm(x, x), tuner.rms_norm(x, x[0]), tuner.attention(*[x[None, None]] * 3), tuner.moe
print(*sys.modules)
"""
UNNEEDED = {
    *("click", "flydsl", "pandas", "plotly", "rattler", "ray", "rich", "scipy", "triton"),
    *(f"tuner.{name}" for name in ("aiter", "cli", "executors", "fit", "nightly", "report")),
    *(f"tuner.{name}" for name in ("search", "shapes", "tabletools")),
}


@pytest.mark.slow
def test_a_server_imports_only_what_dispatch_needs():
    done = subprocess.run([sys.executable, "-c", SERVER], capture_output=True, text=True)
    assert "tuner.runtime.gemm" in done.stdout, done.stderr
    assert UNNEEDED & set(done.stdout.split()) == set()
