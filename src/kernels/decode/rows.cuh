// The packed rows of a thread block, and how one of them ends.
#pragma once

#include "kernels/attention/softmax.cuh"
#include "kernels/decode/layout.h"

namespace oneflash::decode {

struct PackedRows {
  const Problem& problem;
  int32_t batch;
  SequenceSpan queries;
  int32_t kv_head;
  int32_t first;

  // For the team's block `member`, where the team's first row is `row`.
  OF_DEVICE static PackedRows of(const Params& params, int32_t batch, const SequenceSpan& queries,
                                 int32_t row, int32_t member) {
    return {params.problem, batch, queries, member / params.row_tiles,
            row + member % params.row_tiles * kRows};
  }

  OF_DEVICE int count() const { return clamp_to(queries.length * problem.group - first, 0, kRows); }
  OF_DEVICE int32_t token(int row) const { return (first + row) / problem.group; }
  OF_DEVICE int32_t head(int row) const {
    return kv_head * problem.group + (first + row) % problem.group;
  }
  OF_DEVICE int64_t offset(const Tensor& tensor, int row) const {
    return tensor.offset(queries.entry, queries.start + token(row), head(row));
  }

  // Returns what the row's sums must be multiplied by, and with `writes_lse` writes that.
  OF_DEVICE float finish(int row, float reference, float weight, bool writes_lse) const {
    const attention::RowResult result =
        attention::finish_row(problem, head(row), reference, weight);
    if (writes_lse && problem.lse.present()) {
      tile::store_element(problem.lse, offset(problem.lse, row), result.lse);
    }
    return result.factor * tile::descale_of(problem.v_descale, batch, kv_head);
  }

  OF_DEVICE void write(int row, int32_t column, const tile::Floats4& sums, float factor) const {
    const int64_t first_element = offset(problem.out, row) + column * problem.out.column_stride;
    OF_UNROLL
    for (int i = 0; i < 4; ++i) {
      tile::store_element(problem.out, first_element + i * problem.out.column_stride,
                          sums.value[i] * factor);
    }
  }
};

// Four columns of a row, over some of its keys.
struct PartialRow {
  tile::Floats4 sums{};
  float reference = -kInfinity;
  float weight = 0.0F;

  OF_DEVICE void add(const PartialRow& other) {
    const float top = ptx::max(reference, other.reference);
    const float own = reference == top ? 1.0F : ptx::exp2(reference - top);
    const float theirs = other.reference == top ? 1.0F : ptx::exp2(other.reference - top);
    OF_UNROLL
    for (int i = 0; i < 4; ++i) sums.value[i] = sums.value[i] * own + other.sums.value[i] * theirs;
    weight = weight * own + other.weight * theirs;
    reference = top;
  }
};

}  // namespace oneflash::decode
