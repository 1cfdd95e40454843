"""Describes each of AITER's tuned CSV tables in a `Format`, and converts shapes to and from cells.

AITER has a table for each op, such as `a8w8_tuned_gemm.csv`. A row's key is the GPU and the shape,
and its other columns choose the kernel. A row's `libtype` says which library the kernel comes from,
such as `ck`, `cktile`, `asm` or `flydsl`. All code that reads, checks or exports these tables takes
the facts about them from here.
"""

import enum
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import PurePath
from typing import Any, NamedTuple

from tuner import dtypes, values
from tuner.aiter.deploy.sources import CK_HEADERS
from tuner.errors import TuneError
from tuner.ops.gemm import Gemm
from tuner.ops.moe import Moe
from tuner.ops.problem import Problem

LARGEST_IN_CPP = 20480
"""AITER's C++ lookup pads an M over 16,384 up to this size, and leaves a larger M as it is."""
FALLBACK_TAG = "flydsl_fallback"
"""The `_tag` of a MoE row that AITER reads only where FlyDSL is missing."""
MOE_OPS = "aiter/ops/moe_op.py"
"""AITER's file that names and builds the CK module of each type of MoE layer."""
_MNK = ("M", "N", "K")
_RESULT_COLUMNS = ("kernelId", "splitK", "us", "kernelName", "tflops", "bw", "errRatio")
_PACKED_INT4 = "torch.uint32"  # int4 weights with a scale for each row come eight to a word
# Maps each member of AITER's `QuantType` to our `scale`.
_QUANT_TYPES = {
    "No": "none",
    "per_Tensor": "tensor",
    "per_Token": "rowwise",
    "per_1x128": "block",
    "per_1x32": "block32",
}
# Maps each shape column of AITER's MoE table to the field of our `Moe`.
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
# Maps AITER's GEMM columns to the fields of our `Gemm`, where the names differ.
_GEMM_FIELDS = {"q_dtype_w": "dtype", "outdtype": "out_dtype", "bpreshuffle": "preshuffle"}
# Old tables and some log lines lack these shape columns.
_OPTIONAL_COLUMNS = ("q_dtype_w", "bias", "dtype", "outdtype", "scaleAB", "bpreshuffle")


class Split(enum.Enum):
    """What the number in a `splitK` column means."""

    LOG2 = enum.auto()
    """The log2 of the number of splits, so 3 means eight splits."""
    COUNT = enum.auto()
    """The number of splits itself, where 0 also means one split."""
    IGNORED = enum.auto()
    """The kernel runs unsplit, whatever the row says."""

    def read(self, number: int) -> int:
        """Returns the count of splits that a number in the column means."""
        if self is Split.LOG2:
            return 1 << number
        return max(number, 1) if self is Split.COUNT else 1

    def write(self, split_k: int) -> int | None:
        """Returns the column's number for a count of splits, or None if no number means it."""
        if self is Split.COUNT and split_k > 1:
            return split_k
        # The log2 of one split is 0, and 0 means one split in all three kinds of column.
        log2 = split_k.bit_length() - 1
        return log2 if self.read(log2) == split_k else None


class Order(enum.Enum):
    """Says which sizes AITER's lookup tries when it looks for a call's row."""

    PYTHON = enum.auto()
    """AITER tries the exact M, then M padded a little, then a power of two: 70, 80, 128."""
    CPP = enum.auto()
    """AITER tries the exact M, and then a power of two. The rows are compiled into its C++."""
    TOKENS = enum.auto()
    """AITER rounds a MoE's token count up to a power of two, and never tries the exact count."""


class Op(NamedTuple):
    """Names the AITER function that a server calls, and the helpers that read its table."""

    module: str
    function: str
    lookups: tuple[str, ...] = ()
    """The Python function that finds a call's row, under each name that AITER's releases give it.

    The tuple is empty for an op that chooses its kernel in C++.
    """
    loaders: tuple[str, ...] = ()
    """For an op without `lookups`, the names of the Python function that loads the table."""

    @property
    def file(self) -> str:
        """The module's path in a checkout."""
        return f"{self.module.replace('.', '/')}.py"


@dataclass(frozen=True, eq=False, kw_only=True)
class Format:
    """Describes one of AITER's tables: its file, its columns, its lookup and its kernels.

    The columns are those of current AITER. Older releases lack some of them.
    """

    name: str
    stem: str
    """The tuned file's name without `.csv`."""
    variable: str
    """The environment variable that names the files to load."""
    op: Op
    is_for: Callable[[Any], bool]
    """Whether AITER consults this table for a problem of `problem_type`."""
    problem_type: type[Problem] = Gemm
    shape_columns: tuple[str, ...] = _MNK
    axis: str = "M"
    """The shape column that holds the size which varies from call to call."""
    result_columns: tuple[str, ...] = ("libtype", *_RESULT_COLUMNS)
    implied: Mapping[str, str] = field(default_factory=dict)
    """The fields of our `Gemm` to assume if a row has no cell for them, such as `preshuffle`."""
    order: Order = Order.PYTHON
    unmatched_column: str = ""
    """A shape column that AITER's lookup may ignore when it matches a call to a row."""
    takes_bias: bool = False
    """Whether the op has a bias argument."""
    split: Split = Split.LOG2
    """What `splitK` means in the rows of CK and CK Tile kernels."""
    asm_split: Split = Split.COUNT
    """What `splitK` means in the rows of assembly kernels. For other libtypes it is a count."""
    bf16_only_generators: tuple[str, ...] = ()
    """The libtypes whose kernels fail for an fp16 result.

    The table's key has no result type, so a row tuned for bf16 would also run in an fp16 layer.
    """
    ck_prefix: str = ""
    """How the names of the table's CK kernels start. Empty if the table has no CK kernels."""
    ck_folder: str = ""
    """The folder under AITER's `csrc` that has the list and the sources of the CK kernels."""
    modules: Mapping[str, str] = field(default_factory=dict)
    """For each libtype, the C++ module into which AITER compiles the kernels of the rows."""
    manifest: str = ""
    """A pattern for the files under `hsa/<gfx>` that list the table's assembly kernels."""
    lists: Mapping[str, tuple[tuple[Any, ...], ...]] = field(default_factory=dict)
    """Where AITER's Python lists the kernels of each libtype other than `ck` and `asm`.

    A libtype can have several lists. Each is `(file, variable)`, or `(file, function, *arguments)`.
    """
    unlisted_kernels: tuple[tuple[str, str, int], ...] = ()
    """The `(libtype, kernelName, id)` of each fixed choice that no list has, such as torch."""
    other_sources: tuple[str, ...] = ()
    """Further files and folders of AITER's that affect how a row runs. `sources` adds them."""

    @property
    def file_name(self) -> str:
        return f"{self.stem}.csv"

    @property
    def columns(self) -> tuple[str, ...]:
        return ("gfx", "cu_num", *self.shape_columns, *self.result_columns)

    def sources(self, gfx: str) -> list[str]:
        """Returns the files and folders of AITER's that decide how a row of this table runs."""
        names = [self.op.file, *(name.format(gfx=gfx) for name in self.other_sources)]
        for kernel_lists in self.lists.values():
            names += [file for file, *_ in kernel_lists]
        if self.ck_folder:
            names += [f"csrc/{self.ck_folder}", CK_HEADERS]
        if self.manifest:
            names.append(f"hsa/{gfx}/{PurePath(self.manifest).parent}")
        return list(dict.fromkeys(names))

    def unknown_key_columns(self, header: Sequence[str]) -> list[str]:
        """Returns the key columns in `header` that we do not know.

        Every column before the first result column counts as part of the key.
        """
        known_key = ("gfx", "cu_num", *self.shape_columns)
        unknown = []
        for name in header:
            if name in self.result_columns:
                break
            if name not in known_key:
                unknown.append(name)
        return unknown

    def split_of(self, libtype: str) -> Split:
        """Returns what `splitK` means in a row of this libtype."""
        if libtype in ("ck", "cktile"):
            return self.split
        return self.asm_split if libtype == "asm" else Split.COUNT

    def problem(self, cells: Mapping[str, str], place: str) -> Problem:
        """Returns the problem in the cells of a table's row, an untuned list's row or a log line.

        `place` says where the cells come from, for error messages.
        """
        given = {name: cells.get(name, "").strip() for name in self.shape_columns}
        for name in self.shape_columns:
            if not given[name] and name not in _OPTIONAL_COLUMNS:
                raise TuneError(f"{place}: {name} is missing; {self.file_name} needs it")
        if self is MOE:
            return _moe_problem(given, place)
        gemm_cells = dict(self.implied)
        for name, text in given.items():
            if text:
                gemm_cells[_GEMM_FIELDS.get(name, name)] = text
        # Despite its name, the bf16 table also has the 8-bit GEMMs with one scale for each tensor.
        if self is BF16 and re.search("float8|int8|fp8", gemm_cells["dtype"].lower()):
            gemm_cells["scale"] = "tensor"
        return Gemm.from_cells(gemm_cells, place)

    def cells(self, problem: Problem, gfx: str) -> dict[str, str]:
        """Returns a problem's shape cells, as AITER writes them on this GPU."""
        cells = _moe_cells(problem, gfx) if isinstance(problem, Moe) else _gemm_cells(problem, gfx)
        return {name: cells[name] for name in self.shape_columns}


def _unbatched(**wanted: object) -> Callable[[Gemm], bool]:
    """Returns a test for the GEMMs that are not batched and whose fields have the given values."""

    def matches(gemm: Gemm) -> bool:
        if gemm.batched:
            return False
        fields = gemm.fields()
        return all(fields.get(name) == value for name, value in wanted.items())

    return matches


def _batched(dtype: str, scale: str) -> Callable[[Gemm], bool]:
    """Returns a test for the batched GEMMs with plain weights, and this type and scaling."""

    def matches(gemm: Gemm) -> bool:
        is_plain_batch = gemm.B > 1 and not gemm.grouped and not gemm.preshuffle
        return is_plain_batch and gemm.dtype == dtype and gemm.scale == scale

    return matches


_is_unscaled = _unbatched(scale="none")
_is_per_tensor_fp8 = _unbatched(dtype="fp8", scale="tensor")

_A8W8_MODULE = "aiter.ops.gemm_op_a8w8"
_PRESHUFFLE_LOOKUPS = ("get_GEMM_config_with_quant_type", "get_bpreshuffle_GEMM_config")
_BATCHED_LOADERS = ("get_CKBatchedGEMM_config",)
_BLOCKSCALE_CKTILE_LISTS = (
    (
        "csrc/ck_gemm_a8w8_blockscale/gemm_a8w8_blockscale_cktile_instance.py",
        "candidate_kernels_cktile_dict",
    ),
)
_FLYDSL_A8W8_FILE = "aiter/ops/flydsl/gemm_tune/flydsl_gemm_a8w8_bpreshuffle_common.py"

ROWWISE = Format(
    name="a8w8",
    stem="a8w8_tuned_gemm",
    variable="AITER_CONFIG_GEMM_A8W8",
    op=Op(
        _A8W8_MODULE, "gemm_a8w8", loaders=("get_GEMM_config_with_quant_type", "get_CKGEMM_config")
    ),
    is_for=_unbatched(scale="rowwise", preshuffle=False),
    shape_columns=(*_MNK, "q_dtype_w"),
    result_columns=_RESULT_COLUMNS,
    implied={"dtype": "int8"},
    order=Order.CPP,
    unmatched_column="q_dtype_w",
    takes_bias=True,
    ck_prefix="a8w8_rowwise_",
    ck_folder="ck_gemm_a8w8",
    modules={"ck": "module_gemm_a8w8"},
)
PRESHUFFLE = Format(
    name="a8w8_bpreshuffle",
    stem="a8w8_bpreshuffle_tuned_gemm",
    variable="AITER_CONFIG_GEMM_A8W8_BPRESHUFFLE",
    op=Op(_A8W8_MODULE, "gemm_a8w8_bpreshuffle", lookups=_PRESHUFFLE_LOOKUPS),
    is_for=_unbatched(scale="rowwise", preshuffle=True),
    shape_columns=(*_MNK, "q_dtype_w"),
    implied={"dtype": "fp8", "preshuffle": "1"},
    ck_prefix="a8w8_bpreshuffle_",
    ck_folder="ck_gemm_a8w8_bpreshuffle",
    modules={"ck": "module_gemm_a8w8_bpreshuffle", "cktile": "module_gemm_a8w8_bpreshuffle_cktile"},
    manifest="i8gemm/*.csv",
    other_sources=("csrc/cktile_gemm_a8w8_bpreshuffle", "csrc/py_itfs_cu/asm_gemm_a8w8.cu"),
    lists={
        "cktile": (
            (
                "csrc/cktile_gemm_a8w8_bpreshuffle/gemm_a8w8_bpreshuffle_cktile_common.py",
                "kernels_list",
            ),
        ),
        "flydsl": ((_FLYDSL_A8W8_FILE, "kernels_list"), (_FLYDSL_A8W8_FILE, "kernels_list_8wave")),
    },
)
BLOCKSCALE = Format(
    name="a8w8_blockscale",
    stem="a8w8_blockscale_tuned_gemm",
    variable="AITER_CONFIG_GEMM_A8W8_BLOCKSCALE",
    op=Op(_A8W8_MODULE, "gemm_a8w8_blockscale", lookups=("get_CKGEMM_config",)),
    is_for=_unbatched(dtype="fp8", scale="block", preshuffle=False),
    implied={"dtype": "fp8", "scale": "block"},
    ck_prefix="a8w8_blockscale_1x",
    ck_folder="ck_gemm_a8w8_blockscale",
    modules={"ck": "module_gemm_a8w8_blockscale", "cktile": "module_gemm_a8w8_blockscale_cktile"},
    lists={"cktile": _BLOCKSCALE_CKTILE_LISTS},
)
BLOCKSCALE_PRESHUFFLE = Format(
    name="a8w8_blockscale_bpreshuffle",
    stem="a8w8_blockscale_bpreshuffle_tuned_gemm",
    variable="AITER_CONFIG_GEMM_A8W8_BLOCKSCALE_BPRESHUFFLE",
    op=Op(_A8W8_MODULE, "gemm_a8w8_blockscale_bpreshuffle", lookups=("get_CKGEMM_config",)),
    is_for=_unbatched(dtype="fp8", scale="block", preshuffle=True),
    implied={"dtype": "fp8", "scale": "block", "preshuffle": "1"},
    split=Split.IGNORED,
    bf16_only_generators=("asm", "opus"),
    ck_prefix="a8w8_blockscale_bpreshuffle_",
    ck_folder="ck_gemm_a8w8_blockscale_bpreshuffle",
    modules={
        "ck": "module_gemm_a8w8_blockscale_bpreshuffle",
        "cktile": "module_gemm_a8w8_blockscale_bpreshuffle_cktile",
    },
    manifest="fp8gemm_blockscale/*.csv",
    other_sources=("csrc/opus_gemm", "csrc/py_itfs_cu/asm_a8w8_blockscale_bpreshuffle.cu"),
    lists={"cktile": _BLOCKSCALE_CKTILE_LISTS},
    unlisted_kernels=(("triton", "triton", 0),),
)
A4W4 = Format(
    name="a4w4_blockscale",
    stem="a4w4_blockscale_tuned_gemm",
    variable="AITER_CONFIG_GEMM_A4W4",
    op=Op("aiter.ops.gemm_op_a4w4", "gemm_a4w4", lookups=("get_GEMM_config",)),
    is_for=_unbatched(dtype="fp4", scale="block", preshuffle=True),
    result_columns=_RESULT_COLUMNS,
    implied={"dtype": "fp4", "preshuffle": "1"},
    asm_split=Split.LOG2,
    ck_prefix="a4w4_blockscale_",
    ck_folder="ck_gemm_a4w4_blockscale",
    modules={"ck": "module_gemm_a4w4_blockscale"},
    manifest="f4gemm/*.csv",
    other_sources=("csrc/py_itfs_cu/asm_gemm_a4w4.cu",),
)
BATCHED = Format(
    name="a8w8_batched",
    stem="a8w8_tuned_batched_gemm",
    variable="AITER_CONFIG_A8W8_BATCHED_GEMM",
    op=Op("aiter.ops.batched_gemm_op_a8w8", "batched_gemm_a8w8_CK", loaders=_BATCHED_LOADERS),
    is_for=_batched("int8", "rowwise"),
    shape_columns=("B", *_MNK),
    result_columns=_RESULT_COLUMNS,
    implied={"dtype": "int8"},
    order=Order.CPP,
    split=Split.IGNORED,
    ck_prefix="a8w8_batched_rowwise_",
    ck_folder="ck_batched_gemm_a8w8",
    modules={"ck": "module_batched_gemm_a8w8"},
)
BF16_BATCHED = replace(
    BATCHED,
    name="bf16_batched",
    stem="bf16_tuned_batched_gemm",
    variable="AITER_CONFIG_BF16_BATCHED_GEMM",
    op=Op("aiter.ops.batched_gemm_op_bf16", "batched_gemm_bf16_CK", loaders=_BATCHED_LOADERS),
    is_for=_batched("bf16", "none"),
    implied={"dtype": "bf16"},
    ck_prefix="bf16_batched_",
    ck_folder="ck_batched_gemm_bf16",
    modules={"ck": "module_batched_gemm_bf16"},
)
BF16 = Format(
    name="bf16",
    stem="bf16_tuned_gemm",
    variable="AITER_CONFIG_GEMM_BF16",
    op=Op("aiter.tuned_gemm", "gemm_a16w16", lookups=("get_GEMM_A16W16_config",)),
    is_for=lambda gemm: _is_unscaled(gemm) or _is_per_tensor_fp8(gemm),
    shape_columns=(*_MNK, "bias", "dtype", "outdtype", "scaleAB", "bpreshuffle"),
    result_columns=("libtype", "solidx", "splitK", "us", "kernelName", "err_ratio", "tflops", "bw"),
    implied={"dtype": "bf16"},
    takes_bias=True,
    split=Split.COUNT,
    manifest="bf16gemm/*.csv",
    other_sources=("csrc/opus_gemm", "csrc/py_itfs_cu/asm_gemm_a16w16.cu"),
    lists={
        "flydsl": (
            ("aiter/ops/flydsl/gemm_kernels.py", "get_flydsl_splitk_hgemm_kernels", "bf16", "bf16"),
        )
    },
    unlisted_kernels=(("torch", "native", 0), ("triton", "auto", 0), ("skinny", "sol2", 2)),
)
MOE = Format(
    name="fmoe",
    stem="tuned_fmoe",
    variable="AITER_CONFIG_FMOE",
    op=Op("aiter.fused_moe", "fused_moe", lookups=("get_2stage_cfgs",)),
    # AITER's MoE weights are preshuffled. A `preshuffle` of None leaves the choice to the device.
    is_for=lambda moe: moe.preshuffle is not False and moe.scale in _QUANT_TYPES.values(),
    problem_type=Moe,
    shape_columns=tuple(_MOE_COLUMNS),
    axis="token",
    result_columns=(
        "block_m",
        "ksplit",
        "us1",
        "kernelName1",
        "err1",
        "us2",
        "kernelName2",
        "err2",
        "us",
        "run_1stage",
        "xbf16",
        "flat",
        "tflops",
        "bw",
        "_tag",
    ),
    order=Order.TOKENS,
    unmatched_column="act_type",
    takes_bias=True,
    split=Split.COUNT,
    ck_prefix="moe_ck2stages_",
    ck_folder="ck_gemm_moe_2stages_codegen",
    other_sources=(
        MOE_OPS,
        "aiter/ops/flydsl/moe_kernels.py",
        "csrc/ck_tile_gemm_moe_2stages",
        "csrc/opus_moe",
        "csrc/py_itfs_cu/asm_fmoe.cu",
        "csrc/py_itfs_cu/asm_moe_2stage.cu",
        "hsa/{gfx}/fmoe",
        "hsa/{gfx}/fmoe_2stages",
    ),
)

FORMATS = (
    ROWWISE,
    PRESHUFFLE,
    BLOCKSCALE,
    BLOCKSCALE_PRESHUFFLE,
    A4W4,
    BATCHED,
    BF16_BATCHED,
    BF16,
    MOE,
)
COLUMNS = tuple(dict.fromkeys(name for format in FORMATS for name in format.columns))
"""Every column name of every kind of table."""


OTHER_TABLES = {
    "tuned_fhmoe": "MoE with a shared expert of another type",
    "tuned_grouped_fmoe": "grouped MoE for gfx1250",
    "blockscale_mxscale_tuned": "batched fp8 GEMM with e8m0 scales",
    "chunk_gdn_h_opt_tuned": "the gated delta rule",
    "asm_a8w8_gemm": "the splits of int8 assembly in early releases",
}
"""AITER's tables for ops that we do not tune. Maps a part of the file's name to its purpose."""


def other_table(file_name: str | PurePath) -> str | None:
    """Returns what a tuned or untuned file is for, if it is one of `OTHER_TABLES`."""
    name = PurePath(file_name).name.lower().replace("untuned", "tuned")
    return next((purpose for part, purpose in OTHER_TABLES.items() if part in name), None)


def format_for(file_name: str | PurePath, columns: Collection[str] = ()) -> Format | None:
    """Returns the format of a tuned or untuned file, or None if we do not know it.

    Only the MoE and bf16 tables can be recognised by their columns. All others go by file name.
    """
    name = PurePath(file_name).name.lower().replace("untuned", "tuned")
    if other_table(name):
        return None
    if "q_type" in columns or "tuned_fmoe" in name:
        return MOE
    if "scaleAB" in columns or "outdtype" in columns or "tuned_gemm_bf16" in name:
        return BF16
    return next((format for format in FORMATS if format.stem in name), None)


def format_of(problem: Problem) -> Format | None:
    """Returns the table that AITER consults for a problem, or None if there is none.

    The problem's bias and result type play no part in the choice of table.
    """
    for format in FORMATS:
        if isinstance(problem, format.problem_type) and format.is_for(problem):
            return format
    return None


def sizes_tried(
    order: Order, size: int, n: int = 0, *, looks_up_large_token_counts: bool = True
) -> list[int]:
    """Returns the sizes under which AITER looks for a call's row, in the order that it tries them.

    `size` is the call's M or token count, and `n` is a GEMM's N. The limits in this function and
    in its helpers are copied from AITER's source.
    """
    if order is Order.TOKENS:
        return _token_counts_tried(size, looks_up_large_token_counts=looks_up_large_token_counts)
    if order is Order.PYTHON:
        coarse = 8192 if size > 8192 and n > 4096 else values.next_power_of_two(size)
        tried = [size, fine_bucket(size), coarse]
    else:
        tried = [size, _padded_in_cpp(size)]
    return list(dict.fromkeys(tried))  # without repeats


def _token_counts_tried(tokens: int, *, looks_up_large_token_counts: bool) -> list[int]:
    """Returns the token counts under which AITER looks for a MoE call's row.

    In current releases, a very large call uses the row of a "tier", 32,768 or 131,072 tokens. Older
    releases have no tiers, and clamp the count to 16..1,024.
    """
    power_of_two = values.next_power_of_two(tokens)
    if not looks_up_large_token_counts:
        return [min(max(power_of_two, 16), 1024)]
    if tokens >= 131072:
        return [131072, 32768]
    return [min(power_of_two, 32768)]


def _padded_in_cpp(m: int) -> int:
    """Returns the M that AITER's C++ lookup tries if the exact M has no row."""
    if 1 < m <= 16:
        return 16
    if m <= 16384:
        return values.next_power_of_two(m)
    return max(m, LARGEST_IN_CPP)


def fine_bucket(m: int) -> int:
    """Returns the first padded M that AITER's Python lookup tries, such as 80 for M = 70."""
    if m <= 256:
        return values.round_up(m, 16)
    if m <= 1024:
        return values.round_up(m, 32)
    if m <= 4096:
        return values.round_up(m, 64)
    return values.round_up(m, 128)


def _moe_problem(given: dict[str, str], place: str) -> Problem:
    """Returns the `Moe` in the shape cells of one of AITER's MoE rows."""
    shape = {_MOE_COLUMNS[name]: text for name, text in given.items()}
    shape["weight_dtype"] = shape["weight_dtype"].replace(_PACKED_INT4, "torch.int4")
    shape["activation"] = _enum_member(shape["activation"])
    scale_by_quant_type = {name.lower(): scale for name, scale in _QUANT_TYPES.items()}
    scale_by_quant_type["per_128x128"] = "block"
    # MXFP4 has a scale for each 32 elements by definition, so our name for its scaling is `block`.
    if dtypes.SPELLINGS.get(shape["weight_dtype"].lower()) == "fp4":
        scale_by_quant_type["per_1x32"] = "block"
    quant_type = values.read(
        values.one_of(*scale_by_quant_type), _enum_member(shape["scale"]), f"{place}: q_type"
    )
    # AITER's `expert` counts one GPU's experts, and the row does not say how many GPUs (`ep`) there
    # are. `Moe` counts all GPUs' experts, and needs at least `topk` of them. So assume the fewest
    # GPUs that have enough experts: expert=4 with topk=8 becomes 8 experts on 2 GPUs.
    local_experts = values.read(values.size, shape["experts"], f"{place}: expert")
    topk = values.read(values.size, shape["topk"], f"{place}: topk")
    experts = values.round_up(topk, local_experts)
    ep = experts // local_experts
    shape |= {"scale": scale_by_quant_type[quant_type], "experts": str(experts), "ep": str(ep)}
    return Moe.from_cells(shape | {"preshuffle": "1"}, place)


def _enum_member(text: str) -> str:
    """Returns `Silu` for `ActivationType.Silu`, and for a log's `<ActivationType.Silu: 0>`."""
    return text.strip("<>'\"").partition(":")[0].rpartition(".")[2]


def _torch_type(dtype: str, gfx: str) -> str:
    return f"torch.{dtypes.torch_name(dtype, gfx)}"


def _moe_cells(problem: Moe, gfx: str) -> dict[str, str]:
    """Returns a MoE layer's shape cells in AITER's spelling. It undoes `_moe_problem`."""
    our_cells = problem.cells()
    cells = {column: our_cells[name] for column, name in _MOE_COLUMNS.items()}
    is_mxfp4 = problem.scheme.has_mxfp4_weights and problem.scale == "block"
    is_packed = problem.weight_dtype == "int4" and problem.scale == "rowwise"
    quant_type_by_scale = {scale: name for name, scale in _QUANT_TYPES.items()}
    quant_type = quant_type_by_scale["block32" if is_mxfp4 else problem.scale]
    # With expert parallelism, AITER assumes that the caller has appended a dummy expert to each
    # token's ids, and looks the row up under the count of ids minus one. If the caller appends no
    # dummy (`no_masked_slot`), that count is one less than the real `topk`.
    topk = problem.topk - 1 if problem.no_masked_slot else problem.topk
    return cells | {
        "expert": str(problem.local_experts),
        "topk": str(topk),
        "act_type": f"ActivationType.{problem.activation.title().replace('_', '')}",
        "dtype": _torch_type(problem.out_dtype, gfx),
        "q_dtype_a": _torch_type(problem.dtype, gfx),
        "q_dtype_w": _PACKED_INT4 if is_packed else _torch_type(problem.weight_dtype, gfx),
        "q_type": f"QuantType.{quant_type}",
    }


def _gemm_cells(problem: Problem, gfx: str) -> dict[str, str]:
    """Returns a GEMM's cells for the shape columns of all of AITER's GEMM tables."""
    assert isinstance(problem, Gemm)
    return {
        **{name: str(getattr(problem, name)) for name in ("B", *_MNK, "bias")},
        **dict.fromkeys(("q_dtype_w", "dtype"), _torch_type(problem.dtype, gfx)),
        "outdtype": _torch_type(problem.out_dtype, gfx),
        "scaleAB": str(problem.scale != "none"),
        "bpreshuffle": str(problem.preshuffle),
    }
