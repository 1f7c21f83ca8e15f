// The products of the blockwise kernels by wgmma, for thread blocks of one warpgroup. Several of
// those share a multiprocessor, so one's softmax runs beside another's products.
#pragma once

#include "kernels/mma/products.cuh"
#include "kernels/ptx/barrier.cuh"
#include "kernels/tile/async_registers.cuh"

namespace oneflash::wgmma {

// Fragments lie as mma.sync's do. simt/products.cuh documents the functions.
template <DType kType>
struct Products : mma::Products<kType> {
  template <int kSize>
  using Probs = typename mma::Products<kType>::template Probs<kSize>;
  static constexpr bool kNeedsAllWarps = true;

  OF_DEVICE static void publish() { ptx::fence_async_shared(); }
  OF_DEVICE static void begin(auto&... registers) { tile::begin_gemms(registers...); }
  OF_DEVICE static void finish(auto&... registers) {
    ptx::wgmma_commit();
    tile::await_gemms<0>(registers...);
  }

  template <typename Rows, typename Columns, int kSize>
  OF_DEVICE static void add_scores(float (&scores)[1][kSize], const unsigned char* rows,
                                   int /*first_row*/, const unsigned char* columns) {
    static_assert(Rows::kRows == 64);
    OF_UNROLL
    for (int step = 0; step < Rows::kRowSteps; ++step) {
      ptx::Wgmma<2 * kSize>::template run<kType, false, false>(
          scores[0], Rows::along_rows(ptx::shared_address(rows), step),
          Columns::along_rows(ptx::shared_address(columns), step), true);
    }
  }

  template <typename Values, int kSize, typename Weights>
  OF_DEVICE static void add_sum(float (&sums)[1][kSize], int /*first_column*/,
                                const Weights (&probs)[1], const unsigned char* values) {
    OF_UNROLL
    for (int step = 0; step < Values::kRows / 16; ++step) {
      ptx::Wgmma<2 * kSize>::template run<kType, true>(
          sums[0], reinterpret_cast<const uint32_t(&)[4]>(probs[0].pair[4 * step]),
          Values::down_columns(ptx::shared_address(values), step), true);
    }
  }
};

}  // namespace oneflash::wgmma
