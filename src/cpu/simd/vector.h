// The vector type of the instruction set being compiled for, and arithmetic on it.
//
// The linker keeps any one copy of a shared inline function, perhaps one that the processor cannot
// run. So simd/ lives in a namespace for each instruction set, and calls only what is always
// inlined.
#pragma once

#include <cstring>
#include <utility>

#include "cpu/kernels.h"

#if defined(__x86_64__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

// For loops over registers.
#define OF_UNROLL _Pragma("GCC unroll 16")

namespace oneflash::cpu::ONEFLASH_ISA {

#if defined(__AVX512F__)
inline constexpr int kWidth = 16;
inline constexpr int kRegisters = 32;
#elif defined(__AVX2__)
inline constexpr int kWidth = 8;
inline constexpr int kRegisters = 16;
#elif defined(__aarch64__)
inline constexpr int kWidth = 4;
inline constexpr int kRegisters = 32;
#else
inline constexpr int kWidth = 4;
inline constexpr int kRegisters = 16;
#endif

using Floats = float __attribute__((vector_size(4 * kWidth)));
using Ints = int32_t __attribute__((vector_size(4 * kWidth)));
using Words = uint32_t __attribute__((vector_size(4 * kWidth)));

template <typename To, typename From>
OF_PORTABLE To bits_as(From value) {
  return __builtin_bit_cast(To, value);
}

template <typename Vector = Floats>
OF_PORTABLE Vector load(const void* source) {
  Vector value;
  std::memcpy(&value, source, sizeof value);
  return value;
}

template <typename Vector>
OF_PORTABLE void store(void* destination, Vector value) {
  std::memcpy(destination, &value, sizeof value);
}

OF_PORTABLE Floats splat(float value) { return value - Floats{}; }

// Both give `second` if either is NaN, or else NaN.
OF_PORTABLE Floats larger(Floats first, Floats second) {
#if defined(__AVX512F__)
  return _mm512_maskz_max_ps(0xFFFF, first, second);
#elif defined(__AVX2__)
  return _mm256_max_ps(first, second);
#elif defined(__x86_64__)
  return _mm_max_ps(first, second);
#elif defined(__aarch64__)
  return vmaxq_f32(first, second);
#else
  return first > second ? first : second;
#endif
}

OF_PORTABLE Floats smaller(Floats first, Floats second) { return first < second ? first : second; }

OF_PORTABLE Floats magnitude(Floats value) {
  return bits_as<Floats>(bits_as<Words>(value) & 0x7FFFFFFFU);
}

// 2^x on [0, 1]: a minimax fit with a relative error of 1e-7, and exact at 0.
OF_PORTABLE Floats exp2_of_fraction(Floats x) {
  return 1.0F +
         x * (0.693151312F +
              x * (0.240164444F + x * (0.055799935F + x * (0.00901699972F + x * 0.00186714452F))));
}

// 2^power, for powers below 128. Minus infinity gives 0, and NaN gives NaN.
OF_PORTABLE Floats exp2_of(Floats power) {
#if defined(__AVX512F__)
  const Floats fraction = _mm512_reduce_ps(power, _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC);
  return _mm512_maskz_scalef_ps(0xFFFF, exp2_of_fraction(fraction), power);
#else
  constexpr float kRounder = 0x1.8p23F;   // adding it leaves the nearest integer in the low bits
  power = larger(splat(-126.5F), power);  // 2^-127 has the bits of 0
  const Floats rounded = (power - 0.5F) + kRounder;
  const auto whole = bits_as<Floats>((bits_as<Words>(rounded) + 127U) << 23U);
  return exp2_of_fraction(power - (rounded - kRounder)) * whole;
#endif
}

// The same for any power. Those above 127 give a huge result, or infinity.
OF_PORTABLE Floats exp2_of_any(Floats power) {
#if defined(__AVX512F__)
  return exp2_of(power);
#else
  return exp2_of(smaller(splat(127), power));
#endif
}

OF_PORTABLE Floats exp_of_negative(Floats x) { return exp2_of(x * kLog2E); }

OF_PORTABLE Floats tanh_of(Floats x) {
  const Floats decay = exp_of_negative(-2.0F * magnitude(x));
  const Floats far = (1.0F - decay) / (1.0F + decay);
  // Near 0 that difference cancels, and the Taylor series takes over.
  const Floats square = x * x;
  const Floats tail = 62.0F / 2835 - square * (1382.0F / 155925);
  const Floats series = -1.0F / 3 + square * (2.0F / 15 + square * (-17.0F / 315 + square * tail));
  return square < 0.125F ? x + x * square * series : (x < 0.0F ? -far : far);
}

template <int kStep, int... kLane>
OF_PORTABLE void exchange(Floats& low, Floats& high, std::integer_sequence<int, kLane...> /*all*/) {
  const Floats a = low;
  const Floats b = high;
#if __has_builtin(__builtin_shufflevector)
  low = __builtin_shufflevector(a, b, ((kLane & kStep) != 0 ? kWidth + kLane - kStep : kLane)...);
  high = __builtin_shufflevector(a, b, ((kLane & kStep) != 0 ? kWidth + kLane : kLane + kStep)...);
#else
  low = __builtin_shuffle(a, b, Ints{((kLane & kStep) != 0 ? kWidth + kLane - kStep : kLane)...});
  high = __builtin_shuffle(a, b, Ints{((kLane & kStep) != 0 ? kWidth + kLane : kLane + kStep)...});
#endif
}

// Swaps the odd runs of kStep lanes in `low` with the even runs in `high`.
template <int kStep>
OF_PORTABLE void exchange(Floats& low, Floats& high) {
  exchange<kStep>(low, high, std::make_integer_sequence<int, kWidth>{});
}

template <int kStep = kWidth / 2>
OF_PORTABLE void transpose_square(Floats (&square)[kWidth]) {
  OF_UNROLL
  for (int row = 0; row < kWidth; ++row) {
    if ((row & kStep) == 0) exchange<kStep>(square[row], square[row | kStep]);
  }
  if constexpr (kStep > 1) transpose_square<kStep / 2>(square);
}

// Lane i of the result is the sum of the lanes of square[i], which is spoiled.
template <int kStep = kWidth / 2>
OF_PORTABLE Floats sum_each(Floats (&square)[kWidth]) {
  OF_UNROLL
  for (int row = 0; row < kStep; ++row) {
    exchange<kStep>(square[row], square[row + kStep]);
    square[row] += square[row + kStep];
  }
  if constexpr (kStep > 1) return sum_each<kStep / 2>(square);
  return square[0];
}

OF_PORTABLE void prefetch(const void* row, int32_t first_byte, int32_t end_byte) {
  for (int32_t byte = first_byte; byte < end_byte; byte += 64) {
    __builtin_prefetch(static_cast<const char*>(row) + byte, 0, 2);
  }
}

}  // namespace oneflash::cpu::ONEFLASH_ISA
