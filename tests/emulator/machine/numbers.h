// The narrow floating-point types, decoded from their definitions.
#pragma once

#include <bit>
#include <cstdint>

#include "core/problem.h"

namespace oneflash::emulator {

// Unpacks the elements of `count` words as a tensor core reads them.
void decode_words(DType type, const uint32_t* words, int count, float* elements);

// Drops all but the leading `kept_bits` bits of the fraction.
inline float truncate_fraction(float value, int kept_bits) {
  return std::bit_cast<float>(std::bit_cast<uint32_t>(value) & ~0U << (23 - kept_bits));
}

}  // namespace oneflash::emulator
