import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.scheduler import busy_share
from tests.stand_in import Script, in_threads
from tuner.search.schedule import RACES_PER_GPU, Schedule


@pytest.mark.parametrize("gpus", [8, 64])
def test_simulated_gpus_stay_busy_on_races_of_very_different_lengths(gpus):
    chance = random.Random(gpus)
    races_s = {shape: chance.lognormvariate(0, 1) for shape in range(50)}
    assert 0.9 <= busy_share(races_s, gpus, 20 * gpus, search_s=0.5) <= 1


@given(st.integers(1, 4), st.integers(0, 20), st.randoms(use_true_random=False))
def test_each_shape_is_settled_once_whatever_befalls_the_gpus(gpus, shapes, chance):
    benches, settled, racing = in_threads(Script(cards=("mi300x",) * gpus)).benches(), [], []
    schedule = Schedule(benches, range(shapes), id, lambda shape, _: settled.append(shape))
    while True:
        racing += [(slot, job) for slot in schedule.slots if (job := schedule.take_now(slot))]
        assert all(slot.races <= RACES_PER_GPU for slot in schedule.slots)
        if not racing:
            break
        slot, job = racing.pop(chance.randrange(len(racing)))
        fate = chance.choice(["won", "won", "won", "crashed", "crashed", "lost"])
        if fate == "lost":
            schedule.drop(slot, "lost")
        if slot.upsets or (fate == "crashed" and schedule.grants_second_opinion(slot, job)):
            schedule.put_back(slot, job)
        else:
            schedule.finish(slot, job, has_winner=fate == "won")
            settled.append(job.problem)
    assert sorted(settled) == list(range(shapes))
