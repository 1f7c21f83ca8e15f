// What a kernel's module exports under the kernel's name.
#pragma once

#include <cstdint>

#define OF_EXPORTED __attribute__((visibility("default")))

namespace oneflash::emulator {

struct Entry {
  void (*run)(const void* params);
  uint64_t params_bytes;
  int threads;
  int blocks_per_multiprocessor;
  int least_architecture;
  int greatest_architecture;
};

}  // namespace oneflash::emulator
