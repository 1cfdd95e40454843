import contextlib
import gzip
import io
import json
import random
import re
import tracemalloc
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.profiler import ProfilerActivity, profile

import tuner
from tests import rig
from tests.shapes.support import document, refusal
from tuner.devices import CARDS
from tuner.errors import TuneError
from tuner.ops.gemm import Gemm
from tuner.ops.moe import Moe
from tuner.runtime import plans
from tuner.shapes import logs, traces
from tuner.shapes.shape import Buckets, Options, Shape
from tuner.shapes.sources import load_shapes, load_workloads, recorded_on

FP8 = torch.float8_e4m3fn


def exact(path="trace.json", notes=None):
    note = [].append if notes is None else notes.append
    return load_shapes([path], Options(buckets=Buckets.NONE), note)


def record(work, path="trace.json", record_shapes=True):
    with profile(activities=[ProfilerActivity.CPU], record_shapes=record_shapes) as profiler:
        work()
    profiler.export_chrome_trace(path)


def ones(*dims, dtype=torch.bfloat16):
    return torch.empty(dims, dtype=dtype)


def products():
    for _ in range(3):
        torch.nn.functional.linear(ones(2, 5, 64), ones(48, 64), ones(48))
    ones(7, 64) @ ones(32, 64).T
    torch.bmm(ones(4, 7, 64), ones(4, 16, 64).mT)
    ones(7, 64) @ ones(64, 24)
    torch.nn.functional.linear(ones(7, 64), ones(24, 96)[:, :64])
    ones(0, 64) @ ones(32, 64).T
    scale = torch.ones(())
    torch._scaled_mm(
        ones(16, 64, dtype=FP8), ones(32, 64, dtype=FP8).T, scale, scale, out_dtype=torch.half
    )


@pytest.mark.parametrize("path", ["trace.json", "rank0.pt.trace.json.gz"])
def test_torchs_own_trace_gives_each_product_once_with_its_calls(path):
    record(products, path)
    notes = []
    assert {shape.problem: shape.calls for shape in exact(path, notes)} == {
        Gemm(M=10, N=48, K=64, dtype="bf16", bias=True): 3,
        Gemm(M=7, N=32, K=64, dtype="bf16"): 1,
        Gemm(M=7, N=24, K=64, dtype="bf16", row_pad=32): 1,
        Gemm(B=4, M=7, N=16, K=64, dtype="bf16"): 1,
        Gemm(M=16, N=32, K=64, dtype="fp8", scale="tensor", out_dtype="fp16"): 1,
    }
    assert ["not laid out as a linear layer's" in note for note in notes] == [True]


def test_a_trace_without_shapes_says_how_to_record_them(tune):
    record(products, record_shapes=False)
    assert "record_shapes=True" in refusal(tune("shapes trace.json"))


@pytest.fixture
def gpu(monkeypatch):
    """Dispatch runs torch's kernels on CPU tensors."""
    stand_in = rig.CpuGpu(0, "h100", with_hip=False)
    monkeypatch.setattr(plans, "open_gpu", lambda _: stand_in)
    yield stand_in
    tuner.configure()


def test_our_moe_gives_its_layer_and_its_share_of_the_experts(gpu):
    x, w1, w2 = (torch.randn(d).bfloat16() for d in ((5, 128), (4, 128, 128), (4, 128, 64)))
    ids, places = torch.tensor([[0, 6]] * 5).int(), torch.tensor([0, 1, 2, 3, -1, -1, -1, -1]).int()
    record(lambda: tuner.moe(x, w1, w2, torch.rand(5, 2), ids, expert_map=places))
    sizes = {"model_dim": 128, "inter_dim": 64, "experts": 8, "topk": 2, "ep": 2}
    assert exact() == [Shape(Moe(tokens=5, **sizes, dtype="bf16", preshuffle=False))]


def test_a_model_on_our_dispatch_gives_the_shapes_that_it_gives_on_torchs(gpu):
    decoder = pytest.importorskip("benchmarks.decoder")
    with torch.no_grad():
        step = decoder.forward_pass(decoder.build("qwen2", (64, 96, 2, 4, 2, 256), gpu), 3, 1)
        record(lambda: step(False), "torch.json")
        record(lambda: step(True), "ours.json")
    assert Path("ours.json").read_text().count('"tuner::gemm"') == 2 * 7 + 1
    assert exact("ours.json") == exact("torch.json")
    assert Shape(Gemm(M=3, N=32, K=64, dtype="bf16", bias=True), calls=4) in exact("ours.json")


def test_ops_with_aiters_signatures_give_their_families():
    """torch records these calls; the ops do nothing."""
    library = torch.library.Library("aiter", "FRAGMENT")
    schemas = {
        "gemm_a8w8_blockscale": "Tensor x, Tensor w, Tensor xs, Tensor ws, ScalarType? dtype=None",
        "fused_moe_": "Tensor x, Tensor w1, Tensor w2, Tensor weights, Tensor ids, Tensor? mask, "
        "int activation, int quant_type, bool doweight_stage1, Tensor? s1, Tensor? s2",
    }
    if any(hasattr(torch.ops.aiter, name) for name in schemas):
        pytest.skip("AITER itself is loaded")
    for name, schema in schemas.items():
        library.define(f"{name}({schema}) -> ()")
        library.impl(name, lambda *_: None, "CPU")

    def work():
        scales = [
            ones(*dims, dtype=torch.float32) for dims in ((9, 2), (4, 2), (8, 2, 2), (8, 2, 1))
        ]
        x, w = ones(9, 256, dtype=FP8), ones(512, 256, dtype=FP8)
        torch.ops.aiter.gemm_a8w8_blockscale(x, w, *scales[:2], torch.half)
        weights = ones(8, 256, 256, dtype=FP8), ones(8, 256, 128, dtype=FP8)
        routing = ones(9, 2, dtype=torch.float32), ones(9, 2, dtype=torch.int32)
        torch.ops.aiter.fused_moe_(ones(9, 256), *weights, *routing, None, 1, 4, True, *scales[2:])

    record(work)
    library._destroy()
    layer = {"model_dim": 256, "inter_dim": 128, "experts": 8, "topk": 2, "weight_first": True}
    assert [shape.problem for shape in exact()] == [
        Gemm(M=9, N=512, K=256, dtype="fp8", scale="block", out_dtype="fp16"),
        Moe(tokens=9, **layer, dtype="fp8", scale="block", preshuffle=True, activation="gelu"),
    ]


def event(category, name, start, length, thread=1, **arguments):
    place = {"pid": 9, "tid": thread, "ts": start, "dur": length}
    return {"ph": "X", "cat": category, "name": name, **place, "args": arguments}


def launch(start, us, name="hipLaunchKernel", thread=1):
    correlation = start * 10 + thread
    yield event("cuda_runtime", name, start, 2, thread, correlation=correlation)
    yield event("kernel", "Cijk_Alik", start + 5000, us, 7, correlation=correlation)


def linear(start, m, *kernels_us, n=640, k=512):
    """A call as the profiler writes it on a GPU."""
    types = {"Input type": ["c10::BFloat16"] * 2}
    yield event("cpu_op", "aten::linear", start, 50, **types, **{"Input Dims": [[m, k], [n, k]]})
    yield event("cpu_op", "aten::mm", start + 5, 40, **types, **{"Input Dims": [[m, k], [k, n]]})
    for place, us in enumerate(kernels_us):
        yield from launch(start + 10 + 5 * place, us)


def write_trace(events, path="trace.json", cu_num=304):
    head = {"schemaVersion": 1, "deviceProperties": [{"id": 0, "numSms": cu_num}]}
    text = json.dumps(head | {"traceEvents": list(events)}).encode()
    Path(path).write_bytes(gzip.compress(text) if path.endswith(".gz") else text)
    return path


def test_a_call_takes_the_time_of_the_kernels_that_it_launched_in_any_order_of_events():
    events = [*linear(0, 7, 10, 2), *linear(100, 7, 18), *linear(200, 5, 30)]
    events += [*launch(60, 15), *launch(120, 5, thread=2), *launch(300, 20, "hipGraphLaunch")]
    for seed in range(3):
        random.Random(seed).shuffle(events)
        notes = []
        shapes = exact(write_trace(events), notes)
        assert [(s.problem.M, s.calls, s.profiled_us) for s in shapes] == [(5, 1, 30), (7, 2, 15)]
        assert "60% of the GPU's time" in notes[0] and "20% ran in graphs" in notes[1]


def test_sizes_of_one_bucket_add_up_and_a_list_keeps_their_time(tune):
    write_trace([*linear(0, 7, 10), *linear(100, 7, 20), *linear(200, 5, 30)])
    tune("shapes trace.json -o shapes.csv")
    (shape,) = document(tune("shapes shapes.csv --exact --json"))
    assert (shape["M"], shape["calls"], shape["profiled_us"]) == (8, 3, 20)


@pytest.mark.parametrize("ending", ["", '{"cat": "kernel"}]}', "[]]}", '{"cat": "cpu_op"}]}'])
def test_a_damaged_trace_is_refused(tune, ending):
    Path("trace.json").write_text('{"schemaVersion": 1, "traceEvents": [' + ending)
    assert "not a whole trace" in refusal(tune("shapes trace.json"))


def test_memory_does_not_grow_with_the_trace(monkeypatch):
    monkeypatch.setattr(traces, "EVENTS_AT_A_TIME", 500)
    peaks = []
    for calls in (10, 1000, 4000):
        write_trace(e for call in range(calls) for e in linear(100 * call, 7, 10))
        tracemalloc.start()
        try:
            assert exact()[0].calls == calls
            peaks.append(tracemalloc.get_traced_memory()[1])
        finally:
            tracemalloc.stop()
    assert peaks[2] < 1.2 * peaks[1]


def gpu_properties(name, major, minor, cu_num):
    return [{"name": name, "computeMajor": major, "computeMinor": minor, "numSms": cu_num}]


@pytest.mark.parametrize(
    ("properties", "card", "keeps_times"),
    [
        (("NVIDIA H200", 9, 0, 132), "H200", True),
        (("AMD Instinct MI308X", 9, 4, 80), "MI308X", True),
        (("AMD Instinct MI325X", 9, 4, 304), "MI325X", True),
        (("", 9, 5, 256), "MI355X", True),
        (("Tesla V100-SXM2", 7, 0, 80), "MI300X", False),
        (("AMD Instinct MI210", 9, 0, 132), "MI300X", False),
    ],
)
def test_a_traces_gpu_is_found_after_its_events_and_not_told_by_its_cus_alone(
    tune, monkeypatch, properties, card, keeps_times
):
    monkeypatch.setattr(logs, "CHUNK_BYTES", 4096)
    monkeypatch.setattr(logs, "START_BYTES", 4096)
    padding = [event("python_function", "forward", 0, 1)] * 1000
    events = {"traceEvents": [*linear(0, 8, 10), *padding]}
    text = json.dumps(events | {"deviceProperties": gpu_properties(*properties)})
    Path("trace.json").write_text(text)
    assert recorded_on(["trace.json"], CARDS["mi300x"]).card == card
    (workload,) = load_workloads(["trace.json"], Options())
    notes = []
    (shape,) = workload.on(CARDS[card.lower()], notes.append).shapes
    assert shape.profiled_us == (10 if keeps_times else None)
    assert [properties[0] in note for note in notes] == ([] if keeps_times else [True])


def test_the_times_of_an_mi325x_are_not_given_as_an_mi300xs():
    properties = gpu_properties("AMD Instinct MI325X", 9, 4, 304)
    trace = {"deviceProperties": properties, "traceEvents": [*linear(0, 8, 10)]}
    Path("trace.json").write_text(json.dumps(trace))
    (workload,) = load_workloads(["trace.json"], Options())
    assert workload.on(CARDS["mi300x"], [].append).shapes[0].profiled_us is None


def named_launch(start, us, kernel):
    call, on_gpu = launch(start, us)
    return [call, on_gpu | {"name": kernel}]


def test_experts_and_products_that_show_no_shape_are_named_with_their_time(tune):
    moe = [event("cpu_op", "vllm::moe_forward_shared", 100, 500), *linear(110, 8, 5, n=64)]
    moe += [event("cpu_op", "_moe_C::topk_softmax", 200, 20), *named_launch(210, 10, "topk")]
    moe += named_launch(300, 50, "_matmul_ogs")
    others = named_launch(700, 20, "_gemm_afp4wfp4_kernel") + named_launch(800, 5, "rms_norm")
    notes = []
    shapes = exact(write_trace([*linear(0, 8, 10), *moe, *others]), notes)
    assert [shape.profiled_us for shape in shapes] == [5, 10]
    assert "vllm::moe_forward_shared takes 60% of the GPU's time, in MoE layers" in notes[1]
    assert "_gemm_afp4wfp4_kernel takes 20% of the GPU's time, in products" in notes[2]
    assert len(notes) == 3
    assert "Left out: vllm::moe_forward_shared" in tune("estimate trace.json").stdout


def test_the_advice_weighs_a_traces_layers_by_their_time(tune):
    prefill = [*linear(0, 4096, 450, n=1024), *linear(100, 4096, 450, n=1024)]
    write_trace([*prefill, *linear(200, 4, 100, n=2048)])
    advice = tune("estimate trace.json").stdout.partition("most likely to pay")[2]
    assert re.findall(r"N=(\d+) .*? (\d+)%", advice) == [("1024", "90"), ("2048", "10")]


def test_calls_that_were_only_captured_have_no_share_of_the_time():
    notes = []
    exact(write_trace([*linear(0, 8), *named_launch(100, 4, "fill")]), notes)
    assert ["no GPU time for these shapes" in note for note in notes] == [True]


@pytest.mark.parametrize("opening", ["[", '{"a":', '["\\\\\\"]",'])
def test_deep_nesting_is_refused_before_it_takes_memory(tune, opening):
    """The depth is small enough to do no harm if the limit should fail."""
    Path("trace.json").write_text('{"traceEvents": [' + opening * 1000)
    assert f"nests more than {traces.MAX_NESTING} deep" in refusal(tune("shapes trace.json"))


@given(st.lists(st.text('[]{}"\\a', max_size=60), max_size=5), st.integers(1, 9))
def test_brackets_in_strings_are_no_nesting_wherever_a_read_ends(names, size):
    for depth, is_refused in ((traces.MAX_NESTING, False), (traces.MAX_NESTING + 1, True)):
        text = json.dumps(names)[:-1] + "[" * (depth - 1)
        stream = traces._DepthLimit(io.BytesIO(text.encode()), Path("trace.json"))
        with pytest.raises(TuneError) if is_refused else contextlib.nullcontext():
            while stream.read(size):
                pass
