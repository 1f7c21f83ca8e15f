// The online softmax of a lane's two rows: P = 2^(S - m) and l += sum(P), with S in units of log 2.
//
// The running max m may be stale: it only has to be near enough to the true one that nothing
// overflows. So after a row's first block, no maximum is taken and O is not rescaled, unless the
// block's sum shows that P has grown too large. The usual step costs one FMA, one exponential and
// one addition for each score.
//
// A P that will be rounded to FP8 has no range to spare. Its m keeps the largest value between 2^7
// and FP8's limit, so each block's maximum is looked at first.
#pragma once

#include "kernels/attention/dropout.cuh"
#include "kernels/attention/log2_units.cuh"
#include "kernels/attention/score_mod.cuh"

namespace oneflash::attention {

// How a row ends.
struct RowResult {
  float factor;  // turns the weighted sum of values into the output
  float lse;
};

// A head's sink in units of log 2, or minus infinity if there are none.
OF_DEVICE float sink_of(const Problem& problem, int32_t head) {
  if (!problem.sinks.present()) return -kInfinity;
  return to_log2_units(tile::load_element(problem.sinks, problem.sinks.offset(0, 0, head)));
}

// `running_max` is in units of log 2 and `sum` is the whole row's. It has no branch, so that two
// rows can share its latencies.
OF_DEVICE RowResult finish_row_with_sink(const Problem& problem, float sink, float running_max,
                                         float sum) {
  const float top = ptx::max(ptx::max(running_max, sink), -kLargestFloat);
  const float shrink = ptx::exp2(running_max - top);
  sum = ptx::fma(sum, shrink, ptx::exp2(sink - top));
  const float factor = problem.dropout.keep_scale * shrink * ptx::reciprocal(sum);
  const float lse = to_natural_units(top + ptx::log2(sum));
  return {sum == 0.0F ? 0.0F : factor, sum == 0.0F ? problem.empty_lse : lse};
}

OF_DEVICE RowResult finish_row(const Problem& problem, int32_t head, float running_max, float sum) {
  return finish_row_with_sink(problem, sink_of(problem, head), running_max, sum);
}

// P will be rounded to `kProbType`. `kAnticipates` costs a few registers; see kHighSum.
template <DType kProbType, Features kFeatures, bool kAnticipates = false>
class Softmax {
 public:
  OF_DEVICE void reset() {
    running_max_[0] = running_max_[1] = -kInfinity;
    sum_[0] = sum_[1] = 0.0F;
    unsettled_ = true;
  }

  // Takes a block's scores, which times `scale` (positive) are in units of log 2, and hands each
  // pair of P to `emit(i, first, second)`. It may hand them over twice; the last counts.
  // `shrink(factors)` must scale what has been summed so far.
  template <int kSize, typename Shrink, typename Emit>
  OF_DEVICE void step(float (&scores)[kSize], float scale, Shrink shrink, Emit emit) {
    step_if(
        true, [] { return false; }, [&] { return scale; }, scores, scale, shrink, emit);
  }

  // The same with the true running max, so that P is at most 1, and is handed over once.
  template <int kSize, typename Shrink, typename Emit>
  OF_DEVICE void exact_step(float (&scores)[kSize], float scale, Shrink shrink, Emit emit) {
    static_assert(!kFp8 && !kAnticipates);
    unsettled_ = true;
    step(scores, scale, shrink, emit);
  }

  // As `step`, but with one branch before the exponentials of an ordinary block. If `unusual`,
  // which it must be while `unsettled()`, then P is all zero if `is_hidden()`. Otherwise `adjust()`
  // may rewrite the scores, and returns their scale.
  template <int kSize, typename IsHidden, typename Adjust, typename Shrink, typename Emit>
  OF_DEVICE void step_if(bool unusual, IsHidden is_hidden, Adjust adjust, float (&scores)[kSize],
                         float scale, Shrink shrink, Emit emit) {
    float offset[2] = {running_max_[0], running_max_[1]};
    bool exact = false;
    if (OF_RARELY(unusual)) {
      if (is_hidden()) {
        OF_UNROLL
        for (int i = 0; i < kSize; i += 2) emit(i, 0.0F, 0.0F);
        return;
      }
      scale = adjust();
      exact = unsettled_;
      if (!kFp8 && exact) raise_max(scores, scale, 0.0F, offset, shrink);
    }
    if constexpr (kFp8) {
      const auto saturates = [&](int half) {
        return ptx::fma(lane_top(scores, half), scale, -offset[half]) > kLargestFp8Power;
      };
      if (OF_RARELY(ptx::any(exact | saturates(0) | saturates(1)))) {
        raise_max(scores, scale, kUsualFp8Power, offset, shrink);
      }
    }
    float block_sum[2];
    for (;; exact = true) {
      float partial[4];
      OF_UNROLL
      for (int i = 0; i < kSize; i += 2) {
        const int half = tile::half_of(i);
        const float first = ptx::exp2(ptx::fma(scores[i], scale, -offset[half]));
        const float second = ptx::exp2(ptx::fma(scores[i + 1], scale, -offset[half]));
        partial[2 * half] = i < 4 ? first : partial[2 * half] + first;
        partial[2 * half + 1] = i < 4 ? second : partial[2 * half + 1] + second;
        emit(i, first, second);
      }
      block_sum[0] = partial[0] + partial[1];
      block_sum[1] = partial[2] + partial[3];
      const auto passes = [&](float limit) {
        return ptx::any(!exact & (!(block_sum[0] <= limit) | !(block_sum[1] <= limit)));
      };
      if (kFp8 || !OF_RARELY(passes(kHighSum))) break;
      if constexpr (kHighSum < kLargestSum) {
        unsettled_ = true;
        if (!passes(kLargestSum)) break;
      }
      raise_max(scores, scale, 0.0F, offset, shrink);
    }
    sum_[0] += block_sum[0];
    sum_[1] += block_sum[1];
  }

  OF_DEVICE bool unsettled() const { return unsettled_; }
  // Two fragments then need one register for it.
  OF_DEVICE void share_unsettled(Softmax& other) {
    other.unsettled_ = unsettled_ |= other.unsettled_;
  }
  OF_DEVICE void spoil() { sum_[0] = sum_[1] = kNaN; }

  OF_DEVICE float running_max(int half) const { return running_max_[half]; }
  OF_DEVICE const auto& lane_sums() const { return sum_; }
  OF_DEVICE float row_sum(int half) const { return tile::quad_sum(sum_[half]); }

 private:
  static constexpr bool kFp8 = kProbType == DType::kE4M3;
  static constexpr bool kMayBeBiased = kFeatures.has(Feature::kBias);
  // All of P must fit its type. bfloat16 has float32's range, of which O gets the most.
  static constexpr float kLargestSum = kProbType == DType::kBF16 ? 0x1p56F : 0x1p14F;
  // Above this the block stands, but the next one's maximum is taken, before P outgrows its type.
  static constexpr float kHighSum =
      kAnticipates && kProbType == DType::kBF16 ? 0x1p36F : kLargestSum;
  // A row that has climbed so far will likely go on, so its max is put this far above its scores.
  static constexpr float kClimb = 24.0F;
  static constexpr float kHeadroom = 44.0F;
  // After a rise of the max by this much, the next block's is taken first. Scores that climb
  // steadily then cost a maximum for each block, and not a second round of exponentials.
  static constexpr float kSteepRise = kProbType == DType::kBF16 ? 72.0F : 10.0F;
  static constexpr float kUsualFp8Power = 7.0F;
  static constexpr float kLargestFp8Power = 8.8F;  // FP8 ends at 448

  template <int kSize>
  OF_DEVICE static float lane_top(const float (&scores)[kSize], int half) {
    float top[2] = {scores[2 * half], scores[2 * half + 1]};
    OF_UNROLL
    for (int i = 4 + 2 * half; i < kSize; i += 4) {
      top[0] = ptx::max(top[0], scores[i]);
      top[1] = ptx::max(top[1], scores[i + 1]);
    }
    return ptx::max(top[0], top[1]);
  }

  // Raises the running max to `lift` below the block's maximum, and sets `offset` to what to
  // subtract.
  template <int kSize, typename Shrink>
  OF_DEVICE void raise_max(float (&scores)[kSize], float& scale, float lift, float (&offset)[2],
                           Shrink shrink) {
    float factor[2];
    bool steep = false;
    OF_UNROLL
    for (int half = 0; half < 2; ++half) {
      const float block_top = tile::quad_max(lane_top(scores, half));
      const float top = to_log2_units<kMayBeBiased>(block_top, scale) - lift;
      const float rise = running_max_[half] > -kHugeScore ? top - running_max_[half] : 0.0F;
      const float raised = ptx::max(
          running_max_[half], kHighSum < kLargestSum && rise > kClimb ? top + kHeadroom : top);
      offset[half] = raised == -kInfinity ? 0.0F : raised;
      factor[half] = ptx::exp2(running_max_[half] - offset[half]);
      steep |= !kFp8 & (rise > kSteepRise);
      running_max_[half] = raised;
      sum_[half] *= factor[half];
    }
    shrink(factor);
    // Rows that are still empty, or huge, come this way again.
    unsettled_ = ptx::any(
        steep | (ptx::max(ptx::abs(running_max_[0]), ptx::abs(running_max_[1])) > kHugeScore));
    if (OF_RARELY(ptx::any(ptx::max(ptx::abs(offset[0]), ptx::abs(offset[1])) > kHugeScore))) {
      to_log2_units<kMayBeBiased>(scores, scale);
      scale = 1.0F;
    }
  }

  float running_max_[2];
  float sum_[2];    // this lane's part
  bool unsettled_;  // the same in the whole warp
};

}  // namespace oneflash::attention
