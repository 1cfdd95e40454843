"""Drafts are really compiled, and run."""

from dataclasses import replace

import pytest

from tests import rig
from tests.backends.ck import test_gemm_rowwise as rowwise
from tests.backends.ck.gemm_families import assert_right
from tuner.backends.ck import family
from tuner.build.cache import KernelCache
from tuner.devices import CARDS, DEFAULT_TARGET
from tuner.measure.bench import Setup
from tuner.measure.trial import Trial

FAMILIES = {
    each.title: (each, device)
    for device in (CARDS["mi355x"], DEFAULT_TARGET)
    for each in family.families_on(device)
    if each.has_drafts
}


def drafts_of(cases, each, device):
    """Returns trials of drafts. Small tiles are drafted too here, since they compile sooner."""
    real = [each.recipes(problem, device, c)[0] for problem, c in cases]
    recipes = [replace(recipe, has_draft=True).draft() for recipe in real]
    assert all(recipe.is_draft for recipe in recipes)
    builds = rig.build_recipes(recipes)
    return [Trial(*case, (build,)) for case, build in zip(cases, builds, strict=True)]


def test_only_large_tiles_are_drafted_and_each_is_built_alone():
    large = "a8w8_rowwise_256x128x128x128_32x32_2x2_8x32x1_8x32x1_1x32x1x8_8x8x1_1x1_intrawave_v3"
    small_recipe, large_recipe = (
        rowwise.FAMILY.recipes(problem, DEFAULT_TARGET, candidate)[0]
        for problem, candidate in (rowwise.CASES["v3"], rowwise.case(large, M=128, N=128, K=768))
    )
    assert small_recipe.draft() is small_recipe
    assert large_recipe.draft().digest != large_recipe.digest
    assert large_recipe.draft().batch_limit == 1


@pytest.mark.slow
@pytest.mark.parametrize("title", FAMILIES)
def test_a_familys_drafts_are_right(title):
    each, device = FAMILIES[title]
    cases = [(problem, each.smallest(problem, device)) for problem in each.examples]
    for trial in drafts_of(cases, each, device):
        assert_right(trial, device)


@pytest.mark.slow
def test_drafts_of_every_pipeline_and_tail_are_right():
    tall = "a8w8_rowwise_256x80x128x256_16x16_5x2_16x16x1_16x16x1_1x16x1x16_8x8x1_1x2_intrawave_v3"
    wide = "a8w8_rowwise_256x192x64x64_16x16_6x2_4x64x1_4x64x1_1x32x1x8_8x8x1_2x2_intrawave_v3"
    cases = [case for name, case in rowwise.CASES.items() if name.startswith("v")]
    cases += [rowwise.case(kernel, M=200, N=136, K=768) for kernel in (tall, wide)]
    for trial in drafts_of(cases, rowwise.FAMILY, DEFAULT_TARGET):
        assert_right(trial)


@pytest.mark.slow
def test_a_bench_tells_two_builds_of_one_candidate_apart():
    case = rowwise.CASES["v3"]
    (trial,) = drafts_of([case], rowwise.FAMILY, DEFAULT_TARGET)
    setup = Setup(trial.problem, rig.open_gpu())
    assert setup.check(trial).passed
    absent = replace(trial.builds[0], file=KernelCache().blob_path("absent"))
    with pytest.raises(OSError, match="absent"):
        setup.check(replace(trial, builds=(absent,)))
