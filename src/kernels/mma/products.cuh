// The products of the blockwise kernels on tensor cores. simt/products.cuh documents the functions.
#pragma once

#include "kernels/blockwise/results.cuh"
#include "kernels/mma/operands.cuh"

namespace oneflash::mma {

// float16 and bfloat16.
template <DType kType>
struct Products : blockwise::SynchronousProducts {
  template <int kSize>
  struct Probs {
    uint32_t pair[kSize / 2];

    OF_DEVICE void set_pair(int i, float first, float second) {
      pair[i / 2] = tile::pack_pair<kType>(first, second);
    }
    OF_DEVICE void clear(int i) { pair[i / 2] &= i % 2 == 0 ? 0xFFFF0000U : 0x0000FFFFU; }
    OF_DEVICE float rounded(int i) const { return tile::unpack_pair<kType>(pair[i / 2], i % 2); }
  };

  OF_DEVICE static int column_of_sum(int n) { return tile::column_in_row(n); }

  template <typename Rows, typename Columns, int kFragments, int kSize>
  OF_DEVICE static void add_scores(float (&scores)[kFragments][kSize], const unsigned char* rows,
                                   int first_row, const unsigned char* columns) {
    multiply<kType, Rows::kRowSteps, kSize / 8>(scores, TileReader<Rows, Role::kA>(rows, first_row),
                                                TileReader<Columns, Role::kB>(columns));
  }

  template <typename Values, int kFragments, int kSumSize, int kSize>
  OF_DEVICE static void add_sum(float (&sums)[kFragments][kSumSize], int first_column,
                                const Probs<kSize> (&probs)[kFragments],
                                const unsigned char* values) {
    multiply<kType, kSize / 8, Values::kRowSteps>(sums, ProbsReader<kSize>{probs},
                                                  TileReader<Values, Role::kTransposedB>(values),
                                                  first_column / 2);
  }

  template <int kSize>
  OF_DEVICE static void store_row(const Tensor& tensor, int64_t offset, int columns,
                                  const float (&sums)[kSize], int half, float factor) {
    tile::store_row<kType>(static_cast<uint16_t*>(tensor.data) + offset, true, columns, sums, half,
                           factor);
  }

 private:
  // A fragment's pairs are an A operand as they stand.
  template <int kSize>
  struct ProbsReader {
    const Probs<kSize>* probs;

    OF_DEVICE void read(uint32_t (&registers)[4], int step, int fragment) const {
      OF_UNROLL
      for (int i = 0; i < 4; ++i) registers[i] = probs[fragment].pair[4 * step + i];
    }
  };
};

// float32 as "3xTF32": each operand is the sum of a high and a low TF32 number, and only the
// product of the two low ones is dropped. Tensor cores truncate whenever they accumulate, so they
// sum only short runs, the small terms apart from the large, and ordinary additions do the rest.
template <>
struct Products<DType::kF32> : blockwise::SynchronousProducts {
  template <int kSize>
  using Probs = blockwise::FloatProbs<kSize>;

  template <typename Rows, typename Columns, int kSize>
  OF_DEVICE static void add_scores(float (&scores)[1][kSize], const unsigned char* rows,
                                   int first_row, const unsigned char* columns) {
    const TileReader<Rows, Role::kA> a(rows, first_row);
    const TileReader<Columns, Role::kB> b(columns);
    float small[kSize] = {};
    OF_UNROLL
    for (int step = 0; step < Rows::kRowSteps; ++step) {
      uint32_t words[4];
      a.read(words, step, 0);
      const Split left(words);
      OF_UNROLL
      for (int i = 0; i < kSize; i += 8) {
        b.read(words, step, i / 8);
        const Split right(words);
        multiply_split(scores[0] + i, small + i, left, right, 0, right, 1);
        multiply_split(scores[0] + i + 4, small + i + 4, left, right, 2, right, 3);
      }
    }
    OF_UNROLL
    for (int i = 0; i < kSize; ++i) scores[0][i] += small[i];
  }

  // The keys of a step are taken in the order 0 2 4 6 1 3 5 7, in which a fragment is an A operand.
  // A lane reads four adjacent columns of `values` for four different products, so of each 32
  // columns of a sum it ends up with the eight from 8 * (lane % 4).
  template <typename Values, int kSumSize, int kSize>
  OF_DEVICE static void add_sum(float (&sums)[1][kSumSize], int first_column,
                                const Probs<kSize> (&probs)[1], const unsigned char* values) {
    const unsigned char* even = values + Values::offset(tile::lane_column(), 16 * tile::lane_row());
    const unsigned char* odd =
        values + Values::offset(tile::lane_column() + 1, 16 * tile::lane_row());
    OF_UNROLL
    for (int panel = 0; panel < Values::kPanels; ++panel) {
      float large[16] = {};
      float small[16] = {};
      OF_UNROLL
      for (int step = 0; step < kSize / 4; ++step) {
        const float* p = probs[0].value + 4 * step;
        const Split left(
            {ptx::bits_of(p[0]), ptx::bits_of(p[2]), ptx::bits_of(p[1]), ptx::bits_of(p[3])});
        const int offset = Values::offset(8 * step, panel * tile::kPanelWidth);
        const tile::Words4 first = *reinterpret_cast<const tile::Words4*>(even + offset);
        const tile::Words4 second = *reinterpret_cast<const tile::Words4*>(odd + offset);
        const Split upper(first.word);
        const Split lower(second.word);
        OF_UNROLL
        for (int n = 0; n < 4; ++n) {
          multiply_split(large + 4 * n, small + 4 * n, left, upper, n, lower, n);
        }
      }
      OF_UNROLL
      for (int i = 0; i < 16; ++i) {
        sums[0][first_column / 2 + 16 * panel + i] += large[i] + small[i];
      }
    }
  }

  template <int kSize>
  OF_DEVICE static void store_row(const Tensor& tensor, int64_t offset, int columns,
                                  const float (&sums)[kSize], int half, float factor) {
    OF_UNROLL
    for (int piece = 0; piece < kSize / 8; ++piece) {
      const int column = piece / 2 * 32 + 4 * tile::lane_column() + piece % 2 * 4;
      const float* own = sums + piece / 2 * 16 + 2 * half + piece % 2;
      if (column >= columns) continue;
      *reinterpret_cast<tile::Floats4*>(static_cast<float*>(tensor.data) + offset + column) = {
          {own[0] * factor, own[4] * factor, own[8] * factor, own[12] * factor}};
    }
  }

 private:
  struct Split {
    uint32_t high[4];
    uint32_t low[4];

    OF_DEVICE explicit Split(const uint32_t (&words)[4]) {
      OF_UNROLL
      for (int i = 0; i < 4; ++i) {
        high[i] = (words[i] + 0x1000) & 0xFFFFE000;  // to nearest, so that the errors have no bias
        low[i] = ptx::bits_of(ptx::float_of(words[i]) - ptx::float_of(high[i]));
      }
    }
  };

  // B's two registers are word `i` of `first` and word `j` of `second`.
  OF_DEVICE static void multiply_split(float* large, float* small, const Split& a,
                                       const Split& first, int i, const Split& second, int j) {
    ptx::mma<DType::kF32>(small, a.low, first.high[i], second.high[j]);
    ptx::mma<DType::kF32>(large, a.high, first.high[i], second.high[j]);
    ptx::mma<DType::kF32>(small, a.high, first.low[i], second.low[j]);
  }
};

}  // namespace oneflash::mma
