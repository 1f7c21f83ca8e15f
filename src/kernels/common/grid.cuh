// How the small kernels spread over their grid.
#pragma once

#include "kernels/common/params.h"
#include "kernels/tile/fragment.cuh"

namespace oneflash::common {

inline constexpr int kThreads = DefaultLayout::kThreads;

OF_DEVICE int64_t grid_thread() {
  return int64_t{ptx::block_index()} * kThreads + ptx::thread_index();
}
OF_DEVICE int64_t grid_threads() { return int64_t{ptx::grid_size()} * kThreads; }

// For a kernel that is launched with PDL. The next one may then set itself up beside this one.
OF_DEVICE void pdl_begin() {
  ptx::pdl_launch_dependents();
  ptx::pdl_wait();
}

template <int kBlockThreads>
OF_DEVICE void clear(const Zeros& zeros) {
  OF_NO_UNROLL
  for (int64_t i = int64_t{ptx::block_index()} * kBlockThreads + ptx::thread_index();
       i < zeros.pieces; i += int64_t{ptx::grid_size()} * kBlockThreads) {
    static_cast<tile::Words4*>(zeros.data)[i] = {};
  }
}

// Sums over each group of `lanes` neighbours, a power of two.
OF_DEVICE float sum_lanes(float value, int lanes = 32) {
  for (int distance = lanes / 2; distance > 0; distance /= 2) {
    value += ptx::shuffle_xor(value, distance);
  }
  return value;
}

// One head of one row.
struct VectorPlace {
  int32_t entry;
  int32_t row;
  int32_t head;

  OF_DEVICE static VectorPlace of(int64_t index, int32_t rows, int32_t heads) {
    const int64_t token = index / heads;
    return {static_cast<int32_t>(token / rows), static_cast<int32_t>(token % rows),
            static_cast<int32_t>(index % heads)};
  }

  // Row 0 of a head that is counted through all entries.
  OF_DEVICE static VectorPlace of_head(int64_t index, int32_t heads) {
    return {static_cast<int32_t>(index / heads), 0, static_cast<int32_t>(index % heads)};
  }

  OF_DEVICE int64_t in(const Tensor& tensor, int32_t column = 0) const {
    return tensor.offset(entry, row, head, column);
  }
};

}  // namespace oneflash::common
