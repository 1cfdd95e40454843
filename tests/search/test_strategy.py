"""The search's quality, replayed on sweeps that were recorded on an H100."""

from pathlib import Path

import pytest

from benchmarks import replay
from tuner.backends.triton.gemm import TritonGemm
from tuner.kernels import cost
from tuner.kernels.space import Space


@pytest.fixture(scope="module")
def sweeps():
    return replay.read_landscape()


@pytest.fixture(scope="module")
def unfitted():
    family = TritonGemm()
    family.coefficients = cost.coefficients(Path("triton/model.json"))
    return family


def test_guided_search_reaches_99_percent_of_the_best_within_16_timings(sweeps):
    mean, worst, timed = replay.summary(replay.replay(sweeps))
    assert mean >= 0.99
    assert worst >= 0.95
    assert timed <= 16


def test_measurements_make_up_for_a_model_that_was_never_fitted(sweeps, unfitted):
    first_picks = [
        (
            min(times.values())
            / times[unfitted.rank(p, replay.DEVICE, Space(), 1).entries[0].candidate],
            1,
        )
        for p, times in sweeps.items()
    ]
    assert replay.summary(first_picks)[0] < 0.93
    assert replay.summary(replay.replay(sweeps, unfitted))[0] > 0.975


def test_a_neighbours_times_improve_the_first_pick(sweeps, unfitted):
    def first_pick(problem, past):
        search = replay.guided(unfitted, problem, past)
        return sweeps[problem][search.propose({})[0]]

    alone, taught = 1, 1
    for problem in sweeps:
        kin = {p: sweeps[p] for p in sweeps if p.series == problem.series and p != problem}
        alone, taught = alone * first_pick(problem, {}), taught * first_pick(problem, kin)
    assert taught < alone


def test_tuning_moe_stages_alone_comes_near_the_best_layer():
    mean, worst, timed = replay.summary(replay.replay_moe())
    assert mean >= 0.985
    assert worst >= 0.95
    assert timed <= 18
