#pragma once

#include <cstdint>

namespace oneflash::emulator {

// The barrier at the same place in another block of the cluster, which must be running.
uint64_t& twin_in_block(uint32_t rank, uint64_t& barrier);

}  // namespace oneflash::emulator
