"""Chooses among finalists. Clocks drift, so only samples from the same round are compared."""

import math
import statistics
from collections.abc import Callable, Collection, Mapping, Sequence

from tuner.kernels.candidate import Candidate

Samples = Mapping[Candidate, Sequence[float]]

MIN_ROUNDS = 5
MAX_ROUNDS = 21
STANDARD_ERRORS = 3
TIE = 0.01
# Two runs lay out memory differently, which moves a time by more than the noise within one.
REPLACEMENT_GAIN = 0.03
# The standard deviation for each median absolute deviation, and a median's extra error.
_MAD_TO_SD = 1.4826
_MEDIAN_ERROR = 1.2533


def run_off(
    finalists: Sequence[Candidate],
    sample: Callable[[Candidate], float | None],
    reported: Collection[Candidate] = (),
) -> dict[Candidate, list[float]]:
    """Fresh interleaved samples of each finalist that keeps working.

    Clear losers leave early, unless their time is to be `reported` beside the winner's.
    """
    samples: dict[Candidate, list[float]] = {candidate: [] for candidate in finalists}
    running = list(finalists)
    for done in range(1, MAX_ROUNDS + 1):
        for candidate in running[:: 1 if done % 2 else -1]:
            if (time_us := sample(candidate)) is None:
                running.remove(candidate)
                del samples[candidate]
            else:
                samples[candidate].append(time_us)
        if done >= MIN_ROUNDS and running:
            best = fastest(samples)
            open_questions = [c for c in running if not _is_settled(samples[best], samples[c])]
            if not open_questions:
                break
            running = [c for c in running if c == best or c in open_questions or c in reported]
    return samples


def fastest(samples: Samples) -> Candidate:
    """Measured against the longest series, so that leaving early is no advantage."""
    yardstick = max(samples.values(), key=len)
    return min(samples, key=lambda candidate: _lead(yardstick, samples[candidate])[0])


def beats(challenger: Sequence[float], holder: Sequence[float], min_gain: float) -> bool:
    lead, error = _lead(challenger, holder)
    return lead > max(math.log1p(min_gain), STANDARD_ERRORS * error)


def choose(samples: Samples, default: Candidate | None, incumbent: Candidate | None) -> Candidate:
    """The fastest, unless it only ties with the default or barely beats the table's row."""
    winner = fastest(samples)
    for holder, min_gain in ((default, TIE), (incumbent, REPLACEMENT_GAIN)):
        if holder and holder in samples and not beats(samples[winner], samples[holder], min_gain):
            winner = holder
    return winner


def noise(samples: Sequence[float]) -> float:
    """The relative standard deviation, robust to outliers."""
    return _spread([math.log(sample) for sample in samples])


def _is_settled(best: Sequence[float], other: Sequence[float]) -> bool:
    lead, error = _lead(best, other)
    return STANDARD_ERRORS * error <= max(lead, TIE)


def _lead(first: Sequence[float], second: Sequence[float]) -> tuple[float, float]:
    """By how much `first` is faster, as a logarithm, and the standard error of that."""
    ratios = [math.log(b / a) for a, b in zip(first, second, strict=False)]
    error = _MEDIAN_ERROR * _spread(ratios) / math.sqrt(len(ratios))
    # A few samples often look tighter than they are.
    return statistics.median(ratios), error * (1 + 4 / len(ratios))


def _spread(values: Sequence[float]) -> float:
    middle = statistics.median(values)
    return _MAD_TO_SD * statistics.median(abs(value - middle) for value in values)
