// Appended to a copy of CK's sequence.hpp; see tuner/backends/ck/shortcuts.py.
//
// CK sorts, searches and generates its index sequences with recursive templates. These constexpr
// loops give the same types and constants with far fewer instantiations.
namespace ck::shortcuts {

template <index_t N>
struct Ints { index_t at[N + 1] = {}, size = N; };

template <index_t... Is>
__host__ __device__ constexpr Ints<sizeof...(Is)> ints(Sequence<Is...>) { return {{Is...}}; }

template <auto kInts, typename = make_index_sequence<kInts.size>>
struct AsSequence;
template <auto kInts, index_t... Is>
struct AsSequence<kInts, Sequence<Is...>> { using type = Sequence<kInts.at[Is]...>; };

// Returns the values in rising order or, with `gives_places`, the places that they came from.
template <index_t N>
__host__ __device__ constexpr Ints<N> sorted(Ints<N> values, bool is_unique, bool gives_places) {
    Ints<N> order, result{{}, 0};
    for (index_t i = 0; i < N; ++i) {
        index_t j = i;
        for (; j && values.at[order.at[j - 1]] > values.at[i]; --j) order.at[j] = order.at[j - 1];
        order.at[j] = i;
    }
    for (index_t i = 0; i < N; ++i)
        if (!is_unique || !i || values.at[order.at[i]] != values.at[order.at[i - 1]])
            result.at[result.size++] = gives_places ? order.at[i] : values.at[order.at[i]];
    return result;
}
template <typename Values, bool kUnique>
struct Sort {
    using type = typename AsSequence<sorted(ints(Values{}), kUnique, false)>::type;
    using sorted2unsorted_map = typename AsSequence<sorted(ints(Values{}), kUnique, true)>::type;
};

// Returns the index at a step of nested loops, whose outermost is the first in `order`. A snake
// reverses the direction of a loop each time that it reaches an end.
template <index_t N>
__host__ __device__ constexpr Ints<N> index_at(index_t step, Ints<N> lengths, Ints<N> order, bool is_snake) {
    Ints<N> index;
    for (index_t i = N - 1; i >= 0; --i) {
        const index_t d = order.at[i], digit = step % lengths.at[d];
        step /= lengths.at[d];
        index.at[d] = is_snake && step % 2 ? lengths.at[d] - 1 - digit : digit;
    }
    return index;
}
template <index_t kStep, typename Lengths, typename Order, bool kSnake>
using IndexAt = typename AsSequence<index_at(kStep, ints(Lengths{}), ints(Order{}), kSnake)>::type;

template <index_t... Is>
__host__ __device__ constexpr index_t place_of(index_t id, Sequence<Is...>) {
    index_t place = 0, found = -1;
    ((found = Is == id ? place : found, ++place), ...);
    return found;
}

// Finds which of the sequences holds `id`, and at what place.
struct Place { index_t sequence = -1, place = 0; };
template <template <typename...> typename List, typename... Sequences>
__host__ __device__ constexpr Place find(index_t id, List<Sequences...>*) {
    const index_t places[] = {place_of(id, Sequences{})..., -1};
    Place found;
    for (index_t i = 0; i < sizeof...(Sequences); ++i)
        if (places[i] >= 0) found = {i, places[i]};
    return found;
}

// Returns a bit for each id in a sequence, or in a tuple of sequences. An id past 127 is an error.
template <index_t... Is>
__host__ __device__ constexpr __uint128_t id_bits(Sequence<Is...>*) {
    return ((__uint128_t{1} << Is) | ... | 0);
}
template <template <typename...> typename List, typename... Sequences>
__host__ __device__ constexpr __uint128_t id_bits(List<Sequences...>*) {
    return (id_bits(static_cast<Sequences*>(nullptr)) | ... | 0);
}
template <typename Lower, typename Upper>
__host__ __device__ constexpr index_t count_ids() {
    const __uint128_t bits = id_bits(static_cast<Lower*>(nullptr)) | id_bits(static_cast<Upper*>(nullptr));
    return __builtin_popcountll(bits) + __builtin_popcountll(bits >> 64);
}

template <typename Indices>
struct Generate;
template <index_t... Is>
struct Generate<Sequence<Is...>> {
    template <typename F>
    using Mapped = Sequence<F{}(Number<Is>{})...>;
    template <index_t kFirst, index_t kStep>
    using Arithmetic = Sequence<(kFirst + Is * kStep)...>;
};

// Calls `CalculateOffset` with a tuple of ints. CK passes a tuple of `Number`s, which has a new
// type for each index and so instantiates the descriptor's functions again each time.
template <template <typename...> typename Tuple, typename Descriptor, index_t... Is>
__host__ __device__ constexpr index_t cks_offset(const Descriptor& descriptor, const index_t* index, Sequence<Is...>) {
    return descriptor.CalculateOffset(Tuple<decltype(Is)...>(index[Is]...));
}
template <template <typename...> typename Tuple, typename Descriptor, index_t N>
constexpr Ints<N> kStrides = [] {
    Ints<N> strides;
    for (index_t i = 0; i < N; ++i) {
        Ints<N> unit;
        unit.at[i] = 1;
        strides.at[i] = cks_offset<Tuple>(Descriptor{}, unit.at, make_index_sequence<N>{});
    }
    return strides;
}();

// Returns the offset of an index. A descriptor with one transform is just a list of strides. They
// can be kept for its type only if the type holds all of its lengths, which the sums' does not.
template <template <typename...> typename Tuple, typename Descriptor, index_t N>
__host__ __device__ constexpr index_t offset(const Descriptor& descriptor, const index_t (&index)[N]) {
    if constexpr (Descriptor::GetNumOfTransform() == 1 && Descriptor::IsKnownAtCompileTime()) {
        index_t sum = 0;
        for (index_t i = 0; i < N; ++i) sum += index[i] * kStrides<Tuple, Descriptor, N>.at[i];
        return sum;
    } else {
        return cks_offset<Tuple>(descriptor, index, make_index_sequence<N>{});
    }
}

}  // namespace ck::shortcuts

// `requires true` makes a specialisation that replaces the whole of CK's template.
namespace ck {

template <index_t N, typename F>
    requires true
struct sequence_gen<N, F> {
    using type = typename shortcuts::Generate<make_index_sequence<N>>::template Mapped<F>;
};
template <index_t N, index_t kValue>
    requires true
struct uniform_sequence_gen<N, kValue> {
    using type = typename shortcuts::Generate<make_index_sequence<N>>::template Arithmetic<kValue, 0>;
};
template <index_t kBegin, index_t kEnd, index_t kStep>
    requires((kEnd - kBegin) / kStep > 0)
struct arithmetic_sequence_gen<kBegin, kEnd, kStep> {
    using Indices = make_index_sequence<(kEnd - kBegin) / kStep>;
    using type = typename shortcuts::Generate<Indices>::template Arithmetic<kBegin, kStep>;
};
template <typename Values>
struct sequence_sort<Values, math::less<index_t>> : shortcuts::Sort<Values, false> {};
template <typename Values>
struct sequence_unique_sort<Values, math::less<index_t>, math::equal<index_t>>
    : shortcuts::Sort<Values, true> {};
template <typename Map>
    requires true
struct sequence_map_inverse<Map> {
    using type = typename shortcuts::Sort<Map, false>::sorted2unsorted_map;
};

}  // namespace ck
