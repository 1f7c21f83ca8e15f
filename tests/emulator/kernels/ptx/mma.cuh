#pragma once

#include "core/problem.h"
#include "kernels/ptx/builtins.cuh"

namespace oneflash::emulator {

OF_EXPORTED void mma(DType type, float* d, const uint32_t* a, uint32_t b0, uint32_t b1);

}  // namespace oneflash::emulator

namespace oneflash::ptx {

template <DType kType>
void mma(float* d, const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  emulator::mma(kType, d, a, b0, b1);
}

}  // namespace oneflash::ptx
