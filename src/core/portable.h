// What lets the headers of core/ compile as host and as device code.
#pragma once

#include <cstdint>

#ifdef __CUDACC__
#define OF_PORTABLE __host__ __device__ __forceinline__
#else
#define OF_PORTABLE inline __attribute__((always_inline))
#endif

// Keeps a branch's code out of the way of the usual path.
#define OF_RARELY(condition) __builtin_expect(static_cast<bool>(condition), false)

namespace oneflash {

inline constexpr float kInfinity = __builtin_huge_valf();
inline constexpr float kNaN = __builtin_nanf("");
inline constexpr float kLog2E = 1.4426950408889634F;
inline constexpr float kLn2 = 0.6931471805599453F;

template <typename T>
OF_PORTABLE constexpr T min_of(T a, T b) {
  return b < a ? b : a;
}

template <typename T>
OF_PORTABLE constexpr T max_of(T a, T b) {
  return a < b ? b : a;
}

template <typename T>
OF_PORTABLE constexpr T clamp_to(T value, T low, T high) {
  return min_of(max_of(value, low), high);
}

// For a non-negative value. Written so that it cannot overflow.
template <typename T>
OF_PORTABLE constexpr T ceil_div(T value, T divisor) {
  return value == 0 ? 0 : (value - 1) / divisor + 1;
}

template <typename T>
OF_PORTABLE constexpr T round_up(T value, T multiple) {
  return ceil_div(value, multiple) * multiple;
}

// The integers from `begin` up to, and without, `end`.
struct Range {
  int32_t begin;
  int32_t end;

  OF_PORTABLE constexpr bool empty() const { return end <= begin; }
  OF_PORTABLE constexpr int32_t size() const { return empty() ? 0 : end - begin; }
  OF_PORTABLE constexpr bool contains(int32_t index) const { return begin <= index && index < end; }
};

// NaN if either is.
OF_PORTABLE constexpr float max_or_nan(float a, float b) { return b > a || b != b ? b : a; }

}  // namespace oneflash
