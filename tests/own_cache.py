"""A pytest plugin for tests whose compiles are pretended."""

import pytest

from tuner.backends.ck.recipe import CkRecipe


@pytest.fixture
def own_cache(tmp_path, monkeypatch):
    """Keeps pretended builds out of the real cache, and needs no compiler."""
    monkeypatch.setenv("TUNE_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(CkRecipe, "toolchain", staticmethod(lambda: "pretended"))
    return tmp_path / "cache"
