"""`tuner.gemm` with each scale layout, as a user would prepare it."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import tuner
from tests import rig
from tests.backends.ck import test_gemm_block, test_gemm_mx
from tests.tables.access import put_rows
from tuner.devices import DEFAULT_TARGET
from tuner.kernels.candidate import Candidate
from tuner.ops.gemm import Gemm
from tuner.runtime import gemm as runtime
from tuner.runtime import plans
from tuner.tables.row import Row

FP8, FP4 = torch.float8_e4m3fnuz, torch.float4_e2m1fn_x2


@pytest.fixture
def serve(tmp_path, monkeypatch):
    """Makes `tuner.gemm` run on the rig, with a table whose rows name the case's kernel."""

    def serve(device=DEFAULT_TARGET, case=None, sizes=()):
        gpu = rig.open_gpu(device=device) if case else rig.CpuGpu(0, device.folder, with_hip=False)
        monkeypatch.setattr(plans, "open_gpu", lambda where: gpu)
        monkeypatch.setattr(plans, "_settings", {})
        for M in sizes:
            row = Row.of(gpu.device, case[0].resized(M), case[1], us="1")
            put_rows(tmp_path, row)
        tuner.configure(tmp_path)
        torch.manual_seed(0)
        return gpu.where

    yield serve
    tuner.configure()


def assert_close(result, expected):
    assert result.shape == expected.shape
    assert (result.cpu() - expected).norm() < 0.006 * expected.norm()


@pytest.mark.slow
def test_preshuffled_block_scales_are_read_by_their_strides(serve):
    where = serve(case=test_gemm_block.CASES["preshuffled"], sizes=(1, 5))
    # As many rows as scale blocks, so that the shape says nothing about the order.
    x, w = torch.randn(5, 640).to(FP8), torch.randn(144, 640).to(FP8)
    x_scale, w_scale, bias = torch.rand(5, 5), torch.rand(2, 5), torch.randn(144).bfloat16()
    weights = w.float() * torch.kron(w_scale, torch.ones(128, 128))[:144]
    expected = (x.float() * x_scale.repeat_interleave(128, 1)) @ weights.T + bias

    def run(x, x_scale):
        tensors = (x, tuner.shuffle_weight(w), x_scale, w_scale, bias)
        return tuner.gemm(*(tensor.to(where) for tensor in tensors), preshuffled=True)

    by_columns = x_scale.T.contiguous().T
    assert_close(run(x, by_columns), expected)
    assert_close(run(x[None], by_columns[None]), expected[None])
    assert_close(run(x[:1], x_scale[:1]), expected[:1])


@pytest.mark.slow
def test_mxfp4_is_served_with_the_public_helpers(serve):
    case = test_gemm_mx.PROBLEM, Candidate("ck", test_gemm_mx.SMALL)
    where = serve(test_gemm_mx.MI355X, case, sizes=[34])

    def operand(rows):
        codes, exponents = torch.randint(16, (rows, 1280)), torch.randint(-3, 2, (rows, 40))
        sign, exponent, mantissa = codes // 8, codes // 2 % 4, codes % 2
        size = torch.where(exponent == 0, mantissa / 2, (1 + mantissa / 2) * 2.0 ** (exponent - 1))
        values = (1 - 2 * sign) * size * (2.0**exponents).repeat_interleave(32, 1)
        packed = (codes[:, ::2] + 16 * codes[:, 1::2]).byte().to(where).view(FP4)
        return values, packed, tuner.shuffle_scales((exponents + 127).byte().to(where))

    (x_values, x, x_scale), (w_values, w, w_scale) = operand(34), operand(96)
    bias = (50 * torch.randn(96)).bfloat16()
    tensors = (x.view(2, 17, -1), tuner.shuffle_weight(w), x_scale, w_scale, bias.to(where))
    expected = x_values @ w_values.T + bias
    assert_close(tuner.gemm(*tensors, preshuffled=True), expected.view(2, 17, 96))


@pytest.mark.parametrize(
    ("x_shape", "x_scale", "w_scale", "preshuffled", "message"),
    [
        ((6, 512), (6, 4), (2, 4), True, "need a column-major x_scale"),
        ((6, 512), (1, 6, 4), (2, 4), True, r"must be \[6, 4\]"),
        ((6, 512), (4, 6), (2, 4), False, r"must be \[6, 4\]"),
        ((2, 3, 512), (4, 6), (2, 4), False, r"must be \[6, 4\]"),
        ((6, 512), (6, 4), (4, 2), False, r"must be \[2, 4\]"),
        ((6, 512), (6, 4), (256, 4), False, r"must be \[2, 4\]"),
        ((6, 512), (6, 1), (1,), False, r"must be \[256, 1\]"),
        ((6, 512), (1,), (256, 1), False, r"must be \[6, 1\]"),
        ((6, 200), (6, 2), (2, 2), False, "not a multiple of the scale block"),
    ],
)
def test_scales_that_could_be_misread_are_refused(
    serve, x_shape, x_scale, w_scale, preshuffled, message
):
    serve()
    x, w = torch.zeros(x_shape, dtype=FP8), torch.zeros(256, x_shape[-1], dtype=FP8)
    with pytest.raises(tuner.TuneError, match=message):
        tuner.gemm(x, w, torch.ones(x_scale), torch.ones(w_scale), preshuffled=preshuffled)


@pytest.mark.parametrize(
    ("preshuffled", "message"),
    [(False, "pass preshuffled=True"), (True, r"x_scale is \[6, 32\].*tuner.shuffle_scales")],
)
def test_fp4_that_was_not_shuffled_is_refused(serve, preshuffled, message):
    serve(test_gemm_mx.MI355X)
    x, w = (torch.zeros(rows, 512, dtype=torch.uint8).view(FP4) for rows in (6, 64))
    scales = (torch.zeros(rows, 32, dtype=torch.uint8) for rows in (6, 64))
    with pytest.raises(tuner.TuneError, match=message):
        tuner.gemm(x, w, *scales, preshuffled=preshuffled)


@given(
    st.sampled_from(["tensor", "rowwise", "block"]),
    st.sampled_from([1, 2, 3]),
    st.sampled_from([1, 2, 3, 128, 129, 256]),
    st.sampled_from([128, 256, 384]),
    st.sampled_from([1, 2]),
    st.booleans(),
)
def test_every_layout_is_read_as_it_was_meant(scale, M, N, K, B, squeezed):
    meant = Gemm(M=M, N=N, K=K, B=B, dtype="int8", scale=scale)
    batch = meant.out_shape[:-2]
    x, w = (torch.ones(*batch, rows, K, dtype=torch.int8) for rows in (M, N))
    scales = [torch.rand(shape) + 1 for shape in meant.scale_shapes]
    given = [tensor.squeeze() if squeezed else tensor for tensor in scales]
    read = runtime._describe("gfx942", x, w, *given, None, None, None, False)
    as_read = [tensor.view(shape) for tensor, shape in zip(given, read.scale_shapes, strict=True)]
    assert torch.equal(
        *read.workload().reference(x, w, *as_read, None, None),
        *meant.workload().reference(x, w, *scales, None, None),
    )
