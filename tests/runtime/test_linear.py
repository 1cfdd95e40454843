import copy
import pickle

import pytest
import torch
from torch import nn

import tuner
from tuner.runtime import linear

pytestmark = pytest.mark.usefixtures("on_the_cpu")


@pytest.fixture
def cpu_is_the_gpu(monkeypatch):
    monkeypatch.setattr(linear, "GPU_DEVICE_TYPE", "cpu")


@pytest.fixture
def dispatched(tmp_path):
    """Returns the lines of the miss log, which has one for each shape that dispatch saw."""
    log = tmp_path / "misses"
    return lambda: log.read_text().splitlines() if log.exists() else []


def model(dtype=torch.bfloat16):
    return nn.Sequential(nn.Linear(32, 64), nn.GELU(), nn.Linear(64, 16, bias=False)).to(dtype)


@pytest.mark.parametrize("compiled", [False, True])
def test_patched_model_gives_the_same_result_through_dispatch(cpu_is_the_gpu, dispatched, compiled):
    plain, x = model(), torch.randn(2, 3, 32).bfloat16()
    patched = tuner.patch(copy.deepcopy(plain))
    if compiled:
        patched = torch.compile(patched, backend="aot_eager", fullgraph=True)
    with torch.no_grad():
        torch.testing.assert_close(patched(x), plain(x))
    first, second = dispatched()
    assert '"N": "64", "K": "32"' in first
    assert '"N": "16", "K": "64"' in second


@pytest.mark.parametrize("where", ["cpu", "meta"])
def test_cpu_and_meta_tensors_are_left_to_torch(dispatched, where):
    with torch.no_grad():
        out = tuner.patch(model().to(where))(torch.ones(3, 32, device=where).bfloat16())
    assert out.shape == (3, 16)
    assert not dispatched()


def test_patched_model_still_trains(cpu_is_the_gpu):
    patched = tuner.patch(model())
    patched(torch.randn(3, 32).bfloat16()).sum().backward()
    assert patched[0].weight.grad.abs().sum() > 0


def test_fp32_and_autocast_to_another_type_are_left_to_torch(cpu_is_the_gpu, dispatched):
    with torch.no_grad():
        tuner.patch(model(torch.float32))(torch.ones(3, 32))
        with torch.autocast("cpu", torch.bfloat16):
            out = tuner.patch(model(torch.float16))(torch.ones(3, 32).half())
    assert out.dtype == torch.bfloat16
    assert not dispatched()


def test_subclass_keeps_its_own_forward_and_the_model_can_be_saved():
    class Doubling(nn.Linear):
        def forward(self, x):
            return 2 * super().forward(x)

    assert type(tuner.patch(Doubling(4, 4))) is Doubling
    restored = pickle.loads(pickle.dumps(tuner.patch(tuner.patch(model()))))
    model().load_state_dict(restored.state_dict())
    assert isinstance(restored[0], linear.TunedLinear)


def test_what_is_no_model_is_refused():
    with pytest.raises(tuner.TuneError, match="model is a dict"):
        tuner.patch({})
