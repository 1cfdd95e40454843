import heapq
import itertools
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tuner.search.scheduler import GpuState, Scheduler
from tuner.search.settings import DEFAULTS

# A race takes the GPU for its opening batch, its later batches and its run-off.
TURNS = 5


def busy_share(races_s, gpus, search_s):
    """Each turn of a race is a step of search and then time on the GPU, on a simulated clock."""
    states = [GpuState(str(number)) for number in range(gpus)]
    scheduler = Scheduler(states, range(len(races_s)), print, print)
    free_at, events, order, now = dict.fromkeys(states, 0), [], itertools.count(), 0

    def advance(gpu, shape, step):
        end = now + search_s / TURNS
        if step % 2:
            end = free_at[gpu] = max(now, free_at[gpu]) + races_s[shape] / TURNS
        heapq.heappush(events, (end, next(order), gpu, shape, step + 1))

    while not scheduler.is_done:
        for gpu, shape in scheduler.deal():
            advance(gpu, shape, 0)
        now, _, gpu, shape, step = heapq.heappop(events)
        if step < 2 * TURNS:
            advance(gpu, shape, step)
        else:
            scheduler.finish(gpu, shape, has_winner=True)
    return sum(races_s) / gpus / now


@pytest.mark.parametrize("gpus", [8, 64])
def test_simulated_gpus_stay_busy_on_races_of_very_different_lengths(gpus):
    chance = random.Random(gpus)
    lengths = itertools.cycle([chance.lognormvariate(0, 1) for _ in range(50)])
    races_s = sorted(itertools.islice(lengths, 20 * gpus), reverse=True)  # as a night orders them
    assert 0.9 <= busy_share(races_s, gpus, search_s=0.5) <= 1


@given(st.integers(1, 4), st.integers(0, 20), st.randoms(use_true_random=False))
def test_each_shape_is_settled_once_whatever_befalls_the_gpus(count, shapes, chance):
    gpus, settled = [GpuState(str(number)) for number in range(count)], []
    scheduler = Scheduler(gpus, range(shapes), id, lambda shape, _: settled.append(shape))
    while not scheduler.is_done:
        list(scheduler.deal())
        assert all(len(gpu.racing) <= DEFAULTS.races_per_gpu for gpu in gpus)
        gpu, shape = chance.choice([(gpu, shape) for gpu in gpus for shape in gpu.racing])
        fate = chance.choice(["won", "won", "won", "crashed", "crashed", "lost"])
        if fate == "lost":
            scheduler.drop(gpu, "lost")
        elif fate == "crashed" and scheduler.should_retry_elsewhere(gpu, shape):
            scheduler.put_back(gpu, shape)
        else:
            scheduler.finish(gpu, shape, has_winner=fate == "won")
            settled.append(shape)
    assert sorted(settled) == list(range(shapes))
