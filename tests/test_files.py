import os
from pathlib import Path

from hypothesis import given
from hypothesis import strategies as st

from tuner.files import read_text, write_atomically


def test_a_pipe_is_written_to_and_not_replaced():
    os.mkfifo("pipe")
    with os.fdopen(os.open("pipe", os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        write_atomically(Path("pipe"), "rows")
        assert reader.read() == b"rows"


def test_a_rewritten_file_keeps_its_permissions():
    path = Path("gemm.csv")
    path.touch()
    path.chmod(0o660)
    write_atomically(path, "rows")
    assert path.stat().st_mode & 0o777 == 0o660


@given(st.text("M,1 \néüßµ€—§ÿ"), st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "cp1252"]))
def test_text_reads_the_same_in_each_encoding_that_people_save_it_in(text, encoding):
    text = f"note\n{text} café\n"
    Path("t.csv").write_text(text, encoding, newline="\r\n")
    assert read_text(Path("t.csv")) == text


@given(st.text(st.characters(codec="utf-8", exclude_characters="\r\ufeff")))
def test_utf_8_is_never_taken_for_anything_else(text):
    Path("t.csv").write_text(text, "utf-8")
    assert read_text(Path("t.csv")) == text
