"""A simulation of 8 and 64 GPUs under the real scheduler: python -m benchmarks.scheduler

No GPU runs. The real search first races the shapes of the recorded H100 sweeps, which gives each
race's GPU time. Those times then stand in for the GPUs. Every kernel counts as compiled.
Run it with OPENBLAS_NUM_THREADS=1, as `tune` runs.
"""

import heapq
import itertools
import math
import os
import tempfile
import time
from collections import Counter
from pathlib import Path

from benchmarks.replay import read_landscape
from tests.stand_in import Notes, Script, ScriptedBench, ThreadExecutor
from tuner.measure.trial import Status, Verdict
from tuner.search import run
from tuner.search.request import Request
from tuner.search.schedule import Schedule

# Assumed, for a check and the capture of its graph.
CHECK_S = 0.005
# As the bench times: a read that empties the cache, then launches that fill a sample.
FLUSH_US, SAMPLE_US = 90, 400
# A race takes the GPU for its opening batch, its later batches and its run-off.
TURNS = 5


class RecordedBench(ScriptedBench):
    """Answers at once from the sweeps, and adds up what a GPU would have spent."""

    def __init__(self, sweeps):
        super().__init__(Script(cards=("h100",)), 0)
        self._sweeps = sweeps
        self.busy_s = Counter()

    def check(self, trial):
        if trial.problem not in self._sweeps:  # the winner's check at an unaligned size
            return Verdict(Status.PASSED, error=0)
        self.busy_s[trial.problem] += CHECK_S
        is_recorded = trial.candidate in self._sweeps[trial.problem]
        return Verdict(Status.PASSED if is_recorded else Status.REFUSED, error=0)

    def sample(self, trial, count):
        time_us = self._sweeps[trial.problem][trial.candidate]
        sample_us = FLUSH_US + math.ceil(SAMPLE_US / time_us) * time_us
        self.busy_s[trial.problem] += count * sample_us / 1e6
        return Verdict(Status.PASSED, samples_us=(time_us,) * count)


def record_races():
    """Each shape's GPU seconds, and the driver's CPU seconds for all of them."""
    sweeps = read_landscape()
    with tempfile.TemporaryDirectory() as folder:
        os.environ["TUNE_CACHE"] = f"{folder}/cache"
        bench, started_s = RecordedBench(sweeps), time.process_time()
        request = Request(list(sweeps), Path(folder, "results"), backends=("triton",))
        run.tune(request, ThreadExecutor([bench]), Notes())
        return bench.busy_s, time.process_time() - started_s


def busy_share(races_s, gpus, shapes, search_s, *, one_driver=False):
    """Each turn of a race is a step of search and then time on the GPU, on a simulated clock."""
    repeated = itertools.islice(itertools.cycle(races_s), shapes)
    problems = sorted(repeated, key=races_s.get, reverse=True)  # as a nightly run orders them
    schedule = Schedule([None] * gpus, problems, print, print)
    free_at, events, order, now = Counter(), [], itertools.count(), 0

    def advance(slot, job, step):
        is_search = step % 2 == 0
        server = ("driver" if one_driver else job) if is_search else slot
        length_s = (search_s if is_search else races_s[job.problem]) / TURNS
        free_at[server] = max(now, free_at[server]) + length_s
        heapq.heappush(events, (free_at[server], next(order), slot, job, step + 1))

    def hand_out():
        while taken := [(s, job) for s in schedule.slots if (job := schedule.take_now(s))]:
            for slot, job in taken:
                advance(slot, job, 0)

    hand_out()
    while events:
        now, _, slot, job, step = heapq.heappop(events)
        if step < 2 * TURNS:
            advance(slot, job, step)
        else:
            schedule.finish(slot, job, has_winner=True)
            hand_out()
    return sum(map(races_s.get, problems)) / gpus / now


def main():
    races_s, driver_s = record_races()
    gpu_s, search_s = races_s.total() / len(races_s), driver_s / len(races_s)
    print(f"Simulation from {len(races_s)} recorded H100 sweeps; no GPU ran.")
    print(f"A guided race takes {gpu_s:.3f} s of GPU and {search_s:.3f} s of the driver's CPU.")
    print("GPUs  shapes  busy: scheduler alone  with all search in one process")
    for gpus, each in itertools.product((8, 64), (5, 20, 50)):
        alone, shared = (
            busy_share(races_s, gpus, each * gpus, search_s, one_driver=one) for one in (0, 1)
        )
        print(f"{gpus:4}  {each * gpus:6}  {alone:21.1%}  {shared:30.1%}")


if __name__ == "__main__":
    main()
