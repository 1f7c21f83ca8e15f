// Split-KV's partial results, and how they merge.
#pragma once

#include "core/schedule.h"
#include "kernels/attention/softmax.cuh"
#include "kernels/spec.h"

namespace oneflash::attention {

// A lane's columns of a row, over some of its keys. It has four of each 16.
template <int kFours>
struct PartialColumns {
  tile::Floats4 sums[kFours]{};
  float running_max = -kInfinity;
  float row_sum = 0.0F;

  // `tail` is the row's running max and sum. Only the 16s that start below `columns` are read.
  OF_DEVICE static PartialColumns read(const float* sums, const float* tail,
                                       int32_t columns = 16 * kFours) {
    const auto pair = *reinterpret_cast<const tile::Words2*>(tail);
    PartialColumns part{{}, ptx::float_of(pair.word[0]), ptx::float_of(pair.word[1])};
    OF_UNROLL
    for (int n = 0; n < kFours; ++n) {
      if (16 * n < columns) part.sums[n] = *reinterpret_cast<const tile::Floats4*>(sums + 16 * n);
    }
    return part;
  }

  OF_DEVICE float& sum_at(int i) { return sums[i / 4].value[i % 4]; }
  OF_DEVICE float sum_at(int i) const { return sums[i / 4].value[i % 4]; }

  template <int kCount>
  OF_DEVICE static PartialColumns sum(const PartialColumns (&parts)[kCount]) {
    PartialColumns total;
    OF_UNROLL
    for (int n = 0; n < kCount; ++n) {
      total.running_max = ptx::max(total.running_max, parts[n].running_max);
    }
    OF_UNROLL
    for (int n = 0; n < kCount; ++n) {
      const PartialColumns& part = parts[n];
      const float share = part.factor_at(total.running_max);
      OF_UNROLL
      for (int i = 0; i < 4 * kFours; ++i) total.sum_at(i) += part.sum_at(i) * share;
      total.row_sum += part.row_sum * share;
    }
    return total;
  }

  // The sum over the lanes whose numbers are alike modulo `period`, a power of two.
  OF_DEVICE PartialColumns sum_across_lanes(int period) const {
    PartialColumns total = *this;
    OF_NO_UNROLL
    for (int distance = period; distance < 32; distance *= 2) {
      total.running_max =
          ptx::max(total.running_max, ptx::shuffle_xor(total.running_max, distance));
    }
    const float share = factor_at(total.running_max);
    OF_UNROLL
    for (int i = 0; i < 4 * kFours; ++i) total.sum_at(i) *= share;
    total.row_sum *= share;
    OF_NO_UNROLL
    for (int distance = period; distance < 32; distance *= 2) {
      OF_UNROLL
      for (int i = 0; i < 4 * kFours; ++i) {
        total.sum_at(i) += ptx::shuffle_xor(total.sum_at(i), distance);
      }
      total.row_sum += ptx::shuffle_xor(total.row_sum, distance);
    }
    return total;
  }

  OF_DEVICE float factor_at(float higher_max) const {
    return running_max == higher_max ? 1.0F : ptx::exp2(running_max - higher_max);
  }
};

// A tiled kernel's partial result: where row `row` of the tile goes.
template <KernelSpec kSpec>
OF_DEVICE float* partial_row(const SplitKv& split_kv, uint32_t partial, int32_t row) {
  return split_kv.partials + (partial * kSpec.rows + row) * SplitKv::row_floats(kSpec.value_dim);
}

// The lane's row `half`, as its quad leaves it there. The whole warp takes part.
template <KernelSpec kSpec, typename Softmax>
OF_DEVICE void store_partial_stats(float* row, bool exists, const Softmax& softmax, int half) {
  const float sum = softmax.row_sum(half);
  if (!exists || tile::lane_column() != 0) return;
  *reinterpret_cast<tile::Words2*>(row + kSpec.value_dim) = {
      {ptx::bits_of(softmax.running_max(half)), ptx::bits_of(sum)}};
}

}  // namespace oneflash::attention
