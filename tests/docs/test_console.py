"""The commands in the README and the manual print what the pages show."""

import pytest

from tests.docs import pages
from tuner.executors.local import has_gpu


def pages_with_commands():
    for page in [pages.ROOT / "README.md", *sorted(pages.ROOT.glob("docs/*/*.md"))]:
        if pages.shown_commands(page):
            is_slow = pages.SLOW_MARK in page.read_text(encoding="utf-8")
            marks = [pytest.mark.slow] if is_slow else []
            yield pytest.param(page, id=str(page.relative_to(pages.ROOT)), marks=marks)


def faults(page, folder):
    commands = pages.shown_commands(page)
    found = []
    for command, (output, status) in zip(commands, pages.run(commands, folder), strict=True):
        if reason := pages.why_wrong(command, output, status):
            found.append(f"{page.name}:{command.line}: {reason}\n$ {command.text}\n{output}")
    return found


@pytest.mark.skipif(has_gpu(), reason="the pages show the output of a machine without a GPU")
@pytest.mark.parametrize("page", list(pages_with_commands()))
def test_a_page_shows_the_real_output(page, tmp_path):
    if found := faults(page, tmp_path):
        pytest.fail("\n".join(found), pytrace=False)


@pytest.mark.parametrize("page", sorted(pages.ROOT.glob("docs/guide/*.md")), ids=lambda p: p.name)
def test_a_guide_page_has_a_command_that_is_run(page):
    assert pages.shown_commands(page)


@pytest.mark.parametrize(
    ("shown", "is_match"),
    [
        (["a 1", "b 2", "c 3"], True),
        (["a   1", "", "...", "c ..."], True),
        (["...", "a 1", "...", "b 2", "..."], True),
        (["a 1", "b 2"], False),
        (["b 2", "..."], False),
        (["a ... 3"], False),
        (["...", "c 3", "b 2"], False),
        (["a .", "..."], False),
        ([], False),
    ],
)
def test_only_an_ellipsis_skips_output(shown, is_match):
    assert pages.matches(shown, "a 1\nb 2\nc 3\n") == is_match


def test_blocks_share_a_shell_and_wrong_ones_are_reported(tmp_path):
    page = tmp_path / "page.md"
    page.write_text(
        "```console\n$ export WORD=one\n$ cat > file <<EOF\n$WORD\nEOF\n```\n"
        "```sh\n$ exit\n```\n"
        "```console\n$ cat \\\n  file\none\n$ echo two\nthree\n$ no-such-program\n...\n```\n"
    )
    assert [fault.splitlines()[0] for fault in faults(page, tmp_path)] == [
        "page.md:14: its output differs from the page",
        "page.md:16: it exited with status 127, and the page shows no error",
    ]
