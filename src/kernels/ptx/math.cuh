// Special functions and conversions. A packed pair has its first value in the low half.
#pragma once

#include "kernels/ptx/builtins.cuh"

namespace oneflash::ptx {

OF_DEVICE float exp2(float x) {
  float y;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

OF_DEVICE float log2(float x) {
  float y;
  asm("lg2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

OF_DEVICE float reciprocal(float x) {
  float y;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

// From sm_75. PTX promises a relative error of only 2^-11, but an H100's is below 2^-16.
OF_DEVICE float tanh(float x) {
  float y;
  asm("tanh.approx.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

// If one argument is NaN, these give the other.
OF_DEVICE float max(float a, float b) { return fmaxf(a, b); }
OF_DEVICE float min(float a, float b) { return fminf(a, b); }

OF_DEVICE float abs(float x) { return fabsf(x); }
OF_DEVICE float fma(float a, float b, float c) { return fmaf(a, b, c); }

// A rounded product, which the compiler may not fuse into a later sum.
OF_DEVICE float multiply(float a, float b) { return __fmul_rn(a, b); }

OF_DEVICE uint32_t bits_of(float x) { return __float_as_uint(x); }
OF_DEVICE float float_of(uint32_t bits) { return __uint_as_float(bits); }

OF_DEVICE uint32_t pack_f16(float first, float second) {
  uint32_t pair;
  if constexpr (kArchitecture >= 80) {
    asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(first), "f"(second));
  } else {
    asm("{.reg .f16 a, b; cvt.rn.f16.f32 a, %1; cvt.rn.f16.f32 b, %2; mov.b32 %0, {a, b};}"
        : "=r"(pair)
        : "f"(first), "f"(second));
  }
  return pair;
}

OF_DEVICE uint32_t pack_bf16(float first, float second) {
  if constexpr (kArchitecture >= 80) {
    uint32_t pair;
    asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(first), "f"(second));
    return pair;
  } else {
    const auto round = [](float x) {
      const uint32_t bits = bits_of(x);
      return x != x ? 0x7FFFU : (bits + 0x7FFFU + (bits >> 16 & 1U)) >> 16;
    };
    return round(first) | round(second) << 16;
  }
}

// Of packed pairs.
OF_DEVICE uint32_t add_f16(uint32_t left, uint32_t right) {
  uint32_t pair;
  asm("add.rn.f16x2 %0, %1, %2;" : "=r"(pair) : "r"(left), "r"(right));
  return pair;
}

OF_DEVICE uint32_t add_bf16(uint32_t left, uint32_t right) {
  if constexpr (kArchitecture >= 80) {
    uint32_t pair;
    asm("fma.rn.bf16x2 %0, %2, %3, %1;" : "=r"(pair) : "r"(left), "r"(right), "r"(0x3F803F80U));
    return pair;
  } else {
    return pack_bf16(float_of(left << 16) + float_of(right << 16),
                     float_of(left & 0xFFFF0000U) + float_of(right & 0xFFFF0000U));
  }
}

// A pair of 16-bit masks: all ones where the top bit of half `half` is set, in `first` and
// `second`.
OF_DEVICE uint32_t spread_signs(uint32_t first, uint32_t second, int half) {
  uint32_t masks;
  asm("prmt.b32 %0, %1, %2, %3;"
      : "=r"(masks)
      : "r"(first), "r"(second), "r"(half == 0 ? 0xDD99 : 0xFFBB));
  return masks;
}

OF_DEVICE float unpack_f16(uint16_t bits) {
  float x;
  asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(bits));
  return x;
}

// Two e4m3 values as a pair of float16, which holds them exactly.
OF_DEVICE uint32_t widen_e4m3(uint16_t pair) {
  uint32_t wide;
  if constexpr (kArchitecture >= 89) {
    asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(wide) : "h"(pair));
  } else {
    // The same bits in a float16's places are smaller by 2^8. All ones carry into a NaN's exponent.
    const uint32_t high = permute_bytes(pair, 0, 0x1404);
    const uint32_t size = high >> 1 & 0x3F803F80U;
    const uint32_t small = size | ((size + 0x00800080U) & 0x40004000U) | (high & 0x80008000U);
    asm("mul.rn.f16x2 %0, %1, %2;" : "=r"(wide) : "r"(small), "r"(0x5C005C00U));
  }
  return wide;
}

// From sm_89. Values beyond the type's range become its largest.
OF_DEVICE uint16_t pack_e4m3(float first, float second) {
  uint16_t pair;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %2, %1;" : "=h"(pair) : "f"(first), "f"(second));
  return pair;
}

}  // namespace oneflash::ptx
