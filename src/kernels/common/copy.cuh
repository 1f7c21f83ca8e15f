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
    for (int64_t index = grid_thread() / 32; index < extents.vectors(); index += grid_threads() / 32) {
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

}  // namespace oneflash::common
