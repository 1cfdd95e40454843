"""The reference pages agree with the code."""

import re

from tests.docs import command_reference
from tests.docs.pages import ROOT

# The C++ macros that describe a CK release share the variables' prefix.
CK_MACROS = ROOT / "tuner/backends/ck/releases.py"


def test_the_command_reference_is_current():
    page = command_reference.PAGE.read_text(encoding="utf-8")
    assert page == command_reference.render(), "run scripts/command-reference"


def variables_in(pattern, files):
    return {name for file in files for name in re.findall(pattern, file.read_text("utf-8"))}


def test_the_page_of_variables_lists_exactly_those_that_the_source_reads():
    sources = {*ROOT.glob("tuner/**/*.py"), *ROOT.glob("benchmarks/**/*.py")} - {CK_MACROS}
    read = variables_in(r"""["'](TUNE_[A-Z_]+)["']""", sources)
    read |= variables_in(r"\$\{?(TUNE_[A-Z_]+)", ROOT.glob("scripts/*"))
    listed = variables_in(r"`(TUNE_[A-Z_]+)", [ROOT / "docs/reference/variables.md"])
    read_by_tests = variables_in(r'"(TUNE_TEST_[A-Z_]+)"', ROOT.glob("tests/**/*.py"))
    assert read - listed == set(), "add these to docs/reference/variables.md"
    assert listed - read - read_by_tests == set(), "nothing reads these any more"
