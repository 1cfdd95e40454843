// Binds a kernel library to the one HIP runtime that `tune_bind` is given.
//
// A process may hold two runtimes, and the dynamic linker would take the first with global
// symbols, whose launches fail on the other's streams. So the library imports nothing from HIP: the
// linker's --wrap sends the calls here, and what it registers at loading waits for `tune_bind`.
#include <dlfcn.h>

#include <vector>

namespace tune::binding {

struct Kernel {
    const void* stub;
    const char* name;
};
inline std::vector<Kernel>& kernels() {
    static std::vector<Kernel> all;
    return all;
}
inline const void* code;
inline decltype(&hipLaunchKernel) launch;

}  // namespace tune::binding

extern "C" {

void* __wrap___hipRegisterFatBinary(const void* code) { return &(tune::binding::code = code); }
void __wrap___hipRegisterFunction(void*, const void* stub, const char* name) {
    tune::binding::kernels().push_back({stub, name});
}
// The host reads no device variable, launches through no stub, and never unloads a library.
void __wrap___hipRegisterVar() {}
void __wrap___hipPopCallConfiguration() {}
void __wrap___hipUnregisterFatBinary() {}

hipError_t __wrap_hipLaunchKernel(const void* stub, dim3 grid, dim3 block, void** arguments,
                                  size_t lds_bytes, hipStream_t stream) {
    return tune::binding::launch(stub, grid, block, arguments, lds_bytes, stream);
}

__attribute__((visibility("default"))) void tune_bind(void* runtime) {
    using namespace tune::binding;
    using RegisterCode = void*(const void*);
    using RegisterKernel = void(void*, const void*, const char*, const char*, int, void*, void*,
                                void*, void*, void*);
    if (launch) return;
    void* module = reinterpret_cast<RegisterCode*>(dlsym(runtime, "__hipRegisterFatBinary"))(code);
    const auto add = reinterpret_cast<RegisterKernel*>(dlsym(runtime, "__hipRegisterFunction"));
    for (const auto [stub, name] : kernels()) add(module, stub, name, name, -1, {}, {}, {}, {}, {});
    launch = reinterpret_cast<decltype(launch)>(dlsym(runtime, "hipLaunchKernel"));
}

}  // extern "C"
