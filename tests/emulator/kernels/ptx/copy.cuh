#pragma once

#include "kernels/ptx/builtins.cuh"

namespace oneflash::emulator {

OF_EXPORTED void copy_wait(int pending);

}  // namespace oneflash::emulator

namespace oneflash::ptx {

OF_EXPORTED void copy_async(uint32_t destination, const void* source, bool present);
template <bool>
void copy_async_once(uint32_t destination, const void* source, bool present) {
  copy_async(destination, source, present);
}
OF_EXPORTED void copy_commit();
OF_EXPORTED void store_once(void* target, const uint32_t (&words)[4]);
OF_EXPORTED void prefetch_line(const void* source);
inline void prefetch_to_l1(uint32_t /*scratch*/, const void* source) { prefetch_line(source); }

inline void add_to_global(float* target, float value) { *target += value; }
inline void add_to_global(int64_t* target, int64_t value) { *target += value; }
inline void raise_in_global(uint32_t* target, uint32_t value) {
  *target = value > *target ? value : *target;
}
// NOLINTNEXTLINE(readability-non-const-parameter): it is written through the cast
inline void add_pair_to_global(float* target, float first, float second) {
  struct alignas(8) Pair {
    float first;
    float second;
  };
  Pair& pair = *reinterpret_cast<Pair*>(target);
  pair = {pair.first + first, pair.second + second};
}
// NOLINTNEXTLINE(readability-non-const-parameter): likewise
inline void add_four_to_global(float* target, float first, float second, float third,
                               float fourth) {
  struct alignas(16) Four {
    float x, y, z, w;
  };
  Four& four = *reinterpret_cast<Four*>(target);
  four = {four.x + first, four.y + second, four.z + third, four.w + fourth};
}

template <int kPending>
void copy_wait() {
  emulator::copy_wait(kPending);
}

}  // namespace oneflash::ptx
