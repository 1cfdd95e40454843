import itertools
import random

from hypothesis import given
from hypothesis import strategies as st

from tuner.kernels.candidate import Candidate
from tuner.measure import runoff

A, B, C = (Candidate("any", name) for name in "abc")


def race(times, seed=0, noise=0.004, drift=0.0, outliers=0.0, reported=()):
    generator, clock = random.Random(seed), itertools.count()

    def sample(candidate):
        stall = 3 if generator.random() < outliers else 1
        return times[candidate] * generator.gauss(1, noise) * (1 + drift * next(clock)) * stall

    return runoff.run_off(list(times), sample, reported)


@given(st.permutations([(A, 10.0), (B, 10.4), (C, 12.0)]), st.integers(0, 999))
def test_winner_does_not_depend_on_order_drift_or_outliers(times, seed):
    assert runoff.choose(race(dict(times), seed, drift=0.005, outliers=0.04), None, None) == A


@given(st.integers(0, 999))
def test_gain_of_one_percent_does_not_replace_a_row(seed):
    assert runoff.choose(race({A: 9.9, B: 10.0}, seed), None, incumbent=B) == B


def test_clear_gain_replaces_a_row():
    assert runoff.choose(race({A: 9.5, B: 10.0}), None, incumbent=B) == A


def test_gain_within_the_noise_does_not_replace_a_row():
    kept = [runoff.choose(race({A: 10, B: 10}, seed, noise=0.1), None, B) for seed in range(200)]
    assert kept.count(B) >= 184


def test_default_wins_when_it_is_faster_or_ties():
    assert runoff.choose(race({A: 120, B: 100}), default=B, incumbent=None) == B
    assert runoff.choose(race({A: 99.7, B: 100}), default=B, incumbent=None) == B


def test_clear_loser_leaves_early_unless_it_is_reported():
    times = {A: 10, B: 10.05, C: 20}
    assert len(race(times, noise=0.05)[C]) < len(race(times, noise=0.05, reported=[C])[C])


def test_finalist_that_stops_working_cannot_win():
    answers = iter([1.0, 1.0, None])
    samples = runoff.run_off([A, B], lambda candidate: next(answers) if candidate == A else 9.0)
    assert list(samples) == [B]
