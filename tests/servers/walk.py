"""Goes from a model to a server as a user does, on scripted timings, and lets the judge watch."""

import contextlib
import csv
import json
import os
import subprocess
import sys
from dataclasses import dataclass, replace
from pathlib import Path
from unittest import mock

from click.testing import CliRunner

from tests import cpu_aiter, judge, stand_in
from tests.judge import compare, releases
from tuner import cli
from tuner.aiter import formats
from tuner.aiter.backend.base import RIVAL
from tuner.backends.vendor import solutions
from tuner.devices import parse_target
from tuner.kernels.candidate import Candidate
from tuner.ops import OPS
from tuner.ops.gemm import Gemm
from tuner.search import settings
from tuner.servers.moves import TORCH
from tuner.servers.releases import RELEASES
from tuner.triton_moe.consumer import SglangTritonMoe, VllmTritonMoe

LIBRARIES = "HIPBLASLT_VERSION=100200-7e32d53eb1|PT_VERSION=2.9.1"
# Each baseline is slow, so that every row is worth exporting.
SLOW_BASELINES = dict.fromkeys((RIVAL.kernel, TORCH.kernel, "torch"), 1e6)


class BenchWithLibraries(stand_in.ScriptedBench):
    """A scripted GPU on which TunableOp's search finds a solution for every shape."""

    def __init__(self, script):
        super().__init__(script, 0)
        self.card = replace(self.card, libraries=LIBRARIES)

    def discover(self, problem, backend):
        if backend != "vendor" or not isinstance(problem, Gemm):
            return []
        found = solutions.Solution(
            "Gemm_Hipblaslt_7", problem.M, solutions.libraries_hash(LIBRARIES)
        )
        return [Candidate("vendor", found.kernel)]

    def sample(self, trial, count):
        """A server's own Triton MoE config is slow too. Its name changes with the size."""
        verdict, candidate = super().sample(trial, count), trial.candidate
        for consumer in (VllmTritonMoe(), SglangTritonMoe()):
            is_its_own = candidate.kernel.startswith(consumer.server.package)
            if is_its_own and candidate in consumer.defaults(trial.problem, self.card.device):
                return replace(verdict, samples_us=tuple(1e3 * us for us in verdict.samples_us))
        return verdict


@contextlib.contextmanager
def scripted_gpu(target, times_us=SLOW_BASELINES):
    """Makes `tune` time a few candidates of each shape on a scripted GPU."""
    bench = BenchWithLibraries(stand_in.Script(cards=(target,), times_us=times_us))
    brief = replace(settings.DEFAULTS, pool=8, max_timed=2, first_batch=2, stagger_s=0)
    with (
        mock.patch.object(settings, "DEFAULTS", brief),
        stand_in.installed(stand_in.ThreadExecutor([bench])),
    ):
        yield


def tune(*words):
    return CliRunner().invoke(cli.tune, list(map(str, words)), catch_exceptions=False)


@dataclass
class Walk:
    """One server on one GPU, with one results folder and one export for all its deployments."""

    server: str
    target: str
    folder: Path
    aiter: bool

    @contextlib.contextmanager
    def machine(self):
        """Makes this process look like the server's container: the server can be found in it."""
        site = self.folder / "site"
        (site / "flydsl").mkdir(parents=True, exist_ok=True)
        (site / "flydsl/__init__.py").touch()  # AITER's kernels need only find the package.
        path = [*sys.path, str(releases.server(self.server)), str(site)]
        variables = {RELEASES[self.server].switch: str(int(self.aiter))}
        with mock.patch.object(sys, "path", path), mock.patch.dict(os.environ, variables):
            yield

    def flags(self, deployment=None):
        words = ["--target", self.target, "--results", self.folder / "results"]
        words += ["--aiter", cpu_aiter.install().root] if self.aiter else []
        if deployment:
            model = deployment.write(self.folder / "whole" / deployment.name, whole=True)
            words += [model, *deployment.tune_flags(self.server)]
        return words

    def tune(self, deployment, *flags):
        with self.machine(), scripted_gpu(self.target):
            return tune("run", *self.flags(deployment), "--for", self.server, *flags)

    def export(self, *flags):
        """Exports and builds, and returns the places of the rows under what became of them."""
        words = ["--to", self.server, "-o", self.folder / "export", "--json", *flags]
        with self.machine():
            done = tune("export", *self.flags(), *words)
        assert done.exit_code == 0, done.output
        environment = judge.environment(self.server, self.target, self.folder, aiter=self.aiter)
        assert (
            subprocess.run(["sh", self.folder / "export/build.sh"], env=environment).returncode == 0
        )
        return json.loads(done.stdout)["rows"]

    def serve(self, deployments, sizes=()):
        script = self.folder / "export/apply.sh"
        where = self.server, self.target, deployments, self.folder
        return judge.run(*where, aiter=self.aiter, apply=script, sizes=sizes)

    def coverage(self, deployment, *flags):
        with self.machine():
            done = tune(
                "coverage", *self.flags(deployment), "--server", self.server, "--json", *flags
            )
        return json.loads(done.stdout)

    def exported_series(self):
        """Returns the table and the key, without the size, of each of the export's AITER rows."""
        series, gfx = set(), parse_target(self.target).gfx
        for path in (self.folder / "export").glob("rows/*.csv"):
            format = formats.format_for(path.name)
            for cells in csv.DictReader(path.read_text().splitlines()):
                problem = format.problem(cells, str(path))
                weight = (problem.N, problem.K) if isinstance(problem, Gemm) else ()
                series.add((compare.aiter_key(problem, gfx), weight))
        return series

    def tunableop_lines(self):
        """Returns N, M, K and the weight's stride from each line of TunableOp's file."""
        path = self.folder / "export/tunableop_results0.csv"
        lines = path.read_text().splitlines() if path.exists() else []
        words = (line.split(",")[1].split("_") for line in lines if "TunableOp_" in line)
        return {(int(n), int(m), int(k), int(stride)) for _, n, m, k, _, stride, *_ in words}

    def runs_our_tile(self, calls, tokens):
        """Returns whether the server's Triton MoE took the tile that the export has for a size."""
        launch = next(
            c
            for c in calls
            if "fused_moe_kernel" in c.op and tokens in c.sizes and "topk=1 " not in c.details
        )
        experts, rows, _ = launch.shape
        for path in (self.folder / "export/current").rglob(f"E={experts},N={rows // 2},*MI3*.json"):
            config = json.loads(path.read_text()).get(str(tokens), {})
            tile = "x".join(str(config.get(f"BLOCK_SIZE_{side}")) for side in "MNK")
            if f"tile={tile}" in launch.details.split():
                return True
        return False

    def disagreements(self, deployment, calls):
        """Returns the judge's calls for which `tune coverage` is wrong about a row's answering."""
        lines = self.tunableop_lines()
        covered = {}
        for shape in self.coverage(deployment)["shapes"]:
            key = _weight_of(shape), shape.get("M") or shape["tokens"], shape.get("bias", False)
            covered[key] = shape["tier"] in ("exact", "padded", "shipped")
        wrong = []
        for call in calls:
            if call.op.startswith("triton.") or (len(call.shape) > 2 and not call.table):
                continue  # The judge sees no table behind a Triton kernel or a batched product.
            for size in call.sizes:
                is_answered = bool(call.row) or line_of(call, size) in lines
                if covered[call.shape, size, "bias" in call.details.split()] != is_answered:
                    wrong.append((call, size))
        return wrong


def asked_series(calls):
    """Returns the table and the key of each series that the server looked up in AITER."""
    seen = compare.of_calls([call for call in calls if call.table])
    return {(each.key, each.weight if len(each.weight) == 2 else ()) for each in seen}


def line_of(call, size):
    """Returns what TunableOp's line for a call must say, or None if it is no call of torch."""
    if call.op not in ("torch.linear", "torch._scaled_mm"):
        return None
    n, k = call.shape
    return n, size, k, call.stride or k


def _weight_of(shape):
    problem = OPS[shape["op"]](**{c.name: shape[c.name] for c in OPS[shape["op"]].columns()})
    return (problem.N, problem.K) if isinstance(problem, Gemm) else problem.weight_shapes(1)[0]
