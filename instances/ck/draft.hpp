// Inserted into a draft's copy of CK's functional3.hpp; see tuner/backends/ck/draft.py.
namespace ck::draft {

// Calls `f` with each index of nested loops. It replaces a recursion with a lambda at each level.
template <typename Lengths, typename Order, typename F, index_t... kSteps>
__host__ __device__ constexpr void each_index(F& f, Sequence<kSteps...>) {
    const int in_order[] = {0, (f(shortcuts::IndexAt<kSteps, Lengths, Order, false>{}), 0)...};
}
template <index_t... Is>
__host__ __device__ constexpr index_t product(Sequence<Is...>) { return (Is * ... * 1); }

template <index_t kCount, typename T>
__host__ __device__ void copy(T& first_to, const T& first_from) {
    __builtin_memcpy(&first_to, &first_from, kCount * sizeof(T));
}

}  // namespace ck::draft

