from dataclasses import replace

import pytest
from click.testing import CliRunner

from tuner import devices
from tuner.cli import tune
from tuner.devices import CARDS, GIB, KIB, MIB, Architecture, Device, MatrixUnit
from tuner.kernels import registry
from tuner.ops.gemm import Gemm
from tuner.ops.moe import Moe
from tuner.ops.schemes import Scaling


def test_block_in_the_scale_column_is_read_by_the_type():
    fp8, fp4 = (Gemm(M=1, N=256, K=1024, dtype=dtype, scale="block") for dtype in ("fp8", "fp4"))
    assert (fp8.scheme.scaling, fp8.scheme.block_k) == (Scaling.BLOCK, 128)
    assert (fp4.scheme.scaling, fp4.scheme.block_k) == (Scaling.MICRO, 32)


@pytest.mark.parametrize("card", ["mi300x", "mi355x", "h100"])
@pytest.mark.parametrize("preshuffle", [False, True])
def test_no_family_takes_a_scheme_that_it_does_not_list(card, preshuffle):
    gemm = Gemm(M=16, N=256, K=1024, dtype="fp8", preshuffle=preshuffle)
    moe = Moe(tokens=8, model_dim=256, inter_dim=256, experts=4, topk=2, dtype="fp8")
    moe = replace(moe, preshuffle=preshuffle)
    mxfp8 = [replace(problem, scale="block32") for problem in (gemm, moe)]
    for problem in (*mxfp8, replace(gemm, scale="block32", B=2)):
        assert not registry.families_for(problem, CARDS[card], registry.OWN_BACKENDS)


@pytest.fixture
def radeon(monkeypatch):
    """Adds a GPU with another matrix unit and wave size, as an edit of `devices.py` would."""
    facts = Architecture("amd", MatrixUnit.WMMA, 32, 64 * KIB, 98304, {"bf16": 512, "fp16": 512})
    monkeypatch.setitem(devices.ARCHITECTURES, "gfx1100", facts)
    monkeypatch.setitem(CARDS, "rx", Device("gfx1100", 96, "RX", 2500, 960, 24 * GIB, 96 * MIB))
    yield
    devices.describe.cache_clear()


@pytest.mark.parametrize("backend", ["ck", "triton"])
@pytest.mark.parametrize(
    "shape",
    [
        "gemm --M 16 --N 256 --K 256",
        "moe --tokens 8 --model-dim 256 --inter-dim 256 --experts 4 --topk 2",
        "attention --batch 1 --heads 2 --seq 64 --head-dim 64",
        "norm --M 8 --N 256",
    ],
)
def test_gpu_with_another_matrix_unit_is_refused_clearly(radeon, shape, backend):
    command = f"{shape} --dtype bf16 --target gfx1100 --backend {backend} --list 1"
    result = CliRunner().invoke(tune, command.split())
    assert result.exit_code == 2
    assert f"no kernel family in {backend} runs" in result.output
    assert "on gfx1100" in result.output
