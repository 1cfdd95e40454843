"""`tune fit` on made-up tables, whose winners follow a rule that the prior does not know."""

import dataclasses
import itertools
import json

import numpy as np
import pytest

from tuner.backends.ck.gemm_block import BlockGemm
from tuner.devices import DEFAULT_TARGET
from tuner.errors import TuneError
from tuner.fit import refit, solve
from tuner.fit.data import Dataset, MeasuredShape, challenge_group, measured_shapes, ranking_groups
from tuner.kernels import cost
from tuner.kernels.candidate import Candidate
from tuner.kernels.space import Space
from tuner.ops.gemm import Gemm
from tuner.paths import INSTANCES
from tuner.tabletools.sources import read_sources

PREFIX = "a8w8_blockscale_1x128x128_"
SHORT = PREFIX + "256x16x64x256_16x16_16x16_1x1_16x16x1_16x16x1_1x16x1x16_4_1x1_intrawave_v1"
SQUARE = PREFIX + "256x64x64x128_16x16_32x32_1x1_8x32x1_8x32x1_1x32x1x8_8_1x1_intrawave_v1"
LARGE = PREFIX + "256x128x128x128_16x16_32x32_2x2_8x32x1_8x32x1_1x32x1x8_8_1x1_intrawave_v3"
KERNELS = (SHORT, SQUARE, LARGE)
PRIOR = cost.read_coefficients(INSTANCES / "ck/prior.json")
FAMILY = BlockGemm()


def gemm(M, N=4096, K=4096):
    return Gemm(M=M, N=N, K=K, dtype="fp8", scale="block")


def winner(problem):
    return SQUARE if problem.M > 64 else SHORT


def time_us(problem):
    """Half as slow again as the prior expects."""
    candidate = Candidate("ck", winner(problem))
    (entry,) = FAMILY.with_model(PRIOR).describe(problem, DEFAULT_TARGET, [candidate])
    return 1.5 * entry.estimate_us


SHAPES = [gemm(*s) for s in itertools.product((1, 16, 1024, 8192), (2048, 8192), (1024, 8192))]


@pytest.fixture(autouse=True)
def _few_challenges(monkeypatch):
    monkeypatch.setattr(refit, "CHALLENGED_SHAPES", 3)


@pytest.fixture
def files(tmp_path):
    lines = [f"304,{p.M},{p.N},{p.K},0,0,{time_us(p):.2f},{winner(p)}" for p in SHAPES]
    table, listed = tmp_path / "a8w8_blockscale_tuned_gemm.csv", tmp_path / "list.csv"
    table.write_text("\n".join(["cu_num,M,N,K,kernelId,splitK,us,kernelName", *lines]))
    listed.write_text("\n".join(["kernelName", *KERNELS]))
    return table, listed


def leader(family, problem):
    return family.rank(problem, DEFAULT_TARGET, Space(kernels=KERNELS), 1).entries[0]


@pytest.mark.parametrize("units", [0, 2])
def test_a_fit_ranks_and_times_new_shapes_like_its_table(units, tune, files, tmp_path, monkeypatch):
    monkeypatch.setattr(refit, "MIN_SHAPES_FOR_HIDDEN_LAYER", 0)
    monkeypatch.setattr(refit, "HIDDEN_UNITS", units)
    monkeypatch.setattr(solve, "CORRECTION_L2", 0.1 if units else solve.CORRECTION_L2)
    table, listed = files
    assert leader(FAMILY.with_model(PRIOR), gemm(4096)).candidate.kernel == LARGE
    result = tune("fit --json", table, "--space", listed, "-o", tmp_path / "model")
    assert [(one["family"], one["shapes"]) for one in json.loads(result.stdout)] == [
        (FAMILY.title, len(SHAPES))
    ]

    monkeypatch.setenv("TUNE_MODEL", str(tmp_path / "model"))
    fitted = BlockGemm()
    for problem in (gemm(8), gemm(4096)):
        best = leader(fitted, problem)
        assert best.candidate.kernel == winner(problem)
        assert best.estimate_us == pytest.approx(time_us(problem), rel=0.25)
    assert bool(fitted.coefficients.hidden_weights) == bool(units)
    assert set(fitted.coefficients.proven) == {SHORT, SQUARE}
    assert not fitted.coefficients.knows_splits
    assert fitted.coefficients.split_us == PRIOR.split_us
    assert fitted.coefficients.weights["v5"] == PRIOR.weights["v5"]


def test_choices_without_times_teach_the_order_and_leave_the_times(tune, tmp_path, monkeypatch):
    lines = [f"{p.M},{p.N},{p.K},block,{winner(p)}" for p in SHAPES]
    (tmp_path / "choices.csv").write_text("\n".join(["M,N,K,scale,kernelName", *lines]))
    one = SHAPES[0]
    (tmp_path / "a8w8_blockscale_tuned_gemm.csv").write_text(
        "cu_num,M,N,K,kernelId,splitK,us,kernelName\n"
        f"304,{one.M},{one.N},{one.K},0,0,{time_us(one):.2f},{winner(one)}"
    )
    result = tune("fit a8w8_blockscale_tuned_gemm.csv --choices choices.csv -o model")
    assert result.exit_code == 0, result.output
    monkeypatch.setenv("TUNE_MODEL", "model")
    best = BlockGemm().rank(gemm(4096), DEFAULT_TARGET, Space(), 1).entries[0]
    assert best.candidate.kernel == SQUARE
    assert best.estimate_us == pytest.approx(time_us(gemm(4096)), rel=0.5)


def test_a_choice_of_an_unknown_kernel_is_named_with_its_line(tune, files, tmp_path):
    (tmp_path / "choices.csv").write_text(f"M,N,K,kernelName\n16,4096,4096,{SHORT}\n")
    result = tune("fit --choices choices.csv -o model", files[0])
    assert (result.exit_code, "choices.csv:2" in result.stderr) == (2, True)


def test_a_moe_row_gives_its_ck_stages_with_their_own_times(tmp_path):
    second = (
        "moe_ck2stages_gemm2_256x32x64x256_1x4_MulABScaleExpertWeight_v1_Nswizzle0_Quant2_"
        "MulRoutedWeight1_F8_F8_B16"
    )
    (tmp_path / "tuned_fmoe.csv").write_text(
        "cu_num,token,model_dim,inter_dim,expert,topk,act_type,dtype,q_dtype_a,q_dtype_w,q_type,"
        "use_g1u1,doweight_stage1,block_m,ksplit,us1,kernelName1,us2,kernelName2,us,run_1stage\n"
        "304,4,2048,1024,8,2,ActivationType.Silu,torch.bfloat16,torch.float8_e4m3fnuz,"
        f"torch.float8_e4m3fnuz,QuantType.per_Token,1,0,32,0,20,_ZN5aiter4fmoeE,15,{second},35,0"
    )
    (shape,) = measured_shapes(read_sources([tmp_path / "tuned_fmoe.csv"]).rows())
    assert (shape.problem.stage, shape.times_us) == (2, {Candidate("ck", second): 15})


def test_a_model_file_of_the_first_release_opens(tmp_path):
    stored = dataclasses.asdict(FAMILY.coefficients)
    del stored["proven"]
    older = {"weights": "traits", "hidden_weights": "units", "output_weights": "unit_weights"}
    (tmp_path / "old.json").write_text(json.dumps({older.get(k, k): v for k, v in stored.items()}))
    opened = cost.read_coefficients(tmp_path / "old.json")
    assert opened == dataclasses.replace(FAMILY.coefficients, proven=())


def test_too_few_rows_are_refused_and_nothing_is_written(tune, files, tmp_path):
    table, _ = files
    table.write_text("\n".join(table.read_text().splitlines()[:5]))
    result = tune("fit", table, "-o", tmp_path / "model")
    assert (result.exit_code, "10 measured shapes" in result.stderr) == (2, True)
    assert not (tmp_path / "model").exists()


def test_a_space_of_axes_is_no_list_of_rivals(tune, files, tmp_path):
    (tmp_path / "axes.json").write_text('{"block_m": [16]}')
    result = tune("fit", files[0], "--space", tmp_path / "axes.json", "-o", tmp_path / "model")
    assert (result.exit_code, "kernelName" in result.stderr) == (2, True)


@pytest.mark.parametrize(
    "text",
    [
        "{",
        "[]",
        '{"launch_us": 1}',
        json.dumps(dataclasses.asdict(PRIOR) | {"hidden_weights": {"one": [1]}}),
        json.dumps(dataclasses.asdict(PRIOR) | {"proven": SHORT}),
    ],
)
def test_a_damaged_model_is_named(text, tmp_path, monkeypatch):
    file = tmp_path / FAMILY.model_file
    file.parent.mkdir()
    file.write_text(text)
    monkeypatch.setenv("TUNE_MODEL", str(tmp_path))
    with pytest.raises(TuneError, match=r"gemm_block\.model\.json is not a cost model"):
        cost.coefficients(FAMILY.model_file)


def test_a_missing_model_folder_is_not_passed_over(monkeypatch):
    monkeypatch.setenv("TUNE_MODEL", "nowhere")
    with pytest.raises(TuneError, match="TUNE_MODEL is nowhere"):
        cost.coefficients(FAMILY.model_file)


def test_the_gradient_of_the_loss_is_right_for_winners_sweeps_and_untried_kernels():
    sweep = {Candidate("ck", name): 20.0 + place for place, name in enumerate(KERNELS)}
    lone = MeasuredShape(FAMILY, gemm(16), DEFAULT_TARGET, {Candidate("ck", SHORT): 12.0})
    groups = ranking_groups(
        [lone, MeasuredShape(FAMILY, gemm(256), DEFAULT_TARGET, sweep)], KERNELS
    )
    chosen = ranking_groups([dataclasses.replace(lone, is_timed=False)], ())
    data = Dataset([*groups, *chosen, challenge_group(lone, PRIOR)])
    loss, point = solve.Loss(data), np.random.default_rng(0).normal(2.8, 0.1, len(data.log_times))
    steps = 1e-6 * np.eye(len(point))
    gradients = [(loss(point + step)[0] - loss(point - step)[0]) / 2e-6 for step in steps]
    assert loss(point)[1] == pytest.approx(gradients, abs=1e-4)
