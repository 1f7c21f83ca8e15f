// A thread's traffic with global memory that it does not wait for. Copies run in the background
// from sm_80, and at once before it.
#pragma once

#include "kernels/ptx/builtins.cuh"

namespace oneflash::ptx {

// Copies 16 aligned bytes, or unless `present` writes zeros and does not read `source`.
OF_DEVICE void copy_async(uint32_t destination, const void* source, bool present) {
  if constexpr (kArchitecture >= 80) {
    asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(destination),
                 "l"(source), "r"(present ? 16 : 0)
                 : "memory");
  } else {
    // __ldg lets the compiler start all of a tile's loads before the first store.
    const uint4 words = present ? __ldg(static_cast<const uint4*>(source)) : uint4{};
    *static_cast<uint4*>(__cvta_shared_to_generic(destination)) = words;
  }
}

// The same for bytes that will not be read again, and so should be the first to leave L2.
// With `kWholeLine`, L2 fetches all the 128 bytes round them.
// ptxas has miscompiled this hint. A release checks its machine code for that, but cannot check
// what a driver makes of the PTX, so sm_80, whose PTX that is, goes without.
template <bool kWholeLine>
OF_DEVICE void copy_async_once(uint32_t destination, const void* source, bool present) {
  if constexpr (kArchitecture > 80) {
    uint64_t policy;
    asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
    if constexpr (kWholeLine) {
      asm volatile("cp.async.cg.shared.global.L2::cache_hint.L2::128B [%0], [%1], 16, %2, %3;"
                   :
                   : "r"(destination), "l"(source), "r"(present ? 16 : 0), "l"(policy)
                   : "memory");
    } else {
      asm volatile("cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, %2, %3;"
                   :
                   : "r"(destination), "l"(source), "r"(present ? 16 : 0), "l"(policy)
                   : "memory");
    }
  } else {
    copy_async(destination, source, present);
  }
}

// Stores 16 aligned bytes, which should be the first to leave L2.
OF_DEVICE void store_once(void* target, const uint32_t (&words)[4]) {
  asm volatile("st.global.cs.v4.b32 [%0], {%1, %2, %3, %4};" ::"l"(target), "r"(words[0]),
               "r"(words[1]), "r"(words[2]), "r"(words[3])
               : "memory");
}

// Brings the 32 bytes round an address into L1, which no prefetch instruction does. Four bytes at
// `scratch` are overwritten.
OF_DEVICE void prefetch_to_l1(uint32_t scratch, const void* source) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(scratch), "l"(source));
}

// Asks L2 for the 128 bytes round an address.
OF_DEVICE void prefetch_line(const void* source) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(source));
}

// A relaxed atomic addition to global memory.
OF_DEVICE void add_to_global(float* target, float value) {
  asm volatile("red.global.add.f32 [%0], %1;" ::"l"(target), "f"(value) : "memory");
}

OF_DEVICE void add_to_global(int64_t* target, int64_t value) {
  asm volatile("red.global.add.u64 [%0], %1;" ::"l"(target), "l"(value) : "memory");
}

// The same for two neighbours, aligned to 8 bytes.
OF_DEVICE void add_pair_to_global(float* target, float first, float second) {
  if constexpr (kArchitecture >= 90) {
    asm volatile("red.global.add.v2.f32 [%0], {%1, %2};" ::"l"(target), "f"(first), "f"(second)
                 : "memory");
  } else {
    add_to_global(target, first);
    add_to_global(target + 1, second);
  }
}

// From sm_90: for four, aligned to 16 bytes.
OF_DEVICE void add_four_to_global(float* target, float first, float second, float third,
                                  float fourth) {
  asm volatile("red.global.add.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(target), "f"(first),
               "f"(second), "f"(third), "f"(fourth)
               : "memory");
}

// A relaxed atomic maximum.
OF_DEVICE void raise_in_global(uint32_t* target, uint32_t value) {
  asm volatile("red.global.max.u32 [%0], %1;" ::"l"(target), "r"(value) : "memory");
}

// Closes a group of copies.
OF_DEVICE void copy_commit() {
  if constexpr (kArchitecture >= 80) asm volatile("cp.async.commit_group;" ::: "memory");
}

// Waits for all but this thread's newest `kPending` groups. Other threads need a barrier as well.
template <int kPending>
OF_DEVICE void copy_wait() {
  if constexpr (kArchitecture >= 80) {
    asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
  }
}

}  // namespace oneflash::ptx
