// The instructions that a warp's lanes execute together.
#include <cstring>

#include "kernels/ptx/matrix.cuh"
#include "kernels/ptx/mma.cuh"
#include "machine/block.h"
#include "machine/memory.h"
#include "machine/numbers.h"

namespace oneflash::emulator {
namespace {

struct Shuffle {
  uint64_t value;
  int source;
  uint64_t result;

  static void execute(Lanes<Shuffle> lanes) {
    for (int lane = 0; lane < kLanes; ++lane) {
      lanes[lane].result = lanes[lanes[lane].source & (kLanes - 1)].value;
    }
  }
};

struct Vote {
  bool predicate;
  uint32_t result;

  static void execute(Lanes<Vote> lanes) {
    uint32_t bits = 0;
    for (int lane = 0; lane < kLanes; ++lane) bits |= lanes[lane].predicate ? 1U << lane : 0U;
    for (int lane = 0; lane < kLanes; ++lane) lanes[lane].result = bits;
  }
};

struct LoadMatrices {
  uint32_t* registers;
  uint32_t address;
  bool transposed;

  static void execute(Lanes<LoadMatrices> lanes) {
    uint16_t matrices[4][8][8];
    for (int lane = 0; lane < kLanes; ++lane) {
      std::memcpy(matrices[lane / 8][lane % 8], read_shared(lanes[lane].address, 16, 16), 16);
    }
    for (int lane = 0; lane < kLanes; ++lane) {
      const int row = lane / 4;
      const int column = lane % 4 * 2;
      for (int i = 0; i < 4; ++i) {
        const auto& matrix = matrices[i];
        lanes[lane].registers[i] =
            lanes[lane].transposed ? matrix[column][row] | uint32_t{matrix[column + 1][row]} << 16
                                   : matrix[row][column] | uint32_t{matrix[row][column + 1]} << 16;
      }
    }
  }
};

struct StoreMatrices {
  const uint32_t* registers;
  uint32_t address;

  static void execute(Lanes<StoreMatrices> lanes) {
    for (int lane = 0; lane < kLanes; ++lane) {
      uint32_t row[4];
      for (int word = 0; word < 4; ++word) {
        row[word] = lanes[lane % 8 * 4 + word].registers[lane / 8];
      }
      std::memcpy(write_shared(lanes[lane].address, 16, 16), row, 16);
    }
  }
};

// Tensor cores round their sums towards zero.
float round_towards_zero(double value) {
  constexpr uint64_t kFloatBits = ~uint64_t{0} << 29;
  return static_cast<float>(std::bit_cast<double>(std::bit_cast<uint64_t>(value) & kFloatBits));
}

struct Mma {
  DType type;
  float* d;
  const uint32_t* a;
  uint32_t b[2];

  template <int kDepth>
  static void multiply(Lanes<Mma> lanes) {
    uint32_t a_words[16][8];
    uint32_t b_words[8][8];
    for (int lane = 0; lane < kLanes; ++lane) {
      for (int i = 0; i < 4; ++i) {
        a_words[lane / 4 + i % 2 * 8][lane % 4 + i / 2 * 4] = lanes[lane].a[i];
      }
      for (int i = 0; i < 2; ++i) b_words[lane / 4][lane % 4 + i * 4] = lanes[lane].b[i];
    }
    float a[16][kDepth];
    float b[8][kDepth];
    decode_words(lanes[0].type, a_words[0], 16 * 8, a[0]);
    decode_words(lanes[0].type, b_words[0], 8 * 8, b[0]);
    using Row = double __attribute__((vector_size(8 * sizeof(double))));
    Row b_rows[kDepth];
    for (int k = 0; k < kDepth; ++k) {
      for (int column = 0; column < 8; ++column) b_rows[k][column] = b[column][k];
    }
    for (int row = 0; row < 16; ++row) {
      Row sums{};
      for (int k = 0; k < kDepth; ++k) sums += double{a[row][k]} * b_rows[k];
      for (int column = 0; column < 8; ++column) {
        float& d = lanes[row % 8 * 4 + column / 2].d[row / 8 * 2 + column % 2];
        d = round_towards_zero(d + sums[column]);
      }
    }
  }

  static void execute(Lanes<Mma> lanes) {
    const DType type = lanes[0].type;
    require_architecture(type == DType::kF16 ? 75 : 80, INT32_MAX, "mma.sync for this type");
    type == DType::kF32 ? multiply<8>(lanes) : multiply<16>(lanes);
  }
};

void load_matrices(uint32_t* registers, uint32_t address, bool transposed) {
  require_architecture(75, INT32_MAX, "ldmatrix");
  LoadMatrices operands{registers, address, transposed};
  converge("ldmatrix", operands);
}

}  // namespace

uint64_t exchange(uint64_t value, int source_lane) {
  Shuffle operands{value, source_lane, 0};
  converge("shfl", operands);
  return operands.result;
}

void mma(DType type, float* d, const uint32_t* a, uint32_t b0, uint32_t b1) {
  Mma operands{type, d, a, {b0, b1}};
  converge("mma.sync", operands);
}

}  // namespace oneflash::emulator

namespace oneflash::ptx {

void sync_warp() {
  emulator::converge("__syncwarp", nullptr, [](const emulator::LaneOperands&) {});
}

uint32_t ballot(bool predicate) {
  emulator::Vote operands{predicate, 0};
  emulator::converge("vote", operands);
  return operands.result;
}

void load_matrices(uint32_t (&r)[4], uint32_t address) {
  emulator::load_matrices(r, address, false);
}

void load_matrices_transposed(uint32_t (&r)[4], uint32_t address) {
  emulator::load_matrices(r, address, true);
}

void store_matrices(uint32_t address, const uint32_t (&r)[4]) {
  emulator::require_architecture(90, INT32_MAX, "stmatrix");
  emulator::StoreMatrices operands{r, address};
  emulator::converge("stmatrix", operands);
}

}  // namespace oneflash::ptx
