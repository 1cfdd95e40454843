// MFMA: D = A x B + C on a square tile, computed once a wave.
//
// With a tile of side S, lane l holds row l % S of A and column l % S of B, and the lanes of group
// l / S hold one stretch of K. Each lane holds its column of C and D in runs of four rows, which
// the groups take in turn.
#include "lanes.h"
#include "minifloat.h"

namespace {

template <class Sum, int kSide, int kDepth>
struct Tile {
  static constexpr int kGroups = kWaveSize / kSide, kPerLane = kDepth / kGroups;
  using Column = Sum __attribute__((ext_vector_type(kSide)));

  // Indexed by k, then by row of A or column of B. Absent lanes count as zeros.
  alignas(sizeof(Column)) Sum a[kDepth][kSide] = {}, b[kDepth][kSide] = {};

  void multiply(const Wave& wave) const {
    constexpr int kRunBytes = 4 * sizeof(Sum), kAtOnce = 64 / kSide;
    for (int first = 0; first < kSide; first += kAtOnce) {
      Column sums[kAtOnce] = {};  // several, to hide the latency of the additions
      for (int k = 0; k < kDepth; ++k)
        for (int i = 0; i < kAtOnce; ++i)
          sums[i] += *reinterpret_cast<const Column*>(a[k]) * b[k][first + i];
      for (int i = 0; i < kAtOnce; ++i)
        for (int run = 0; run < kSide / 4; ++run)
          if (Call* call = wave.lanes[run % kGroups * kSide + first + i])
            add_run(*call, run / kGroups * kRunBytes, reinterpret_cast<Sum*>(sums + i) + 4 * run);
    }
  }

  static void add_run(Call& call, int offset, const Sum* products) {
    using Run = Sum __attribute__((ext_vector_type(4)));
    Run sum = load<Run>(call.operands[2].bytes + offset) + load<Run>(products);
    memcpy(call.result.bytes + offset, &sum, sizeof sum);
  }
};

// Element `index` of an operand.
using Element = float (*)(const Slot&, int index);
float i8(const Slot& slot, int index) { return int8_t(slot.bytes[index]); }
float f8(const Slot& slot, int index) { return fp8().decode(slot.bytes[index]); }
float b8(const Slot& slot, int index) { return bf8().decode(slot.bytes[index]); }
float f16(const Slot& slot, int index) { return load<_Float16>(slot.bytes + 2 * index); }
float f32(const Slot& slot, int index) { return load<float>(slot.bytes + 4 * index); }
float b16(const Slot& slot, int index) {
  return __builtin_bit_cast(float, uint32_t{load<uint16_t>(slot.bytes + 2 * index)} << 16);
}

template <class Sum, int kSide, int kDepth>
void mfma(const Wave& wave, Element a, Element b) {
  const Call& first = wave.first();
  if (first.arg(3) || first.arg(4) || first.arg(5)) fail("MFMA broadcasts are not supported");
  Tile<Sum, kSide, kDepth> tile;
  wave.each([&](int lane, Call& call) {
    for (int index = 0; index < tile.kPerLane; ++index) {
      int k = lane / kSide * tile.kPerLane + index;
      tile.a[k][lane % kSide] = a(call.operands[0], index);
      tile.b[k][lane % kSide] = b(call.operands[1], index);
    }
  });
  tile.multiply(wave);
}

// Operands: a, b, c, the formats of a and b, then for each a byte selector and four e8m0 scales.
template <int kSide, int kDepth>
void unpack_scaled(const Wave& wave, int operand, float (&values)[kDepth][kSide]) {
  constexpr int kBlock = 32;  // elements that share a scale, and that a lane holds
  constexpr uint32_t kBothScales = 1 << 6 | 1 << 8;
  const Minifloat* formats[] = {&kFp8Ocp, &kBf8Ocp, &kFp6, &kBf6, &kFp4};
  const Minifloat& format = *formats[wave.first().arg(3 + operand)];
  const int bits = format.bits();
  wave.each([&](int lane, Call& call) {
    for (int index = 0, group = lane / kSide; index < kBlock; ++index) {
      // A lane's 8-bit elements are two stretches of 16, one in each half of K.
      int k =
          bits == 8 ? index / 16 * kDepth / 2 + group * 16 + index % 16 : group * kBlock + index;
      uint32_t code = load<uint16_t>(call.operands[operand].bytes + index * bits / 8);
      values[k][lane % kSide] = format.decode(code >> index * bits % 8);
    }
  });
  // The compiler turns two constant zero scales into the unscaled instruction.
  if ((wave.first().literal_zeros & kBothScales) == kBothScales) return;
  wave.each([&](int lane, Call& call) {
    float scale = decode_e8m0(call.arg(6 + 2 * operand) >> 8 * call.arg(5 + 2 * operand));
    for (int index = 0; index < kBlock; ++index)
      values[lane / kSide * kBlock + index][lane % kSide] *= scale;
  });
}

template <int kSide, int kDepth>
void scaled_mfma(const Wave& wave) {
  Tile<float, kSide, kDepth> tile;
  unpack_scaled(wave, 0, tile.a);
  unpack_scaled(wave, 1, tile.b);
  tile.multiply(wave);
}

// A matrix instruction needs the whole wave, so diverged lanes first do whatever else they wait at.
void wait_for_whole_wave(Call& call, WaveOperation operation) {
  call.site |= 1u << 31;
  wait_for_wave(call, operation);
}

}  // namespace

#define MFMA(name, Sum, side, depth, a, b)                         \
  INTRINSIC(mfma_##name) {                                         \
    wait_for_whole_wave(call, [](const Wave& wave) {               \
      [[clang::always_inline]] mfma<Sum, side, depth>(wave, a, b); \
    });                                                            \
  }

MFMA(i32_16x16x32_i8, int32_t, 16, 32, i8, i8)
MFMA(i32_32x32x16_i8, int32_t, 32, 16, i8, i8)
MFMA(f32_16x16x32_fp8_fp8, float, 16, 32, f8, f8)
MFMA(f32_16x16x32_fp8_bf8, float, 16, 32, f8, b8)
MFMA(f32_16x16x32_bf8_fp8, float, 16, 32, b8, f8)
MFMA(f32_16x16x32_bf8_bf8, float, 16, 32, b8, b8)
MFMA(f32_32x32x16_fp8_fp8, float, 32, 16, f8, f8)
MFMA(f32_32x32x16_fp8_bf8, float, 32, 16, f8, b8)
MFMA(f32_32x32x16_bf8_fp8, float, 32, 16, b8, f8)
MFMA(f32_32x32x16_bf8_bf8, float, 32, 16, b8, b8)
MFMA(f32_16x16x16f16, float, 16, 16, f16, f16)
MFMA(f32_32x32x8f16, float, 32, 8, f16, f16)
MFMA(f32_16x16x16bf16_1k, float, 16, 16, b16, b16)
MFMA(f32_32x32x8bf16_1k, float, 32, 8, b16, b16)
MFMA(f32_16x16x4f32, float, 16, 4, f32, f32)
MFMA(f32_32x32x2f32, float, 32, 2, f32, f32)

// gfx950
MFMA(i32_16x16x64_i8, int32_t, 16, 64, i8, i8)
MFMA(i32_32x32x32_i8, int32_t, 32, 32, i8, i8)
MFMA(f32_16x16x32_f16, float, 16, 32, f16, f16)
MFMA(f32_32x32x16_f16, float, 32, 16, f16, f16)
MFMA(f32_16x16x32_bf16, float, 16, 32, b16, b16)
MFMA(f32_32x32x16_bf16, float, 32, 16, b16, b16)
INTRINSIC(mfma_scale_f32_16x16x128_f8f6f4) { wait_for_whole_wave(call, scaled_mfma<16, 128>); }
INTRINSIC(mfma_scale_f32_32x32x64_f8f6f4) { wait_for_whole_wave(call, scaled_mfma<32, 64>); }
