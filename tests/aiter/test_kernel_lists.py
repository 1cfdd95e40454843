import pytest

from tests.tables.samples import SHARED, needs_shared, read
from tuner.aiter import formats, kernel_names
from tuner.aiter.install import Install
from tuner.aiter.kernel_lists import read_lists
from tuner.backends.ck import pinned

pytestmark = pytest.mark.slow  # needs the release's sources
GEMMS = [f for f in formats.FORMATS if f.ck_prefix and f is not formats.MOE]


@pytest.mark.parametrize("format", GEMMS, ids=lambda format: format.name)
def test_our_names_for_a_list_are_those_that_its_own_code_gives(format):
    found = read_lists(Install.at(pinned.aiter_release()), format)
    theirs = {"__name__": __name__}
    exec(compile(found.text, found.name, "exec"), theirs)
    assert found.names(format) == {n: kernel.name for n, kernel in theirs["kernels_list"].items()}


@needs_shared
def test_every_name_of_the_current_lists_parses_and_spells_the_same_again():
    for name in (row["kernelName"] for row in read(SHARED / "aiter-kernel-lists.csv")):
        format = next(f for f in GEMMS if name.startswith(f.ck_prefix))
        fields = kernel_names.gemm_fields(format, name)
        assert kernel_names.gemm_name(format, fields, with_repeats="WAVE_MAP_M" in fields) == name


def test_the_release_splits_k_in_two_families():
    install = Install.at(pinned.aiter_release())
    splitting = [f for f in (*GEMMS, formats.MOE) if install.honours_split(f)]
    assert (install.capabilities.keys_by_gfx, splitting) == (False, [formats.ROWWISE, formats.A4W4])
