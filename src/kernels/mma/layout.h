// What the host and the fused backward kernel agree on.
#pragma once

#include "kernels/blockwise/layout.h"

namespace oneflash::mma {

template <KernelSpec kSpec>
struct FusedLayout : blockwise::Shape<kSpec> {
  using S = blockwise::Shape<kSpec>;
  using Keys = typename S::template Tile<kSpec.rows, kSpec.head_dim>;
  using Values = typename S::template Tile<kSpec.rows, kSpec.value_dim>;
  using Queries = typename S::template Tile<kSpec.columns, kSpec.head_dim>;
  using Douts = typename S::template Tile<kSpec.columns, kSpec.value_dim>;
  using Weights = typename S::template Tile<kSpec.rows, 2 * kSpec.columns>;  // P beside dS

  static constexpr int kValuesAt = Keys::kBytes;
  static constexpr int kWeightsAt = kValuesAt + Values::kBytes;
  static constexpr int kStagesAt = kWeightsAt + Weights::kBytes;
  static constexpr int kStageBytes = Queries::kBytes + Douts::kBytes;
  using Shared = blockwise::SharedTiles<kStagesAt + kSpec.stages * kStageBytes, kSpec.columns>;
};

// The float32 sums of dq, in an order that gives each atomic instruction of a warp one 128-byte
// line: by head, then by eight tokens, then by eight columns, the even ones before the odd.
struct QuerySums {
  int64_t token_groups;
  int32_t columns;

  OF_PORTABLE static constexpr QuerySums of(const Problem& problem) {
    return {ceil_div<int64_t>(int64_t{problem.queries.entries} * problem.queries.rows, 8),
            problem.head_dim};
  }

  OF_PORTABLE constexpr int64_t size(int32_t heads) const {
    return heads * token_groups * 8 * columns;
  }

  // Of column 0.
  OF_PORTABLE constexpr int64_t offset(int32_t head, int64_t token) const {
    return (head * token_groups + (token >> 3)) * 8 * columns + (token & 7) * 4;
  }
  OF_PORTABLE static constexpr int column_offset(int column) {
    return column / 8 * 64 + column % 2 * 32 + column % 8 / 2;
  }
};

struct FinishParams {
  Problem problem;
  const float* dq_sums;
};

}  // namespace oneflash::mma
