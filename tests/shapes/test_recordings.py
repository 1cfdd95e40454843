"""A recording as a source. tests/record checks that the plugin writes such lines."""

import gzip
from pathlib import Path

import pytest

from tests.record.support import mm, tensor, write_recording
from tests.shapes.support import document, refusal
from tuner.ops.gemm import Gemm
from tuner.ops.moe import Moe
from tuner.shapes.recordings import TRITON_MOE, read_recording

MI355X = {"pid": 1, "gpu": {"name": "AMD Instinct MI355X", "gfx": "gfx950", "cu_num": 256}}


def calls(*lines):
    return read_recording(write_recording(*lines), [].append).calls


def test_a_recording_is_a_source_with_its_gpu_and_the_layers_of_one_rank(tune):
    ranks = [mm(m, 640, 512, w + pid, pid) for m in (3, 40) for w in (10, 20) for pid in (1, 2)]
    at_load = [mm(9, 64, 64, device=device) for device in ("cpu", "meta")]
    path = write_recording(MI355X, *ranks, *at_load)
    shapes = document(tune("shapes --json", path))
    assert [s["M"] for s in shapes] == [4, 8, 16, 32, 64]
    assert {(s["N"], s["calls"]) for s in shapes} == {(640, 2)}
    assert tune("coverage", path).stdout.startswith("On gfx950_cu256")
    (estimate,) = document(tune("estimate --json", path))["estimates"]
    assert [p["tokens"] for p in estimate["passes"]] == [3, 40]
    assert tune("run --mode predict --backend triton", path).exit_code == 0


def test_a_tunable_op_row_answers_only_a_call_with_its_strides():
    row = ["GemmTunableOp_BFloat16_TN", "tn_640_8_512_ld_512_512_640", "Gemm_Hipblaslt_7"]
    sliced = mm(8, 640, 512)
    sliced["arguments"][0] = "self", tensor(8, 512, strides=[2112, 1])
    found = calls({"pid": 1, "tunableop": row}, mm(8, 640, 512), sliced, mm(9, 640, 512))
    assert [(call.problem.M, call.row) for call in found] == [(8, row[2]), (8, ""), (9, "")]
    assert [call.table for call in found] == ["tunableop", "", "tunableop"]
    into_a_slice = mm(8, 640, 512)
    into_a_slice["arguments"].append(("out", tensor(8, 640, strides=[1280, 1])))
    (call,) = calls({"pid": 1, "tunableop": row}, into_a_slice)
    assert (call.table, call.row) == ("", "")


def test_the_sizes_between_those_of_a_servers_start_are_tuned_too():
    path = write_recording(*(mm(m, 640, 512) for m in (48, 512, 4096)), mm(8, 64, 512))
    problems = [call.problem for call in read_recording(path, [].append).calls_to_tune()]
    assert sorted(p.M for p in problems if p.N == 640) == [48, *(2**n for n in range(6, 13))]
    assert [p.M for p in problems if p.N == 64] == [8]


def moe_launch(rows, n, k, top_k):
    arguments = {
        "a_ptr": tensor(rows, k, dtype="float8_e4m3fn"),
        "b_ptr": tensor(16, n, k + 128, dtype="float8_e4m3fn"),
        "c_ptr": tensor(5, 2, n),
        "b_scale_ptr": tensor(16, n // 128, k // 128, dtype="float32"),
        **{"N": n, "K": k, "top_k": top_k, "num_valid_tokens": 10},
    }
    return {"pid": 1, "route": TRITON_MOE, "arguments": [*arguments.items()], "weight": n}


def test_two_launches_of_the_triton_moe_kernel_are_one_layer():
    up, down = moe_launch(5, 512, 1024, top_k=2), moe_launch(10, 1024, 256, top_k=1)
    (call,) = calls(down, up, down | {"row": True})
    layer = {"model_dim": 1024, "inter_dim": 256, "experts": 16, "topk": 2, "preshuffle": False}
    assert call.problem == Moe(tokens=5, **layer, dtype="fp8", scale="block")
    assert (call.table, bool(call.row)) == ("triton-moe", True)


def test_a_cut_line_and_a_call_without_a_shape_are_named(tune):
    packed = {"a_ptr": tensor(8, 512), "b_ptr": tensor(512, 80, dtype="int32"), "N": 640, "K": 512}
    awq = {
        "pid": 1,
        "route": "triton::awq_gemm_kernel",
        "arguments": [*packed.items()],
        "weight": 1,
    }
    path = write_recording(mm(8, 640, 512), awq)
    path.write_text(path.read_text() + '{"pid":1,"rou')
    result = tune("shapes --json", path)
    assert len(document(result)) == 1
    assert "cut or damaged: 1" in result.stderr
    assert "triton::awq_gemm_kernel" in result.stderr


def test_a_recording_may_be_compressed_and_saved_on_windows():
    text = write_recording(mm(8, 640, 512)).read_text().replace("\n", "\r\n")
    Path("calls.jsonl.gz").write_bytes(gzip.compress(text.encode("utf-8-sig")))
    notes = []
    (call,) = read_recording(Path("calls.jsonl.gz"), notes.append).calls
    assert call.problem == Gemm(M=8, N=640, K=512, dtype="bf16")
    assert not notes


@pytest.mark.parametrize("line", [{"route": "aten::mm"}, {"tunableop": 3}, mm(8, 8, 8, weight=[])])
def test_a_line_of_another_form_is_refused(tune, line):
    assert "did not write" in refusal(tune("shapes", write_recording(line)))
