// What the emulated driver keeps in a TensorMap.
#pragma once

#include <cstdint>
#include <functional>

#include "core/tensor_map.h"

namespace oneflash::emulator {

struct MapContents {
  static constexpr uint32_t kRank = 5;
  static constexpr uint32_t kSignature = 0x70616D74;

  uint32_t signature;
  uint32_t rank;
  uint32_t element_bytes;
  uint32_t swizzle_bytes;  // 16 for none
  uintptr_t base;
  uint64_t extents[kRank];
  uint64_t stride_bytes[kRank];
  uint16_t box[kRank];
};
static_assert(sizeof(MapContents) <= sizeof(TensorMap));

// Adds a write to the running thread's next bulk group.
void write_later(std::function<void()> write);

}  // namespace oneflash::emulator
