import hypothesis
import pytest
from click.testing import CliRunner

from tests import rig
from tuner import cli
from tuner.backends.ck import like_aiter

rig.prepare_environment()
hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60)
hypothesis.settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def _own_folder(tmp_path, monkeypatch):
    """No test sees the checkout's results, or the user's."""
    monkeypatch.chdir(tmp_path)
    for name in ("TUNE_RESULTS", "TUNE_MISS_LOG", "TUNE_OFFLINE"):
        monkeypatch.setenv(name, "")
    monkeypatch.setenv("COLUMNS", "1000")  # so that no sentence that a test looks for is folded


@pytest.fixture(autouse=True)
def _own_toolchain():
    """A test that named an AITER must not leave its CK and its flags to the next test."""
    yield
    if like_aiter.installed.cache_info().currsize and like_aiter.installed():
        rig.forget_toolchain()


@pytest.fixture
def tune():
    """Runs the command in this process. A traceback fails the test."""

    def run(*arguments):
        words = arguments[0].split() + [str(argument) for argument in arguments[1:]]
        return CliRunner().invoke(cli.tune, words, catch_exceptions=False)

    return run
