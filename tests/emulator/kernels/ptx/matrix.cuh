#pragma once

#include "kernels/ptx/builtins.cuh"

namespace oneflash::ptx {

OF_EXPORTED void load_matrices(uint32_t (&r)[4], uint32_t address);
OF_EXPORTED void load_matrices_transposed(uint32_t (&r)[4], uint32_t address);
OF_EXPORTED void store_matrices(uint32_t address, const uint32_t (&r)[4]);

}  // namespace oneflash::ptx
