// What the host and the fused backward kernels agree on.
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
  using Probs = typename S::template Tile<kSpec.rows, 2 * kSpec.columns>;  // P beside dS

  static constexpr int kValuesAt = Keys::kBytes;
  // A panel of V that is kept in registers leaves its place to P and dS.
  static constexpr int kKeptSteps = kSpec.register_operands * tile::kPanelWidth / 32;
  static constexpr int kProbsAt =
      kValuesAt + Values::kBytes - kSpec.register_operands * Values::kPanelBytes;
  static constexpr int kStagesAt = kProbsAt + Probs::kBytes;
  static constexpr int kStageBytes = Queries::kBytes + Douts::kBytes;
  static constexpr int kMeanKeyAt = kStagesAt + kSpec.stages * kStageBytes;
  using Shared =
      blockwise::SharedOf<kSpec,
                          blockwise::SharedTiles<kMeanKeyAt + 2 * kSpec.head_dim, kSpec.columns>>;
};

template <KernelSpec kSpec>
struct FusedFloatLayout : blockwise::ResidentLayout<kSpec> {
  struct Shared : blockwise::ResidentLayout<kSpec>::Shared {
    float ds[kSpec.columns][kSpec.rows + 8];  // padded to spread its rows over the banks
  };
};

// The float32 sums of dq, in an order that gives each atomic instruction of a warp one 128-byte
// line. A line has four columns of eight tokens, one from each lane of a quad. Where a lane holds n
// adjacent columns (2 for 16-bit types, 8 for float32), n lines together cover 4 * n columns.
struct QuerySums {
  static constexpr int kLine = 32;

  int32_t rows;
  int32_t columns;  // the kernel's head size, so that no addition needs a branch of its own
  int64_t token_groups;

  OF_PORTABLE static constexpr QuerySums of(const RowLayout& queries, const KernelSpec& spec) {
    return {queries.rows, spec.head_dim, (int64_t{queries.entries} * queries.rows + 7) >> 3};
  }

  OF_PORTABLE constexpr int64_t size(int32_t heads) const {
    return heads * token_groups * 8 * columns;
  }

  // Of a token's four values in its first line.
  OF_PORTABLE constexpr int64_t offset(int32_t head, int64_t token) const {
    return (head * token_groups + (token >> 3)) * 8 * columns + (token & 7) * 4;
  }
  OF_PORTABLE constexpr int64_t offset(int32_t head, const SequenceSpan& span,
                                       int32_t query) const {
    return offset(head, int64_t{span.entry} * rows + span.start + query);
  }
};

struct FinishParams {
  Problem problem;
  QuerySums layout;
  const float* dq_sums;
};

}  // namespace oneflash::mma
