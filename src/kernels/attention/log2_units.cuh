// The softmax counts in units of log 2, in which a bias near float32's limit would overflow. So
// from kKnee on, units grow at a lower rate. Scores there are at least 2^103 apart, so that any
// rising map gives the same softmax.
#pragma once

#include "core/portable.h"
#include "kernels/ptx/math.cuh"

namespace oneflash::attention {

// From this size, a score's rounding error in a fused multiply-add could upset the exponential.
inline constexpr float kHugeScore = 65536.0F;

inline constexpr float kLargestFloat = 0x1.fffffep127F;
inline constexpr float kKnee = 0x1p126F;
inline constexpr float kKneeOffset = kKnee * (kLog2E - 0.5F);

// `factor` is kLog2E, or that times a scale for a score that cannot come near the knee.
template <bool kMayBeBiased = true>
OF_DEVICE float to_log2_units(float score, float factor = kLog2E) {
  const float usual = ptx::multiply(score, factor);
  if (!kMayBeBiased) return usual;
  return ptx::min(ptx::max(usual, ptx::fma(score, 0.5F, -kKneeOffset)),
                  ptx::fma(score, 0.5F, kKneeOffset));
}

OF_DEVICE float to_natural_units(float score) {
  const float beyond = ptx::min(2.0F * (ptx::abs(score) - kKneeOffset), kLargestFloat);
  return ptx::abs(score) >= kKnee * kLog2E ? (score < 0 ? -beyond : beyond) : score * kLn2;
}

// Rounded as to_log2_units rounds their maximum, so that the top one cancels exactly.
template <bool kMayBeBiased, int kSize>
OF_DEVICE void to_log2_units(float (&scores)[kSize], float factor) {
  OF_UNROLL
  for (int i = 0; i < kSize; ++i) scores[i] = to_log2_units<kMayBeBiased>(scores[i], factor);
}

}  // namespace oneflash::attention
