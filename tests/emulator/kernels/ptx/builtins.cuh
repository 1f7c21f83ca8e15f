// This folder shadows src/kernels/ptx, where each function is documented. What is only declared
// here is defined in machine/.
#pragma once

#include <cstdint>

#include "machine/entry.h"

#define OF_DEVICE inline
#define OF_REGISTERS_ONLY inline __attribute__((no_sanitize("thread", "alignment"), optimize("O3")))
#define OF_UNROLL
#define OF_NO_UNROLL

#define OF_DEFINE_KERNEL(name, Kernel)                                                      \
  extern "C" OF_EXPORTED const ::oneflash::emulator::Entry name{                            \
      [](const void* params) { Kernel::run(*static_cast<const Kernel::Params*>(params)); }, \
      sizeof(Kernel::Params),                                                               \
      Kernel::Layout::kThreads,                                                             \
      Kernel::Layout::kBlocksPerMultiprocessor,                                             \
      OF_LEAST_ARCHITECTURE,                                                                \
      OF_GREATEST_ARCHITECTURE};

namespace oneflash::emulator {

OF_EXPORTED void* shared_base(uint64_t bytes);
OF_EXPORTED uint64_t exchange(uint64_t value, int source_lane);

}  // namespace oneflash::emulator

namespace oneflash::ptx {

#ifdef OF_LEAST_ARCHITECTURE
inline constexpr int kArchitecture = OF_LEAST_ARCHITECTURE;
#endif

OF_EXPORTED int thread_index();
OF_EXPORTED uint32_t block_index();
OF_EXPORTED uint32_t grid_size();
inline int fresh_lane() { return thread_index() % 32; }

template <typename T>
T& shared_memory() {
  return *static_cast<T*>(emulator::shared_base(sizeof(T)));
}

OF_EXPORTED uint32_t shared_address(const void* pointer);

OF_EXPORTED void sync_block();
OF_EXPORTED void sync_warp();

template <typename T>
T shuffle(T value, int lane) {
  if constexpr (sizeof(T) == 8) {
    return __builtin_bit_cast(T, emulator::exchange(__builtin_bit_cast(uint64_t, value), lane));
  } else {
    const uint64_t bits = emulator::exchange(__builtin_bit_cast(uint32_t, value), lane);
    return __builtin_bit_cast(T, static_cast<uint32_t>(bits));
  }
}
template <typename T>
T shuffle_xor(T value, int lane_mask) {
  return shuffle(value, thread_index() ^ lane_mask);
}
OF_EXPORTED uint32_t ballot(bool predicate);
inline bool any(bool predicate) { return ballot(predicate) != 0; }

// Threads switch only inside the machine's functions, so these are atomic as they stand.
inline uint32_t atomic_add(uint32_t* target, uint32_t value) {
  const uint32_t old = *target;
  *target = old + value;
  return old;
}
inline float atomic_add(float* target, float value) {
  const float old = *target;
  *target = old + value;
  return old;
}

OF_EXPORTED void pdl_wait();
OF_EXPORTED void begin_guessing();
OF_EXPORTED void pdl_launch_dependents();

inline int lowest_set_bit(uint32_t bits) { return __builtin_ctz(bits); }

inline uint32_t permute_bytes(uint32_t low, uint32_t high, uint32_t selector) {
  const uint64_t bytes = uint64_t{high} << 32 | low;
  uint32_t result = 0;
  for (int i = 0; i < 4; ++i) result |= (bytes >> 8 * (selector >> 4 * i & 7) & 0xFF) << 8 * i;
  return result;
}

}  // namespace oneflash::ptx
