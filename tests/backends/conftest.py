import pytest

from tests import rig


@pytest.fixture(scope="module")
def built(request):
    """The trials of the module's `CASES`, compiled together."""
    return rig.build_all(request.module.CASES.values())


@pytest.fixture
def fresh(monkeypatch):
    """Forgets the toolchain that other tests found, and then the one that this test found."""
    rig.forget_toolchain()
    yield monkeypatch
    rig.forget_toolchain()
