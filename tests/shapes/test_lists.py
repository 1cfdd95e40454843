from pathlib import Path

import pytest

from tests.shapes.support import add_row, block, document, refusal, write
from tuner.errors import TuneError
from tuner.ops import OPS
from tuner.ops.gemm import Gemm
from tuner.ops.moe import Moe
from tuner.ops.norm import Norm
from tuner.shapes.lists import from_flags
from tuner.shapes.shape import Options
from tuner.shapes.sources import load_shapes

AITER_TABLES = Path(__file__).parents[3] / "shared/data/aiter-tables"


def problems(path, **options):
    return [shape.problem for shape in load_shapes([path], Options(**options))]


def test_a_list_of_several_ops_reads_back_with_its_calls(tune):
    assert tune(f"shapes mixtral --tp 8 --ops {','.join(OPS)} -o list.csv").exit_code == 0
    derived = load_shapes(["mixtral"], Options(tp=8, ops=tuple(OPS)))
    assert load_shapes(["list.csv", "./list.csv"], Options()) == derived
    assert {type(p) for p in from_flags(Moe, {}, Path("list.csv"))} == {Moe}


def test_each_line_shows_its_op_by_the_cells_it_fills():
    header = "M,N,K,tokens,model_dim,inter_dim,experts,topk,dtype"
    path = write("list.csv", header, "1,64,128,,,,,,fp8", ",,,4,256,128,8,2,bf16")
    assert [problem.op for problem in problems(path)] == ["gemm", "moe"]


@pytest.mark.parametrize("name", ["list.csv", "list.txt"])
def test_a_list_as_a_spreadsheet_saves_it_reads_like_a_clean_one(name):
    path = write(
        name, "\ufeffMy shapes", "", "m; n; k; Batch; DType\r", '"1,024";64;128;4;FP8\r', ";;;;"
    )
    assert problems(path) == [Gemm(M=1024, N=64, K=128, B=4, dtype="fp8")]


@pytest.mark.parametrize(
    ("name", "family"),
    [
        ("a8w8_untuned_gemm.csv", {"dtype": "int8"}),
        ("a8w8_blockscale_untuned_gemm_x.csv", {"dtype": "fp8", "scale": "block"}),
        ("x_a8w8_bpreshuffle_untuned_gemm.csv", {"dtype": "fp8", "preshuffle": True}),
        ("a4w4_blockscale_untuned_gemm.csv", {"dtype": "fp4", "preshuffle": True}),
    ],
)
def test_aiters_lists_take_their_family_from_the_file_name(name, family):
    assert problems(write(name, "M,N,K", "48, 64, 128")) == [Gemm(M=48, N=64, K=128, **family)]


def test_flags_fill_in_what_a_list_lacks_and_may_not_contradict_it(tune):
    rowwise = write("a8w8_untuned_gemm.csv", "M,N,K", "1,64,128")
    filled = from_flags(Gemm, {"dtype": "fp8", "bias": "1"}, rowwise)
    assert filled == [Gemm(M=1, N=64, K=128, dtype="fp8", bias=True)]
    assert "untuned_gemm.csv:2: scale is 'rowwise'" in refusal(
        tune("shapes --scale block", rowwise)
    )
    assert "give it with --dtype" in refusal(tune("shapes", rowwise.rename("plain.csv")))


def test_a_gemm_list_without_k_is_not_taken_for_norms(tune):
    path = write("list.csv", "M,N,dtype", "1,64,bf16")
    assert "add a column 'op'" in refusal(tune("shapes", path))
    assert from_flags(Gemm, {"K": "128"}, path) == [Gemm(M=1, N=64, K=128, dtype="bf16")]
    assert from_flags(Norm, {}, path) == [Norm(M=1, N=64, dtype="bf16")]


def test_token_counts_turn_a_list_of_weights_into_shapes():
    found = problems(write("weights.csv", "N,K", "64,128"), tokens=(1, 48), dtype="fp8")
    assert [(p.op, p.size) for p in found] == [("gemm", 1), ("gemm", 48)]


@pytest.mark.parametrize("source", ["results", "results/gfx942_cu304/gemm.csv"])
def test_tables_serve_as_lists(source):
    add_row(block(48))
    assert problems(source) == [block(48)]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("gemm,1,64,,fp8", "K is missing"),
        ("conv,1,1,1,fp8", "op is 'conv'"),
        ("gemm,0,1,1,fp8", "M is '0'"),
    ],
)
def test_a_bad_line_is_named(line, message):
    with pytest.raises(TuneError, match=f"list.csv:2: {message}"):
        problems(write("list.csv", "op,M,N,K,dtype", line))


def test_only_a_list_of_our_own_is_overwritten_by_its_output(tune):
    mine = write("mine.csv", "M,N,K,dtype,note", "3,64,128,fp8,keep")
    assert "would be overwritten" in refusal(tune("shapes mine.csv -o ./mine.csv"))
    assert "keep" in mine.read_text()
    tune("shapes llama-8b --tokens 1 -o all.csv")
    assert len(document(tune("shapes all.csv mine.csv -o all.csv --json"))) == 6


@pytest.mark.skipif(not AITER_TABLES.is_dir(), reason="needs AITER's tables")
def test_aiters_own_lists_all_load():
    lists = [p for p in AITER_TABLES.rglob("*untuned*.csv") if len(p.read_text().split()) > 1]
    assert len(lists) > 50
    for path in lists:
        if any(part in path.name for part in ("chunk_gdn", "fhmoe", "grouped_fmoe")):
            with pytest.raises(TuneError, match="which tune does not tune"):
                problems(path)
            continue
        has_family = path.name not in ("llama405B_untuned_gemm.csv", "qwen32B_untuned_gemm.csv")
        lines = {"".join(line.split()) for line in path.read_text().splitlines()[1:]} - {""}
        found = problems(path, dtype="" if has_family else "fp8")
        assert len(lines) / 2 <= len(found) <= len(lines), path  # two fp8 encodings are one here


def test_run_takes_every_op_and_names_what_it_leaves_out(tune):
    header = "op,M,N,K,tokens,model_dim,inter_dim,experts,topk,dtype"
    lines = ["gemm,16,256,512,,,,,,bf16", "moe,,,,96,256,128,8,2,bf16", "gemm,1,64,128,,,,,,fp4"]
    result = tune("run --target mi300x --list 1", write("list.csv", header, *lines))
    assert result.exit_code == 1
    assert "gfx942 has no fp4" in result.stderr
    assert "to its bucket, moe tokens=128" in result.stderr
    assert len(result.stdout.splitlines()) == 3
