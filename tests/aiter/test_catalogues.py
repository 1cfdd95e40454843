import pytest

from tuner.aiter import catalogues
from tuner.aiter.catalogues import Catalogues
from tuner.aiter.install import Install

REQUEST = ("aiter/lists.py", "kernels")


@pytest.fixture
def listed(tmp_path, monkeypatch):
    """Returns a function that runs this source as AITER's list, as a new command would."""
    monkeypatch.setattr(catalogues, "toolchain_dir", lambda: tmp_path / "cache")
    (tmp_path / "aiter").mkdir()

    def run(source):
        (tmp_path / "aiter/lists.py").write_text(source)
        (found,) = Catalogues(Install(tmp_path), "gfx942").lists(REQUEST)
        return list(found)

    return run


def test_a_list_that_fails_once_is_named_and_is_tried_again(listed, tmp_path, caplog):
    source = f"kernels = dict.fromkeys(open({str(tmp_path / 'names')!r}).read().split())"
    assert listed(source) == []
    assert "FileNotFoundError" in caplog.text
    (tmp_path / "names").write_text("first second")
    assert listed(source) == ["first", "second"]
    (tmp_path / "names").unlink()
    assert listed(source) == ["first", "second"], "a complete answer is kept"


def test_a_name_that_needs_more_of_aiter_than_is_loaded_is_left_out(listed):
    assert listed("from aiter import STEP\nkernels = {'plain': 0, f'step_{STEP}': 0}") == ["plain"]
