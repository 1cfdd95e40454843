import pytest

from tests import rig


@pytest.fixture(scope="module")
def built(request):
    """The trials of the module's `CASES`, compiled together."""
    return rig.build_all(request.module.CASES.values())
