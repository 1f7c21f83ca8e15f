// Scales the fused backward's sums and rounds them into dq.
#pragma once

#include "kernels/common/grid.cuh"
#include "kernels/mma/layout.h"

namespace oneflash::mma {

template <KernelSpec kSpec>
struct Finish {
  using Layout = common::PlainLayout<kSpec>;
  using Params = FinishParams;

  // A warp takes eight tokens of one head, and a lane eight columns at a time.
  OF_DEVICE static void run(const Params& params) {
    const Problem& problem = params.problem;
    const QuerySums layout = QuerySums::of(problem);
    const int32_t rows = problem.queries.rows;
    for (int64_t index = common::grid_thread() / 32; index < layout.token_groups * problem.heads;
         index += common::grid_threads() / 32) {
      const auto head = static_cast<int32_t>(index % problem.heads);
      const int64_t token = index / problem.heads * 8 + tile::lane_row();
      if (token >= int64_t{problem.queries.entries} * rows) continue;
      const float* sums = params.dq_sums + layout.offset(head, token);
      uint16_t* dq = problem.grad.dq.at<uint16_t>(token / rows, token % rows, head);
      for (int column = 4 * tile::lane_column(); column < layout.columns; column += 32) {
        const tile::Floats4 even =
            *reinterpret_cast<const tile::Floats4*>(sums + QuerySums::column_offset(column));
        const tile::Floats4 odd =
            *reinterpret_cast<const tile::Floats4*>(sums + QuerySums::column_offset(column + 1));
        tile::Words4 pairs;
        OF_UNROLL
        for (int i = 0; i < 4; ++i) {
          pairs.word[i] = tile::pack_pair<kSpec.dtype>(even.value[i] * problem.scale,
                                                       odd.value[i] * problem.scale);
        }
        *reinterpret_cast<tile::Words4*>(dq + column) = pairs;
      }
    }
  }
};

}  // namespace oneflash::mma
