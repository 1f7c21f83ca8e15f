// The packed rows of a thread block, and how one of them ends.
#pragma once

#include "kernels/attention/partial_row.cuh"
#include "kernels/decode/layout.h"

namespace oneflash::decode {

using PartialRow = attention::PartialColumns<1>;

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
                          whole.sum_at(i) * factor);
    }
    if (column == 0 && problem.lse.present()) {
      static_cast<float*>(problem.lse.data)[offset(problem.lse, row)] = result.lse;
    }
  }
};

}  // namespace oneflash::decode
