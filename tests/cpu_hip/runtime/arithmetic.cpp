// Instructions on one lane's values. The hardware's approximations are computed exactly.
#include "lanes.h"
#include "minifloat.h"

namespace {

template <class T>
using Pair = T __attribute__((ext_vector_type(2)));

template <class T>
T median(const Call& call) {
  float a = call.arg<T>(0), b = call.arg<T>(1), c = call.arg<T>(2);
  if (isnan(a) || isnan(b) || isnan(c)) return fminf(fminf(a, b), c);
  return fmaxf(fminf(a, b), fminf(fmaxf(a, b), c));
}

uint32_t half_toward_zero(float value) {
  _Float16 nearest = value;
  return __builtin_bit_cast(uint16_t, nearest) - (fabsf(nearest) > fabsf(value));
}

uint32_t distance(uint32_t a, uint32_t b) { return a > b ? a - b : b - a; }
int flag(const Call& call, int index) { return call.arg<uint8_t>(index) & 1; }

// Two neighbouring codes of `word`, the `index`th such pair.
Pair<float> decode_pair(const Minifloat& format, uint32_t word, int index) {
  word >>= 2 * format.bits() * index;
  return {format.decode(word), format.decode(word >> format.bits())};
}

uint32_t encode_pair(const Minifloat& format, float low, float high, uint32_t word, int index) {
  int bits = format.bits(), shift = 2 * bits * index;
  uint32_t pair = format.encode(low) | format.encode(high) << bits;
  return (word & ~(((1u << 2 * bits) - 1) << shift)) | pair << shift;
}

// The scaled conversions read only the exponent of their scale.
float scale(const Call& call, int index) { return decode_e8m0(call.arg(index) >> 23); }

template <class T>
void decode_scaled_pair(Call& call, const Minifloat& format, int index) {
  Pair<float> pair = decode_pair(format, call.arg(0), index) * scale(call, 1);
  call.give(__builtin_convertvector(pair, Pair<T>));
}

}  // namespace

#define UNARY(name, expression)      \
  INTRINSIC(name##_f32) {            \
    float x = call.arg<float>(0);    \
    call.give<float>(expression);    \
  }                                  \
  INTRINSIC(name##_f16) {            \
    float x = call.arg<_Float16>(0); \
    call.give<_Float16>(expression); \
  }

UNARY(exp2, exp2f(x))
UNARY(log, log2f(x))
UNARY(rcp, 1 / x)
UNARY(rsq, 1 / sqrt(x))
UNARY(sqrt, sqrtf(x))
UNARY(fract, x - floorf(x))
UNARY(sin, sin(2 * M_PI * x))
UNARY(cos, cos(2 * M_PI * x))

INTRINSIC(fmed3_f32) { call.give(median<float>(call)); }
INTRINSIC(fmed3_f16) { call.give(median<_Float16>(call)); }

INTRINSIC(cvt_pkrtz) {
  call.give(half_toward_zero(call.arg<float>(0)) | half_toward_zero(call.arg<float>(1)) << 16);
}

INTRINSIC(cvt_off_f32_i4) { call.give((int32_t(call.arg(0) << 28) >> 28) / 16.0f); }

// Each selector takes a byte of the two sources, or the sign of one of their halves, or a constant.
INTRINSIC(perm) {
  uint64_t source = uint64_t{call.arg(0)} << 32 | call.arg(1);
  for (int index = 0; index < 4; ++index) {
    int selector = call.operands[2].bytes[index];
    call.result.bytes[index] = selector < 8    ? source >> 8 * selector
                               : selector < 12 ? -(source >> (16 * (selector - 8) + 15) & 1)
                                               : -(selector > 12);
  }
}

INTRINSIC(sad_u16) {
  uint32_t a = call.arg(0), b = call.arg(1);
  call.give(distance(a & 0xffff, b & 0xffff) + distance(a >> 16, b >> 16) + call.arg(2));
}

INTRINSIC(asm_sad_u32) { call.give(distance(call.arg(0), call.arg(1)) + call.arg(2)); }
INTRINSIC(asm_and) { call.give(call.arg(0) & call.arg(1)); }
INTRINSIC(asm_and_or) { call.give((call.arg(0) & call.arg(1)) | call.arg(2)); }

#define CONVERSIONS(type)                                                                         \
  INTRINSIC(cvt_f32_##type) { call.give(type().decode(call.arg(0) >> 8 * call.arg(1))); }         \
  INTRINSIC(cvt_pk_f32_##type) { call.give(decode_pair(type(), call.arg(0), flag(call, 1))); }    \
  INTRINSIC(cvt_pk_##type##_f32) {                                                                \
    call.give(                                                                                    \
        encode_pair(type(), call.arg<float>(0), call.arg<float>(1), call.arg(2), flag(call, 3))); \
  }                                                                                               \
  INTRINSIC(cvt_scalef32_f32_##type) {                                                            \
    call.give(type().decode(call.arg(0) >> 8 * call.arg(2)) * scale(call, 1));                    \
  }                                                                                               \
  SCALED_PAIRS(type, type(), flag(call, 2))

#define SCALED_PAIRS(type, format, index)                                                      \
  INTRINSIC(cvt_scalef32_pk_f32_##type) { decode_scaled_pair<float>(call, format, index); }    \
  INTRINSIC(cvt_scalef32_pk_f16_##type) { decode_scaled_pair<_Float16>(call, format, index); } \
  INTRINSIC(cvt_scalef32_pk_bf16_##type) { decode_scaled_pair<__bf16>(call, format, index); }

CONVERSIONS(fp8)
CONVERSIONS(bf8)
SCALED_PAIRS(fp4, kFp4, call.arg(2))

INTRINSIC(cvt_scalef32_pk_fp4_f32) {
  float low = call.arg<float>(1) / scale(call, 3), high = call.arg<float>(2) / scale(call, 3);
  call.give(encode_pair(kFp4, low, high, call.arg(0), call.arg(4)));
}
