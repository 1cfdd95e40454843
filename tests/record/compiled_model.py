"""A server in miniature: a worker process compiles a model, and captures a graph at each size.

It is the text of a program, so that the tests with and without a GPU record the same one.
"""

from tuner.ops.gemm import Gemm

SIZES = (1, 16, 48)
LAYERS = 3
PROGRAM = f"""
import multiprocessing
import torch.nn.functional as F

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def work():
    load_plugins()

    @torch.library.custom_op("server::down", mutates_args=())
    def down(x: torch.Tensor, w: torch.Tensor) -> torch.Tensor:
        return F.linear(x, w)

    down.register_fake(lambda x, w: x.new_empty(x.shape[0], w.shape[0]))

    def weights(*dims):
        return torch.randn(dims, device=DEVICE).mul(0.05).bfloat16()

    fp8, one = torch.float8_e4m3fn, torch.ones((), device=DEVICE)
    if torch.version.hip and "gfx942" in torch.cuda.get_device_properties(0).gcnArchName:
        fp8 = torch.float8_e4m3fnuz
    layers = [
        (weights(384, 256), weights(4, 64, 96), weights(512, 256).to(fp8), weights(256, 512))
        for _ in range({LAYERS})
    ]
    head, head_bias = weights(1024, 256), weights(1024)

    def forward(x):
        for qkv, heads, up, down_weights in layers:
            split = F.linear(x, qkv).view(-1, 4, 96).transpose(0, 1).contiguous()
            x = x + torch.bmm(split, heads.mT).transpose(0, 1).reshape(-1, 256)
            wide = torch._scaled_mm(x.to(fp8), up.T, one, one, out_dtype=torch.bfloat16)
            x = x + down(F.silu(wide), down_weights)
        return F.linear(x, head, head_bias)

    compiled = torch.compile(forward, dynamic=True, fullgraph=True, backend=BACKEND)
    for m in reversed({SIZES}):
        x = weights(m, 256)
        out = compiled(x)
        if DEVICE == "cuda":
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph):
                out = compiled(x)
            graph.replay()
        assert out.isfinite().all()


if __name__ == "__main__":
    worker = multiprocessing.get_context("spawn").Process(target=work)
    worker.start()
    worker.join()
    raise SystemExit(worker.exitcode)
"""
LAYERS_OF_EACH_SERIES = {
    Gemm(M=1, N=384, K=256, dtype="bf16"): LAYERS,
    Gemm(B=4, M=1, N=64, K=96, dtype="bf16"): LAYERS,
    Gemm(M=1, N=512, K=256, dtype="fp8", scale="tensor"): LAYERS,
    Gemm(M=1, N=256, K=512, dtype="bf16"): LAYERS,
    Gemm(M=1, N=1024, K=256, dtype="bf16", bias=True): 1,
}


def program(backend):
    return f"BACKEND = {backend!r}\n{PROGRAM}"


def assert_has_every_gemm(recording):
    expected = {series.resized(m) for series in LAYERS_OF_EACH_SERIES for m in SIZES}
    assert {call.problem for call in recording.calls} == expected
    assert recording.layers == LAYERS_OF_EACH_SERIES
    assert not recording.shapeless_ops
