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

// The same at the speed of memory, between aligned tensors: from FP8 to float16, or from float32 to
// either 16-bit type.
template <KernelSpec kSpec>
struct Convert {
  using Layout = PlainLayout<kSpec>;
  using Params = CopyParams;

  OF_DEVICE static void run(const Params& params) {
    start_early();
    if (params.source.dtype == DType::kE4M3) {
      convert<tile::Words2, 4>(params, [](const tile::Words2& narrow, int i) {
        return ptx::widen_e4m3(static_cast<uint16_t>(narrow.word[i / 2] >> i % 2 * 16));
      });
      return;
    }
    convert<tile::Floats4[2], 2>(params, [&](const tile::Floats4(&wide)[2], int i) {
      const float* pair = wide[i / 2].value + i % 2 * 2;
      return params.destination.dtype == DType::kF16 ? ptx::pack_f16(pair[0], pair[1])
                                                     : ptx::pack_bf16(pair[0], pair[1]);
    });
  }

 private:
  // `pair_of(eight, i)` gives elements 2i and 2i + 1 of eight.
  template <typename Eight, int kInFlight, typename PairOf>
  OF_DEVICE static void convert(const Params& params, PairOf pair_of) {
    struct Piece {
      Eight elements;
    };
    constexpr int kLanes = CopyParams::kConvertingLanes;
    const Extents& extents = params.extents;
    const int pieces = extents.columns / 8;
    for (int64_t index = grid_thread() / kLanes; index < extents.vectors();
         index += grid_threads() / kLanes) {
      const VectorPlace place = VectorPlace::of(index, extents.rows, extents.heads);
      const auto* source =
          static_cast<const Piece*>(params.source.data) + place.in(params.source) / 8;
      auto* target =
          static_cast<tile::Words4*>(params.destination.data) + place.in(params.destination) / 8;
      OF_NO_UNROLL
      for (int first = ptx::thread_index() % kLanes; first < pieces; first += kInFlight * kLanes) {
        Piece loaded[kInFlight] = {};
        OF_UNROLL
        for (int n = 0; n < kInFlight; ++n) {
          if (first + n * kLanes < pieces) loaded[n] = source[first + n * kLanes];
        }
        OF_UNROLL
        for (int n = 0; n < kInFlight; ++n) {
          tile::Words4 pairs{};
          OF_UNROLL
          for (int i = 0; i < 4; ++i) pairs.word[i] = pair_of(loaded[n].elements, i);
          if (first + n * kLanes < pieces) target[first + n * kLanes] = pairs;
        }
      }
    }
  }
};

}  // namespace oneflash::common
