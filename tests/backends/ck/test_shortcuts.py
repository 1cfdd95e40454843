"""The shortcuts must leave every kernel's machine code as it is."""

from dataclasses import replace
from pathlib import Path

import pytest

from tests.backends.ck.test_gemm_rowwise import FAMILY as ROWWISE
from tuner.backends.ck import family, headers, probing, recipe, shortcuts, toolchain
from tuner.backends.ck.recipe import CkRecipe
from tuner.build.recipe import Compiled, Failure
from tuner.devices import CARDS, DEFAULT_TARGET

# A family that runs on both GPUs is tested on the default one.
FAMILIES = {
    each.title: (each, device.gfx)
    for device in (CARDS["mi355x"], DEFAULT_TARGET)
    for each in family.families_on(device)
}
COUNTING_KERNEL = """
__global__ void count(int* out) { *out = ck::Sequence<3, 1, 2>::Size() + PLANTED; }
int launch(tune::Call call) {
    return tune::launch(count, 1, 1, call.stream(), call.tensor<int>(0));
}
"""


def tiny_recipe():
    """Returns a recipe that includes classic CK, and compiles in a few seconds."""
    first = ROWWISE.probe_recipes("gfx942")[0].without_ck()
    prelude = '#include "ck/utility/common_header.hpp"\n#ifndef PLANTED\n#define PLANTED 0\n#endif'
    return replace(first, prelude=first.prelude + prelude, body=COUNTING_KERNEL)


@pytest.fixture
def plant(fresh):
    """Appends a text to the edited `sequence.hpp`."""

    def plant(text):
        edit = headers.insert_before("utility/sequence.hpp", r"\Z", f"\n{text}\n")
        fresh.setattr(shortcuts, "EDITS", (edit,))

    fresh.setenv("TUNE_CACHE", "a cache, with a comma")
    return plant


@pytest.mark.parametrize("edit", shortcuts.EDITS, ids=lambda edit: Path(edit.headers).stem)
def test_each_edit_finds_its_passage_in_the_pinned_ck(fresh, edit):
    fresh.setenv("TUNE_CK", "pinned")
    texts = map(Path.read_text, toolchain.locate().includes[0].glob(f"ck/{edit.headers}"))
    assert any(edit.apply(text) != text for text in texts)


@pytest.mark.slow
@pytest.mark.parametrize("title", FAMILIES)
def test_a_family_has_the_same_machine_code_with_and_without_shortcuts(title):
    each, gfx = FAMILIES[title]
    first = each.probe_recipes(gfx)[0]
    if first.uses_classic_ck:
        assert probing.probe(each.choice(gfx).toolchain, [first]) == ("", True)
    else:
        assert "ck_tile/" in first.prelude


@pytest.mark.slow
def test_a_probe_refuses_shortcuts_that_change_the_machine_code(plant):
    plant("#define PLANTED 1")
    assert probing.probe(toolchain.locate(), [tiny_recipe()]) == ("", False)


@pytest.mark.slow
def test_a_kernel_is_built_plainly_if_the_shortcuts_do_not_compile(plant):
    plant("#error planted")
    quick = recipe.build_library(toolchain.locate(), [tiny_recipe()], with_shortcuts=True)
    assert isinstance(quick, Failure)
    assert "planted" in quick.message
    assert isinstance(CkRecipe.compile([tiny_recipe()]), Compiled)
