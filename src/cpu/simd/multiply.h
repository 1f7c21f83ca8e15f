// Products of tiles. A block of the result stays in registers while words of the left factor are
// broadcast against vectors of the right.
#pragma once

#include "cpu/simd/product.h"

namespace oneflash::cpu::ONEFLASH_ISA {

struct FloatWords {
  OF_PORTABLE static Floats add_product(Floats sum, const float* left, Floats right) {
    return sum + *left * right;
  }

  static Operand pack_across(const Matrix& matrix, const Matrix& /*buffer*/) {
    return {matrix.data, matrix.pitch, 1, matrix.columns};
  }

  static Operand pack_down(const Matrix& matrix, const Matrix& /*buffer*/) {
    return {matrix.data, 1, matrix.pitch, matrix.rows};
  }
};

#ifdef __AVX512BF16__
struct PairWords {
  OF_PORTABLE static Floats add_product(Floats sum, const float* left, Floats right) {
    const Words pair = Words{} + load<uint32_t>(left);
    return _mm512_dpbf16_ps(sum, bits_as<__m512bh>(right), bits_as<__m512bh>(pair));
  }

  OF_PORTABLE static __m512i round_both(const float* first, const float* second) {
    return bits_as<__m512i>(_mm512_cvtne2ps_pbh(load(second), load(first)));
  }

  // Word i holds first[i] and second[i].
  OF_PORTABLE static Floats pair_up(const float* first, const float* second) {
    const Words lanes{0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    const auto interleave = bits_as<__m512i>(lanes | (lanes + 16U) << 16U);
    return bits_as<Floats>(_mm512_permutexvar_epi16(interleave, round_both(first, second)));
  }

  static Operand pack_across(const Matrix& matrix, const Matrix& buffer) {
    const Matrix from = matrix;
    const Matrix to = buffer;
    for (int32_t row = 0; row < from.rows; ++row) {
      for (int32_t column = 0; column < from.columns; column += 2 * kWidth) {
        const float* source = from.row(row) + column;
        store(to.row(row) + column / 2, round_both(source, source + kWidth));
      }
    }
    return {to.data, to.pitch, 1, ceil_div(from.columns, 2)};
  }

  // The number of rows is even.
  static Operand pack_down(const Matrix& matrix, const Matrix& buffer) {
    const Matrix from = matrix;
    const Matrix to = buffer;
    for (int32_t row = 0; row < from.rows; row += 2) {
      for (int32_t column = 0; column < from.columns; column += kWidth) {
        store(to.row(row / 2) + column,
              pair_up(from.row(row) + column, from.row(row + 1) + column));
      }
    }
    return {to.data, 1, to.pitch, from.rows / 2};
  }
};
#endif

template <typename Format, typename Finisher, int kRows, int kVectors>
[[gnu::noinline]] void multiply_block(const Product& product, int32_t row, int32_t column) {
  const int64_t pitch = product.left.pitch;
  const float* left = product.left.data + row * pitch;
  const float* right = product.right.data + column;
  product.fetch_a_key();
  Floats sums[kRows][kVectors] = {};
  int32_t depth = product.left.depth;
  do {
    Floats vectors[kVectors];
    OF_UNROLL
    for (int v = 0; v < kVectors; ++v) vectors[v] = load(right + v * kWidth);
    OF_UNROLL
    for (int r = 0; r < kRows; ++r) {
      OF_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        sums[r][v] = Format::add_product(sums[r][v], left + r * pitch, vectors[v]);
      }
    }
    left += product.left.depth_pitch;
    right += product.right.depth_pitch;
  } while (--depth > 0);
  OF_UNROLL
  for (int v = 0; v < kVectors; ++v) {
    Finisher finisher(product, row, column + v * kWidth);
    OF_UNROLL
    for (int r = 0; r < kRows; ++r) finisher.write(sums[r][v]);
    finisher.end();
  }
}

// Every row of kVectors vectors of columns.
template <typename Format, typename Finisher, int kVectors>
void multiply_panel(const Product& product, int32_t column) {
  constexpr int kRows = min_of(8, kRegisters * 3 / 4 / kVectors);
  const int32_t rows = product.result.rows;
  int32_t row = 0;
  // A last block of two rows has too few sums to hide their latency: 6 + 2 goes as 4 + 4.
  for (; rows - row >= kRows && (kRows != 6 || rows - row != 8); row += kRows) {
    multiply_block<Format, Finisher, kRows, kVectors>(product, row, column);
  }
  for (; rows - row >= 4; row += 4) {
    multiply_block<Format, Finisher, 4, kVectors>(product, row, column);
  }
  for (; row < rows; ++row) multiply_block<Format, Finisher, 1, kVectors>(product, row, column);
}

template <typename Format>
struct VectorProducts {
  template <typename Finisher>
  static void compute(const Product& product) {
    constexpr int kWidest = kRegisters / 8;
    int32_t column = 0;
    const auto vectors_left = [&] {
      return ceil_div(max_of(product.result.columns - column, 0), kWidth);
    };
    for (; vectors_left() >= kWidest; column += kWidest * kWidth) {
      multiply_panel<Format, Finisher, kWidest>(product, column);
    }
    for (; vectors_left() >= 2; column += 2 * kWidth) {
      multiply_panel<Format, Finisher, 2>(product, column);
    }
    if (vectors_left() == 1) multiply_panel<Format, Finisher, 1>(product, column);
  }
};

}  // namespace oneflash::cpu::ONEFLASH_ISA
