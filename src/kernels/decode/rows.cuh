// The packed rows of a thread block, and how one of them ends.
#pragma once

#include "kernels/attention/softmax.cuh"
#include "kernels/decode/layout.h"

namespace oneflash::decode {

// Four columns of a row, over some of its keys.
struct PartialRow {
  tile::Floats4 sums{};
  float reference = -kInfinity;
  float weight = 0.0F;

  template <int kCount>
  OF_DEVICE static PartialRow sum(const PartialRow (&parts)[kCount]) {
    PartialRow total;
    OF_UNROLL
    for (int n = 0; n < kCount; ++n) {
      total.reference = ptx::max(total.reference, parts[n].reference);
    }
    OF_UNROLL
    for (int n = 0; n < kCount; ++n) {
      const PartialRow& part = parts[n];
      const float share =
          part.reference == total.reference ? 1.0F : ptx::exp2(part.reference - total.reference);
      OF_UNROLL
      for (int i = 0; i < 4; ++i) total.sums.value[i] += part.sums.value[i] * share;
      total.weight += part.weight * share;
    }
    return total;
  }
};

// Where four columns of a finished row go.
struct RowTarget {
  int32_t batch;
  int32_t kv_head;
  int32_t head;
  int64_t out;  // these two are offsets
  int64_t lse;
  bool writes_lse;

  OF_DEVICE void write(const Problem& problem, const PartialRow& whole) const {
    const attention::RowResult result =
        attention::finish_row(problem, head, whole.reference, whole.weight);
    if (writes_lse) tile::store_element(problem.lse, lse, result.lse);
    const float factor = result.factor * tile::descale_of(problem.v_descale, batch, kv_head);
    OF_UNROLL
    for (int i = 0; i < 4; ++i) {
      tile::store_element(problem.out, out + i * problem.out.column_stride,
                          whole.sums.value[i] * factor);
    }
  }
};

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

  OF_DEVICE RowTarget target(int row, int32_t column) const {
    return {batch,
            kv_head,
            head(row),
            offset(problem.out, row) + column * problem.out.column_stride,
            offset(problem.lse, row),
            column == 0 && problem.lse.present()};
  }
};

}  // namespace oneflash::decode
