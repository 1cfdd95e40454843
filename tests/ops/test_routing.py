import pytest

from tuner.ops import routing


def parse(tmp_path, text):
    (tmp_path / "counts").write_text(text)
    return routing.parse(str(tmp_path / "counts"))


@pytest.mark.parametrize(
    "text",
    [
        "50 3 0",
        "[50.0, 3.0, 0.0]",
        "5.000e+01\n3.000e+00\n0.000e+00\n",
        "Expert;Count\n2;0\n0;50.0\n1;3\n\n",
    ],
)
def test_histogram_is_read_as_people_save_it(tmp_path, text):
    assert parse(tmp_path, text) == "50:3:0"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("0.7 0.3", "holds '0.7'"),
        ("5 -1", "holds '-1'"),
        ("count\n5\nmany\n", "holds 'many'"),
        ("layer,expert,count\n0,0,5\n0,1,3\n1,0,2\n1,1,6\n", "expert 0 has several rows"),
    ],
)
def test_file_that_is_no_histogram_is_refused(tmp_path, text, message):
    with pytest.raises(ValueError, match=message):
        parse(tmp_path, text)
