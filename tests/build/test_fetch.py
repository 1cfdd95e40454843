import threading
import time

import pytest

from tuner.build import fetch
from tuner.errors import TuneError


def test_interrupted_fetch_starts_clean_and_two_fetchers_fetch_once(monkeypatch):
    monkeypatch.setenv("TUNE_TOOLCHAIN", "parts")
    fetched = []

    def interrupted(folder):
        (folder / "half").touch()
        raise KeyboardInterrupt

    def fill(folder):
        time.sleep(0.1)
        fetched.append(list(folder.iterdir()))

    with pytest.raises(KeyboardInterrupt):
        fetch.part("part", "pins", 1, interrupted)
    threads = [threading.Thread(target=fetch.part, args=("part", "pins", 1, fill)) for _ in "ab"]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert fetched == [[]]


def test_offline_is_a_boolean(monkeypatch):
    monkeypatch.setenv("TUNE_TOOLCHAIN", "parts")
    monkeypatch.setenv("TUNE_OFFLINE", "true")
    with pytest.raises(TuneError, match="--offline forbids"):
        fetch.part("part", "pins", 1, lambda folder: None)
    monkeypatch.setenv("TUNE_OFFLINE", "0")
    assert fetch.part("part", "pins", 1, lambda folder: None).is_dir()


def test_full_disk_is_not_blamed_on_the_network():
    pip = "Could not install packages due to an OSError: [Errno 28] No space left on device"
    assert "TUNE_TOOLCHAIN" in str(fetch.failed("x", pip))
    assert "network" not in str(fetch.failed("x", pip))
    assert "network" in str(fetch.failed("x", "Connection refused"))
