import random

import pytest

from benchmarks.scheduler import busy_share


@pytest.mark.parametrize("gpus", [8, 64])
def test_simulated_gpus_stay_busy_on_races_of_very_different_lengths(gpus):
    chance = random.Random(gpus)
    races_s = {shape: chance.lognormvariate(0, 1) for shape in range(50)}
    assert 0.9 <= busy_share(races_s, gpus, 20 * gpus, search_s=0.5) <= 1
