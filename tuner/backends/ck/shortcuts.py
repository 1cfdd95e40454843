"""Shortcuts are header edits that make classic CK compile sooner and keep its machine code.

They replace recursive templates that compute types and constants with constexpr loops. A shortcut
must never touch code that runs on the GPU, where even one call less changes how LLVM schedules the
kernel. `tests/backends/ck/test_shortcuts.py` compares the machine code for the pinned toolchain,
and `probing.py` compares it for the user's own.
"""

from tuner.backends.ck.headers import Edit, Edits, insert_before, replace_body
from tuner.paths import INSTANCES

_DESCRIPTOR = "tensor_description/tensor_descriptor.hpp"
_CURVE = "tensor_description/tensor_space_filling_curve.hpp"
_PIPELINES = "tensor_operation/gpu/block/blockwise_gemm_pipeline_xdlops*.hpp"

_FIND_DIMENSION = """constexpr auto found =
    shortcuts::find(VisibleDimensionIds::At(IDim), static_cast<UpperDimensionIdss*>(nullptr));
return Tuple<index_t, index_t, bool>(found.sequence, found.place, found.sequence >= 0);"""
_CONSTANT_INDEX = """template <index_t AccessIdx1d>
static __device__ __host__ constexpr Index GetConstantIndex(Number<AccessIdx1d>)
{
    using At =
        shortcuts::IndexAt<AccessIdx1d, decltype(access_lengths), DimAccessOrder, SnakeCurved>;
    return to_multi_index(At{} * ScalarsPerAccess{});
}
"""

EDITS: Edits = (
    insert_before("utility/sequence.hpp", r"\Z", (INSTANCES / "ck/shortcuts.hpp").read_text()),
    replace_body(_DESCRIPTOR, r"GetTransformAndItsUpperDimension\(Number<IDim>\)", _FIND_DIMENSION),
    replace_body(
        _DESCRIPTOR,
        r"GetNumOfHiddenDimension\(\)",
        "return shortcuts::count_ids<LowerDimensionIdss, UpperDimensionIdss>();",
    ),
    # MoE's epilogue also calls `GetIndex` at run time, so only the constexpr calls are redirected.
    insert_before(_CURVE, r"template <index_t AccessIdx1d>\n[^\n]* GetIndex\(", _CONSTANT_INDEX),
    Edit(_CURVE, r"(constexpr auto \w+ +=) GetIndex\(", r"\1 GetConstantIndex("),
    Edit(
        "tensor_operation/gpu/thread/threadwise_tensor_slice_transfer*.hpp",
        r"(constexpr auto \w+ +=\s+\w*SpaceFillingCurve)::GetIndex\(",
        r"\1::GetConstantIndex(",
    ),
    replace_body(
        "utility/is_known_at_compile_time.hpp",
        r"bool IsKnownAtCompileTime\(\)",
        "return (is_known_at_compile_time<remove_cvref_t<Ts>>::value && ...);",
    ),
    # Deducing an element's type tries each of a tuple's bases, and a register buffer has hundreds.
    Edit(
        "utility/tuple.hpp",
        r"(return get_tuple_element_data_reference<TupleElementKey<I>)>",
        r"\1, __type_pack_element<I, Xs...>>",
    ),
    # A pipeline computes a constant offset for each element of each matrix instruction's operands.
    Edit(
        _PIPELINES,
        r"(Number<|constexpr index_t \w+ =\s*)(\w+)\.CalculateOffset\(\s*make_tuple\(([^()]*)\)",
        r"\1shortcuts::offset<Tuple>(\2, {\3}",
    ),
)
