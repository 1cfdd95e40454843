import pytest

from tests.backends.ck.gemm_families import assert_holds_aiters_list, assert_right, best
from tests.tables.access import FOR_AITER
from tests.tables.samples import write
from tuner.aiter.consumer import can_build
from tuner.backends.ck import releases, toolchain
from tuner.backends.ck.gemm_block import DATA_RACE, BlockGemm, PreshuffledBlockGemm
from tuner.devices import DEFAULT_TARGET
from tuner.errors import TuneError
from tuner.kernels import registry
from tuner.kernels.candidate import Candidate
from tuner.kernels.space import Space
from tuner.ops.gemm import Gemm

PLAIN, PRESHUFFLED = BlockGemm(), PreshuffledBlockGemm()
SMALL = "a8w8_blockscale_1x128x128_64x16x16x128_16x16_16x16_1x1_8x8x1_8x8x1_1x16x1x4_4_1x1"
SHUFFLED = (
    "a8w8_blockscale_bpreshuffle_1x128x128_64x{}x16x128_16x16_16x16_8x8x1_8x8x1_1x16x1x4_4_1x1"
)


def gemm(**shape):
    return Gemm(**{"M": 21, "N": 144, "K": 640, "dtype": "fp8", "scale": "block"} | shape)


def case(kernel, pipeline, **shape):
    return gemm(**shape), Candidate("ck", f"{kernel}_intrawave_v{pipeline}")


CASES = {
    "ragged N with bias": case(SMALL, 3, N=140, bias=True),
    "padded rows of weights": case(SMALL, 3, row_pad=256),
    "int8": case(SMALL, 1, dtype="int8"),
    "preshuffled": case(SHUFFLED.format(16), 1, preshuffle=True, bias=True),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_kernel_matches_the_reference(built, name):
    assert_right(built[CASES[name]])


def test_spaces_hold_all_of_aiters_kernels_and_ten_times_more():
    assert_holds_aiters_list(PLAIN, gemm(), "a8w8_blockscale")
    assert_holds_aiters_list(PRESHUFFLED, gemm(preshuffle=True), "a8w8_blockscale_bpreshuffle")


def test_a_split_is_valid_in_whole_scale_blocks_and_without_preshuffled_weights():
    def why_invalid(problem, candidate, split_k):
        return registry.why_invalid(problem, DEFAULT_TARGET, candidate._replace(split_k=split_k))

    assert why_invalid(*case(SMALL, 1, K=1024), 2) is None
    assert "scale blocks" in why_invalid(*case(SMALL, 1, K=1024), 3)
    assert "split_k" in why_invalid(*case(SHUFFLED.format(16), 1, K=1024, preshuffle=True), 2)


@pytest.mark.parametrize(
    ("shape", "reason"),
    [
        ({"K": 200}, "pad it to 256"),
        ({"dtype": "int8", "preshuffle": True}, "do not compile for int8"),
        ({"N": 140, "preshuffle": True}, "tiles of 16 x 32"),
    ],
)
def test_what_cannot_run_is_refused_with_the_reason(shape, reason):
    with pytest.raises(TuneError, match=reason):
        gemm(**shape).require_fit(DEFAULT_TARGET)


def test_only_what_aiter_can_run_is_exportable():
    assert best(PLAIN, gemm(), consumer_rule=FOR_AITER.consumer_rule)
    assert not best(PLAIN, gemm(bias=True), consumer_rule=FOR_AITER.consumer_rule)
    assert not best(PLAIN, gemm(dtype="int8"), consumer_rule=FOR_AITER.consumer_rule)
    ragged = gemm(N=16 * 9, preshuffle=True)
    exported = best(PRESHUFFLED, ragged, consumer_rule=FOR_AITER.consumer_rule)
    assert {PRESHUFFLED.parameters(ragged, candidate).block_n for candidate in exported} == {16}


def test_one_build_serves_every_row_count():
    problem, candidate = CASES["preshuffled"]
    first, second = (
        PRESHUFFLED.recipes(problem.resized(M), DEFAULT_TARGET, candidate) for M in (1, 4096)
    )
    assert first == second


RACING = (
    "a8w8_blockscale_bpreshuffle_1x128x128_256x64x64x128_16x16_16x16_8x32x1_8x32x1_1x32x1x8_8_2x1"
    "_intrawave_v3"
)


def test_no_kernel_with_the_race_is_offered_or_dispatched():
    problem = gemm(M=4096, N=4096, K=7168, preshuffle=True)
    offered = PRESHUFFLED.rank(problem, DEFAULT_TARGET, Space(), None).entries
    kernels = [PRESHUFFLED.parameters(problem, entry.candidate) for entry in offered]
    assert {k.threads for k in kernels if k.pipeline == 3} == {64}
    assert registry.why_invalid(problem, DEFAULT_TARGET, Candidate("ck", RACING)) == DATA_RACE


def test_check_names_a_row_of_aiters_with_the_race(tune):
    shape = {"gfx": "gfx942", "cu_num": 304, "M": 128, "N": 128, "K": 1024}
    kernel = {"libtype": "ck", "kernelId": 0, "splitK": 0, "us": 9, "kernelName": RACING}
    path = write("a8w8_blockscale_bpreshuffle_tuned_gemm.csv", shape | kernel)
    result = tune("check", path)
    assert result.exit_code == 1
    assert f"{path}:2" in result.stdout
    assert DATA_RACE in result.stdout


@pytest.mark.parametrize(("barriers", "objection"), [(1, DATA_RACE), (2, None)])
def test_only_a_ck_with_both_barriers_in_place_may_run_pipeline_v3(
    tmp_path, monkeypatch, barriers, objection
):
    change, problem = releases.BLOCK_PRESHUFFLE_BARRIER, gemm(N=128, K=1024, preshuffle=True)
    (tmp_path / change.header).parent.mkdir(parents=True)
    (tmp_path / change.header).write_text(f"if constexpr({change.text} sync();\n" * barriers)
    monkeypatch.setattr(toolchain, "find_ck", lambda: (tmp_path,))
    candidate = Candidate("ck", RACING)
    assert registry.why_invalid(problem, DEFAULT_TARGET, candidate) == objection
    assert not can_build(PRESHUFFLED, problem, candidate), "AITER's own CK is not mended"
