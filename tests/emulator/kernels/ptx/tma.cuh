#pragma once

#include "core/tensor_map.h"
#include "kernels/ptx/builtins.cuh"

namespace oneflash::emulator {

OF_EXPORTED void bulk_wait_read(int pending);

}  // namespace oneflash::emulator

namespace oneflash::ptx {

enum class Eviction { kNormal, kFirst };

OF_EXPORTED void prefetch_map(const TensorMap& map);
OF_EXPORTED void load_box(uint32_t destination, const TensorMap& map, const BoxOrigin& at,
                          uint64_t& barrier, Eviction eviction);
inline void prefetch_box(const TensorMap& map, const BoxOrigin& /*at*/) { prefetch_map(map); }
OF_EXPORTED void prefetch_bytes(const void* source, uint32_t bytes);

OF_EXPORTED void store_box(const TensorMap& map, const BoxOrigin& at, uint32_t source);
OF_EXPORTED void bulk_add(float* destination, uint32_t source, uint32_t bytes);
OF_EXPORTED void bulk_commit();

template <int kPending>
void bulk_wait_read() {
  emulator::bulk_wait_read(kPending);
}
template <int kPending>
void bulk_wait() {
  emulator::bulk_wait_read(kPending);
}

}  // namespace oneflash::ptx
