"""Runs the run-off, which times the finalists of a search in turns and chooses the winner.

In each round, every finalist is timed once. A GPU's clock drifts under load, so only samples from
the same round are compared. One kernel's lead over another is the median, over the rounds, of
log(the other's time / its time), so a lead of 0.02 means about 2% faster.
"""

import math
import statistics
from collections.abc import Callable, Collection, Mapping, Sequence

from tuner.kernels.candidate import Candidate

Samples = Mapping[Candidate, Sequence[float]]

MIN_ROUNDS = 5
MAX_ROUNDS = 21
# A lead counts as real once it is this many standard errors wide.
STANDARD_ERRORS = 3
# Kernels whose times differ by less than this share are tied.
TIE = 0.01
# A challenger must be this much faster to replace a table's row. Two runs lay out memory
# differently, which moves a time by more than the noise within one run.
REPLACEMENT_GAIN = 0.03
# For normal noise, this factor turns a median absolute deviation into a standard deviation.
_MAD_TO_SD = 1.4826
# The standard error of a median is this many times that of a mean.
_MEDIAN_ERROR = 1.2533


def run_off(
    finalists: Sequence[Candidate],
    sample: Callable[[Candidate], float | None],
    reported: Collection[Candidate] = (),
) -> dict[Candidate, list[float]]:
    """Times the finalists in interleaved rounds, and returns each one's samples in microseconds.

    `sample` times one finalist once. If it returns None, that finalist has failed and is left out
    of the result. A finalist stops early once it is clearly slower than the best or tied with it.
    The finalists in `reported` keep running, because their times are shown beside the winner's.
    """
    samples: dict[Candidate, list[float]] = {candidate: [] for candidate in finalists}
    running = list(finalists)
    for round_number in range(1, MAX_ROUNDS + 1):
        # Every second round runs backwards, so that a drifting clock favours no finalist.
        order = list(running)
        if round_number % 2 == 0:
            order.reverse()
        for candidate in order:
            time_us = sample(candidate)
            if time_us is None:
                running.remove(candidate)
                del samples[candidate]
            else:
                samples[candidate].append(time_us)
        if round_number >= MIN_ROUNDS and running:
            best = fastest(samples)
            undecided = [c for c in running if not _is_settled(samples[best], samples[c])]
            if not undecided:
                break
            running = [c for c in running if c == best or c in undecided or c in reported]
    return samples


def fastest(samples: Samples) -> Candidate:
    """Returns the fastest finalist.

    Suppose that A stopped after 5 rounds, and the clock then slowed down while B ran on. A's median
    time would look too good. So each finalist is compared with the one that has the most samples,
    and only over the rounds in which both ran.
    """
    longest = max(samples.values(), key=len)

    def slowdown(candidate: Candidate) -> float:
        lead, _ = _lead(longest, samples[candidate])
        return lead

    return min(samples, key=slowdown)


def beats(challenger: Sequence[float], holder: Sequence[float], min_gain: float) -> bool:
    """Returns whether `challenger` is faster than `holder` by over `min_gain`, and beyond noise."""
    lead, error = _lead(challenger, holder)
    return lead > max(math.log1p(min_gain), STANDARD_ERRORS * error)


def choose(samples: Samples, default: Candidate | None, incumbent: Candidate | None) -> Candidate:
    """Returns the winner of the run-off.

    The winner is the fastest finalist, with two exceptions. `default`, the kernel that runs without
    tuning, wins a tie. `incumbent`, the kernel of the table's present row, stays unless it loses by
    over `REPLACEMENT_GAIN`.
    """
    winner = fastest(samples)
    for holder, min_gain in ((default, TIE), (incumbent, REPLACEMENT_GAIN)):
        if holder and holder in samples and not beats(samples[winner], samples[holder], min_gain):
            winner = holder
    return winner


def noise(samples: Sequence[float]) -> float:
    """Returns the relative standard deviation of the samples, in a way that ignores outliers."""
    return _spread([math.log(sample) for sample in samples])


def _is_settled(best: Sequence[float], other: Sequence[float]) -> bool:
    """Returns whether the samples suffice to call `other` either slower than `best` or tied."""
    lead, error = _lead(best, other)
    return STANDARD_ERRORS * error <= max(lead, TIE)


def _lead(first: Sequence[float], second: Sequence[float]) -> tuple[float, float]:
    """Returns the lead of `first` over `second` in their shared rounds, and its standard error."""
    shared_rounds = zip(first, second, strict=False)
    log_ratios = [math.log(second_us / first_us) for first_us, second_us in shared_rounds]
    error = _MEDIAN_ERROR * _spread(log_ratios) / math.sqrt(len(log_ratios))
    # A small sample often understates the noise, so the error is widened when rounds are few.
    return statistics.median(log_ratios), error * (1 + 4 / len(log_ratios))


def _spread(values: Sequence[float]) -> float:
    """Estimates the standard deviation from the median absolute deviation."""
    middle = statistics.median(values)
    return _MAD_TO_SD * statistics.median(abs(value - middle) for value in values)
