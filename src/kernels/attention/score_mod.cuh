// The score mods on a fragment, for every GPU kernel and both passes:
//   S = softcap * tanh(scale * S / softcap) - slope * |position - key| + bias
// They work in natural units, so that a huge bias absorbs a score exactly as it does in torch.
#pragma once

#include "core/features.h"
#include "kernels/attention/mask.cuh"

namespace oneflash::attention {

static_assert(kGpuScoreMods == Features{Feature::kSoftcap, Feature::kAlibi, Feature::kBias},
              "apply_score_mods must have each of them");

template <int kSize>
OF_DEVICE void scale_scores(float (&scores)[kSize], float factor) {
  OF_UNROLL
  for (int i = 0; i < kSize; ++i) scores[i] = ptx::multiply(scores[i], factor);
}

// Of x times `factor`. The hardware's tanh is known to be exact enough only on Hopper: the error
// that PTX allows, times the cap, would reach P as several percent. The other form is 1 - 2 / (1 +
// e^2x), arranged so that its constants need no register.
OF_DEVICE float tanh_of(float x, float factor) {
  if constexpr (ptx::kArchitecture == 90) return ptx::tanh(x * factor);
  return 1.0F - ptx::reciprocal(0.5F + ptx::exp2(x * (2.0F * kLog2E * factor) - 1.0F));
}

struct WithoutSlopes {
  OF_DEVICE void operator()(int /*i*/, float /*slope*/) const {}
};

template <int kSize, typename WithSlope>
OF_DEVICE void apply_softcap(float (&scores)[kSize], float scale, float softcap,
                             WithSlope with_slope) {
  const float factor = scale * ptx::reciprocal(softcap);
  OF_UNROLL
  for (int i = 0; i < kSize; ++i) {
    scores[i] = tanh_of(scores[i], factor);
    with_slope(i, ptx::fma(-scores[i], scores[i], 1.0F));
  }
}

template <int kSize, bool kRowsAreKeys>
OF_DEVICE void add_alibi(float (&scores)[kSize], float scale, const Tensor& slopes,
                         const ScorePlace<kRowsAreKeys>& place) {
  OF_UNROLL
  for (int first = 0; first < 4; first += 2) {
    const float slope = -*slopes.at<const float>(place.batch, 0, place.head_at(first));
    const auto distance =
        static_cast<float>(place.query(first) + place.band.shift() - place.key(first));
    OF_UNROLL
    for (int n = 0; n < kSize / 2; ++n) {
      const int i = first + n / 2 * 4 + n % 2;
      const auto step = static_cast<float>(kRowsAreKeys ? tile::column_of(i) : -tile::column_of(i));
      scores[i] = ptx::fma(ptx::abs(distance + step), slope, ptx::multiply(scores[i], scale));
    }
  }
}

// As below, for a per-key bias where rows are keys: one value for each of the lane's rows.
template <int kSize, typename Place, typename Visit>
OF_DEVICE void for_each_bias_of_rows(const Tensor& bias, const Place& place, Visit visit) {
  uint32_t bits[2];
  OF_UNROLL
  for (int half = 0; half < 2; ++half) {
    const int32_t key = place.key(2 * half);
    const int64_t offset = bias.offset(place.batch, 0, place.head, key);
    bits[half] = key < place.band.keys ? tile::load_bits(bias, offset) : 0;
  }
  const float values[2] = {tile::value_of_bits(bits[0], bias.dtype),
                           tile::value_of_bits(bits[1], bias.dtype)};
  OF_UNROLL
  for (int i = 0; i < kSize; ++i) visit(i, values[tile::half_of(i)]);
}

// Calls `visit(i, value)` for each score that the bias has a value for.
template <int kSize, bool kRowsAreKeys, typename Visit>
OF_DEVICE void for_each_bias(const Tensor& bias, const ScorePlace<kRowsAreKeys>& place,
                             Visit visit) {
  if (kRowsAreKeys && bias.row_stride == 0) {
    for_each_bias_of_rows<kSize>(bias, place, visit);
  } else if (bias.dtype == DType::kF32) {
    for_each_element<const float, kSize>(bias, place,
                                         [&](int i, const float* at) { visit(i, *at); });
  } else {
    const bool half_precision = bias.dtype == DType::kF16;
    for_each_element<const uint16_t, kSize>(bias, place, [&](int i, const uint16_t* at) {
      visit(i, half_precision ? ptx::unpack_f16(*at) : tile::unpack_pair<DType::kBF16>(*at, 0));
    });
  }
}

// Where a kernel gets the bias from, unless it has a quicker way: straight from global memory.
struct BiasInPlace {
  template <int kSize, typename Place, typename Visit>
  OF_DEVICE void for_each(const Problem& problem, const Place& place, Visit visit) const {
    for_each_bias<kSize>(problem.bias, place, visit);
  }
};

// The same, two values at a time where it can, which takes code for each type.
template <DType kType>
struct BiasInPairs {
  template <int kSize, typename Visit>
  OF_DEVICE void for_each(const Problem& problem, const ScorePlace<false>& place,
                          Visit visit) const {
    const auto visit_pair = [&](int i, const uint16_t* at) {
      const uint32_t pair = *reinterpret_cast<const uint32_t*>(at);
      visit(i, tile::unpack_pair<kType>(pair, 0));
      visit(i + 1, tile::unpack_pair<kType>(pair, 1));
    };
    if (problem.bias.dtype != kType ||
        !for_each_pair<const uint16_t, kSize>(problem.bias, place, visit_pair)) {
      for_each_bias<kSize>(problem.bias, place, visit);
    }
  }
};

// Whether scores must be rewritten before the masks. Otherwise the scale waits, and is fused into
// the exponential's argument; that needs a positive one, which keeps order and infinities.
template <Features kFeatures>
OF_PORTABLE constexpr bool rewrites_scores(const Problem& problem, float scale) {
#define OF_IS_GIVEN(field, feature, kind) \
  || (kFeatures.has(Feature::feature) && is_given(problem.field))
  return scale <= 0.0F OF_SCORE_MODS(OF_IS_GIVEN);
#undef OF_IS_GIVEN
}

// Applies the mods of `kFeatures` that the problem has. Returns the factor that is still
// due to put the scores in units of log 2. `with_slope(i, slope)` gets any derivative that is
// not 1.
template <Features kFeatures, int kSize, typename Place, typename Bias, typename WithSlope>
OF_DEVICE float apply_score_mods(float (&scores)[kSize], const Problem& problem, float scale,
                                 const Place& place, const Bias& bias, WithSlope with_slope) {
  if (kFeatures.has(Feature::kSoftcap) && problem.softcap != 0.0F) {
    apply_softcap(scores, scale, problem.softcap, with_slope);
    scale = problem.softcap;
  }
  if (kFeatures.has(Feature::kAlibi) && problem.alibi_slopes.present()) {
    add_alibi(scores, scale, problem.alibi_slopes, place);
    scale = 1.0F;
  }
  if (kFeatures.has(Feature::kBias) && problem.bias.present()) {
    bias.template for_each<kSize>(
        problem, place, [&](int i, float term) { scores[i] = ptx::fma(scores[i], scale, term); });
    scale = 1.0F;
  }
  return scale * kLog2E;
}

// Applies a factor that is not positive. Returns what is still due.
template <int kSize>
OF_DEVICE float made_positive(float (&scores)[kSize], float factor) {
  if (!OF_RARELY(factor <= 0.0F)) return factor;
  scale_scores(scores, factor);
  return 1.0F;
}

// `apply_score_mods` for the forward, where the factor is positive.
template <Features kFeatures, int kSize, typename Place, typename Bias = BiasInPlace>
OF_DEVICE float apply_score_mods(float (&scores)[kSize], const Problem& problem, float scale,
                                 const Place& place, const Bias& bias = {}) {
  return made_positive(
      scores, apply_score_mods<kFeatures>(scores, problem, scale, place, bias, WithoutSlopes{}));
}

}  // namespace oneflash::attention
