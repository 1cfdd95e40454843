import gzip
import json
import tracemalloc
from pathlib import Path

import pytest
from click.testing import CliRunner
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tests.shapes.support import BLOCK_TABLE, block, document, miss, refusal, write
from tuner import cli
from tuner.ops.attention import Attention
from tuner.ops.gemm import Gemm
from tuner.ops.log_lines import miss_line
from tuner.ops.moe import Moe
from tuner.ops.norm import Norm
from tuner.shapes import logs
from tuner.shapes.shape import Buckets, Options
from tuner.shapes.sources import load_shapes

MISSED = "not found tuned config in {}, will use default config!"
MOE_TYPES = (
    "'torch.bfloat16', 'torch.float8_e4m3fnuz', 'torch.float8_e4m3fnuz', 'QuantType.per_1x128'"
)
MOE_KEY = f"64, 7168, 256, 257, 9, <ActivationType.Silu: 0>, {MOE_TYPES}, True, False"
MOE = Moe(
    tokens=64, model_dim=7168, inter_dim=256, experts=257, topk=9,
    dtype="fp8", scale="block", preshuffle=True,
)  # fmt: skip
NORM = Norm(M=7, N=640, dtype="bf16", residual=True)
ATTENTION = Attention(batch=3, heads=8, seq=70, kv_seq=90, head_dim=64, dtype="bf16", causal=True)
BENCH = "hipblaslt-bench --api_method c -m 640 -n 7 -k 512 --lda 512  --transA T --transB N"


def gemm(dtype, **fields):
    return Gemm(M=7, N=640, K=512, dtype=dtype, **fields)


LINES = {
    miss(7, 640, 512): gemm("fp8", scale="block"),
    miss(7, 640, 512, "a8w8_tuned_gemm.csv"): gemm("int8"),
    miss(7, 640, 512, "bf16_tuned_gemm.csv"): gemm("bf16"),
    # SGLang's names for the tables to which it has added rows.
    miss(7, 640, 512, "a8w8_bpreshuffle.0123456789abcdef.csv"): gemm("fp8", preshuffle=True),
    miss(7, 640, 512, "a8w8_blockscale_bpreshuffle.0123456789abcdef.csv"): gemm(
        "fp8", scale="block", preshuffle=True
    ),
    "shape is M:7, N:640, K:512, " + MISSED.format("/a/aiter/configs/tuned_gemm.csv"): gemm("bf16"),
    "shape is M:7, N:640, K:512, q_dtype_w:torch.float8_e4m3fnuz, "
    + MISSED.format("/a/a8w8_bpreshuffle_tuned_gemm.csv"): gemm("fp8", preshuffle=True),
    "shape M:7, N:640, K:512 q_dtype_w:torch.float8_e4m3fn, found padded_M: 16, N:640, K:512 "
    "is tuned, in /a/a8w8_tuned_gemm.csv!": gemm("fp8"),
    "shape is M:7, N:640, K:512 dtype='torch.float16' otype='torch.float32' bias=True, "
    "scaleAB=False, bpreshuffle=False, " + MISSED.format("/a/mine.csv"): gemm(
        "fp16", out_dtype="fp32", bias=True
    ),
    "shape is M:7, N:640, K:512, " + MISSED.format("CKGEMM or asmGEMM"): gemm(
        "fp4", preshuffle=True
    ),
    "shape is B:4, M:7, N:640, K:512, " + MISSED.format("CKGEMM"): gemm("int8", B=4),
    "shape is B:4, M:7, N:640, K:512 dtype is bf16, " + MISSED.format("CKGEMM"): gemm("bf16", B=4),
    f"[fused_moe] using 1stage xbf16 default for ('gfx942', 304, {MOE_KEY}) ": MOE,
    f"[fused_moe] using 2stage (kernelName1='a', kernelName2='b') for (304, {MOE_KEY}) ": MOE,
    "GemmTunableOp_BFloat16_TN,tn_640_7_512_ld_512_512_640": gemm("bf16"),
    "GemmTunableOp_BFloat16_TN,tn_640_7_512_ld_768_512_640": gemm("bf16", row_pad=256),
    f"{BENCH} -r f16_r".replace("--lda 512", "--lda 640"): gemm("fp16", row_pad=128),
    "GemmAndBiasTunableOp_Half_TN,tn_640_7_512,Gemm_Hipblaslt_9,0.01": gemm("fp16", bias=True),
    "GemmStridedBatchedTunableOp_BFloat16_TN,tn_640_7_512_B_4_ld_1_1_1": gemm("bf16", B=4),
    "ScaledGemmTunableOp_Float8_e4m3fnuz_Float8_e4m3fnuz_Half_TN,"
    "tn_640_7_512_ld_1_1_1_rw_1_bias_Half": gemm("fp8", out_dtype="fp16", bias=True),
    f"{BENCH} --batch_count 4 --a_type bf16_r --b_type bf16_r --d_type bf16_r": gemm("bf16", B=4),
    f"{BENCH} --scaleA 1 --scaleB 1 --bias_vector --a_type f8_r --b_type f8_r --d_type bf16_r "
    "--solution_index 3": gemm("fp8", scale="tensor", bias=True),
    f"[fused_moe] using default for ({MOE_KEY}) ": MOE,
    "./hipblaslt-bench -r bf16_r --transB N --sizek=512 -n 7 --transA 'T' --sizem 640 -v "
    "--bias_vector": gemm("bf16", bias=True),
    f"{BENCH} --scaleA 3 --scaleB 3 --a_type f4_r --b_type f4_r --d_type bf16_r": gemm("fp4"),
    "ScaledGemmTunableOp_Float4_e2m1fn_x2_Float4_e2m1fn_x2_BFloat16_TN,"
    "tn_640_7_512_ld_1_1_1_rw_0_bias_None": gemm("fp4"),
    "- { function: matmul, M: 640, N: 7, K: 512, transA: T, transB: N, batch_count: 1, scaleA: 2, "
    "bias_vector: false, a_type: f8_r, b_type: f8_r, d_type: bf16_r, call_count: 9 }": gemm("fp8"),
    miss_line(gemm("fp8", grouped=True)): gemm("fp8", grouped=True),
    **{miss_line(problem): problem for problem in (MOE, NORM, ATTENTION)},
}


def exact(path, notes=None, **options):
    note = [].append if notes is None else notes.append
    return [s.problem for s in load_shapes([path], Options(buckets=Buckets.NONE, **options), note)]


@pytest.mark.parametrize("line", LINES, ids=range(len(LINES)))
def test_a_line_gives_its_shape_whatever_surrounds_it(line):
    dressed = (
        f"\x1b[1;36m(Worker_TP3 pid=811)\x1b[0;0m {line}\x1b[0m\r",
        json.dumps({"log": f"{line}\n", "time": "12:00"}),
    )
    for text in (line, *dressed):
        assert exact(write("server.out", "starting", text, text)) == [LINES[line]]


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=25)
@given(
    st.lists(
        st.tuples(st.sampled_from(list(LINES)), st.binary(), st.integers(0, 6000)), min_size=1
    ),
    st.sampled_from([b"\n", b"\r"]),
    st.integers(100, 9000),
)
def test_no_shape_is_lost_at_the_edge_of_a_chunk(monkeypatch, parts, ending, chunk_bytes):
    monkeypatch.setattr(logs, "CHUNK_BYTES", chunk_bytes)
    lines = (noise + b"." * width + b" " + line.encode() for line, noise, width in parts)
    Path("server.log").write_bytes(ending.join(lines))
    assert set(exact("server.log")) == {LINES[line] for line, *_ in parts}


def test_a_line_that_another_rank_cuts_into_lends_its_shape_to_no_family():
    torn = miss(7, 640, 512, "a8w8_tuned_gemm.csv")[:60] + miss(48, 512, 7168)
    assert exact(write("server.log", torn, miss(0, 512, 7168))) == [block(48)]


def test_thousands_of_sizes_collapse_to_the_buckets_that_lookup_reaches(tune):
    log = write("server.log", *(miss(m, 512, 7168) for m in range(3, 5000)))
    assert [s["M"] for s in document(tune("shapes --json", log))] == [2**n for n in range(2, 14)]
    assert [s["M"] for s in document(tune("shapes --json --tokens 1,48", log))] == [1, 48]


def test_attention_moves_to_its_bucket_in_every_size(tune):
    (shape,) = document(tune("shapes --json", write("miss.csv", miss_line(ATTENTION))))
    assert (shape["batch"], shape["seq"], shape["kv_seq"]) == (4, 128, None)


def test_lines_that_cannot_be_tuned_are_reported_once():
    other = "GemmTunableOp_BFloat16_NN,nn_640_{}_512"
    notes = []
    log = write("tunableop_untuned0.csv", other.format(1), other.format(2), miss(48, 512, 7168))
    assert exact(log, notes) == [block(48)]
    assert sum("NN products" in note for note in notes) == 1


@pytest.mark.parametrize(
    ("line", "words"),
    [
        (f"{BENCH} --scaleA 3 --scaleB 3 --a_type f8_r --b_type f8_r --d_type bf16_r", "MXFP8"),
        (
            "shape is B:4, M:7, N:640, K:512, not found tuned/padded config in "
            "a/batched_gemm_a8w8_blockscale_mxscale_tuned.csv, the caller will fall back!",
            "e8m0",
        ),
        ("shape is M:7, N:640, K:512, " + MISSED.format("ASMGEMM"), "does not tell which family"),
    ],
)
def test_a_family_that_we_lack_is_never_taken_for_another(line, words):
    notes = []
    assert exact(write("server.log", line, miss(48, 512, 7168)), notes) == [block(48)]
    assert sum(words in note for note in notes) == 1


def test_a_command_may_run_over_several_lines():
    script = write(
        "bench.sh", "hipblaslt-bench -m 640 \\", "  -n 7 -k 512 \\", "  --transA T | tee x"
    )
    assert exact(script) == [gemm("fp16")]


def test_coverage_says_when_a_log_is_of_another_gpu(tune):
    log = write("server.log", f"[fused_moe] using 2stage default for ('gfx950', 256, {MOE_KEY}) ")
    assert "a gfx950 GPU with 256 CUs" in tune("coverage --target mi300x", log).stderr
    assert "another" not in tune("coverage --target mi355x", log).stderr
    assert tune("coverage", log).stdout.startswith("On gfx950_cu256")


@pytest.mark.parametrize(("ending", "space"), [("\r", " "), ("\r\n", " "), ("\n", "\xa0")])
def test_line_ends_and_copied_spaces_hide_no_shape(ending, space):
    Path("server.log").write_bytes(ending.join(LINES).replace(" ", space).encode())
    assert set(exact("server.log")) == set(LINES.values())


def test_flags_name_the_family_only_where_a_line_does_not(tune):
    log = write("server.log", miss(7, 640, 512, "mine.csv"))
    assert "'mine.csv' does not tell which family" in refusal(tune("shapes", log))
    assert exact(log, dtype="fp8", scale="block") == [gemm("fp8", scale="block")]
    log = write(
        log, miss(7, 640, 512, "a8w8_tuned_gemm.csv"), miss(7, 640, 512, "bf16_tuned_gemm.csv")
    )
    assert exact(log, dtype="fp8") == [gemm("fp8"), gemm("bf16")]


def test_a_log_may_be_piped_or_compressed(tune):
    text = miss(64, 512, 7168)
    Path("server.log.gz").write_bytes(gzip.compress(text.encode()))
    piped = CliRunner().invoke(cli.tune, ["shapes", "-", "--json"], input=text)
    assert [s["M"] for s in document(piped)] == [64]
    assert exact("server.log.gz") == [block(64)]
    assert "cannot read cut.gz" in refusal(tune("shapes", write("cut.gz", "plain")))


def test_a_log_without_shapes_is_refused(tune):
    assert "found no shape" in refusal(tune("shapes", write("server.log", f"loaded {BLOCK_TABLE}")))


@pytest.mark.parametrize("ending", [b"\n", b"\r"])
def test_memory_stays_far_below_the_size_of_the_log(ending):
    noise = (b"x" * 999 + ending) * 200
    Path("server.log").write_bytes((noise + miss(48, 512, 7168).encode() + ending) * 100)
    tracemalloc.start()
    try:
        assert exact("server.log") == [block(48)]
        assert tracemalloc.get_traced_memory()[1] < Path("server.log").stat().st_size / 10
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("remembered_bytes", [0, 1000, 10**6])
def test_repeated_tunable_op_lines_hide_no_new_one(monkeypatch, remembered_bytes):
    monkeypatch.setattr(logs, "CHUNK_BYTES", 500)
    monkeypatch.setattr(logs, "MAX_REMEMBERED_LINE_BYTES", remembered_bytes)
    sizes = [m for last in range(1, 40) for m in range(1, last + 1)]
    lines = (f"GemmTunableOp_BFloat16_TN,tn_640_{m}_512" for m in sizes)
    assert [p.M for p in exact(write("tunableop0.csv", *lines))] == [*range(1, 40)]


def searched(n, sizes=logs.VLLM_SEARCH):
    table = MISSED.format("/a/a8w8_bpreshuffle_tuned_gemm.csv")
    return [f"shape is M:{m}, N:{n}, K:512, q_dtype_w:torch.float8_e4m3fn, {table}" for m in sizes]


def test_vllms_search_for_rows_at_load_gives_no_shapes(tune):
    notes = []
    log = write("server.log", *searched(640), *searched(1280), miss(48, 512, 7168))
    assert exact(log, notes) == [block(48)]
    assert "vLLM only searched AITER's tables for 2 shapes" in notes[0]
    assert "tune record" in refusal(tune("shapes", write(log, *searched(640))))


def test_a_layer_that_ran_after_vllms_search_keeps_its_sizes_up_to_its_largest_call():
    log = write("server.log", *searched(640), *searched(640, [21]), *searched(1280, [1, 2]))
    sizes = {n: [p.M for p in exact(log) if n == p.N] for n in (640, 1280)}
    assert sizes == {640: [1, 2, 4, 8, 16, 21], 1280: [1, 2]}


def test_a_log_with_one_miss_for_each_layer_is_tuned_at_a_models_sizes(tune):
    log = write("server.log", *(miss(8192, n, 7168) for n in (512, 1024, 2048, 4096)))
    result = tune("shapes --json", log)
    assert [s["M"] for s in document(result) if s["N"] == 512] == [2**n for n in range(15)]
    assert "log only the first miss" in result.stderr
    assert {problem.M for problem in exact(log)} == {8192}


def test_only_a_log_of_aiter_alone_is_said_to_hide_the_other_layers(tune):
    log = write("server.log", miss(48, 512, 7168))
    assert "only the layers that reach AITER" in tune("shapes", log).stderr
    write(log, miss(48, 512, 7168), "GemmTunableOp_BFloat16_TN,tn_640_7_512")
    assert "only the layers" not in tune("shapes", log).stderr


def test_a_gpu_that_a_log_names_late_or_in_tunable_ops_header_is_noticed(tune, monkeypatch):
    monkeypatch.setattr(logs, "START_BYTES", 100)
    monkeypatch.setattr(logs, "CHUNK_BYTES", 1000)
    moe = f"[fused_moe] using 2stage default for ('gfx950', 256, {MOE_KEY}) "
    late = write("server.log", *["loading"] * 500, moe)
    assert "comes from a gfx950 GPU" in tune("coverage --target mi300x", late).stderr
    header = "Validator,GCN_ARCH_NAME,gfx950:sramecc+:xnack-"
    results = write("tunableop0.csv", header, "GemmTunableOp_BFloat16_TN,tn_640_7_512,Default,0.1")
    assert tune("coverage", results).stdout.startswith("On gfx950_cu256")
