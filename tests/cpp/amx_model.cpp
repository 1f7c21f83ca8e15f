// The kernels of the "amx" instruction set with a model in the place of the matrix unit, so that a
// processor with only AVX-512 can test them.
#include <cstdlib>
#include <cstring>

#include "cpu/simd/vector.h"

namespace oneflash::cpu::ONEFLASH_ISA {

struct AmxModel {
  static inline thread_local bool configured = false;
  static inline thread_local uint32_t tiles[8][16][16];

  static void configure() { configured = true; }
  static void release() { configured = false; }

  template <int kTile>
  static void zero() {
    if (!configured) std::abort();  // as the processor would
    std::memset(tiles[kTile], 0, sizeof tiles[kTile]);
  }

  template <int kTile>
  static void load(const float* source, int64_t pitch) {
    for (int row = 0; row < 16; ++row) std::memcpy(tiles[kTile][row], source + row * pitch, 64);
  }

  template <int kTile>
  static void store(float* destination, int64_t pitch) {
    for (int row = 0; row < 16; ++row) {
      std::memcpy(destination + row * pitch, tiles[kTile][row], 64);
    }
  }

  template <int kSum, int kLeft, int kRight>
  static void add_product() {
    for (int row = 0; row < 16; ++row) {
      Floats sum = ONEFLASH_ISA::load(tiles[kSum][row]);
      for (int depth = 0; depth < 16; ++depth) {
        const uint32_t left = tiles[kLeft][row][depth];
        const auto right = ONEFLASH_ISA::load<Words>(tiles[kRight][depth]);
        sum += bits_as<float>(left << 16U) * bits_as<Floats>(right << 16U);
        sum += bits_as<float>(left & 0xFFFF0000U) * bits_as<Floats>(right & 0xFFFF0000U);
      }
      ONEFLASH_ISA::store(tiles[kSum][row], sum);
    }
  }
};

}  // namespace oneflash::cpu::ONEFLASH_ISA

#define ONEFLASH_AMX_UNIT AmxModel
#include "cpu/simd/kernels.cpp"  // NOLINT(bugprone-suspicious-include)
