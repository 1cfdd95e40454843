"""Exports, kills, full disks and upgrades in any order, judged by AITER's loaders and generators.

TUNE_TEST_SEEDS sets the number of runs. With TUNE_TEST_AITER, an upgrade swaps that checkout and
the release on PyPI. Without it, the other AITER is the same release with a change in each op.
"""

import os
import random
from pathlib import Path

import pytest

from tests import cpu_aiter
from tests.aiter.support import ROWWISE, served, shell, shipped, solution, source, winner
from tests.export.interruptions import killed_at, with_room_for
from tests.tables.samples import SMALL, UNLISTED, WIDE, read, write
from tuner.aiter import formats
from tuner.ops.gemm import Gemm

pytestmark = pytest.mark.slow
CU_NUMS = {"mi300x": 304, "mi308x": 80}
# Our rowwise row, our bf16 row, and a layer for which AITER ships a row on each GPU.
LAYERS = [Gemm(M=16, N=n, K=7168, dtype=t) for n, t in [(512, "int8"), (512, "bf16"), (64, "int8")]]
SHIPPED = {"mi300x": WIDE, "mi308x": SMALL}
STEPS_OF_AN_EXPORT = 130
"""About as many changes to files as an export makes before it builds."""


class Cluster:
    """An export folder, the AITER that its replicas have, and the exports that may be in force."""

    def __init__(self, tune, monkeypatch, seed):
        self.tune, self.monkeypatch, self.random = tune, monkeypatch, random.Random(seed)
        rows = [shipped(SHIPPED[gpu], N=64, cu_num=count) for gpu, count in CU_NUMS.items()]
        releases = cpu_aiter.releases()
        self.site = cpu_aiter.copy("first", {ROWWISE: rows}, releases[0])
        self.other_site = cpu_aiter.copy("second", {ROWWISE: rows}, releases[-1])
        for format in (formats.ROWWISE, formats.BF16) if len(releases) == 1 else ():
            cpu_aiter.edit(self.other_site, format.op.file, lambda text: f"{text}\nNEWER = 1\n")
        self.environment = shell(Path.cwd())  # `--aiter` names the AITER
        self.count = 0
        self.possible = [(None, {})]
        """Each is the AITER that an export was made for, and what it runs on each GPU."""

    def export(self):
        new = self._tune()
        assert self._run_export() == 0
        self.possible = [new]

    def killed_export(self):
        new = self._tune()
        was_killed = killed_at(self.random.randrange(STEPS_OF_AN_EXPORT), self._run_export)
        self.possible = [*self.possible, new] if was_killed else [new]

    def export_to_a_full_disk(self):
        self._tune()
        # The smallest limit stops the first script, and the largest stops the built module.
        assert with_room_for(self.random.choice([100, 3000, 12000]), self._run_export) == 2

    def swap_aiter(self):
        self.site, self.other_site = self.other_site, self.site

    def change_an_unrelated_row(self):
        table = self.site / "aiter/configs" / ROWWISE
        rows = read(table)
        self.count += 1
        elsewhere = {"gfx": "gfx950", "cu_num": 256, "N": 512, "M": self.count}
        write(table, *rows, {name: elsewhere.get(name, cell) for name, cell in rows[0].items()})

    def start_replicas(self):
        """Both replicas must run all of one export, and that one stays in force."""
        found = {}
        for gpu in CU_NUMS:
            # Each node has its own copy of AITER's built modules, and only the export is shared.
            environment = shell(self.site, gpu) | {"AITER_JIT_DIR": f"{self.site}-{gpu}"}
            if Path("export/apply.sh").exists():
                environment = source("export/apply.sh", environment)
            found[gpu] = served(environment, *LAYERS)
        fitting = [export for export in self.possible if self._expected(*export) == found]
        assert fitting, (found, self.possible)
        self.possible = fitting

    def _expected(self, site, runs):
        ours = runs if site == self.site else dict.fromkeys(CU_NUMS, (None, None))
        return {gpu: [*ours[gpu], SHIPPED[gpu]] for gpu in CU_NUMS}

    def _tune(self):
        """Gives the two GPUs different winners, and each export solutions of its own."""
        runs, kernels = {}, self.random.sample([WIDE, UNLISTED], 2)
        for (gpu, cu_num), kernel in zip(CU_NUMS.items(), kernels, strict=True):
            self.count += 1
            rows = winner(kernelName=kernel, cu_num=cu_num), solution(self.count, cu_num=cu_num)
            write(f"results/gfx942_cu{cu_num}/gemm.aiter.csv", *rows)
            runs[gpu] = kernel, str(self.count)
        return self.site, runs

    def _run_export(self):
        with self.monkeypatch.context() as patch:
            for name, value in self.environment.items():
                patch.setenv(name, value)
            return self.tune("export --to aiter --aiter", self.site).exit_code


@pytest.mark.parametrize("seed", range(int(os.environ.get("TUNE_TEST_SEEDS", 1))))
def test_every_replica_gets_a_whole_export_old_or_new(tune, monkeypatch, seed):
    cluster = Cluster(tune, monkeypatch, seed)
    steps = [
        cluster.killed_export,
        cluster.killed_export,
        cluster.export_to_a_full_disk,
        cluster.swap_aiter,
        cluster.swap_aiter,
        cluster.change_an_unrelated_row,
        cluster.export,
    ]
    cluster.random.shuffle(steps)
    cluster.export()
    for step in steps:
        print(step.__name__)
        step()
        cluster.start_replicas()
