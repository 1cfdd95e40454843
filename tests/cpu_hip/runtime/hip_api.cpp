// The HIP entry points, with ROCm 6's binary interface. Everything is synchronous.
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "kernel.h"

namespace {

enum Error {
  kSuccess = 0,
  kInvalidValue = 1,
  kInvalidConfiguration = 9,
  kInvalidDeviceFunction = 98,
  kInvalidDevice = 101,
  kInvalidImage = 200,
};

constexpr size_t kMaxArgumentBytes = 4096;

struct FatBinary {
  uint32_t magic, version;
  const void* image;
};

struct Function {
  const void* host_stub;
  const void* image;
  const char* name;
  Function* next;
  const Kernel* kernel;
  char kernel_gfx[sizeof device.gfx];
};

struct CallConfiguration {
  Dim3 grid, block;
  size_t lds_bytes;
  void* stream;
};

// The fields of hipDeviceProp_tR0600 that are filled in.
struct Properties {
  char name[288];
  size_t memory_bytes, lds_bytes;
  int registers, wave_size;
  size_t pitch;
  int max_block_size, unused_limits[16], cu_num;
  char unused_features[768], gfx[256], unused_tail[56];
};
static_assert(sizeof(Properties) == 1472);

using Loader = const Kernel* (*)(const void* image, const char* gfx, const char* name);

struct Lock {
  pthread_mutex_t& mutex;
  explicit Lock(pthread_mutex_t& mutex) : mutex(mutex) { pthread_mutex_lock(&mutex); }
  ~Lock() { pthread_mutex_unlock(&mutex); }
};

// Two locks: a launch calls Python, which may be waiting on a library that registers its kernels.
pthread_mutex_t registry_mutex = PTHREAD_MUTEX_INITIALIZER,
                device_mutex = PTHREAD_MUTEX_INITIALIZER;
Function* functions;
Loader loader;
thread_local Error last_error;
thread_local char load_failure[4096] = "device kernel image is invalid";
thread_local CallConfiguration configuration;

Error record(Error error) { return error ? last_error = error : kSuccess; }

Function* add_function(const void* host_stub, const void* image, const char* name) {
  Lock lock(registry_mutex);
  return functions = new Function{host_stub, image, strdup(name), functions};
}

Function* find_function(const void* host_stub) {
  Lock lock(registry_mutex);
  Function* function = functions;
  while (function && function->host_stub != host_stub) function = function->next;
  return function;
}

const Kernel* load(Function& function) {
  if (!function.kernel || strcmp(function.kernel_gfx, device.gfx)) {
    function.kernel = loader(function.image, device.gfx, function.name);
    strcpy(function.kernel_gfx, device.gfx);
  }
  return function.kernel;
}

bool fits(uint64_t blocks, uint64_t threads) {
  return blocks && threads && threads <= kMaxBlockSize && blocks * threads <= UINT32_MAX;
}

// The arguments come as one pointer each or, failing that, already packed.
Error launch(Function* function, Dim3 grid, Dim3 block, size_t lds_bytes, void** arguments,
             const void* packed) {
  if (!function) return kInvalidDeviceFunction;
  if (!fits(grid.x, block.x) || !fits(grid.y, block.y) || !fits(grid.z, block.z))
    return kInvalidConfiguration;
  Lock lock(device_mutex);
  const Kernel* kernel = load(*function);
  if (!kernel) return kInvalidImage;
  if (block.volume() > kernel->max_block_size) return kInvalidConfiguration;
  if (kernel->static_lds_bytes + lds_bytes > device.lds_bytes()) return kInvalidValue;
  alignas(256) char argument_block[kMaxArgumentBytes];
  for (uint32_t index = 0; index < kernel->argument_count; ++index) {
    auto [offset, bytes] = kernel->arguments[index];
    if (offset + bytes > kMaxArgumentBytes || (!arguments && !packed)) return kInvalidValue;
    const void* value = arguments ? arguments[index] : static_cast<const char*>(packed) + offset;
    memcpy(argument_block + offset, value, bytes);
  }
  run_grid({kernel, argument_block, grid, block, uint32_t(lds_bytes)});
  return kSuccess;
}

// `extra` holds pairs of a key and a value, and then an end mark.
const void* packed_arguments(void** extra) {
  constexpr uintptr_t kBufferKey = 1, kEnd = 3;
  for (; extra && uintptr_t(extra[0]) != kEnd; extra += 2)
    if (uintptr_t(extra[0]) == kBufferKey) return extra[1];
  return nullptr;
}

}  // namespace

extern "C" {

void cpu_hip_set_loader(Loader function) { loader = function; }
void cpu_hip_set_reverse_order(int reverse) { device.reverse_order = reverse; }

void cpu_hip_set_device(const char* gfx, int cu_num) {
  snprintf(device.gfx, sizeof device.gfx, "%s", gfx);
  device.cu_num = cu_num;
  device.is_gfx950 = !strcmp(gfx, "gfx950");
}

void cpu_hip_report(const char* message) {
  snprintf(load_failure, sizeof load_failure, "%s", message);
  fprintf(stderr, "%s\n", message);
}

const void* __hipRegisterFatBinary(const FatBinary* binary) { return binary->image; }
void __hipUnregisterFatBinary(const void*) {}
void __hipRegisterVar() {}

void __hipRegisterFunction(const void* image, const void* host_stub, const char* name) {
  add_function(host_stub, image, name);
}

Error __hipPushCallConfiguration(Dim3 grid, Dim3 block, size_t lds_bytes, void* stream) {
  configuration = {grid, block, lds_bytes, stream};
  return kSuccess;
}

Error __hipPopCallConfiguration(Dim3* grid, Dim3* block, size_t* lds_bytes, void** stream) {
  *grid = configuration.grid;
  *block = configuration.block;
  *lds_bytes = configuration.lds_bytes;
  *stream = configuration.stream;
  return kSuccess;
}

Error hipLaunchKernel(const void* host_stub, Dim3 grid, Dim3 block, void** arguments,
                      size_t lds_bytes, void*) {
  return record(launch(find_function(host_stub), grid, block, lds_bytes, arguments, nullptr));
}

// The module is the image itself, which the caller keeps alive.
Error hipModuleLoadData(const void** module, const void* image) {
  *module = image;
  return record(image ? kSuccess : kInvalidValue);
}

Error hipModuleUnload(const void*) { return kSuccess; }

Error hipModuleGetFunction(Function** function, const void* module, const char* name) {
  *function = add_function(module, module, name);
  return record(load(**function) ? kSuccess : kInvalidImage);
}

Error hipModuleLaunchKernel(Function* function, uint32_t grid_x, uint32_t grid_y, uint32_t grid_z,
                            uint32_t block_x, uint32_t block_y, uint32_t block_z,
                            uint32_t lds_bytes, void*, void** arguments, void** extra) {
  return record(launch(function, {grid_x, grid_y, grid_z}, {block_x, block_y, block_z}, lds_bytes,
                       arguments, packed_arguments(extra)));
}

Error hipPeekAtLastError() { return last_error; }

Error hipGetLastError() {
  Error error = last_error;
  last_error = kSuccess;
  return error;
}

const char* hipGetErrorString(Error error) {
  switch (error) {
    case kSuccess: return "no error";
    case kInvalidValue: return "invalid argument";
    case kInvalidConfiguration: return "invalid configuration argument";
    case kInvalidDeviceFunction: return "invalid device function";
    case kInvalidDevice: return "invalid device ordinal";
    case kInvalidImage: return load_failure;
    default: return "unknown error";
  }
}

Error hipGetDeviceCount(int* count) { return *count = 1, kSuccess; }
Error hipGetDevice(int* ordinal) { return *ordinal = 0, kSuccess; }
Error hipSetDevice(int ordinal) { return record(ordinal ? kInvalidDevice : kSuccess); }
Error hipDeviceSynchronize() { return kSuccess; }
Error hipStreamSynchronize(void*) { return kSuccess; }

Error hipGetDevicePropertiesR0600(Properties* properties, int ordinal) {
  *properties = {.name = "CPU stand-in",
                 .memory_bytes = size_t{192} << 30,
                 .lds_bytes = device.lds_bytes(),
                 .wave_size = kWaveSize,
                 .max_block_size = kMaxBlockSize,
                 .cu_num = device.cu_num};
  snprintf(properties->gfx, sizeof properties->gfx, "%s:sramecc+:xnack-", device.gfx);
  return hipSetDevice(ordinal);
}

Error hipDeviceGetAttribute(int* value, int attribute, int ordinal) {
  enum { kMaxThreadsPerBlock = 56, kMultiprocessorCount = 63, kLdsPerBlock = 74, kWarpSize = 87 };
  switch (attribute) {
    case kMaxThreadsPerBlock: *value = kMaxBlockSize; break;
    case kMultiprocessorCount: *value = device.cu_num; break;
    case kLdsPerBlock: *value = device.lds_bytes(); break;
    case kWarpSize: *value = kWaveSize; break;
    default: return record(kInvalidValue);
  }
  return hipSetDevice(ordinal);
}

Error hipMemset(void* to, int byte, size_t bytes) { return memset(to, byte, bytes), kSuccess; }
Error hipMemsetAsync(void* to, int byte, size_t bytes, void*) { return hipMemset(to, byte, bytes); }

}  // extern "C"
