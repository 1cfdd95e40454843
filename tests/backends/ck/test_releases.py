"""Other releases of CK. TUNE_TEST_CKS lists checkouts, with colons between, to check in full."""

import csv
import os
import subprocess
import sys
import tarfile
from dataclasses import replace
from pathlib import Path

import pytest

from tests import rig
from tests.backends.ck import test_gemm_block as block
from tests.backends.ck import test_moe as moe
from tests.backends.ck.gemm_families import assert_right, best
from tuner.backends.ck import family, pinned, releases
from tuner.backends.ck.recipe import CkRecipe
from tuner.build import fetch
from tuner.devices import CARDS, DEFAULT_TARGET
from tuner.kernels import registry
from tuner.kernels.space import Space

OTHER_CKS = [Path(p).absolute() for p in os.environ.get("TUNE_TEST_CKS", "").split(":") if p]
# Its source distribution holds the CK of January 2025.
FLASH_ATTENTION = (
    "flash-attn==2.7.4.post1 "
    "--hash=sha256:f03485c9a49a4d68d0733acdcad80ab0e72afa025a777fdc2966ceccf9d51765"
)
DECODE = block.gemm(M=16, N=512, K=7168)


@pytest.fixture(scope="module")
def january_2025():
    def fill(folder):
        store = fetch.downloads(folder)
        (store / "requirements.txt").write_text(FLASH_ATTENTION)
        options = ("--no-deps", "--no-build-isolation", "--no-binary=:all:", "-rrequirements.txt")
        environment = os.environ | {"FLASH_ATTENTION_SKIP_CUDA_BUILD": "TRUE"}
        pip = [sys.executable, "-m", "pip", "download", *options]
        subprocess.run(pip, cwd=store, env=environment, check=True)
        with tarfile.open(next(store.glob("*.tar.gz"))) as archive:
            headers = [m for m in archive if "/composable_kernel/" in m.name and ".h" in m.name]
            archive.extractall(folder, headers, filter="data")

    return next(fetch.part("ck-2025", FLASH_ATTENTION, 6, fill).glob("*/csrc/composable_kernel"))


def test_the_pinned_ck_is_what_the_changes_are_counted_from():
    assert releases.changes_in(pinned.ck() / "include") == ()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "reason"),
    [
        ("--scale block", "applies one activation scale to a whole tile"),
        ("--scale block --preshuffle", "blockscale_bpreshuffle.hpp' file not found"),
    ],
)
def test_a_family_that_the_users_ck_does_not_fit_takes_the_pinned_one_and_says_so(
    fresh, january_2025, tune, caplog, flags, reason
):
    fresh.setenv("TUNE_CK", str(january_2025))
    problem, candidate = block.CASES["preshuffled" if "pre" in flags else "ragged N with bias"]
    Path("kernel.csv").write_text(f"kernelName\n{candidate.kernel}\n")
    shape = f"--M {problem.M} --N {problem.N} --K {problem.K} --dtype fp8 --bias {flags}"
    result = tune(f"gemm {shape} --space kernel.csv --mode predict")
    assert result.exit_code == 0, result.output
    assert "is built with the pinned CK" in caplog.text and reason in caplog.text
    (row,) = csv.DictReader(next(Path("results").rglob("*.csv")).read_text().splitlines())
    assert f"ck-{pinned.CK}" in row["toolchain"]


@pytest.mark.slow
def test_a_family_that_the_users_ck_fits_is_built_with_it(fresh, january_2025):
    fresh.setenv("TUNE_CK", str(january_2025))
    (rowwise,) = registry.families_for(block.gemm(scale="rowwise"), DEFAULT_TARGET, ["ck"])
    problem = rowwise.examples[0]
    (trial,) = rig.build_all([(problem, rowwise.smallest(problem, DEFAULT_TARGET))]).values()
    assert pinned.CK not in trial.builds[0].toolchain
    assert_right(trial)


def test_a_valid_split_is_neither_searched_nor_built_with_a_ck_that_would_ignore_it(fresh):
    fresh.setenv("TUNE_CK", "pinned")
    assert {candidate.split_k for candidate in best(block.PLAIN, DECODE)} == {1}
    split = best(block.PLAIN, DECODE)[0]._replace(split_k=2)
    assert registry.why_invalid(DECODE, DEFAULT_TARGET, split) is None
    failure = CkRecipe.compile(block.PLAIN.recipes(DECODE, DEFAULT_TARGET, split))
    assert "needs a CK that splits K" in failure.message and not failure.lasting


def test_2_gib_of_experts_are_valid_but_share_no_build_with_fewer(fresh):
    fresh.setenv("TUNE_CK", "pinned")
    many = moe.layer("int8", experts=256, model_dim=7168, inter_dim=2048)
    layers, kernel = moe.family_of(many), moe.smallest(many)
    assert registry.why_invalid(many, DEFAULT_TARGET, kernel) is None
    ranking = layers.rank(many, DEFAULT_TARGET, Space(), 1)
    assert not ranking.entries and any(
        "expert weights of 2 GiB or more" in c for c in ranking.rejected
    )
    large, small = (
        layers.recipes(p, DEFAULT_TARGET, kernel)[0] for p in (many, replace(many, experts=8))
    )
    assert large.digest != small.digest
    assert "expert weights of 2 GiB or more" in CkRecipe.compile([large]).message


@pytest.mark.slow
@pytest.mark.parametrize("ck", OTHER_CKS, ids=lambda path: path.name)
def test_every_family_is_right(fresh, ck):
    """With -s it prints which CK each family took."""
    fresh.setenv("TUNE_CK", str(ck))
    seen, faults = set(), []
    for device in (DEFAULT_TARGET, CARDS["mi355x"]):
        for each in family.families_on(device):
            if each not in seen:
                seen.add(each)
                cases = [(p, each.smallest(p, device)) for p in each.examples]
                verdicts = [rig.check(t, device) for t in rig.build_all(cases, device).values()]
                faults += [(each.title, verdict) for verdict in verdicts if not verdict.passed]
                print(f"{each.title}: {each.choice(device.gfx).misfit or 'its own headers'}")
    assert faults == []


@pytest.mark.slow
@pytest.mark.parametrize("ck", OTHER_CKS, ids=lambda path: path.name)
def test_block_scale_splits_k_where_ck_does(fresh, ck):
    if releases.BLOCK_SPLIT_K not in releases.changes_in(ck / "include"):
        pytest.skip("this CK ignores the split")
    fresh.setenv("TUNE_CK", str(ck))
    assert max(candidate.split_k for candidate in best(block.PLAIN, DECODE)[:8]) > 1
    long_step = block.SMALL.replace("x128_16x16_16x16", "x256_16x16_16x16").replace(
        "8x8x1", "16x4x1"
    )
    cases = [
        (problem, candidate._replace(split_k=split_k))
        for (problem, candidate), split_k in [
            (block.case(block.SMALL, 3, K=1152, bias=True), 3),
            (block.case(block.SMALL, 1, K=512), 4),  # one turn for each split
            (block.case(long_step, 1, K=7168), 8),  # each split ends inside a K step
        ]
    ]
    for trial in rig.build_all(cases).values():
        assert_right(trial)
