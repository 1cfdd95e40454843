"""A draft is a build of a large classic CK tile that compiles several times sooner, for screening.

CK instantiates a template for each element that a thread copies. A draft's edits put one vector
copy in the place of each such passage, and its flags inline late. The tiling, the pipeline and the
scheduling stay CK's, but the machine code differs, so a draft's time never reaches a table.
"""

from tuner.backends.ck import shortcuts
from tuner.backends.ck.headers import Edit, Edits, insert_before, replace_body
from tuner.paths import INSTANCES

_LOOPS = "utility/functional3.hpp"

_TUPLE_ELEMENT = """using Key = detail::TupleElementKey<I>;
return this->detail::template TupleElementKeyData<Key, __type_pack_element<I, Xs...>>::mData;"""
_EACH_INDEX = (
    "draft::each_index<Lengths, Orders>(f, make_index_sequence<draft::product(Lengths{})>{});"
)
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
# A pipeline gathers each operand of a matrix instruction from `KPack` neighbouring values.
_GATHER_LOOP = r"static_for<0, KPack, 1>[^;{]*\{\}[^;{]*\{\s*"
_GATHER = r"(\w+\s*\.template AsType<\w+>\(\)\(ik\))\s*=([^;]*,\s*ik\)\)>\{\}\]);\s*"


def _copy_operands_whole(count: int) -> Edit:
    """Returns the edit of the loops that gather `count` operands."""
    copies = (rf"draft::copy<KPack>(\{2 * n + 1}, \{2 * n + 2});" for n in range(count))
    loop = _GATHER_LOOP + _GATHER * count + r"\}\);"
    return Edit(shortcuts.PIPELINES, loop, f"{{ constexpr Number<0> ik; {' '.join(copies)} }}")


EDITS: Edits = (
    insert_before(_LOOPS, r"namespace ck \{", (INSTANCES / "ck/draft.hpp").read_text()),
    Edit(_LOOPS, r"detail::static_ford_impl<decltype\(ordered_lengths\)[^;]*;", _EACH_INDEX),
    replace_body(
        "utility/tuple.hpp",
        r"auto& (?:At|operator\[\]|operator\(\))\(Number<I>(?: i)?\)(?: const)?",
        _TUPLE_ELEMENT,
    ),
    # This copy goes from the registers that a load filled to those that a store to LDS reads.
    insert_before(
        "tensor_operation/gpu/thread/threadwise_tensor_slice_transfer_v3r1*.hpp",
        r"static_ford<[^;>]*>\{\}[^;{]*\{\s*dst_thread_scratch_\(idx\) = src_thread_scratch_tuple_",
        _COPY_SCRATCH,
    ),
    # This copy goes from LDS to a wave's registers.
    insert_before(
        "tensor_operation/gpu/thread/threadwise_tensor_slice_transfer.hpp",
        r"if constexpr\([^\n]*pk_i4_t>::value\)\s*\{[^;]*dst_tmp_vector;[^;]*pack_size = 8;",
        _COPY_VECTOR,
    ),
    *map(_copy_operands_whole, (1, 2, 3)),
    *shortcuts.EDITS,
)


def flags_of(real_flags: tuple[str, ...]) -> tuple[str, ...]:
    """Inlining everything before anything is simplified doubles the compile of a large tile."""
    return tuple(flag.replace("inline-all=true", "inline-all=false") for flag in real_flags)
