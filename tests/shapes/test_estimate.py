import pytest

from tests.shapes.support import add_row, aiter, block, document, refusal, write
from tests.shapes.test_traces import linear, write_trace
from tuner.devices import CARDS
from tuner.ops.gemm import Gemm
from tuner.shapes.costs import typical_us

MI300X = CARDS["mi300x"]


def int8(m, n=5120):
    return Gemm(M=m, N=n, K=4096, dtype="int8")


def passes(tune, arguments):
    (found,) = document(tune(f"estimate --json --target mi300x {arguments}"))["estimates"]
    return {each["tokens"]: each for each in found["passes"]}


def by_layer(each):
    return {layer["layer"]: layer for layer in each["layers"]}


@pytest.fixture
def layers():
    lines = (
        f"64,{n},4096,int8,10,{name}" for n, name in ((5120, "qkv"), (1024, "o"), (2048, "up"))
    )
    return write("model.csv", "M,N,K,dtype,calls,layer", *lines)


def test_today_is_each_rows_baseline(tune, layers):
    add_row(int8(64), us="100", baseline_us="150")
    add_row(int8(64, 1024), us="40", baseline_us="50")
    found = passes(tune, layers)[64]
    untuned_ms = typical_us(int8(64, 2048), MI300X) / 100
    assert found["today_ms"] == pytest.approx(1.5 + 0.5 + untuned_ms)
    assert found["tuned_ms"] == pytest.approx(1 + 0.4 + untuned_ms)
    assert found["saving"] == pytest.approx(0.6 / found["today_ms"])
    assert found["measured_share"] == pytest.approx(1.4 / found["tuned_ms"])
    assert found["roofline_ms"] == pytest.approx(
        sum(int8(64, n).roofline_us(MI300X) for n in (5120, 1024, 2048)) / 100
    )
    assert [(x["layer"], x["today_kernel"], x["basis"]) for x in found["layers"]] == [
        ("qkv", "default", "measured"),
        ("o", "default", "measured"),
        ("up", "default", "predicted"),
    ]


def test_a_time_from_another_size_or_card_is_marked_as_borrowed(tune, layers):
    add_row(int8(64), us="100", baseline_us="150", card="AMD Instinct MI325X")
    add_row(int8(64, 1024), us="40", baseline_us="50")
    other_card = by_layer(passes(tune, layers)[64])["qkv"]
    other_size = by_layer(passes(tune, f"{layers} --tokens 48")[48])["o"]
    assert other_card["basis"] == other_size["basis"] == "borrowed"
    assert 1 < other_card["tuned_ms"] < 6000 / 5300 and 0.3 < other_size["tuned_ms"] < 0.4
    assert other_size["today_ms"] / other_size["tuned_ms"] == pytest.approx(1.25)


def test_a_row_that_cannot_be_believed_saves_nothing(tune, layers):
    add_row(int8(64), us="0.001", baseline_us="150")
    found = passes(tune, layers)[64]
    assert (found["saving"], found["predicted_share"]) == (0, 1)


def test_a_shipped_row_gives_todays_time(tune):
    found = by_layer(passes(tune, f"deepseek-v3 --tp 8 --tokens 48 --aiter {aiter([48])}")[48])
    shipped = found["shared_gate_up"]
    assert shipped["shape"] == str(block(48))
    assert (shipped["today_kernel"], shipped["basis"]) == ("AITER", "borrowed")
    assert shipped["today_ms"] == shipped["tuned_ms"] == pytest.approx(58 * 9.5 / 1000)


def test_without_any_table_it_says_where_tuning_would_pay_and_what_it_leaves_out(tune):
    text = tune("estimate deepseek-v3 --tp 8 --target mi300x").stdout
    assert "in 100% of the time: experts" in text
    assert "Left out: attention, norms," in text
    assert all(each["saving"] == 0 for each in passes(tune, "deepseek-v3 --tp 8").values())


def test_a_pass_decodes_or_prefills_and_runs_on_one_gpu(tune):
    found = passes(tune, "deepseek-v3 --tp 8 --tokens 64,4096")
    assert {*by_layer(found[64])} - {*by_layer(found[4096])} == {"absorb_k", "absorb_v", "lm_head"}
    assert {*by_layer(found[4096])} - {*by_layer(found[64])} == {"kv_b"}
    assert "o_rank0" not in by_layer(passes(tune, "gpt-oss --tp 8 --tokens 64")[64])


def test_a_models_list_gives_the_models_estimate(tune):
    tune("shapes mixtral --tokens 48,64 -o list.csv")
    listed, direct = passes(tune, "list.csv"), passes(tune, "mixtral --tokens 48,64")
    assert {t: p["today_ms"] for t, p in listed.items()} == pytest.approx(
        {t: p["today_ms"] for t, p in direct.items()}
    )


def test_a_trace_gives_todays_time_on_its_own_gpu_only(tune):
    write_trace([*linear(0, 7, 10), *linear(100, 7, 30)])
    found = passes(tune, "trace.json")[7]
    assert (found["today_ms"], found["profiled_ms"], found["measured_share"]) == (0.04, 0.04, 1)
    write_trace(linear(0, 7, 10), cu_num=132)
    assert passes(tune, "trace.json")[7]["predicted_share"] == 1


def test_two_gpus_are_compared_each_with_its_own_tables(tune, layers):
    for n in (5120, 1024, 2048):
        add_row(int8(64, n), us="100")
        add_row(int8(64, n), us="50", device=CARDS["mi308x"])
    command = f"estimate {layers} --target mi300x --against mi308x"
    (row,) = document(tune(f"{command} --json"))["comparisons"][0]["rows"]
    assert row["speedup"] == pytest.approx(2)
    assert "MI308X tuned ms" in tune(command).stdout


def test_a_type_that_the_gpu_lacks_is_left_out_by_name(tune):
    assert (
        "qkv (whose type gfx942 lacks)"
        in tune("estimate llama-8b --dtype fp4 --target mi300x").stdout
    )
    command = "estimate llama-8b --dtype fp4 --tokens 4096 --target mi300x"
    assert "MI300X runs no shape" in refusal(tune(command))
