// What every kernel's host code shares. CK's own invokers stay off this path: they ask for
// device properties at every call.
#include <hip/hip_runtime.h>

#include <cstdint>
#include <type_traits>

namespace tune {

constexpr int kRejected = -1;
constexpr int kWrongVariant = -2;

// The words that Python packs: the stream, a count of sizes, the sizes, the addresses.
struct Call {
    const int64_t* words;

    hipStream_t stream() const { return reinterpret_cast<hipStream_t>(words[0]); }
    int size(int i) const { return static_cast<int>(words[2 + i]); }
    template <typename T = void>
    T* tensor(int i) const { return reinterpret_cast<T*>(words[2 + words[1] + i]); }
};

template <typename... Parameters>
int launch(void (*kernel)(Parameters...), dim3 grid, dim3 block, hipStream_t stream,
           const std::type_identity_t<Parameters>&... arguments) {
    void* pointers[] = {const_cast<Parameters*>(&arguments)...};
    return hipLaunchKernel(reinterpret_cast<const void*>(kernel), grid, block, pointers, 0, stream);
}

template <typename Word>
__global__ void zero_words(Word* words, int64_t count) {
    const int64_t first = (int64_t{blockIdx.x} * 256 + threadIdx.x) * 4;
    for (int64_t i = first; i < first + 4 && i < count; ++i) words[i] = 0;
}

// A kernel, because hipMemsetAsync is reported to corrupt results under graph capture on ROCm 7.0.
template <typename Word = uint32_t>
int zero(void* memory, int64_t bytes, hipStream_t stream) {
    const int64_t count = bytes / sizeof(Word);
    return launch(zero_words<Word>, dim3((count + 1023) / 1024), dim3(256), stream,
                  static_cast<Word*>(memory), count);
}

// CK gave its device classes one grid for each wave size in 2025.
template <typename Device>
struct GridOf {
    using type = typename Device::GridwiseGemm;
};
template <typename Device>
    requires requires { typename Device::GridwiseGemm64; }
struct GridOf<Device> {
    using type = typename Device::GridwiseGemm64;
};

}  // namespace tune
