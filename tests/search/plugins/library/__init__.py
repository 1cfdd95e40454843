"""Scripted families in AITER's place: a rival, and kernels that only it can run."""

import contextlib
from unittest import mock

from tuner.kernels import registry


@contextlib.contextmanager
def registered():
    registry.families_of.cache_clear()
    with mock.patch.dict(registry.BACKENDS, aiter=__name__):
        yield
    registry.families_of.cache_clear()
