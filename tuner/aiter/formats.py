"""AITER's families of tables: their files, their columns, and their shapes in our terms."""

import enum
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from pathlib import PurePath

from tuner import dtypes, values
from tuner.errors import TuneError
from tuner.ops.gemm import Gemm
from tuner.ops.moe import Moe
from tuner.ops.problem import Problem

_MNK = ("M", "N", "K")
_RESULT = ("kernelId", "splitK", "us", "kernelName", "tflops", "bw", "errRatio")
_QUANT_TYPES = {
    "No": "none",
    "per_Tensor": "tensor",
    "per_Token": "rowwise",
    "per_1x128": "block",
    "per_1x32": "block32",
}
_MOE_COLUMNS = {
    "token": "tokens",
    "model_dim": "model_dim",
    "inter_dim": "inter_dim",
    "expert": "experts",
    "topk": "topk",
    "act_type": "activation",
    "dtype": "out_dtype",
    "q_dtype_a": "dtype",
    "q_dtype_w": "weight_dtype",
    "q_type": "scale",
    "use_g1u1": "gated",
    "doweight_stage1": "weight_first",
}


class Split(enum.Enum):
    """What the number in a `splitK` column means."""

    LOG2 = enum.auto()
    COUNT = enum.auto()
    """0 stands for 1."""
    IGNORED = enum.auto()
    """The kernel runs unsplit, whatever the row says."""

    def read(self, number: int) -> int:
        if self is Split.LOG2:
            return 1 << number
        return max(number, 1) if self is Split.COUNT else 1

    def write(self, split_k: int) -> int | None:
        """None where the column cannot say it."""
        number = split_k if self is Split.COUNT and split_k > 1 else split_k.bit_length() - 1
        return number if self.read(number) == split_k else None


@dataclass(frozen=True, eq=False)
class Format:
    """One of AITER's tables, in its current layout."""

    name: str
    stem: str
    """The tuned file's name without `.csv`."""
    variable: str
    """The environment variable that names the files to load."""
    shape_columns: tuple[str, ...]
    result_columns: tuple[str, ...]
    split: Split
    """For the rows of CK kernels; see `split_of`."""
    ck_prefix: str = ""
    """How the names of its CK kernels start. Empty if it has none."""
    implied: Mapping[str, str] = field(default_factory=dict)
    """Our cells that the table leaves unsaid."""

    @property
    def file_name(self) -> str:
        return f"{self.stem}.csv"

    @property
    def columns(self) -> tuple[str, ...]:
        return ("gfx", "cu_num", *self.shape_columns, *self.result_columns)

    @property
    def problem_type(self) -> type[Problem]:
        return Moe if self is MOE else Gemm

    @property
    def axis(self) -> str:
        return "token" if self is MOE else "M"

    @property
    def module(self) -> str:
        """What AITER builds from this table. MoE has a module of this prefix for each type."""
        if self is MOE:
            return "module_moe_ck2stages"
        kind, is_batched, _ = self.name.partition("_batched")
        return f"module_batched_gemm_{kind}" if is_batched else f"module_gemm_{kind}"

    @property
    def source_folder(self) -> str:
        """Under `csrc`."""
        return "ck_gemm_moe_2stages_codegen" if self is MOE else f"ck{self.module[len('module') :]}"

    def split_of(self, backend: str) -> Split:
        return self.split if backend in ("ck", "cktile") or self is A4W4 else Split.COUNT

    def problem(self, cells: Mapping[str, str], place: str) -> Problem:
        """From the shape cells of a table, an untuned list or a log line; others are ignored."""
        given = {name: cells.get(name, "").strip() for name in self.shape_columns}
        for name in self.shape_columns:
            if not given[name] and name not in ("q_dtype_w", *BF16.shape_columns[3:]):
                raise TuneError(f"{place}: {name} is missing; {self.file_name} needs it")
        if self is MOE:
            return _moe(given, place)
        ours = {"q_dtype_w": "dtype", "outdtype": "out_dtype", "bpreshuffle": "preshuffle"}
        shape = {**self.implied, **{ours.get(n, n): text for n, text in given.items() if text}}
        if self is BF16 and re.search("float8|int8|fp8", shape["dtype"].lower()):
            shape["scale"] = "tensor"
        return Gemm.from_cells(shape, place)

    def cells(self, problem: Problem, gfx: str) -> dict[str, str]:
        """The shape cells, spelt as AITER spells them on this GPU."""
        found = _moe_cells(problem, gfx) if isinstance(problem, Moe) else _gemm_cells(problem, gfx)
        return {name: found[name] for name in self.shape_columns}


ROWWISE = Format(
    "a8w8", "a8w8_tuned_gemm", "AITER_CONFIG_GEMM_A8W8",
    (*_MNK, "q_dtype_w"), _RESULT, Split.LOG2,
    "a8w8_rowwise_", {"dtype": "int8"},
)  # fmt: skip
PRESHUFFLE = Format(
    "a8w8_bpreshuffle", "a8w8_bpreshuffle_tuned_gemm", "AITER_CONFIG_GEMM_A8W8_BPRESHUFFLE",
    (*_MNK, "q_dtype_w"), ("libtype", *_RESULT), Split.LOG2,
    "a8w8_bpreshuffle_", {"dtype": "fp8", "preshuffle": "1"},
)  # fmt: skip
BLOCKSCALE = Format(
    "a8w8_blockscale", "a8w8_blockscale_tuned_gemm", "AITER_CONFIG_GEMM_A8W8_BLOCKSCALE",
    _MNK, ("libtype", *_RESULT), Split.LOG2,
    "a8w8_blockscale_1x", {"dtype": "fp8", "scale": "block"},
)  # fmt: skip
BLOCKSCALE_PRESHUFFLE = Format(
    "a8w8_blockscale_bpreshuffle", "a8w8_blockscale_bpreshuffle_tuned_gemm",
    "AITER_CONFIG_GEMM_A8W8_BLOCKSCALE_BPRESHUFFLE",
    _MNK, ("libtype", *_RESULT), Split.IGNORED,
    "a8w8_blockscale_bpreshuffle_", {"dtype": "fp8", "scale": "block", "preshuffle": "1"},
)  # fmt: skip
A4W4 = Format(
    "a4w4_blockscale", "a4w4_blockscale_tuned_gemm", "AITER_CONFIG_GEMM_A4W4",
    _MNK, _RESULT, Split.LOG2,
    "a4w4_blockscale_", {"dtype": "fp4", "preshuffle": "1"},
)  # fmt: skip
BATCHED = Format(
    "a8w8_batched", "a8w8_tuned_batched_gemm", "AITER_CONFIG_A8W8_BATCHED_GEMM",
    ("B", *_MNK), _RESULT, Split.IGNORED,
    "a8w8_batched_rowwise_", {"dtype": "int8"},
)  # fmt: skip
BF16_BATCHED = Format(
    "bf16_batched", "bf16_tuned_batched_gemm", "AITER_CONFIG_BF16_BATCHED_GEMM",
    ("B", *_MNK), _RESULT, Split.IGNORED,
    "bf16_batched_", {"dtype": "bf16"},
)  # fmt: skip
BF16 = Format(
    "bf16", "bf16_tuned_gemm", "AITER_CONFIG_GEMM_BF16",
    (*_MNK, "bias", "dtype", "outdtype", "scaleAB", "bpreshuffle"),
    ("libtype", "solidx", "splitK", "us", "kernelName", "err_ratio", "tflops", "bw"), Split.COUNT,
    "", {"dtype": "bf16"},
)  # fmt: skip
MOE = Format(
    "fmoe", "tuned_fmoe", "AITER_CONFIG_FMOE",
    tuple(_MOE_COLUMNS),
    ("block_m", "ksplit", "us1", "kernelName1", "err1", "us2", "kernelName2", "err2", "us",
     "run_1stage", "xbf16", "flat", "tflops", "bw", "_tag"), Split.COUNT,
    "moe_ck2stages_",
)  # fmt: skip
FORMATS = (
    *(ROWWISE, PRESHUFFLE, BLOCKSCALE, BLOCKSCALE_PRESHUFFLE, A4W4),
    *(BATCHED, BF16_BATCHED, BF16, MOE),
)
COLUMNS = tuple(dict.fromkeys(name for format in FORMATS for name in format.columns))
"""Every column name of every family."""


OTHER_TABLES = {
    "tuned_fhmoe": "MoE with a shared expert of another type",
    "tuned_grouped_fmoe": "grouped MoE for gfx1250",
    "blockscale_mxscale_tuned": "batched fp8 GEMM with e8m0 scales",
    "chunk_gdn_h_opt_tuned": "the gated delta rule",
    "asm_a8w8_gemm": "the splits of int8 assembly in early releases",
}
"""The tables in AITER's folder that are for ops which we do not tune, by a part of their names."""


def other_table(file_name: str | PurePath) -> str | None:
    """What a tuned or untuned file is for, if it is one of `OTHER_TABLES`."""
    name = PurePath(file_name).name.lower().replace("untuned", "tuned")
    return next((purpose for part, purpose in OTHER_TABLES.items() if part in name), None)


def format_for(file_name: str | PurePath, columns: Collection[str] = ()) -> Format | None:
    """The family of a tuned or untuned file. Only two can be told by their columns."""
    name = PurePath(file_name).name.lower().replace("untuned", "tuned")
    if other_table(name):
        return None
    if "q_type" in columns or "tuned_fmoe" in name:
        return MOE
    if "scaleAB" in columns or "outdtype" in columns or "tuned_gemm_bf16" in name:
        return BF16
    return next((format for format in FORMATS if format.stem in name), None)


def format_of(problem: Problem) -> Format | None:
    """The table that AITER consults for such a problem. Most ignore bias and output type."""
    if isinstance(problem, Moe):
        return None if problem.preshuffle is False else MOE
    if not isinstance(problem, Gemm) or problem.grouped:
        return None
    if problem.B > 1:
        batched = {("int8", "rowwise", False): BATCHED, ("bf16", "none", False): BF16_BATCHED}
        return batched.get((problem.dtype, problem.scale, problem.preshuffle))
    if problem.scale == "rowwise":
        return PRESHUFFLE if problem.preshuffle else ROWWISE
    if problem.scale == "block" and problem.dtype == "fp8":
        return BLOCKSCALE_PRESHUFFLE if problem.preshuffle else BLOCKSCALE
    if problem.scale == "block":
        return A4W4 if problem.dtype == "fp4" and problem.preshuffle else None
    return BF16


def _moe(given: dict[str, str], place: str) -> Problem:
    shape = {_MOE_COLUMNS[name]: text for name, text in given.items()}
    shape["activation"] = _member(shape["activation"])
    scales = {name.lower(): scale for name, scale in _QUANT_TYPES.items()}
    scales["per_128x128"] = "block"
    if dtypes.SPELLINGS.get(shape["weight_dtype"].lower()) == "fp4":
        scales["per_1x32"] = "block"
    quant_type = values.read(values.one_of(*scales), _member(shape["scale"]), f"{place}: q_type")
    # AITER counts one GPU's experts, and with expert parallelism they can be fewer than topk.
    experts = values.read(values.size, shape["experts"], f"{place}: expert")
    ep = -(-values.read(values.size, shape["topk"], f"{place}: topk") // experts)
    shape |= {"scale": scales[quant_type], "experts": str(experts * ep), "ep": str(ep)}
    return Moe.from_cells(shape | {"preshuffle": "1"}, place)


def _member(text: str) -> str:
    """`Silu` from `ActivationType.Silu`, and from a log's `<ActivationType.Silu: 0>`."""
    return text.strip("<>'\"").partition(":")[0].rpartition(".")[2]


def _torch(dtype: str, gfx: str) -> str:
    return f"torch.{dtypes.torch_name(dtype, gfx)}"


def _moe_cells(problem: Moe, gfx: str) -> dict[str, str]:
    ours = problem.cells()
    is_mx = (problem.weight_dtype, problem.scale) == ("fp4", "block")
    scale = "block32" if is_mx else problem.scale
    return {theirs: ours[name] for theirs, name in _MOE_COLUMNS.items()} | {
        "expert": str(problem.local_experts),
        "act_type": f"ActivationType.{problem.activation.title().replace('_', '')}",
        "dtype": _torch(problem.out_dtype, gfx),
        "q_dtype_a": _torch(problem.dtype, gfx),
        "q_dtype_w": _torch(problem.weight_dtype, gfx),
        "q_type": next(f"QuantType.{n}" for n, found in _QUANT_TYPES.items() if found == scale),
    }


def _gemm_cells(problem: Problem, gfx: str) -> dict[str, str]:
    assert isinstance(problem, Gemm)
    return {
        **{name: str(getattr(problem, name)) for name in ("B", *_MNK, "bias")},
        **dict.fromkeys(("q_dtype_w", "dtype"), _torch(problem.dtype, gfx)),
        "outdtype": _torch(problem.out_dtype, gfx),
        "scaleAB": str(problem.scale != "none"),
        "bpreshuffle": str(problem.preshuffle),
    }
