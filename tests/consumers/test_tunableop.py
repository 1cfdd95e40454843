import json
import os
from pathlib import Path

import pytest

from tests import rig
from tests.aiter.support import source
from tests.tables.samples import our_moe, ours, read, write
from tuner.backends.vendor import solutions
from tuner.cli import tuning
from tuner.kernels.candidate import Candidate
from tuner.measure.bench import GpuBench

TABLE = "results/gfx942_cu304/gemm.csv"
ROCM = (
    "GCN_ARCH_NAME=gfx942:sramecc+:xnack-|HIPBLASLT_VERSION=100200-7e32d53eb1|HIP_VERSION=702"
    "|PT_VERSION=2.9.1|ROCBLAS_VERSION=5.2.0.7e32d53eb1"
)
OLDER = ROCM.replace("100200", "100100")


def vendor(solution=None, M=16, libraries=ROCM, **changes):
    kernel = solutions.Solution(solution, M, solutions.libraries_hash(libraries)).kernel
    row = ours(M=M, dtype="bf16", backend="vendor", kernelName=kernel if solution else "torch")
    return row | {"libraries": libraries, "date": "2026-08-22T14:30:00Z"} | changes


def exported(tune):
    return json.loads(tune("export --to tunableop --json").stdout)["rows"]


def test_file_has_the_validators_and_each_kind_of_call_for_every_gpu(tune):
    write(
        TABLE,
        vendor("Gemm_Hipblaslt_1219"),
        vendor("Gemm_Rocblas_-621294427", M=32, bias=1),
        vendor(M=64, B=3, us=25),
        vendor("Gemm_Hipblaslt_7", M=8, dtype="fp8"),
    )
    tune("export --to tunableop")
    named = Path(source("export/apply.sh", dict(os.environ))["PYTORCH_TUNABLEOP_FILENAME"])
    (text,) = {named.with_stem(f"{named.stem}{gpu}").read_text() for gpu in range(8)}
    assert Path("export/tunableop_results0.csv").read_text() == text
    assert sorted(text.splitlines()[1:]) == [
        "GemmAndBiasTunableOp_BFloat16_TN,tn_512_32_7168_ld_7168_7168_512,"
        "Gemm_Rocblas_-621294427,0.01",
        "GemmStridedBatchedTunableOp_BFloat16_TN,tn_512_64_7168_B_3_ld_7168_7168_512,Default,0.025",
        "GemmTunableOp_BFloat16_TN,tn_512_16_7168_ld_7168_7168_512,Gemm_Hipblaslt_1219,0.01",
        "ScaledGemmTunableOp_Float8_e4m3fnuz_Float8_e4m3fnuz_BFloat16_TN,"
        "tn_512_8_7168_ld_7168_7168_512_rw_1_bias_None,Gemm_Hipblaslt_7,0.01",
        "Validator,GCN_ARCH_NAME,gfx942:sramecc+:xnack-",
        "Validator,HIPBLASLT_VERSION,100200-7e32d53eb1",
        "Validator,HIP_VERSION,702",
        "Validator,PT_VERSION,2.9.1",
        "Validator,ROCBLAS_VERSION,5.2.0.7e32d53eb1",
    ]


def test_each_row_that_is_held_back_has_its_cause(tune):
    causes = {
        "exported": vendor("Gemm_Hipblaslt_1", M=1),
        "does not say which versions": vendor("Gemm_Hipblaslt_2", M=2) | {"libraries": ""},
        "the newest row has other": vendor("Gemm_Hipblaslt_3", 3, OLDER, date="2026-01-01"),
        "than `libraries` names": vendor("Gemm_Hipblaslt_4", M=4) | {"libraries": OLDER},
        "holds only for M=5": vendor("Gemm_Hipblaslt_5", M=5) | {"M": 6},
        "bad time": vendor(M=7, us=-1),
        "--for tunableop": ours(M=8, dtype="fp8"),
        "takes only 16-bit": vendor(M=9, dtype="int8"),
    }
    write(TABLE, *causes.values())
    found = exported(tune)
    for line, cause in enumerate(causes, 2):
        assert [places for title, places in found.items() if cause in title] == [
            [f"{TABLE}:{line}"]
        ]
    assert Path("export/tunableop_results0.csv").read_text().count("TunableOp_") == 1


def open_bench(index):
    return GpuBench(rig.CpuGpu(index, with_hip=False))


@pytest.mark.slow
def test_tuning_again_gives_an_older_row_the_versions_that_it_lacks(tune, monkeypatch):
    monkeypatch.setattr(tuning, "open_executor", lambda *_: rig.executor(1, open_bench))
    flags = "gemm --M 16 --N 32 --K 64 --dtype bf16 --backend vendor"
    assert tune(flags).exit_code == 0
    (row,) = read(TABLE)
    assert row.pop("libraries") == rig.CpuGpu.libraries
    write(TABLE, row)
    assert "exported" not in exported(tune)
    assert tune(flags).exit_code == 0
    assert "exported" in exported(tune)


def test_with_no_vendor_winner_nothing_is_written(tune):
    write("results/gfx942_cu304/moe.csv", our_moe())
    done = tune("export --to tunableop")
    assert (done.exit_code, done.stdout.splitlines()[-1]) == (1, "Nothing to export.")
    assert not Path("export").exists()


def test_an_export_replaces_its_own_files_and_not_torchs(tune):
    write(TABLE, vendor())
    assert [tune("export --to tunableop").exit_code for _ in range(2)] == [0, 0]
    Path("tunableop_results3.csv").write_text("Validator,PT_VERSION,2.9.1\n")
    assert "is not from an export" in tune("export --to tunableop -o .").stderr
    assert not Path("tunableop_results0.csv").exists()


def test_hipblaslts_index_comes_with_its_version_where_that_is_known():
    def solution(name, libraries):
        candidate = Candidate("vendor", vendor(name)["kernelName"])
        return solutions.hipblaslt_solution(candidate, libraries)

    assert solution("Gemm_Hipblaslt_1219", ROCM) == (1219, "100200-7e32d53eb1")
    assert solution("Gemm_Hipblaslt_1219", "") == solution("Gemm_Hipblaslt_1219", OLDER)
    assert solution("Gemm_Hipblaslt_1219", "") == (1219, None)
    assert solution("Gemm_Rocblas_-5", ROCM) is solution(None, ROCM) is None
