import pytest
from hypothesis import given
from hypothesis import strategies as st

from tuner.cli import terminal
from tuner.cli.terminal import print_table

NAME = "[red]" + "k" * 70


@pytest.fixture
def printed(capsys, monkeypatch):
    """Prints a table at some width, and returns its lines."""

    def run(width, *table, **options):
        monkeypatch.setenv("COLUMNS", str(width))
        print_table("title", *table, **options)
        return capsys.readouterr().out.splitlines()

    return run


def test_narrow_terminal_puts_the_whole_name_under_its_row(printed):
    lines = printed(40, ["M", "winner", "us"], [["1", NAME, "2.5"], ["16", "torch", "3.0"]])
    words = [line.split() for line in lines[3:]]
    assert words == [["1", "2.5"], [NAME], ["16", "3.0"], ["winner:", "torch"]]


def test_what_all_rows_share_is_said_once_if_the_table_is_too_wide(printed):
    table = ["M", "kernel", "us"], [["1", NAME, "2.5"], ["16", NAME, "3.0"]]
    assert "\n".join(printed(60, *table)).count(NAME) == 1
    assert "\n".join(printed(120, *table)).count(NAME) == 2


def test_number_that_goes_under_its_row_keeps_its_heading(printed):
    columns = ["tokens", "today ms", "roofline ms"]
    lines = printed(20, columns, [["1", "12.500", "1,234,567.000"]], numeric=columns)
    assert "roofline ms: 1,234,567.000" in " ".join(" ".join(lines).split())


def test_every_table_fits_and_loses_no_cell(printed):
    @given(st.lists(st.integers(1, 30), min_size=1, max_size=14), st.integers(40, 120))
    def check(lengths, width):
        columns = [f"column {place}" for place in range(len(lengths))]
        rows = [[f"{row}{chr(97 + n) * size}" for n, size in enumerate(lengths)] for row in (1, 2)]
        lines = printed(width, columns, rows, numeric=columns[::2])
        assert max(map(len, lines)) <= width
        assert {cell for row in rows for cell in row} <= set(" ".join(lines).split())

    check()


def test_paragraph_is_folded_between_words_only(monkeypatch):
    monkeypatch.setenv("COLUMNS", "20")
    lines = terminal.folded(f"the winner is {NAME} by far").splitlines()
    assert lines == ["the winner is", f"  {NAME}", "  by far"]
