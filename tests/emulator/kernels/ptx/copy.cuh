#pragma once

#include "kernels/ptx/builtins.cuh"

namespace oneflash::emulator {

OF_EXPORTED void copy_wait(int pending);

}  // namespace oneflash::emulator

namespace oneflash::ptx {

OF_EXPORTED void copy_async(uint32_t destination, const void* source, bool present);
OF_EXPORTED void copy_commit();

inline void add_to_global(float* target, float value) { *target += value; }

template <int kPending>
void copy_wait() {
  emulator::copy_wait(kPending);
}

}  // namespace oneflash::ptx
