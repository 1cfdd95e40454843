"""Small tables and a stand-in for AITER's folders, for the tests of shapes and coverage."""

import json
from pathlib import Path

from tests.tables.access import put_rows
from tuner.backends.ck import pinned
from tuner.devices import DEFAULT_TARGET
from tuner.kernels.candidate import Candidate
from tuner.ops.gemm import Gemm
from tuner.tables.layout import DISPATCH, PREDICTED
from tuner.tables.row import Row

KERNEL = "a8w8_rowwise_256x128x128x128_32x32_2x2_8x32x1_8x32x1_1x32x1x8_8x8x1_1x1_intrawave_v3"
BLOCK_KERNEL = (
    "a8w8_blockscale_1x128x128_256x128x128x128_16x16_32x32_2x2_8x32x1_8x32x1_1x32x1x8_8_1x1"
    "_intrawave_v3"
)
BLOCK_TABLE = "a8w8_blockscale_tuned_gemm.csv"


def write(name, *lines):
    path = Path(name)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(f"{line}\n" for line in lines))
    return path


def miss(m, n, k, table=BLOCK_TABLE):
    return (
        f"[aiter] shape is M:{m}, N:{n}, K:{k}, not found tuned config in /run/configs/{table}, "
        "will use default config!"
    )


def block(m, n=512, k=7168):
    return Gemm(M=m, N=n, K=k, dtype="fp8", scale="block")


def add_row(problem, kernel=KERNEL, device=DEFAULT_TARGET, backend="ck", kind=DISPATCH, **cells):
    time = "" if kind is PREDICTED else "5000"
    row = Row.of(
        device,
        problem.with_device_defaults(device),
        Candidate(backend, kernel, 1),
        **{"us": time} | cells,
    )
    put_rows("results", row, name=kind)


def add_raced(problem, kernel=KERNEL, **cells):
    """Adds a row to AITER's table, whose `baseline_us` is the time of AITER's own op."""
    add_row(problem, kernel, kind="aiter", baseline="aiter public_op", scope="ck", **cells)


def aiter(sizes=(), *, n=512, cu_num=304, is_current=True):
    """Real sources, and block-scale rows of these sizes in a model's file."""
    header = "gfx," * is_current + "cu_num,M,N,K,kernelId,splitK,us,kernelName"
    kernel = BLOCK_KERNEL.replace("v3", "v1")
    rows = ("gfx942," * is_current + f"{cu_num},{m},{n},7168,0,0,9.5,{kernel}" for m in sizes)
    write(f"aiter/aiter/configs/model_configs/x_{BLOCK_TABLE}", header, *rows)
    if not (sources := Path("aiter/aiter_meta")).exists():
        sources.symlink_to(pinned.aiter_release() / "aiter_meta")
    return Path("aiter")


def document(result, exit_code=0):
    assert result.exit_code == exit_code, result.stderr
    return json.loads(result.stdout)


def refusal(result):
    assert result.exit_code == 2, result.output
    return result.stderr
