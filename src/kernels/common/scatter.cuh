// Adds to a Scatter, and rounds its sums.
#pragma once

#include "kernels/common/grid.cuh"
#include "kernels/ptx/copy.cuh"

namespace oneflash::common {

// How many units make 1, in a row with that largest term. An infinite one gives 0.
OF_DEVICE double units_in_one(float largest) {
  const uint32_t exponent = ptx::bits_of(largest) >> 23;
  return exponent == 0xFF ? 0.0 : 0x1p32 / ptx::float_of(max_of(exponent, 1U) << 23) / 2;
}

// One thread's additions to one row.
class ScatterRow {
 public:
  OF_DEVICE ScatterRow(const Scatter& scatter, int32_t entry, int32_t row, int32_t head)
      : scatter_(scatter), offset_(scatter.sums.offset(entry, row, head)) {
    if (!scatter.largest.present()) return;
    largest_ = scatter.largest.at<uint32_t>(entry, row, head);
    if (!scatter.measures) units_ = units_in_one(ptx::float_of(*largest_));
  }

  // Calls `terms(add)`, which calls `add(column, term)`.
  template <typename Terms>
  OF_DEVICE void add(Terms terms) const {
    const int64_t stride = scatter_.sums.column_stride;
    if (largest_ == nullptr) {
      float* sums = static_cast<float*>(scatter_.sums.data) + offset_;
      terms([&](int32_t column, float term) { ptx::add_to_global(sums + column * stride, term); });
    } else if (scatter_.measures) {
      uint32_t size = 0;  // NaN's bits are above infinity's
      terms([&](int32_t, float term) { size = max_of(size, ptx::bits_of(term) & 0x7FFFFFFFU); });
      ptx::raise_in_global(largest_, size);
    } else if (units_ != 0) {
      int64_t* sums = static_cast<int64_t*>(scatter_.sums.data) + offset_;
      terms([&](int32_t column, float term) {
        ptx::add_to_global(sums + column * stride, static_cast<int64_t>(term * units_));
      });
    }
  }

 private:
  const Scatter& scatter_;
  int64_t offset_;
  uint32_t* largest_ = nullptr;
  double units_ = 0;
};

// A warp takes a row.
template <KernelSpec kSpec>
struct RoundSums {
  using Layout = PlainLayout<kSpec>;
  using Params = RoundSumsParams;

  OF_DEVICE static void run(const Params& params) {
    const Scatter& scatter = params.scatter;
    const Extents& extents = params.extents;
    for (int64_t index = grid_thread() / 32; index < extents.vectors();
         index += grid_threads() / 32) {
      const VectorPlace place = VectorPlace::of(index, extents.rows, extents.heads);
      const double unit =
          scatter.largest.present()
              ? 1 / units_in_one(tile::load_element(scatter.largest, place.in(scatter.largest)))
              : 0;
      for (int32_t column = tile::lane(); column < extents.columns; column += 32) {
        const int64_t source =
            place.in(scatter.sums, params.interleaved ? interleaved(column) : column);
        const float sum =
            scatter.largest.present()
                ? static_cast<float>(
                      static_cast<double>(static_cast<const int64_t*>(scatter.sums.data)[source]) *
                      unit)
                : static_cast<const float*>(scatter.sums.data)[source];
        tile::store_element(params.destination, place.in(params.destination, column), sum);
      }
    }
  }

 private:
  OF_DEVICE static int32_t interleaved(int32_t column) {
    return column / 16 * 16 + column % 8 * 2 + column / 8 % 2;
  }
};

}  // namespace oneflash::common
