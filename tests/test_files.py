import os
from pathlib import Path

from tuner.files import write_atomically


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
