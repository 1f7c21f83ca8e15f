// The packed rows of a thread block, and how one of them ends.
#pragma once

#include "kernels/attention/softmax.cuh"
#include "kernels/decode/layout.h"

namespace oneflash::decode {

// Four columns of a row, over some of its keys.
struct PartialRow {
  tile::Floats4 sums{};
  float running_max = -kInfinity;
  float row_sum = 0.0F;

  template <int kCount>
  OF_DEVICE static PartialRow sum(const PartialRow (&parts)[kCount]) {
    PartialRow total;
    OF_UNROLL
    for (int n = 0; n < kCount; ++n) {
      total.running_max = ptx::max(total.running_max, parts[n].running_max);
    }
    OF_UNROLL
    for (int n = 0; n < kCount; ++n) {
      const PartialRow& part = parts[n];
      const float share = part.factor_at(total.running_max);
      OF_UNROLL
      for (int i = 0; i < 4; ++i) total.sums.value[i] += part.sums.value[i] * share;
      total.row_sum += part.row_sum * share;
    }
    return total;
  }

  // The sum over the lanes whose numbers are alike modulo `period`, a power of two.
  OF_DEVICE PartialRow sum_across_lanes(int period) const {
    PartialRow total = *this;
    OF_NO_UNROLL
    for (int distance = period; distance < 32; distance *= 2) {
      total.running_max =
          ptx::max(total.running_max, ptx::shuffle_xor(total.running_max, distance));
    }
    const float share = factor_at(total.running_max);
    for (float& sum : total.sums.value) sum *= share;
    total.row_sum *= share;
    OF_NO_UNROLL
    for (int distance = period; distance < 32; distance *= 2) {
      for (float& sum : total.sums.value) sum += ptx::shuffle_xor(sum, distance);
      total.row_sum += ptx::shuffle_xor(total.row_sum, distance);
    }
    return total;
  }

  OF_DEVICE float factor_at(float higher_max) const {
    return running_max == higher_max ? 1.0F : ptx::exp2(running_max - higher_max);
  }
};

struct PackGqaRows {
  const Params& params;
  int32_t batch;
  SequenceSpan queries;
  int32_t kv_head;
  int32_t first;

  // For the split's block `member`, where the split's first row is `row`.
  OF_DEVICE static PackGqaRows of(const Params& params, int32_t batch, const SequenceSpan& queries,
                                  int32_t row, int32_t member) {
    return {params, batch, queries, params.row_tiles.quotient(member),
            row + params.row_tiles.remainder(member) * kRows};
  }

  OF_DEVICE int count() const {
    return clamp_to(queries.length * params.group.value() - first, 0, kRows);
  }
  OF_DEVICE int32_t token(int row) const { return params.group.quotient(first + row); }
  OF_DEVICE int32_t head(int row) const {
    return kv_head * params.group.value() + params.group.remainder(first + row);
  }
  OF_DEVICE int64_t offset(const Tensor& tensor, int row) const {
    return tensor.offset(queries.entry, queries.start + token(row), head(row));
  }

  // Writes four columns of a row that has seen all its keys.
  OF_DEVICE void finish(int row, int32_t column, const PartialRow& whole) const {
    const Problem& problem = params.problem;
    const attention::RowResult result =
        attention::finish_row(problem, head(row), whole.running_max, whole.row_sum);
    const float factor = result.factor * tile::descale_of(problem.v_descale, batch, kv_head);
    const int64_t out = offset(problem.out, row);
    OF_UNROLL
    for (int i = 0; i < 4; ++i) {
      tile::store_element(problem.out, out + (column + i) * problem.out.column_stride,
                          whole.sums.value[i] * factor);
    }
    if (column == 0 && problem.lse.present()) {
      static_cast<float*>(problem.lse.data)[offset(problem.lse, row)] = result.lse;
    }
  }
};

}  // namespace oneflash::decode
