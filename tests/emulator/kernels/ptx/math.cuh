#pragma once

#include "kernels/ptx/builtins.cuh"

namespace oneflash::ptx {

OF_EXPORTED float exp2(float x);
OF_EXPORTED float log2(float x);
OF_EXPORTED float reciprocal(float x);

inline float max(float a, float b) { return a > b || __builtin_isnan(b) != 0 ? a : b; }
inline float min(float a, float b) { return a < b || __builtin_isnan(b) != 0 ? a : b; }

inline float abs(float x) { return __builtin_fabsf(x); }
inline float fma(float a, float b, float c) { return __builtin_fmaf(a, b, c); }
inline float multiply(float a, float b) { return a * b; }

inline uint32_t bits_of(float x) { return __builtin_bit_cast(uint32_t, x); }
inline float float_of(uint32_t bits) { return __builtin_bit_cast(float, bits); }

inline uint32_t masks_at_least(uint32_t pair, uint32_t least) {
  const auto passes = [&](uint32_t half) { return least > 0x7C00 || (half & 0x7FFF) >= least; };
  return (passes(pair) ? 0xFFFFU : 0U) | (passes(pair >> 16) ? 0xFFFF0000U : 0U);
}

OF_EXPORTED uint32_t pack_f16(float first, float second);
OF_EXPORTED uint32_t pack_bf16(float first, float second);
OF_EXPORTED float unpack_f16(uint16_t bits);
OF_EXPORTED uint32_t widen_e4m3(uint16_t pair);
OF_EXPORTED uint16_t pack_e4m3(float first, float second);

}  // namespace oneflash::ptx
