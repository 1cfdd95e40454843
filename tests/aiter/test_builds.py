"""Where AITER is installed, CK kernels are built as it builds them."""

import pytest

from tests import rig
from tests.tables.access import FOR_AITER
from tests.tables.samples import SMALL
from tuner.backends.ck import pinned, toolchain
from tuner.backends.ck.recipe import CkRecipe
from tuner.build.recipe import Failure
from tuner.devices import DEFAULT_TARGET
from tuner.kernels import registry
from tuner.kernels.candidate import Candidate
from tuner.ops.gemm import Gemm

pytestmark = pytest.mark.slow


@pytest.fixture
def install_aiter(monkeypatch):
    def install():
        monkeypatch.syspath_prepend(pinned.aiter_release())
        rig.forget_toolchain()

    monkeypatch.setenv("TUNE_CK", "pinned")
    yield install
    rig.forget_toolchain()


def recipe(dtype, kernel):
    problem, candidate = Gemm(M=5, N=64, K=1024, dtype=dtype), Candidate("ck", kernel)
    family = registry.family_of(problem, DEFAULT_TARGET, candidate)
    return family.recipes(problem, DEFAULT_TARGET, candidate)[0]


def test_its_padding_and_flags_apply_under_another_toolchain_name(install_aiter):
    plain, name = recipe("int8", SMALL), toolchain.locate().name
    assert "MNKPadding" not in CkRecipe.source([plain])
    install_aiter()
    assert "MNKPadding" in CkRecipe.source([recipe("int8", SMALL)])
    assert "MNKPadding" not in CkRecipe.source(
        [recipe("bf16", SMALL.replace("a8w8_rowwise", "a16w16"))]
    )
    assert "--amdgpu-kernarg-preload-count=16" in toolchain.locate().extra_flags
    assert (recipe("int8", SMALL).digest, toolchain.locate().name != name) == (plain.digest, True)


@pytest.mark.parametrize(
    ("kind", "has_flags_of_its_own"),
    [
        ({"scale": "block"}, True),
        ({"scale": "block", "preshuffle": True}, True),
        ({"preshuffle": True}, False),
    ],
)
def test_a_family_gets_its_modules_flags_and_padding(
    install_aiter, monkeypatch, kind, has_flags_of_its_own
):
    install_aiter()
    problem, compiles = Gemm(M=5, N=256, K=1024, dtype="fp8", **kind), []
    family = registry.families_for(problem, DEFAULT_TARGET, ["ck"])[0]
    (leader,) = family.rank(problem, DEFAULT_TARGET, FOR_AITER, 1).entries
    monkeypatch.setattr(
        "tuner.backends.ck.recipe.run_clang",
        lambda *given, **_: compiles.append(given) or Failure("", False),
    )
    CkRecipe.compile(family.recipes(problem, DEFAULT_TARGET, leader.candidate))
    ((_, source, flags, *_),) = compiles
    assert "MNKPadding" in source
    assert ("-greedy-reverse-local-assignment=1" in flags) == has_flags_of_its_own


def test_of_a_flags_two_spellings_clang_gets_the_one_that_it_knows(install_aiter):
    install_aiter()
    flags = toolchain.locate().module_flags["module_moe_ck2stages"]
    assert len([flag for flag in flags if "bottomup" in flag]) == 1
