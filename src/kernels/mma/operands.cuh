// Reads mma.sync operands out of swizzled tiles, 16 rows by 32 bytes at a time.
#pragma once

#include "kernels/ptx/matrix.cuh"
#include "kernels/ptx/mma.cuh"
#include "kernels/tile/fragment.cuh"
#include "kernels/tile/swizzle.h"

namespace oneflash::mma {

// What a tile's rows are to the product.
enum class Role {
  kA,            // rows of A, summed along their bytes
  kB,            // columns of B, summed along their bytes
  kTransposedA,  // the summed index of A
  kTransposedB,  // the summed index of B
};

// Reads the tile from `first_row`, a multiple of 8. Of its 32-byte strips it takes one in every
// `kSpacing`, from `first_strip`.
template <typename Tile, Role kRole, int kSpacing = 1>
class TileReader {
 public:
  OF_DEVICE explicit TileReader(const unsigned char* tile, int first_row = 0, int first_strip = 0)
      : start_(ptx::shared_address(tile) + first_row * tile::kPanelWidth),
        lane_offset_(lane_offset(first_strip)) {}

  // The registers for step `step` of the sum, and the 16 rows of A or columns of B numbered `part`.
  OF_DEVICE void read(uint32_t (&registers)[4], int step, int part) const {
    const int row = 16 * (kTransposed ? step : part);
    const int byte = 32 * kSpacing * (kTransposed ? part : step);
    const uint32_t address = start_ + (lane_offset_ ^ byte % tile::kPanelWidth) +
                             Tile::offset(row, byte - byte % tile::kPanelWidth);
    kTransposed ? ptx::load_matrices_transposed(registers, address)
                : ptx::load_matrices(registers, address);
  }

 private:
  static constexpr bool kTransposed = kRole == Role::kTransposedA || kRole == Role::kTransposedB;
  static_assert((kSpacing & (kSpacing - 1)) == 0, "strips are combined by XOR");

  // The order of the four matrices is the one in which mma.sync takes its registers.
  OF_DEVICE static uint32_t lane_offset(int first_strip) {
    const int lane = tile::lane();
    const bool rows_first = kRole == Role::kA || kRole == Role::kTransposedB;
    const int row = rows_first ? lane % 16 : lane % 8 + lane / 16 * 8;
    return Tile::offset(row, 32 * first_strip + 16 * (rows_first ? lane / 16 : lane / 8 % 2));
  }

  uint32_t start_;
  uint32_t lane_offset_;
};

// An A operand of one fragment, whose last `kKeptSteps` steps were read ahead.
template <typename Tile, int kKeptSteps>
class PartlyKeptReader {
 public:
  OF_DEVICE PartlyKeptReader(const unsigned char* tile, int first_row) : tile_(tile, first_row) {}

  OF_DEVICE void keep() {
    OF_UNROLL
    for (int n = 0; n < kKeptSteps; ++n) tile_.read(kept_[n], kFirstKept + n, 0);
  }

  OF_DEVICE void read(uint32_t (&registers)[4], int step, int part) const {
    if (step < kFirstKept) return tile_.read(registers, step, part);
    OF_UNROLL
    for (int i = 0; i < 4; ++i) registers[i] = kept_[step - kFirstKept][i];
  }

 private:
  static constexpr int kFirstKept = Tile::kRowSteps - kKeptSteps;

  TileReader<Tile, Role::kA> tile_;
  uint32_t kept_[max_of(kKeptSteps, 1)][4] = {};
};

// A transposed B operand plus a vector, of which it has the lane's columns, each twice in a word.
template <DType kType, typename Reader, int kParts>
struct ShiftedReader {
  const Reader& source;
  uint32_t shifts[kParts][2];

  OF_DEVICE void read(uint32_t (&registers)[4], int step, int part) const {
    source.read(registers, step, part);
    OF_UNROLL
    for (int i = 0; i < 4; ++i) {
      registers[i] = tile::add_pairs<kType>(registers[i], shifts[part][i / 2]);
    }
  }
};

// Adds a product of 16-bit operands to `kParts` x 16 columns of each fragment, from value `first`.
template <DType kType, int kSteps, int kParts, int kFragments, int kSize, typename A, typename B>
OF_DEVICE void multiply(float (&sums)[kFragments][kSize], const A& a, const B& b, int first = 0) {
  OF_UNROLL
  for (int step = 0; step < kSteps; ++step) {
    uint32_t left[kFragments][4];
    OF_UNROLL
    for (int fragment = 0; fragment < kFragments; ++fragment) {
      a.read(left[fragment], step, fragment);
    }
    OF_UNROLL
    for (int part = 0; part < kParts; ++part) {
      uint32_t right[4];
      b.read(right, step, part);
      OF_UNROLL
      for (int fragment = 0; fragment < kFragments; ++fragment) {
        float* values = sums[fragment] + first + 8 * part;
        ptx::mma<kType>(values, left[fragment], right[0], right[1]);
        ptx::mma<kType>(values + 4, left[fragment], right[2], right[3]);
      }
    }
  }
}

}  // namespace oneflash::mma
