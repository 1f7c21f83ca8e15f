#pragma once

#include "kernels/ptx/builtins.cuh"

namespace oneflash::emulator {

OF_EXPORTED void set_registers(int count, bool grow);

}  // namespace oneflash::emulator

namespace oneflash::ptx {

OF_EXPORTED void barrier_init(uint64_t& barrier, uint32_t arrivals);
OF_EXPORTED void barrier_arrive(uint64_t& barrier);
OF_EXPORTED void barrier_arrive_expecting(uint64_t& barrier, uint32_t bytes);
OF_EXPORTED void barrier_wait(uint64_t& barrier, uint32_t parity);
OF_EXPORTED bool barrier_test(uint64_t& barrier, uint32_t parity);
OF_EXPORTED void fence_async_shared();
inline void fence_async_global() {}

OF_EXPORTED void named_sync(int id, int threads);
inline void named_sync_unaligned(int id, int threads) { named_sync(id, threads); }
OF_EXPORTED void named_arrive(int id, int threads);

inline bool elect_one() {
  sync_warp();
  return thread_index() % 32 == 0;
}

template <int kRegisters>
void shrink_registers() {
  emulator::set_registers(kRegisters, false);
}
template <int kRegisters>
void grow_registers() {
  emulator::set_registers(kRegisters, true);
}

}  // namespace oneflash::ptx
