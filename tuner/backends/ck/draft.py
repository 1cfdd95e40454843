"""Drafts: builds of classic CK's kernels that compile several times sooner, for screening only.

CK instantiates a template for each element that a thread copies, and sorts with templates. Each
edit here puts one vector copy, or one constexpr loop, in the place of such a passage, in a copy of
the header that lives as long as the compile. Tiling, pipelines and scheduling stay CK's. An edit
whose pattern a release lacks does nothing.
"""

import functools
import re
from collections.abc import Callable
from pathlib import Path

from tuner.build.recipe import content_hash
from tuner.paths import INSTANCES

_HELPERS = INSTANCES / "ck/draft.hpp"

Edit = Callable[[str], str]


def _replace(pattern: str, text: str) -> Edit:
    return functools.partial(re.compile(pattern, re.DOTALL).sub, text)


def _before(pattern: str, text: str) -> Edit:
    return _replace(f"(?={pattern})", text)


def _new_body(signature: str, body: str) -> Edit:
    """For member functions, whose braces CK indents by four spaces."""
    return _replace(rf"({signature}\n    \{{\n).*?(?=\n    \}}\n)", rf"\1{body}")


def _copy_operands_whole(source: str) -> str:
    """A pipeline gathers each operand of a matrix instruction from `KPack` neighbouring values."""
    element = r"(\w+\s*\.template AsType<\w+>\(\)\(ik\))\s*=([^;]*,\s*ik\)\)>\{\}\]);\s*"
    loop = rf"static_for<0, KPack, 1>[^;{{]*\{{\}}[^;{{]*\{{\s*((?:{element})+)\}}\);"

    def whole(match: re.Match[str]) -> str:
        copies = re.sub(element, r"draft::copy<KPack>(\1, \2);", match[1])
        return f"{{ constexpr Number<0> ik; {copies} }}"

    return re.sub(loop, whole, source)


_TUPLE_ELEMENT = """using Key = detail::TupleElementKey<I>;
return this->detail::template TupleElementKeyData<Key, __type_pack_element<I, Xs...>>::mData;"""
_EACH_INDEX = (
    "draft::each_index<Lengths, Orders>(f, make_index_sequence<draft::product(Lengths{})>{});"
)
_FIND_DIMENSION = """constexpr auto found =
    draft::find(VisibleDimensionIds::At(IDim), static_cast<UpperDimensionIdss*>(nullptr));
return Tuple<index_t, index_t, bool>(found.sequence, found.place, found.sequence >= 0);"""
_CURVE_INDEX = """using At =
    draft::IndexAt<AccessIdx1d, decltype(access_lengths), DimAccessOrder, SnakeCurved>;
return to_multi_index(At{} * ScalarsPerAccess{});"""
_COPY_SCRATCH = """if constexpr(is_same_v<SrcThreadScratch, DstThreadScratch>)
    dst_thread_scratch_.data_ = src_thread_scratch_tuple_[thread_scratch_id].data_;
else """
_COPY_VECTOR = """constexpr auto start = dst_origin_idx + data_to_origin_disp_idx;
constexpr index_t first = dst_desc.CalculateOffset(start), count = SrcScalarPerVector;
constexpr index_t last =
    dst_desc.CalculateOffset(start + Number<count - 1>{} * src_scalar_step_in_vector);
if constexpr(is_same_v<SrcData, DstData> && PackedSize == 1 && last - first + 1 == count)
    __builtin_memcpy(&dst_buf(Number<first>{}), &src_tmp_vector, count * sizeof(DstData));
else """

_EDITS: dict[str, Edit] = {
    "utility/sequence.hpp": lambda source: source + _HELPERS.read_text(),
    "utility/tuple.hpp": _new_body(
        r"auto& (?:At|operator\[\]|operator\(\))\(Number<I>(?: i)?\)(?: const)?", _TUPLE_ELEMENT
    ),
    "utility/functional3.hpp": _replace(
        r"detail::static_ford_impl<decltype\(ordered_lengths\)[^;]*;", _EACH_INDEX
    ),
    "tensor_description/tensor_descriptor.hpp": _new_body(
        r"GetTransformAndItsUpperDimension\(Number<IDim>\)", _FIND_DIMENSION
    ),
    "tensor_description/tensor_space_filling_curve.hpp": _new_body(
        r"Index GetIndex\(Number<AccessIdx1d>\)", _CURVE_INDEX
    ),
    # From the registers that a load filled to those that a store to LDS reads.
    "tensor_operation/gpu/thread/threadwise_tensor_slice_transfer_v3r1*.hpp": _before(
        r"static_ford<[^;>]*>\{\}[^;{]*\{\s*dst_thread_scratch_\(idx\) = src_thread_scratch_tuple_",
        _COPY_SCRATCH,
    ),
    # From LDS to a wave's registers.
    "tensor_operation/gpu/thread/threadwise_tensor_slice_transfer.hpp": _before(
        r"if constexpr\([^\n]*pk_i4_t>::value\)\s*\{[^;]*dst_tmp_vector;[^;]*pack_size = 8;",
        _COPY_VECTOR,
    ),
    "tensor_operation/gpu/block/blockwise_gemm_pipeline_xdlops*.hpp": _copy_operands_whole,
}


@functools.cache
def version() -> str:
    """Changes with the edits, so that no draft outlives them in a cache."""
    return content_hash(Path(__file__).read_text(), _HELPERS.read_text())


def write_headers(include: Path, folder: Path) -> list[str]:
    """Writes edited copies of the headers in `include`, and returns clang's flags for them."""
    flags = []
    for pattern, edit in _EDITS.items():
        for header in sorted(include.glob(f"ck/{pattern}")):
            original = header.read_text(encoding="utf-8")
            if (edited := edit(original)) != original:
                (copy := folder / header.name).write_text(edited, encoding="utf-8")
                flags += ["-Xclang", "-remap-file", "-Xclang", f"{header};{copy}"]
    return flags
