#pragma once

#include "kernels/ptx/builtins.cuh"

namespace oneflash::emulator {

// Wakes the threads that poll.
OF_EXPORTED void note_change();

}  // namespace oneflash::emulator

namespace oneflash::ptx {

inline void count_up(uint32_t* counter) {
  ++*counter;
  emulator::note_change();
}

inline uint32_t read_count(const uint32_t* counter) { return *counter; }

OF_EXPORTED void pause();

}  // namespace oneflash::ptx
