// The dropout mask: a function of (seed, offset, batch, head, query, key) alone, so that every back
// end, pass and tile shape draws the same one.
//
// One block of a Philox-2x32 variant gives 15 bits to each of the queries {i, i + 8} x keys {j, j +
// 8}. Those four scores share a thread in a tensor-core fragment, whether it holds S or its
// transpose.
#pragma once

#include "core/problem.h"

namespace oneflash {

// A probability is dropped when its 15 random bits are below this.
constexpr uint32_t dropout_threshold(double share) {
  return min_of(static_cast<uint32_t>(share * 32768.0 + 0.5), 32767U);  // NOLINT(*-roundings)
}

struct DropoutBlock {
  // The spare bit of each 16 lets one addition make two comparisons.
  static constexpr uint32_t kUsedBits = 0x7FFF7FFFU;

  uint32_t word[2];

  // Both arguments are 0 or 1.
  OF_PORTABLE constexpr bool keeps(int query_half, int key_half, uint32_t threshold) const {
    return (key_half == 0 ? word[query_half] << 16 : word[query_half]) >= threshold << 16;
  }

  // The same for both key halves, as the top bit of each 16.
  OF_PORTABLE constexpr uint32_t kept_signs(int query_half, uint32_t threshold) const {
    return word[query_half] + (0x8000U - threshold) * 0x10001U;
  }
};

// The random bits of one (batch, head).
struct DropoutStream {
  // Philox is usually given more, but five leave no trace in the tests of
  // tests/cpp/dropout_test.cpp, and their multiplications are a large part of a kernel with
  // dropout.
  static constexpr int kRounds = 5;
  static constexpr uint32_t kMultiplier = 0xD256D193U;
  static constexpr uint32_t kKeyStep = 0x9E3779B9U;
  static constexpr uint64_t kGolden = 0x9E3779B97F4A7C15ULL;

  uint32_t key;
  uint32_t salt;

  OF_PORTABLE static DropoutStream of(const Dropout& dropout, int32_t batch, int32_t head) {
    uint64_t state = mix(static_cast<uint64_t>(dropout.rng_state(0)));
    state = mix(state ^ static_cast<uint64_t>(dropout.rng_state(1)));
    state = mix(state ^ (static_cast<uint64_t>(batch) << 32 | static_cast<uint32_t>(head)));
    return {static_cast<uint32_t>(state), static_cast<uint32_t>(state >> 32)};
  }

  // The first two rounds, which the blocks along a row share. The key enters by an addition, so
  // that a constant distance from it costs no multiplication.
  struct Row {
    uint64_t second_product;
    uint32_t right;
    uint32_t key;

    // Bit 3 of the key that lies so much `further` must be clear.
    OF_PORTABLE constexpr DropoutBlock block(uint32_t further) const {
      uint64_t product = second_product + further * kGolden;
      uint32_t carried = right;
      for (int round = 1; round + 1 < kRounds; ++round) {
        const uint32_t left = static_cast<uint32_t>(product >> 32) ^ carried;
        carried = static_cast<uint32_t>(product);
        product = uint64_t{left ^ (key + round * kKeyStep)} * kMultiplier;
      }
      return {{(static_cast<uint32_t>(product >> 32) ^ carried) & DropoutBlock::kUsedBits,
               static_cast<uint32_t>(product) & DropoutBlock::kUsedBits}};
    }
  };

  // Bit 3 of the query must be clear.
  OF_PORTABLE constexpr Row row(int32_t query, int32_t key_index) const {
    const uint64_t product = uint64_t{static_cast<uint32_t>(query) ^ salt} * kMultiplier;
    const uint32_t left = static_cast<uint32_t>(product >> 32) ^ key;
    return {uint64_t{left} * kMultiplier + static_cast<uint32_t>(key_index) * kGolden,
            static_cast<uint32_t>(product), key};
  }

  OF_PORTABLE constexpr DropoutBlock block(int32_t query, int32_t key_index,
                                           uint32_t further = 0) const {
    return row(query, key_index).block(further);
  }

  OF_PORTABLE constexpr bool keeps(int32_t query, int32_t key_index, uint32_t threshold) const {
    return block(query & ~8, key_index & ~8).keeps(query >> 3 & 1, key_index >> 3 & 1, threshold);
  }

 private:
  // The SplitMix64 step.
  OF_PORTABLE static constexpr uint64_t mix(uint64_t value) {
    value += kGolden;
    value = (value ^ value >> 30) * 0xBF58476D1CE4E5B9ULL;
    value = (value ^ value >> 27) * 0x94D049BB133111EBULL;
    return value ^ value >> 31;
  }
};

}  // namespace oneflash
