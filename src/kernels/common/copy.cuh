// Copies between any two layouts, converting the type if they differ.
#pragma once

#include "kernels/common/grid.cuh"

namespace oneflash::common {

template <KernelSpec kSpec>
struct Copy {
  using Layout = PlainLayout<kSpec>;
  using Params = CopyParams;

  OF_DEVICE static void run(const Params& params) {
    constexpr int kInFlight = 4;
    const bool is_fp8 = params.source.dtype == DType::kE4M3;
    const Extents& extents = params.extents;
    for (int64_t index = grid_thread() / 32; index < extents.vectors();
         index += grid_threads() / 32) {
      const VectorPlace place = VectorPlace::of(index, extents.rows, extents.heads);
      const int64_t source = place.in(params.source);
      const int64_t target = place.in(params.destination);
      OF_NO_UNROLL
      for (int first = tile::lane(); first < extents.columns; first += 32 * kInFlight) {
        uint32_t bits[kInFlight] = {};
        OF_UNROLL
        for (int n = 0; n < kInFlight; ++n) {
          const int column = first + 32 * n;
          if (column >= params.source_columns) continue;
          const int64_t offset = source + column * params.source.column_stride;
          bits[n] = is_fp8 ? static_cast<const uint8_t*>(params.source.data)[offset]
                           : tile::load_bits(params.source, offset);
        }
        OF_UNROLL
        for (int n = 0; n < kInFlight; ++n) {
          const int column = first + 32 * n;
          if (column >= extents.columns) continue;
          tile::store_element(params.destination,
                              target + column * params.destination.column_stride,
                              is_fp8 ? tile::unpack_e4m3(bits[n])
                                     : tile::value_of_bits(bits[n], params.source.dtype));
        }
      }
    }
  }
};

// The same at the speed of memory, between aligned tensors, from float32 to either 16-bit type.
template <KernelSpec kSpec>
struct Convert {
  using Layout = PlainLayout<kSpec>;
  using Params = CopyParams;

  OF_DEVICE static void run(const Params& params) {
    constexpr int kLanes = CopyParams::kConvertingLanes;
    constexpr int kInFlight = 2;
    pdl_begin();
    const Extents& extents = params.extents;
    const int pieces = extents.columns / 8;
    for (int64_t index = grid_thread() / kLanes; index < extents.vectors();
         index += grid_threads() / kLanes) {
      const VectorPlace place = VectorPlace::of(index, extents.rows, extents.heads);
      const auto* source =
          static_cast<const Eight*>(params.source.data) + place.in(params.source) / 8;
      auto* target =
          static_cast<tile::Words4*>(params.destination.data) + place.in(params.destination) / 8;
      OF_NO_UNROLL
      for (int first = ptx::thread_index() % kLanes; first < pieces; first += kInFlight * kLanes) {
        Eight loaded[kInFlight] = {};
        OF_UNROLL
        for (int n = 0; n < kInFlight; ++n) {
          if (first + n * kLanes < pieces) loaded[n] = source[first + n * kLanes];
        }
        OF_UNROLL
        for (int n = 0; n < kInFlight; ++n) {
          const tile::Words4 pairs = loaded[n].packed(params.destination.dtype);
          if (first + n * kLanes < pieces) target[first + n * kLanes] = pairs;
        }
      }
    }
  }

 private:
  struct Eight {
    tile::Floats4 halves[2];

    OF_DEVICE tile::Words4 packed(DType dtype) const {
      tile::Words4 pairs{};
      OF_UNROLL
      for (int i = 0; i < 4; ++i) {
        const float* pair = halves[i / 2].value + i % 2 * 2;
        pairs.word[i] = dtype == DType::kF16 ? ptx::pack_f16(pair[0], pair[1])
                                             : ptx::pack_bf16(pair[0], pair[1]);
      }
      return pairs;
    }
  };
};

}  // namespace oneflash::common
