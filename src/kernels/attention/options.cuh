// What the options do to a fragment of scores. Scores leave these functions in units of log 2.
#pragma once

#include "core/dropout.h"
#include "core/features.h"
#include "kernels/attention/mask.cuh"

namespace oneflash::attention {

template <int kSize>
OF_DEVICE void scale_scores(float (&scores)[kSize], float factor) {
  OF_UNROLL
  for (int i = 0; i < kSize; ++i) scores[i] = ptx::multiply(scores[i], factor);
}

// softcap * tanh(scale * score / softcap). The hardware's tanh is too coarse: its error, times the
// cap, would reach the probabilities as several percent.
class Softcap {
 public:
  OF_DEVICE Softcap(float scale, float softcap)
      : inner_(2.0F * kLog2E * scale * ptx::reciprocal(softcap)), outer_(softcap * kLog2E) {}

  // Caps `score`, and returns the slope there.
  OF_DEVICE float apply(float& score) const {
    const float tanh = ptx::fma(-2.0F, ptx::reciprocal(1.0F + ptx::exp2(score * inner_)), 1.0F);
    score = ptx::multiply(tanh, outer_);
    return ptx::fma(-tanh, tanh, 1.0F);
  }

 private:
  float inner_;
  float outer_;
};

template <int kSize, bool kRowsAreKeys>
OF_DEVICE void add_alibi(float (&scores)[kSize], const Tensor& slopes,
                         const ScorePlace<kRowsAreKeys>& place) {
  const float slope = -kLog2E * *slopes.at<const float>(place.batch, 0, place.head);
  const auto distance = static_cast<float>(place.query(0) + place.band.shift() - place.key(0));
  OF_UNROLL
  for (int i = 0; i < kSize; ++i) {
    const int further = 8 * tile::half_of(i) - tile::column_of(i);
    const auto step = static_cast<float>(kRowsAreKeys ? -further : further);
    scores[i] = ptx::fma(ptx::abs(distance + step), slope, scores[i]);
  }
}

// Calls `visit(i, pointer)` for each value of the fragment that has an element in `matrix`.
template <typename Element, int kSize, bool kRowsAreKeys, typename Visit>
OF_DEVICE void for_each_element(const Tensor& matrix, const ScorePlace<kRowsAreKeys>& place,
                                Visit visit) {
  const int32_t rows = kRowsAreKeys ? place.band.keys : place.band.queries;
  const int32_t columns = kRowsAreKeys ? place.band.queries : place.band.keys;
  const int64_t stride = kRowsAreKeys ? matrix.row_stride : matrix.column_stride;
  OF_UNROLL
  for (int half = 0; half < 2; ++half) {
    const int first = 2 * half;
    Element* pointer =
        matrix.at<Element>(place.batch, place.query(first), place.head, place.key(first));
    const int32_t room = place.row_at(first) < rows ? columns - place.column_at(0) : 0;
    OF_UNROLL
    for (int i = first; i < kSize; i += 4) {
      if (tile::column_of(i) < room) visit(i, pointer);
      if (tile::column_of(i + 1) < room) visit(i + 1, pointer + stride);
      pointer += 8 * stride;
    }
  }
}

template <int kSize, bool kRowsAreKeys>
OF_DEVICE void add_bias(float (&scores)[kSize], const Tensor& bias,
                        const ScorePlace<kRowsAreKeys>& place) {
  const auto add = [&](int i, float term) { scores[i] = ptx::fma(term, kLog2E, scores[i]); };
  if (bias.dtype == DType::kF32) {
    for_each_element<const float, kSize>(bias, place, [&](int i, const float* at) { add(i, *at); });
  } else {
    const bool half_precision = bias.dtype == DType::kF16;
    for_each_element<const uint16_t, kSize>(bias, place, [&](int i, const uint16_t* at) {
      add(i, half_precision ? ptx::unpack_f16(*at) : tile::unpack_pair<DType::kBF16>(*at, 0));
    });
  }
}

// Where a kernel gets the bias from, unless it has a quicker way: straight from global memory.
struct BiasInPlace {
  template <int kSize, bool kRowsAreKeys>
  OF_DEVICE void add(float (&scores)[kSize], const Problem& problem,
                     const ScorePlace<kRowsAreKeys>& place) const {
    if (problem.bias.present()) add_bias(scores, problem.bias, place);
  }
};

template <Features kFeatures, int kSize, bool kRowsAreKeys, typename Bias>
OF_DEVICE void add_position_terms(float (&scores)[kSize], const Problem& problem,
                                  const ScorePlace<kRowsAreKeys>& place, const Bias& bias) {
  if constexpr (kFeatures.has(Feature::kAlibi)) {
    if (problem.alibi_slopes.present()) add_alibi(scores, problem.alibi_slopes, place);
  }
  if constexpr (kFeatures.has(Feature::kBias)) bias.add(scores, problem, place);
}

// Whether scores must be rewritten before the mask. Otherwise the scale waits, and is fused into
// the exponential's argument; that needs a positive one, which keeps order and infinities.
template <Features kFeatures>
OF_PORTABLE constexpr bool rewrites_scores(const Problem& problem, float scale) {
  return scale <= 0.0F || (kFeatures.has(Feature::kSoftcap) && problem.softcap != 0.0F) ||
         (kFeatures.has(Feature::kBias) && problem.bias.present()) ||
         (kFeatures.has(Feature::kAlibi) && problem.alibi_slopes.present());
}

// Calls `visit(i, kept)` for each value of the fragment.
template <int kSize, bool kRowsAreKeys, typename Visit>
OF_DEVICE void for_each_dropout(const DropoutStream& stream, uint32_t threshold,
                                const ScorePlace<kRowsAreKeys>& place, Visit visit) {
  OF_UNROLL
  for (int pair = 0; pair < kSize / 4; ++pair) {
    const int first = pair / 2 * 8 + pair % 2;
    const DropoutBlock block =
        kRowsAreKeys ? stream.block(place.query(first), place.key(0))
                     : stream.block(place.query(0), place.key(0), tile::column_of(first));
    OF_UNROLL
    for (int corner = 0; corner < 4; ++corner) {
      const int row_half = corner % 2;
      const int column_half = corner / 2;
      visit(first + 2 * row_half + 4 * column_half,
            kRowsAreKeys ? block.keeps(column_half, row_half, threshold)
                         : block.keeps(row_half, column_half, threshold));
    }
  }
}

// The same as bits, which can be worked out before the scores are ready. It is a true loop, which
// needs few registers.
template <int kSize, bool kRowsAreKeys>
OF_DEVICE FragmentBits<kSize> kept_bits(const DropoutStream& stream, uint32_t threshold,
                                        ScorePlace<kRowsAreKeys> place) {
  constexpr int kPart = 16;
  static_assert(kSize % kPart == 0 && FragmentBits<kSize>::kWords == 1);
  FragmentBits<kSize> kept{};
  OF_NO_UNROLL
  for (int bit = 0; bit < kSize / 2; bit += kPart / 2, place.column += 2 * kPart) {
    FragmentBits<kPart> part{};
    for_each_dropout<kPart>(stream, threshold, place,
                            [&](int i, bool keep) { part.set_if(i, keep); });
    kept.word[0][0] |= part.word[0][0] << bit;
    kept.word[1][0] |= part.word[1][0] << bit;
  }
  return kept;
}

// The same as masks for a packed operand: more registers than bits, but half the instructions.
template <int kSteps>
struct KeptMasks {
  uint32_t word[kSteps][4];

  OF_DEVICE void draw(int step, const DropoutStream::Row& row, uint32_t threshold) {
    const DropoutBlock even = row.block(16 * step);
    const DropoutBlock odd = row.block(16 * step + 1);
    OF_UNROLL
    for (int n = 0; n < 4; ++n) {
      word[step][n] = ptx::spread_signs(even.kept_signs(n % 2, threshold),
                                        odd.kept_signs(n % 2, threshold), n / 2);
    }
  }

  OF_DEVICE void apply(uint32_t (&probs)[kSteps][4]) const {
    OF_UNROLL
    for (int n = 0; n < 4 * kSteps; ++n) probs[n / 4][n % 4] &= word[n / 4][n % 4];
  }
};

// Zeroes the dropped values of P in a packed operand.
template <int kSteps>
OF_DEVICE void drop_probs(uint32_t (&probs)[kSteps][4], const FragmentBits<8 * kSteps>& kept) {
  OF_UNROLL
  for (int i = 0; i < 8 * kSteps; ++i) {
    if (!kept.test(i)) tile::zero_in_operand(probs, i);
  }
}

}  // namespace oneflash::attention
