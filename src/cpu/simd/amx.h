// Products of bfloat16 tiles on Intel's matrix unit. Its right factor is laid out as for the
// AVX-512 dot product, but its left one must be contiguous along the depth.
#pragma once

#include "cpu/simd/multiply.h"

namespace oneflash::cpu::ONEFLASH_ISA {

// The instructions, on eight registers of 16 x 16 words. GCC's intrinsics do not tell the optimiser
// that they touch memory.
struct AmxUnit {
  static void configure() {
    struct alignas(64) Configuration {
      uint8_t palette;
      uint8_t reserved[15];
      uint16_t row_bytes[16];
      uint8_t rows[16];
    };
    static constexpr Configuration kSquares{
        1, {}, {64, 64, 64, 64, 64, 64, 64, 64}, {16, 16, 16, 16, 16, 16, 16, 16}};
    __asm__ volatile("ldtilecfg %0" : : "m"(kSquares));
  }

  static void release() { __asm__ volatile("tilerelease"); }

  template <int kTile>
  OF_PORTABLE static void zero() {
    __asm__ volatile("tilezero %%tmm%c0" : : "i"(kTile));
  }

  template <int kTile>
  OF_PORTABLE static void load(const float* source, int64_t pitch) {
    __asm__ volatile("tileloadd (%1,%2,4), %%tmm%c0"
                     :
                     : "i"(kTile), "r"(source), "r"(pitch)
                     : "memory");
  }

  template <int kTile>
  OF_PORTABLE static void store(void* destination, int64_t pitch) {
    __asm__ volatile("tilestored %%tmm%c0, (%1,%2,4)"
                     :
                     : "i"(kTile), "r"(destination), "r"(pitch)
                     : "memory");
  }

  template <int kSum, int kLeft, int kRight>
  OF_PORTABLE static void add_product() {
    __asm__ volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0"
                     :
                     : "i"(kSum), "i"(kLeft), "i"(kRight));
  }
};

// `Unit` is AmxUnit, or in tests a model of it.
template <typename Unit>
class AmxProducts {
 public:
  static Operand pack_transposed(const Matrix& matrix, const Matrix& buffer) {
    const Matrix from = matrix;
    const Matrix to{buffer.data, kKeyBlock / 2 + kLine, 0, 0};
    for (int32_t row = 0; row < from.rows; row += 2 * kWidth) {
      for (int32_t column = 0; column < from.columns; column += kWidth) {
        Floats square[kWidth];
        OF_UNROLL
        for (int i = 0; i < kWidth; ++i) {
          const float* upper = from.row(row + 2 * i) + column;
          square[i] = PairWords::pair_up(upper, upper + from.pitch);
        }
        transpose_square(square);
        OF_UNROLL
        for (int i = 0; i < kWidth; ++i) store(to.row(column + i) + row / 2, square[i]);
      }
    }
    return {to.data, to.pitch, 1, from.rows / 2};
  }

  // Reads whole blocks of both factors. What lies past their ends reaches only sums that are
  // dropped.
  template <typename Finisher>
  static void compute(const Product& product) {
    const Matrix result = product.result;
    alignas(64) float sums[kBlock * kBlock];
    int32_t stored_row = -1;
    int32_t stored_column = 0;
    for (int32_t row = 0; row < result.rows; row += kBlock) {
      for (int32_t column = 0; column < result.columns; column += kBlock) {
        multiply_block(product, row, column);
        product.fetch_a_key();
        // The vector units finish the block before while the matrix unit works on this one.
        if (stored_row >= 0) finish_block<Finisher>(product, stored_row, stored_column, sums);
        Unit::template store<0>(sums, kBlock);
        Unit::template store<1>(sums + kSide, kBlock);
        Unit::template store<2>(sums + kSide * kBlock, kBlock);
        Unit::template store<3>(sums + kSide * kBlock + kSide, kBlock);
        stored_row = row;
        stored_column = column;
      }
    }
    finish_block<Finisher>(product, stored_row, stored_column, sums);
  }

 private:
  static constexpr int64_t kSide = 16;
  static constexpr int32_t kBlock = 2 * kSide;
  static_assert(kBlock == kGranule);

  // Registers 0 to 3 hold the sums, 4 and 5 the left factor, 6 and 7 the right.
  OF_PORTABLE static void multiply_block(const Product& product, int64_t row, int32_t column) {
    const Operand left = product.left;
    const Operand right = product.right;
    Unit::template zero<0>();
    Unit::template zero<1>();
    Unit::template zero<2>();
    Unit::template zero<3>();
    for (int64_t depth = 0; depth < left.depth; depth += kSide) {
      const float* upper = left.data + row * left.pitch + depth;
      const float* near = right.data + depth * right.depth_pitch + column;
      Unit::template load<4>(upper, left.pitch);
      Unit::template load<6>(near, right.depth_pitch);
      Unit::template add_product<0, 4, 6>();
      Unit::template load<7>(near + kSide, right.depth_pitch);
      Unit::template add_product<1, 4, 7>();
      Unit::template load<5>(upper + kSide * left.pitch, left.pitch);
      Unit::template add_product<2, 5, 6>();
      Unit::template add_product<3, 5, 7>();
    }
  }

  template <typename Finisher>
  OF_PORTABLE static void finish_block(const Product& product, int32_t row, int32_t column,
                                       const float* sums) {
    const int32_t rows = min_of(kBlock, product.result.rows - row);
    for (int32_t half = 0; half < min_of(kBlock, product.result.columns - column); half += kWidth) {
      Finisher finisher(product, row, column + half);
      for (int64_t r = 0; r < rows; ++r) finisher.write(load(sums + r * kBlock + half));
      finisher.end();
    }
  }
};

}  // namespace oneflash::cpu::ONEFLASH_ISA
