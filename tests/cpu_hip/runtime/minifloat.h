// Floats of 8 bits and fewer.
#pragma once
#include <math.h>

#include "kernel.h"

class Minifloat {
 public:
  enum Specials {
    kNone,  // every code is a number
    kFnuz,  // negative zero's code is NaN
    kFn,    // the highest code is NaN
    kIeee,  // the highest exponent holds infinity and NaN
  };

  Minifloat(int exponent_bits, int mantissa_bits, int bias, Specials specials)
      : sign_(1 << (exponent_bits + mantissa_bits)),
        mantissa_bits_(mantissa_bits),
        bias_(bias),
        specials_(specials) {
    int unit = 1 << mantissa_bits;
    largest_ = sign_ - 1 - (specials == kIeee ? unit : specials == kFn);
    for (int code = 0; code < sign_; ++code) {
      int exponent = code / unit, digits = code % unit + (exponent ? unit : 0);
      float value = ldexpf(digits, (exponent ? exponent : 1) - bias - mantissa_bits);
      if (code > largest_) value = specials == kIeee && code == largest_ + 1 ? INFINITY : NAN;
      values_[code] = value;
      values_[code | sign_] = -value;
    }
    if (specials == kFnuz) values_[sign_] = NAN;
  }

  int bits() const { return __builtin_ctz(sign_) + 1; }
  float decode(uint32_t code) const { return values_[code & (2 * sign_ - 1)]; }

  // Rounds to nearest even. Overflow gives NaN or infinity where the format has one.
  uint32_t encode(float value) const {
    int sign = signbit(value) ? sign_ : 0, code = sign_;
    if (isfinite(value)) {
      int exponent = ilogbf(fmaxf(fabsf(value), ldexpf(1, 1 - bias_)));
      code = ((exponent + bias_ - 1) << mantissa_bits_) +
             lrintf(ldexpf(fabsf(value), mantissa_bits_ - exponent));
    }
    if (specials_ == kFnuz) return code > largest_ ? sign_ : code ? sign | code : 0;
    if (code <= largest_) return sign | code;
    return sign | (specials_ == kIeee && !isnan(value) ? largest_ + 1 : sign_ - 1);
  }

 private:
  int sign_, mantissa_bits_, bias_, largest_;
  Specials specials_;
  float values_[256];
};

inline const Minifloat kFp8Fnuz{4, 3, 8, Minifloat::kFnuz}, kBf8Fnuz{5, 2, 16, Minifloat::kFnuz};
inline const Minifloat kFp8Ocp{4, 3, 7, Minifloat::kFn}, kBf8Ocp{5, 2, 15, Minifloat::kIeee};
inline const Minifloat kFp6{2, 3, 1, Minifloat::kNone}, kBf6{3, 2, 3, Minifloat::kNone};
inline const Minifloat kFp4{2, 1, 1, Minifloat::kNone};

inline const Minifloat& fp8() { return device.is_gfx950 ? kFp8Ocp : kFp8Fnuz; }
inline const Minifloat& bf8() { return device.is_gfx950 ? kBf8Ocp : kBf8Fnuz; }

inline float decode_e8m0(uint8_t code) { return code == 255 ? NAN : ldexpf(1, code - 127); }
