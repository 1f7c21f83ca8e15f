#pragma once

#include "kernels/ptx/builtins.cuh"

namespace oneflash::ptx {

OF_EXPORTED float exp2(float x);
OF_EXPORTED float log2(float x);
OF_EXPORTED float reciprocal(float x);
OF_EXPORTED float tanh(float x);

inline float max(float a, float b) { return a > b || __builtin_isnan(b) != 0 ? a : b; }
inline float min(float a, float b) { return a < b || __builtin_isnan(b) != 0 ? a : b; }

inline float abs(float x) { return __builtin_fabsf(x); }
inline float fma(float a, float b, float c) { return __builtin_fmaf(a, b, c); }
inline float multiply(float a, float b) { return a * b; }

inline uint32_t bits_of(float x) { return __builtin_bit_cast(uint32_t, x); }
inline float float_of(uint32_t bits) { return __builtin_bit_cast(float, bits); }

inline uint32_t spread_signs(uint32_t first, uint32_t second, int half) {
  const uint32_t top = half == 0 ? 0x8000U : 0x80000000U;
  return ((first & top) != 0 ? 0xFFFFU : 0U) | ((second & top) != 0 ? 0xFFFF0000U : 0U);
}

OF_EXPORTED uint32_t pack_f16(float first, float second);
OF_EXPORTED uint32_t pack_bf16(float first, float second);
OF_EXPORTED uint32_t add_f16(uint32_t left, uint32_t right);
OF_EXPORTED uint32_t add_bf16(uint32_t left, uint32_t right);
OF_EXPORTED float unpack_f16(uint16_t bits);
OF_EXPORTED uint32_t widen_e4m3(uint16_t pair);
OF_EXPORTED uint16_t pack_e4m3(float first, float second);

}  // namespace oneflash::ptx
