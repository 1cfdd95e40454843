import csv
import io
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tuner import csvfile
from tuner.errors import TuneError
from tuner.tables.reading import read_rows

CELLS = st.text("ab1 ,;\"'=@+-.", max_size=6).map(str.strip)


def sheet(text):
    Path("t.csv").write_text(text)
    return csvfile.read_sheet(Path("t.csv"), ["id", "us"], lambda found: "id" in found, "id")


def time_in(text):
    (cells,) = read_rows(sheet(text), lambda cells, _: cells)
    return cells["us"]


@given(st.lists(st.tuples(CELLS, CELLS), max_size=5))
def test_what_is_written_reads_back_and_no_cell_is_a_formula(pairs):
    records = [{"id": "1", "a": a, "b": b} for a, b in pairs]
    text = csvfile.render(["id", "a", "b"], records)
    assert [record for _, record in sheet(text).records] == records
    assert not any(c.startswith(("=", "@")) for line in csv.reader(io.StringIO(text)) for c in line)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("id;us\n1;12,5", "12.5"),
        ("id;us\n1;1.234,5", "1234.5"),
        ("id;us\n1;1\u00a0234,5", "1234.5"),
        ("id;us\n1;12,345", "12.345"),
        ("id;us\n1;2,3%", "2.3%"),
        ('id,us\n1,"1,234.5"', "1234.5"),
        ('id,us\n1,"12,5"', "12.5"),
    ],
)
def test_decimal_commas_and_thousands_marks_give_the_number(text, expected):
    assert time_in(text) == expected


def test_a_comma_that_could_be_either_is_refused_with_its_line():
    with pytest.raises(TuneError, match=r"t.csv:2: us is '12,345'"):
        time_in('id,us\n1,"12,345"')


@pytest.mark.parametrize("second", ['1,"see', '# for M,"large'])
@pytest.mark.parametrize("ending", ["", "\n"])
def test_an_unclosed_quote_does_not_swallow_the_rows_below_it(second, ending):
    with pytest.raises(TuneError, match=r"t.csv:2: it opens a quote"):
        sheet(f"id,note\n{second}\n2,\n3,{ending}")
