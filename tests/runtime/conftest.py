import pytest
import torch

import tuner
from tests import rig
from tuner.runtime import plans


@pytest.fixture
def on_the_cpu(tmp_path, monkeypatch):
    """The torch functions run the vendor's kernels on CPU tensors, and log their misses."""
    monkeypatch.setattr(plans, "open_gpu", lambda _: rig.CpuGpu(0, "h100", with_hip=False))
    monkeypatch.setenv("TUNE_CACHE", str(tmp_path / "cache"))
    tuner.configure(tmp_path, miss_log=tmp_path / "misses")
    torch.manual_seed(0)
    yield
    tuner.configure()
