"""How fast `tune shapes` reads a log, and in how much memory: python -m benchmarks.logs"""

import argparse
import os
import random
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

MB = 10**6
LAYERS = ((2112, 7168), (3072, 1536), (4096, 512), (7168, 2048), (512, 7168), (7168, 256))
MAX_TOKENS = 16384
# Lines are drawn afresh up to this size, which holds nearly every distinct shape, then repeated.
FRESH_BYTES = 50 * MB


def _aiter(draw: random.Random, colour: tuple[str, str] = ("", "")) -> str:
    (n, k), rank = draw.choice(LAYERS), draw.randrange(8)
    return (
        f"{colour[0]}(Worker_TP{rank} pid={800 + rank}){colour[1]} [aiter] shape is "
        f"M:{draw.randint(1, MAX_TOKENS)}, N:{n}, K:{k}, not found tuned config in "
        "/tmp/aiter_configs/a8w8_blockscale_tuned_gemm.csv, will use default config!\n"
    )


def _coloured(draw: random.Random) -> str:
    return _aiter(draw, ("\x1b[1;36m", "\x1b[0;0m"))


def _server(draw: random.Random) -> str:
    if draw.random() < 0.1:
        return _coloured(draw)
    return (
        f"\x1b[1;36m(APIServer pid=1)\x1b[0;0m INFO: 10.0.0.{draw.randrange(256)}:"
        f'{draw.randrange(65536)} - "POST /v1/chat/completions HTTP/1.1" 200 OK\n'
    )


def _hipblaslt(draw: random.Random) -> str:
    n, k = draw.choice(LAYERS)
    return (
        f"hipblaslt-bench --api_method c -m {n} -n {draw.randint(1, MAX_TOKENS)} -k {k} "
        f"--lda {k} --ldb {k} --ldc {n} --ldd {n} --stride_a 0 --stride_b 0 --stride_c 0 "
        "--stride_d 0 --alpha 1.000000 --beta 0.000000 --transA T --transB N --batch_count 1 "
        "--a_type bf16_r --b_type bf16_r --c_type bf16_r --d_type bf16_r --scale_type f32_r "
        f"--compute_type f32_r --algo_method index --solution_index {draw.randrange(9999)}\n"
    )


def _tunable_op(draw: random.Random) -> str:
    n, k = draw.choice(LAYERS)
    return f"GemmTunableOp_BFloat16_TN,tn_{n}_{draw.randint(1, MAX_TOKENS)}_{k}_ld_{k}_{k}_{n}\n"


LOGS: dict[str, Callable[[random.Random], str]] = {
    "server log, 1 line in 10 a shape": _server,
    "AITER, every line a shape": _aiter,
    "AITER, every line a shape, coloured": _coloured,
    "hipBLASLt, every line a shape": _hipblaslt,
    "TunableOp, every line a shape": _tunable_op,
}


def _write(path: Path, line: Callable[[random.Random], str], size_bytes: int) -> None:
    draw = random.Random(0)
    with path.open("w") as log:
        for _ in range(min(size_bytes, FRESH_BYTES) // len(line(draw))):
            log.write(line(draw))
    with path.open("rb") as start, path.open("ab") as log:
        while log.tell() < size_bytes:
            log.write(start.read(MB))


def measure(*arguments: object) -> tuple[float, float]:
    """Returns the CPU seconds and peak MB of a whole `tune` command."""
    command = [sys.executable, "-m", "tuner", *map(str, arguments)]
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"{' '.join(command)} failed")
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024 / MB


def main(sizes_mb: tuple[int, ...] = (100, 1000)) -> None:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "server.log")
        for name, line in LOGS.items():
            _write(path, line, max(sizes_mb) * MB)
            for size_mb in sorted(sizes_mb, reverse=True):
                os.truncate(path, size_mb * MB)
                cpu_s, peak_mb = measure("shapes", path)
                print(
                    f"{name:36} {size_mb:5} MB {cpu_s:6.2f} CPU s "
                    f"{size_mb / cpu_s:5.0f} MB/s {peak_mb:4.0f} MB peak"
                )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sizes_mb", nargs="*", type=int, default=[100, 1000])
    main(tuple(parser.parse_args().sizes_mb))
