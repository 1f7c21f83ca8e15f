// Scales the fused backward's sums and rounds them into dq.
#pragma once

#include "kernels/common/grid.cuh"
#include "kernels/mma/layout.h"

namespace oneflash::mma {

template <KernelSpec kSpec>
struct Finish {
  using Layout = common::PlainLayout<kSpec>;
  using Params = FinishParams;

  // A warp takes eight tokens of one head, and a lane two lines at a time.
  OF_DEVICE static void run(const Params& params) {
    const Problem& problem = params.problem;
    const QuerySums& layout = params.layout;
    const int32_t rows = problem.queries.rows;
    for (int64_t index = common::grid_thread() / 32; index < layout.token_groups * problem.heads;
         index += common::grid_threads() / 32) {
      const auto head = static_cast<int32_t>(index % problem.heads);
      const int64_t token = index / problem.heads * 8 + tile::lane_row();
      if (token >= int64_t{problem.queries.entries} * rows) continue;
      const float* sums = params.dq_sums + layout.offset(head, token);
      const int64_t row = problem.grad.dq.offset(token / rows, token % rows, head);
      for (int line = tile::lane_column(); 4 * line < layout.columns; line += 8) {
        const auto* own = reinterpret_cast<const tile::Floats4*>(sums + line * QuerySums::kLine);
        store_pairs(problem, row, line, own[0], own[QuerySums::kLine / 4]);
      }
    }
  }

 private:
  // An even line and the next hold four pairs of adjacent columns.
  OF_DEVICE static void store_pairs(const Problem& problem, int64_t row, int line,
                                    tile::Floats4 even, tile::Floats4 odd) {
    const float scale = problem.scale;
    if constexpr (kSpec.dtype == DType::kF32) {
      OF_UNROLL
      for (int i = 0; i < 4; ++i) {
        const int column = line / 8 * 32 + 8 * i + line % 8;
        if (column >= problem.head_dim) continue;
        *reinterpret_cast<tile::Words2*>(static_cast<float*>(problem.grad.dq.data) + row +
                                         column) = {
            {ptx::bits_of(even.value[i] * scale), ptx::bits_of(odd.value[i] * scale)}};
      }
    } else if (4 * line < problem.head_dim) {
      tile::Words4 pairs;
      OF_UNROLL
      for (int i = 0; i < 4; ++i) {
        pairs.word[i] = tile::pack_pair<kSpec.dtype>(even.value[i] * scale, odd.value[i] * scale);
      }
      *reinterpret_cast<tile::Words4*>(static_cast<uint16_t*>(problem.grad.dq.data) + row +
                                       4 * line) = pairs;
    }
  }
};

}  // namespace oneflash::mma
