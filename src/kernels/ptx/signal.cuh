// Counters in global memory, through which thread blocks tell each other what they have written.
#pragma once

#include "kernels/ptx/builtins.cuh"

namespace oneflash::ptx {

// Adds one, after all the writes that this thread has made or has synchronised with.
OF_DEVICE void count_up(uint32_t* counter) {
  asm volatile("red.release.gpu.global.add.u32 [%0], 1;" ::"l"(counter) : "memory");
}

// Later reads see the writes of every thread whose `count_up` is in the result.
OF_DEVICE uint32_t read_count(const uint32_t* counter) {
  uint32_t count;
  asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(count) : "l"(counter) : "memory");
  return count;
}

// A loop that polls calls this in each round.
OF_DEVICE void pause() { asm volatile("nanosleep.u32 400;" ::: "memory"); }

}  // namespace oneflash::ptx
