"""Looks for missing barriers: every pipeline of every CK family runs with four waves.

The CPU runtime runs each wave alone from one barrier to the next. If a wave can overwrite LDS that
another has yet to read, the result is wrong when the waves run first to last, or last to first.
"""

from dataclasses import replace

import numpy as np
import pytest

from tests import cpu_hip, rig
from tuner.backends.ck.family import families_on
from tuner.backends.ck.gemm_block import DATA_RACE, PreshuffledBlockGemm
from tuner.devices import CARDS, DEFAULT_TARGET
from tuner.kernels.candidate import Candidate
from tuner.kernels.grid import apply_rules
from tuner.kernels.space import Space
from tuner.measure.bench import Setup
from tuner.measure.trial import Status
from tuner.ops.attention import Attention
from tuner.ops.gemm import Gemm
from tuner.ops.moe import MoeStage

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(rig.HAS_AMD_GPU, reason="only the CPU runtime can order the waves"),
]
# Each family runs on the MI300X if it can, and otherwise on the MI355X.
FAMILIES = {f: device for device in (CARDS["mi355x"], DEFAULT_TARGET) for f in families_on(device)}
# The parameters that choose between different code in CK, and not only between sizes.
PIPELINE_FIELDS = ("pipeline", "scheduler", "sums")
LONG_K = 2048  # every pipeline's main loop turns more than once


def long_problems(example):
    """Returns the example with enough work for its main loop, at each height of a MoE block."""
    if isinstance(example, Gemm):
        return [replace(example, M=70, N=128, K=LONG_K)]
    if isinstance(example, MoeStage):
        widths = (LONG_K, 256) if example.stage == 1 else (256, LONG_K)
        sizes = {"tokens": 40, "experts": 2, "model_dim": widths[0], "inter_dim": widths[1]}
        return [replace(example, block_m=block_m, **sizes) for block_m in (16, 32, 64, 128)]
    if isinstance(example, Attention):
        return [replace(example, seq=300)]
    return [example]


def has_four_waves(kernels):
    columns = kernels.columns
    if "threads" in columns:
        return kernels.threads == 256
    if "lanes" in columns:  # a norm's waves meet in LDS only if they share a row
        return (kernels.lanes == 256) & (kernels.rows == 1)
    return np.broadcast_to(columns.get("waves", 4) == 4, len(kernels))


def smallest_first(family, problem, device):
    """Yields the valid four-wave kernels with their pipelines, the quickest to compile first."""
    kernels = family.kernels(problem, device, Space())[0].assign(split_k=1)
    is_valid, _ = apply_rules(
        family.shape_and_split_rules(kernels, problem, device), (len(kernels),)
    )
    kernels = kernels[is_valid & has_four_waves(kernels)]
    volumes = np.prod([kernels.columns[name] for name in family.tile_fields], axis=0)
    for kernel in kernels[np.argsort(volumes, kind="stable")].records():
        pipeline = " ".join(str(kernel[name]) for name in PIPELINE_FIELDS if name in kernel)
        yield pipeline, kernel


def cases_of(family):
    """Returns a problem and a candidate for each pipeline of the family, and each MoE stage."""
    found = {}
    for example in family.examples:
        for problem in long_problems(example):
            for pipeline, kernel in smallest_first(family, problem, FAMILIES[family]):
                candidate = Candidate("ck", family.names(problem).format(kernel))
                found.setdefault((getattr(problem, "stage", 0), pipeline), (problem, candidate))
    return list(found.values())


def verdicts_in_both_orders(trial, device):
    """Checks a trial even if its family refuses it, which `rig.check` would not."""
    setup = Setup(trial.problem, rig.open_gpu(device=device))
    try:
        for is_reversed in (False, True):
            cpu_hip.set_reverse_order(is_reversed)
            yield setup.check(trial)
    finally:
        cpu_hip.set_reverse_order(False)


@pytest.mark.parametrize("family", FAMILIES, ids=lambda family: family.title)
def test_every_pipeline_is_right_in_both_orders_of_four_waves(family):
    device, cases = FAMILIES[family], cases_of(family)
    assert cases, "no kernel of this family has four waves"
    wrong = [
        (trial.candidate.kernel, verdict.detail)
        for trial in rig.build_all(cases, device).values()
        for verdict in verdicts_in_both_orders(trial, device)
        if not verdict.passed
    ]
    assert wrong == []


def test_the_reverse_order_exposes_the_race_that_the_preshuffled_block_family_refuses(monkeypatch):
    """If this fails, either the test above is blind, or the pinned CK no longer has the race."""
    family = PreshuffledBlockGemm()
    problem = replace(family.examples[0], M=128, N=128)
    tile = "256x64x64x128_16x16_16x16_8x32x1_8x32x1_1x16x1x16_4_1x1"
    candidate = Candidate("ck", f"a8w8_blockscale_bpreshuffle_1x128x128_{tile}_intrawave_v3")
    assert family.why_invalid(problem, DEFAULT_TARGET, candidate) == DATA_RACE

    monkeypatch.setattr(PreshuffledBlockGemm, "needs", lambda *_: ())
    (trial,) = rig.build_all([(problem, candidate)]).values()
    usual, reverse = verdicts_in_both_orders(trial, DEFAULT_TARGET)
    assert usual.status is Status.PASSED
    assert reverse.status is Status.WRONG
