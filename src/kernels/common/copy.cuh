// Copies between any two layouts, converting the type if they differ.
#pragma once

#include "kernels/common/grid.cuh"

namespace oneflash::common {

template <KernelSpec kSpec>
struct Copy {
  using Layout = PlainLayout<kSpec>;
  using Params = CopyParams;

  OF_DEVICE static void run(const Params& params) {
    const Extents& extents = params.extents;
    for (int64_t index = grid_thread() / 32; index < extents.vectors();
         index += grid_threads() / 32) {
      const VectorPlace place = VectorPlace::of(index, extents.rows, extents.heads);
      for (int column = tile::lane(); column < extents.columns; column += 32) {
        const float value = column < params.source_columns
                                ? tile::load_element(params.source, place.in(params.source, column))
                                : 0.0F;
        tile::store_element(params.destination, place.in(params.destination, column), value);
      }
    }
  }
};

// The same from aligned FP8 to aligned float16, at the speed of memory.
template <KernelSpec kSpec>
struct Widen {
  using Layout = PlainLayout<kSpec>;
  using Params = CopyParams;
  static constexpr int kLanes = 4;  // to a vector

  OF_DEVICE static void run(const Params& params) {
    const Extents& extents = params.extents;
    for (int64_t index = grid_thread() / kLanes; index < extents.vectors();
         index += grid_threads() / kLanes) {
      const VectorPlace place = VectorPlace::of(index, extents.rows, extents.heads);
      const auto* __restrict__ source =
          static_cast<const tile::Words2*>(params.source.data) + place.in(params.source) / 8;
      auto* __restrict__ target =
          static_cast<tile::Words4*>(params.destination.data) + place.in(params.destination) / 8;
      constexpr int kInFlight = 4;
      for (int first = ptx::thread_index() % kLanes; first < extents.columns / 8;
           first += kInFlight * kLanes) {
        tile::Words2 narrow[kInFlight] = {};
        OF_UNROLL
        for (int n = 0; n < kInFlight; ++n) {
          if (first + n * kLanes < extents.columns / 8) narrow[n] = source[first + n * kLanes];
        }
        OF_UNROLL
        for (int n = 0; n < kInFlight; ++n) {
          tile::Words4 wide{};
          OF_UNROLL
          for (int i = 0; i < 4; ++i) {
            wide.word[i] =
                ptx::widen_e4m3(static_cast<uint16_t>(narrow[n].word[i / 2] >> i % 2 * 16));
          }
          if (first + n * kLanes < extents.columns / 8) target[first + n * kLanes] = wide;
        }
      }
    }
  }
};

}  // namespace oneflash::common
