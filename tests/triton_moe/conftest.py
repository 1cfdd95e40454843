import pytest

from tests.judge import releases


@pytest.fixture(autouse=True)
def _installed_servers(monkeypatch):
    """Puts the real wheels of both servers on the import path."""
    for name in releases.WHEELS:
        monkeypatch.syspath_prepend(releases.server(name))
