"""`tuner.gemm` on tensors as a server holds them, served by the vendor's kernels."""

import pytest
import torch

import tuner

pytestmark = pytest.mark.usefixtures("on_the_cpu")


def operands(dtype, M=8):
    """Square, so that a bias along the wrong side would fit."""
    x, w = (torch.randint(-3, 4, (rows, 16)).to(dtype) for rows in (M, 8))
    scales = (torch.ones(M), torch.ones(8)) if dtype == torch.int8 else (None, None)
    return x, w, *scales


@pytest.mark.parametrize("shape", [(8, 1), (1, 8), (1, 1, 8)], ids=str)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.int8], ids=str)
@pytest.mark.parametrize("M", [0, 8])
def test_bias_goes_along_the_columns_whatever_its_dimensions_of_one(M, dtype, shape):
    x, w, *scales = operands(dtype, M)
    bias = torch.arange(8).bfloat16()
    out = tuner.gemm(x, w, *scales, bias.view(shape))
    assert torch.equal(out, (x.float() @ w.float().T + bias).bfloat16())


@pytest.mark.parametrize(
    ("x", "w", "row_counts"),
    [((), (8, 16), None), ((4, 0), (8, 0), None), ((4, 16), (8, 16), torch.tensor([2]).int())],
    ids=["a number", "no K", "row counts without groups"],
)
def test_shapes_that_are_no_product_are_refused(x, w, row_counts):
    with pytest.raises(tuner.TuneError, match=r"give .* \[B, M, K\] and \[B, N, K\]"):
        tuner.gemm(torch.ones(x).half(), torch.ones(w).half(), row_counts=row_counts)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.int8], ids=str)
def test_parameter_is_served_and_its_gradient_is_refused_not_lost(dtype):
    (x, *rest), bias = operands(dtype), torch.arange(8).bfloat16()
    out = tuner.gemm(x[None], *rest, torch.nn.Parameter(bias)).add_(1)
    assert torch.equal(out[0], tuner.gemm(x, *rest, bias) + 1)
    with pytest.raises(RuntimeError, match="no autograd formula"):
        out.sum().backward()


def test_autocast_changes_no_type():
    x, w, *_ = operands(torch.float16)
    with torch.autocast("cpu", torch.bfloat16):
        outs = [tuner.gemm(x, w) for _ in ("checked", "planned")]
    assert [out.dtype for out in outs] == [torch.float16] * 2
    assert torch.equal(outs[0], x @ w.T)


def test_cache_that_cannot_take_the_record_of_a_check_does_not_stop_the_call(tmp_path):
    (tmp_path / "cache").mkdir()
    (tmp_path / "cache/checked").touch()
    x, w, *_ = operands(torch.float16)
    assert torch.equal(tuner.gemm(x, w), x @ w.T)
