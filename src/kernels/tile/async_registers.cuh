// Hands registers to wgmma, and takes them back.
#pragma once

#include <type_traits>

#include "kernels/ptx/wgmma.cuh"

namespace oneflash::tile {

// Takes arrays of any rank, of numbers or of structs that hold an array called `pair`.
template <typename T, int kSize>
OF_DEVICE void pin_all(T (&values)[kSize]) {
  OF_UNROLL
  for (int i = 0; i < kSize; ++i) {
    if constexpr (std::is_array_v<T>) {
      pin_all(values[i]);
    } else if constexpr (std::is_class_v<T>) {
      pin_all(values[i].pair);
    } else {
      ptx::pin(values[i]);
    }
  }
}

// Before the first product that uses `registers`.
template <typename... Registers>
OF_DEVICE void begin_gemms(Registers&... registers) {
  (pin_all(registers), ...);
  ptx::wgmma_fence();
}

// Waits for all but the newest `kPending` products, after which `results` may be used.
template <int kPending, typename... Results>
OF_DEVICE void await_gemms(Results&... results) {
  ptx::wgmma_wait<kPending>();
  (pin_all(results), ...);
}

}  // namespace oneflash::tile
