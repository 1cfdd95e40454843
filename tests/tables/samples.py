"""Small tables of both kinds."""

import csv
from pathlib import Path

import pytest

SHARED = Path(__file__).parents[3] / "shared/data"
needs_shared = pytest.mark.skipif(not SHARED.is_dir(), reason="AITER's tables are not here")

# The first two are on AITER's rowwise list, as 34 and 78. The third is on no list.
WIDE = "a8w8_rowwise_256x16x64x512_16x16_1x1_32x8x1_32x8x1_1x16x1x16_4x4x1_1x1_intrawave_v3"
SMALL = "a8w8_rowwise_64x16x16x128_16x16_1x1_8x8x1_8x8x1_1x16x1x4_4x4x1_1x1_interwave_v2"
UNLISTED = "a8w8_rowwise_64x16x32x128_16x16_1x2_8x8x1_8x8x1_1x16x1x4_4x4x1_1x1_intrawave_v1"
STAGE_1 = (
    "moe_ck2stages_gemm1_256x32x64x128_1x4_MulABScale_v1_Nswizzle0_Quant2_MulRoutedWeight0_silu"
    "_F8_F8_B16"
)
STAGE_2 = (
    "moe_ck2stages_gemm2_256x32x64x128_1x4_MulABScaleExpertWeight_v1_Nswizzle0_Quant2"
    "_MulRoutedWeight1_F8_F8_B16"
)


def write(path, *records):
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w", newline="") as file:
        columns = list(dict.fromkeys(name for record in records for name in record))
        writer = csv.DictWriter(file, columns, lineterminator="\n")
        writer.writeheader()
        writer.writerows(records)
    return path


def read(path):
    with Path(path).open(newline="") as file:
        return list(csv.DictReader(file))


def contents(folder):
    files = (path for path in Path(folder).rglob("*") if path.is_file())
    return {str(p.relative_to(folder)): p.read_bytes() for p in files if ".tune" not in p.parts}


def ours(**changes):
    shape = {"gfx": "gfx942", "cu_num": 304, "M": 16, "N": 512, "K": 7168, "dtype": "int8"}
    return shape | {"backend": "ck", "kernelName": WIDE, "split_k": 1, "us": 10} | changes


def our_moe(**changes):
    shape = {"tokens": 16, "model_dim": 1024, "inter_dim": 256, "experts": 8, "topk": 2}
    kernel = {"backend": "ck", "kernelName": f"{STAGE_1}+{STAGE_2}", "split_k": 1, "us": 30}
    return {"gfx": "gfx942", "cu_num": 304, **shape, "dtype": "fp8", **kernel} | changes


def theirs(**changes):
    """A row of AITER's current rowwise table."""
    shape = {"gfx": "gfx942", "cu_num": 304, "M": 16, "N": 512, "K": 7168}
    kernel = {"q_dtype_w": "torch.int8", "kernelId": 34, "splitK": 0, "us": 10, "kernelName": WIDE}
    return shape | kernel | {"tflops": 11.7, "bw": 380.1, "errRatio": 0.0} | changes


def their_moe(**changes):
    fp8 = "torch.float8_e4m3fnuz"
    return {
        **{"gfx": "gfx942", "cu_num": 304, "token": 16, "model_dim": 1024, "inter_dim": 256},
        **{"expert": 8, "topk": 2, "act_type": "ActivationType.Silu", "dtype": "torch.bfloat16"},
        **{"q_dtype_a": fp8, "q_dtype_w": fp8, "q_type": "QuantType.per_Token", "use_g1u1": 1},
        **{"doweight_stage1": 0, "block_m": 32, "ksplit": 0, "us1": 20, "kernelName1": STAGE_1},
        **{"err1": "0.0%", "us2": 10, "kernelName2": STAGE_2, "err2": "0.3%", "us": 30},
        **{"run_1stage": 0, "xbf16": 0, "flat": 0, "tflops": 1.7, "bw": 210.0, "_tag": ""},
    } | changes


def without(record, *names):
    return {name: value for name, value in record.items() if name not in names}


def old(record):
    """As the release on PyPI has it."""
    is_moe = "token" in record
    return without(record, "gfx", "xbf16", "flat", "_tag", *([] if is_moe else ["q_dtype_w"]))
