// Tiny kernels for tests/test_cpu_hip.py, which launches them by name.
#include <hip/hip_runtime.h>

#define KERNEL extern "C" __global__ void
template <class T, int kCount>
using Vector = T __attribute__((ext_vector_type(kCount)));
using Words = Vector<int, 4>;
using HalfPair = Vector<_Float16, 2>;

__device__ Words load_words(Words, int, int, int) __asm("llvm.amdgcn.raw.buffer.load.v4i32");
__device__ HalfPair add_pair(HalfPair, Words, int, int, int) __asm(
    "llvm.amdgcn.raw.buffer.atomic.fadd.v2f16");
__device__ void load_to_lds(Words, __attribute__((address_space(3))) int*, int, int, int, int,
                            int) __asm("llvm.amdgcn.raw.buffer.load.lds");

__device__ Words resource(const void* base, int bytes) {
  return {int(uintptr_t(base)), int(uintptr_t(base) >> 32), bytes, 0x20000};
}

struct Affine {
  char scale;
  double shift;
};

KERNEL affine(char start, Affine f, int* out) {
  int index = blockIdx.x * blockDim.x + threadIdx.x;
  out[index] = (start + index) * f.scale + f.shift + gridDim.x;
}

extern "C" int launch_affine(int blocks, int threads, int* out) {
  affine<<<blocks, threads>>>(1, {2, 1000}, out);
  return hipGetLastError();
}

extern "C" int describe_device(char* gfx) {
  hipDeviceProp_t properties;
  if (hipGetDeviceProperties(&properties, 0)) return -1;
  strcpy(gfx, properties.gcnArchName);
  return properties.multiProcessorCount;
}

KERNEL coordinates(int* out) {
  int block = (blockIdx.z * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x;
  int thread = (threadIdx.z * blockDim.y + threadIdx.y) * blockDim.x + threadIdx.x;
  atomicAdd(out + block * blockDim.x * blockDim.y * blockDim.z + thread, 1);
}

KERNEL __launch_bounds__(128) read_previous_wave(int* out, int with_barrier) {
  __shared__ volatile int fixed[128];
  extern __shared__ volatile int dynamic[];
  fixed[threadIdx.x] = threadIdx.x;
  dynamic[threadIdx.x] = 1000;
  if (with_barrier) asm volatile("s_waitcnt lgkmcnt(0) \n s_barrier" ::: "memory");
  if (threadIdx.x >= 64) out[threadIdx.x - 64] = fixed[threadIdx.x - 64] + dynamic[threadIdx.x];
}

KERNEL copy_buffers(const int* in, int in_bytes, int* out, int out_bytes) {
  Words words = load_words(resource(in, in_bytes), 16 * threadIdx.x, 0, 0);
  auto to = __builtin_amdgcn_make_buffer_rsrc(out, 0, out_bytes, 0x20000);
  __builtin_amdgcn_raw_buffer_store_b128(words, to, 16 * threadIdx.x, 0, 0);
}

KERNEL copy_through_lds(const int* in, int in_bytes, int* out) {
  __shared__ int cells[64];
  auto base = (__attribute__((address_space(3))) int*)cells;
  load_to_lds(resource(in, in_bytes), base, 4, 4 * (63 - threadIdx.x), 0, 0, 0);
  __syncthreads();
  out[threadIdx.x] = cells[threadIdx.x];
}

KERNEL add_pairs(HalfPair* out, Vector<short, 2>* bf16_out) {
  add_pair(HalfPair{1, 2}, resource(out, 4), threadIdx.x % 2 * 4, 0, 0);
  __builtin_amdgcn_global_atomic_fadd_v2bf16(bf16_out, Vector<short, 2>{0x3f80, 0x4000});
}

KERNEL exchange(int (*out)[64], int first_live) {
  int lane = __lane_id(), value = lane + 100;
  if (lane < first_live) return;
  asm volatile("s_nop 0" : "+v"(value));
  out[0][lane] = __builtin_amdgcn_readfirstlane(value);
  out[1][lane] = __builtin_amdgcn_readlane(value, 40);
  out[2][lane] = __builtin_amdgcn_ds_bpermute(4 * (63 - lane), value);
  out[3][lane] = __builtin_amdgcn_ds_permute(4 * (lane + 1), value);
  out[4][lane] = __builtin_amdgcn_ds_swizzle(value, 1 << 10 | 31);
  out[5][lane] = __builtin_amdgcn_update_dpp(-1, value, 0x111, 15, 15, false);
  if (lane % 2) out[6][lane] = __popcll(__ballot(value));
  out[7][lane] = __popcll(__ballot(value));
}

KERNEL round_trip_8_bits(const float* in, float* fp8, float* bf8) {
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  fp8[i] = __builtin_amdgcn_cvt_f32_fp8(__builtin_amdgcn_cvt_pk_fp8_f32(0, in[i], 0, true), 3);
  bf8[i] = __builtin_amdgcn_cvt_pk_f32_bf8(__builtin_amdgcn_cvt_pk_bf8_f32(in[i], 0, 0, false),
                                           false)[0];
}

KERNEL arithmetic(const float* in, float* out) {
  out[0] = __builtin_amdgcn_exp2f(in[0]);
  out[1] = __builtin_amdgcn_logf(in[1]);
  out[2] = __builtin_amdgcn_rcpf(in[1]);
  out[3] = __builtin_amdgcn_rsqf(in[1]);
  out[4] = __builtin_amdgcn_fmed3f(in[2], in[0], in[1]);
  out[5] = __builtin_amdgcn_cvt_pkrtz(in[0], in[2])[1];
  out[6] = __builtin_amdgcn_perm(int(in[0]), int(in[1]), 0x0c0d0004);
}

// out[n][m] += a[m][:] . b[n][:], where a lane's share of a row is one `Operand`.
template <int kSide, class Operand, class Sum, class Mfma>
__device__ void multiply(const Operand* a, const Operand* b, Sum* out, Mfma mfma) {
  constexpr int kGroups = 64 / kSide, kSums = kSide * kSide / 64;
  int line = threadIdx.x % kSide, group = threadIdx.x / kSide;
  Sum* column = out + line * kSide + 4 * group;
  Vector<Sum, kSums> sums;
  for (int i = 0; i < kSums; ++i) sums[i] = column[i / 4 * 8 + i % 4];
  sums = mfma(a[line * kGroups + group], b[line * kGroups + group], sums);
  for (int i = 0; i < kSums; ++i) column[i / 4 * 8 + i % 4] = sums[i];
}

#define MFMA(name, side, Sum, ...)                                    \
  KERNEL name(const __VA_ARGS__* a, const __VA_ARGS__* b, Sum* out) { \
    multiply<side>(a, b, out, [](auto a, auto b, auto c) {            \
      return __builtin_amdgcn_mfma_##name(a, b, c, 0, 0, 0);          \
    });                                                               \
  }

MFMA(i32_16x16x32_i8, 16, int, long)
MFMA(i32_32x32x16_i8, 32, int, long)
MFMA(f32_16x16x32_fp8_bf8, 16, float, long)
MFMA(f32_32x32x16_fp8_fp8, 32, float, long)
MFMA(f32_16x16x16f16, 16, float, Vector<_Float16, 4>)
MFMA(f32_32x32x8bf16_1k, 32, float, Vector<short, 4>)

// The second byte of each scale word is the one selected.
KERNEL scaled_fp4(const Words* a, const Words* b, float* out, const int* a_scales) {
#ifdef __gfx950__
  multiply<16>(a, b, out, [&](Words a, Words b, auto c) {
    int scale = a_scales[threadIdx.x % 16 * 4 + threadIdx.x / 16];
    return __builtin_amdgcn_mfma_scale_f32_16x16x128_f8f6f4(a.xyzwxyzw, b.xyzwxyzw, c, 4, 4, 1,
                                                            scale, 0, 128);
  });
#endif
}

KERNEL unknown_intrinsic(int* out) { *out = __builtin_amdgcn_s_getpc(); }
KERNEL unknown_assembly(int* out) { asm volatile("v_not_b32 %0, %0" : "+v"(*out)); }
KERNEL trap() { __builtin_trap(); }
