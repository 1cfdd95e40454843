"""Lists the shortcuts: edits to CK's `ck/` headers that shorten a compile and change no code.

The edits replace recursive templates, which compute types and constants, with the constexpr loops
in `instances/ck/shortcuts.hpp`. `headers.py` applies the edits to copies of the headers.

A shortcut must never touch code that runs on the GPU, where even one call less changes how LLVM
schedules the kernel. `tests/backends/ck/test_shortcuts.py` checks that the machine code stays the
same with the pinned toolchain, and `probing.py` checks that with the user's own toolchain.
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

# Each edit takes a glob of headers, a regex, and the new text.
EDITS: Edits = (
    # Append our helpers to `sequence.hpp`. The regex `\Z` matches the end of the file.
    insert_before("utility/sequence.hpp", r"\Z", (INSTANCES / "ck/shortcuts.hpp").read_text()),
    # A tensor descriptor searches and counts its dimensions with loops.
    replace_body(_DESCRIPTOR, r"GetTransformAndItsUpperDimension\(Number<IDim>\)", _FIND_DIMENSION),
    replace_body(
        _DESCRIPTOR,
        r"GetNumOfHiddenDimension\(\)",
        "return shortcuts::count_ids<LowerDimensionIdss, UpperDimensionIdss>();",
    ),
    # Add `GetConstantIndex`, a form of a space-filling curve's `GetIndex` that compiles faster.
    # MoE's epilogue also calls `GetIndex` at run time, so only the constexpr calls are redirected.
    insert_before(_CURVE, r"template <index_t AccessIdx1d>\n[^\n]* GetIndex\(", _CONSTANT_INDEX),
    Edit(_CURVE, r"(constexpr auto \w+ +=) GetIndex\(", r"\1 GetConstantIndex("),
    Edit(
        "tensor_operation/gpu/thread/threadwise_tensor_slice_transfer*.hpp",
        r"(constexpr auto \w+ +=\s+\w*SpaceFillingCurve)::GetIndex\(",
        r"\1::GetConstantIndex(",
    ),
    # Test a tuple's elements with one fold expression.
    replace_body(
        "utility/is_known_at_compile_time.hpp",
        r"bool IsKnownAtCompileTime\(\)",
        "return (is_known_at_compile_time<remove_cvref_t<Ts>>::value && ...);",
    ),
    # Name a tuple element's type explicitly. To deduce the type, clang would try each base class of
    # the tuple, and a tuple that holds a register buffer has hundreds.
    Edit(
        "utility/tuple.hpp",
        r"(return get_tuple_element_data_reference<TupleElementKey<I>)>",
        r"\1, __type_pack_element<I, Xs...>>",
    ),
    # A pipeline computes a constant offset for each element of each matrix instruction's operands.
    # `desc.CalculateOffset(make_tuple(a, b))` becomes `shortcuts::offset<Tuple>(desc, {a, b})`.
    Edit(
        _PIPELINES,
        r"(Number<|constexpr index_t \w+ =\s*)(\w+)\.CalculateOffset\(\s*make_tuple\(([^()]*)\)",
        r"\1shortcuts::offset<Tuple>(\2, {\3}",
    ),
)
