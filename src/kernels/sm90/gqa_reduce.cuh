// Adds up each `parts` neighbouring heads of float32 dk and dv into aligned 16-bit ones; see
// plan/gqa_split.h.
#pragma once

#include "kernels/common/grid.cuh"
#include "kernels/sm90/layout.h"

namespace oneflash::sm90 {

template <KernelSpec kSpec>
struct GqaReduce {
  using Layout = GqaReduceLayout<kSpec>;
  using Params = GqaReduceParams;

  OF_DEVICE static void run(const Params& params) {
    const auto& [source, destination, extents] = params.gradients[ptx::block_index() % 2];
    const int32_t pieces = extents.columns / 8;
    common::pdl_begin();
    for (int64_t index = int64_t{ptx::block_index() / 2} * common::kThreads + ptx::thread_index();
         index < extents.vectors() * pieces; index += common::grid_threads() / 2) {
      const auto place = common::VectorPlace::of(index / pieces, extents.rows, extents.heads);
      const auto column = static_cast<int32_t>(index % pieces * 8);
      float sums[8] = {};
      for (int32_t part = 0; part < params.parts; ++part) {
        const auto* pairs = reinterpret_cast<const tile::Words2*>(
            source.at<const float>(place.entry, place.row, place.head * params.parts + part,
                                   column / 16 * 16 + column % 16 / 4));
        OF_UNROLL
        for (int n = 0; n < 4; ++n) {
          const tile::Words2 pair = pairs[2 * n];  // see tile::store_row_unrounded
          sums[2 * n] += ptx::float_of(pair.word[0]);
          sums[2 * n + 1] += ptx::float_of(pair.word[1]);
        }
      }
      tile::Words4 pairs{};
      OF_UNROLL
      for (int i = 0; i < 8; i += 2) {
        pairs.word[i / 2] = tile::pack_pair<kSpec.dtype>(sums[i], sums[i + 1]);
      }
      *reinterpret_cast<tile::Words4*>(static_cast<uint16_t*>(destination.data) +
                                       place.in(destination, column)) = pairs;
    }
  }
};

}  // namespace oneflash::sm90
