// Added to a draft's copy of CK's sequence.hpp: constexpr loops in the place of recursive templates.
namespace ck::draft {
template <index_t N>
struct Ints { index_t at[N + 1] = {}, size = N; };

template <index_t... Is>
__host__ __device__ constexpr Ints<sizeof...(Is)> ints(Sequence<Is...>) { return {{Is...}}; }

template <auto kInts, typename = make_index_sequence<kInts.size>>
struct AsSequence;
template <auto kInts, index_t... Is>
struct AsSequence<kInts, Sequence<Is...>> { using type = Sequence<kInts.at[Is]...>; };

// The values in rising order, or the places that they came from.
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

// The index at a step of nested loops, the outermost first in `order`. A snake turns at each end.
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
template <index_t kStep, typename Lengths, typename Order, bool kSnake = false>
using IndexAt = typename AsSequence<index_at(kStep, ints(Lengths{}), ints(Order{}), kSnake)>::type;

template <typename Lengths, typename Order, typename F, index_t... kSteps>
__host__ __device__ constexpr void each_index(F& f, Sequence<kSteps...>) {
    const int in_order[] = {0, (f(IndexAt<kSteps, Lengths, Order>{}), 0)...};
}
template <index_t... Is>
__host__ __device__ constexpr index_t product(Sequence<Is...>) { return (Is * ... * 1); }

// Which of the sequences holds `id`, and where.
struct Place { index_t sequence = -1, place = 0; };
template <template <typename...> typename List, typename... Sequences>
__host__ __device__ constexpr Place find(index_t id, List<Sequences...>*) {
    Place found;
    index_t number = 0;
    for (const auto& [at, size] : {widened(ints(Sequences{}))...}) {
        for (index_t i = 0; i < size; ++i)
            if (at[i] == id) found = {number, i};
        ++number;
    }
    return found;
}
template <index_t N>
__host__ __device__ constexpr Ints<32> widened(Ints<N> values) {
    Ints<32> wide{{}, N};
    for (index_t i = 0; i < N; ++i) wide.at[i] = values.at[i];
    return wide;
}

template <index_t kCount, typename T>
__host__ __device__ void copy(T& first_to, const T& first_from) {
    __builtin_memcpy(&first_to, &first_from, kCount * sizeof(T));
}
}  // namespace ck::draft

namespace ck {
template <typename Values>
struct sequence_sort<Values, math::less<index_t>> : draft::Sort<Values, false> {};
template <typename Values>
struct sequence_unique_sort<Values, math::less<index_t>, math::equal<index_t>>
    : draft::Sort<Values, true> {};
template <typename Map>
    requires true
struct sequence_map_inverse<Map> {
    using type = typename draft::Sort<Map, false>::sorted2unsorted_map;
};
}  // namespace ck
