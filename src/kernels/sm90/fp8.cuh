// What the forward needs for P V in FP8. That pays only for wide heads: for others the softmax is
// the limit, and V is widened to float16, which is also more exact.
#pragma once

#include "kernels/sm90/consumer.cuh"

namespace oneflash::sm90 {

// The tensor cores cut FP8 products off at 13 bits below the sum's first, so a growing sum would
// lose more and more of them. Every few blocks, the sum's first 11 bits are therefore promoted to
// shared memory, as float16 in units of the row's total weight. What remains in the accumulator is
// small again, and the two parts are added in float32.
template <KernelSpec kSpec>
class AccumulatorPromotion {
 public:
  using Softmax = attention::Softmax<Layout<kSpec>::kSumType, kSpec.features>;
  using Output = float[kSpec.value_dim / 2];

  OF_DEVICE void shrink(const float (&factor)[2]) {
    unit_[0] *= factor[0];
    unit_[1] *= factor[1];
  }

  // Call when a block has been added to `output`. After a tile's last, that is the whole sum.
  OF_DEVICE void count_block(const Consumer<kSpec>& consumer, Output& output,
                             const Softmax& softmax, bool last) {
    const bool holds_some = ++blocks_ > kSpec.promotion_blocks;
    if (last ? holds_some : blocks_ % kSpec.promotion_blocks == 0) {
      OF_NO_UNROLL
      for (int step = 0; step < kSteps && !holds_some; ++step) own_pairs(step) = {};
      exchange(consumer, output, softmax, last);
    }
    if (last) *this = {};
  }

 private:
  static constexpr int kSteps = kSpec.value_dim / 16;

  OF_DEVICE static tile::Words4& own_pairs(int step, uint32_t zero = 0) {
    auto& shared = ptx::shared_memory<typename Layout<kSpec>::Shared>();
    auto* all = reinterpret_cast<tile::Words4*>(shared.promoted);
    return all[ptx::thread_index() - kWarpgroupThreads + zero + step * 2 * kSpec.rows];
  }

  OF_DEVICE void exchange(const Consumer<kSpec>& consumer, Output& output, const Softmax& softmax,
                          bool last) {
    // Half of the growth that is expected is promoted in advance. The accumulator then passes
    // through zero on its way, and so stays half as large.
    const float usual_share = kSpec.promotion_blocks * ptx::reciprocal(static_cast<float>(blocks_));
    float unit[2];
    float inverse[2];
    OF_UNROLL
    for (int half = 0; half < 2; ++half) {
      unit[half] = ptx::max(softmax.row_sum(half), 1.0F);
      const float expected = ptx::min(unit[half] - unit_[half], unit[half] * usual_share);
      const float reciprocal = ptx::reciprocal(unit[half]);
      inverse[half] = last ? 0.0F : ptx::fma(0.5F * expected, reciprocal, 1.0F) * reciprocal;
    }
    OF_UNROLL
    for (int step = 0; step < kSteps; ++step) {
      // Left to itself, ptxas would start too many steps at once, and spill.
      const auto& earlier = reinterpret_cast<const float(&)[8]>(output[8 * max_of(step - 2, 0)]);
      tile::Words4 pairs = own_pairs(step, step < 2 ? 0 : consumer.zero_after(earlier));
      OF_UNROLL
      for (int n = 0; n < 4; ++n) {
        float* sums = output + 8 * step + 2 * n;
        add_pair(sums, pairs.word[n], unit_[n % 2]);
        pairs.word[n] = ptx::pack_f16(sums[0] * inverse[n % 2], sums[1] * inverse[n % 2]);
        add_pair(sums, pairs.word[n], -unit[n % 2]);
      }
      own_pairs(step) = pairs;
    }
    unit_[0] = unit[0];
    unit_[1] = unit[1];
  }

  OF_DEVICE static void add_pair(float* sums, uint32_t pair, float unit) {
    sums[0] = ptx::fma(tile::unpack_pair<DType::kF16>(pair, 0), unit, sums[0]);
    sums[1] = ptx::fma(tile::unpack_pair<DType::kF16>(pair, 1), unit, sums[1]);
  }

  float unit_[2] = {};
  uint32_t blocks_ = 0;  // of the tile
};

}  // namespace oneflash::sm90
