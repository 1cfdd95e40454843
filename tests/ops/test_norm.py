from dataclasses import replace

import pytest
import torch

from tests import rig
from tuner.devices import CARDS, DEFAULT_TARGET
from tuner.kernels import registry
from tuner.kernels.candidate import Candidate
from tuner.kernels.space import Space
from tuner.measure.check import Checker
from tuner.ops.norm import Norm
from tuner.ops.workload import Random


@pytest.mark.parametrize("residual", [False, True])
@pytest.mark.parametrize(("norm", "other"), [("rms", "layer"), ("layer", "rms")])
def test_reference_agrees_with_torch_and_catches_another_norm_or_eps(norm, other, residual):
    problem = Norm(M=9, N=200, dtype="bf16", norm=norm, residual=residual)
    workload, candidate = problem.workload(), Candidate("vendor", "torch")
    checker = Checker(workload, workload.inputs(Random(DEFAULT_TARGET, torch.device("cpu"))))
    family, gpu = (
        registry.family_of(problem, DEFAULT_TARGET, candidate),
        rig.CpuGpu(0, with_hip=False),
    )
    runs = (problem, replace(problem, norm=other), replace(problem, eps=0))
    verdicts = [checker.check(family.load(run, gpu, candidate, ()), 1) for run in runs]
    assert [verdict.passed for verdict in verdicts] == [True, False, False]


def test_traffic_counts_both_results_of_a_residual():
    assert Norm(M=10, N=100, dtype="fp16", residual=True).traffic_bytes == (4 * 10 + 1) * 200


@pytest.mark.parametrize("card", ["mi300x", "h100"])
@pytest.mark.parametrize("N", [1, 128, 1001, 7168, 65536])
def test_tuned_kernels_are_the_same_builds_for_every_height_and_eps(card, N):
    device, tuned = CARDS[card], Norm(M=64, N=N, dtype="bf16", norm="layer")
    served = replace(tuned, M=33, eps=1e-5)
    for family in registry.families_for(tuned, device):
        (best,) = (entry.candidate for entry in family.rank(tuned, device, Space(), 1).entries)
        assert family.why_invalid(served, device, best) is None
        assert family.recipes(tuned, device, best) == family.recipes(served, device, best)
